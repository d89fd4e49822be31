"""Kills workers at chosen moments of a step."""

import os
import signal
import time
from pathlib import Path
from typing import NamedTuple

import gymnasium

from holdings import shared_mappings
from support import wait_until

# A kill that races with a short command often misses it. One that the worker deals itself cannot.
MOMENTS = ("idle", "racing", "before the reply")


class Kill(NamedTuple):
    env: int
    moment: str
    # For a race: how much of a step's usual time goes by first.
    share: float


def plan_kills(generator, count, steps, envs):
    """Maps steps to kills. The moments take turns, so that each one comes up."""
    return {
        step: Kill(generator.choice(envs), MOMENTS[turn % len(MOMENTS)], generator.random())
        for turn, step in enumerate(generator.sample(steps, count))
    }


def _kill_request(pid, env):
    return Path(f"kill-{pid}-{env}")


def die_if_asked(env):
    """In a worker. It only looks at a name, so that it adds no state and no effect to the env."""
    if _kill_request(os.getpid(), env).exists():
        os.kill(os.getpid(), signal.SIGKILL)


class Mortal(gymnasium.Wrapper):
    """Can die when a command has done all its work, and has not been answered."""

    def __init__(self, env, index):
        super().__init__(env)
        self.index = index

    def reset(self, *, seed=None, options=None):
        result = self.env.reset(seed=seed, options=options)
        die_if_asked(self.index)
        return result

    def step(self, action):
        result = self.env.step(action)
        die_if_asked(self.index)
        return result


class Killer:
    """Steps a pool, of either API."""

    def __init__(self, envs):
        self.envs = envs
        self.step_seconds = 0.0

    def step(self, actions, kill=None):
        if kill:
            return self._step_and_kill(actions, kill)
        start = time.perf_counter()
        result = self.envs.step(actions)
        self.step_seconds = time.perf_counter() - start
        return result

    def _step_and_kill(self, actions, kill):
        envs = self.envs
        pid, earlier = envs.worker_pids[kill.env], len(envs.faults)
        # ViZDoom removes these only when it is closed, and they would outlast the tests.
        litter = [name for name in shared_mappings(pid) if name.startswith("/dev/shm/ViZDoom")]
        try:
            if kill.moment == "idle":
                os.kill(pid, signal.SIGKILL)
                wait_until(lambda: envs.faults[earlier:])
            elif kill.moment == "before the reply":
                _kill_request(pid, kill.env).touch()
            envs.step_async(actions)
            if kill.moment == "racing":
                time.sleep(kill.share * self.step_seconds)
                os.kill(pid, signal.SIGKILL)
            result = envs.step_wait()
            # Until then, `worker_pids` may still name the dead worker.
            wait_until(lambda: any(fault.recovery for fault in envs.faults[earlier:]))
            return result
        finally:
            for path in [_kill_request(pid, kill.env), *litter]:
                Path(path).unlink(missing_ok=True)
