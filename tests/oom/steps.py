"""Steps and expectations that several scenarios share."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Any, Callable

import machine
from lab import Lab
from machine import MIB

from learner import Learner

# Steady growth is at most 16 MiB a second.
PIECE, PACE = MIB // 2, 1 / 32


def leak(size: int, **options: Any) -> dict[str, Any]:
    """Options for a leak in env 0, which each replacement has too."""
    return {"failure": "leak", "leak_bytes": size, "fail_times": -1, **options}


def paced(action: Callable[[], object]) -> None:
    end = time.monotonic() + PACE
    action()
    time.sleep(max(0, end - time.monotonic()))


def step_for(learner: Learner, seconds: float) -> None:
    for _ in range(round(seconds / PACE)):
        paced(learner.step)


def expect_undisturbed_results(lab: Lab, learner: Learner, episode_length: int) -> None:
    learner.close()
    healthy = lab.learner(None)
    healthy.open(memory_check=False, episode_length=episode_length)
    healthy.step(len(learner.results))
    for step, (got, wanted) in enumerate(zip(learner.results, healthy.results)):
        assert got == wanted, f"step {step} gave {got}, not {wanted}"


def expect_oom_faults(learner: Learner) -> None:
    assert learner.faults
    for fault in learner.faults:
        assert fault.kind == "oom"
        assert "killed by the kernel for lack of memory" in fault.message


def expect_plain_kill(lab: Lab, learner: Learner) -> None:
    victim, _ = learner.pids()
    os.kill(victim, signal.SIGKILL)
    learner.step_until_fault(at_most=len(learner.results) + 100)
    learner.step(2)
    assert [fault[:3] for fault in learner.faults] == [("killed", "replayed", victim)]
    assert learner.faults[0].exact
    assert "killed by the kernel" not in learner.faults[0].message


def step_until_standbys(learner: Learner, count: int, workers_rank: int = 900) -> None:
    """Also waits for the supervisor to rank them, and their workers."""
    workers = learner.pids()
    ranks = sorted([workers_rank] * count + [1000] * len(workers))

    def has_settled() -> bool:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return sorted(map(machine.oom_score_adj, workers + learner.standbys())) == ranks
        return False

    while not has_settled():
        paced(learner.step)
