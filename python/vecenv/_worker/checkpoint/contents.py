"""Reads and replaces what is in an array, a generator or a container, keeping the object itself, so
that all who refer to it see the change."""

from __future__ import annotations

import collections
import random
from typing import Any

import numpy as np

_FLAT = frozenset({type(None), bool, int, float, str})


def content_of(value: Any) -> Any:
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.random.RandomState):
        return value.get_state(legacy=False)
    if isinstance(value, (np.random.Generator, np.random.BitGenerator)):
        bits: Any = getattr(value, "bit_generator", value)
        if type(seeds := bits._seed_seq) is not np.random.SeedSequence:
            return bits.state, 0
        return bits.state, seeds.n_children_spawned, seeds.entropy, seeds.spawn_key
    if isinstance(value, (np.ndarray, bytearray)):
        return value.copy()
    return dict(value) if isinstance(value, dict) else list(value)


def copy_of_table(table: Any) -> Any:
    """Constants are shared with it, which makes this many times faster than `deepcopy`."""
    kind = type(table)
    if kind is dict:
        return dict(zip(table, copy_of_table(list(table.values()))))
    if kind not in (list, tuple, collections.deque):
        return table.copy() if kind in (set, bytearray) else table
    items = list(table if _FLAT.issuperset(map(type, table)) else map(copy_of_table, table))
    return kind(items, table.maxlen) if kind is collections.deque else kind(items)


def _fill_seeds(seeds: Any, spawned: int, *origin: Any) -> None:
    """They decide what `spawn` gives. Version 1 of the form has no origin."""
    entropy, key = origin or (seeds.entropy, seeds.spawn_key)
    if (
        spawned != seeds.n_children_spawned
        or entropy is not seeds.entropy
        or key != seeds.spawn_key
    ):
        options = {"spawn_key": key, "pool_size": seeds.pool_size, "n_children_spawned": spawned}
        seeds.__init__(entropy, **options)


def fill(target: Any, content: Any) -> None:
    if isinstance(target, np.ndarray):
        target[...] = content
    elif isinstance(target, random.Random):
        target.setstate(content)
    elif isinstance(target, np.random.RandomState):
        target.set_state(content)
    elif isinstance(target, (np.random.Generator, np.random.BitGenerator)):
        bits: Any = getattr(target, "bit_generator", target)
        bits.state = content[0]
        if type(bits._seed_seq) is np.random.SeedSequence:
            _fill_seeds(bits._seed_seq, *content[1:])
    elif isinstance(target, dict):
        target.clear()
        # Not update, which a Counter has another meaning for.
        for key, item in content.items():
            target[key] = item
    else:
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(content)
