"""Envs that do what a test tells them to, and strict comparisons."""

import contextlib
import ctypes
import inspect
import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
from gymnasium import spaces

ROOT = Path(__file__).resolve().parents[2]
ZEROS = np.zeros(4, np.int64)
SOURCES = ("standby", "repeat", "checkpoint")
SMALL_JOURNAL = 1 << 20


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)
    return outcome


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_worker(envs, env, number=9):
    """Returns the fault, once it is settled. `envs.faults` alone waits only so long for that."""
    before = len(envs.faults)
    os.kill(envs.worker_pids[env], number)
    fault = wait_until(lambda: envs.faults[before:])[0]
    wait_until(lambda: envs.faults and " Restarting." not in str(fault))
    return fault


def named(name, processes):
    """Those of the processes that have the name and are still alive."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.name() == name and not is_gone(process.pid))
    return found


def standbys_of(supervisor):
    return named("vecenv-standby", supervisor.children())


def start_thread():
    """A worker with another thread has no standby."""
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def threaded(factory):
    return lambda: start_thread() or factory()


def outgrow_journal(envs):
    """A small journal then no longer reaches the factories, and the next reset is saved."""
    envs.call("metadata", bytes(SMALL_JOURNAL))


def make_from(source, make, factory, num_envs=4, **options):
    """A pool whose replacements come from that source, once it has been reset."""
    factories = factory if isinstance(factory, list) else [factory] * num_envs
    if source != "standby":
        factories = list(map(threaded, factories))
    if source != "checkpoint":
        return make(factories, **options)
    envs = make(factories, replay_bytes=SMALL_JOURNAL, **options)
    outgrow_journal(envs)
    return envs


class Dial:
    """A number that all processes share, even with a replay, whose writes have no effect. It is
    kept in a file's time, which the guard lets through."""

    def __init__(self, name):
        self.path = os.path.abspath(name)
        Path(self.path).touch()
        self.set(0)

    def get(self):
        return int(os.stat(self.path).st_mtime)

    def set(self, number):
        os.utime(self.path, (number, number))

    def add(self, amount=1):
        self.set(self.get() + amount)


def leak_a_mib(kept=[]):  # noqa: B006
    kept.append(b"x" * (1 << 20))


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def once(name, deed):
    """Does the deed the first time, whichever process that is in."""

    def hook():
        if not os.path.exists(name):
            Path(name).touch()
            deed()

    return hook


def block_until(name):
    """Leaves the file "blocked", and waits for the named one."""
    Path("blocked").touch()
    wait_until(Path(name).exists, 600)


def forever():
    block_until("never")


def start_script(source, **options):
    Path("script.py").write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parent)}
    return subprocess.Popen(
        [sys.executable, "script.py"], env=environment, stdout=subprocess.PIPE, text=True, **options
    )


def run_script(source):
    with start_script(source) as process:
        output = process.communicate(timeout=110)[0]
    assert process.returncode == 0
    return output


def in_a_fork(test):
    """For a test that changes its process for good."""

    def run(*args, **kwargs):
        process = multiprocessing.get_context("fork").Process(target=test, args=args, kwargs=kwargs)
        process.start()
        process.join()
        assert process.exitcode == 0

    run.__signature__ = inspect.signature(test)
    return run


class Counter(gymnasium.Env):
    """Observes a random tag for the episode, and the steps in it. Hooks run in its methods."""

    observation_space = spaces.Box(0, 2**40, (2,), np.int64)
    action_space = spaces.Discrete(2)

    def __init__(self, length=100, **hooks):
        self.length = length
        self.hooks = hooks
        self.reward = 1.0
        self.resets = 0
        self._run_hook("start")

    def _run_hook(self, name):
        return self.hooks.get(name, lambda: None)()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self._run_hook("reset")
        self._run_hook(f"reset{self.resets}")
        self.options = options
        self.state = np.array([self.np_random.integers(2**40), 0])
        return self.state, {}

    def step(self, action):
        self.state[1] += 1
        self._run_hook("step")
        self._run_hook(f"step{self.state[1]}")
        return self.state, self.reward, bool(self.state[1] >= self.length), False, {}

    def poke(self):
        return self._run_hook("poke")

    def run(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def close(self):
        self._run_hook("close")


def counters(special=2, length=100, **hooks):
    """Four factories, of which one has the hooks."""
    return [
        lambda env=env: Counter(length, **(hooks if env == special else {})) for env in range(4)
    ]


class Fixed(gymnasium.Env):
    """Always gives the observation, reward and info that it was made with."""

    def __init__(self, space=None, observation=0, info=None, action_space=None, reward=0.0):
        self.observation_space = spaces.Discrete(2) if space is None else space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.observation, self.reward = observation, reward
        self.info = {} if info is None else info

    def reset(self, *, seed=None, options=None):
        return self.observation, self.info

    def step(self, action):
        self.action = action
        return self.observation, self.reward, False, False, self.info


def assert_identical(ours, theirs, where="result"):
    """The same types, dtypes, shapes, key order and bits."""
    assert type(ours) is type(theirs), f"{where}: {ours!r} and {theirs!r}"
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_identical(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, (np.ndarray, np.generic)) and theirs.dtype != object:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        assert ours.tobytes() == theirs.tobytes(), f"{where}: {ours!r} and {theirs!r}"
    elif isinstance(theirs, (tuple, list, np.ndarray)):
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs)):
            assert_identical(*pair, f"{where}[{index}]")
    else:
        assert repr(ours) == repr(theirs), where


def assert_same_run(ours, theirs, steps, same=assert_identical, seed=3):
    """Steps both with the same actions, resetting by mask where nothing else resets."""
    for name in ("observation_space", "action_space"):
        assert getattr(ours, name) == getattr(theirs, name)
        assert getattr(ours, f"single_{name}") == getattr(theirs, f"single_{name}")
    same(ours.reset(seed=seed), theirs.reset(seed=seed))
    theirs.action_space.seed(seed)
    finished = 0
    for _ in range(steps):
        actions = theirs.action_space.sample()
        expected = theirs.step(actions)
        same(ours.step(actions), expected)
        done = expected[2] | expected[3]
        finished += done.sum()
        if done.any() and ours.metadata["autoreset_mode"].value == "Disabled":
            same(*(envs.reset(options={"reset_mask": done}) for envs in (ours, theirs)))
    return finished
