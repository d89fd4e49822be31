"""Casts values to their space's dtype and shape, and refuses any cast that would change them."""

from __future__ import annotations

import numbers
import reprlib
from typing import Any

import numpy as np

_NUMBERS = (numbers.Real, np.bool_)


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _as_numbers(value: Any, dtype: np.dtype[Any]) -> np.ndarray[Any, Any] | None:
    try:
        array = np.asarray(value)
    except ValueError:
        return None
    if array.dtype.kind == "f" and dtype.kind != "f" and isinstance(value, (list, tuple)):
        # On the way through floats, a list's large integers would be rounded.
        array = np.asarray(value, object)
    if array.dtype.kind == "O":
        return array if all(isinstance(item, _NUMBERS) for item in array.flat) else None
    return array if array.dtype.kind in "biuf" else None


def _cast(array: np.ndarray[Any, Any], dtype: np.dtype[Any]) -> np.ndarray[Any, Any] | None:
    """None if it changes a value by more than rounding to a float."""
    try:
        with np.errstate(invalid="ignore", over="ignore"):
            cast = np.array(array, dtype, order="C")
    except (OverflowError, ValueError):
        return None
    is_safe = dtype.kind == "f" or np.can_cast(array.dtype, dtype)
    return cast if is_safe or np.all(cast == array) else None


def coerce(
    value: Any, dtype: np.dtype[Any], shape: tuple[int, ...], subject: str
) -> np.ndarray[Any, Any]:
    """Returns a contiguous array. `subject` names the value in the error."""
    array = _as_numbers(value, dtype)
    if array is None:
        raise ValueError(
            f"{subject} is {reprlib.repr(value)}, not numbers of shape {shape} as its space says"
        )
    if array.shape != shape and _without_ones(array.shape) != _without_ones(shape):
        raise ValueError(f"{subject} has shape {array.shape}, but its space has shape {shape}")
    cast = _cast(array, dtype)
    if cast is None:
        culprit = next(row[0] for row in array.reshape(-1, 1) if _cast(row, dtype) is None)
        raise ValueError(f"{subject} holds {culprit}, which its space's dtype {dtype} cannot")
    return cast.reshape(shape)


def coerce_reward(reward: Any) -> float:
    if hasattr(reward, "__float__") and not isinstance(reward, (np.ndarray, np.generic)):
        return float(reward)
    return float(coerce(reward, np.dtype(np.float64), (), "the reward"))
