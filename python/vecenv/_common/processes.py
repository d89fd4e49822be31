"""Starts and runs child processes as multiprocessing would.

Our processes are forked by C, yet an env must find what it finds under Gymnasium's AsyncVectorEnv:
its name and its parent, a start method, a key, working queues, and finalizers that run.
multiprocessing has no public way to arrange that, so its private names are used, here and nowhere
else.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.process
import multiprocessing.reduction
import multiprocessing.spawn
import multiprocessing.util
import os
import pickle
import select
import subprocess
import sys
import types
from collections.abc import Iterator
from os import _exit  # the real one, which a worker later wraps
from typing import Any, Callable, NamedTuple, NoReturn

import cloudpickle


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
    # What Gymnasium's worker would say. multiprocessing would refuse a real daemon any children.
    daemon = False


def run_as_child(body: Callable[[], None]) -> NoReturn:
    """Runs `body` as multiprocessing runs a child's target, and exits. It is no daemon, so that
    an env may start processes of its own."""
    child: Any = _Child(target=body)
    child._config["daemon"] = False
    code = child._bootstrap()
    # Since Python 3.12.4, the bootstrap leaves this to an exit handler that we have cleared.
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_streams()
    _exit(code)


class Lineage(NamedTuple):
    """What a pool's workers would be, had multiprocessing started them from the learner."""

    class_name: str  # the vector env's
    is_daemon: bool
    start_method: str
    parent_name: str
    parent_pid: int
    identities: list[tuple[int, ...]]


def new_lineage(class_name: str, is_daemon: bool, start_method: str, count: int) -> Lineage:
    """Envs choose ports and seeds by their identity, so no other child may be given the same."""
    learner: Any = multiprocessing.current_process()
    counter = multiprocessing.process._process_counter  # type: ignore[attr-defined]
    identities = [(*learner._identity, next(counter)) for _ in range(count)]
    return Lineage(class_name, is_daemon, start_method, learner.name, os.getpid(), identities)


def _copy_definitions(pickler: Any, value: Any) -> Any:
    """The learner's script does not run in a worker, so its children cannot find it by name."""
    is_definition = isinstance(value, (type, types.FunctionType))
    if is_definition and (value.__module__ == "__main__" or "<" in value.__qualname__):
        return pickle.loads, (cloudpickle.dumps(value),)
    return NotImplemented


# Never readable, as the sentinel of a parent that is alive. No worker outlives its learner.
_learner_sentinel: select.epoll | None = None


def identify_as_worker(index: int, authkey: bytes, lineage: Lineage | None) -> None:
    global _learner_sentinel
    process: Any = multiprocessing.current_process()
    parent: Any = multiprocessing.parent_process()
    _learner_sentinel = select.epoll()
    process.name, process.authkey = f"vecenv-worker-{index}", authkey
    process._identity, parent._sentinel = (index + 1,), _learner_sentinel.fileno()
    if lineage:
        process.name = f"Worker<{lineage.class_name}>-{index}"
        process._identity, process.daemon = lineage.identities[index], lineage.is_daemon
        parent._name = process._parent_name = lineage.parent_name
        parent._pid = process._parent_pid = lineage.parent_pid
        multiprocessing.set_start_method(lineage.start_method, force=True)
        if lineage.start_method != "fork":
            pickler: Any = multiprocessing.reduction.ForkingPickler
            pickler.reducer_override = _copy_definitions


def renew_inherited_objects() -> None:
    """The queues, locks and proxies that came through the fork."""
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
