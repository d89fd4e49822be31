"""Gives each worker its own stream from NumPy's global generator."""

from __future__ import annotations

import hashlib
import pickle
import random
from typing import Any

import numpy as np

from vecenv._plan import Seat


def learner_entropy() -> int:
    """Follows from the generator's state, and does not advance it."""
    state = pickle.dumps(np.random.get_state(legacy=False))
    return int.from_bytes(hashlib.sha256(state).digest(), "little")


def _bit_generator() -> Any:
    return np.random.mtrand._rand._bit_generator


def _words(entropy: int, *key: int) -> Any:
    digest = hashlib.sha256(repr((entropy, key)).encode()).digest()
    return np.frombuffer(digest, np.uint32)


def _reseed(words: Any) -> None:
    is_default = isinstance(_bit_generator(), np.random.MT19937)
    np.random.seed(words if is_default else int(words[0]))


def watch_for_seeding() -> None:
    """`np.random.seed` drops the generator's seed sequence. Having one shows that nobody seeded."""
    state = np.random.get_state(legacy=False)
    _bit_generator().__init__(0)
    np.random.set_state(state)


def before_factories(entropy: int, seat: Seat) -> None:
    """For a clean interpreter, whose generator a fork server's workers would otherwise share."""
    _reseed(_words(entropy, seat.worker, seat.restarts, 0))
    watch_for_seeding()


def after_factories(entropy: int, seat: Seat) -> None:
    """A factory's own seed stands, except in a replacement, which would repeat its past."""
    was_seeded = _bit_generator()._seed_seq is None
    if not was_seeded or seat.restarts > 0:
        _reseed(_words(entropy, seat.worker, seat.restarts, 1))
    if seat.restarts > 0:
        random.seed(_words(entropy, seat.worker, seat.restarts, 2).tobytes())
