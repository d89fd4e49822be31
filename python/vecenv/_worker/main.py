"""Makes a new process into a worker, and hands it to the C loop."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import multiprocessing.process
import multiprocessing.util
import os
import pickle
import signal
import sys
from typing import Any, Callable, NoReturn

from vecenv._common import bridge
from vecenv._common.plan import Plan, Seat
from vecenv._supervisor.shared_imports import ImportReport
from vecenv._worker.host import EnvHost, flush_streams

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

    faulthandler.enable(stack_file)
    faulthandler.register(stack_signal, stack_file)
    os._exit = exit_with_stack  # type: ignore[assignment]
    os.register_at_fork(after_in_child=stop_in_child)


def _serve(host: EnvHost) -> None:
    bridge.work(host, host.dumps)


class _Child(multiprocessing.process.BaseProcess):
    _start_method = None


def live_as_child(body: Callable[[], None]) -> NoReturn:
    """Runs `body` as multiprocessing runs a child's target, but one that may have children."""
    code = _Child(target=body, daemon=False)._bootstrap()  # type: ignore[attr-defined]
    # Since Python 3.12.4, the bootstrap leaves this to an exit handler that we have cleared.
    multiprocessing.util._exit_function()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    flush_streams()
    _exit(code)


def run(seat: Seat, plan: Plan, report: ImportReport | None) -> None:
    stack_file, stack_signal = bridge.attach(tuple(seat))
    _write_stacks_to(stack_file, stack_signal)
    sys.argv = plan.argv
    process: Any = multiprocessing.current_process()
    process.name = f"vecenv-worker-{seat.worker}"
    process.authkey = plan.authkey
    # Some envs tell their workers apart by it.
    process._identity = (seat.worker + 1,)
    # Renews the queues, locks and proxies that came through the fork.
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
    host = plan.host or EnvHost
    _serve(host(seat, plan, stack_file, report.recording if report else contextlib.nullcontext))


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with open(int(os.environ.pop(PLAN_VARIABLE)), "rb") as file:
        seat, plan = pickle.load(file)
    live_as_child(lambda: run(seat, plan, None))
