"""Reads values in the form that data_form.py describes. They may come from an untrusted peer."""

from __future__ import annotations

import enum
import functools
import importlib
import math
import pickle
import types
from typing import Any, Callable

import numpy as np

from vecenv._worker.checkpoint import data_form, plain_data
from vecenv._worker.checkpoint.data_form import is_inert, require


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
        self._class_named = functools.lru_cache(maxsize=None)(data_form.class_named)

    @property
    def generators(self) -> list[Any]:
        """Those that it has made."""
        return [own for own in self._made.values() if plain_data.is_own_generator(own)]

    def path(self, form: Any) -> Any:
        path = self.read(form)
        require(type(path) is tuple and hash(path) is not None, "a path is not a tuple")
        return path

    def read(self, form: Any) -> Any:
        if type(form) is not tuple:
            require(
                type(form) in data_form.LEAVES or type(form) in (int, str), "a value has no tag"
            )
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
        if tag in data_form.MAKERS:
            arguments = list(parts)
            require(self._pickles or is_inert(arguments), f"a {tag} is made of objects")
            if tag == "jax" and self._pickles:
                importlib.import_module("jax")
            return data_form.MAKERS[tag](*arguments)
        if tag in ("tuple", "frozenset"):
            return tuple(parts) if tag == "tuple" else frozenset(parts)
        if tag in ("path", "at") and self._object_at:
            # Version 1 has the keys as parts, and later ones the path as one part.
            return self._object_at(tuple(parts) if tag == "path" else next(parts))
        if tag in ("pickle", "call", "instance"):
            require(self._pickles, "it holds a pickle, and this process takes only data")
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
            require(is_inert(shape) and math.prod(shape) <= 1 << 24, "an array is too large")
            array = self._made[number] = np.empty(shape, object)
            for index in np.ndindex(*shape):
                array[index] = next(parts)
            return array
        if tag in data_form.MUTABLE:
            kind, option = data_form.MUTABLE[tag], next(parts)
            options = {"deque": ((), option), "defaultdict": (option,)}.get(tag, ())
            made = self._made[number] = kind(*options)
            if kind in data_form.MAPPINGS:
                for key in parts:
                    made[key] = next(parts)
            else:
                (made.update if kind is set else made.extend)(parts)
            return made
        require(tag in ("object", "number", "namedtuple", "enum", "flag"), f"{tag!r} is no tag")
        module, name = next(parts), next(parts)
        require(type(module) is type(name) is str, "a class has no name")
        kind = self._class_named(module, name)
        is_right = kind is not None and data_form.tag_of_class(kind) == tag
        require(is_right, f"{module}.{name} is no plain {tag} here")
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
