"""Keeps a replacement from emptying the files that its predecessor wrote.

A monitor empties its log when it is built, and an old call that saved the env's state would now
save a fresh env's. Such a file is opened for appending instead, and nothing reaches it until the
replay is over.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
from collections.abc import Iterator
from typing import Any, Callable

Filter = Callable[[str, str], bool]


def is_monitor_log(path: str, mode: str) -> bool:
    return path.endswith("monitor.csv") and mode[:1] in "wa"


def is_rewritten(path: str, mode: str) -> bool:
    return mode[:1] == "w" and "+" not in mode


class MutedFiles:
    def __init__(self) -> None:
        self._muted: list[tuple[Any, str]] = []

    @contextlib.contextmanager
    def opening(self, wanted: Filter) -> Iterator[None]:
        real_open = builtins.open

        def open_muted(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            path = os.path.abspath(file) if isinstance(file, (str, os.PathLike)) else ""
            if not (os.path.isfile(path) and wanted(path, mode) and os.path.getsize(path) > 0):
                return real_open(file, mode, *args, **kwargs)
            opened = real_open(file, "a" + mode[1:], *args, **kwargs)
            _redirect(opened, os.devnull)
            self._muted.append((opened, path))
            return opened

        builtins.open = io.open = open_muted
        try:
            yield
        finally:
            builtins.open = io.open = real_open

    def unmute(self) -> None:
        while self._muted:
            opened, path = self._muted.pop()
            if not opened.closed:
                opened.flush()
                _redirect(opened, path)


def _redirect(opened: Any, path: str) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    os.dup2(descriptor, opened.fileno(), inheritable=False)
    os.close(descriptor)
