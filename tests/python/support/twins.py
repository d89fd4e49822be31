"""A pool that is killed beside one that is left alone, and how to choose a replacement's source."""

import os
import threading

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

from support import assert_identical, is_gone, kill_worker, wait_until

SOURCES = ("standby", "repeat", "checkpoint")


class Threaded(gymnasium.Wrapper):
    """Rules out a standby."""

    def __init__(self, env):
        super().__init__(env)
        threading.Thread(target=threading.Event().wait, daemon=True).start()


def coming_from(source, factory):
    """The factory and the options with which a replacement comes from that source, once some 60
    commands have gone by."""
    if source == "standby":
        return factory, {}
    options = {"replay_bytes": 3000} if source == "checkpoint" else {}
    return lambda: Threaded(factory()), options


class Levels(gymnasium.Env):
    """Shows its level and its step. The next level is drawn at one reset and shown at the next, so
    no replay of a single episode can tell whether the draw was right."""

    observation_space = spaces.Box(0, 2**62, (2,), np.int64)
    action_space = spaces.Discrete(2)

    def __init__(self, draw=int, effect=None, length=5):
        self.draw, self.effect, self.length = draw, effect, length
        self.coming = self.total = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.coming, self.steps = self.coming, self.draw(), 0
        return np.array([self.level, 0]), {}

    def step(self, action):
        self.steps += 1
        self.total += 1
        if self.effect:
            self.effect(self.total)
        return np.array([self.level, self.steps]), 1.0, self.steps == self.length, False, {}

    def run(self, function):
        return function(self)


def run(envs, steps):
    """Returns how many steps env 0 took, as opposed to resets and truncations."""
    return sum(int(envs.step(np.zeros(envs.num_envs, int))[1][0]) for _ in range(steps))


def assert_twins(disturbed, calm, steps):
    for _ in range(steps):
        actions = calm.action_space.sample()
        assert_identical(disturbed.step(actions)[:4], calm.step(actions)[:4])


def standbys_of(envs, env=0):
    """Those that the supervisor holds for that env's worker."""
    worker = psutil.Process(envs.worker_pids[env])
    index = " ".join(worker.cmdline()).split()[1]
    found = []
    for child in worker.parent().children():
        try:
            title = " ".join(child.cmdline()).split()[:2]
            if title == ["vecenv-standby", index] and os.getpgid(child.pid) == child.pid:
                found.append(child.pid)
        except (psutil.Error, ProcessLookupError):
            pass
    return found


def standby_of(envs, env=0):
    return wait_until(lambda: len(found := standbys_of(envs, env)) == 1 and found[0])


def kill_with_standby(envs, env=0):
    standby = standby_of(envs, env)
    os.kill(standby, 9)
    wait_until(lambda: is_gone(standby))
    return kill_worker(envs, env)
