"""Finds this user's pools through /proc, and keeps a short history of each for `vecenv top`."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import os
import time
from collections.abc import Container, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from vecenv._common import bridge
from vecenv._learner import faults
from vecenv._learner.bottleneck import Counters
from vecenv._learner.stats import Stats, WorkerStats, stats_from

_HOLDERS = ("vecenv-super", "vecenv-gateway")
# Long enough to hold both halves of a loop that steps for seconds and then learns for seconds.
_WINDOW = 30
_LEAST_WINDOW = 10
_HISTORY = 240

_COUNTED = ("role", "num_envs", "num_workers", "batch_size", "cores", "quiet_seconds")
_JUDGED = [own.name for own in dataclasses.fields(Stats) if own.repr]


class _Process(NamedTuple):
    name: str
    parent: int
    began: int  # which tells it from a later process with its pid


def _process(pid: int) -> _Process | None:
    try:
        head, _, rest = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
    except OSError:
        return None
    fields = rest.split()
    if not fields or fields[0] == b"Z":
        return None
    return _Process(os.fsdecode(head.partition(b"(")[2]), int(fields[1]), int(fields[19]))


def _command(pid: int) -> list[str] | None:
    with contextlib.suppress(OSError):
        words = Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0")
        return words.decode(errors="replace").split("\0") if words else None
    return None


def _own_processes(names: Container[str]) -> dict[int, _Process]:
    found = {}
    for entry in os.scandir("/proc"):
        with contextlib.suppress(OSError):
            is_own = entry.name.isdigit() and entry.stat().st_uid == os.geteuid()
            if is_own and (process := _process(int(entry.name))) and process.name in names:
                found[int(entry.name)] = process
    return found


def standbys_beside(worker: int) -> list[int]:
    """Those of the worker's pool, which has one supervisor for the parent of them all."""
    sibling = _process(worker)
    standbys = _own_processes(["vecenv-standby"]).items()
    return [pid for pid, own in standbys if sibling and own.parent == sibling.parent]


def _holders() -> dict[int, _Process]:
    found = _own_processes(_HOLDERS)
    # For a moment, a new worker has its supervisor's name and descriptors.
    return {pid: own for pid, own in found.items() if own.parent not in found}


def total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


class WatchedPool:
    """One of another release has no `stats`."""

    def __init__(self, supervisor: int, learner: int, handle: Any) -> None:
        self.supervisor, self.learner = supervisor, learner
        self.command = _command(learner)
        self._handle = None if isinstance(handle, bytes) else handle
        self.release = bridge.VERSION if self._handle else handle.decode(errors="replace")
        self.counters: Counters = {}
        self.stats: Stats | None = None
        self.is_windowed = False
        self._read_at = 0.0
        self.rates: collections.deque[float] = collections.deque(maxlen=_HISTORY)
        self.memories: collections.deque[float] = collections.deque(maxlen=_HISTORY)
        self._readings: collections.deque[tuple[float, Stats]] = collections.deque()

    def read(self) -> bool:
        """False once the pool has ended."""
        if self._handle is None:
            return True
        counters = bridge.watched_counters(self._handle)
        if counters is None:
            return False
        now, readings = time.monotonic(), self._readings
        while len(readings) > 1 and now - readings[1][0] >= _WINDOW:
            readings.popleft()
        self.is_windowed = bool(readings) and now - readings[0][0] >= _LEAST_WINDOW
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
        return total(getattr(own, name) for own in self.workers)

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
        """For --json, whose keys are a promise."""
        workers = [{**vars(own), "env_ids": list(own.env_ids)} for own in self.workers]
        return {
            "pid": self.learner,
            "command": self.command,
            "supervisor_pid": self.supervisor,
            "release": self.release,
            "env": self.env,
            **{name: self.counters.get(name) for name in _COUNTED},
            **{name: getattr(self.stats, name, None) for name in _JUDGED},
            "recent_steps_per_second": self.rate,
            **{name: self.total(name) for name in ("private_bytes", "memory_growth", "gpu_bytes")},
            "recent_faults": self.recent_faults() if self.stats else None,
            "workers": workers if self.stats else None,
        }


class Census:
    def __init__(self, only_pid: int | None = None) -> None:
        self.only_pid = only_pid
        self._pools: dict[tuple[int, int], WatchedPool] = {}
        self._chosen: set[tuple[int, int]] = set()

    def read(self) -> list[WatchedPool]:
        """Oldest first."""
        before, self._pools = self._pools, {}
        for pid, process in _holders().items():
            key = (process.began, pid)
            pool = before.get(key)
            if pool is None and (handle := bridge.watch(pid)) is not None:
                pool = WatchedPool(pid, process.parent, handle)
            if pool and pool.read():
                self._pools[key] = pool
                # It stays chosen when the worker that was named is replaced.
                if self.only_pid is None or pool.involves(self.only_pid):
                    self._chosen.add(key)
        self._chosen.intersection_update(self._pools)
        return [self._pools[key] for key in sorted(self._chosen)]
