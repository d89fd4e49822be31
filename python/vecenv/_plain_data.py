"""What counts as plain data: values that mean the same in another process."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import enum
import functools
import numbers
import pathlib
import random
import sys
import sysconfig
import types
from collections.abc import Container
from typing import Any, Callable

import gymnasium
import numpy as np

from vecenv._pickling import base_to_keep

ATTRIBUTE_BYTES = 4 << 20
DEEPEST = 16
ITEM_BYTES = 32

SCALARS = frozenset({type(None), bool, int, float, complex, range})
SEQUENCES = (list, tuple, set, frozenset, collections.deque)
GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_CONSTANTS = (
    *(str, bytes, numbers.Number, enum.Enum, type, np.bool_, np.datetime64, np.dtype),
    *(datetime.date, datetime.time, datetime.timedelta, pathlib.PurePath),
)
_BUILT_IN = frozenset({dict, *SEQUENCES})
_NAMESPACES = ("SimpleNamespace", "Namespace")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def once_for_each_class(question: Callable[[type], bool]) -> Callable[[type], bool]:
    return functools.lru_cache(maxsize=1024)(question)


class _Empty:
    pass


@once_for_each_class
def _never_changes(kind: type) -> bool:
    return kind in SCALARS or issubclass(kind, _CONSTANTS)


@once_for_each_class
def _is_frozen_dataclass(kind: type) -> bool:
    options = getattr(kind, "__dataclass_params__", None)
    return bool(options and options.frozen and options.eq)


def is_constant(value: Any) -> bool:
    if type(value) is types.FunctionType:
        # One that can be imported, as opposed to a closure, whose variables may change.
        return "<" not in value.__qualname__
    if _is_frozen_dataclass(type(value)):
        return all(is_constant(getattr(value, field.name)) for field in dataclasses.fields(value))
    return _never_changes(type(value))


def is_own_generator(value: Any) -> bool:
    """The global ones are the worker's, and are saved apart from any env."""
    return (
        issubclass(type(value), GENERATORS)
        and type(value) is not random.SystemRandom
        and value is not np.random.mtrand._rand
        and value is not random._inst
    )


def is_own_array(value: Any) -> bool:
    """Not a window on a simulator's memory, or on memory that other processes share."""
    if type(value) is not np.ndarray or value.dtype.hasobject:
        return False
    owner = value.base
    while isinstance(owner, (np.ndarray, memoryview)):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner is None or type(owner) in (bytes, bytearray)


def _is_from_standard_library(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return False
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    if file is None:
        return kind.__module__ in sys.builtin_module_names
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file


@once_for_each_class
def has_plain_attributes(kind: type) -> bool:
    """Whether to look inside its instances. What can be closed owns something outside Python, and
    its attributes describe that."""
    if not kind.__dictoffset__ or issubclass(kind, (type, gymnasium.envs.registration.EnvSpec)):
        return False
    if hasattr(kind, "vecenv_save"):
        return True
    if _is_from_standard_library(kind):
        return kind.__name__ in _NAMESPACES
    return not any(hasattr(kind, name) for name in ("close", "__del__", "__enter__"))


@once_for_each_class
def _is_only_attributes(kind: type) -> bool:
    if issubclass(kind, gymnasium.Space) or kind is types.SimpleNamespace:
        return True
    ways = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
    return (
        has_plain_attributes(kind)
        and not hasattr(kind, "close")
        and kind.__basicsize__ <= _Empty.__basicsize__
        and all(getattr(kind, name, None) is getattr(_Empty, name, None) for name in ways)
    )


class NotPlain(Exception):
    pass


class TooLarge(Exception):
    pass


class Scales:
    """Weighs values. Objects whose ids are `known` will be referred to, and weigh nothing."""

    def __init__(self, known: Container[int]) -> None:
        self._known = known
        # Whether everything so far can go to the standard pickler as it is.
        self.is_simple = True

    def weigh(self, value: Any) -> int:
        self._left = ATTRIBUTE_BYTES
        self._seen: set[int] = set()
        self._add(value, 0)
        return ATTRIBUTE_BYTES - self._left

    def _charge(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise TooLarge

    def _add(self, value: Any, depth: int) -> None:
        kind = type(value)
        if kind in SCALARS or id(value) in self._seen:
            return
        if id(value) in self._known:
            self.is_simple = False
        elif kind in _BUILT_IN:
            self._add_parts(value, depth)
        elif is_own_array(value):
            base = base_to_keep(value)
            self._charge(value.nbytes if base is None else 0)
            self._add(base, depth)
        elif kind in (str, bytes, bytearray):
            self._charge(len(value))
        elif is_own_generator(value):
            self.is_simple &= kind in GENERATORS
        elif is_constant(value):
            self.is_simple &= isinstance(value, (np.number, np.bool_))
        else:
            self._add_parts(value, depth)

    def _add_parts(self, value: Any, depth: int) -> None:
        parts: Any
        if isinstance(value, dict):
            parts = (value.keys(), value.values())
        elif isinstance(value, SEQUENCES):
            parts = (value,)
        elif type(value) is np.ndarray and value.dtype == object:
            parts = (value.ravel(),)
        elif type(value) is types.MethodType:
            parts = ((value.__self__,),)
        elif _is_only_attributes(type(value)):
            parts = (vars(value).values(),)
        else:
            raise NotPlain
        if depth >= DEEPEST:
            raise TooLarge
        self.is_simple &= type(value) in _BUILT_IN
        self._seen.add(id(value))
        for items in parts:
            self._charge(ITEM_BYTES * len(items))
            if not SCALARS.issuperset(map(type, items)):
                for item in items:
                    self._add(item, depth + 1)
