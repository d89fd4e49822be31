"""Values and errors between a server and its client, which send plain data and never a pickle."""

from __future__ import annotations

import builtins
import collections
import contextlib
from typing import Any

import gymnasium
import numpy as np

from vecenv._common import pickling
from vecenv._common.bridge import DTYPES
from vecenv._common.errors import VecEnvError

# As in python/bridge/codec.c and value.h
_MAX_DEPTH = 50
_MAX_AXES = 12
_SCALARS = frozenset({type(None), bool, float, bytes, *(dtype.type for dtype in DTYPES)})
_ERROR_MODULES = {module.__name__: module for module in (builtins, gymnasium.error)}


def _plain(value: Any, depth: int) -> Any:
    kind = type(value)
    if kind in _SCALARS or (kind is int and -(2**63) <= value < 2**63):
        return value
    if kind is str:
        value.encode()  # It raises for a lone surrogate.
        return value
    if kind is np.ndarray and value.dtype in DTYPES and value.ndim <= _MAX_AXES:
        return np.array(value, DTYPES[DTYPES.index(value.dtype)], order="C")
    if kind in (list, tuple, dict, collections.OrderedDict):
        if depth >= _MAX_DEPTH:
            raise ValueError(f"A value nested over {_MAX_DEPTH} deep cannot cross the network.")
        if isinstance(value, dict):
            return {_plain(key, depth + 1): _plain(own, depth + 1) for key, own in value.items()}
        return kind(_plain(item, depth + 1) for item in value)
    subject = f"An array of {value.dtype}" if kind is np.ndarray else f"This {kind.__qualname__}"
    raise TypeError(
        f"{subject} cannot cross the network. What can: None, bool, int of 64 bits, float, str, "
        "bytes, NumPy arrays and scalars of bools, ints and floats, and lists, tuples and dicts "
        "of those."
    )


def dumps(value: Any) -> tuple[Any]:
    """The bridge calls this for a value that it cannot encode. It gets a plain copy, in a tuple."""
    return (_plain(value, 0),)


def describe_error(error: BaseException) -> dict[str, Any]:
    description = {**pickling.error_texts(error), "module": type(error).__module__}
    arguments = error.args
    if isinstance(error, OSError) and error.filename is not None:
        arguments = (*arguments, error.filename, None, error.filename2)
    with contextlib.suppress(Exception):
        description["args"] = _plain(arguments, 1)
    return description


def rebuild_error(env: int, description: dict[str, Any]) -> BaseException:
    """Only Python's and Gymnasium's own exceptions are made again, and none that ends a program."""
    name, message = description["type"], description["message"]
    if "module" not in description:
        return pickling.rebuild_error(env, {"type": name, "message": message})
    kind = getattr(_ERROR_MODULES.get(description["module"]), name, None)
    if isinstance(kind, type) and issubclass(kind, Exception):
        with contextlib.suppress(Exception):
            error = kind(*description.get("args", (message,)))
            return pickling.with_origin(error, env, description)
    return VecEnvError(
        f"env {env} raised {description['module']}.{name}: {message}\n{description['traceback']}"
    )
