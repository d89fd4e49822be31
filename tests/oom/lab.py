"""The cgroups and learners of one scenario."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Callable

import machine
from machine import Cgroup

from learner import Learner


class Lab:
    """What one case starts, and ends again."""

    def __init__(self, cgroups: str, api: str, serve: Callable[[], object], filler: Path) -> None:
        self.cgroups = cgroups
        self.api = api
        self.filler = filler
        self._serve = serve
        self._learners: list[Learner] = []
        self._victims = machine.Victims()

    def cgroup(self, limit: int | None = None, **settings: Any) -> Cgroup | None:
        return None if self.cgroups == "none" else Cgroup(self.cgroups, limit, **settings)

    def learner(self, cgroup: Cgroup | None, contained: bool = False) -> Learner:
        self._learners.append(Learner(self._serve, cgroup, contained))
        return self._learners[-1]

    def kills(self) -> int:
        """By the kernel's own count."""
        return self._victims.count()

    def worker_kills(self) -> int:
        """A standby may go with its worker, or before it."""
        return sum(name != machine.STANDBY for name in self._victims.names())

    def transcript(self) -> str:
        lines = [line for learner in self._learners for line in learner.transcript]
        return "".join(lines) + f"OOM kills: {self.kills()}\n"

    def close(self) -> None:
        for learner in self._learners:
            learner.end()
        machine.reap_all()
        self._victims.close()
