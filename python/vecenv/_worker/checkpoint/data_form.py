"""Plain data as values that the bridge encodes without a pickle of its own.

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
import itertools
import math
import pathlib
import pickle
import random
import sys
import types
from collections.abc import Mapping
from typing import Any, Callable

import numpy as np
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from vecenv._common.pickling import base_to_keep, dumps_for_worker
from vecenv._worker.checkpoint import plain_data as plain
from vecenv._worker.checkpoint.contents import content_of

# Version 2 only added tags.
VERSION = 2

# Short of the bridge's limits, past which it would pickle.
_DEEPEST = 38
_MAX_TUPLES = 1 << 19
# A shorter container that is too large costs little to try again.
_LEAST_OVERGROWN_ITEMS = 64
# The owners of the frames that releases of ale-py return. Each frame is a copy.
_FRAME_OWNERS = ("nb_ndarray", "PyCapsule")

_NUMBERS = [np.dtype(code).type for code in "?bhilBHILefd"]
_SMALL = frozenset({type(None), bool, float, *_NUMBERS})
_LEAVES = _SMALL | {bytes}
_MAPPINGS = (dict, collections.OrderedDict, collections.Counter, collections.defaultdict)
_MUTABLE: dict[str, Any] = {
    kind.__name__: kind for kind in (list, set, collections.deque, *_MAPPINGS)
}
_CONTAINERS = (dict, *plain.SEQUENCES)
_MADE_FIRST = frozenset({*_MUTABLE, "object", "instance", "objects", "call"})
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
    return "object" if plain.is_only_attributes(kind) else None


def _dtype(description: Any) -> Any:
    dtype = descr_to_dtype(description)
    _require(dtype.itemsize and not dtype.hasobject, f"bytes cannot stand for {dtype}")
    return dtype


def _description_of(dtype: Any) -> Any:
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":
        return dtype.str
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


def _pcg64(seed: Any, *numbers: Any) -> Any:
    state, step = (int(digits, 16) for digits in numbers[:2])
    own = {"state": {"state": state, "inc": step}, "has_uint32": numbers[2], "uinteger": numbers[3]}
    return _bits(np.random.PCG64, seed, {"bit_generator": "PCG64", **own})


def _seeds(entropy: str, size: int, spawned: int) -> Any:
    return np.random.SeedSequence(int(entropy, 16), pool_size=size, n_children_spawned=spawned)


def _jax_parts(value: Any) -> list[Any]:
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return [str(jax.random.key_impl(value)), *_jax_parts(jax.random.key_data(value))[1:]]
    return [None, np.asarray(value).tobytes(), value.dtype.name, value.weak_type, *value.shape]


def _jax_array(key_kind: Any, data: bytes, dtype: str, is_weak: bool, *shape: int) -> Any:
    jax = sys.modules["jax"]
    _require(not np.dtype(dtype).hasobject, "bytes cannot stand for objects")
    numbers = np.frombuffer(data, dtype).reshape(shape)
    array = jax.numpy.array(numbers)
    if is_weak:
        # What began as a Python number takes on the other operand's precision.
        array = jax.numpy.full(shape, numbers.dtype.type(0).item()).at[...].set(array)
    return jax.random.wrap_key_data(array, impl=key_kind) if key_kind else array


# For each class: its parts, which are all inert, and what makes it from them.
_WAYS: dict[type, tuple[Callable[[Any], Any], Callable[..., Any]]] = {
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
    "int": lambda digits: int(digits, 16),
    "pcg64": _pcg64,
    "seeds": _seeds,
    "jax": _jax_array,
    "array": _array,
    "view": _view,
    "dtype": _dtype,
    "scalar": lambda array: array[()],
    "class": _CLASSES.__getitem__,
}


def _take_apart(value: Any) -> tuple[str, Any] | None:
    """For the classes of Python and NumPy. It does not take arrays of numbers."""
    kind: Any = type(value)
    if kind in (tuple, frozenset):
        return kind.__name__, value
    if kind in _WAYS:
        return kind.__name__, _WAYS[kind][0](value)
    if kind in (list, set, collections.deque):
        return kind.__name__, [getattr(value, "maxlen", None), *value]
    if kind in _MAPPINGS and not getattr(value, "__dict__", None):
        return kind.__name__, [getattr(value, "default_factory", None), *_flattened(value)]
    if kind is np.ndarray and value.dtype == object:
        return "objects", [value.shape, *value.flat]
    if isinstance(value, np.generic) and kind is value.dtype.type:
        return "scalar", [np.array(value)]
    if isinstance(value, np.dtype):
        return "dtype", [_description_of(value)]
    if kind is type and value in _CLASS_NAMES:
        return "class", [_CLASS_NAMES[value]]
    return ("jax", _jax_parts(value)) if plain.is_jax_array(value) else None


def _flattened(mapping: Any) -> Any:
    return itertools.chain.from_iterable(mapping.items())


def _take_apart_by_name(value: Any) -> tuple[str, Any]:
    """For the user's classes, without pickles."""
    kind: Any = type(value)
    tag, name = _tag_of_class(kind), (kind.__module__, kind.__qualname__)
    if tag == "number":
        return tag, [*name, str(value)]
    if tag == "object":
        return tag, [*name, *_flattened(vars(value))]
    if tag == "namedtuple" and not getattr(value, "__dict__", None):
        return tag, [*name, *value]
    if tag == "flag" or (tag == "enum" and value._name_ in kind.__members__):
        return tag, [*name, value._value_ if tag == "flag" else value._name_]
    raise plain.NotPlain


class _Whole:
    """Something to be pickled whole, whether or not it is plain data."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _take_apart_for_pickle(value: Any) -> tuple[str, Any]:
    """Only definitions are pickled. The data stay parts, which other values may share."""
    kind = type(value)
    if plain.is_only_attributes(kind):
        return "instance", [kind, *_flattened(vars(value))]
    if kind is types.MethodType:
        return "call", [types.MethodType, (_Whole(value.__func__), value.__self__)]
    is_constant = plain.is_constant(value)
    if is_constant and isinstance(value, (type, types.FunctionType, enum.Enum)):
        return "pickle", [dumps_for_worker(value)]
    is_plain = is_constant or plain.is_own_generator(value) or plain.is_own_array(value)
    if not (is_plain or isinstance(value, (dict, datetime.tzinfo, *plain.SEQUENCES))):
        raise plain.NotPlain
    maker, arguments, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
    return "call", [_Whole(maker), arguments, state, list(items or ()), list(pairs or ())]


@functools.lru_cache(maxsize=256)
def _form_of_simple_path(path: Any) -> Any:
    is_simple = all(type(key) is str and key.isascii() for key in path)
    return ("tuple", None, *path) if is_simple else None


class Writer:
    """Writes values within the limits on their size. The factory's objects, which are `known` by
    id, are written as their paths.

    `overgrown` has the lengths, by id, of the containers that an earlier Writer found too large.
    Those that have grown since are refused at once, or a growing list would slow every save.
    """

    is_limited = True

    def __init__(
        self,
        pickles: bool,
        known: Mapping[int, Any] = types.MappingProxyType({}),
        overgrown: Mapping[int, int] = types.MappingProxyType({}),
        has_atari: bool = False,
    ) -> None:
        self._pickles, self._known, self._has_atari = pickles, known, has_atari
        self._was_overgrown = overgrown
        self.overgrown: dict[int, int] = {}
        # It holds each object, so that no other gets its id.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._tuples = 0
        self._env_bytes_left = plain.ENV_BYTES
        self._bytes_left: float = math.inf

    def write_path(self, path: Any) -> Any:
        if form := _form_of_simple_path(path):
            return form
        try:
            form = Writer(self._pickles).write(path)
        except Exception:
            raise plain.NotPlain from None
        return "apart", None, form

    def write_change(self, path: Any, is_in_place: bool, value: Any) -> Any:
        """Raises NotPlain or TooLarge, and then has no memory of any part of the value."""
        place = self.write_path(path)
        if type(value) in _SMALL or (type(value) is int and -(1 << 63) <= value < 1 << 63):
            return "tuple", None, place, False, value
        numbers, tuples = len(self._numbers), self._tuples
        self._bytes_left = allowed = min(plain.ATTRIBUTE_BYTES, self._env_bytes_left)
        try:
            if is_in_place and isinstance(value, _CONTAINERS):
                form = self._write_container(value, 0, only_content=True)
            else:
                form = self.write(content_of(value) if is_in_place else value)
        except Exception as error:
            while len(self._numbers) > numbers:
                self._numbers.popitem()
            self._tuples = tuples
            # Any other error came from the value's own code, or from pickling it.
            raise (plain.TooLarge if type(error) is plain.TooLarge else plain.NotPlain) from None
        self._env_bytes_left -= allowed - int(self._bytes_left)
        return "tuple", None, place, is_in_place, form

    def _charge(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise plain.TooLarge

    def _number(self, value: Any) -> int:
        return self._numbers.setdefault(id(value), (len(self._numbers), value))[0]

    def write(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in _SMALL or (kind is int and -(1 << 63) <= value < 1 << 63):
            return value
        if kind is bytes or (kind is str and value.isascii()):
            if len(value) > plain.ITEM_BYTES:
                self._charge(len(value))
            return value
        self._tuples += 1
        if depth >= _DEEPEST or self._tuples > _MAX_TUPLES:
            raise plain.TooLarge
        if kind is int:
            self._charge(value.bit_length() // 4)
            return "int", None, hex(value)
        if is_whole := kind is _Whole:
            value = value.value
        if id(value) in self._numbers:
            return "same", self._number(value)
        if id(value) in self._known:
            return "at", None, self.write_path(self._known[id(value)][0].path)
        if is_whole:
            return "pickle", self._number(value), dumps_for_worker(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            if self.is_limited and not (plain.is_own_array(value) or self._is_frame(value)):
                raise plain.NotPlain
            try:
                return self._write_array(value, depth)
            except plain.NotPlain:
                # Its dtype has no form, but it may have a pickle.
                pass
        if kind is np.random.Generator and (form := self._write_usual_generator(value)):
            return form
        if isinstance(value, _CONTAINERS):
            return self._write_container(value, depth, only_content=False)
        return self._write_tagged(value, depth)

    def _write_usual_generator(self, generator: Any) -> Any:
        """Every env has one, and the general way is slow."""
        bits = generator.bit_generator
        seeds = bits._seed_seq
        if (
            (type(bits), type(seeds)) != (np.random.PCG64, np.random.SeedSequence)
            or type(seeds.entropy) is not int
            or seeds.spawn_key
            or id(bits) in self._known
            or id(bits) in self._numbers
            or id(seeds) in self._known
            or id(seeds) in self._numbers
        ):
            return None
        own, number = bits.state, self._number
        self._tuples += 2
        form: Any = (
            "seeds",
            number(seeds),
            hex(seeds.entropy),
            seeds.pool_size,
            seeds.n_children_spawned,
        )
        state = (
            hex(own["state"]["state"]),
            hex(own["state"]["inc"]),
            own["has_uint32"],
            own["uinteger"],
        )
        return "Generator", number(generator), ("pcg64", number(bits), form, *state)

    def _is_frame(self, array: Any) -> bool:
        return self._has_atari and type(plain.owner_of_memory(array)).__name__ in _FRAME_OWNERS

    def _write_array(self, array: Any, depth: int) -> Any:
        dtype = self.write(_description_of(array.dtype), depth + 1)
        if array.base is not None and array.size and (base := base_to_keep(array)) is not None:
            offset = array.__array_interface__["data"][0] - base.__array_interface__["data"][0]
            parts = array.shape, offset, array.strides, array.flags.writeable
            written = [self.write(base, depth + 1), dtype, *(self.write(own) for own in parts)]
            return "view", self._number(array), *written
        self._charge(array.nbytes)
        order = "F" if array.flags.fnc else "C"
        return "array", self._number(array), array.tobytes(order), dtype, order, *array.shape

    def _write_container(self, value: Any, depth: int, only_content: bool) -> Any:
        try:
            if len(value) > self._was_overgrown.get(id(value), math.inf):
                raise plain.TooLarge
            self._charge(plain.ITEM_BYTES * len(value) * (2 if isinstance(value, dict) else 1))
            return self._write_tagged(content_of(value) if only_content else value, depth)
        except plain.TooLarge:
            if len(value) >= _LEAST_OVERGROWN_ITEMS:
                self.overgrown[id(value)] = len(value)
            raise

    def _write_tagged(self, value: Any, depth: int) -> Any:
        try:
            apart = _take_apart(value)
        except plain.NotPlain:
            apart = None
        tag, parts = apart or (_take_apart_for_pickle if self._pickles else _take_apart_by_name)(
            value
        )
        if tag in ("object", "instance", "objects"):
            self._charge(plain.ITEM_BYTES * (value.size if tag == "objects" else len(vars(value))))
        elif tag == "Random":
            # Its words are four bytes each, and are about to be charged as items.
            self._bytes_left += (plain.ITEM_BYTES - 4) * len(parts[0][1])
        elif tag == "defaultdict" and self._pickles:
            parts[0] = _Whole(parts[0])
        # What can be made before the rest of its parts may be among them.
        written, depth = [], depth + 1
        if tag == "call":
            written, parts = [self.write(part, depth) for part in parts[:2]], parts[2:]
        if tag in _MADE_FIRST:
            self._number(value)
        written += [part if type(part) in _SMALL else self.write(part, depth) for part in parts]
        return tag, self._number(value), *written


def write_nearest(path: Any, pickles: bool) -> Any:
    """The path, or as much of its start as has a form."""
    try:
        return Writer(pickles).write_path(path)
    except plain.NotPlain:
        return write_nearest(path[:-1], pickles)


def write_states(states: Any, pickles: bool) -> Any:
    """What hooks return is saved whatever its size, and whoever owns its memory."""
    if pickles:
        return "pickle", None, dumps_for_worker(states)
    writer = Writer(False)
    writer.is_limited = False
    try:
        return writer.write(states)
    except (plain.NotPlain, plain.TooLarge):
        # As for a state that cannot be pickled: without it, its owner would be half saved.
        raise TypeError("What `vecenv_save` returned cannot be saved as data alone.") from None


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
        return [own for own in self._made.values() if plain.is_own_generator(own)]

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
            # It has numbers of its own.
            return Reader(self._pickles).read(*parts)
        try:
            made = self._make(tag, number, map(self.read, parts))
        except StopIteration:
            # Or it would pass for the end of the parts of the value around this one.
            raise ValueError(f"a {tag} lacks a part") from None
        # In a cycle through a tuple, the tuple has been made meanwhile.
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
        return self._make_object(kind, number, parts)

    def _make_object(self, kind: Any, number: int, parts: Any) -> Any:
        is_namespace = kind is types.SimpleNamespace
        made = self._made[number] = kind() if is_namespace else object.__new__(kind)
        for key in parts:
            vars(made)[key] = next(parts)
        return made
