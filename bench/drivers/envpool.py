"""EnvPool in lock-step, which is its default batch size."""

from __future__ import annotations

from typing import Any

import envpool
import numpy as np

from stepping import Runner, random_actions, vector_stepper
from workloads import Task


def _pool(task: Task, **settings: Any) -> Any:
    return envpool.make_gymnasium(
        task.env, num_envs=task.num_envs, seed=0, **task.env_kwargs, **settings
    )


def threads(task: Task, **settings: Any) -> Runner:
    envs = _pool(task, **settings)
    envs.reset()
    stepper = vector_stepper(envs, task)
    space = envs.single_action_space
    # Its own type for actions, to spare it a conversion.
    dtype = np.int32 if hasattr(space, "n") else space.dtype
    stepper.draw_actions = lambda: [
        batch.astype(dtype) for batch in random_actions(space, task.num_envs)
    ]
    return stepper
