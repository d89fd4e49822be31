"""The C pool's faults, as WorkerErrors."""

from __future__ import annotations

import collections
import logging
import re
import signal
from typing import Any

from vecenv import _errors
from vecenv._bridge import Status

_log = logging.getLogger("vecenv")

_KEPT = 1000
_CLASSES: dict[int, type[_errors.WorkerError]] = {
    Status.WORKER_CRASH: _errors.WorkerCrashError,
    Status.WORKER_KILLED: _errors.WorkerKilledError,
    Status.WORKER_OOM: _errors.WorkerOOMError,
    Status.WORKER_TIMEOUT: _errors.WorkerTimeoutError,
    Status.WORKER_FROZEN: _errors.WorkerFrozenError,
}
# Below the env's frames come the worker's own, and under fork, the learner's.
_NOISE = re.compile(
    r'^  File ".*/vecenv/_worker\.py", line \d+ in _serve\n(  .*\n?)*|^Extension modules: .*',
    re.MULTILINE,
)


class FaultLog:
    def __init__(self, recovers: bool, num_workers: int) -> None:
        self.last_id = 0
        self._recovers = recovers
        self._capacity = max(_KEPT, 8 * num_workers)
        self._by_id: collections.OrderedDict[int, _errors.WorkerError] = collections.OrderedDict()

    def __getitem__(self, fault_id: int) -> _errors.WorkerError:
        return self._by_id.get(fault_id) or self._by_id[self.last_id]

    def latest(self) -> list[_errors.WorkerError]:
        return list(self._by_id.values())

    def add(self, fields: tuple[Any, ...]) -> None:
        fault_id, status, phase, first, count, pid, number, code, rss, restarted = fields[:-2]
        message, stack = (text.decode(errors="replace") for text in fields[-2:])
        error = _CLASSES[status](
            message,
            env_ids=tuple(range(first, first + count)),
            pid=pid or None,
            signal=_signal_named(number) if number else None,
            exit_code=code if code >= 0 else None,
            phase=phase,
            rss_bytes=rss,
            stack=_NOISE.sub("", stack).strip() or None,
            recovery="truncated" if restarted and self._recovers else None,
        )
        if self._by_id:
            # If it was raised, its traceback would keep the caller's variables alive.
            self._by_id[self.last_id].__traceback__ = None
        self._by_id[fault_id] = error
        self.last_id = fault_id
        if len(self._by_id) > self._capacity:
            self._by_id.popitem(last=False)
        if error.recovery:
            _log.warning("%s: %s", type(error).__name__, str(error))


def _signal_named(number: int) -> int:
    try:
        return signal.Signals(number)
    except ValueError:
        return number
