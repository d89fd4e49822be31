"""Tianshou's SubprocVectorEnv, or vecenv's, stepped by id as Tianshou's collector does."""

from __future__ import annotations

from typing import Any

import numpy as np
from tianshou import env as original

from drivers import import_front
from stepping import Runner, Stepper, random_actions
from toy_envs import factory
from workloads import Task


def parallel(task: Task, through_vecenv: bool = False, **settings: Any) -> Runner:
    # The workers then share the env's imports.
    probe = factory(task)()
    kind = (import_front("tianshou") if through_vecenv else original).SubprocVectorEnv
    envs = kind([factory(task)] * task.num_envs, context="fork", **settings)
    envs.seed(0)
    envs.reset()
    ids = np.arange(task.num_envs)

    def step(actions: Any) -> int:
        _, _, terminated, truncated, _ = envs.step(actions, ids)
        finished = np.flatnonzero(terminated | truncated)
        if len(finished):
            envs.reset(finished)
        return task.num_envs + len(finished)

    return Stepper(step, lambda: random_actions(probe.action_space, task.num_envs), envs.close)
