"""Starts and runs child processes as multiprocessing would.

Our processes are forked by C, yet an env must find what it finds under Gymnasium's AsyncVectorEnv:
a process name, an authentication key, working queues, and finalizers that run. multiprocessing has
no public way to arrange that, so its private names are used, here and nowhere else.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.process
import multiprocessing.spawn
import multiprocessing.util
import os
import subprocess
import sys
from collections.abc import Iterator
from os import _exit  # the real one, which a worker later wraps
from typing import Any, Callable, NoReturn


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def python_command(module: str) -> list[str]:
    """Runs one of our modules' `main` in an interpreter with this one's flags and path."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    code = f"import sys; sys.path[:] = sys.argv[1:]; from vecenv.{module} import main; main()"
    executable = os.fsdecode(multiprocessing.spawn.get_executable())
    return [executable, *flags, "-c", code, *map(str, sys.path)]


@contextlib.contextmanager
def as_if_spawning() -> Iterator[None]:
    """Multiprocessing lets its locks and events be pickled only for a process that it starts."""
    context: Any = multiprocessing.context
    context.set_spawning_popen(object())
    try:
        yield
    finally:
        context.set_spawning_popen(None)


class _Child(multiprocessing.process.BaseProcess):
    _start_method = None


def run_as_child(body: Callable[[], None]) -> NoReturn:
    """Runs `body` as multiprocessing runs a child's target, and exits. It is no daemon, so that
    an env may start processes of its own."""
    code = _Child(target=body, daemon=False)._bootstrap()  # type: ignore[attr-defined]
    # Since Python 3.12.4, the bootstrap leaves this to an exit handler that we have cleared.
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_streams()
    _exit(code)


def identify_as_worker(index: int, authkey: bytes) -> None:
    process: Any = multiprocessing.current_process()
    process.name, process.authkey = f"vecenv-worker-{index}", authkey
    # Some envs tell their workers apart by it.
    process._identity = (index + 1,)
    # Renews the queues, locks and proxies that came through the fork.
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
