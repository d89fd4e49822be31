"""Gives Gymnasium's API, in a worker, to the envs of other stacks.

The learner wraps each factory in one of these classes; see _learner/compatibility.py.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable

import gymnasium
import numpy as np
from gymnasium import spaces

from vecenv._common.coerce import coerce_reward
from vecenv._common.pickling import pack_traits

# The info key under which an adapter returns [the env's info], or [info, reward] if the batch would
# change the reward. Values inside a list keep their types, and are not batched.
OWN = "own"

_LEAVES = frozenset({"Box", "Discrete", "MultiDiscrete", "MultiBinary"})
_FOR_NEWER_ENVS = "For Gymnasium's API, use vecenv.AsyncVectorEnv."
_REWARD_GRID = 2.0**24


def require_env(made: Any) -> Any:
    if not all(hasattr(made, name) for name in ("reset", "step", "observation_space")):
        raise TypeError(f"A factory must return an env, not {made!r}.")
    return made


class _Anything(gymnasium.Space[Any]):
    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Anything)


@functools.cache
def _box(shape: tuple[int, ...], dtype: np.dtype[Any]) -> spaces.Box:
    return spaces.Box(0, 1, shape, dtype.type)


def layout_of(space: Any) -> gymnasium.Space[Any]:
    """A space with the same shapes and dtypes, from Gymnasium's or from any release of gym's."""
    kinds = {kind.__name__ for kind in type(space).__mro__}
    if "Dict" in kinds:
        return spaces.Dict([(key, layout_of(part)) for key, part in space.spaces.items()])
    if "Tuple" in kinds:
        return spaces.Tuple([layout_of(part) for part in space.spaces])
    return _box(tuple(space.shape), np.dtype(space.dtype)) if kinds & _LEAVES else _Anything()


ANYTHING = _Anything()
# Whatever the real space, env i gets `actions[i]`, as in the original classes.
ACTION_STAND_IN = _box((), np.dtype(np.int64))


class ApiAdapter:
    """Wraps one env. The learner calls "read:gravity", say, to run `_read("gravity")` here.

    A callable result would be called, and journalled, so `_read` returns its value in a list."""

    render_mode = None
    # Whether all state is in `env`, so that a checkpoint of that is complete.
    is_transparent = True

    def __init__(self, factory: Callable[[], Any]) -> None:
        self.env = self._checked(factory())
        self.observation_space = layout_of(self.env.observation_space)
        self.action_space = ACTION_STAND_IN

    def _checked(self, env: Any) -> Any:
        return require_env(env)

    @property
    def metadata(self) -> dict[str, Any]:
        return dict(getattr(self.env, "metadata", None) or {})

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def find(self, name: str) -> Any:
        return getattr(self.env, name)

    def get_wrapper_attr(self, name: str) -> Any:
        verb, is_marked, attribute = name.partition(":")
        return getattr(self, f"_{verb}")(attribute) if is_marked else self.find(name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)

    def _any(self, name: str) -> Any:
        return self.find(name)

    def _method(self, name: str) -> Any:
        method = self.find(name)
        if not callable(method):
            raise TypeError(f"`{name}` is not a method: {type(method).__name__} is not callable")
        return method

    def _read(self, name: str) -> list[Any]:
        return [self.find(name)]

    def _has(self, name: str) -> bool:
        try:
            self.find(name)
        except AttributeError:
            return False
        return True

    def _packed(self, name: str) -> tuple[bool, bytes]:
        return pack_traits({name: getattr(self.env, name)})

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


class OldGymEnv(ApiAdapter):
    """gym 0.21's API."""

    def _metadata_item(self, key: str) -> dict[str, Any]:
        """For a key that the pool puts its own value under."""
        return {key: self.metadata[key]} if key in self.metadata else {}

    def reseed(self, seed: int) -> None:
        """For a replacement, which with its factory's seed would repeat the lost episodes."""
        # Not every env can be seeded.
        with contextlib.suppress(Exception):
            self.env.seed(seed % 2**31)

    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # A seed here comes from recovery, never from the user, and would undo their `seed()`.
        observation = self.env.reset()
        is_pair = type(observation) is tuple and len(observation) == 2
        if (
            is_pair
            and isinstance(observation[1], dict)
            and type(self.observation_space) in (spaces.Box, spaces.Dict)
        ):
            raise ValueError(f"An env's reset must return the observation alone. {_FOR_NEWER_ENVS}")
        return observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if len(result) != 4:
            raise ValueError(
                f"An env's step must return (observation, reward, done, info), not {len(result)} "
                f"values. {_FOR_NEWER_ENVS}"
            )
        observation, reward, done, info = result
        reward = float(reward) if isinstance(reward, float) else coerce_reward(reward)
        return observation, _rounded(reward), done, False, {OWN: [info, reward]}


class EvaluatedOldGymEnv(OldGymEnv):
    """For `autoreset=False`. It is saved at every reset, so that what a call set up for an episode,
    such as the name of its video, is restored and not made up again."""


def _rounded(reward: float) -> float:
    """The reward that a replay compares. Some envs' differ between runs in their last bits."""
    if abs(reward) < 1:
        return round(reward * _REWARD_GRID) / _REWARD_GRID
    return float(np.float32(reward)) if abs(reward) < 1e38 else reward


class StableBaselinesEnv(ApiAdapter):
    def _checked(self, env: Any) -> Any:
        if isinstance(env, gymnasium.Env):
            return env
        from stable_baselines3.common.vec_env.patch_gym import _patch_env

        return _patch_env(env)

    def find(self, name: str) -> Any:
        return self.env.get_wrapper_attr(name)

    def _wrappers(self, _: str) -> list[tuple[str, str]]:
        """Its wrappers' classes, by name: unpickling a class might make the worker import torch."""
        names, layer = [], self.env
        while isinstance(layer, gymnasium.Wrapper):
            names += [(kind.__module__, kind.__name__) for kind in type(layer).__mro__]
            layer = layer.env
        return names

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        """As in Stable-Baselines3, an env with no options is not given the keyword."""
        if arguments.get("options") is None:
            arguments.pop("options", None)
        # In a crash record of format 1, they come in a pair with the seed.
        if isinstance(arguments.get("seed"), tuple):
            arguments["seed"], arguments["options"] = arguments["seed"]
        observation, info = self.env.reset(**arguments)
        return observation, {OWN: [info]}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        own = [info] if type(reward) is float else [info, reward]
        return observation, reward, terminated, truncated, {OWN: own}


def _is_set(flag: Any) -> bool:
    return flag if type(flag) is bool else bool(np.all(flag))


class VerbatimEnv(ApiAdapter):
    """For a stack that does its own batching. It gets what the env returned, whatever the spaces
    say, and the options of a reset are its keywords."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        super().__init__(factory)
        self.observation_space = ANYTHING

    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(**(options or {}), **({} if seed is None else {"seed": seed}))
        if not (isinstance(result, (tuple, list)) and len(result) == 2):
            raise ValueError("An env's reset must return (observation, info).")
        return result[0], {OWN: [result[1]]}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        total = reward if isinstance(reward, float) else float(np.sum(reward))
        own = {OWN: [info, reward, terminated, truncated]}
        return observation, total, _is_set(terminated), _is_set(truncated), own


class TianshouEnv(VerbatimEnv):
    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self.unwrapped, name, value)

    def _read(self, name: str) -> list[Any]:
        return [getattr(self.env, name, None)]

    def _seed(self, _: str) -> Any:
        return self.env.seed if hasattr(self.env, "seed") else self.env.action_space.seed


class SharedTianshouEnv(TianshouEnv):
    """For `share_memory=True`, under which observations are cast to their space."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        super().__init__(factory)
        self.observation_space = layout_of(self.env.observation_space)


class LeRobotEnv(VerbatimEnv):
    """Its env may be a vector env, which holds the whole batch."""

    def _labels(self, _: str) -> dict[str, Any]:
        """What LeRobot reads of an env after each reset."""
        names = ("task_description", "task", "num_envs")
        found = {name: getattr(self.env, name) for name in names if hasattr(self.env, name)}
        read = getattr(self.env, "get_wrapper_attr", self.find)
        with contextlib.suppress(AttributeError):
            found["_max_episode_steps"] = read("_max_episode_steps")
        return found

    def _packed(self, name: str) -> tuple[bool, bytes]:
        return pack_traits({name: getattr(self.env, f"single_{name}", getattr(self.env, name))})
