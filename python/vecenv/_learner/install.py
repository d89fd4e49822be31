"""Puts our class in the place of Gymnasium's."""

from __future__ import annotations

import contextlib
import difflib
import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NoReturn

import gymnasium
import numpy as np

from vecenv._learner.vector_env import AsyncVectorEnv

_GYMNASIUM_CLASS: Any = gymnasium.vector.AsyncVectorEnv

# The constructor's optional arguments: our options, and Gymnasium's.
KEYWORDS = {
    name: parameter
    for name, parameter in inspect.signature(AsyncVectorEnv.__init__).parameters.items()
    if parameter.default is not parameter.empty
}

# What `install` was given. `make_vec` and the compatibility classes have defaults of their own, and
# these override them.
installed: dict[str, Any] = {}
# Called whenever a vector env of ours is made after the switch.
on_use: list[Callable[[], None]] = []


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
        if name not in KEYWORDS:
            hints = [f" Did you mean `{n}`?" for n in difflib.get_close_matches(name, KEYWORDS, 1)]
            raise TypeError("".join([f"`{name}` is no option of AsyncVectorEnv.", *hints]))
    trial = {**{name: parameter.default for name, parameter in KEYWORDS.items()}, **options}
    if callable(trial["worker_env"]):
        trial["worker_env"] = None
    num_envs = trial["batch_size"] if isinstance(trial["batch_size"], (int, np.integer)) else 1
    with contextlib.suppress(_OptionsPassedError):
        AsyncVectorEnv(_NoFactories(max(int(num_envs), 1)), **trial)


def with_absolute_paths(options: Mapping[str, Any]) -> dict[str, Any]:
    """The script may change its working directory before it makes a vector env."""
    if options.get("crash_dir") is None:
        return dict(options)
    return {**options, "crash_dir": os.path.abspath(os.path.expanduser(options["crash_dir"]))}


def _set_defaults(defaults: Mapping[str, Any]) -> None:
    """Changing the class itself, not a subclass, keeps `isinstance` true under both names."""
    constructor: Any = AsyncVectorEnv.__init__
    # The positional options come first, and zip stops at the last of them.
    positional = zip(KEYWORDS, constructor.__defaults__)
    constructor.__defaults__ = tuple(defaults.get(name, old) for name, old in positional)
    keywords = constructor.__kwdefaults__.items()
    constructor.__kwdefaults__ = {name: defaults.get(name, old) for name, old in keywords}


def _new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """Replaces `__new__` of Gymnasium's class, for modules that imported it before the switch."""
    if kind is _GYMNASIUM_CLASS:
        kind = AsyncVectorEnv
    if issubclass(kind, AsyncVectorEnv):
        for callback in on_use:
            callback()
    else:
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
    _GYMNASIUM_CLASS.__new__ = staticmethod(_new)
    for module in (gymnasium.vector, gymnasium.vector.async_vector_env):
        vars(module)["AsyncVectorEnv"] = AsyncVectorEnv


def install(**defaults: Any) -> None:
    """Makes `gymnasium.vector.AsyncVectorEnv` and `gymnasium.make_vec(..., "async")` vecenv's.

    It also reaches modules that have already imported the class, from `gymnasium.vector` or its
    `async_vector_env`. A subclass whose base was imported earlier keeps Gymnasium's workers, and
    warns when it is made. There is no undoing it.

    The defaults also apply to `vecenv.make_vec` and the classes for other stacks, which ignore
    those that they do not take. They add to the flags of `vecenv run`. A relative `crash_dir` stays
    where it was if the script changes its folder. A fork is switched too, but a process from
    `multiprocessing`'s spawn or forkserver only if this call is outside the main guard.

    Args:
        **defaults: Options of `AsyncVectorEnv`, for each one that this process makes from now on
            without giving that option itself. A later call adds to them.

    Raises:
        TypeError, ValueError: An option is unknown or has a bad value. Nothing is changed.
    """
    check(defaults)
    switch(with_absolute_paths(defaults))
