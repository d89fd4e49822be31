"""The supervisor process of a pool of Python envs. Its loop is in C."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import gc
import os
import pickle
import signal
import tempfile
from typing import Any, Callable, NoReturn

from vecenv._common import bridge, environment, job_signals
from vecenv._common.plan import Plan, WorkerSpec
from vecenv._common.processes import flush_streams, python_command, run_as_child
from vecenv._supervisor.shared_imports import ImportReport
from vecenv._worker.main import PLAN_VARIABLE, prepare_reporting, run_worker
from vecenv._worker.warm_up import warm_up_generators, warm_up_libraries

# Makes the plan from the options that C hands to the supervisor.
PlanMaker = Callable[[dict[str, Any]], Plan]


def _prepare_for_forking() -> None:
    # Else each worker's first full collection would copy every page that holds an object.
    gc.freeze()
    atexit._clear()
    flush_streams()


class _Hooks:
    """What the C loop calls, as vecenv_supervisor_hooks."""

    def __init__(self, make_plan: PlanMaker) -> None:
        self._make_plan = make_plan

    def prepare(self, options: dict[str, Any]) -> bool:
        self.plan: Plan = self._make_plan(options)
        self.report = ImportReport() if self.plan.shares_imports else None
        environment.adopt(self.plan.environment, self.plan.variables[0])
        if self.plan.method == "fork":
            environment.limit_loaded_libraries()
        warm_up_generators(self.plan)
        self.reporter = prepare_reporting(self.plan)
        _prepare_for_forking()
        return True

    def may_start_rest(self) -> bool:
        if self.report and self.report.import_if_written():
            self.report = None
            warm_up_libraries()
            _prepare_for_forking()
        return self.report is None


def _exec_worker(spec: WorkerSpec, plan: Plan) -> NoReturn:
    own = range(spec.first_env, spec.first_env + spec.env_count)
    factories = [factory if env in own else None for env, factory in enumerate(plan.factories)]
    with tempfile.TemporaryFile() as file:
        pickle.dump((spec, dataclasses.replace(plan, factories=factories)), file)
        file.seek(0)
        for descriptor in (file.fileno(), spec.segment, spec.stacks, plan.reports):
            if descriptor is not None:
                os.set_inheritable(descriptor, True)
        environment.adopt(plan.environment, plan.variables[spec.worker])
        os.environ[PLAN_VARIABLE] = str(file.fileno())
        command = python_command("_worker.main")
        os.execv(command[0], command)


def _supervise(descriptors: tuple[int, ...], make_plan: PlanMaker) -> None:
    """Returns only in a worker, once it has closed its envs."""
    job_signals.catch()
    hooks = _Hooks(make_plan)
    fields = bridge.supervise(descriptors, hooks)
    if fields is None:
        os._exit(0)
    spec, plan = WorkerSpec(*fields), hooks.plan
    if plan.method == "spawn":
        _exec_worker(spec, plan)
    if plan.variables[spec.worker] != plan.variables[0]:
        limits = environment.thread_limits()
        environment.adopt(plan.environment, plan.variables[spec.worker])
        if environment.thread_limits() != limits:
            environment.limit_loaded_libraries()
    run_worker(spec, plan, hooks.reporter, hooks.report.recording if hooks.report else None)


def run_forked(descriptors: tuple[int, ...], plan: Plan) -> NoReturn:
    # Objects inherited from the learner must not be collected, or finalized, here.
    gc.freeze()
    _forget_signal_handlers()
    run_as_child(lambda: _supervise(descriptors, lambda _: plan))


def _forget_signal_handlers() -> None:
    """A handler that saves the learner's checkpoint, say, must not run in a worker."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        with contextlib.suppress(OSError, ValueError):
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)


def main(make_plan: PlanMaker = lambda options: pickle.loads(options["plan"])) -> NoReturn:
    """Where a supervisor begins that is a program, and not a fork of the learner."""
    _forget_signal_handlers()
    run_as_child(lambda: _supervise((), make_plan))
