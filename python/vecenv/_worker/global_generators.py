"""A worker's global random generators: their seeds, and where their states are."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import pickle
import random
import struct
import sys
from typing import Any

import numpy as np

from vecenv._common.plan import Plan, Seat

Region = tuple[int, int]

_NOWHERE = (0, 0)
_MAX_WORKERS = 1 << 14
_entropy_state = ctypes.create_string_buffer(16)
_entropy_owner = 0


def learner_entropy() -> int:
    """Follows from the generator's state, and does not advance it."""
    state = pickle.dumps(np.random.get_state(legacy=False))
    return int.from_bytes(hashlib.sha256(state).digest()[:4], "little")


def _bit_generator() -> Any:
    return np.random.mtrand._rand._bit_generator


def _seed(plan: Plan, seat: Seat, use: int, restarts: int) -> int:
    """Distinct for every use, worker and replacement in a pool. The gateway relies on the 3."""
    return (plan.entropy + use + 3 * (seat.worker + _MAX_WORKERS * restarts)) % 2**32


def watch_for_seeding() -> None:
    """`np.random.seed` drops the generator's seed sequence. Having one shows that nobody seeded."""
    state = np.random.get_state(legacy=False)
    _bit_generator().__init__(0)
    np.random.set_state(state)


def _next_entropy(bits: int) -> int:
    # A process that the env forks must not draw the same seeds.
    if os.getpid() != _entropy_owner:
        return random.SystemRandom().getrandbits(bits)
    source = random.Random(int.from_bytes(_entropy_state.raw, "little"))
    _entropy_state.raw = source.randbytes(16)
    return source.getrandbits(bits)


def _set_entropy(plan: Plan, seat: Seat, stream: int) -> None:
    _entropy_state.raw = plan.secret + struct.pack("II", seat.worker, stream)


def own_entropy() -> None:
    """For a worker, or a standby that has become one."""
    global _entropy_owner
    _entropy_owner = os.getpid()


def before_factories(plan: Plan, seat: Seat, entropy: int) -> None:
    """With replay, factories that are given the same `entropy` draw the same numbers. Generators
    that nobody seeds still differ from each other, and from run to run."""
    if plan.method != "fork" or entropy:
        # A fork server's workers would otherwise share one stream.
        np.random.seed(_seed(plan, seat, 0, entropy if plan.replay else seat.restarts))
        if plan.forked_state and not entropy:
            np.random.set_state(plan.forked_state)
        watch_for_seeding()
    if plan.replay:
        own_entropy()
        _set_entropy(plan, seat, entropy << 16 & 0xFFFFFFFF)
        np.random.bit_generator.randbits = _next_entropy  # type: ignore[attr-defined]
        random.seed(int.from_bytes(_entropy_state.raw + b"\1", "little"))


def after_factories(plan: Plan, seat: Seat, entropy: int) -> None:
    """A factory's own seed stands."""
    if _bit_generator()._seed_seq is not None:
        np.random.seed(_seed(plan, seat, 1, entropy))


def start_afresh(plan: Plan, seat: Seat) -> None:
    """For a replacement that lost an episode, and must not repeat its past."""
    np.random.seed(_seed(plan, seat, 1, seat.restarts))
    random.seed(_seed(plan, seat, 2, seat.restarts))
    _set_entropy(plan, seat, seat.restarts)
    if _torch_generator():
        _torch_generator().manual_seed(_seed(plan, seat, 2, seat.restarts))


def _region_holding(owner: Any, expected: bytes, before: int = 0) -> Region:
    """Finds a state within its object by its bytes, so that no layout is taken on trust."""
    offset = ctypes.string_at(id(owner), type(owner).__basicsize__).find(expected)
    return (id(owner) + offset - before, before + len(expected)) if offset >= before else _NOWHERE


@functools.lru_cache(maxsize=1)
def _regions(bits: Any) -> list[Region]:
    *words, index = random.getstate()[1]
    python = _region_holding(random._inst, struct.pack("i624I", index, *words))
    twister = spare_normal = _NOWHERE
    if type(bits) is np.random.MT19937:
        state: Any = np.random.get_state()
        twister = _region_holding(bits, state[1].tobytes() + struct.pack("i", state[2]))
        telltale = 0.123456789
        np.random.set_state((*state[:3], 1, telltale))
        spare_normal = _region_holding(np.random.mtrand._rand, struct.pack("d", telltale), 8)
        np.random.set_state(state)
    return [twister, spare_normal, python, (ctypes.addressof(_entropy_state), 16)]


def regions() -> list[Region]:
    """The address and size of each global state. C copies and compares them in nanoseconds, where
    `get_state` takes as long as ten steps. Crash records rely on their order."""
    return _regions(_bit_generator())


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def save_extras() -> list[Any]:
    """The global state that is in none of the regions."""
    torch = _torch_generator()
    return [random._inst.gauss_next, torch and torch.get_state().numpy()]  # type: ignore[attr-defined]


def restore_extras(extras: list[Any]) -> None:
    random._inst.gauss_next, torch_state = extras  # type: ignore[attr-defined]
    if torch_state is not None and _torch_generator():
        _torch_generator().set_state(sys.modules["torch"].from_numpy(torch_state))
