"""The info columns that the bridge cannot batch by itself."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from vecenv._common import bridge


def _is_numeric(value: Any) -> bool:
    """Whether Gymnasium would give this value a column of its own dtype."""
    return type(value) in (int, float, bool) or isinstance(value, (np.number, np.ndarray))


def _family(dtype: np.dtype[Any]) -> str:
    return "number" if dtype.kind in "biufc" else dtype.kind


def _holds(dtype: np.dtype[Any], value: np.ndarray[Any, Any], rounding: bool) -> bool:
    """Whether `dtype` keeps the value, or with `rounding`, at least the nearest float to it."""
    if value.dtype == dtype or dtype.kind == "O":
        return True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cast = value.astype(dtype)
    if rounding and dtype.kind in "fc" and np.can_cast(value.dtype, dtype, "same_kind"):
        return bool(np.all(np.isfinite(cast) == np.isfinite(value)))
    both_nan = (cast != cast) & (value != value)
    return bool(np.all((cast.astype(object) == value.astype(object)) | both_nan))


def _common_dtype(arrays: list[np.ndarray[Any, Any]]) -> np.dtype[Any] | None:
    """The first value's dtype, as in Gymnasium, unless that would change another value."""
    first: np.dtype[Any] = arrays[0].dtype
    kinds = {(array.shape, _family(array.dtype)) for array in arrays}
    if len(kinds) > 1:
        return None
    if all(_holds(first, array, rounding=True) for array in arrays):
        return first
    wider = np.result_type(*{array.dtype for array in arrays})
    return wider if all(_holds(wider, array, rounding=False) for array in arrays) else None


def _as_arrays(values: list[Any]) -> list[np.ndarray[Any, Any]] | None:
    if not _is_numeric(values[0]):
        return None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            return [np.asarray(value) for value in values]
    except Exception:
        return None


def merge_mixed(cells: list[tuple[int, Any]], num_envs: int) -> np.ndarray[Any, Any]:
    """Makes one column of values that differ in type or shape, and changes none of them."""
    arrays = _as_arrays([value for _, value in cells])
    dtype = _common_dtype(arrays) if arrays else None
    if arrays and dtype is not None:
        column = np.zeros((num_envs, *arrays[0].shape), dtype)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for (env, _), array in zip(cells, arrays):
                column[env, ...] = array
        return column
    column = np.full(num_envs, None, object)
    for env, value in cells:
        column[env] = value
    return column


bridge.set_info_merger(merge_mixed)


def add_column(infos: dict[str, Any], key: str, column: np.ndarray[Any, Any], mask: Any) -> None:
    """What the envs put under that key moves to "own_" and the key."""
    if key in infos:
        infos[f"own_{key}"], infos[f"_own_{key}"] = infos[key], infos[f"_{key}"]
    infos[key], infos[f"_{key}"] = column, mask


def add_env_ids(infos: dict[str, Any], env_ids: np.ndarray[Any, Any]) -> None:
    add_column(infos, "env_id", env_ids, env_ids >= 0)


def add_faults(infos: dict[str, Any], faults: dict[int, Any], num_envs: int) -> None:
    """Sets infos["fault"] and its mask, keeping what other envs put under that key."""
    column = np.full(num_envs, None, object)
    mask = infos.get("_fault", np.zeros(num_envs, bool))
    own = infos.get("fault")
    for env in np.flatnonzero(mask).tolist():
        column[env] = own if isinstance(own, dict) or own is None else own[env]
    for env, fault in faults.items():
        column[env], mask[env] = fault, True
    infos["fault"], infos["_fault"] = column, mask
