"""Gymnasium's spaces as descriptions that C can read, and back."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space, concatenate

from vecenv._common.bridge import DTYPES

Description = dict[str, Any]

# Whatever is nested deeper, or has more axes, still works: it travels as an object.
_MAX_DEPTH = 16
_MAX_AXES = 11
LEAF_TYPES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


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
    for base in LEAF_TYPES:
        if _batches_as(space, base) and space.dtype in DTYPES and len(space.shape) <= _MAX_AXES:
            return _describe_leaf(space, base)
    if depth < _MAX_DEPTH and _batches_as(space, spaces.Tuple):
        return {
            "type": "Tuple",
            "spaces": [describe(part, is_action, depth + 1) for part in space.spaces],
        }
    if (
        depth < _MAX_DEPTH
        and _batches_as(space, spaces.Dict)
        and all(type(key) is str for key in space.spaces)
    ):
        # An env gets its action's keys in the batched space's order, which may be another.
        ordered: Any = batch_space(copy.deepcopy(space), 1) if is_action else space
        parts = {key: describe(space[key], is_action, depth + 1) for key in ordered.spaces}
        return {"type": "Dict", "spaces": parts}
    return {"type": type(space).__name__}


def describe_in_full(space: Any, is_action: bool) -> Description:
    """Like `describe`, with all that `space_from` needs to make the space again."""
    description = describe(space, is_action)
    if "spaces" in description:
        parts = description["spaces"]
        for key in list(parts) if isinstance(parts, dict) else range(len(parts)):
            parts[key] = describe_in_full(space[key], is_action)
        return {**description, "keys": list(space.spaces)} if type(parts) is dict else description
    if isinstance(space, spaces.MultiBinary) and "dtype" in description:
        return {**description, "is_flat": isinstance(space.n, int)}
    if "dtype" in description:
        return description
    if type(space) is spaces.Text:
        lengths = {"min_length": space.min_length, "max_length": space.max_length}
        return {**description, **lengths, "charset": "".join(space.character_list)}
    if type(space) is spaces.Sequence:
        feature = describe_in_full(space.feature_space, False)
        return {**description, "feature": feature, "stack": space.stack}
    if type(space) is spaces.OneOf:
        return {**description, "choices": [describe_in_full(own, False) for own in space.spaces]}
    raise TypeError(
        f"The space {space} cannot cross the network. Those that can are Box, Discrete, "
        "MultiDiscrete, MultiBinary, Text, Sequence, OneOf, Tuple, and Dict with str keys."
    )


def _bound(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
    bound = np.broadcast_to(value, shape)
    if dtype.kind == "f" or bound.dtype == dtype:
        return bound.astype(dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    is_inside = (bound > low) & (bound < high)
    extreme = np.where(bound >= high, dtype.type(high), dtype.type(low))
    return np.where(is_inside, np.where(is_inside, bound, 0).astype(dtype), extreme)


def space_from(description: Description) -> spaces.Space[Any]:
    """The space that a plug-in or a server described."""
    kind = description["type"]
    if kind == "Dict":
        parts: Any = description["spaces"]
        return spaces.Dict(
            [(key, space_from(parts[key])) for key in description.get("keys", parts)]
        )
    if kind == "Tuple":
        return spaces.Tuple(map(space_from, description["spaces"]))
    if kind == "OneOf":
        return spaces.OneOf(map(space_from, description["choices"]))
    if kind == "Sequence":
        return spaces.Sequence(space_from(description["feature"]), stack=description["stack"])
    if kind == "Text":
        names = ("max_length", "min_length", "charset")
        return spaces.Text(**{name: description[name] for name in names})
    if kind not in [base.__name__ for base in LEAF_TYPES]:
        raise ValueError(f"This release of vecenv knows no space of the type {kind!r}.")
    return _leaf_from(description)


def _leaf_from(description: Description) -> spaces.Space[Any]:
    kind, dtype = description["type"], DTYPES[description["dtype"]]
    shape = tuple(description["shape"])

    def spread(name: str) -> np.ndarray[Any, Any]:
        return _bound(description[name], shape, dtype)

    if kind == "Discrete":
        # Only newer releases of Gymnasium take a dtype.
        extras: Any = {} if dtype == np.int64 else {"dtype": dtype}
        return spaces.Discrete(int(description["n"]), start=int(description["start"]), **extras)
    if kind == "MultiDiscrete":
        return spaces.MultiDiscrete(spread("nvec"), dtype.type, start=spread("start"))
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape[0] if description["is_flat"] else shape)
    return spaces.Box(spread("low"), spread("high"), shape, dtype.type)
