"""Keeps a replacement from emptying the files that its predecessor wrote.

A monitor empties its log when it is built, and an old call that saved the env's state would now
save a fresh env's. Until the replay is over, what is written to such a file goes to a stand-in.
A file that is still open is then appended to.
"""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any, Callable

Filter = Callable[[str, str], bool]


def is_monitor_log(path: str, mode: str) -> bool:
    return path.endswith("monitor.csv") and mode[:1] in "wa"


def is_rewritten(path: str, mode: str) -> bool:
    return mode[:1] == "w"


def _path_of(file: Any) -> str:
    return os.path.abspath(os.fsdecode(file)) if isinstance(file, (str, bytes, os.PathLike)) else ""


def _has_content(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) > 0


class MutedFiles:
    def __init__(self) -> None:
        self._stand_ins: dict[str, Any] = {}
        self._muted: list[tuple[Any, str]] = []

    def _stand_in_for(self, path: str) -> str:
        """It has no name, so that a death leaves nothing behind."""
        if path not in self._stand_ins:
            self._stand_ins[path] = tempfile.TemporaryFile()  # noqa: SIM115
        return f"/proc/self/fd/{self._stand_ins[path].fileno()}"

    @contextlib.contextmanager
    def opening(self, wanted: Filter) -> Iterator[None]:
        real_open, real_replace, real_rename = builtins.open, os.replace, os.rename

        def open_muted(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            path = _path_of(file)
            if path not in self._stand_ins and not (wanted(path, mode) and _has_content(path)):
                return real_open(file, mode, *args, **kwargs)
            stand_in = self._stand_in_for(path)
            kwargs["opener"] = lambda _, flags: os.open(stand_in, flags)
            opened = real_open(file, mode, *args, **kwargs)
            if opened.writable():
                self._muted.append((opened, path))
            return opened

        def replace_muted(source: Any, target: Any, **kwargs: Any) -> None:
            path = _path_of(target)
            if kwargs or not (wanted(path, "w") and _has_content(path)):
                real_replace(source, target, **kwargs)
                return
            with open_muted(source, "rb") as new, real_open(self._stand_in_for(path), "wb") as copy:
                shutil.copyfileobj(new, copy)
            if _path_of(source) not in self._stand_ins:
                os.unlink(source)

        builtins.open = io.open = open_muted
        os.replace = os.rename = replace_muted  # type: ignore[assignment]
        try:
            yield
        finally:
            builtins.open = io.open = real_open
            os.replace, os.rename = real_replace, real_rename

    def unmute(self) -> None:
        while self._muted:
            opened, path = self._muted.pop()
            if not opened.closed:
                opened.flush()
                descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o666)
                os.dup2(descriptor, opened.fileno(), inheritable=False)
                os.close(descriptor)
        while self._stand_ins:
            self._stand_ins.popitem()[1].close()
