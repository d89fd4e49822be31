"""Captures what the envs print, so that the report shows only the last lines before a failure."""

from __future__ import annotations

import contextlib
import fcntl
import io
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from vecenv._common.processes import flush_streams

_LAST_BYTES = 1024
_LAST_LINES = 6


class Capture(NamedTuple):
    stderr: IO[str]  # the real one
    printed: int  # the descriptor of the file that takes its place

    def last_lines(self) -> str | None:
        start = max(0, os.fstat(self.printed).st_size - _LAST_BYTES)
        text = os.pread(self.printed, _LAST_BYTES, start).decode(errors="replace")
        return "\n".join(text.strip().splitlines()[-_LAST_LINES:]) or None

    def clear(self) -> None:
        os.ftruncate(self.printed, 0)


@contextlib.contextmanager
def captured() -> Iterator[Capture]:
    """Faults are not logged either, since they become findings."""
    log = logging.getLogger("vecenv")
    flush_streams()
    with contextlib.ExitStack() as undo:
        file = undo.enter_context(tempfile.TemporaryFile())
        # So that writers go on from the start once it has been emptied.
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        originals = {own: undo.enter_context(open(os.dup(own), "w")) for own in (1, 2)}
        for descriptor, original in originals.items():
            os.dup2(file.fileno(), descriptor)
            undo.callback(os.dup2, original.fileno(), descriptor)
        undo.callback(flush_streams)
        # By lines, since a worker that crashes flushes nothing.
        lines = undo.enter_context(open(2, "w", 1, errors="backslashreplace", closefd=False))
        undo.enter_context(contextlib.redirect_stdout(lines))
        undo.enter_context(contextlib.redirect_stderr(lines))
        # A breakpoint's prompt could not be seen, so it must fail and not wait.
        undo.callback(setattr, sys, "stdin", sys.stdin)
        sys.stdin = io.StringIO()
        undo.callback(setattr, log, "disabled", log.disabled)
        log.disabled = True
        yield Capture(originals[2], file.fileno())
