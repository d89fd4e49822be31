"""`vecenv top`: its loop, its keys and its terminal."""

from __future__ import annotations

import contextlib
import json
import os
import re
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator
from typing import Callable

from rich.console import Console
from rich.control import Control

from vecenv._cli.top.pools import PoolFinder
from vecenv._cli.top.view import View

_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_KEY = re.compile(rb"\x1b[\[O]([0-9;]*[A-Za-z~])|.", re.DOTALL)
_FAR = 1 << 20
# An escape sequence is known by its tail, after a bracket.
_KEY_ACTIONS: dict[tuple[bytes, ...], Callable[[View], None]] = {
    (b"[A", b"k"): lambda view: view.scroll(-1),
    (b"[B", b"j"): lambda view: view.scroll(1),
    (b"[5~", b"b"): lambda view: view.scroll(pages=-1),
    (b"[6~", b" "): lambda view: view.scroll(pages=1),
    (b"[H", b"[1~", b"g"): lambda view: view.scroll(-_FAR),
    (b"[F", b"[4~", b"G"): lambda view: view.scroll(_FAR),
    (b"[C", b"\t"): lambda view: view.switch(1),
    (b"[D", b"[Z"): lambda view: view.switch(-1),
    (b"s",): View.reorder,
}


@contextlib.contextmanager
def _signals() -> Iterator[int]:
    """Gives a descriptor that gets a byte for each signal, so that none interrupts a drawing."""
    out, into = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(into)
    for number in (*_ENDING_SIGNALS, signal.SIGTSTP, signal.SIGWINCH):
        signal.signal(number, lambda *_: None)
    try:
        yield out
    finally:
        signal.set_wakeup_fd(-1)
        os.close(out)
        os.close(into)


@contextlib.contextmanager
def _whole_terminal(console: Console) -> Iterator[list[int]]:
    """Gives the keyboard's descriptor, if there is one."""
    with contextlib.ExitStack() as stack:
        # A terminal that has hung up has nothing to restore.
        stack.enter_context(contextlib.suppress(termios.error, OSError))
        if os.isatty(0):
            stack.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
            tty.setcbreak(0)
        stack.enter_context(console.screen())
        yield [0] if os.isatty(0) else []


def _handle_keys(view: View, typed: bytes) -> bool:
    """False to quit."""
    for found in _KEY.finditer(typed):
        key = b"[" + found[1] if found[1] else found[0]
        if key in (b"q", b"Q", b"\x04"):
            return False
        for keys, action in _KEY_ACTIONS.items():
            if key in keys:
                action(view)
    return bool(typed)


def _show(console: Console, finder: PoolFinder, view: View, interval: float, signals: int) -> int:
    """Returns the signal that ended it, or 0."""
    with _whole_terminal(console) as keyboard:
        due = 0.0
        while True:
            if time.monotonic() >= due:
                view.pools = finder.read()
                due = time.monotonic() + interval
            with console:
                console.control(Control.home())
                console.print(view.screen(), end="")
            ready = select.select([signals, *keyboard], [], [], max(due - time.monotonic(), 0))[0]
            if signals in ready and (number := os.read(signals, 1)[0]) != signal.SIGWINCH:
                return number
            if 0 in ready and not _handle_keys(view, os.read(0, 1024)):
                return 0
    return signal.SIGHUP


def _run_interactive(console: Console, finder: PoolFinder, view: View, interval: float) -> int:
    with _signals() as signals:
        while (number := _show(console, finder, view, interval, signals)) == signal.SIGTSTP:
            handler = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, handler)
    return 0 if number in (0, signal.SIGINT) else 128 + number


def main(pid: int | None, interval: float, once: bool, as_json: bool) -> int:
    # Even under FORCE_COLOR, a pipe gets plain text.
    console = Console(force_terminal=sys.stdout.isatty(), width=None if os.isatty(1) else 120)
    finder, view = PoolFinder(pid), View(console, pid)
    if console.is_terminal and not (once or as_json or console.is_dumb_terminal):
        return _run_interactive(console, finder, view, interval)
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    # The present rate takes two readings.
    if finder.read():
        time.sleep(interval)
        view.pools = finder.read()
    if as_json:
        print(json.dumps([pool.described() for pool in view.pools]))
    else:
        console.print(view.report())
    return 0
