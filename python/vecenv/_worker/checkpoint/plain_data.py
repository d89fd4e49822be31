"""What counts as plain data: values that mean the same in another process."""

from __future__ import annotations

import collections
import dataclasses
import datetime
import enum
import numbers
import pathlib
import random
import sys
import sysconfig
import types
from typing import Any

import gymnasium
import numpy as np

from vecenv._worker.checkpoint.attributes import cached_by_class, has_fields_in_c, slots_of

# The most that a checkpoint holds of one attribute and of one env, and what an item counts as.
ATTRIBUTE_BYTES = 4 << 20
ENV_BYTES = 16 << 20
ITEM_BYTES = 32

SCALARS = frozenset({type(None), bool, int, float, complex, range})
SEQUENCES = (list, tuple, set, frozenset, collections.deque)
GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_CONSTANTS = (
    *(str, bytes, numbers.Number, enum.Enum, type, np.bool_, np.datetime64, np.dtype),
    *(datetime.date, datetime.time, datetime.timedelta, pathlib.PurePath),
)
_NAMESPACES = ("SimpleNamespace", "Namespace")
# They give classes with slots a `__getstate__` and a `__setstate__` that only copy the fields.
_CLASS_BUILDERS = ("dataclasses", "attr._make")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class _Empty:
    pass


@cached_by_class
def _never_changes(kind: type) -> bool:
    return kind in SCALARS or issubclass(kind, _CONSTANTS)


@cached_by_class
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
    """Whether it is a generator, but not a global one: those are saved with the worker."""
    return (
        issubclass(type(value), GENERATORS)
        and type(value) is not random.SystemRandom
        and getattr(value, "_bit_generator", value) is not np.random.mtrand._rand._bit_generator
        and value is not random._inst
    )


def owner_of_memory(array: Any) -> Any:
    owner = array.base
    while isinstance(owner, (np.ndarray, memoryview)):
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return owner


def is_own_array(value: Any) -> bool:
    """Not a window on a simulator's memory, or on memory that other processes share."""
    if type(value) is not np.ndarray or value.dtype.hasobject:
        return False
    return value.base is None or type(owner_of_memory(value)) in (type(None), bytes, bytearray)


def is_jax_array(value: Any) -> bool:
    kind = getattr(sys.modules.get("jax"), "Array", None)
    return kind is not None and isinstance(value, kind)


def _is_from_standard_library(kind: type) -> bool:
    if kind.__module__ == "__main__":
        return False
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    if file is None:
        return kind.__module__ in sys.builtin_module_names
    return file.startswith(_STANDARD_LIBRARY) and "-packages" not in file


@cached_by_class
def has_plain_attributes(kind: type) -> bool:
    """Whether to look inside its instances. What can be closed owns something outside Python, and
    its attributes describe that."""
    is_all_python = "__slots__" in vars(kind) and not has_fields_in_c(kind)
    has_attributes = kind.__dictoffset__ or slots_of(kind) or is_all_python
    if not has_attributes or issubclass(kind, (type, gymnasium.envs.registration.EnvSpec)):
        return False
    # Such as the stand-in for Atari's emulator, whose adapter saves it.
    if str(kind.__module__).startswith("vecenv._worker.checkpoint."):
        return False
    if hasattr(kind, "vecenv_save"):
        return True
    if _is_from_standard_library(kind):
        return kind.__name__ in _NAMESPACES
    return not any(hasattr(kind, name) for name in ("close", "__del__", "__enter__"))


def _is_default(kind: type, name: str) -> bool:
    method = getattr(kind, name, None)
    is_generated = getattr(method, "__globals__", {}).get("__name__") in _CLASS_BUILDERS
    return is_generated or method is getattr(_Empty, name, None)


@cached_by_class
def is_only_attributes(kind: type) -> bool:
    if issubclass(kind, gymnasium.Space) or kind is types.SimpleNamespace:
        return True
    ways = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")
    return (
        has_plain_attributes(kind)
        and not hasattr(kind, "close")
        and not has_fields_in_c(kind)
        and all(_is_default(kind, name) for name in ways)
    )


class NotPlain(Exception):
    """The value would not mean the same in another process."""


class TooLarge(Exception):
    """The value is past a limit on size or depth."""
