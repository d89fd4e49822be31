"""Makes the stand-in for a method. python/bridge/acceleration/method.c runs it."""

from __future__ import annotations

import collections
import copy
import sys
import types
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import numpy as np

from vecenv._common import bridge
from vecenv._worker.checkpoint.builtin_envs import is_original

PATCHED = "something that it calls has been patched"


class Unfit(Exception):
    """Says why a class is left to Python."""


class Recipe(NamedTuple):
    method: str
    kernel: str
    context: tuple[Any, ...]
    # Takes the stand-in and the original, and returns whether they gave the same bits.
    check: Callable[[Any, Any], bool] | None
    # (class or module, name) for what the method reaches other than through its own instance.
    others: tuple[tuple[Any, str], ...] = ()
    takes_step_result: bool = False
    on_install: Callable[[], Any] = bool


def bits_of(value: Any) -> Any:
    """Equal only for values of the same types and bits, with their keys in the same order."""
    if isinstance(value, dict):
        return [(key, bits_of(own)) for key, own in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value), list(map(bits_of, value))
    array = np.asarray(value)
    return type(value), array.dtype, array.shape, array.tobytes()


def is_stand_in(member: Any) -> bool:
    return type(member).__name__ == "AcceleratedMethod"


def function_of(kind: type, name: str) -> Any:
    """The function of a method or a property, if it is the one that its class was written with."""
    owner = next(base for base in kind.__mro__ if name in vars(base))
    function = vars(owner)[name]
    function = getattr(function, "fget", getattr(function, "__func__", function))
    # The first is there if this worker is a fork of another pool's.
    if is_stand_in(function) or type(function).__name__ == "_lru_cache_wrapper":
        function = function.__wrapped__
    if not (
        type(function) is types.FunctionType
        and function.__globals__ is vars(sys.modules[owner.__module__])
        and function.__code__.co_name == name
    ):
        raise Unfit(PATCHED)
    return function


def _reached_from(kind: type, name: str) -> Iterator[tuple[Any, str]]:
    """The methods, properties and module's functions that its code names, and so on."""
    names = [name]
    for own in names:
        function = function_of(kind, own)
        module = sys.modules[function.__module__]
        for called in function.__code__.co_names:
            member = getattr(kind, called, None)
            # Only a window calls `render`, and C leaves that to Python.
            if callable(member) or isinstance(member, property):
                names += [called] * (called not in (*names, "render"))
            elif callable(helper := vars(module).get(called)) and not isinstance(helper, type):
                if not (helper is copy.deepcopy or is_original(helper)):
                    raise Unfit(PATCHED)
                yield module, called
    yield from ((kind, own) for own in names[1:])


class _Stepped:
    """Stands for an env whose step has been taken already."""

    def __init__(self, env: Any, result: Any) -> None:
        self._env, self.step = env, lambda action: result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._env, name)


def _finish_step(original: Any, wrapper: Any, result: Any) -> Any:
    env = wrapper.env
    wrapper.env = _Stepped(env, result)
    try:
        return original(wrapper, None)
    finally:
        wrapper.env = env


def stand_in(kind: type, recipe: Recipe, on_refusal: Callable[[str], Any]) -> Any:
    reached = list(_reached_from(kind, recipe.method))
    # An instance's attribute hides a method, but not a property.
    shadowed = [name for owner, name in reached if owner is kind and callable(getattr(kind, name))]
    for owner, name in recipe.others:
        reached += [(owner, name), *(_reached_from(owner, name) if isinstance(owner, type) else ())]
    members = tuple((owner, name, getattr(owner, name)) for owner, name in dict.fromkeys(reached))
    original = function_of(kind, recipe.method)
    parts = (recipe.kernel, kind, original, recipe.context, members, tuple(shadowed), on_refusal)
    finish = _finish_step if recipe.takes_step_result else None
    return bridge.accelerated_method((*parts, finish, original.__code__.co_argcount))
