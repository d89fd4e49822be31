"""Makes pdb in a worker talk through the learner, which has the terminal.

The worker reports the address of a socket, and waits. The learner connects, and attends to no other
worker until that is closed. Each line is JSON. The worker sends text to show, or null to ask for a
line. The learner answers with the line, with null for Ctrl-C, or with a list of why it has none.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import pdb
import socket
import sys
import threading
from types import FrameType
from typing import Any

from vecenv._common import bridge, reports
from vecenv._common.processes import flush_streams
from vecenv._worker.reporter import Reporter

_NO_LEARNER = (
    "An env stopped at a breakpoint under a server, or in a process of its own, where there is no "
    "terminal. Run it in a local vector env to debug it."
)


class _Terminal(io.TextIOBase):
    """The learner's, held from a stop until the debugger lets the env run on."""

    def __init__(self, reporter: Reporter, learner: int) -> None:
        self._reporter, self._learner = reporter, learner
        self._turn = threading.Lock()
        self._holder: int | None = None
        self._lines: Any = None

    def take(self) -> None:
        if not self._reporter.has_learner:
            raise RuntimeError(_NO_LEARNER)
        if self._holder == threading.get_ident():
            return
        self._turn.acquire()
        self._holder = threading.get_ident()
        bridge.pause(True)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.setblocking(True)
            listener.bind("")
            listener.listen()
            if not self._reporter.send("breakpoint", (listener.getsockname(), os.getpid())):
                raise RuntimeError("There was no room to tell the learner of a breakpoint.")
            while not self._lines:
                self._connection = listener.accept()[0]
                # The socket stays open for as long as its file does.
                with self._connection:
                    self._connection.setblocking(True)
                    if reports.peer_pid(self._connection) == self._learner:
                        self._lines = self._connection.makefile("rw")

    def give_back(self) -> None:
        if self._holder == threading.get_ident():
            if self._lines:
                # A process that the env has forked meanwhile holds it open too.
                with contextlib.suppress(OSError), self._lines:
                    self._connection.shutdown(socket.SHUT_RDWR)
            self._holder = self._lines = None
            bridge.pause(False)
            self._turn.release()

    def _send(self, message: str | None) -> None:
        # If the learner has hung up, the next read ends the debugger.
        with contextlib.suppress(OSError):
            print(json.dumps(message), file=self._lines, flush=True)

    def write(self, text: str) -> int:
        if self._lines:
            self._send(text)
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        self._send(None)
        try:
            answer = json.loads(self._lines.readline())
        except (OSError, ValueError):
            return ""
        if answer is None:
            raise KeyboardInterrupt
        if isinstance(answer, list):
            raise RuntimeError(*answer)
        return str(answer)


def _is_ours(frame: FrameType | None) -> bool:
    return frame is None or frame.f_globals.get("__name__") in (
        "vecenv._worker.main",
        "vecenv._worker.host",
    )


def install(reporter: Reporter, learner: int) -> None:
    terminal: Any = _Terminal(reporter, learner)
    plain = pdb.Pdb

    def is_repeating() -> bool:
        return reporter.has_learner and (reporter.is_replaying() or reporter.is_rebuilding())

    class Pdb(plain):  # type: ignore[valid-type,misc]
        """One that is given its own input, or a subclass such as IPython's, is left alone."""

        def __init__(self, *args: Any, **options: Any) -> None:
            self._is_relayed = type(self) is Pdb and not args and options.get("stdin") is None
            if self._is_relayed:
                options.update(stdin=terminal, stdout=terminal, nosigint=True)
                options.pop("backend", None)
            super().__init__(*args, **options)
            self._outermost: FrameType | None = None
            self._runs_on = False

        def get_stack(self, frame: Any, traceback: Any) -> Any:
            """Without the worker's frames, below which are the learner's from before the fork."""
            stack, index = super().get_stack(frame, traceback)
            ours = [place for place, (own, _) in enumerate(stack[:index]) if _is_ours(own)]
            first = ours[-1] + 1 if ours and self._is_relayed else 0
            self._outermost = stack[first][0]
            return stack[first:], index - first

        def set_continue(self) -> None:
            self._runs_on = True
            super().set_continue()

        def dispatch_return(self, frame: FrameType, value: Any) -> Any:
            try:
                return super().dispatch_return(frame, value)
            finally:
                # There is no caller to step into, and the learner waits for the reply.
                if self._is_relayed and frame is self._outermost:
                    self.set_continue()
                    terminal.give_back()

        def interaction(self, frame: FrameType | None, traceback: Any) -> None:
            if not self._is_relayed:
                return super().interaction(frame, traceback)  # type: ignore[no-any-return]
            if is_repeating():
                return self.set_continue()
            flush_streams()
            streams, is_stepping, self._runs_on = (sys.stdin, sys.stdout), False, False
            try:
                terminal.take()
                sys.stdin = sys.stdout = terminal
                super().interaction(frame, traceback)
                is_stepping = frame is not None and not (self._runs_on or self.quitting)
            finally:
                sys.stdin, sys.stdout = streams
                if is_stepping and self._outermost:
                    self._outermost.f_trace = self.trace_dispatch
                else:
                    terminal.give_back()

    def set_trace(*, header: str | None = None, commands: Any = None) -> None:
        if not is_repeating():
            debugger = Pdb()
            debugger.rcLines += ([f"!print({header!r})"] if header else []) + list(commands or ())
            debugger.set_trace(sys._getframe(1))

    # The first, for a module that has imported pdb's own `set_trace`.
    pdb.Pdb, pdb.set_trace = Pdb, set_trace  # type: ignore[misc]
