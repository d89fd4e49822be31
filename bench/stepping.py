"""The timed loop, which is the same for every vector env."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Callable, Protocol

import numpy as np

from workloads import Task

ACTION_BATCHES = 256


@dataclass
class Turn:
    steps: int
    seconds: float
    latencies: list[float] = field(default_factory=list)  # of each batch
    figures: dict[str, float] = field(default_factory=dict)  # a runner's own


class Runner(Protocol):
    """What a driver returns, once it has the first batch."""

    def run(self, seconds: float) -> Turn: ...

    def close(self) -> None: ...


def random_actions(single_space: Any, count: int) -> list[Any]:
    draws = np.random.default_rng(0)
    shape = (ACTION_BATCHES, count, *single_space.shape)
    if hasattr(single_space, "n"):
        return list(draws.integers(single_space.n, size=shape))
    # ClipAction's space has no bounds.
    low = np.nan_to_num(single_space.low, neginf=-1)
    high = np.nan_to_num(single_space.high, posinf=1)
    return list(draws.uniform(low, high, shape).astype(np.float32))


@dataclass
class Stepper:
    step: Callable[[Any], int]  # takes a batch of actions, and counts env steps and resets
    draw_actions: Callable[[], list[Any]]  # put off, to keep it out of the start-up time
    close: Callable[[], None]
    _actions: Iterator[Any] | None = None

    def run(self, seconds: float) -> Turn:
        actions = self._actions = self._actions or itertools.cycle(self.draw_actions())
        step, clock = self.step, time.perf_counter
        steps, times = 0, [clock()]
        deadline = times[0] + seconds
        while times[-1] < deadline:
            steps += step(next(actions))
            times.append(clock())
        return Turn(steps, times[-1] - times[0], np.diff(times).tolist())


def vector_stepper(envs: Any, task: Task) -> Stepper:
    """For Gymnasium's API, in which a reset takes the place of a step. The envs have been reset."""
    num_envs = task.num_envs
    if task.trains:
        from ppo_learner import Learner

        learner = Learner(envs, num_envs)
        return Stepper(lambda _: learner.iterate(), lambda: [None], envs.close)

    def step(actions: Any) -> int:
        envs.step(actions)
        return num_envs

    def step_and_read(actions: Any) -> int:
        envs.step(actions)[0].max()
        return num_envs

    return Stepper(
        step_and_read if task.reads_batch else step,
        lambda: random_actions(envs.single_action_space, num_envs),
        envs.close,
    )
