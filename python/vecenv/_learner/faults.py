"""The C pool's faults as WorkerErrors, and its events as log lines."""

from __future__ import annotations

import collections
import logging
import os
import re
import signal
import threading
import time
from typing import NamedTuple

from vecenv._common import errors
from vecenv._common.bridge import Recovery, Status

_log = logging.getLogger("vecenv")

_KEPT = 1000
_FRESH_SECONDS = 2.0
_NAMED_THREADS = 5
_STALL = 0  # VECENV_EVENT_STALL
_RECOVERIES: dict[int, str] = {Recovery.REPLAYED: "replayed", Recovery.TRUNCATED: "truncated"}
CLASSES: dict[int, type[errors.FaultError]] = {
    Status.WORKER_CRASH: errors.WorkerCrashError,
    Status.WORKER_KILLED: errors.WorkerKilledError,
    Status.WORKER_OOM: errors.WorkerOOMError,
    Status.WORKER_TIMEOUT: errors.WorkerTimeoutError,
    Status.WORKER_FROZEN: errors.WorkerFrozenError,
    Status.SERVER_LOST: errors.ServerLostError,
}
# Below the env's frames come the worker's own, and under fork, the learner's.
_OUR_FRAMES = re.compile(
    r'^  File ".*/vecenv/_worker/main\.py", line \d+ in run_worker\n(  .*\n?)*'
    r"|^Extension modules: .*",
    re.MULTILINE,
)


class Fault(NamedTuple):
    """The fields of vecenv_fault, in the order that the bridge gives it."""

    id: int
    status: int
    phase: str
    first_env: int
    env_count: int
    pid: int
    signal: int
    exit_code: int
    rss_bytes: int
    recovery: int
    truncated_envs: bytes
    steps_compared: int
    message: bytes
    stack: bytes
    record: bytes
    exact: bool
    lost_state: bytes
    source: str


def _readable(stack: bytes) -> str:
    return _OUR_FRAMES.sub("", stack.decode(errors="replace")).strip()


def threads_left_by_fork() -> str:
    """A hint for when a worker hangs that is forked now. Empty if there is no other thread."""
    names = [repr(own.name) for own in threading.enumerate() if own != threading.current_thread()]
    if not names:
        return ""
    listed = ", ".join(names[:_NAMED_THREADS]) + (" and more" * (len(names) > _NAMED_THREADS))
    return (
        f" The worker is a fork of the learner, and lacks its thread{'s' * (len(names) > 1)} "
        f"{listed}. If the env waits for what such a thread serves, such as an event loop or a "
        'queue, pass context="spawn".'
    )


class FaultLog:
    """The latest faults. Each is logged or raised once, when its recovery is over."""

    def __init__(self, num_workers: int) -> None:
        self.hang_hint = ""
        self._last_id = 0
        self._capacity = max(_KEPT, 8 * num_workers)
        self._by_id: collections.OrderedDict[int, errors.FaultError] = collections.OrderedDict()
        self._pending_since: dict[int, float] = {}
        # Faults that ended with no recovery, and have been neither raised nor logged.
        self._unreported: set[int] = set()

    def __getitem__(self, fault_id: int) -> errors.FaultError:
        return self._by_id.get(fault_id) or self._by_id[self._last_id]

    def log_event(self, kind: int, message: bytes, stack: bytes) -> None:
        text = message.decode(errors="replace") + self.hang_hint * (kind == _STALL)
        _log.warning("%s", f"{text}\n{_readable(stack)}".strip())

    def to_raise(self, fault_id: int) -> errors.FaultError:
        """Of one worker's deaths in a row only one is raised, so this logs the others."""
        raised = self[fault_id]
        self._unreported.discard(fault_id)
        for other in sorted(self._unreported):
            if self._by_id[other].env_ids == raised.env_ids:
                self._unreported.remove(other)
                _log_fault(self._by_id[other])
        return raised

    def latest(self) -> list[errors.FaultError]:
        return list(self._by_id.values())

    def last_settled_id(self) -> int:
        """No fault up to this one will change."""
        return min(self._pending_since, default=self._last_id + 1) - 1

    def has_fresh_pending(self) -> bool:
        now = time.monotonic()
        return any(now - since < _FRESH_SECONDS for since in self._pending_since.values())

    def update(self, fault: Fault) -> None:
        if fault.id > self._last_id:
            self._add(fault)
        elif fault.id not in self._pending_since:
            return
        error = self._by_id[fault.id]
        hint = self.hang_hint * (fault.status == Status.WORKER_TIMEOUT)
        error.args = (fault.message.decode(errors="replace") + hint,)
        error.recovery = _RECOVERIES.get(fault.recovery)
        error.truncated_env_ids = tuple(memoryview(fault.truncated_envs).cast("I"))
        error.steps_compared = fault.steps_compared
        error.record = os.fsdecode(fault.record) or None
        error.exact = fault.exact
        error.lost_state = tuple(map(os.fsdecode, fault.lost_state.split(b"\n")[:-1]))
        error.source = fault.source or None
        if fault.recovery == Recovery.PENDING:
            return
        del self._pending_since[fault.id]
        if error.recovery:
            _log_fault(error)
        else:
            self._unreported.add(fault.id)

    def _add(self, fault: Fault) -> None:
        if self._by_id:
            # If it was raised, its traceback would keep the caller's variables alive.
            self._by_id[self._last_id].__traceback__ = None
        self._by_id[fault.id] = CLASSES[fault.status](
            env_ids=tuple(range(fault.first_env, fault.first_env + fault.env_count)),
            pid=fault.pid or None,
            signal=_signal_named(fault.signal) if fault.signal else None,
            exit_code=fault.exit_code if fault.exit_code >= 0 else None,
            phase=fault.phase,
            rss_bytes=fault.rss_bytes,
            stack=_readable(fault.stack) or None,
        )
        self._last_id = fault.id
        self._pending_since[fault.id] = time.monotonic()
        if len(self._by_id) > self._capacity:
            oldest = self._by_id.popitem(last=False)[0]
            self._pending_since.pop(oldest, None)
            self._unreported.discard(oldest)

    def log_the_rest(self) -> None:
        """For when the pool closes."""
        for fault_id in sorted({*self._pending_since, *self._unreported}):
            _log_fault(self._by_id[fault_id])
        self._pending_since.clear()
        self._unreported.clear()


def _log_fault(error: errors.FaultError) -> None:
    _log.warning("%s: %s", type(error).__name__, str(error))


def _signal_named(number: int) -> int:
    try:
        return signal.Signals(number)
    except ValueError:
        return number
