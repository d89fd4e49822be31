"""Makes a new process into a worker, and hands it to the C loop."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import sys
from typing import Any, Callable, NoReturn

from vecenv._common import bridge, job_signals, pickling, processes
from vecenv._common.plan import Plan, WorkerSpec
from vecenv._worker import stack_dumps
from vecenv._worker.host import EnvHost
from vecenv._worker.served_host import ServedHost

PLAN_VARIABLE = "VECENV_PLAN_DESCRIPTOR"


def run_worker(spec: WorkerSpec, plan: Plan, around_first: Callable[[], Any] | None) -> None:
    """`around_first` gives a context manager for the first env's factory to run in.

    _learner/faults.py cuts a stack off at this function's name.
    """
    stack_file, stack_signal = bridge.attach(tuple(spec))
    stack_dumps.install(stack_file, stack_signal)
    job_signals.restore_defaults_in_forks()
    sys.argv = plan.argv
    processes.identify_as_worker(spec.worker, plan.authkey)
    pickling.work_for(plan.learner)
    kind = ServedHost if plan.is_served else EnvHost
    host = kind(spec, plan, stack_file, around_first or contextlib.nullcontext)
    bridge.work(host, host.dumps)


def main() -> NoReturn:
    """Where a worker begins under "spawn"."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    job_signals.catch()
    with open(int(os.environ.pop(PLAN_VARIABLE)), "rb") as file:
        spec, plan = pickle.load(file)
    processes.run_as_child(lambda: run_worker(spec, plan, None))
