"""What `state_dict` and `load_state_dict` cost, in steps of the same pool, and a state's size."""

from __future__ import annotations

import argparse
import statistics
import time
from typing import Any, Callable, NamedTuple

import numpy as np

import vecenv
from quietly import run_quietly

EARLY_STEPS = 20
STEPS_PER_TURN = 10


class Workload(NamedTuple):
    env_id: str
    num_envs: int
    num_workers: Any
    late_steps: int  # near the end of the first episode

    @property
    def title(self) -> str:
        packing = "packed" if self.num_workers else "a process each"
        return f"{self.env_id.split(':')[-1]} x {self.num_envs}, {packing}"

    def make(self) -> vecenv.AsyncVectorEnv:
        return vecenv.make_vec(
            self.env_id, self.num_envs, vectorization_mode="async", num_workers=self.num_workers
        )


WORKLOADS = (
    Workload("HalfCheetah-v5", 64, "auto", 950),
    Workload("HalfCheetah-v5", 64, None, 950),
    Workload("ale_py:ALE/Pong-v5", 16, "auto", 700),
    Workload("ale_py:ALE/Pong-v5", 16, None, 700),
)


def play(envs: vecenv.AsyncVectorEnv, actions: list[Any]) -> Any:
    for action in actions:
        observations = envs.step(action)[0]
    return observations


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - began, result


def take_turn(envs: vecenv.AsyncVectorEnv, title: str) -> tuple[float, float]:
    """Saves, steps, loads, and must then step alike. Returns the two costs in steps."""
    actions = [envs.action_space.sample() for _ in range(STEPS_PER_TURN)]
    saving, state = timed(envs.state_dict)
    first, expected = timed(play, envs, actions)
    loading, (_, infos) = timed(envs.load_state_dict, state)
    second, observations = timed(play, envs, actions)
    if not (infos["exact"].all() and np.array_equal(observations, expected)):
        raise SystemExit(f"{title}: the loaded envs differ")
    # The quicker, so that work which a save or a load leaves behind does not flatter it.
    step = min(first, second) / STEPS_PER_TURN
    return saving / step, loading / step


def measure(workload: Workload, rounds: int) -> str:
    """The turns are spread over an episode, since a cost may depend on how far it has got."""
    envs = workload.make()
    envs.reset(seed=0)
    envs.action_space.seed(0)
    between = max(1, (workload.late_steps - EARLY_STEPS) // rounds - STEPS_PER_TURN)
    sizes, turns = [], []
    for steps in [EARLY_STEPS] + [between] * (rounds - 1):
        play(envs, [envs.action_space.sample() for _ in range(steps)])
        turns.append(take_turn(envs, workload.title))
        sizes.append(len(envs.state_dict()["data"]) / envs.num_envs / 1024)
    envs.close()
    costs = (
        f"{statistics.median(own):.1f} ({min(own):.1f} to {max(own):.1f})" for own in zip(*turns)
    )
    row = f"  {workload.title:38}" + "".join(f"{cost:>22}" for cost in costs)
    return f"{row}{sizes[0]:12.1f}{sizes[-1]:12.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--only", default="", help="the workloads whose titles hold this text")
    arguments = parser.parse_args()
    heading = "Cost in batch steps, and KiB an env"
    print(f"\n{heading:40}{'save':>22}{'load':>22}{'early size':>12}{'late size':>12}")
    for workload in WORKLOADS:
        if arguments.only.lower() in workload.title.lower():
            print(measure(workload, arguments.rounds), flush=True)


if __name__ == "__main__":
    run_quietly(main)
