"""What being ready to recover costs a healthy run, and how long a kill holds one up."""

from __future__ import annotations

import argparse
import itertools
import logging
import multiprocessing
import os
import random
import signal
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Callable

import gymnasium
import psutil

import vecenv
from entrant import summed_pss
from quietly import run_quietly

# An env in a wrapper of the user's has a standby, which a bare one with a process to itself lacks.
WRAPPED = ", wrapped"

# The env, how many, and num_workers.
Workload = tuple[str, int, Any]
JOURNALLED: tuple[Workload, ...] = (
    ("CartPole-v1", 64, None),
    ("CartPole-v1" + WRAPPED, 64, None),
    ("CartPole-v1", 64, "auto"),
    ("HalfCheetah-v5", 64, None),
    ("HalfCheetah-v5", 64, "auto"),
    ("native/CartPole-v1", 64, "auto"),
    ("native/CartPole-v1", 4096, "auto"),
)
KILLED = (*JOURNALLED[:2], ("CartPole-v1", 8, "auto"), JOURNALLED[2], JOURNALLED[-1])
WEIGHED = (("CartPole-v1", 64), ("CartPole-v1" + WRAPPED, 64), ("HalfCheetah-v5", 32))
TURN_SECONDS = 0.05
TURNS = 40
WEIGHINGS = 8
KILLS = 20


class Own(gymnasium.Wrapper[Any, Any, Any, Any]):
    pass


def factory_of(env_id: str) -> Callable[[], Any]:
    if env_id.endswith(WRAPPED):
        return lambda: Own(gymnasium.make(env_id.removesuffix(WRAPPED)))
    return lambda: gymnasium.make(env_id)


class Stepper:
    def __init__(self, workload: Workload, replay: bool = True) -> None:
        env_id, num_envs, num_workers = workload
        options: dict[str, Any] = {"num_workers": num_workers, "context": "fork", "replay": replay}
        self.envs = (
            vecenv.make_vec(env_id, num_envs, **options)
            if env_id.startswith("native/")
            else vecenv.AsyncVectorEnv([factory_of(env_id)] * num_envs, **options)
        )
        self.envs.reset(seed=0)
        self.envs.action_space.seed(0)
        self._actions = itertools.cycle([self.envs.action_space.sample() for _ in range(64)])

    def step(self) -> Any:
        return self.envs.step(next(self._actions))

    def speed(self, seconds: float) -> float:
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            self.step()
            steps += 1
        return steps / elapsed


def journal_cost(workload: Workload, replay_first: bool) -> float:
    """Two pools take short turns, since the machine's drift is far larger than the cost."""
    pools = {replay: Stepper(workload, replay) for replay in (replay_first, not replay_first)}
    for pool in pools.values():
        pool.speed(0.5)
    turns = [{key: pool.speed(TURN_SECONDS) for key, pool in pools.items()} for _ in range(TURNS)]
    for pool in pools.values():
        pool.envs.close()
    return 100 * (sum(turn[False] for turn in turns) / sum(turn[True] for turn in turns) - 1)


def recovery_times(workload: Workload) -> list[float]:
    pool = Stepper(workload)
    pool.speed(1)
    draws = random.Random(0)
    times = []
    for _ in range(KILLS):
        pool.speed(draws.uniform(0.3, 0.6))
        env = draws.randrange(pool.envs.num_envs)
        pid = pool.envs.worker_pids[env]
        assert pid is not None
        began = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        while "fault" not in (infos := pool.step()[4]):
            pass
        times.append(1000 * (time.perf_counter() - began))
        if not infos["fault"][env].exact:
            raise SystemExit(f"not exact: {infos['fault'][env]}")
    pool.envs.close()
    return times


def most_pss(env_id: str, num_envs: int, replay: bool | None) -> int:
    """Of this process's whole tree while it steps. With `replay` None, the class is Gymnasium's."""
    factories = [factory_of(env_id)] * num_envs
    envs: Any = (
        gymnasium.vector.AsyncVectorEnv(factories, context="fork")
        if replay is None
        else vecenv.AsyncVectorEnv(factories, context="fork", replay=replay)
    )
    envs.reset(seed=0)
    weights = []
    for _ in range(WEIGHINGS):
        until = time.monotonic() + 1
        while time.monotonic() < until:
            envs.step(envs.action_space.sample())
        tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        weights.append(summed_pss([process.pid for process in tree]))
    envs.close()
    return max(weights)


def weigh_alone(env_id: str, num_envs: int, replay: bool | None) -> int:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(most_pss, env_id, num_envs, replay).result()


def title(workload: Workload) -> str:
    env_id, num_envs, num_workers = workload
    return f"  {env_id} x {num_envs}, {'packed' if num_workers else 'a process each'}".ljust(50)


def print_costs(rounds: int) -> None:
    print(f"\n{'Cost of replay=True':50}{'median':>8}{'least':>8}{'most':>8}")
    for workload in JOURNALLED:
        costs = [journal_cost(workload, index % 2 == 0) for index in range(rounds)]
        figures = (statistics.median(costs), min(costs), max(costs))
        print(title(workload) + "".join(f"{cost:7.1f}%" for cost in figures), flush=True)


def print_times(_: int) -> None:
    print(f"\n{'From SIGKILL to a good batch, in ms':50}{'median':>8}{'least':>8}{'most':>8}")
    for workload in KILLED:
        times = recovery_times(workload)
        figures = (statistics.median(times), min(times), max(times))
        print(title(workload) + "".join(f"{ms:8.0f}" for ms in figures), flush=True)


def print_memory(_: int) -> None:
    print(f"\n{'PSS of the whole tree':50}{'Gymnasium':>10}{'default':>9}{'replay=False':>14}")
    for env_id, num_envs in WEIGHED:
        theirs, *ours = (weigh_alone(env_id, num_envs, replay) for replay in (None, True, False))
        figures = f"{theirs / 2**20:6.0f} MiB{ours[0] / theirs:9.2f}{ours[1] / theirs:14.2f}"
        print(title((env_id, num_envs, None)) + figures, flush=True)


def main() -> None:
    tables = {"cost": print_costs, "time": print_times, "memory": print_memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", choices=tables)
    arguments = parser.parse_args()
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    for name in [arguments.only] if arguments.only else tables:
        tables[name](arguments.rounds)


if __name__ == "__main__":
    run_quietly(main)
