"""Stable-Baselines3's SubprocVecEnv, which always gives each env a process."""

from __future__ import annotations

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import SubprocVecEnv

from stepping import Runner, Stepper, random_actions
from toy_envs import factory
from workloads import Task


def subprocesses(task: Task, start_method: str) -> Runner:
    # The workers then share the env's imports.
    factory(task)().close()
    envs = SubprocVecEnv([factory(task)] * task.num_envs, start_method)
    envs.seed(0)
    envs.reset()

    def step(actions: Any) -> int:
        observations, _, dones, _ = envs.step(actions)
        if task.reads_batch:
            observations.max()
        # It resets within the step that ends an episode. The others count that reset as a step.
        return task.num_envs + int(np.count_nonzero(dones))

    return Stepper(step, lambda: random_actions(envs.action_space, task.num_envs), envs.close)
