"""Puts our class in the place of Gymnasium's."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import gymnasium
import numpy as np

from vecenv._learner.vector_env import AsyncVectorEnv

_GYMNASIUMS: Any = gymnasium.vector.AsyncVectorEnv

OPTIONS = {
    name: parameter
    for name, parameter in inspect.signature(AsyncVectorEnv.__init__).parameters.items()
    if parameter.default is not parameter.empty
}

# For the callers of the constructor that have defaults of their own, which these come before.
installed: dict[str, Any] = {}


class _OptionsPassedError(Exception):
    pass


class _NoFactories(Sequence[Any]):
    """Stops the constructor between checking its options and starting anything."""

    def __init__(self, length: int) -> None:
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> NoReturn:
        raise _OptionsPassedError


def check(options: Mapping[str, Any]) -> None:
    """Raises what the constructor would, where that does not depend on the envs."""
    for name in options:
        if name not in OPTIONS:
            hints = [f" Did you mean `{n}`?" for n in difflib.get_close_matches(name, OPTIONS, 1)]
            raise TypeError("".join([f"`{name}` is no option of AsyncVectorEnv.", *hints]))
    trial = {**{name: parameter.default for name, parameter in OPTIONS.items()}, **options}
    if callable(trial["worker_env"]):
        trial["worker_env"] = None
    num_envs = trial["batch_size"] if isinstance(trial["batch_size"], (int, np.integer)) else 1
    with contextlib.suppress(_OptionsPassedError):
        AsyncVectorEnv(_NoFactories(max(int(num_envs), 1)), **trial)


def anchored(options: Mapping[str, Any]) -> dict[str, Any]:
    """With absolute paths, since the script may change its folder before it makes a vector env."""
    if options.get("crash_dir") is None:
        return dict(options)
    return {**options, "crash_dir": os.path.abspath(os.path.expanduser(options["crash_dir"]))}


def _set_defaults(defaults: Mapping[str, Any]) -> None:
    """Changing the class itself, not a subclass, keeps `isinstance` true under both names."""
    constructor: Any = AsyncVectorEnv.__init__
    # The positional options come first, and zip stops at the last of them.
    positional = zip(OPTIONS, constructor.__defaults__)
    constructor.__defaults__ = tuple(defaults.get(name, old) for name, old in positional)
    keywords = constructor.__kwdefaults__.items()
    constructor.__kwdefaults__ = {name: defaults.get(name, old) for name, old in keywords}


def _new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """For modules that took Gymnasium's class by name before the switch."""
    if kind is _GYMNASIUMS:
        kind = AsyncVectorEnv
    elif not issubclass(kind, AsyncVectorEnv):
        warnings.warn(
            f"{kind.__qualname__} stays on Gymnasium's workers, since its base class was imported "
            "before vecenv.install(). Call that earlier, or use `vecenv run`.",
            stacklevel=2,
        )
    return object.__new__(kind)


def switch(defaults: Mapping[str, Any]) -> None:
    """`install`, for options that have been checked."""
    _set_defaults(defaults)
    installed.update(defaults)
    _GYMNASIUMS.__new__ = staticmethod(_new)
    for module in (gymnasium.vector, gymnasium.vector.async_vector_env):
        vars(module)["AsyncVectorEnv"] = AsyncVectorEnv


def install(**defaults: Any) -> None:
    """Makes `gymnasium.vector.AsyncVectorEnv` and `gymnasium.make_vec(..., "async")` vecenv's.

    Args:
        **defaults: Options of `AsyncVectorEnv`, for each one that this process makes from now on
            without giving that option itself. A later call adds to them.

    Raises:
        TypeError, ValueError: An option is unknown or has a bad value. Nothing is changed.
    """
    check(defaults)
    switch(anchored(defaults))
