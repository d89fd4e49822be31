"""Tells whether a factory does nothing but make a registered env, with its registered arguments.

Such a factory can run again at any time, and gives the same env. Any other may draw a setting, need
a file that has gone since, or fail the second time.
"""

from __future__ import annotations

import functools
import inspect
import sys
import types
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from vecenv._worker.checkpoint.builtin_envs import is_original


def _is_inert(value: Any) -> bool:
    return value is gymnasium or value is gymnasium.make or type(value) in (str, int, bool, EnvSpec)


def _only_calls_make(factory: Any) -> bool:
    if type(factory) is functools.partial:
        return all(map(_is_inert, (factory.func, *factory.args, *factory.keywords.values())))
    if type(factory) is not types.FunctionType or any(
        map(inspect.iscode, factory.__code__.co_consts)
    ):
        return False
    names = set(factory.__code__.co_names) - {"make"}
    return all(
        _is_inert(value)
        for value in (
            *(factory.__globals__.get(name) for name in names),
            factory.__globals__.get("make", gymnasium.make),
            *(cell.cell_contents for cell in factory.__closure__ or ()),
            *(factory.__defaults__ or ()),
            *(factory.__kwdefaults__ or {}).values(),
        )
    )


def _has_original_helpers(env: Any) -> bool:
    """A patch of a function in the env's module, or in one beside it, may keep state of its own."""
    home = sys.modules[type(env).__module__]
    modules = [home, *filter(inspect.ismodule, vars(home).values())]
    return all(
        is_original(member)
        for module in modules
        if module.__name__.startswith("gymnasium.envs.")
        for member in vars(module).values()
        if type(member) is types.FunctionType
        and member.__globals__.get("__name__") not in ("functools", "typing")
    )


def is_bare(factory: Any, made: Any) -> bool:
    if not _only_calls_make(factory) or not is_original(gymnasium.make):
        return False
    spec = made.unwrapped.spec
    registered = gymnasium.registry.get(spec.id)
    return (
        registered is not None
        and repr(spec.kwargs) == repr(registered.kwargs)
        and _has_original_helpers(made.unwrapped)
    )
