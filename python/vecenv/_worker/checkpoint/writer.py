"""Writes values in the form that data_form.py describes."""

from __future__ import annotations

import collections
import datetime
import enum
import functools
import itertools
import math
import sys
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.format import dtype_to_descr

from vecenv._common.pickling import dumps_for_worker
from vecenv._worker.checkpoint import data_form, plain_data
from vecenv._worker.checkpoint.attributes import attributes_of
from vecenv._worker.checkpoint.contents import content_of
from vecenv._worker.checkpoint.data_form import SMALL
from vecenv._worker.checkpoint.plain_data import NotPlain, TooLarge

# Below the limits of python/bridge/codec.c, past which it would fall back to pickle.
_MAX_DEPTH = 38
_MAX_TUPLES = 1 << 19
# A shorter container that is too large costs little to try again.
_MIN_OVERGROWN_ITEMS = 64
# The owners of the frames that releases of ale-py return. Each frame is a copy.
_FRAME_OWNERS = ("nb_ndarray", "PyCapsule")
_CONTAINERS = (dict, *plain_data.SEQUENCES)
_MADE_FIRST = frozenset({*data_form.MUTABLE, "object", "instance", "objects", "call"})
_CLASS_NAMES = {kind: name for name, kind in data_form.CLASSES.items()}


def _description_of(dtype: Any) -> Any:
    if dtype.isbuiltin == 1 and dtype.kind in "biufc":
        return dtype.str
    is_usual = dtype.itemsize and not (dtype.hasobject or dtype.metadata or dtype.subdtype)
    if not is_usual or data_form.dtype_from(description := dtype_to_descr(dtype)) != dtype:
        raise NotPlain
    return description


def _jax_parts(value: Any) -> list[Any]:
    jax = sys.modules["jax"]
    if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return [str(jax.random.key_impl(value)), *_jax_parts(jax.random.key_data(value))[1:]]
    return [None, np.asarray(value).tobytes(), value.dtype.name, value.weak_type, *value.shape]


def _base_to_keep(array: Any) -> Any:
    """The array that this one is a view of, if it is small enough to be saved along with it."""
    base = array.base
    is_kept = type(base) is np.ndarray and base.flags.owndata and base.flags.c_contiguous
    return base if is_kept and base.nbytes <= 1 << 20 and not base.dtype.hasobject else None


def _take_apart(value: Any) -> tuple[str, Any] | None:
    """The tag and parts of a Python or NumPy value other than an array of numbers, or None."""
    kind: Any = type(value)
    if kind in (tuple, frozenset):
        return kind.__name__, value
    if kind in data_form.CONVERTERS:
        return kind.__name__, data_form.CONVERTERS[kind][0](value)
    if kind in (list, set, collections.deque):
        return kind.__name__, [getattr(value, "maxlen", None), *value]
    if kind in data_form.MAPPINGS and not getattr(value, "__dict__", None):
        return kind.__name__, [getattr(value, "default_factory", None), *_flattened(value)]
    if kind is np.ndarray and value.dtype == object:
        return "objects", [value.shape, *value.flat]
    if isinstance(value, np.generic) and kind is value.dtype.type:
        return "scalar", [np.array(value)]
    if isinstance(value, np.dtype):
        return "dtype", [_description_of(value)]
    if kind is type and value in _CLASS_NAMES:
        return "class", [_CLASS_NAMES[value]]
    return ("jax", _jax_parts(value)) if plain_data.is_jax_array(value) else None


def _flattened(mapping: Any) -> Any:
    return itertools.chain.from_iterable(mapping.items())


def _take_apart_by_name(value: Any) -> tuple[str, Any]:
    """The tag and parts of an instance of the user's class, where pickles are not allowed."""
    kind: Any = type(value)
    tag, name = data_form.tag_of_class(kind), (kind.__module__, kind.__qualname__)
    if tag == "number":
        return tag, [*name, str(value)]
    if tag == "object":
        return tag, [*name, *_flattened(attributes_of(value))]
    if tag == "namedtuple" and not getattr(value, "__dict__", None):
        return tag, [*name, *value]
    if tag == "flag" or (tag == "enum" and value._name_ in kind.__members__):
        return tag, [*name, value._value_ if tag == "flag" else value._name_]
    raise NotPlain


class Whole:
    """Something to be pickled whole, whether or not it is plain data."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _take_apart_for_pickle(value: Any) -> tuple[str, Any]:
    """Likewise where they are. Only classes and functions are pickled; the data become parts, so
    that they stay shared with other values."""
    kind = type(value)
    if plain_data.is_only_attributes(kind):
        return "instance", [kind, *_flattened(attributes_of(value))]
    if kind is types.MethodType:
        return "call", [types.MethodType, (Whole(value.__func__), value.__self__)]
    is_constant = plain_data.is_constant(value)
    if is_constant and isinstance(value, (type, types.FunctionType, enum.Enum)):
        return "pickle", [dumps_for_worker(value)]
    is_plain = is_constant or plain_data.is_own_generator(value) or plain_data.is_own_array(value)
    if not (is_plain or isinstance(value, (dict, datetime.tzinfo, *plain_data.SEQUENCES))):
        raise NotPlain
    maker, arguments, state, items, pairs = (*value.__reduce_ex__(4), None, None, None)[:5]
    return "call", [Whole(maker), arguments, state, list(items or ()), list(pairs or ())]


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
        self._env_bytes_left = plain_data.ENV_BYTES
        self._bytes_left: float = math.inf

    def write_path(self, path: Any) -> Any:
        if form := _form_of_simple_path(path):
            return form
        try:
            form = Writer(self._pickles).write(path)
        except Exception:
            raise NotPlain from None
        return "apart", None, form

    def write_change(self, path: Any, is_in_place: bool, value: Any) -> Any:
        """If it raises NotPlain or TooLarge, the writer is left as it was before the call."""
        place = self.write_path(path)
        if type(value) in SMALL or (type(value) is int and -(1 << 63) <= value < 1 << 63):
            return "tuple", None, place, False, value
        numbers, tuples = len(self._numbers), self._tuples
        self._bytes_left = allowed = min(plain_data.ATTRIBUTE_BYTES, self._env_bytes_left)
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
            raise (TooLarge if type(error) is TooLarge else NotPlain) from None
        self._env_bytes_left -= allowed - int(self._bytes_left)
        return "tuple", None, place, is_in_place, form

    def _charge(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise TooLarge

    def _number(self, value: Any) -> int:
        return self._numbers.setdefault(id(value), (len(self._numbers), value))[0]

    def write(self, value: Any, depth: int = 0) -> Any:
        kind = type(value)
        if kind in SMALL or (kind is int and -(1 << 63) <= value < 1 << 63):
            return value
        if kind is bytes or (kind is str and value.isascii()):
            if len(value) > plain_data.ITEM_BYTES:
                self._charge(len(value))
            return value
        self._tuples += 1
        if depth >= _MAX_DEPTH or self._tuples > _MAX_TUPLES:
            raise TooLarge
        if kind is int:
            self._charge(value.bit_length() // 4)
            return "int", None, hex(value)
        if is_whole := kind is Whole:
            value = value.value
        if id(value) in self._numbers:
            return "same", self._number(value)
        if id(value) in self._known:
            return "at", None, self.write_path(self._known[id(value)][0].path)
        if is_whole:
            return "pickle", self._number(value), dumps_for_worker(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            if self.is_limited and not (plain_data.is_own_array(value) or self._is_frame(value)):
                raise NotPlain
            try:
                return self._write_array(value, depth)
            except NotPlain:
                # Its dtype has no form, but it may have a pickle.
                pass
        if kind is np.random.Generator and (form := self._write_usual_generator(value)):
            return form
        if isinstance(value, _CONTAINERS):
            return self._write_container(value, depth, only_content=False)
        return self._write_tagged(value, depth)

    def _write_usual_generator(self, generator: Any) -> Any:
        """A fast path for the PCG64 generator that every Gymnasium env has. None for others."""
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
        form = "seeds", number(seeds), hex(seeds.entropy), seeds.pool_size, seeds.n_children_spawned
        words = hex(own["state"]["state"]), hex(own["state"]["inc"])
        state = *words, own["has_uint32"], own["uinteger"]
        return "Generator", number(generator), ("pcg64", number(bits), form, *state)

    def _is_frame(self, array: Any) -> bool:
        return self._has_atari and type(plain_data.owner_of_memory(array)).__name__ in _FRAME_OWNERS

    def _write_array(self, array: Any, depth: int) -> Any:
        dtype = self.write(_description_of(array.dtype), depth + 1)
        if array.base is not None and array.size and (base := _base_to_keep(array)) is not None:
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
                raise TooLarge
            self._charge(plain_data.ITEM_BYTES * len(value) * (2 if isinstance(value, dict) else 1))
            return self._write_tagged(content_of(value) if only_content else value, depth)
        except TooLarge:
            if len(value) >= _MIN_OVERGROWN_ITEMS:
                self.overgrown[id(value)] = len(value)
            raise

    def _write_tagged(self, value: Any, depth: int) -> Any:
        try:
            apart = _take_apart(value)
        except NotPlain:
            apart = None
        fallback = _take_apart_for_pickle if self._pickles else _take_apart_by_name
        tag, parts = apart or fallback(value)
        if tag in ("object", "instance", "objects"):
            items = value.size if tag == "objects" else len(attributes_of(value))
            self._charge(plain_data.ITEM_BYTES * items)
        elif tag == "Random":
            # Its words are four bytes each, and are about to be charged as items.
            self._bytes_left += (plain_data.ITEM_BYTES - 4) * len(parts[0][1])
        elif tag == "defaultdict" and self._pickles:
            parts[0] = Whole(parts[0])
        # A mutable object is numbered before its parts are written, since they may refer to it.
        written, depth = [], depth + 1
        if tag == "call":
            written, parts = [self.write(part, depth) for part in parts[:2]], parts[2:]
        if tag in _MADE_FIRST:
            self._number(value)
        written += [part if type(part) in SMALL else self.write(part, depth) for part in parts]
        return tag, self._number(value), *written


def write_nearest(path: Any, pickles: bool) -> Any:
    """The path, or as much of its start as has a form."""
    try:
        return Writer(pickles).write_path(path)
    except NotPlain:
        return write_nearest(path[:-1], pickles)


def write_states(states: Any, pickles: bool) -> Any:
    """What hooks return is saved whatever its size, and whoever owns its memory."""
    writer = Writer(pickles)
    writer.is_limited = False
    try:
        return writer.write(states)
    except (NotPlain, TooLarge):
        # As for a state that cannot be pickled: without it, its owner would be half saved.
        raise TypeError("What `vecenv_save` returned cannot be saved as data alone.") from None
