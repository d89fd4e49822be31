"""Lends the learner's terminal to a worker's debugger. _worker/debugger.py has the protocol."""

from __future__ import annotations

import contextlib
import json
import socket
import sys
import threading
from typing import Any

from vecenv._common import reports

# Pools in different threads share the terminal.
_turn = threading.RLock()


def _read_line(prompt: str, origin: str) -> Any:
    try:
        return input(prompt) + "\n"
    except KeyboardInterrupt:
        return None
    except (EOFError, OSError, RuntimeError, ValueError) as error:
        if isinstance(error, EOFError) and sys.stdin.isatty():
            return ""
        print()
        return [
            f"{origin} stopped at a breakpoint, but the learner's standard input has no command "
            f"for the debugger ({error}). Run it in a terminal, or pass PYTHONBREAKPOINT=0."
        ]


def attend(report: reports.Report) -> None:
    """Returns once the env runs on, or its worker has died."""
    address, pid = report.content
    has_died = contextlib.suppress(ConnectionError, json.JSONDecodeError)
    with _turn, socket.socket(socket.AF_UNIX) as connection, has_died:
        connection.setblocking(True)
        connection.connect(address)
        if reports.peer_pid(connection) != pid:
            return
        if sys.stdin and sys.stdin.isatty():
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (it gives `input` editing and a history)
        print(f"vecenv: {report.origin} (pid {pid}) has stopped.", flush=True)
        unfinished = ""
        with connection.makefile("r") as lines:
            for text in map(json.loads, lines):
                if text is None:
                    answer = _read_line(unfinished, report.origin)
                    connection.sendall(f"{json.dumps(answer)}\n".encode(), socket.MSG_NOSIGNAL)
                    unfinished = ""
                else:
                    # What follows the last newline may be the prompt, which `input` must draw.
                    whole, newline, unfinished = (unfinished + text).rpartition("\n")
                    print(whole, end=newline, flush=True)
