"""EnvPool in lock-step, which is its default batch size."""

from __future__ import annotations

import envpool
import numpy as np

from stepping import Runner, random_actions, vector_stepper
from workloads import Task


def threads(task: Task, num_threads: int) -> Runner:
    envs = envpool.make_gymnasium(task.env, num_envs=task.num_envs, num_threads=num_threads, seed=0)
    envs.reset()
    stepper = vector_stepper(envs, task)
    # Its own type for actions, to spare it a conversion.
    stepper.draw_actions = lambda: [
        batch.astype(np.int32) for batch in random_actions(envs.action_space, task.num_envs)
    ]
    return stepper
