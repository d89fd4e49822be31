"""Casts values to their space's dtype and shape, and refuses any cast that would change them."""

from __future__ import annotations

import reprlib
from typing import Any

import numpy as np


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def _as_numbers(value: Any) -> np.ndarray[Any, Any] | None:
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O":
            array = np.asarray(array.tolist())
    except ValueError:
        return None
    return array if array.dtype.kind in "biuf" else None


def coerce(
    value: Any, dtype: np.dtype[Any], shape: tuple[int, ...], subject: str
) -> np.ndarray[Any, Any]:
    """Returns a contiguous array. `subject` names the value in the error."""
    array = _as_numbers(value)
    if array is None:
        raise ValueError(
            f"{subject} is {reprlib.repr(value)}, not numbers of shape {shape} as its space says"
        )
    if array.shape != shape and _without_ones(array.shape) != _without_ones(shape):
        raise ValueError(f"{subject} has shape {array.shape}, but its space has shape {shape}")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = np.array(array, dtype, order="C")
    if dtype.kind != "f" and not np.can_cast(array.dtype, dtype) and np.any(cast != array):
        culprit = array[cast != array].flat[0]
        raise ValueError(f"{subject} holds {culprit}, which its space's dtype {dtype} cannot")
    return cast.reshape(shape)
