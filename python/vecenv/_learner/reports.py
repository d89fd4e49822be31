"""The learner's end of its workers' reports: their log records, warnings, breakpoints and lines."""

from __future__ import annotations

import collections
import contextlib
import fcntl
import logging
import mmap
import os
import pickle
import threading
import warnings
from typing import Any

from vecenv._common import bridge, line_coverage, reports
from vecenv._common.reports import Report
from vecenv._learner import prompt

_CHUNK = 1 << 20


def _read_settings() -> tuple[bytes, tuple[Any, ...]]:
    """The settings for the workers, and what python/bridge/reports.c watches for a change."""
    cache = logging.root._cache  # type: ignore[attr-defined]
    token = cache.setdefault("vecenv", object())
    cache[token] = True
    filters = list(warnings.filters)
    watched = (cache, token, warnings, "filters", filters, _read_settings)
    return reports.packed_settings(filters), watched


def _unpack(pickled: bytes, fallback: Any) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(pickled)
    return fallback


def _log(report: Report) -> None:
    """As `Logger.handle` would, but only as far up as the record went in its worker."""
    fields, packed, names, twins, is_handled = report.content
    record = logging.makeLogRecord({**fields, **{k: _unpack(*own) for k, own in packed.items()}})
    first = reports.find_logger(names[0])
    verdict = not first.disabled and first.filter(record) if first else True
    if not verdict:
        return
    record = verdict if isinstance(verdict, logging.LogRecord) else record
    if isinstance(record.msg, str):
        record.msg = f"{report.origin}: {record.msg}"
    handlers: list[Any] = []
    for logger in filter(None, map(reports.find_logger, names)):
        handlers += [
            own
            for own in logger.handlers
            if reports.destination_of(own)
            or (logger.name, reports.class_name(type(own))) not in twins
        ]
        if not logger.propagate:
            break
    for handler in handlers if handlers or is_handled else [logging.lastResort]:
        if handler and record.levelno >= handler.level:
            handler.handle(record)


def _warn(report: Report) -> None:
    """The worker has applied the filters."""
    text, filename, lineno, builtin, pickled = report.content
    message = _unpack(pickled, None)
    if not isinstance(message, Warning):
        message = builtin(text)
    if message.args == (text,):
        message.args = (f"{report.origin}: {text}",)
    message.env_id = report.env_id
    warnings.showwarning(message, type(message), filename, lineno)


def _gist(report: Report) -> int:
    if report.kind == "warning":
        return hash((report.envs, *report.content[:3]))
    return hash((report.envs, report.content[0]["name"], report.content[0].get("msg")))


class Reports:
    def __init__(self, handle: Any) -> None:
        self.descriptor: int = bridge.open_reports(handle)
        self._file = open(self.descriptor, "rb", buffering=0)  # noqa: SIM115
        fcntl.fcntl(self._file, fcntl.F_SETFL, os.O_APPEND)
        self._owner = os.getpid()
        self._coverage = line_coverage.current()
        self._lock = threading.RLock()
        self._read_size = self._freed_size = 0
        self._unfinished = b""
        self._lines: collections.deque[bytes] = collections.deque()
        # What the first factories said, which their replacements will say again.
        self._from_start: set[int] = set()
        bridge.watch_settings(handle, _read_settings)

    def deliver(self) -> bool:
        """Acts on each that has been written. True if a person was at a prompt meanwhile."""
        has_prompted = False
        if os.getpid() != self._owner or self._file.closed:
            return False
        # An env's thread could write for ever, and faster than this reads.
        end = os.fstat(self.descriptor).st_size
        while (line := self._next_line(end)) is not None:
            if report := Report.decode(line):
                self._act_on(report)
                has_prompted |= report.kind == "breakpoint"
        return has_prompted

    def _act_on(self, report: Report) -> None:
        if report.kind == "breakpoint":
            prompt.attend(report)
        elif report.kind == "coverage":
            line_coverage.merge(self._coverage, report.content)
        elif not self._is_repeated(report):
            (_log if report.kind == "log" else _warn)(report)

    def _is_repeated(self, report: Report) -> bool:
        if report.is_from_start and not report.is_from_replacement:
            self._from_start.add(_gist(report))
            return False
        return report.is_from_start and _gist(report) in self._from_start

    def _next_line(self, end: int) -> bytes | None:
        with self._lock:
            while not self._lines and self._read_size < end and not self._file.closed:
                data = os.pread(self.descriptor, _CHUNK, self._read_size)
                *lines, self._unfinished = (self._unfinished + data).split(b"\n")
                self._read_size += len(data)
                self._lines += filter(None, lines)
                if self._read_size >= self._freed_size + _CHUNK:
                    with mmap.mmap(self.descriptor, _CHUNK, offset=self._freed_size) as pages:
                        pages.madvise(mmap.MADV_REMOVE)
                    self._freed_size += _CHUNK
            return self._lines.popleft() if self._lines else None

    def close(self) -> None:
        with self._lock:
            self._file.close()
