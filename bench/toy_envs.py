"""Envs that each isolate one cost, and the factory for a task's envs."""

from __future__ import annotations

import functools
import time
from typing import Any, Callable

import gymnasium
import numpy as np

import usual_wrappers
from workloads import Task

Env = gymnasium.Env[Any, Any]
Step = tuple[Any, float, bool, bool, dict[str, Any]]
EPISODE_STEPS = 1000


class Frames(Env):
    """A step costs nothing: it changes one byte of a frame that was built beforehand."""

    def __init__(self, shape: tuple[int, ...], info_keys: int = 0) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        self.action_space = gymnasium.spaces.Discrete(2)
        self._frame = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
        self._keys = [f"key{index}" for index in range(info_keys)]
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._steps = 0
        return self._observe()

    def step(self, action: Any) -> Step:
        self._steps += 1
        frame, info = self._observe()
        return frame, 0.0, False, self._steps >= EPISODE_STEPS, info

    def _observe(self) -> tuple[Any, dict[str, Any]]:
        self._frame.flat[0] = self._steps % 256
        return self._frame, dict.fromkeys(self._keys, float(self._steps))


class Straggler(Frames):
    """A step sleeps for 1 ms; one in twenty, at random, for 20 ms."""

    def __init__(self) -> None:
        super().__init__(shape=(4,))

    def step(self, action: Any) -> Step:
        time.sleep(0.02 if self.np_random.random() < 1 / 20 else 0.001)
        return super().step(action)


class Sleeper(Env):
    """It has a real env's spaces, and repeats one of its observations and infos. The reward is the
    time at which the step began. Of a worker's envs, only the first sleeps."""

    _slept_in_step = 0  # shared by a worker's envs

    def __init__(self, like: str, seconds: float) -> None:
        self.observation_space, self.action_space, self._observation, self._info = one_step_of(like)
        self._seconds = seconds
        self._steps = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observation, {}

    def step(self, action: Any) -> Step:
        began = time.perf_counter()
        self._steps += 1
        if Sleeper._slept_in_step != self._steps:
            Sleeper._slept_in_step = self._steps
            time.sleep(self._seconds)
        return self._observation, began, False, False, dict(self._info)


@functools.cache
def one_step_of(env_id: str) -> tuple[Any, Any, Any, dict[str, Any]]:
    with gymnasium.make(env_id) as env:
        env.reset(seed=0)
        observation, *_, info = env.step(env.action_space.sample())
    return env.observation_space, env.action_space, observation, info


def factory(task: Task) -> Callable[[], Env]:
    toys: dict[str, Callable[..., Env]] = {
        own.__name__: own for own in (Frames, Straggler, Sleeper)
    }
    make = toys.get(task.env) or functools.partial(gymnasium.make, task.env)
    make = functools.partial(make, **task.env_kwargs)
    if task.wrappers:
        wrap = getattr(usual_wrappers, task.wrappers)
        return lambda: wrap(make())
    return make
