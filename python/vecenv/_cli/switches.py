"""What `vecenv run` does to each stack, once the module that defines its classes has loaded.

A class keeps its name, and its `__new__` makes a subclass of ours instead. So `isinstance` holds,
and our front is imported only when it is needed, by when its stack has finished loading.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import os
import pkgutil
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import gymnasium
import numpy as np

from vecenv._learner.install import installed
from vecenv._learner.vector_env import AsyncVectorEnv
from vecenv._worker.global_generators import mark_unseeded


class _EnvsElsewhere(Sequence[Any]):
    """A copy of an env would go stale unnoticed, so there is none."""

    def __init__(self, count: int, name: str, instead: str) -> None:
        self._count, self._name, self._instead = count, name, instead

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> NoReturn:
        raise RuntimeError(
            f"The script reads `.{self._name}[{index}]`, but `vecenv run --sync` has moved the "
            f"envs to other processes. Use the vector env's {self._instead}, or leave out --sync."
        )


def _context() -> str | None:
    """These factories were never meant to be pickled. `gpus` chooses for itself."""
    return installed.get("context") or (None if installed.get("gpus") else "fork")


# The learner's own envs, which its forks go on seeing here.
_existing: list[Any] = []


def _branch_streams(index: int) -> None:
    """In one process each factory draws after the one before, but forks would all draw alike."""
    np.random.seed([np.random.randint(1 << 31), index])
    mark_unseeded()
    if torch := sys.modules.get("torch"):
        drawn = int(torch.randint(1 << 31, (), device="cpu"))
        torch.default_generator.manual_seed(drawn + index)


def _made_anew(factory: Any, index: int, learner: int) -> Any:
    if index and os.getpid() != learner:
        _branch_streams(index)
    env = factory()
    if any(own is getattr(env, "unwrapped", env) for own in _existing):
        raise RuntimeError(
            "A factory returned an env that the script had made earlier, of which `vecenv run "
            "--sync` would step only a copy. Make the env in the factory, or leave out --sync."
        )
    return env


@contextlib.contextmanager
def _checked(env_fns: Any) -> Iterator[list[Any]]:
    """Factories that each draw their own numbers, and refuse an env that `_holds_an_env` cannot
    see, such as that of `lambda: self.env`."""
    factories = list(env_fns)
    _existing[:] = [own for own in gc.get_objects() if issubclass(type(own), gymnasium.Env)]
    try:
        yield [
            functools.partial(_made_anew, own, index, os.getpid())
            for index, own in enumerate(factories)
        ]
    finally:
        _existing.clear()


class _Sync(AsyncVectorEnv):
    def __init__(
        self, env_fns: Any, copy: bool = True, observation_mode: Any = "same", *args: Any, **kw: Any
    ) -> None:
        with _checked(env_fns) as factories:
            super().__init__(
                factories, True, copy, _context(), True, None, observation_mode, *args, **kw
            )
        self.envs = _EnvsElsewhere(self.num_envs, "envs", "`call`, `get_attr` or `set_attr`")


class _DummyVecEnv:
    def __init__(self: Any, env_fns: Any) -> None:
        with _checked(env_fns) as factories:
            super().__init__(factories, _context())  # type: ignore[call-arg]
        self.metadata = self.get_attr("metadata", 0)[0]
        self.envs = _EnvsElsewhere(self.num_envs, "envs", "`env_method`, `get_attr` or `set_attr`")

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = super().step_wait()  # type: ignore[misc]
        return observations, rewards.astype("float32"), dones, list(infos)


class _DummyVectorEnv:
    def __init__(self: Any, env_fns: Any, *args: Any, **kwargs: Any) -> None:
        with _checked(env_fns) as own:
            super().__init__(own, *args, context=_context(), **kwargs)  # type: ignore[call-arg]
        self.workers = _EnvsElsewhere(len(self), "workers", "`get_env_attr` or `set_env_attr`")


class _Switch(NamedTuple):
    name: str
    front: str
    # For a class that steps its envs in the learner, which only `--sync` switches.
    mixins: tuple[type, ...] = ()


_MO_GYMNASIUM = "mo_gymnasium.wrappers.vector.wrappers"
_SB3, _TIANSHOU = "vecenv.sb3:SubprocVecEnv", "vecenv.tianshou:SubprocVectorEnv"
# startup/sitecustomize.py names these modules too.
_SWITCHES = {
    "gymnasium.vector.sync_vector_env": [
        _Switch("SyncVectorEnv", "vecenv:AsyncVectorEnv", (_Sync,))
    ],
    "lerobot.sim.local_vector_env": [_Switch("LocalVectorEnv", "vecenv.lerobot:LocalVectorEnv")],
    _MO_GYMNASIUM: [],
    "stable_baselines3.common.vec_env.dummy_vec_env": [
        _Switch("DummyVecEnv", _SB3, (_DummyVecEnv,))
    ],
    "stable_baselines3.common.vec_env.subproc_vec_env": [_Switch("SubprocVecEnv", _SB3)],
    "tianshou.env.venvs": [
        _Switch("SubprocVectorEnv", _TIANSHOU),
        _Switch("ShmemVectorEnv", "vecenv.tianshou:ShmemVectorEnv"),
        _Switch("DummyVectorEnv", _TIANSHOU, (_DummyVectorEnv,)),
    ],
    "torchrl.envs.batched_envs": [_Switch("ParallelEnv", "vecenv.torchrl:ParallelEnv")],
}


def _holds_an_env(factory: Any) -> bool:
    """As `lambda: env` does. The script may go on using that env, so it must not be copied."""
    if isinstance(factory, functools.partial):
        held = [*factory.args, *factory.keywords.values()]
        return any(map(_is_or_has_env, held)) or _holds_an_env(factory.func)
    if not inspect.isfunction(factory):
        return False
    try:
        variables = inspect.getclosurevars(factory)
    except ValueError:  # a variable that has no value yet
        return False
    held = [*variables.nonlocals.values(), *variables.globals.values()]
    held += [*(factory.__defaults__ or ()), *(factory.__kwdefaults__ or {}).values()]
    return any(map(_is_or_has_env, held))


def _is_or_has_env(value: Any) -> bool:
    values = value.values() if type(value) is dict else value
    parts = values if type(value) in (list, tuple, dict) else [value]
    return any(all(hasattr(type(own), name) for name in ("step", "reset")) for own in parts)


@functools.cache
def _replacement(original: type, switch: _Switch) -> Any:
    front = pkgutil.resolve_name(switch.front)
    if issubclass(front, original):
        return front
    return type(original)(switch.name, (*switch.mixins, front, original), {"__module__": "vecenv"})


def _choose(original: type, switch: _Switch, kind: type, env_fns: Any) -> Any:
    """The class to make, when `kind` is asked for."""
    if any(base.__module__.partition(".")[0] == "vecenv" for base in kind.__mro__):
        return kind
    if kind is not original:
        reason = f"it is a subclass of {switch.name}, and may rely on how that works"
    elif switch.mixins and isinstance(env_fns, Sequence) and any(map(_holds_an_env, env_fns)):
        reason = "its factories hold envs that exist already"
    else:
        try:
            return _replacement(original, switch)
        except ImportError as error:
            reason = str(error)
    warnings.warn(f"vecenv run leaves this {kind.__name__} as it is: {reason}", stacklevel=3)
    return kind


def _redirect(original: Any, switch: _Switch) -> None:
    def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        # With no arguments, it is being copied or unpickled.
        if args or kwargs:
            chosen = _choose(original, switch, kind, args[0] if args else kwargs.get("env_fns"))
            return chosen.__new__(chosen)
        return super(original, kind).__new__(kind)

    original.__new__ = staticmethod(new)


def _adapt_mo_gymnasium(kind: Any) -> None:
    """Its base is ours by now, which needs no worker of its own for rewards with a shape."""

    def step_wait(self: Any, timeout: float | None = None) -> Any:
        observations, rewards, *rest = AsyncVectorEnv.step_wait(self, timeout)
        self.rewards = rewards.astype(self.reward_space.dtype)
        return observations, self.rewards, *rest

    kind.__init__, kind.step_wait = AsyncVectorEnv.__init__, step_wait


def switch(module: str, with_sync: bool) -> None:
    names = vars(sys.modules[module])
    if module == _MO_GYMNASIUM and "MOAsyncVectorEnv" in names:
        _adapt_mo_gymnasium(names["MOAsyncVectorEnv"])
    for own in _SWITCHES[module]:
        if own.name in names and (with_sync or not own.mixins):
            _redirect(names[own.name], own)
