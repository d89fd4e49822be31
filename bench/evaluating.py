"""`vecenv.evaluate` against the usual loop, which steps every env until the last has finished."""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any, Callable, NamedTuple

import gymnasium
import numpy as np

import vecenv
from quietly import run_quietly

Array = np.ndarray[Any, Any]
Policy = Callable[[Array, Any], Array]
# Each env runs so many episodes, on average.
EPISODES_PER_ENV = 8


class DrawnLength(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Ends after 10 to 1,000 steps, log-uniformly, like a task that ends on success."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        result = self.env.reset(seed=seed, options=options)
        self._left = int(10 ** self.np_random.uniform(1, 3))
        return result

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._left -= 1
        return observation, reward, terminated or self._left == 0, truncated, info


def half_trained(observations: Array, infos: Any) -> Array:
    """Balances CartPole's pole, but for some mistakes, which follow from the observation."""
    is_mistake = observations[:, 0] * 1e4 % 1 < 0.3
    return np.asarray((observations[:, 2] + observations[:, 3] > 0) ^ is_mistake, np.int64)


def twitch(observations: Array, infos: Any) -> Array:
    return np.asarray(observations[:, 2:8].clip(-1, 1), np.float32)


class Workload(NamedTuple):
    env_id: str
    num_envs: int
    num_workers: Any
    policy: Policy
    has_drawn_lengths: bool = False

    @property
    def title(self) -> str:
        lengths = ", drawn lengths" * self.has_drawn_lengths
        packing = "packed" if self.num_workers else "a process each"
        return f"{self.env_id} x {self.num_envs}{lengths}, {packing}"

    def make(self) -> vecenv.AsyncVectorEnv:
        wrappers = [DrawnLength] if self.has_drawn_lengths else None
        return vecenv.make_vec(
            self.env_id, self.num_envs, wrappers=wrappers, num_workers=self.num_workers
        )


WORKLOADS = (
    Workload("CartPole-v1", 16, None, half_trained),
    Workload("CartPole-v1", 64, "auto", half_trained),
    Workload("HalfCheetah-v5", 16, None, twitch, has_drawn_lengths=True),
    Workload("HalfCheetah-v5", 16, "auto", twitch, has_drawn_lengths=True),
    Workload("native/CartPole-v1", 256, "auto", half_trained),
)


def usual_loop(envs: vecenv.AsyncVectorEnv, policy: Policy, count: int) -> list[float]:
    scores: list[float] = []
    for first_seed in range(0, count, envs.num_envs):
        observations, infos = envs.reset(seed=first_seed)
        returns, is_running = np.zeros(envs.num_envs), np.ones(envs.num_envs, bool)
        while is_running.any():
            observations, rewards, *flags, infos = envs.step(policy(observations, infos))
            returns += rewards * is_running
            is_running &= ~(flags[0] | flags[1])
        scores += returns.tolist()
    return scores


def measure(workload: Workload, rounds: int) -> str:
    """Both take turns on one pool, and must give the same scores."""
    envs, count = workload.make(), EPISODES_PER_ENV * workload.num_envs
    ratios = []
    for round_ in range(rounds):
        seconds = {}
        for is_ours in (round_ % 2 == 0, round_ % 2 == 1):
            began = time.perf_counter()
            if is_ours:
                results = vecenv.evaluate(envs, workload.policy, range(count), progress=False)
            else:
                scores = usual_loop(envs, workload.policy, count)
            seconds[is_ours] = time.perf_counter() - began
        if [result["return"] for result in results] != scores:
            raise SystemExit(f"{workload.title}: the scores differ")
        ratios.append(seconds[False] / seconds[True])
    envs.close()
    lengths = [result["length"] for result in results]
    steps = f"{min(lengths)} to {max(lengths)}, mean {statistics.mean(lengths):.0f}"
    figures = (statistics.median(ratios), min(ratios), max(ratios))
    return f"  {workload.title:52}{steps:22}" + "".join(f"{ratio:7.2f}x" for ratio in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default="", help="the workloads whose titles hold this text")
    arguments = parser.parse_args()
    heading = "Speed of evaluate, against the usual loop"
    print(f"\n{heading:54}{'steps an episode':22}{'median':>8}{'least':>8}{'most':>8}")
    for workload in WORKLOADS:
        if arguments.only.lower() in workload.title.lower():
            print(measure(workload, arguments.rounds), flush=True)


if __name__ == "__main__":
    run_quietly(main)
