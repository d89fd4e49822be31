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
from vecenv._worker import debugger, stack_dumps
from vecenv._worker.host import EnvHost
from vecenv._worker.logs import LogForwarder
from vecenv._worker.reporter import Reporter
from vecenv._worker.served_host import ServedHost
from vecenv._worker.warning_filters import WarningForwarder

PLAN_VARIABLE = "VECENV_PLAN_DESCRIPTOR"


def prepare_reporting(plan: Plan) -> Reporter:
    """Before any env's module is imported, so as to tell what the envs set up. If workers are
    forked it is done before that too, and so they share its pages."""
    reporter = Reporter(plan)
    debugger.install(reporter, plan.lineage.parent_pid if plan.lineage else 0)
    if plan.log_settings:
        reporter.followers += [LogForwarder(reporter), WarningForwarder(reporter)]
        reporter.take_settings(plan.log_settings)
    return reporter


def run_worker(
    spec: WorkerSpec, plan: Plan, reporter: Reporter, around_first: Callable[[], Any] | None
) -> None:
    """`around_first` gives a context manager for the first env's factory to run in.

    _learner/faults.py cuts a stack off at this function's name.
    """
    # First, so that its descriptor counts as inherited, and so is no obstacle to a standby.
    processes.identify_as_worker(spec.worker, plan.authkey, plan.lineage)
    stack_file, stack_signal = bridge.attach(tuple(spec))
    stack_dumps.install(stack_file, stack_signal)
    job_signals.restore_defaults_in_forks()
    sys.argv = plan.argv
    processes.renew_inherited_objects()
    pickling.work_for(plan.learner)
    reporter.start(spec)
    kind = ServedHost if plan.is_served else EnvHost
    host = kind(spec, plan, stack_file, around_first or contextlib.nullcontext)
    bridge.work(host, host.dumps)
    reporter.before_reply()


def main() -> NoReturn:
    """Where a worker begins under "spawn"."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    job_signals.catch()
    with open(int(os.environ.pop(PLAN_VARIABLE)), "rb") as file:
        spec, plan = pickle.load(file)
    processes.run_as_child(lambda: run_worker(spec, plan, prepare_reporting(plan), None))
