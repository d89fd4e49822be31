"""vecenv, on default arguments but for those that a contender names."""

from __future__ import annotations

import itertools
import statistics
import time
from typing import Any

import vecenv
from stepping import Runner, Stepper, Turn, random_actions, vector_stepper
from toy_envs import factory, one_step_of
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

    def __init__(self, envs: Any, first_envs: list[int] | None = None) -> None:
        """`first_envs` has each worker's first env, if the rewards are the steps' start times."""
        envs.reset(seed=0)
        self._envs = envs
        self._first_envs = first_envs
        self._actions = itertools.cycle(random_actions(envs.single_action_space, envs.num_envs))
        self._pause = 0.0

    def _step(self) -> dict[str, float]:
        actions = next(self._actions)
        called, began = time.perf_counter(), time.process_time()
        self._envs.step_async(actions)
        sending = time.process_time() - began
        time.sleep(self._pause)
        began = time.process_time()
        rewards = self._envs.step_wait()[1]
        receiving = time.process_time() - began
        figures = {"learner_seconds": sending + receiving, "sending_seconds": sending}
        if self._first_envs:
            figures["last_start_seconds"] = float(rewards[self._first_envs].max()) - called
        return figures

    def _whole_step_seconds(self) -> float:
        began = time.perf_counter()
        self._envs.step(next(self._actions))
        return time.perf_counter() - began

    def run(self, seconds: float) -> Turn:
        if not self._pause:
            # The floor gives most cases the same pause, and so equally cold caches.
            whole_step = statistics.median(self._whole_step_seconds() for _ in range(7))
            self._pause = max(0.005, 3 * whole_step)
        began = time.perf_counter()
        batches = [self._step()]
        while (elapsed := time.perf_counter() - began) < seconds:
            batches.append(self._step())
        medians = {name: statistics.median(own[name] for own in batches) for name in batches[0]}
        return Turn(len(batches) * self._envs.num_envs, elapsed, figures=medians)

    def close(self) -> None:
        self._envs.close()


def learner_work(task: Task, **settings: Any) -> Runner:
    return LearnerWork(_pool(task, **settings))


def sleeping_workers(task: Task, num_workers: int) -> Runner:
    # Before the fork, so that hundreds of workers need not each build the real env.
    one_step_of(task.env_kwargs["like"])
    envs = _pool(task, num_workers=num_workers, context="fork")
    return LearnerWork(envs, list(range(0, task.num_envs, task.num_envs // num_workers)))
