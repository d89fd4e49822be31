"""Plain data as values that the bridge encodes without a pickle, for checkpoints that travel.

What the bridge has a type for, and that has no parts, stands for itself. All else is a tuple of a
tag, a number and the parts. `("same", number)` is an object that came before. Reading imports
nothing, and calls only the makers that are listed here. Functions, methods and most classes have no
form, since the env would go on to call them.
"""

from __future__ import annotations

import collections
import datetime
import enum
import functools
import itertools
import math
import pathlib
import random
import sys
import types
from collections.abc import Mapping
from typing import Any, Callable

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from vecenv import _plain_data as plain
from vecenv._pickling import base_to_keep

VERSION = 1

# Short of the bridge's limits, past which it would pickle.
_DEEPEST = 38
_MOST_TUPLES = 1 << 19

_NUMBERS = [np.dtype(code).type for code in "?bhilBHILefd"]
_LEAVES = frozenset({type(None), bool, float, bytes, *_NUMBERS})
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_MUTABLE: dict[str, Any] = {
    kind.__name__: kind for kind in (list, set, collections.deque, *_MAPPINGS)
}
_BITS = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
_REDUCED = (
    *(range, pathlib.PosixPath, pathlib.PurePosixPath),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
)
# By name, so that workers need not import them.
_WRITTEN_OUT = (("decimal", "Decimal"), ("fractions", "Fraction"))
# The classes that may be values, such as a defaultdict's factory.
_CLASSES = {kind.__name__: kind for kind in (bool, int, float, str, tuple, *_MUTABLE.values())}
_CLASSES.update({np.dtype(kind).str: kind for kind in _NUMBERS})
_CLASS_NAMES = {kind: name for name, kind in _CLASSES.items()}
_INERT = _LEAVES | {int, str, np.random.SeedSequence, *_BITS, *_REDUCED}


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def is_inert(value: Any) -> bool:
    """Whether a library that looks into it will meet no object of the env's or the user's."""
    if type(value) in (list, tuple, dict):
        return all(map(is_inert, value.items() if type(value) is dict else value))
    return type(value) in _INERT or (type(value) is np.ndarray and not value.dtype.hasobject)


def _class_named(module: str, name: str) -> Any:
    """Not by getattr, which may import. A class from a function or from another process's main
    module is in no module, and is found if no other has its name."""
    named: Any = sys.modules.get(module)
    for part in name.split("."):
        named = vars(named).get(part) if isinstance(named, (type, types.ModuleType)) else None
    if isinstance(named, type):
        return named
    found, pending = {}, [object]
    while pending:
        new = {id(own): own for own in type.__subclasses__(pending.pop()) if id(own) not in found}
        found.update(new)
        pending += new.values()
    alike = [own for own in found.values() if own.__qualname__ == name and own.__module__ == module]
    return alike[0] if len(alike) == 1 else None


@functools.lru_cache(maxsize=1024)
def _tag_of_class(kind: type) -> str | None:
    if _class_named(kind.__module__, kind.__qualname__) is not kind:
        return None
    if (kind.__module__, kind.__qualname__) in _WRITTEN_OUT:
        return "number"
    if issubclass(kind, enum.Enum):
        is_usual = getattr(kind._missing_, "__module__", None) == "enum"
        return "flag" if issubclass(kind, enum.Flag) and is_usual else "enum"
    if issubclass(kind, tuple):
        return "namedtuple" if hasattr(kind, "_make") and not hasattr(kind, "__del__") else None
    has_more = kind.__itemsize__ or any(vars(base).get("__slots__") for base in kind.__mro__)
    return "object" if plain._is_only_attributes(kind) and not has_more else None


def _dtype(description: Any) -> Any:
    dtype = descr_to_dtype(description)
    _require(dtype.itemsize and not dtype.hasobject, f"bytes cannot stand for {dtype}")
    return dtype


def _description_of(dtype: Any) -> Any:
    is_usual = dtype.itemsize and not (dtype.hasobject or dtype.metadata or dtype.subdtype)
    if not is_usual or _dtype(description := dtype_to_descr(dtype)) != dtype:
        raise plain.NotPlain
    return description


def _array(data: bytes, dtype: Any, order: Any, *shape: int) -> Any:
    return np.frombuffer(data, _dtype(dtype)).reshape(shape, order=order).copy(order)


def _view(base: Any, dtype: Any, shape: Any, offset: int, strides: Any, is_writeable: bool) -> Any:
    # NumPy's own check can overflow.
    dtype = _dtype(dtype)
    spans = [(int(length) - 1) * int(stride) for length, stride in zip(shape, strides)]
    first = int(offset) + sum(span for span in spans if span < 0)
    end = first + sum(map(abs, spans)) + dtype.itemsize
    _require(len(shape) == len(strides) and min(shape, default=1) > 0, "a view has no shape")
    _require(first >= 0 and end <= base.nbytes, "a view overruns its base")
    view = np.ndarray(shape, dtype, base, offset, strides)
    view.flags.writeable = is_writeable
    return view


def _with_state(generator: Any, state: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    else:
        (generator.setstate if type(generator) is random.Random else generator.set_state)(state)
    return generator


def _bits(kind: Any, seed: Any, state: Any) -> Any:
    return _with_state(kind(0 if seed is None else seed), state)


# For each class: its parts, which are all inert, and what makes it from them.
_WAYS: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    int: (lambda n: [f"{n:x}"], lambda digits: int(digits, 16)),
    str: (lambda s: [s.encode(errors="surrogatepass")], lambda b: b.decode(errors="surrogatepass")),
    complex: (lambda z: [z.real, z.imag], complex),
    bytearray: (lambda data: [bytes(data)], lambda data: bytearray(memoryview(data))),
    random.Random: (lambda r: [r.getstate()], lambda state: _with_state(random.Random(0), state)),
    np.random.Generator: (lambda g: [g.bit_generator], np.random.Generator),
    np.random.SeedSequence: (lambda s: [s.state], lambda state: np.random.SeedSequence(**state)),
    np.random.RandomState: (
        lambda r: [r._bit_generator, r.get_state(legacy=False)],
        lambda bits, state: _with_state(np.random.RandomState(bits), state),
    ),
    **{own: (lambda b: [b._seed_seq, b.state], functools.partial(_bits, own)) for own in _BITS},
    **{own: (lambda value: value.__reduce_ex__(4)[1], own) for own in _REDUCED},
}
_MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: make for kind, (_, make) in _WAYS.items()},
    "array": _array,
    "view": _view,
    "dtype": _dtype,
    "scalar": lambda array: array[()],
    "class": _CLASSES.__getitem__,
}


def _take_apart(value: Any) -> tuple[str, Any]:
    kind: Any = type(value)
    if kind in _WAYS:
        return kind.__name__, _WAYS[kind][0](value)
    if kind is np.ndarray:
        if value.dtype == object:
            return "objects", [value.shape, *value.flat]
        dtype = _description_of(value.dtype)
        if value.size and (base := base_to_keep(value)) is not None:
            offset = value.__array_interface__["data"][0] - base.__array_interface__["data"][0]
            return "view", [base, dtype, value.shape, offset, value.strides, value.flags.writeable]
        order = "F" if value.flags.fnc else "C"
        return "array", [value.tobytes(order), dtype, order, *value.shape]
    if kind in _MAPPINGS and not getattr(value, "__dict__", None):
        factory = getattr(value, "default_factory", None)
        return kind.__name__, [factory, *itertools.chain.from_iterable(value.items())]
    if kind in (list, set, collections.deque):
        return kind.__name__, [getattr(value, "maxlen", None), *value]
    if kind in (tuple, frozenset):
        return kind.__name__, value
    if isinstance(value, np.generic) and kind is value.dtype.type:
        return "scalar", [np.array(value)]
    if isinstance(value, np.dtype):
        return "dtype", [_description_of(value)]
    if kind is type and value in _CLASS_NAMES:
        return "class", [_CLASS_NAMES[value]]
    tag, name = _tag_of_class(kind), (kind.__module__, kind.__qualname__)
    if tag == "number":
        return tag, [*name, str(value)]
    if tag == "object":
        return tag, [*name, *itertools.chain.from_iterable(vars(value).items())]
    if tag == "namedtuple" and not getattr(value, "__dict__", None):
        return tag, [*name, *value]
    if tag == "flag" or (tag == "enum" and value._name_ in kind.__members__):
        return tag, [*name, value._value_ if tag == "flag" else value._name_]
    raise plain.NotPlain


class Writer:
    """The factory's objects, which are `known` by id, are written as their paths."""

    def __init__(self, known: Mapping[int, Any] = types.MappingProxyType({})) -> None:
        self._known = known
        # It holds each object, so that no other gets its id.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._tuples = 0

    def write(self, value: Any) -> Any:
        """Raises NotPlain or TooLarge, and then has no memory of any part of the value."""
        numbers, tuples = len(self._numbers), self._tuples
        try:
            return self._write(value, 0)
        except (plain.NotPlain, plain.TooLarge):
            while len(self._numbers) > numbers:
                self._numbers.popitem()
            self._tuples = tuples
            raise

    def _number(self, value: Any) -> int:
        return self._numbers.setdefault(id(value), (len(self._numbers), value))[0]

    def _write(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _LEAVES or (kind is int and -(1 << 63) <= value < 1 << 63):
            return value
        if kind is str and value.isascii():
            return value
        self._tuples += 1
        if depth >= _DEEPEST or self._tuples > _MOST_TUPLES:
            raise plain.TooLarge
        if id(value) in self._numbers:
            return "same", self._number(value)
        if id(value) in self._known:
            tag, parts = "path", self._known[id(value)][0].path
        else:
            tag, parts = _take_apart(value)
        # What can be made before its parts may be among them.
        if tag in _MUTABLE or tag in ("object", "objects"):
            self._number(value)
        written = [self._write(part, depth + 1) for part in parts]
        return tag, self._number(value), *written


class Reader:
    """Reads what one Writer wrote, in the same order."""

    def __init__(self, object_at: Callable[[Any], Any] | None = None) -> None:
        self._object_at = object_at
        self._made: dict[int, Any] = {}
        self._class_named = functools.lru_cache(maxsize=None)(_class_named)

    def read(self, form: Any) -> Any:
        if type(form) is not tuple:
            _require(type(form) in _LEAVES or type(form) in (int, str), "a value has no tag")
            return form
        tag, number, *parts = form
        if tag == "same":
            return self._made[number]
        try:
            made = self._make(tag, number, map(self.read, parts))
        except StopIteration:
            # Or it would pass for the end of the parts of the value around this one.
            raise ValueError(f"a {tag} lacks a part") from None
        # In a cycle through a tuple, the tuple has been made meanwhile.
        return self._made.setdefault(number, made)

    def _make(self, tag: str, number: int, parts: Any) -> Any:
        if tag in _MAKERS:
            arguments = list(parts)
            _require(is_inert(arguments), f"a {tag} is made of objects")
            return _MAKERS[tag](*arguments)
        if tag in ("tuple", "frozenset"):
            return tuple(parts) if tag == "tuple" else frozenset(parts)
        if tag == "path" and self._object_at:
            return self._object_at(tuple(parts))
        if tag == "objects":
            shape = next(parts)
            _require(is_inert(shape) and math.prod(shape) <= 1 << 24, "an array is too large")
            array = self._made[number] = np.empty(shape, object)
            for index in np.ndindex(*shape):
                array[index] = next(parts)
            return array
        if tag in _MUTABLE:
            kind, option = _MUTABLE[tag], next(parts)
            options = {"deque": ((), option), "defaultdict": (option,)}.get(tag, ())
            made = self._made[number] = kind(*options)
            if kind in _MAPPINGS:
                for key in parts:
                    made[key] = next(parts)
            else:
                (made.update if kind is set else made.extend)(parts)
            return made
        _require(tag in ("object", "number", "namedtuple", "enum", "flag"), f"{tag!r} is no tag")
        module, name = next(parts), next(parts)
        _require(type(module) is type(name) is str, "a class has no name")
        kind = self._class_named(module, name)
        is_right = kind is not None and _tag_of_class(kind) == tag
        _require(is_right, f"{module}.{name} is no plain {tag} here")
        if tag == "number":
            return kind(str.__str__(next(parts)))
        if tag == "namedtuple":
            return tuple.__new__(kind, parts)
        if tag == "enum":
            return kind.__members__[next(parts)]
        if tag == "flag":
            return enum.Enum.__new__(kind, int.__index__(next(parts)))
        is_namespace = kind is types.SimpleNamespace
        made = self._made[number] = kind() if is_namespace else object.__new__(kind)
        for key in parts:
            vars(made)[key] = next(parts)
        return made
