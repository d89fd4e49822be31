"""Tells whether containers of constants have changed, by type and bits, without a copy of them.

`==` cannot: it takes 0 for False, and 0.0 for -0.0. The standard pickler serves as a walk at the
speed of C. Its bytes go only into a hash, and it calls no object's `__reduce__`.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import hashlib
import pickle
import types
from typing import Any

import numpy as np

from vecenv._worker.checkpoint import plain_data
from vecenv._worker.checkpoint.plain_data import NotPlain, TooLarge

# To copy it is quicker than to look the algorithm up, and writes to fewer shared pages.
_EMPTY = hashlib.sha1(usedforsecurity=False)


class _Hash:
    def __init__(self, limit: int) -> None:
        self.hash, self.size, self._limit = _EMPTY.copy(), 0, limit

    def write(self, data: Any) -> None:
        self.size += len(data)
        if self.size > self._limit:
            raise TooLarge
        self.hash.update(data)


def _bits_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(value)
    if type(value) is collections.deque:
        return value.maxlen, list(value)
    if not plain_data.is_constant(value):
        raise NotPlain
    if isinstance(value, (type, types.FunctionType)):
        return value.__module__, value.__qualname__
    if isinstance(value, np.generic):
        return str(value.dtype) if value.dtype.kind in "mM" else None, value.tobytes()
    if isinstance(value, enum.Enum):
        return value._name_ or value._value_
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return value.__getnewargs__() if hasattr(value, "__getnewargs__") else repr(value)


class _Walker(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """The pickler asks about all but the built-in scalars and containers."""
        if value is slice:
            return NotImplemented
        return slice, (type(value).__module__, type(value).__qualname__, _bits_of(value))


def fingerprint(value: Any, limit: int = plain_data.ATTRIBUTE_BYTES) -> tuple[bytes, int]:
    """A digest and the bytes that went into it, or no digest if it is not plain or is too large."""
    file = _Hash(limit)
    walker = _Walker(file, 5)
    # Without a memo, it does not matter which equal parts are one object.
    walker.fast = True
    try:
        walker.dump(value)
    except Exception:
        return b"", min(file.size, limit)
    return file.hash.digest(), file.size
