"""Tests the plug-in of corridor.c. Usage: python corridor_check.py corridor.so"""

from __future__ import annotations

import os
import signal
import sys
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete
from gymnasium.wrappers import TimeLimit

import vecenv

NUM_ENVS = 5
LENGTH = 8


class Corridor(gymnasium.Env[int, int]):
    """The same rules, written to be plainly right."""

    def __init__(self) -> None:
        self.observation_space: Any = Discrete(LENGTH + 1)
        self.action_space: Any = Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.position = 0
        return self.position, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        self.position = max(0, self.position + (1 if action else -1))
        is_there = self.position == LENGTH
        return self.position, float(is_there), is_there, False, {}


def play(envs: Any, steps: int) -> list[Any]:
    """Takes the same random actions each time. Returns the batches, without their infos."""
    envs.action_space.seed(0)
    return [envs.step(envs.action_space.sample())[:4] for _ in range(steps)]


def check_against_python(envs: vecenv.AsyncVectorEnv, _: vecenv.AsyncVectorEnv) -> None:
    reference = gymnasium.vector.SyncVectorEnv([lambda: TimeLimit(Corridor(), 100)] * NUM_ENVS)
    assert envs.observation_space == reference.observation_space
    assert envs.action_space == reference.action_space
    np.testing.assert_equal(envs.reset(seed=0)[0], reference.reset(seed=0)[0])
    np.testing.assert_equal(play(envs, 500), play(reference, 500))


def check_snapshots(envs: vecenv.AsyncVectorEnv, twin: vecenv.AsyncVectorEnv) -> None:
    envs.reset(seed=0)
    twin.reset(seed=1)
    play(envs, LENGTH - 1)  # too few to end an episode: a snapshot holds no pending autoreset
    twin.set_attr("snapshot", envs.get_attr("snapshot"))
    np.testing.assert_equal(play(envs, 500), play(twin, 500))


def check_replay(envs: vecenv.AsyncVectorEnv, twin: vecenv.AsyncVectorEnv) -> None:
    for each in (envs, twin):
        each.reset(seed=0)
        play(each, 50)
    pid = envs.worker_pids[0]
    assert pid is not None
    os.kill(pid, signal.SIGKILL)
    np.testing.assert_equal(play(envs, 500), play(twin, 500))
    assert [fault.recovery for fault in envs.faults] == ["replayed"]


def main(plugin: str) -> None:
    def make() -> closing[vecenv.AsyncVectorEnv]:
        return closing(vecenv.make_vec(plugin, NUM_ENVS, num_workers=2, length=LENGTH))

    for check in (check_against_python, check_snapshots, check_replay):
        with make() as envs, make() as twin:
            check(envs, twin)
        print(check.__name__, "passed")


if __name__ == "__main__":
    main(sys.argv[1])
