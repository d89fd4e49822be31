"""Seeds a worker's global random generators, and tells C where their states are in memory.

Neither NumPy nor `random` has a public way to reach those states, hence the private attributes.
"""

from __future__ import annotations

import ctypes
import functools
import random
import struct
import sys
from typing import Any

import numpy as np

from vecenv._common.plan import Plan, WorkerSpec
from vecenv._worker import numpy_entropy

Region = tuple[int, int]

_NOWHERE = (0, 0)
_MAX_WORKERS = 1 << 14
# Whether `random.gauss` has a number left from its last pair, and that number.
_spare = (ctypes.c_double * 2)()
# The state of torch's generator as the factories left it, or True once it is known to have moved.
_undrawn_torch: list[int] | bool | None = None


class _GlobalRandom(random.Random):
    """The class of `random`'s global generator in a worker. It keeps the spare where C sees it."""

    @property
    def gauss_next(self) -> float | None:
        return _spare[1] if _spare[0] else None

    @gauss_next.setter
    def gauss_next(self, value: float | None) -> None:
        _spare[0], _spare[1] = value is not None, value or 0

    def __reduce__(self) -> Any:
        """A copy must have a spare of its own."""
        return random.Random, (), self.getstate()


def _bit_generator() -> Any:
    return np.random.mtrand._rand._bit_generator


def _seed(plan: Plan, spec: WorkerSpec, use: int, restarts: int) -> int:
    """Distinct for every use (0 to 2), worker and replacement in a pool. The gateway spaces its
    servers' seeds by the same 3 a worker."""
    return (plan.entropy + use + 3 * (spec.worker + _MAX_WORKERS * restarts)) % 2**32


def mark_unseeded() -> None:
    """Gives NumPy's global generator a seed sequence, and keeps its state. `np.random.seed` drops
    the sequence, which is how `after_factories` knows that a factory has seeded."""
    state = np.random.get_state(legacy=False)
    _bit_generator().__init__(0)
    np.random.set_state(state)


def _set_entropy(plan: Plan, spec: WorkerSpec, stream: int) -> None:
    numpy_entropy.state.raw = plan.secret + struct.pack("II", spec.worker, stream)


def before_factories(plan: Plan, spec: WorkerSpec, entropy: int) -> None:
    """With replay, factories that are given the same `entropy` draw the same numbers. Generators
    that nobody seeds still differ from each other, and from run to run."""
    if plan.method != "fork" or entropy:
        # A fork server's workers would otherwise share one stream.
        np.random.seed(_seed(plan, spec, 0, entropy if plan.replay else spec.restarts))
        if plan.forked_state and not entropy:
            np.random.set_state(plan.forked_state)
        mark_unseeded()
    if plan.replay:
        numpy_entropy.install()
        _set_entropy(plan, spec, entropy << 16 & 0xFFFFFFFF)
        random.seed(int.from_bytes(numpy_entropy.state.raw + b"\1", "little"))


def after_factories(plan: Plan, spec: WorkerSpec, entropy: int) -> None:
    """Gives each worker a stream of its own, unless a factory called `np.random.seed`."""
    if _bit_generator()._seed_seq is not None:
        np.random.seed(_seed(plan, spec, 1, entropy))
    _note_torch(has_moved=False)


def reseed(plan: Plan, spec: WorkerSpec, stream: int) -> None:
    """For a worker whose envs must not draw again the numbers that they drew in another."""
    np.random.seed(_seed(plan, spec, 1, stream))
    random.seed(_seed(plan, spec, 2, stream))
    _set_entropy(plan, spec, stream)
    if _torch_generator():
        has_moved = has_torch_moved()
        _torch_generator().manual_seed(_seed(plan, spec, 2, stream))
        _note_torch(has_moved)


def _region_holding(owner: Any, expected: bytes, before: int = 0) -> Region:
    """Finds a state within its object by its bytes, so that no layout is taken on trust."""
    offset = ctypes.string_at(id(owner), type(owner).__basicsize__).find(expected)
    return (id(owner) + offset - before, before + len(expected)) if offset >= before else _NOWHERE


def _spare_region() -> Region:
    own: Any = random._inst
    own.__class__, own.gauss_next = _GlobalRandom, own.gauss_next
    return ctypes.addressof(_spare), ctypes.sizeof(_spare)


def _library_regions(bits: Any) -> list[Region]:
    *words, index = random.getstate()[1]
    python = _region_holding(random._inst, struct.pack("i624I", index, *words))
    twister = cached_gauss = _NOWHERE
    if type(bits) is np.random.MT19937:
        state: Any = np.random.get_state()
        twister = _region_holding(bits, state[1].tobytes() + struct.pack("i", state[2]))
        marker = 0.123456789
        np.random.set_state((*state[:3], 1, marker))
        cached_gauss = _region_holding(np.random.mtrand._rand, struct.pack("d", marker), 8)
        np.random.set_state(state)
    return [twister, cached_gauss, python]


@functools.lru_cache(maxsize=1)
def _regions(bits: Any) -> list[Region]:
    return [*_library_regions(bits), (ctypes.addressof(numpy_entropy.state), 16), _spare_region()]


def regions() -> list[Region]:
    """The address and size of each global state. C copies and compares them in nanoseconds, where
    `get_state` takes as long as ten steps. Crash records rely on their order."""
    return _regions(_bit_generator())


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def _torch_state() -> Any:
    """Not through NumPy, which torch may have been built without."""
    return _torch_generator() and _torch_generator().get_state().tolist()


def _note_torch(has_moved: bool) -> None:
    global _undrawn_torch
    _undrawn_torch = has_moved or _torch_state()


def has_torch_moved() -> bool:
    """Since the factories. A later import of torch counts, since its first state was never seen."""
    if _undrawn_torch is not True and _torch_state() != _undrawn_torch:
        _note_torch(has_moved=True)
    return _undrawn_torch is True


def save_extras() -> list[Any]:
    """Torch's state is in no region. The spare is here too, since stored checkpoints have it."""
    torch = _torch_generator()
    return [random._inst.gauss_next, torch and torch.get_state().numpy()]  # type: ignore[attr-defined]


def restore_extras(extras: list[Any], had_torch_moved: bool) -> bool:
    """Returns whether torch's generator was restored."""
    random._inst.gauss_next, torch_state = extras  # type: ignore[attr-defined]
    if torch_state is None or not _torch_generator():
        return False
    _torch_generator().set_state(sys.modules["torch"].from_numpy(torch_state))
    _note_torch(had_torch_moved)
    return True


class InLearner:
    """This module's functions for envs that run in the learner, where nothing may be patched.

    C exchanges the states in `regions` with the envs' own while those run. What is in no region,
    such as torch's generator, stays the learner's, and is neither seeded nor saved.
    """

    def __init__(self) -> None:
        self._bits = _bit_generator()  # it owns the memory of a region
        self._regions = [*_library_regions(self._bits), _NOWHERE, _NOWHERE]
        twister, _, python, *_ = self._regions
        self._has_numpy, self._has_python = twister != _NOWHERE, python != _NOWHERE
        self._spare: float | None = None

    def regions(self) -> list[Region]:
        return self._regions

    def exchange_spare(self) -> None:
        own: Any = random._inst
        own.gauss_next, self._spare = self._spare, own.gauss_next

    def before_factories(self, plan: Plan, spec: WorkerSpec, entropy: int) -> None:
        if self._has_numpy:
            mark_unseeded()
        if self._has_python:
            random.seed()

    def after_factories(self, plan: Plan, spec: WorkerSpec, entropy: int) -> None:
        if self._has_numpy and self._bits._seed_seq is not None:
            np.random.seed(_seed(plan, spec, 1, entropy))

    def reseed(self, plan: Plan, spec: WorkerSpec, stream: int) -> None:
        if self._has_numpy and self._bits is _bit_generator():
            np.random.seed(_seed(plan, spec, 1, stream))
        if self._has_python:
            random.seed(_seed(plan, spec, 2, stream))

    def has_torch_moved(self) -> bool:
        return False

    def save_extras(self) -> list[Any]:
        return [random._inst.gauss_next, None]  # type: ignore[attr-defined]

    def restore_extras(self, extras: list[Any], had_torch_moved: bool) -> bool:
        return restore_extras([extras[0], None], had_torch_moved)
