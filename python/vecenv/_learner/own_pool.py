"""The pool of `num_workers=0`. It is the usual one in C, but a wait runs its worker."""

from __future__ import annotations

import os
from typing import Any, Callable

from gymnasium import error as gym_error

from vecenv._common import bridge
from vecenv._common.bridge import Status
from vecenv._common.options import Settings
from vecenv._common.plan import Plan, learner_entropy
from vecenv._learner.pool import Pool
from vecenv._worker.in_learner import OwnWorker

# Each is off by default. The options that are on by default, such as `idle_timeout`, do nothing.
_NEED_WORKERS = (
    "start_timeout",
    "reset_timeout",
    "step_timeout",
    "memory_limit",
    "restart_on",
    "crash_dir",
    "pin_workers",
    "worker_env",
    "gpus",
)


def check_settings(settings: Settings) -> None:
    if settings["env"]:
        raise ValueError(
            "num_workers=0 is for Python envs. A native env runs only in a worker; use "
            "num_workers=1, and attach a debugger to `worker_pids[0]`."
        )
    given = [f"`{name}`" for name in _NEED_WORKERS if settings[name] or settings[name] == []]
    if given:
        raise ValueError(
            f"{', '.join(given)} cannot apply with num_workers=0, where the envs run in the "
            "learner and there is no worker to set up, limit or replace."
        )


class OwnPool(Pool):
    def __init__(self, settings: Settings, factories: list[Any]) -> None:
        plan = Plan(
            method="fork",  # so nothing in it is pickled
            factories=factories,
            restart_on=(),
            registrations=[],
            environment={},
            variables=[{}],
            shares_imports=False,
            entropy=learner_entropy(),
            argv=[],
            authkey=b"",
            replay=settings["replay"],
            secret=b"",
        )
        super().__init__({**settings, "num_workers": 1}, {})
        self._owner = os.getpid()
        self._worker = OwnWorker(plan)
        self._rebuild_error = self._worker.take_error
        self.lifetime.end_envs = self._worker.end
        self.check(self._worker.launch(self.handle))

    def wait_for_start(self) -> Any:
        """With no line of progress, which could only be drawn once the factories have run."""
        return self._wait_in_slices(bridge.wait, None)

    def step(self, columns: tuple[Any, ...]) -> Any:
        return self.wait() if self.submit_step(columns) else None

    def _wait_in_slices(self, wait: Callable[[Any, float], Any], timeout: float | None) -> Any:
        """Nothing can interrupt an env in this thread, so no timeout runs out."""
        while not self.lifetime.is_closing:
            # A forked child lacks the shared memory, and is told so by the wait.
            if os.getpid() == self._owner:
                with self._lock:
                    bridge.lend_thread(self.handle)
                self._worker.serve()
            if self.lifetime.is_closing:
                break
            with self._lock:
                outcome = wait(self.handle, 0.0)
            if type(outcome) is not int:
                return outcome
            if outcome != Status.PENDING:
                raise self._error_for(outcome)
        raise gym_error.ClosedEnvironmentError("The vector env was closed during this call.")
