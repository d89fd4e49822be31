"""Throws random faults of every kind at pools, and checks each batch against a calm twin's.

PYTHONPATH=tests/python python tests/python/learner/recovery/soak.py --faults 10000 --seed 0
"""

import argparse
import collections
import contextlib
import ctypes
import faulthandler
import itertools
import logging
import mmap
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time

import gymnasium
import numpy as np
import psutil

import vecenv
from support import Dial, be_killed, forever, is_gone, named, segfault, wait_until

NUM_ENVS = 4
MODES = ("NextStep", "SameStep", "Disabled")
PLACES = ("step", "reset", "call", "start")
# Kills from outside: of a worker, with or without its standby, and then of what replaces it.
KILLS = ("outside", "standby first", "together", "start", "replay", "guard")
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
        # A replay cannot write to that memory. This holds one up, and is then set to its pid.
        self.held_replay = Dial("replay")

    def give(self, env, place, deed, times=1):
        self.cells[env, PLACES.index(place)] = list(DEEDS).index(deed), times

    def obey(self, env, place):
        if vecenv.is_replaying():
            if self.held_replay.get() == 1:
                self.held_replay.set(os.getpid())
                wait_until(lambda: self.held_replay.get() == 0)
            return
        cell = self.cells[env, PLACES.index(place)]
        if cell[1]:
            cell[1] -= 1
            list(DEEDS)[cell[0]]()


class Walk(gymnasium.Env):
    """Its state runs on from episode to episode, so anything that is lost shows."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, obey, hides):
        self.obey, self.total, self.bonus = obey, 0.0, 0
        self.vecenv_complete = not hides
        # No checkpoint sees into a counter, and its loss shows only in the episode after the next.
        self.levels, self.level = itertools.count() if hides else None, 0
        obey("start")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.total, self.level, self.levels = 0.0, 0, self.levels and itertools.count()
            np.random.seed(seed)
        if self.levels:
            self.total, self.level = self.total + self.level, next(self.levels)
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

    def __init__(self, draws, is_native, mode, num_workers, hides):
        self.draws, self.is_native, self.mode = draws, is_native, mode
        self.hides = hides
        self.orders = Orders()
        self.tally = collections.Counter()
        self.kills = collections.Counter()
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
            lambda env=env: Walk(lambda place: obey(env, place), self.hides)
            for env in range(NUM_ENVS)
        ]
        return vecenv.AsyncVectorEnv(factories, **options)

    def both(self, deed):
        return deed(self.envs), deed(self.calm)

    def reset(self):
        seed = self.draws.randrange(2**31)
        ours, theirs = self.both(lambda envs: envs.reset(seed=seed))
        assert (ours[0] == theirs[0]).all()
        self.last, self.before_reset = ours[0], set(self.new_faults())

    def may_differ(self):
        """Only after a fault that is not exact, and only until the next seeded reset."""
        return any(not own.exact for own in self.new_faults() if own not in self.before_reset)

    def agree(self, ours, theirs):
        is_same = all(map(np.array_equal, ours, theirs))
        assert is_same or self.may_differ(), self.new_faults()
        return is_same

    def step(self):
        """Returns the envs that finished, or None if a fault has parted it from its twin."""
        actions = self.calm.action_space.sample()
        ours, theirs = self.both(lambda envs: envs.step(actions))
        faults = {fault for fault in ours[4].get("fault", ()) if fault}
        lost = [env for fault in faults for env in fault.truncated_env_ids]
        for env in lost:
            seen = ours[4]["final_obs"][env] if self.mode == "SameStep" else ours[0][env]
            assert (seen == self.last[env]).all() and ours[3][env] and not ours[1][env]
        assert not lost or self.may_differ()
        if lost or not self.agree(ours[:4], theirs[:4]):
            return None
        self.last, done = ours[0], ours[2] | ours[3]
        if done.any() and self.mode == "Disabled":
            ours, theirs = self.both(lambda envs: envs.reset(options={"reset_mask": done}))
            if not self.agree(ours[0], theirs[0]):
                return None
            self.last = ours[0]
        return done

    def set_bonus(self, bonus):
        """No reset undoes it, so it must get through."""
        try:
            self.envs.set_attr("bonus", bonus)
        except vecenv.WorkerError:
            self.reset()
            self.set_bonus(bonus)

    def call_and_step(self):
        if not self.is_native and (self.draws.random() < 0.1 or self.orders.cells[:, 2, 1].any()):
            bonus = self.draws.randrange(5)
            self.calm.set_attr("bonus", bonus)
            self.set_bonus(bonus)
            if not self.agree(*self.both(lambda envs: envs.call("poke"))):
                return None
        return self.step()

    def play(self):
        """Returns the envs that finished."""
        try:
            done = self.call_and_step()
        except vecenv.WorkerError as fault:
            # A call cannot be answered by an env that has lost its episode.
            assert fault.recovery == "truncated"
            done = None
        if done is None:
            self.reset()
        return np.zeros(NUM_ENVS, bool) if done is None else done

    def new_faults(self):
        faults = self.envs.faults
        start = faults.index(self.newest) + 1 if self.newest else 0
        return faults[start:]

    def kill_in_turn(self, victims):
        for process, number, delay in victims:
            # The delay only spreads the kills over whatever the processes are doing.
            time.sleep(delay)
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def kill_from_outside(self, env, kind):
        draws = self.draws
        worker = psutil.Process(self.envs.worker_pids[env])
        number = draws.choice([signal.SIGKILL] * 4 + [signal.SIGALRM, signal.SIGSEGV])
        victims = [(worker, number, draws.random() / 500)]
        if kind in ("standby first", "together", "start"):
            title = f"vecenv-standby {env * self.envs.num_workers // NUM_ENVS} "
            for standby in named("vecenv-standby", self.supervisor.children()):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if " ".join(standby.cmdline()).startswith(title):
                        # One that comes after its worker is killed as it wakes.
                        place = len(victims) if kind == "together" else 0
                        victims.insert(place, (standby, signal.SIGKILL, draws.random() / 1000))
                        self.kills["standby"] += 1
        killer = threading.Thread(target=self.kill_in_turn, args=(victims,))
        killer.start()
        while killer.is_alive():
            self.play()
        wait_until(self.new_faults)

    def kill_in_replay(self, env, kind):
        """A standby that was taken just now has nothing to replay, and so escapes."""
        held = self.orders.held_replay
        held.set(1)
        os.kill(self.envs.worker_pids[env], signal.SIGKILL)
        killer = threading.Thread(target=self.kill_held_replay, args=(kind,))
        killer.start()
        wait_until(self.new_faults)
        self.play()
        held.set(0)
        killer.join()

    def kill_held_replay(self, kind):
        held = self.orders.held_replay
        wait_until(lambda: held.get() != 1)
        if pid := held.get():
            victim = psutil.Process(pid)
            if kind == "guard":
                (victim,) = named("vecenv-guard", victim.children())
            victim.kill()
            self.kills[kind] += 1
            # A replacement must not outlive its guard.
            wait_until(lambda: is_gone(pid))
            held.set(0)

    def strike(self):
        draws = self.draws
        env = draws.randrange(NUM_ENVS)
        (deed,) = draws.choices(list(DEEDS), DEEDS.values())
        kinds = KILLS[:3] if self.is_native else [*KILLS, "outside", *PLACES[:3], "repeat"]
        kind = draws.choice(kinds)
        if kind == "start":
            self.orders.give(env, kind, be_killed)
        if kind in ("replay", "guard"):
            self.kill_in_replay(env, kind)
        elif kind in KILLS:
            self.kill_from_outside(env, kind)
        elif kind == "repeat":
            self.orders.give(env, "step", deed, times=2)
        else:
            self.orders.give(env, kind, be_killed if kind == "call" and deed is forever else deed)
        while self.orders.cells[:, :3, 1].any():
            self.play()
        # A finished episode ends the back-off.
        while not self.play()[env]:
            pass
        self.orders.cells[:] = 0
        if self.may_differ():
            self.reset()
        faults = self.new_faults()
        for fault in faults:
            if kind == "repeat":
                assert (fault.recovery, fault.exact) == ("truncated", False), fault
            elif self.hides and fault.source == "checkpoint":
                assert not fault.exact, (kind, fault)
            else:
                assert (fault.recovery, fault.exact) == ("replayed", True), (kind, fault)
        self.tally.update(
            f"{type(f).__name__} in {f.phase}, {f.recovery} from {f.source}" for f in faults
        )
        self.newest = faults[-1]

    def usage(self):
        """Descriptors and private bytes, of the learner and the supervisor together."""
        wait_until(self.has_only_workers_and_standbys)
        processes = psutil.Process(), self.supervisor
        memory = [process.memory_info() for process in processes]
        # The least of many, since the supervisor keeps opening files in /proc for a moment.
        descriptors = min(sum(p.num_fds() for p in processes) for _ in range(200))
        return descriptors, sum(own.rss - own.shared for own in memory)

    def has_only_workers_and_standbys(self):
        family = self.supervisor.children(recursive=True)
        standbys = len(named("vecenv-standby", family))
        return standbys <= len(family) - standbys == self.envs.num_workers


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
    return trial.tally, trial.kills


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
    kills = collections.Counter()
    pools = [(False, mode, workers) for mode in MODES for workers in (4, 2)]
    pools += [(True, mode, 2) for mode in MODES]
    for index, (is_native, mode, num_workers) in enumerate(pools):
        share = -(-arguments.faults // len(pools))
        settings = {"is_native": is_native, "mode": mode, "num_workers": num_workers}
        faults, others = run_trial(draws, share, hides=index in (0, 3, 4), **settings)
        tally, kills = tally + faults, kills + others
        assert all(is_gone(child.pid) for child in psutil.Process().children(recursive=True))
    for kind, count in sorted(tally.items()):
        print(f"{count:6} {kind}")
    print(
        f"Killed {kills['standby']} standbys, {kills['replay']} replacements in their replay, "
        f"and {kills['guard']} guards."
    )
    print(f"Survived {sum(tally.values())} faults in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
