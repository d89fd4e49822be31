"""What replay costs a healthy run, and how long a kill holds one up."""

from __future__ import annotations

import argparse
import itertools
import logging
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from typing import Any

import vecenv

# The env, how many, and num_workers.
Workload = tuple[str, int, Any]
JOURNALLED: tuple[Workload, ...] = (
    ("CartPole-v1", 64, None),
    ("CartPole-v1", 64, "auto"),
    ("HalfCheetah-v5", 64, None),
    ("HalfCheetah-v5", 64, "auto"),
    ("native/CartPole-v1", 64, "auto"),
    ("native/CartPole-v1", 4096, "auto"),
)
KILLED = (JOURNALLED[0], ("CartPole-v1", 8, "auto"), JOURNALLED[1], JOURNALLED[-1])
TURN_SECONDS = 0.05
TURNS = 15
KILLS = 20


class Stepper:
    def __init__(self, workload: Workload, replay: bool = True) -> None:
        env_id, num_envs, num_workers = workload
        self.envs = vecenv.make_vec(
            env_id, num_envs, num_workers=num_workers, context="fork", replay=replay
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

    def take_turn(self) -> float:
        # The first half refills the caches, and spends the checkpoints that a pause has earned.
        self.speed(TURN_SECONDS)
        return self.speed(TURN_SECONDS)


def journal_cost(workload: Workload, replay_first: bool) -> float:
    """Two pools take short turns, since the machine's drift is far larger than the cost."""
    pools = {replay: Stepper(workload, replay) for replay in (replay_first, not replay_first)}
    for pool in pools.values():
        pool.speed(0.5)
    turns = [{key: pool.take_turn() for key, pool in pools.items()} for _ in range(TURNS)]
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
        if infos["fault"][env].recovery != "replayed":
            raise SystemExit(f"not replayed: {infos['fault'][env]}")
    pool.envs.close()
    return times


def title(workload: Workload) -> str:
    env_id, num_envs, num_workers = workload
    return f"  {env_id} x {num_envs}, {'packed' if num_workers else 'a process each'}".ljust(44)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    print(f"\n{'Cost of replay=True':44}{'median':>8}{'least':>8}{'most':>8}")
    for workload in JOURNALLED:
        costs = [journal_cost(workload, index % 2 == 0) for index in range(rounds)]
        figures = (statistics.median(costs), min(costs), max(costs))
        print(title(workload) + "".join(f"{cost:7.1f}%" for cost in figures), flush=True)
    print(f"\n{'From SIGKILL to a good batch, in ms':44}{'median':>8}{'least':>8}{'most':>8}")
    for workload in KILLED:
        times = recovery_times(workload)
        figures = (statistics.median(times), min(times), max(times))
        print(title(workload) + "".join(f"{ms:8.0f}" for ms in figures), flush=True)


if __name__ == "__main__":
    # MuJoCo prints warnings for each env, and leaves a log in the current folder.
    sys.stderr = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
