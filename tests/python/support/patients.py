"""Envs with one complaint each, for `vecenv doctor`."""

import fcntl
import itertools
import os
import random
import threading
import time
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces

from support import leak_a_mib, segfault, start_thread


class Clean(gymnasium.Env):
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(4)

    def __init__(self):
        self.lifetime_steps = 0

    def at_reset(self):
        return 0

    def at_step(self, action):
        return 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.age = np.array([self.np_random.random(), self.at_reset()]), 0
        return self.state, {}

    def step(self, action):
        self.age += 1
        self.lifetime_steps += 1
        self.state = self.state + action
        return self.state, float(self.at_step(action)), self.age >= 50, False, {"at": time.time()}


class Talkative(Clean):
    def __init__(self, **options):
        super().__init__()
        print("built")
        with open("builders", "a") as file:
            print(os.getpid(), sorted(options.items()), file=file)


class Leaking(Clean):
    def at_step(self, action):
        leak_a_mib()
        return 0


class LeavingFilesOpen(Clean):
    def reset(self, *, seed=None, options=None):
        if self.lifetime_steps < 20_000:
            os.open(os.devnull, os.O_RDONLY)
        assert self.lifetime_steps < 20_000, "enough"
        return super().reset(seed=seed)


class Hiding(Clean):
    """No checkpoint sees into the counter."""

    def __init__(self):
        super().__init__()
        self.levels = itertools.count()

    def at_reset(self):
        return next(self.levels)


class HidingForAnEpisode(Clean):
    """A replacement's first episode is right whatever came before, and its second is not."""

    def __init__(self):
        super().__init__()
        self.levels, self.next_level = itertools.count(), 0

    def at_reset(self):
        level, self.next_level = self.next_level, next(self.levels)
        return level


class Threaded(Clean):
    def __init__(self):
        super().__init__()
        start_thread()


class ThreadedAndComplete(Threaded):
    vecenv_complete = True


class ThreadedAndHiding(HidingForAnEpisode, Threaded):
    pass


class ClaimingTooMuch(Threaded):
    """Its next level is in the class, which no checkpoint holds."""

    vecenv_complete = True
    levels: ClassVar = {}

    def at_reset(self):
        level = getattr(self, "next_level", 0)
        self.next_level = self.levels[id(self)] = self.levels.get(id(self), 0) + 1
        return level


class ThreadedLate(Clean):
    """Its first standby is taken before there is a thread."""

    def at_step(self, action):
        if self.lifetime_steps == 1:
            start_thread()
        return 0


class OptingOut(Clean):
    vecenv_replay = False


class Sharing(Clean):
    """Seeds a global at each reset, which is sound for as long as it has a process to itself."""

    def at_reset(self):
        Sharing.wind = self.np_random.random()
        return 0

    def at_step(self, action):
        return Sharing.wind


class Alone(Clean):
    is_taken = False

    def __init__(self):
        super().__init__()
        if Alone.is_taken:
            raise RuntimeError("one simulator a process")
        Alone.is_taken = True


class Exclusive(Clean):
    def __init__(self):
        super().__init__()
        fcntl.flock(os.open("lock", os.O_CREAT), fcntl.LOCK_EX | fcntl.LOCK_NB)


class Erratic(Threaded):
    """A standby might have no step to replay."""

    def at_step(self, action):
        return random.SystemRandom().random()


class DrawingFromNumPy(Clean):
    def at_step(self, action):
        return np.random.random()


class Masked(Clean):
    def _mask(self):
        return {"action_mask": (np.arange(4) == self.age % 4).astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], self._mask()

    def step(self, action):
        assert action == self.age % 4, "an illegal move"
        return *super().step(action)[:4], self._mask()


class Slow(Clean):
    def at_step(self, action):
        time.sleep(0.05)
        return 0


class Failing(Clean):
    def __init__(self, how, at):
        super().__init__()
        self.how, self.at = how, at
        self.at_step(None)

    def at_step(self, action):
        if self.lifetime_steps == self.at:
            print("the last straw")
            if self.how == "raise":
                raise KeyError("[bold]no such door")
            Path("failing").write_text(str(os.getpid()))
            {"crash": segfault, "hang": threading.Event().wait}[self.how]()
        return 0


class Colourful(Clean):
    def at_step(self, action):
        print("\x1b[33mWARN: yellow\x1b[0m")
        raise ValueError("\x1b[2Jno door: \u95e8")


class WithOwnActions(Clean):
    action_space = gymnasium.Space()


MASKED_PAIR = [Masked, Masked]
