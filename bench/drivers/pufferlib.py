"""PufferLib in lock-step, which is its default batch size."""

from __future__ import annotations

import functools
from typing import Any

import pufferlib.emulation
import pufferlib.vector

from stepping import Runner, vector_stepper
from toy_envs import factory
from workloads import Task


def _in_processes(make: Any, count: int, num_workers: int) -> Any:
    backend = pufferlib.vector.Multiprocessing
    return pufferlib.vector.make(
        make, backend=backend, num_envs=count, num_workers=num_workers, overwork=True
    )


def python_envs(task: Task, num_workers: int) -> Runner:
    make = functools.partial(pufferlib.emulation.GymnasiumPufferEnv, env_creator=factory(task))
    envs = _in_processes(make, task.num_envs, num_workers)
    envs.reset(seed=0)
    return vector_stepper(envs, task)


def c_cartpole(task: Task, num_workers: int) -> Runner:
    try:
        from pufferlib.ocean.cartpole.cartpole import Cartpole
    except ImportError as error:
        raise ImportError("its C CartPole did not build; see install.log under PEERS") from error

    # By default it gathers statistics at every step.
    make = functools.partial(Cartpole, task.num_envs // max(num_workers, 1), report_interval=1024)
    envs = _in_processes(make, num_workers, num_workers) if num_workers else make()
    envs.reset(seed=0)
    return vector_stepper(envs, task)
