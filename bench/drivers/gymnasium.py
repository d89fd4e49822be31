"""Gymnasium's vector envs, on default arguments."""

from __future__ import annotations

from typing import Any

import gymnasium

from stepping import Runner, vector_stepper
from toy_envs import factory
from workloads import Task


def _started(envs: Any, task: Task) -> Runner:
    envs.reset(seed=0)
    return vector_stepper(envs, task)


def in_processes(task: Task, **settings: Any) -> Runner:
    factories = [factory(task)] * task.num_envs
    return _started(gymnasium.vector.AsyncVectorEnv(factories, **settings), task)


def in_the_learner(task: Task) -> Runner:
    return _started(gymnasium.vector.SyncVectorEnv([factory(task)] * task.num_envs), task)


def in_numpy(task: Task) -> Runner:
    return _started(gymnasium.make_vec(task.env, task.num_envs, "vector_entry_point"), task)
