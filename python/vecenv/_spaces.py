"""Gymnasium's spaces as descriptions that C can read, and back."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate

from vecenv._bridge import DTYPES

Description = dict[str, Any]

# Whatever is nested deeper, or has more axes, still works: it travels as an object.
_DEEPEST = 16
_MOST_AXES = 11
_LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def _batches_as(space: Any, base: type) -> bool:
    """False for a subclass that has registered its own way of batching."""
    return isinstance(space, base) and (
        concatenate.dispatch(type(space)) is concatenate.dispatch(base)
    )


def _compact(values: Any) -> np.ndarray[Any, Any]:
    array = np.asarray(values)
    is_uniform = array.size > 0 and bool(np.all(array == array.flat[0]))
    return np.array(array.flat[0] if is_uniform else array, order="C")


def _describe_leaf(space: Any, base: type) -> Description:
    limits = {name for name in ("low", "high", "n", "nvec", "start") if hasattr(space, name)}
    return {
        "type": base.__name__,
        "dtype": DTYPES.index(space.dtype),
        "shape": [int(length) for length in space.shape],
        **{name: _compact(getattr(space, name)) for name in sorted(limits)},
    }


def describe(space: Any, is_action: bool, depth: int = 0) -> Description:
    """Parts with a "dtype" travel as columns; those with no "spaces" either, as objects."""
    for base in _LEAF_TYPES:
        if _batches_as(space, base) and space.dtype in DTYPES and len(space.shape) <= _MOST_AXES:
            return _describe_leaf(space, base)
    if depth < _DEEPEST and _batches_as(space, spaces.Tuple):
        return {
            "type": "Tuple",
            "spaces": [describe(part, is_action, depth + 1) for part in space.spaces],
        }
    if (
        depth < _DEEPEST
        and _batches_as(space, spaces.Dict)
        and all(type(key) is str for key in space.spaces)
    ):
        # An env gets its action's keys in the batched space's order, which may be another.
        ordered: Any = batch_space(copy.deepcopy(space), 1) if is_action else space
        parts = {key: describe(space[key], is_action, depth + 1) for key in ordered.spaces}
        return {"type": "Dict", "spaces": parts}
    return {"type": type(space).__name__}


def _bound(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    bound = np.broadcast_to(value, shape)
    if dtype.kind == "f":
        return bound.astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    is_inside = (bound > low) & (bound < high)
    extreme = np.where(bound >= high, dtype.type(high), dtype.type(low))
    return np.where(is_inside, np.where(is_inside, bound, 0).astype(dtype), extreme)


def native_space(description: Description) -> spaces.Space[Any]:
    """The space that a plug-in declared."""
    if description["type"] == "Dict":
        return spaces.Dict([(k, native_space(v)) for k, v in description["spaces"].items()])
    if description["type"] == "Discrete":
        return spaces.Discrete(description["n"])
    dtype, shape = DTYPES[description["dtype"]], tuple(description["shape"])
    low, high = (_bound(description[name], shape, dtype) for name in ("low", "high"))
    return spaces.Box(low, high, shape, dtype.type)
