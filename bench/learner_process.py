"""The process that holds one contender's envs, and steps them when it is told to."""

from __future__ import annotations

import ctypes
import importlib
import importlib.metadata
import os
import signal
import sys
import time
import traceback
from array import array
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from stepping import Runner
from workloads import Settings, Task

PACKAGES = (
    *("vecenv", "gymnasium", "numpy", "mujoco", "ale_py"),
    *("envpool", "stable_baselines3", "tianshou", "torchrl", "torch", "pufferlib"),
)


def cpu_clock(pid: int) -> int:
    """It counts all of a process's threads in nanoseconds, where /proc counts whole ticks."""
    clock = ctypes.c_int()
    if error := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(error, f"process {pid} has no CPU clock")
    return clock.value


def cpu_seconds(clocks: list[int]) -> float:
    return sum(map(time.clock_gettime, clocks))


def p99(latencies: Any) -> float | None:
    return float(np.percentile(latencies, 99)) if len(latencies) else None


class Learner:
    """Each method answers the request of its name."""

    _runner: Runner

    def start(self, driver: str, task: Task, settings: Settings) -> float:
        module, function = driver.split(".")
        build = getattr(importlib.import_module(f"drivers.{module}"), function)
        self.forget_latencies()
        began = time.perf_counter()
        self._runner = build(task, **settings)
        return time.perf_counter() - began

    def take_turn(self, pids: list[int], warm_up: float, seconds: float) -> dict[str, Any]:
        clocks = [cpu_clock(pid) for pid in pids]
        self._runner.run(warm_up)
        before = cpu_seconds(clocks)
        turn = self._runner.run(seconds)
        used = cpu_seconds(clocks) - before
        self._latencies.extend(turn.latencies)
        return {
            "steps": turn.steps,
            "seconds": turn.seconds,
            "cpu_seconds": used,
            "batches": len(turn.latencies),
            "p99_seconds": p99(turn.latencies),
            **turn.figures,
        }

    def forget_latencies(self) -> None:
        self._latencies = array("d")

    def p99_seconds(self) -> float | None:
        return p99(self._latencies)

    def idle_cores(self, pids: list[int], seconds: float) -> float:
        clocks = [cpu_clock(pid) for pid in pids]
        before = cpu_seconds(clocks)
        time.sleep(seconds)
        return (cpu_seconds(clocks) - before) / seconds

    def versions(self) -> dict[str, str]:
        return {
            name: package.version
            for name in PACKAGES
            for package in importlib.metadata.distributions(name=name)
        }

    def close(self) -> None:
        self._runner.close()


def serve(pipe: Connection) -> None:
    learner = Learner()
    request = None
    while request != "close":
        request, arguments = pipe.recv()
        try:
            pipe.send((getattr(learner, request)(*arguments), None))
        except Exception as error:
            traceback.print_exc()
            pipe.send((None, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    # A group of its own, so that it can be stopped together with its workers.
    os.setpgrp()
    try:
        serve(Connection(int(sys.argv[1])))
    except (EOFError, ConnectionError):
        # The harness is gone, and some peers' workers would live on for ever.
        os.killpg(os.getpid(), signal.SIGKILL)
