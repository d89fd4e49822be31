"""An object's attributes, whether it keeps them in its dict or in slots.

None of its own code runs, so a frozen object can be filled, and a `__getattr__` is never asked.
"""

from __future__ import annotations

import functools
import struct
import types
from collections.abc import Iterator, MutableMapping
from typing import Any, Callable, TypeVar

_POINTER_BYTES = struct.calcsize("P")
_Answer = TypeVar("_Answer")


def cached_by_class(question: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    return functools.lru_cache(maxsize=1024)(question)


def _declared_slots(kind: type) -> list[tuple[str, Any]]:
    """Bases come first. The descriptors have the mangled names, which `__slots__` lacks."""
    return [
        (name, member)
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
        and (member.__objclass__, member.__name__) == (base, name)
    ]


@cached_by_class
def slots_of(kind: type) -> dict[str, Any]:
    """The descriptor of each slot that is in use. A subclass that gives a slot's name a default
    value keeps that attribute in its dict."""

    def is_in_use(name: str) -> bool:
        nearest = next(vars(base)[name] for base in kind.__mro__ if name in vars(base))
        return hasattr(type(nearest), "__set__") or not kind.__dictoffset__

    return {name: member for name, member in _declared_slots(kind) if is_in_use(name)}


@cached_by_class
def has_fields_in_c(kind: type) -> bool:
    """Whether its instances hold more than their attributes."""
    # Newer Pythons keep these two outside the instance's size, and give them negative offsets.
    pointers = len(_declared_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    size = object.__basicsize__ + _POINTER_BYTES * pointers
    return bool(kind.__itemsize__ or kind.__basicsize__ > size)


def can_have(kind: type, name: Any) -> bool:
    return bool(kind.__dictoffset__) or name in slots_of(kind)


def dict_of(value: Any) -> dict[str, Any]:
    return value.__dict__ if type(value).__dictoffset__ else {}


class _WithSlots(MutableMapping[str, Any]):
    """A slot that is unset is absent."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._slots, self._dict = owner, slots_of(type(owner)), dict_of(owner)

    def copy(self) -> dict[str, Any]:
        found = self._dict.copy()
        for name, slot in self._slots.items():
            try:
                found[name] = slot.__get__(self._owner)
            except AttributeError:
                found.pop(name, None)
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self.copy())

    def __len__(self) -> int:
        return len(self.copy())

    def __getitem__(self, name: str) -> Any:
        try:
            return (
                self._slots[name].__get__(self._owner) if name in self._slots else self._dict[name]
            )
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._slots:
            self._slots[name].__set__(self._owner, value)
        elif can_have(type(self._owner), name):
            self._dict[name] = value
        else:
            raise KeyError(name)

    def __delitem__(self, name: str) -> None:
        if name in self._slots and name in self:
            self._slots[name].__delete__(self._owner)
        else:
            del self._dict[name]


def attributes_of(value: Any) -> dict[str, Any] | _WithSlots:
    """Like `vars`: a change to it changes the object."""
    kind = type(value)
    is_only_dict = kind.__dictoffset__ and not slots_of(kind)
    return value.__dict__ if is_only_dict else _WithSlots(value)


# Where a wrapper keeps its env. The second is in PettingZoo's from one of its APIs to the other.
WRAPPED_NAMES = ("env", "aec_env")


def wrapped_in(attributes: dict[Any, Any]) -> Any:
    return next((attributes[name] for name in WRAPPED_NAMES if name in attributes), None)


def layers_of(env: Any) -> list[Any]:
    """Its wrappers and then the env itself."""
    layers: dict[int, Any] = {}
    while env is not None and id(env) not in layers:
        layers[id(env)], env = env, wrapped_in(dict_of(env))
    return list(layers.values())
