"""The info columns that the bridge cannot batch by itself."""

from __future__ import annotations

import sys
import warnings
from typing import Any

import numpy as np

from vecenv._common import bridge
from vecenv._learner.faults import FaultLog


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


def info_of(infos: dict[Any, Any], row: int) -> dict[Any, Any]:
    """The dict that this row's env gave."""
    return {
        key: info_of(column, row) if isinstance(column, dict) else column[row]
        for key, column in infos.items()
        if f"_{key}" in infos and infos[f"_{key}"][row]
    }


def add_column(infos: dict[str, Any], key: str, column: Any, mask: Any) -> None:
    """What the envs put under that key moves to "own_" and the key."""
    if key in infos:
        infos[f"own_{key}"], infos[f"_own_{key}"] = infos[key], infos[f"_{key}"]
    infos[key], infos[f"_{key}"] = column, mask


def add_env_ids(infos: dict[str, Any], env_ids: np.ndarray[Any, Any]) -> None:
    add_column(infos, "env_id", env_ids, env_ids >= 0)


class FaultColumn(np.ndarray):  # type: ignore[type-arg,unused-ignore]
    """`infos["fault"]`. It has its own type so that conversions of arrays can leave it alone."""


# Gymnasium's functions that convert infos, and raise for any object that is not a number.
_CONVERSIONS = {
    "array_conversion": ("array_conversion",),
    "numpy_to_torch": ("numpy_to_torch",),
    "jax_to_numpy": ("jax_to_numpy", "numpy_to_jax"),
    "jax_to_torch": ("jax_to_torch",),
}


def _unchanged(value: Any, *_: Any, **__: Any) -> Any:
    return value


def _exempt_faults_from_conversion() -> None:
    for module, names in _CONVERSIONS.items():
        for name in names:
            function = getattr(sys.modules.get(f"gymnasium.wrappers.{module}"), name, None)
            # In newer releases, all but the first are partials of it.
            if function and hasattr(function, "registry") and FaultColumn not in function.registry:
                function.register(FaultColumn, _unchanged)


def add_faults(infos: dict[str, Any], log: FaultLog, fault_ids: Any, cuts: Any) -> None:
    """Either may be None. What other envs put under "fault" is kept."""
    if cuts is not None:
        add_column(infos, "fault_truncated", cuts, cuts.copy())
    if fault_ids is None:
        return
    _exempt_faults_from_conversion()
    column = np.full(len(fault_ids), None, object)
    mask = infos.get("_fault", np.zeros(len(column), bool))
    own = infos.get("fault")
    for row in np.flatnonzero(mask).tolist():
        column[row] = own if isinstance(own, dict) or own is None else own[row]
    for row in np.flatnonzero(fault_ids).tolist():
        column[row], mask[row] = log[int(fault_ids[row])], True
    infos["fault"], infos["_fault"] = column.view(FaultColumn), mask
