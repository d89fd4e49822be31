"""The form of a checkpoint's values, which the bridge encodes without pickle, and its reader.

What the bridge has a type for, and that has no parts, stands for itself. All else is a tuple of a
tag, a number or None, and the parts. `("same", number)` is an object that came before.

Where pickles are allowed, classes and functions are "pickle" leaves. Where they are not, reading
imports nothing and calls only the makers that are listed here. Functions, methods and most classes
then have no form, since the env would go on to call them.
"""

from __future__ import annotations

import collections
import datetime
import enum
import functools
import importlib
import math
import pathlib
import pickle
import random
import sys
import types
from typing import Any, Callable

import numpy as np
from numpy.lib.format import descr_to_dtype

from vecenv._common.pickling import all_classes
from vecenv._worker.checkpoint import plain_data
from vecenv._worker.checkpoint.attributes import attributes_of
from vecenv._worker.checkpoint.contents import fill

# Version 2 only added tags, and versions 3 and 4 only changed what the checkpoint holds.
VERSION = 4

_NUMBERS = [np.dtype(code).type for code in "?bhilBHILefd"]
SMALL = frozenset({type(None), bool, float, *_NUMBERS})
_LEAVES = SMALL | {bytes}
MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
MUTABLE: dict[str, Any] = {
    kind.__name__: kind for kind in (list, set, collections.deque, *MAPPINGS)
}
_BITS = (np.random.PCG64, np.random.PCG64DXSM, np.random.MT19937, np.random.Philox, np.random.SFC64)
_REDUCED = (
    *(range, pathlib.PosixPath, pathlib.PurePosixPath),
    *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone),
)
# Numbers that are written as text. They are given by name, so that workers need not import them.
_TEXT_NUMBERS = (("decimal", "Decimal"), ("fractions", "Fraction"))
# The classes that may be values, such as a defaultdict's factory.
CLASSES = {kind.__name__: kind for kind in (bool, int, float, str, tuple, *MUTABLE.values())}
CLASSES.update({np.dtype(kind).str: kind for kind in _NUMBERS})
_INERT = _LEAVES | {int, str, np.random.SeedSequence, *_BITS, *_REDUCED}


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def is_inert(value: Any) -> bool:
    """Whether it is safe to pass to a constructor: no part of it can run the user's code."""
    if type(value) in (list, tuple, dict):
        return all(map(is_inert, value.items() if type(value) is dict else value))
    return type(value) in _INERT or (type(value) is np.ndarray and not value.dtype.hasobject)


def _class_named(module: str, name: str) -> Any:
    """Finds a class without getattr, which may import. One that no module holds, such as a class
    defined in a function, is found if no other class has its name."""
    named: Any = sys.modules.get(module)
    for part in name.split("."):
        named = vars(named).get(part) if isinstance(named, (type, types.ModuleType)) else None
    if isinstance(named, type):
        return named
    alike = [k for k in all_classes() if k.__qualname__ == name and k.__module__ == module]
    return alike[0] if len(alike) == 1 else None


@functools.lru_cache(maxsize=1024)
def tag_of_class(kind: type) -> str | None:
    if _class_named(kind.__module__, kind.__qualname__) is not kind:
        return None
    if (kind.__module__, kind.__qualname__) in _TEXT_NUMBERS:
        return "number"
    if issubclass(kind, enum.Enum):
        is_usual = getattr(kind._missing_, "__module__", None) == "enum"
        return "flag" if issubclass(kind, enum.Flag) and is_usual else "enum"
    if issubclass(kind, tuple):
        return "namedtuple" if hasattr(kind, "_make") and not hasattr(kind, "__del__") else None
    return "object" if plain_data.is_only_attributes(kind) else None


def dtype_from(description: Any) -> Any:
    dtype = descr_to_dtype(description)
    _require(dtype.itemsize and not dtype.hasobject, f"bytes cannot stand for {dtype}")
    return dtype


def _array(data: bytes, dtype: Any, order: Any, *shape: int) -> Any:
    return np.frombuffer(data, dtype_from(dtype)).reshape(shape, order=order).copy(order)


def _view(base: Any, dtype: Any, shape: Any, offset: int, strides: Any, is_writeable: bool) -> Any:
    # NumPy's own check can overflow.
    dtype = dtype_from(dtype)
    spans = [(int(length) - 1) * int(stride) for length, stride in zip(shape, strides)]
    first = int(offset) + sum(span for span in spans if span < 0)
    end = first + sum(map(abs, spans)) + dtype.itemsize
    _require(len(shape) == len(strides) and min(shape, default=1) > 0, "a view has no shape")
    _require(first >= 0 and end <= base.nbytes, "a view overruns its base")
    view = np.ndarray(shape, dtype, base, offset, strides)
    view.flags.writeable = is_writeable
    return view


def _filled(generator: Any, content: Any) -> Any:
    fill(generator, content)
    return generator


def _bits(kind: Any, seed: Any, state: Any) -> Any:
    bits = kind(0 if seed is None else seed)
    bits.state = state
    return bits


def _pcg64(seed: Any, *numbers: Any) -> Any:
    state, step = (int(digits, 16) for digits in numbers[:2])
    own = {"state": {"state": state, "inc": step}, "has_uint32": numbers[2], "uinteger": numbers[3]}
    return _bits(np.random.PCG64, seed, {"bit_generator": "PCG64", **own})


def _seeds(entropy: str, size: int, spawned: int) -> Any:
    return np.random.SeedSequence(int(entropy, 16), pool_size=size, n_children_spawned=spawned)


def _jax_array(key_kind: Any, data: bytes, dtype: str, is_weak: bool, *shape: int) -> Any:
    jax = sys.modules["jax"]
    _require(not np.dtype(dtype).hasobject, "bytes cannot stand for objects")
    numbers = np.frombuffer(data, dtype).reshape(shape)
    array = jax.numpy.array(numbers)
    if is_weak:
        # JAX has no constructor for weak types, but an array filled from a Python number has one.
        array = jax.numpy.full(shape, numbers.dtype.type(0).item()).at[...].set(array)
    return jax.random.wrap_key_data(array, impl=key_kind) if key_kind else array


# For each class, a function that gives an instance's parts, and one that makes it from them.
CONVERTERS: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
    str: (lambda s: [s.encode(errors="surrogatepass")], lambda b: b.decode(errors="surrogatepass")),
    complex: (lambda z: [z.real, z.imag], complex),
    bytearray: (lambda data: [bytes(data)], lambda data: bytearray(memoryview(data))),
    random.Random: (lambda r: [r.getstate()], lambda state: _filled(random.Random(0), state)),
    np.random.Generator: (lambda g: [g.bit_generator], np.random.Generator),
    np.random.SeedSequence: (lambda s: [s.state], lambda state: np.random.SeedSequence(**state)),
    np.random.RandomState: (
        lambda r: [r._bit_generator, r.get_state(legacy=False)],
        lambda bits, state: _filled(np.random.RandomState(bits), state),
    ),
    **{own: (lambda b: [b._seed_seq, b.state], functools.partial(_bits, own)) for own in _BITS},
    **{own: (lambda value: value.__reduce_ex__(4)[1], own) for own in _REDUCED},
}
_MAKERS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: make for kind, (_, make) in CONVERTERS.items()},
    "int": lambda digits: int(digits, 16),
    "pcg64": _pcg64,
    "seeds": _seeds,
    "jax": _jax_array,
    "array": _array,
    "view": _view,
    "dtype": dtype_from,
    "scalar": lambda array: array[()],
    "class": CLASSES.__getitem__,
}


def _set_state(made: Any, state: Any, items: Any, pairs: Any) -> None:
    """The last three parts of `__reduce__`, as pickle applies them."""
    for item in items:
        made.append(item)
    for key, item in pairs:
        made[key] = item
    if state is not None and hasattr(type(made), "__setstate__"):
        made.__setstate__(state)
    elif state is not None:
        attributes, slots = state if type(state) is tuple else (state, {})
        getattr(made, "__dict__", {}).update(attributes or {})
        for key, item in slots.items():
            setattr(made, key, item)


class Reader:
    """Reads what one Writer wrote, in the same order."""

    def __init__(self, pickles: bool, object_at: Callable[[Any], Any] | None = None) -> None:
        self._pickles, self._object_at = pickles, object_at
        self._made: dict[int, Any] = {}
        self._class_named = functools.lru_cache(maxsize=None)(_class_named)

    @property
    def generators(self) -> list[Any]:
        """Those that it has made."""
        return [own for own in self._made.values() if plain_data.is_own_generator(own)]

    def path(self, form: Any) -> Any:
        path = self.read(form)
        _require(type(path) is tuple and hash(path) is not None, "a path is not a tuple")
        return path

    def read(self, form: Any) -> Any:
        if type(form) is not tuple:
            _require(type(form) in _LEAVES or type(form) in (int, str), "a value has no tag")
            return form
        tag, number, *parts = form
        if tag == "same":
            return self._made[number]
        if tag == "apart":
            # A path is written by a Writer of its own, which numbers objects from 0 again.
            return Reader(self._pickles).read(*parts)
        try:
            made = self._make(tag, number, map(self.read, parts))
        except StopIteration:
            # Left alone, it would silently end the loop over the enclosing value's parts.
            raise ValueError(f"a {tag} lacks a part") from None
        # If a cycle leads through this tuple, reading its parts has made it already.
        return made if number is None else self._made.setdefault(number, made)

    def _make(self, tag: str, number: int, parts: Any) -> Any:
        if tag in _MAKERS:
            arguments = list(parts)
            _require(self._pickles or is_inert(arguments), f"a {tag} is made of objects")
            if tag == "jax" and self._pickles:
                importlib.import_module("jax")
            return _MAKERS[tag](*arguments)
        if tag in ("tuple", "frozenset"):
            return tuple(parts) if tag == "tuple" else frozenset(parts)
        if tag in ("path", "at") and self._object_at:
            # Version 1 has the keys as parts, and later ones the path as one part.
            return self._object_at(tuple(parts) if tag == "path" else next(parts))
        if tag in ("pickle", "call", "instance"):
            _require(self._pickles, "it holds a pickle, and this process takes only data")
            first = next(parts)
            if tag == "pickle":
                return pickle.loads(first)
            if tag == "instance":
                return self._make_object(first, number, parts)
            made = self._made.setdefault(number, first(*next(parts)))
            _set_state(made, next(parts, None), next(parts, ()), next(parts, ()))
            return made
        if tag == "objects":
            shape = next(parts)
            _require(is_inert(shape) and math.prod(shape) <= 1 << 24, "an array is too large")
            array = self._made[number] = np.empty(shape, object)
            for index in np.ndindex(*shape):
                array[index] = next(parts)
            return array
        if tag in MUTABLE:
            kind, option = MUTABLE[tag], next(parts)
            options = {"deque": ((), option), "defaultdict": (option,)}.get(tag, ())
            made = self._made[number] = kind(*options)
            if kind in MAPPINGS:
                for key in parts:
                    made[key] = next(parts)
            else:
                (made.update if kind is set else made.extend)(parts)
            return made
        _require(tag in ("object", "number", "namedtuple", "enum", "flag"), f"{tag!r} is no tag")
        module, name = next(parts), next(parts)
        _require(type(module) is type(name) is str, "a class has no name")
        kind = self._class_named(module, name)
        is_right = kind is not None and tag_of_class(kind) == tag
        _require(is_right, f"{module}.{name} is no plain {tag} here")
        if tag == "number":
            return kind(str.__str__(next(parts)))
        if tag == "namedtuple":
            return tuple.__new__(kind, parts)
        if tag == "enum":
            return kind.__members__[next(parts)]
        if tag == "flag":
            return enum.Enum.__new__(kind, int.__index__(next(parts)))
        return self._make_object(kind, number, parts)

    def _make_object(self, kind: Any, number: int, parts: Any) -> Any:
        is_namespace = kind is types.SimpleNamespace
        made = self._made[number] = kind() if is_namespace else object.__new__(kind)
        attributes = attributes_of(made)
        for key in parts:
            attributes[key] = next(parts)
        return made
