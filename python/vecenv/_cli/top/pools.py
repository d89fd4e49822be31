"""Finds this user's pools, and keeps a short history of each for `vecenv top`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import time
from typing import Any

import psutil

from vecenv._common import bridge
from vecenv._learner import faults
from vecenv._learner.bottleneck import Counters
from vecenv._learner.stats import Stats, WorkerStats, stats_from

_HOLDERS = ("vecenv-super", "vecenv-gateway")
# Long enough to hold both halves of a loop that steps for seconds and then learns for seconds.
_WINDOW = 30
_MIN_WINDOW = 10
_HISTORY = 240

_COUNTER_KEYS = ("role", "num_envs", "num_workers", "batch_size", "cores", "quiet_seconds")
_STATS_KEYS = [own.name for own in dataclasses.fields(Stats) if own.repr]


def _holders() -> dict[psutil.Process, int]:
    """This user's supervisors and gateways, oldest first, each with its parent's pid."""
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            is_own = process.name() in _HOLDERS and process.uids().effective == os.geteuid()
            if is_own and process.status() != psutil.STATUS_ZOMBIE:
                found.append((process.create_time(), pid, process, process.ppid()))
    # For a moment, a new worker has its supervisor's name and descriptors.
    pids = {pid for _, pid, _, _ in found}
    return {process: parent for _, _, process, parent in sorted(found) if parent not in pids}


def _command(pid: int) -> list[str] | None:
    with contextlib.suppress(psutil.Error):
        words = psutil.Process(pid).cmdline()
        return [os.fsencode(word).decode(errors="replace") for word in words] or None
    return None


class PoolHistory:
    """Recent readings of one pool. A pool that runs another release of vecenv has no `stats`."""

    def __init__(self, supervisor: int, learner: int, reader: Any) -> None:
        self.supervisor, self.learner = supervisor, learner
        self.command = _command(learner)
        self._reader = None if isinstance(reader, bytes) else reader
        self.release = bridge.VERSION if self._reader else reader.decode(errors="replace")
        self.counters: Counters = {}
        self.stats: Stats | None = None
        self.is_windowed = False
        self._read_at = 0.0
        self.rates: collections.deque[float] = collections.deque(maxlen=_HISTORY)
        self.memories: collections.deque[float] = collections.deque(maxlen=_HISTORY)
        self._readings: collections.deque[tuple[float, Stats]] = collections.deque()

    def read(self) -> bool:
        """False once the pool has ended."""
        if self._reader is None:
            return True
        counters = bridge.read_counters(self._reader)
        if counters is None:
            return False
        now, readings = time.monotonic(), self._readings
        while len(readings) > 1 and now - readings[1][0] >= _WINDOW:
            readings.popleft()
        self.is_windowed = bool(readings) and now - readings[0][0] >= _MIN_WINDOW
        self.stats = stats_from(counters, readings[0][1] if self.is_windowed else None)
        if readings:
            self.rates.append((counters["steps"] - self.counters["steps"]) / (now - self._read_at))
        if not readings or now - readings[-1][0] >= 0.9:
            readings.append((now, self.stats))
        self.counters, self._read_at = counters, now
        # The climb while the envs are built would flatten the rest of the chart.
        if counters["steps"] and (memory := self.total("private_bytes")) is not None:
            self.memories.append(memory)
        return True

    @property
    def workers(self) -> tuple[WorkerStats, ...]:
        return self.stats.workers if self.stats else ()

    @property
    def env(self) -> str | None:
        return self.counters.get("env", b"").decode(errors="replace") or None

    @property
    def rate(self) -> float | None:
        return self.rates[-1] if self.rates else None

    def total(self, name: str) -> float | None:
        known = [value for own in self.workers if (value := getattr(own, name)) is not None]
        return sum(known) if known else None

    def involves(self, pid: int) -> bool:
        is_local = self.counters.get("role") != "client"
        return pid in (self.learner, self.supervisor) or (
            is_local and any(own.pid == pid for own in self.workers)
        )

    def recent_faults(self) -> list[dict[str, Any]]:
        """Oldest first."""
        return [
            {
                "error": faults.CLASSES[own["status"]].__name__,
                **{name: own[name] for name in ("seconds_ago", "worker", "phase")},
                "pid": own["pid"] or None,
                "signal": own["signal"] or None,
                "exit_code": None if own["signal"] or own["exit_code"] < 0 else own["exit_code"],
            }
            for own in self.counters.get("recent_faults", ())
        ]

    def described(self) -> dict[str, Any]:
        """For --json. Scripts rely on these keys, so none may be renamed or removed."""
        workers = [{**vars(own), "env_ids": list(own.env_ids)} for own in self.workers]
        return {
            "pid": self.learner,
            "command": self.command,
            "supervisor_pid": self.supervisor,
            "release": self.release,
            "env": self.env,
            **{name: self.counters.get(name) for name in _COUNTER_KEYS},
            **{name: getattr(self.stats, name, None) for name in _STATS_KEYS},
            "recent_steps_per_second": self.rate,
            **{name: self.total(name) for name in ("private_bytes", "memory_growth", "gpu_bytes")},
            "recent_faults": self.recent_faults() if self.stats else None,
            "workers": workers if self.stats else None,
        }


class PoolFinder:
    """Follows this user's pools as they come and go: all, or those that involve one process."""

    def __init__(self, only_pid: int | None = None) -> None:
        self.only_pid = only_pid
        # Unlike its pid, a Process differs from a later one that gets the same pid.
        self._pools: dict[psutil.Process, PoolHistory] = {}
        self._chosen: set[psutil.Process] = set()

    def read(self) -> list[PoolHistory]:
        """Takes a new reading of each pool, and returns them oldest first."""
        before, self._pools = self._pools, {}
        for holder, parent in _holders().items():
            pool = before.get(holder)
            if pool is None and (reader := bridge.open_stats_reader(holder.pid)) is not None:
                pool = PoolHistory(holder.pid, parent, reader)
            if pool and pool.read():
                self._pools[holder] = pool
                # It stays chosen when the worker that was named is replaced.
                if self.only_pid is None or pool.involves(self.only_pid):
                    self._chosen.add(holder)
        self._chosen.intersection_update(self._pools)
        return [pool for holder, pool in self._pools.items() if holder in self._chosen]
