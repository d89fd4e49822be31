"""ParallelVectorEnv on MPE, against bare loops on every core and against SuperSuit."""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import statistics
import time
from typing import Any, Callable

import numpy as np
import supersuit  # type: ignore[import-not-found,import-untyped,unused-ignore]
from mpe2 import simple_spread_v4  # type: ignore[import-untyped,unused-ignore]

from quietly import run_quietly
from vecenv.pettingzoo import ParallelVectorEnv
from workloads import CORES

NUM_ENVS, NUM_AGENTS, NUM_ACTIONS = 64, 3, 5
ACTIONS = np.random.default_rng(0).integers(NUM_ACTIONS, size=(97, NUM_ENVS, NUM_AGENTS))
OURS = "vecenv"
# Runs for about so many seconds, and returns env steps a second. A reset is not counted as one.
Turn = Callable[[float], float]


def steps_a_second(step: Callable[[Any], int], seconds: float) -> float:
    began, steps, batches = time.perf_counter(), 0, 0
    while (spent := time.perf_counter() - began) < seconds:
        steps += step(ACTIONS[batches % len(ACTIONS)])
        batches += 1
    return steps / spent


@functools.cache
def share_of_games() -> list[Any]:
    games = [simple_spread_v4.parallel_env() for _ in range(NUM_ENVS // CORES)]
    for seed, game in enumerate(games):
        game.reset(seed=seed)
    return games


def bare_loop(seconds: float) -> float:
    games = share_of_games()

    def step(actions: Any) -> int:
        for game, own in zip(games, actions):
            game.step(dict(zip(game.agents, own)))
            if not game.agents:
                game.reset()
        return len(games)

    return steps_a_second(step, seconds)


def bare_loops() -> Turn:
    pools = [multiprocessing.get_context("fork").Pool(1) for _ in range(CORES)]

    def turn(seconds: float) -> float:
        return sum(own.get() for own in [pool.apply_async(bare_loop, [seconds]) for pool in pools])

    return turn


def ours() -> Turn:
    factories = [simple_spread_v4.parallel_env] * NUM_ENVS
    envs = ParallelVectorEnv(factories, num_workers=CORES, autoreset_mode="SameStep")
    envs.reset(seed=0)

    def step(actions: Any) -> int:
        envs.step(dict(zip(envs.possible_agents, actions.T)))
        return NUM_ENVS

    return functools.partial(steps_a_second, step)


def with_supersuit(processes: int) -> Turn:
    one = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    envs = supersuit.concat_vec_envs_v1(one, NUM_ENVS, num_cpus=processes)
    envs.reset(seed=0)

    def step(actions: Any) -> int:
        envs.step(actions.ravel())
        return NUM_ENVS

    return functools.partial(steps_a_second, step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=1.5)
    arguments = parser.parse_args()
    turns = {
        "bare loops": bare_loops(),
        "SuperSuit, a process a core": with_supersuit(CORES),
        "SuperSuit, a process an env": with_supersuit(NUM_ENVS),
        OURS: ours(),
    }
    speeds: dict[str, list[float]] = {name: [] for name in turns}
    # The first round warms up.
    for round_ in range(arguments.rounds + 1):
        for name in sorted(turns, reverse=round_ % 2 == 0):
            speeds[name] += [turns[name](arguments.seconds)][: bool(round_)]
    print(f"\n{NUM_ENVS} of MPE's simple_spread   steps a second   vecenv's speed: median, range")
    for name, own in speeds.items():
        ratios = np.divide(speeds[OURS], own)
        figures = f"{np.median(ratios):.2f}x, {ratios.min():.2f} to {ratios.max():.2f}"
        print(f"  {name:30}{statistics.median(own):10,.0f}   {figures}")


if __name__ == "__main__":
    run_quietly(main)
