"""Measures one contender on one workload, in a process of its own, and prints JSON."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium
import psutil

STEPPING_SECONDS = 2.0
IDLE_SECONDS = 3.0
ACTION_BATCHES = 64


def build(contender: str, env_id: str, num_envs: int) -> tuple[Any, float]:
    """The envs, and the seconds from the constructor to the first batch."""
    if contender.startswith("vecenv"):
        import vecenv

    factories = [lambda: gymnasium.make(env_id)] * num_envs
    began = time.perf_counter()
    envs: Any
    if contender == "gymnasium async":
        envs = gymnasium.vector.AsyncVectorEnv(factories, context="fork")
    elif contender == "gymnasium numpy":
        envs = gymnasium.make_vec(env_id, num_envs, "vector_entry_point")
    elif contender == "vecenv":
        envs = vecenv.AsyncVectorEnv(factories, context="fork")
    elif contender == "vecenv no replay":
        envs = vecenv.AsyncVectorEnv(factories, context="fork", replay=False)
    elif contender == "vecenv packed":
        envs = vecenv.AsyncVectorEnv(factories, context="fork", num_workers="auto")
    else:
        envs = vecenv.make_vec(f"native/{env_id}", num_envs)
    envs.reset(seed=0)
    return envs, time.perf_counter() - began


def steps_per_second(envs: Any, seconds: float) -> float:
    envs.action_space.seed(0)
    actions = [envs.action_space.sample() for _ in range(ACTION_BATCHES)]
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        envs.step(actions[steps % ACTION_BATCHES])
        steps += 1
    return float(steps * envs.num_envs / elapsed)


def cpu_seconds(processes: list[psutil.Process]) -> float:
    """From the scheduler's nanosecond counts, since whole ticks would round idle use to 0."""
    files = [file for p in processes for file in Path(f"/proc/{p.pid}/task").glob("*/schedstat")]
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def main(contender: str, env_id: str, num_envs: str) -> None:
    envs, start_seconds = build(contender, env_id, int(num_envs))
    steps_per_second(envs, STEPPING_SECONDS / 4)
    speed = steps_per_second(envs, STEPPING_SECONDS)
    learner = psutil.Process()
    children = learner.children(recursive=True)
    figures = {
        "speed": speed,
        "start": start_seconds,
        "memory": sum(p.memory_full_info().pss for p in [learner, *children]) / 2**20,
    }
    if contender == "vecenv":
        before = cpu_seconds(children)
        time.sleep(IDLE_SECONDS)
        figures["idle"] = 100 * (cpu_seconds(children) - before) / IDLE_SECONDS
    envs.close()
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
