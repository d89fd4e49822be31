"""Throws random faults of every kind at pools, and checks each batch against a calm twin's.

python tests/python/soak.py --faults 10000 --seed 0
"""

import argparse
import collections
import ctypes
import faulthandler
import logging
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time

import gymnasium
import numpy as np
import psutil

import vecenv
from support import be_killed, forever, is_gone, segfault, wait_until

NUM_ENVS = 4
MODES = ("NextStep", "SameStep", "Disabled")
PLACES = ("step", "reset", "call", "start", "replay")
HOARD = []


def hoard():
    HOARD.append(np.ones(80 << 20, np.uint8))
    forever()


def fail():
    raise FloatingPointError


def die_with_a_child():
    subprocess.Popen(["sleep", "600"])
    be_killed()


def stop():
    signal.raise_signal(signal.SIGSTOP)


# What an env can be told to do, and how often. The last three cost a wait each.
DEEDS = {
    be_killed: 30,
    segfault: 15,
    os.abort: 10,
    (lambda: os._exit(3)): 10,
    sys.exit: 5,
    fail: 10,
    die_with_a_child: 5,
    hoard: 1,
    forever: 0.3,
    stop: 0.3,
}


class Orders:
    """One byte for each env and place, in memory that all workers share: a deed, and how often."""

    def __init__(self):
        self.cells = np.frombuffer(mmap.mmap(-1, 2 * NUM_ENVS * len(PLACES)), np.uint8)
        self.cells = self.cells.reshape(NUM_ENVS, len(PLACES), 2)

    def give(self, env, place, deed, times=1):
        self.cells[env, PLACES.index(place)] = list(DEEDS).index(deed), times

    def obey(self, env, place):
        cell = self.cells[env, PLACES.index("replay" if vecenv.is_replaying() else place)]
        if cell[1]:
            cell[1] -= 1
            list(DEEDS)[cell[0]]()


class Walk(gymnasium.Env):
    """Its state runs on from episode to episode, so anything that is lost shows."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, obey):
        self.obey, self.total, self.bonus = obey, 0.0, 0
        obey("start")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.total = 0.0
            np.random.seed(seed)
        self.left = int(self.np_random.integers(2, 12))
        return self.observe("reset"), {}

    def observe(self, place):
        self.total += self.np_random.random()
        self.obey(place)
        return np.array([self.total, np.random.random(), self.left])

    def step(self, action):
        self.left -= 1
        return self.observe("step"), int(action) + self.bonus, self.left <= 0, False, {}

    def poke(self):
        return self.observe("call").tolist()


class Trial:
    """A pool and its calm twin."""

    def __init__(self, draws, is_native, mode, num_workers):
        self.draws, self.is_native, self.mode = draws, is_native, mode
        self.orders = Orders()
        self.tally = collections.Counter()
        self.newest = None
        options = {"autoreset_mode": mode, "num_workers": num_workers, "context": "fork"}
        self.calm = self.make(lambda env, place: None, **options)
        self.envs = self.make(
            self.orders.obey,
            restart_on=FloatingPointError,
            max_restarts=1000,
            step_timeout=1,
            reset_timeout=1,
            heartbeat_timeout=1,
            memory_limit="64MiB",
            **options,
        )
        self.supervisor = psutil.Process(self.envs.worker_pids[0]).parent()
        self.calm.action_space.seed(draws.randrange(2**31))
        self.reset()

    def make(self, obey, **options):
        if self.is_native:
            return vecenv.make_vec("native/CartPole-v1", NUM_ENVS, **options)
        factories = [
            lambda env=env: Walk(lambda place: obey(env, place)) for env in range(NUM_ENVS)
        ]
        return vecenv.AsyncVectorEnv(factories, **options)

    def both(self, deed):
        return deed(self.envs), deed(self.calm)

    def reset(self):
        seed = self.draws.randrange(2**31)
        ours, theirs = self.both(lambda envs: envs.reset(seed=seed))
        assert (ours[0] == theirs[0]).all()
        self.last = ours[0]

    def step(self):
        """Returns the envs that finished, or None if a fault truncated one."""
        actions = self.calm.action_space.sample()
        ours, theirs = self.both(lambda envs: envs.step(actions))
        faults = {fault for fault in ours[4].get("fault", ()) if fault}
        lost = [env for fault in faults for env in fault.truncated_env_ids]
        for env in lost:
            seen = ours[4]["final_obs"][env] if self.mode == "SameStep" else ours[0][env]
            assert (seen == self.last[env]).all() and ours[3][env] and not ours[1][env]
        if lost:
            return None
        assert all((ours[part] == theirs[part]).all() for part in range(4)), faults
        self.last, done = ours[0], ours[2] | ours[3]
        if done.any() and self.mode == "Disabled":
            ours, theirs = self.both(lambda envs: envs.reset(options={"reset_mask": done}))
            assert (ours[0] == theirs[0]).all()
            self.last = ours[0]
        return done

    def play(self):
        if not self.is_native and (self.draws.random() < 0.1 or self.orders.cells[:, 2, 1].any()):
            bonus = self.draws.randrange(5)
            self.both(lambda envs: envs.set_attr("bonus", bonus))
            ours, theirs = self.both(lambda envs: envs.call("poke"))
            assert ours == theirs
        return self.step()

    def new_faults(self):
        faults = self.envs.faults
        start = faults.index(self.newest) + 1 if self.newest else 0
        return faults[start:]

    def kill_from_outside(self, env):
        pid = self.envs.worker_pids[env]
        number = self.draws.choice([signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGSEGV])
        # The delay only spreads the kills over whatever the worker is doing.
        killer = threading.Timer(self.draws.random() / 500, os.kill, (pid, number))
        killer.start()
        while killer.is_alive():
            assert self.play() is not None
        wait_until(self.new_faults)

    def strike(self):
        draws = self.draws
        env = draws.randrange(NUM_ENVS)
        (deed,) = draws.choices(list(DEEDS), DEEDS.values())
        kind = "outside" if self.is_native else draws.choice(["outside"] * 3 + [*PLACES, "repeat"])
        if kind in ("start", "replay"):
            self.orders.give(env, kind, be_killed)
        if kind in ("outside", "start", "replay"):
            self.kill_from_outside(env)
        elif kind == "repeat":
            self.orders.give(env, "step", deed, times=2)
        else:
            self.orders.give(env, kind, be_killed if kind == "call" and deed is forever else deed)
        while self.orders.cells[:, :3, 1].any():
            if self.play() is None:
                assert kind == "repeat"
                self.reset()
        # A finished episode ends the back-off.
        while not self.play()[env]:
            pass
        self.orders.cells[:] = 0
        faults = self.new_faults()
        expected = "truncated" if kind == "repeat" else "replayed"
        assert {fault.recovery for fault in faults} == {expected}, (kind, faults)
        self.tally.update(f"{type(f).__name__} in {f.phase}, {f.recovery}" for f in faults)
        self.newest = faults[-1]

    def usage(self):
        """Descriptors and private bytes, of the learner and the supervisor together."""
        assert len(wait_until(self.settled_family)) == self.envs.num_workers
        processes = psutil.Process(), self.supervisor
        memory = [process.memory_info() for process in processes]
        # The least of many, since the supervisor keeps opening files in /proc for a moment.
        descriptors = min(sum(p.num_fds() for p in processes) for _ in range(200))
        return descriptors, sum(own.rss - own.shared for own in memory)

    def settled_family(self):
        family = self.supervisor.children(recursive=True)
        return len(family) == self.envs.num_workers and family


def run_trial(draws, faults, **settings):
    trial = Trial(draws, **settings)
    usages = []
    for goal in (faults // 2, faults):
        while sum(trial.tally.values()) < goal:
            faulthandler.dump_traceback_later(120, exit=True)
            trial.strike()
        usages.append(trial.usage())
    trial.both(lambda envs: envs.close())
    (descriptors, memory), (descriptors_after, memory_after) = usages
    print(f"{settings}: {(memory_after - memory) / 1024:+.0f} KiB over the second half", flush=True)
    assert descriptors_after == descriptors
    # The latest 1,000 faults are kept, each with its message and stack.
    assert memory_after - memory < (4 << 20)
    return trial.tally


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # PR_SET_CHILD_SUBREAPER, so that an orphan comes here and is seen.
    ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)
    draws, began, tally = random.Random(arguments.seed), time.monotonic(), collections.Counter()
    pools = [(False, mode, workers) for mode in MODES for workers in (4, 2)]
    pools += [(True, mode, 2) for mode in MODES]
    for is_native, mode, num_workers in pools:
        share = -(-arguments.faults // len(pools))
        tally += run_trial(draws, share, is_native=is_native, mode=mode, num_workers=num_workers)
        assert all(is_gone(child.pid) for child in psutil.Process().children(recursive=True))
    for kind, count in sorted(tally.items()):
        print(f"{count:6} {kind}")
    print(f"Survived {sum(tally.values())} faults in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
