"""Makes a new process into a worker, and hands it to the C loop."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import multiprocessing.process
import os
import pickle
import signal
import sys
from typing import NoReturn

from vecenv import _bridge
from vecenv._host import EnvHost, flush_streams
from vecenv._pickling import dumps_for_learner
from vecenv._plan import Plan, Seat
from vecenv._shared_imports import ImportReport

PLAN_VARIABLE = "VECENV_PLAN_DESCRIPTOR"

_exit = os._exit


def _write_stacks_to(stack_file: int, stack_signal: int) -> None:
    def exit_with_stack(code: int) -> NoReturn:
        faulthandler.dump_traceback(stack_file)
        _exit(code)

    def stop_in_child() -> None:
        faulthandler.disable()
        faulthandler.unregister(stack_signal)
        os._exit = _exit

    signal.signal(stack_signal, signal.SIG_IGN)
    faulthandler.enable(stack_file)
    faulthandler.register(stack_signal, stack_file)
    os._exit = exit_with_stack  # type: ignore[assignment]
    os.register_at_fork(after_in_child=stop_in_child)


def _serve(host: EnvHost) -> None:
    _bridge.work(host, dumps_for_learner)


class _WorkerProcess(multiprocessing.process.BaseProcess):
    """Never started, only entered: its bootstrap renews the queues and locks that came through
    the fork, and at the end flushes and joins, as in any child of multiprocessing."""

    _start_method = None


def run(seat: Seat, plan: Plan, report: ImportReport | None) -> NoReturn:
    stack_file, stack_signal = _bridge.attach(tuple(seat))
    _write_stacks_to(stack_file, stack_signal)
    sys.argv = plan.argv
    host = EnvHost(seat, plan, stack_file, report.recording if report else contextlib.nullcontext)
    process = _WorkerProcess(
        target=_serve, args=(host,), name=f"vecenv-worker-{seat.worker}", daemon=False
    )
    process.authkey = plan.authkey
    # Some envs tell their workers apart by it.
    process._identity = (*process._identity[:-1], seat.worker + 1)  # type: ignore[has-type]
    code = process._bootstrap()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_streams()
    _exit(code)


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open(int(os.environ.pop(PLAN_VARIABLE)), "rb") as file:
        seat, plan = pickle.load(file)
    run(seat, plan, None)
