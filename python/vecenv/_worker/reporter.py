"""A worker's end of its reports to the learner."""

from __future__ import annotations

import os
import pickle
import threading
import zlib
from typing import Any, Callable

from vecenv._common import bridge, line_coverage
from vecenv._common.plan import Plan, WorkerSpec
from vecenv._common.reports import LogSettings, Report


class Reporter:
    """C calls `take_settings` and `before_reply`."""

    def __init__(self, spec: WorkerSpec, plan: Plan) -> None:
        self._file = plan.reports
        self._envs = range(spec.first_env, spec.first_env + spec.env_count)
        self._coverage = line_coverage.WorkerMeasurement(plan.coverage) if plan.coverage else None
        self._followers: list[Callable[[LogSettings], None]] = []
        os.register_at_fork(after_in_child=self._note_fork)

    def _note_fork(self) -> None:
        """Only in a process that an env forks: Python does not hear of the fork of a standby."""
        self._file = None

    def start(self, *followers: Callable[[LogSettings], None]) -> None:
        """Each follower is given the learner's settings, now and whenever they change."""
        self._followers += followers
        bridge.set_reporter(self, self._coverage is not None)

    @property
    def has_learner(self) -> bool:
        """False under a server, and in a process that an env has forked."""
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
        try:
            settings = pickle.loads(zlib.decompressobj().decompress(packed))
        except (zlib.error, pickle.UnpicklingError, EOFError):
            return  # the learner is writing newer ones
        for follow in self._followers:
            follow(settings)

    def before_reply(self) -> None:
        if self._coverage and (news := self._coverage.take_news()):
            self.send("coverage", news)
