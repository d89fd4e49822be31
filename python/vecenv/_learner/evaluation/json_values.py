"""Any value as what JSON can hold: for people to read, or to tell it from other values."""

from __future__ import annotations

import contextlib
import enum
import inspect
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, Callable

import numpy as np


def _convert(value: Any, describe: Callable[[Any], Any], parents: tuple[int, ...] = ()) -> Any:
    """`describe` gives a simpler value in place of one of an unknown type."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if id(value) in parents:
        return "..."
    parents = (*parents, id(value))

    def convert(part: Any) -> Any:
        return _convert(part, describe, parents)

    if isinstance(value, np.floating):  # `tolist` leaves a longdouble as it is
        return float(value)
    if isinstance(value, Mapping):
        return {str(convert(key)): convert(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(convert, value))
    if isinstance(value, (set, frozenset)):
        return sorted(map(convert, value), key=json.dumps)
    if isinstance(value, (bytes, complex, enum.Enum, np.complexfloating)):
        return repr(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(type(value), "tolist"):
        with contextlib.suppress(Exception):  # as from a sparse tensor
            return convert(value.tolist())
    return convert(describe(value))


def _text_of(value: Any) -> str:
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__qualname__}>"


def readable(value: Any) -> Any:
    """Arrays, tuples and sets become lists, keys become strings, and other objects their repr."""
    return _convert(value, _text_of)


def _contents_of(value: Any) -> Any:
    if inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value):
        return getattr(value, "__qualname__", value.__name__)
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return reduced
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def canonical(value: Any) -> bytes:
    """The same in every process. An object stands for what pickle would store of it, since its repr
    may hold an address, or leave things out. A class or a function stands for its name."""
    return json.dumps(_convert(value, _contents_of), sort_keys=True).encode()
