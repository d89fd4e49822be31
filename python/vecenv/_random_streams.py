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
    return int.from_bytes(hashlib.sha256(state).digest()[:4], "little")


def _bit_generator() -> Any:
    return np.random.mtrand._rand._bit_generator


def _seed(entropy: int, seat: Seat, use: int) -> int:
    """Distinct for every use, worker and replacement in a pool."""
    return (entropy + use + 3 * (seat.worker + seat.num_workers * seat.restarts)) % 2**32


def watch_for_seeding() -> None:
    """`np.random.seed` drops the generator's seed sequence. Having one shows that nobody seeded."""
    state = np.random.get_state(legacy=False)
    _bit_generator().__init__(0)
    np.random.set_state(state)


def before_factories(entropy: int, seat: Seat) -> None:
    """For a clean interpreter, whose generator a fork server's workers would otherwise share."""
    np.random.seed(_seed(entropy, seat, 0))
    watch_for_seeding()


def after_factories(entropy: int, seat: Seat) -> None:
    """A factory's own seed stands, except in a replacement, which would repeat its past."""
    was_seeded = _bit_generator()._seed_seq is None
    if not was_seeded or seat.restarts > 0:
        np.random.seed(_seed(entropy, seat, 1))
    if seat.restarts > 0:
        random.seed(_seed(entropy, seat, 2))
