"""Processor time and memory at a usual size and at ten times it, along each axis of a job."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import logging
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import psutil

from entrant import summed_pss
from growth_axes import AXES, Axis

FACTOR = 10
# Caches and a busy machine can add this much to a cost that is linear.
MOST_GROWTH = 2 * FACTOR
# A smaller cost is mostly noise, so a ratio is taken from this.
LEAST = {"seconds": 0.02, "MiB": 2.0}
PHASES = ("start", "steps", "kill", "save")
MEMORY = "memory"


def tree() -> list[psutil.Process]:
    return [psutil.Process(), *psutil.Process().children(recursive=True)]


def processor_seconds(processes: list[psutil.Process]) -> float:
    """With those of their children that have ended. A process's own clock is finer than /proc."""
    total, clock = 0.0, ctypes.c_int()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess, OSError):
            ended = process.cpu_times()
            if ctypes.CDLL(None).clock_getcpuclockid(process.pid, ctypes.byref(clock)) == 0:
                total += time.clock_gettime(clock.value) + sum(ended[2:4])
    return total


def measure(axis: Axis, size: int) -> dict[str, float]:
    """The seconds of each phase, and the most MiB that the job had added at the end of one."""
    logging.getLogger("vecenv").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        costs, empty = {MEMORY: 0.0}, summed_pss([os.getpid()])
        job, before = axis.job(size), processor_seconds(tree())
        for phase in job:
            processes = tree()
            costs[phase] = processor_seconds(processes) - before
            held = summed_pss([process.pid for process in processes])
            costs[MEMORY] = max(costs[MEMORY], (held - empty) / 2**20)
            before = processor_seconds(processes)
    return costs


def least_of(axis: Axis, size: int, rounds: int) -> dict[str, float]:
    runs = []
    for _ in range(rounds):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            runs.append(fresh.submit(measure, axis, size).result())
    return {key: min(run[key] for run in runs) for key in runs[0]}


def too_steep(usual: dict[str, float], large: dict[str, float]) -> list[str]:
    return [
        key
        for key, cost in usual.items()
        if large[key] > MOST_GROWTH * max(cost, LEAST["MiB" if key == MEMORY else "seconds"])
    ]


def row_of(axis: Axis, usual: dict[str, float], large: dict[str, float]) -> str:
    cells = [f"{usual[key]:.2f}, {large[key]:.2f}" if key in usual else "" for key in PHASES]
    memory = f"{usual[MEMORY]:.0f}, {large[MEMORY]:.0f}"
    return "| " + " | ".join([axis.title, f"{axis.usual:,}", *cells, memory]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[axis.job.__name__ for axis in AXES])
    arguments = parser.parse_args()
    print("| Axis | Usual size | Start, s | Steps, s | Kill, s | Save and load, s | MiB |")
    print("|---" * 7 + "|")
    failures = []
    for axis in AXES:
        if not arguments.only or axis.job.__name__ in arguments.only:
            usual, large = (least_of(axis, axis.usual * by, arguments.rounds) for by in (1, FACTOR))
            print(row_of(axis, usual, large), flush=True)
            failures += [f"{axis.title}: {key}" for key in too_steep(usual, large)]
    if failures:
        raise SystemExit("\n".join([f"These grew more than {MOST_GROWTH} times:", *failures]))


if __name__ == "__main__":
    main()
