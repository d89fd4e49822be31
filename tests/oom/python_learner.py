"""The learner that uses the Python class, with Python envs. learner.py lists its commands."""

from __future__ import annotations

import functools
import logging
import mmap
import os
import time

import gymnasium
import numpy as np

import vecenv

KINDS = {
    vecenv.WorkerOOMError: "oom",
    vecenv.WorkerKilledError: "killed",
    vecenv.MemoryBudgetError: "budget",
}
EVENTS = {"memory will run out": "low", "recycled": "recycled"}


class Synthetic(gymnasium.Env):
    """As much of native/Synthetic-v0 as the scenarios use. A leak recurs in every replacement.

    `world_bytes` stands for a simulator's memory. Each step changes all of it, so a standby comes
    to hold a whole copy.
    """

    vecenv_exclude = ("leaked", "world")

    def __init__(
        self,
        index,
        obs_size=1,
        episode_length=100,
        step_milliseconds=0,
        failure="none",
        fail_in="step",
        fail_at=1,
        fail_env=0,
        fail_times=-1,
        leak_bytes=1 << 20,
        world_bytes=0,
        complete=True,
    ):
        assert fail_times == -1
        self.observation_space = gymnasium.spaces.Box(0, np.inf, (obs_size,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(2)
        self.episode_length = episode_length
        self.step_seconds = step_milliseconds / 1000
        self.leaks_in = fail_in if failure == "leak" and fail_env in (-1, index) else None
        self.visits_left = fail_at
        self.leak_bytes = leak_bytes
        self.leaked = []
        self.world = mmap.mmap(-1, world_bytes, mmap.MAP_PRIVATE) if world_bytes else b""
        self.vecenv_complete = bool(complete)
        self.stir()
        self.visit("start")

    def visit(self, place):
        if place == self.leaks_in:
            self.visits_left -= 1
            if self.visits_left <= 0:
                self.leaked.append(b"x" * self.leak_bytes)

    def stir(self):
        for offset in range(0, len(self.world), mmap.PAGESIZE):
            self.world[offset] ^= 1

    def observe(self):
        return np.full(self.observation_space.shape, self.tag + self.steps, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tag, self.steps = self.np_random.integers(1 << 20), 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        time.sleep(self.step_seconds)
        self.visit("step")
        self.stir()
        return self.observe(), 1.0 + action, self.steps >= self.episode_length, False, {}


def say(*words) -> None:
    os.write(1, " ".join(map(str, words)).replace("\n", " ").encode() + b"\n")


def kind_of(error: Exception) -> str:
    return KINDS.get(type(error), type(error).__name__)


class EventReporter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        kinds = [kind for words, kind in EVENTS.items() if words in message]
        is_fault = message.startswith("Worker")
        if kinds and record.levelno == logging.WARNING and not is_fault:
            say("event", kinds[0], message)
        else:
            say("log", message)


class Commands:
    def __init__(self) -> None:
        self.steps = 0
        self.faults_told = 0
        self.kept = []
        self.envs = None

    def open(self, num_envs, memory_check, *words):
        pairs = (word.split("=") for word in words)
        options = {name: value if value.isalpha() else int(value) for name, value in pairs}
        context = options.pop("context", "fork")
        library = options.pop("library", "vecenv")
        factories = [functools.partial(Synthetic, i, **options) for i in range(int(num_envs))]
        if library == "gymnasium":
            self.envs = gymnasium.vector.AsyncVectorEnv(factories, context=context)
        else:
            self.envs = vecenv.AsyncVectorEnv(
                factories, context=context, memory_check=memory_check == "1"
            )
        self.envs.reset(seed=0)
        return []

    def step(self):
        self.steps += 1
        actions = np.full(self.envs.num_envs, self.steps % 2)
        *columns, _ = self.envs.step(actions)
        return [
            f"{observation[0]:.0f},{reward:.0f},{int(terminated)},{int(truncated)}"
            for observation, reward, terminated, truncated in zip(*columns)
        ]

    def pids(self):
        return self.envs.worker_pids

    def grow(self, size):
        self.kept.append(b"x" * int(size))
        return []

    def close(self):
        self.envs.close()
        return []

    def tell_faults(self) -> None:
        for fault in getattr(self.envs, "faults", [])[self.faults_told :]:
            verdict = fault.recovery, fault.pid, int(fault.exact), fault.source or "none"
            say("fault", kind_of(fault), *verdict, fault)
            self.faults_told += 1


def serve() -> None:
    logging.getLogger("vecenv").addHandler(EventReporter())
    commands = Commands()
    for line in os.fdopen(0, closefd=False):
        name, *arguments = line.split()
        try:
            answer = ["ok", *getattr(commands, name)(*arguments)]
        except Exception as error:
            answer = ["error", kind_of(error), error]
        commands.tell_faults()
        say(*answer)
