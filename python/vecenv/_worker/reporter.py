"""A worker's end of its reports to the learner."""

from __future__ import annotations

import os
import threading
from typing import Any, Protocol

from vecenv._common import bridge, line_coverage
from vecenv._common.plan import Plan, WorkerSpec
from vecenv._common.reports import LogSettings, Report


class Follower(Protocol):
    def follow(self, settings: LogSettings) -> None:
        """The learner's settings have changed."""

    def reassert(self) -> None:
        """They have not, but the envs' imports may have overridden them."""


class Reporter:
    """C calls `take_settings` and `before_reply`."""

    def __init__(self, plan: Plan) -> None:
        self.followers: list[Follower] = []
        self._plan = plan
        self._file: int | None = None
        self._packed = b""
        self._coverage: line_coverage.WorkerMeasurement | None = None

    def start(self, spec: WorkerSpec) -> None:
        """In the worker."""
        plan = self._plan
        if plan.reports is None:
            return
        os.set_inheritable(plan.reports, False)
        self._file = plan.reports
        self._envs = range(spec.first_env, spec.first_env + spec.env_count)
        self._coverage = line_coverage.WorkerMeasurement(plan.coverage) if plan.coverage else None
        os.register_at_fork(after_in_child=self._note_fork)
        bridge.set_reporter(self, self._coverage is not None)

    def _note_fork(self) -> None:
        """Only in a process that an env forks: Python does not hear of the fork of a standby."""
        self._file = None

    @property
    def has_learner(self) -> bool:
        """False under a server, in the supervisor, and in a process that an env has forked."""
        return self._file is not None

    @staticmethod
    def is_replaying() -> bool:
        return bool(bridge.activity()[1] == "replay")

    @staticmethod
    def is_rebuilding() -> bool:
        """Whether a replacement is running the factories again."""
        _, phase, restarts = bridge.activity()
        return bool(phase == "start" and restarts > 0)

    def draft(self, kind: str, content: Any = None) -> Report:
        env, phase, restarts = bridge.activity()
        # Another thread may belong to any of the envs.
        is_known = env >= 0 and threading.current_thread() is threading.main_thread()
        envs = self._envs[env : env + 1] if is_known else self._envs
        return Report(kind, envs, content, phase == "start", restarts > 0)

    def send(self, kind: str, content: Any) -> bool:
        """False if there was no room for it."""
        return bool(bridge.report(self._file, self.draft(kind, content).encode()))

    def take_settings(self, packed: bytes) -> None:
        if packed == self._packed:
            for follower in self.followers:
                follower.reassert()
        # They do not unpack while the learner is writing newer ones.
        elif settings := LogSettings.unpack(packed):
            self._packed = packed
            for follower in self.followers:
                follower.follow(settings)

    def before_reply(self) -> None:
        if self._coverage and (news := self._coverage.take_news()):
            self.send("coverage", news)
