"""Steps real envs, kills a worker, goes on, and compares speed with Gymnasium."""

from __future__ import annotations

import logging
import os
import signal
import time
from typing import Any, Callable

import gymnasium

import vecenv

NUM_ENVS = 16
FACTORIES = [lambda: gymnasium.make("CartPole-v1")] * NUM_ENVS


def survive_a_kill() -> None:
    envs, twin = vecenv.AsyncVectorEnv(FACTORIES), gymnasium.vector.SyncVectorEnv(FACTORIES)
    envs.reset(seed=0)
    twin.reset(seed=0)
    same = 0
    for step in range(1, 301):
        if step == 5:
            pid = envs.worker_pids[3]
            assert pid is not None
            print(f"step {step}: kill -9 {pid}, the worker of env 3")
            os.kill(pid, signal.SIGKILL)
        actions = envs.action_space.sample()
        ours: Any = envs.step(actions)
        theirs: Any = twin.step(actions)
        if "fault" in ours[4]:
            fault = ours[4]["fault"][3]
            print(f"step {step}: infos['fault'][3] is a\n    {type(fault).__name__}: {fault}")
        same += all((ours[part] == theirs[part]).all() for part in range(4))
    print(f"{same} of 300 batches were the same as Gymnasium's, whose envs were left alone")
    envs.close()


def steps_per_second(envs: Any) -> float:
    envs.reset(seed=0)
    actions = [envs.action_space.sample() for _ in range(50)]
    steps, began = 0, time.perf_counter()
    while time.perf_counter() - began < 2:
        for batch in actions:
            envs.step(batch)
        steps += len(actions) * NUM_ENVS
    elapsed = time.perf_counter() - began
    envs.close()
    return steps / elapsed


def compare_speeds() -> None:
    print(f"\n{NUM_ENVS} CartPoles, in steps a second:")
    baseline = steps_per_second(gymnasium.vector.AsyncVectorEnv(FACTORIES))
    print(f"    {'Gymnasium AsyncVectorEnv':28}{baseline:11,.0f}")
    contenders: dict[str, Callable[[], Any]] = {
        "vecenv, a process each": lambda: vecenv.AsyncVectorEnv(FACTORIES),
        "vecenv, packed": lambda: vecenv.make_vec("CartPole-v1", NUM_ENVS),
        "vecenv, native env": lambda: vecenv.make_vec("native/CartPole-v1", NUM_ENVS),
    }
    for name, make in contenders.items():
        speed = steps_per_second(make())
        print(f"    {name:28}{speed:11,.0f}{speed / baseline:8.1f}x")


if __name__ == "__main__":
    # The demo prints the fault itself.
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    survive_a_kill()
    compare_speeds()
