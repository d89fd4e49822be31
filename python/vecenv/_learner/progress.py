"""A line that shows a slow start or a long task, on a terminal and nowhere else."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, Callable

_DELAY_SECONDS = 2
_ERASE = "\r\x1b[K"


def _is_in_foreground() -> bool:
    """A job in the background must not draw over the shell."""
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return (
            os.environ.get("TERM") != "dumb" and os.tcgetpgrp(sys.stderr.fileno()) == os.getpgrp()
        )
    return False


@contextlib.contextmanager
def progress_bar(done: int, total: int, is_wanted: bool) -> Iterator[Callable[[str], None]]:
    """Gives a function that counts one more as done, and sets the text after the count."""
    if not (is_wanted and _is_in_foreground()):
        yield lambda text: None
        return
    # Only here, so that `import vecenv` does not load it into every worker.
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    ) as bar:
        bar.console.show_cursor()  # or a kill would leave it hidden
        task = bar.add_task("", total=total, completed=done)
        yield lambda text: bar.update(task, advance=1, description=text)


class StartProgress:
    def __init__(self, read_counters: Callable[[], Any]) -> None:
        self._read_counters = read_counters
        self._began = time.monotonic()
        self._next = self._began + _DELAY_SECONDS
        self._is_shown = False

    def update(self) -> None:
        now = time.monotonic()
        if now < self._next or not _is_in_foreground():
            return
        self._next = now + 0.25
        if counters := self._read_counters():
            built = sum(own["env_count"] for own in counters["workers"] if own["state"] == "idle")
            news = f"{built} of {counters['num_envs']} envs are built"
        else:
            news = "waiting for the servers"
        self._is_shown = True
        print(f"{_ERASE}vecenv: {news} ({now - self._began:.0f} s)", end="", file=sys.stderr)
        sys.stderr.flush()

    def close(self) -> None:
        if self._is_shown:
            print(_ERASE, end="", file=sys.stderr, flush=True)
