"""vecenv, on default arguments but for those that a contender names."""

from __future__ import annotations

import itertools
import statistics
import time
from typing import Any

import vecenv
from stepping import Runner, Stepper, Turn, random_actions, vector_stepper
from toy_envs import factory
from workloads import Task


def _pool(task: Task, **settings: Any) -> Any:
    return vecenv.AsyncVectorEnv([factory(task)] * task.num_envs, **settings)


def lock_step(task: Task, **settings: Any) -> Runner:
    envs = _pool(task, **settings)
    envs.reset(seed=0)
    return vector_stepper(envs, task)


def by_id(task: Task, **settings: Any) -> Runner:
    envs = vecenv.make_vec(task.env, task.num_envs, **settings)
    envs.reset(seed=0)
    return vector_stepper(envs, task)


def native(task: Task) -> Runner:
    envs = vecenv.make_vec(f"native/{task.env}", task.num_envs)
    envs.reset(seed=0)
    return vector_stepper(envs, task)


def first_ready(task: Task, batch_size: int) -> Runner:
    envs = _pool(task, batch_size=batch_size)
    envs.async_reset(seed=0)
    ready = envs.recv()[4]["env_id"]

    def step(actions: Any) -> int:
        nonlocal ready
        envs.send(actions, ready)
        ready = envs.recv()[4]["env_id"]
        return len(ready)

    return Stepper(step, lambda: random_actions(envs.single_action_space, batch_size), envs.close)


class LearnerWork:
    """Times the learner's CPU in a step. It sleeps while the workers work, or it would spin."""

    def __init__(self, envs: Any) -> None:
        self._envs = envs
        self._actions = itertools.cycle(random_actions(envs.single_action_space, envs.num_envs))

    def _step(self, pause: float) -> float:
        actions = next(self._actions)
        began = time.process_time()
        self._envs.step_async(actions)
        sending = time.process_time() - began
        time.sleep(pause)
        began = time.process_time()
        self._envs.step_wait()
        return sending + time.process_time() - began

    def _whole_step_seconds(self) -> float:
        began = time.perf_counter()
        self._envs.step(next(self._actions))
        return time.perf_counter() - began

    def run(self, seconds: float) -> Turn:
        # The floor gives most cases the same pause, and so equally cold caches.
        pause = max(0.005, 3 * statistics.median(self._whole_step_seconds() for _ in range(5)))
        began = time.perf_counter()
        costs = [self._step(pause)]
        while (elapsed := time.perf_counter() - began) < seconds:
            costs.append(self._step(pause))
        steps = len(costs) * self._envs.num_envs
        return Turn(steps, elapsed, learner_seconds=statistics.median(costs))

    def close(self) -> None:
        self._envs.close()


def learner_work(task: Task, **settings: Any) -> Runner:
    envs = _pool(task, **settings)
    envs.reset(seed=0)
    return LearnerWork(envs)
