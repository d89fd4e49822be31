"""Finds an env's random generators wherever it keeps them, and gives them new streams."""

from __future__ import annotations

import builtins
import collections
import gc
import itertools
import random
import types
from collections.abc import Container
from typing import Any

import numpy as np

from vecenv._worker.checkpoint import plain_data

_MAX_OBJECTS = 200_000
# So that one data set does not use up the search.
_MAX_PARTS = 10_000
# Following these would search the whole process.
_NOT_ENTERED = (type, types.ModuleType, types.TracebackType, types.CodeType)
_LEAVES = plain_data.SCALARS | {str, bytes}


def source_of(generator: Any) -> Any:
    """What holds the stream. Several of NumPy's generators may draw from one."""
    return getattr(generator, "_bit_generator", generator)


def _parts_of(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        is_module = "__builtins__" in value or value is vars(builtins)
        return () if is_module else itertools.chain.from_iterable(value.items())
    if kind in plain_data.SEQUENCES:
        return iter(value)
    if kind is np.ndarray:
        return value.flat if value.dtype == object else ()
    return () if issubclass(kind, _NOT_ENTERED) else gc.get_referents(value)


def generators_in(env: Any) -> list[Any]:
    """Breadth first, so that the bound cuts off only what is far from the env."""
    found, seen, queue = [], {id(env): env}, collections.deque([env])
    while queue:
        value = queue.popleft()
        if issubclass(type(value), plain_data.GENERATORS):
            found += [value] if plain_data.is_own_generator(value) else []
        elif len(seen) < _MAX_OBJECTS:
            for part in list(itertools.islice(_parts_of(value), _MAX_PARTS)):
                if type(part) not in _LEAVES and id(part) not in seen:
                    seen[id(part)] = part
                    queue.append(part)
    return found


def reseed(env: Any, seed: int, spared: Container[int]) -> None:
    """Reseeds each generator, unless the id of its `source_of` is in `spared`."""
    for index, generator in enumerate(generators_in(env)):
        source = source_of(generator)
        if id(source) in spared:
            continue
        if isinstance(source, random.Random):
            source.seed(seed % 2**64 << 32 | index)
            continue
        # Setting only the state would leave `spawn` to repeat its old children.
        source.__init__(np.random.SeedSequence(seed % 2**64, spawn_key=(index,)))
        if isinstance(generator, np.random.RandomState):
            generator.set_state({**generator.get_state(legacy=False), "has_gauss": 0})
