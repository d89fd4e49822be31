"""ale-py's own vector env, set to do the work of usual_wrappers.atari on an ALE/...-v5 env."""

from __future__ import annotations

from typing import Any

from ale_py.vector_env import AtariVectorEnv

from stepping import Runner, vector_stepper
from workloads import Task


def threads(task: Task, **settings: Any) -> Runner:
    envs = AtariVectorEnv(
        task.env,
        task.num_envs,
        repeat_action_probability=0.25,
        reward_clipping=False,
        use_fire_reset=False,
        **settings,
    )
    envs.reset(seed=0)
    return vector_stepper(envs, task)
