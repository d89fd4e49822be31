"""TorchRL's ParallelEnv, or vecenv's. With fewer workers than envs, each of TorchRL's holds a
SerialEnv."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torchrl.envs import GymWrapper, ParallelEnv, SerialEnv

from drivers import import_front
from stepping import Runner, Stepper, random_actions
from toy_envs import factory
from workloads import Task


def _wrapped(task: Task) -> Any:
    return GymWrapper(factory(task)(), categorical_action_encoding=True)


def parallel(task: Task, num_workers: Any = None, through_vecenv: bool = False) -> Runner:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    probe = factory(task)()
    make = functools.partial(_wrapped, task)
    if through_vecenv:
        ours = import_front("torchrl").ParallelEnv
        envs = ours(task.num_envs, make, mp_start_method="fork", num_processes=num_workers)
    else:
        if num_workers < task.num_envs:
            make = functools.partial(SerialEnv, task.num_envs // num_workers, make)
        envs = ParallelEnv(num_workers, make, mp_start_method="fork")
    envs.set_seed(0)
    state = envs.reset()

    def step(actions: Any) -> int:
        nonlocal state
        outcome, state = envs.step_and_maybe_reset(state.set("action", actions))
        if task.reads_batch:
            state["observation"].numpy().max()
        # It resets within the step that ends an episode. The others count that reset as a step.
        return task.num_envs + int(outcome["next", "done"].sum())

    def draw_actions() -> list[Any]:
        batches = random_actions(probe.action_space, task.num_envs)
        return [torch.as_tensor(batch).reshape(envs.action_spec.shape) for batch in batches]

    return Stepper(step, draw_actions, envs.close)
