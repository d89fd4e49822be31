"""Plays DouZero's card game through `send` and `recv`, and compares speed with Gymnasium.

An observation has a row for each legal move, so its size changes from turn to turn. An action is a
list of cards, and a game's last observation is None.

    pip install --no-deps douzero   # the game needs only NumPy
"""

from __future__ import annotations

import argparse
import functools
import random
import statistics
import time
from collections.abc import Iterator
from typing import Any, Callable

import gymnasium
import numpy as np
from douzero.env import Env as Game  # type: ignore[import-not-found,unused-ignore]

import vecenv

# Yields the ids and the observations of each batch, and the rewards that came with them.
Play = Iterator[tuple[list[int], Any, Any]]


class Anything(gymnasium.Space[Any]):
    """Values of a space with no shape travel as they are, and a batch of them is a tuple."""

    def contains(self, x: Any) -> bool:
        return True

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Anything)


class DouDizhu(gymnasium.Env[Any, list[int]]):
    """The three players take turns. The reward is the landlord's."""

    def __init__(self) -> None:
        self.observation_space, self.action_space = Anything(), Anything()
        self.game = Game("adp")

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        # The game deals from the global generator, which the envs in a worker share.
        np.random.seed(self.np_random.integers(2**32))
        return self.game.reset(), {}

    def step(self, action: list[int]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, is_over, info = self.game.step(action)
        return observation, reward, is_over, False, info


def choose(observation: Any, rng: random.Random) -> list[int]:
    """A network would score each row of "x_batch" and "z_batch" here."""
    # After a game's end, the next step deals again and ignores its action.
    return [] if observation is None else rng.choice(observation["legal_actions"])


def first_ready(envs: Any) -> Play:
    players = [random.Random(env) for env in range(envs.num_envs)]
    envs.async_reset(seed=0)
    while True:
        observations, rewards, _, _, infos = envs.recv()
        ids = infos["env_id"].tolist()
        envs.send([choose(seen, players[env]) for env, seen in zip(ids, observations)], ids)
        yield ids, observations, rewards


def lock_step(envs: Any) -> Play:
    players = [random.Random(env) for env in range(envs.num_envs)]
    observations, rewards = envs.reset(seed=0)[0], np.zeros(envs.num_envs)
    while True:
        yield list(range(envs.num_envs)), observations, rewards
        observations, rewards, *_ = envs.step(list(map(choose, observations, players)))


def steps_per_second(envs: Any, play: Play, seconds: float, sizes: set[int]) -> float:
    next(play)
    steps, began = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - began) < seconds:
        ids, observations, _ = next(play)
        steps += len(ids)
        for seen in filter(None, observations):
            sizes.add(sum(part.nbytes for part in seen.values() if isinstance(part, np.ndarray)))
    envs.close()
    return steps / elapsed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--envs", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=3, help="for each contender, in a round")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    factories = [DouDizhu] * arguments.envs
    half = max(arguments.envs // 2, 1)
    theirs = functools.partial(gymnasium.vector.AsyncVectorEnv, factories, shared_memory=False)
    ours = functools.partial(vecenv.AsyncVectorEnv, factories)
    contenders: dict[str, tuple[Callable[[], Any], Callable[[Any], Play]]] = {
        "Gymnasium's AsyncVectorEnv": (theirs, lock_step),
        "vecenv, step": (ours, lock_step),
        "vecenv, send and recv": (lambda: ours(batch_size=half), first_ready),
        "the same, packed": (lambda: ours(batch_size=half, num_workers="auto"), first_ready),
    }
    speeds: dict[str, list[float]] = {name: [] for name in contenders}
    sizes: set[int] = set()
    for _ in range(arguments.rounds):
        for name, (make, play) in contenders.items():
            envs = make()
            speeds[name].append(steps_per_second(envs, play(envs), arguments.seconds, sizes))

    print(f"Observations held {min(sizes):,} to {max(sizes):,} bytes of arrays.")
    print(f"{arguments.envs} games, in steps a second (median, least and most):")
    baseline = statistics.median(next(iter(speeds.values())))
    for name, each in speeds.items():
        speed = statistics.median(each)
        print(
            f"    {name:28}{speed:8,.0f}{min(each):8,.0f}{max(each):8,.0f}{speed / baseline:7.2f}x"
        )


if __name__ == "__main__":
    main()
