"""The limit: the same envs in bare loops, a process for each core, with no talk within a turn.

Loops that also wait for each other after every batch show what lock-step itself costs.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import multiprocessing
import os
import time
from multiprocessing.connection import Connection
from typing import Any, Callable

import gymnasium
import numpy as np

from stepping import Runner, Stepper, Turn, random_actions
from toy_envs import factory
from workloads import CORES, Task

Loop = Callable[[float], Turn]


class Barrier:
    """Each loop counts its batches on a cache line of its own, and spins on the others' counts."""

    def __init__(self, count: int) -> None:
        self._counts = memoryview(mmap.mmap(-1, 128 * count)).cast("q")[::16]

    def wait(self, index: int) -> None:
        self._counts[index] += 1
        while min(self._counts) < self._counts[index]:
            pass

    def leave(self, index: int) -> None:
        self._counts[index] = 2**62

    def reset(self) -> None:
        for index in range(len(self._counts)):
            self._counts[index] = 0


def _python_loop(task: Task, barrier: Barrier | None, rank: int, seeds: range) -> Loop:
    envs = [factory(task)() for _ in seeds]
    for env, seed in zip(envs, seeds):
        env.reset(seed=seed)
    ended = [False] * len(envs)

    def step(actions: Any) -> int:
        for index, env in enumerate(envs):
            if ended[index]:
                env.reset()
                ended[index] = False
            else:
                _, _, terminated, truncated, _ = env.step(actions[index])
                ended[index] = terminated or truncated
        if barrier:
            barrier.wait(rank)
        return len(envs)

    batches = [list(batch) for batch in random_actions(envs[0].action_space, len(envs))]
    stepper = Stepper(step, lambda: batches, lambda: None)

    def run(seconds: float) -> Turn:
        turn = stepper.run(seconds)
        if barrier:
            barrier.leave(rank)
        return turn

    return run


def _physics_loop(task: Task, rank: int, seeds: range) -> Loop:
    """The usual loop, with a clock that runs only in MuJoCo. So a reset counts as a free step."""
    import mujoco  # type: ignore[import-untyped]

    inside = 0.0

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any, **keywords: Any) -> None:
            nonlocal inside
            began = time.perf_counter()
            function(*arguments, **keywords)
            inside += time.perf_counter() - began

        return call

    mujoco.mj_step = timed(mujoco.mj_step)
    mujoco.mj_rnePostConstraint = timed(mujoco.mj_rnePostConstraint)
    loop = _python_loop(task, None, rank, seeds)
    # Each new MjData turns MuJoCo's profiler on. vecenv runs without it, so its limit must too.
    ctypes.c_void_p.in_dll(ctypes.CDLL(mujoco._functions.__file__), "mjcb_time").value = None

    def run(seconds: float) -> Turn:
        before = inside
        return Turn(loop(seconds).steps, inside - before)

    return run


def _native_loop(rank: int, seeds: range) -> Loop:
    library = ctypes.CDLL(os.environ["BARE_CARTPOLES"])
    library.bare_create.restype = ctypes.c_void_p
    block = ctypes.c_void_p(library.bare_create(seeds.start, len(seeds)))
    if not block:
        raise MemoryError
    actions = np.array(random_actions(gymnasium.spaces.Discrete(2), len(seeds)), np.int64)

    def run(seconds: float) -> Turn:
        address = ctypes.c_void_p(actions.ctypes.data)
        steps, began = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - began) < seconds:
            library.bare_run(block, address, len(actions))
            steps += actions.size
        return Turn(steps, elapsed)

    return run


def _serve(make_loop: Callable[[], Loop], core: int, pipe: Connection) -> None:
    # A turn can be over before the scheduler has spread the processes out.
    os.sched_setaffinity(0, {core})
    loop = make_loop()
    pipe.send(None)
    while True:
        turn = loop(pipe.recv())
        pipe.send((turn.steps, turn.seconds))


class BareLoops:
    def __init__(
        self, make_loop: Callable[[int, range], Loop], num_envs: int, barrier: Barrier | None = None
    ) -> None:
        self._barrier = barrier
        context = multiprocessing.get_context("fork")
        count = min(CORES, num_envs)
        self._pipes, self._processes = [], []
        for index, core in zip(range(count), sorted(os.sched_getaffinity(0))):
            seeds = range(index * num_envs // count, (index + 1) * num_envs // count)
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve,
                args=(functools.partial(make_loop, index, seeds), core, theirs),
                daemon=True,
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        for pipe in self._pipes:
            pipe.recv()

    def run(self, seconds: float) -> Turn:
        if self._barrier:
            self._barrier.reset()
        for pipe in self._pipes:
            pipe.send(seconds)
        shares = [pipe.recv() for pipe in self._pipes]
        steps = sum(count for count, _ in shares)
        return Turn(steps, steps / sum(count / elapsed for count, elapsed in shares))

    def close(self) -> None:
        for process in self._processes:
            process.terminate()


def python_envs(task: Task, in_lock_step: bool = False) -> Runner:
    barrier = Barrier(min(CORES, task.num_envs)) if in_lock_step else None
    return BareLoops(functools.partial(_python_loop, task, barrier), task.num_envs, barrier)


def physics(task: Task) -> Runner:
    return BareLoops(functools.partial(_physics_loop, task), task.num_envs)


def native_cartpoles(task: Task) -> Runner:
    return BareLoops(_native_loop, task.num_envs)
