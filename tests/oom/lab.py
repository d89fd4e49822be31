"""The cgroups and learners of one scenario."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

import machine
from machine import MIB, Cgroup

from learner import Learner


class Lab:
    """What one case starts, and ends again."""

    def __init__(self, cgroups: str, api: str, serve: Callable[[], object], filler: Path) -> None:
        self.cgroups = cgroups
        self.api = api
        self.filler = filler
        self._serve = serve
        self._learners: list[Learner] = []
        self._cgroups: list[Cgroup] = []
        self._victims = machine.Victims()
        self._victim_names: list[str] = []

    def cgroup(self, limit: int | None = None, **settings: Any) -> Cgroup | None:
        if self.cgroups == "none":
            return None
        self._cgroups.append(Cgroup(self.cgroups, limit, **settings))
        return self._cgroups[-1]

    def learner(self, cgroup: Cgroup | None, **settings: Any) -> Learner:
        self._learners.append(Learner(self._serve, cgroup, **settings))
        return self._learners[-1]

    def kills(self) -> int:
        """By the kernel's own count."""
        return self._victims.count()

    def worker_kills(self) -> int:
        """A standby may go with its worker, or before it."""
        return sum(name != machine.STANDBY for name in self._victims.names())

    def transcript(self) -> str:
        return "".join(line for learner in self._learners for line in learner.transcript)

    def summary(self) -> str:
        faults = [fault[:2] for learner in self._learners for fault in learner.faults]
        events = [event for learner in self._learners for event in learner.events]
        return f"faults {faults}, events {events}, OOM victims {self._victim_names}"

    def peaks(self) -> list[str]:
        """They show a margin that is wearing thin."""
        return [
            f"peak {own.peak() / MIB:.0f} of {own.limit / MIB:.0f} MiB"
            for own in self._cgroups
            if own.limit
        ]

    def close(self) -> None:
        for learner in self._learners:
            learner.end()
        machine.reap_all()
        self._victim_names = self._victims.names()
        self._victims.close()
