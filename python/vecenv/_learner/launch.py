"""A pool's `context` says how its supervisor and its workers start.

| `context` | The supervisor is | A worker is |
|---|---|---|
| `"fork"` | a fork of the learner, made once | a fork of the supervisor |
| `"forkserver"` | a clean interpreter | a fork of the supervisor |
| `"spawn"` | a clean interpreter | a clean interpreter |

None follows Python's default start method, but is never a fork if `gpus` is given. Without a fork,
factories travel by cloudpickle, along with `sys.path` and the envs that you registered. A factory
that holds a pipe, a queue or shared memory needs "fork". In every context:

- No env is built in the learner, and its main module does not run again.
- Workers get one BLAS and OpenMP thread, unless `OMP_NUM_THREADS`, `OPENBLAS_NUM_THREADS` or
  `MKL_NUM_THREADS` is set. Variables that begin with `OMPI_`, `PMI_` or `PMIX_` are removed.
- `worker_env` is set before a worker's factories run. It is set before NumPy and Gymnasium are
  imported only under "spawn", or as a dict under "forkserver".
- Unless its factories called `np.random.seed`, a worker then gets its own global NumPy stream. That
  follows from the learner's, which does not advance.
- Workers have no standard input, and get neither Ctrl-C nor the learner's signal handlers. Their
  breakpoints, log records and warnings go to the learner.

With `num_workers=0` there is no worker, and none of this applies: the envs are the learner's own.

In `ps`, a worker's title is `vecenv-worker 0 of pid 4100, envs 0 to 31`, with the learner's pid.
The others are `vecenv-super`, `vecenv-standby` and, during a replay, `vecenv-guard`. A kernel
without `CONFIG_CHECKPOINT_RESTORE` shows only those short names.
"""

from __future__ import annotations

import dataclasses
import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import types
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Callable, Optional, Union

import cloudpickle

from vecenv._common import (
    bridge,
    crash_records,
    environment,
    line_coverage,
    placement,
    registrations,
    reports,
)
from vecenv._common.environment import Variables
from vecenv._common.options import Settings
from vecenv._common.pickling import learner_id
from vecenv._common.plan import Plan, learner_entropy
from vecenv._common.processes import as_if_spawning, flush_streams, new_lineage, python_command
from vecenv._learner import own_pool
from vecenv._learner.faults import threads_left_by_fork
from vecenv._learner.pool import Pool
from vecenv._learner.reports import Reports
from vecenv._supervisor import main as supervisor

WorkerEnv = Optional[Union[Mapping[str, Any], Callable[[int], Mapping[str, Any]]]]


@dataclasses.dataclass
class NativeEnvs(Sequence[Any]):
    """Takes the place of `env_fns` for a native env, which has no Python factories."""

    name: str
    options: dict[str, Any]
    num_envs: int

    def __len__(self) -> int:
        return self.num_envs

    def __getitem__(self, index: Any) -> Any:
        raise TypeError("Native envs have no Python factories.")


def _start_method(context: Any) -> str:
    if context is None:
        chosen = multiprocessing.get_start_method(allow_none=True)
        return chosen or multiprocessing.get_all_start_methods()[0]
    return str(multiprocessing.get_context(context).get_start_method())


class _FactoryPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        # It would be pickled as its descriptor's number, which is something else in a worker.
        if isinstance(obj, multiprocessing.connection.Connection):
            raise TypeError('A factory that holds a pipe or a queue needs context="fork".')
        # cloudpickle drops the file's name, by which pdb, coverage.py and tracebacks find a line.
        if isinstance(obj, types.CodeType):
            make, fields = self.dispatch_table[types.CodeType](obj)
            return make, tuple(obj.co_filename if f == "<dynamic-code>" else f for f in fields)
        reduced = super().reducer_override(obj)
        # cloudpickle's copy of a class lacks what its base has too, but a subclass must say these
        # again.
        if isinstance(obj, type) and isinstance(reduced, tuple) and len(reduced) > 2:
            names = vars(obj).keys() & {"vecenv_complete", "vecenv_mid_episode"}
            reduced[2][0].update({name: vars(obj)[name] for name in names})
        return reduced


def check_factories(env_fns: Sequence[Any]) -> None:
    for index, factory in enumerate(env_fns):
        if not callable(factory):
            raise TypeError(f"`env_fns[{index}]` must be a function that makes an env: {factory!r}")


def pickled_factories(env_fns: Sequence[Any]) -> list[bytes]:
    by_identity: dict[int, bytes] = {}
    factories = list(env_fns)
    with as_if_spawning():
        for factory in factories:
            if id(factory) not in by_identity:
                file = io.BytesIO()
                _FactoryPickler(file).dump(factory)
                by_identity[id(factory)] = file.getvalue()
    return [by_identity[id(factory)] for factory in factories]


def _recipe(plan: Plan) -> dict[str, Any]:
    if plan.method != "fork":
        return crash_records.recipe_of(plan, plan.factories, plan.registrations)
    try:
        factories = pickled_factories(plan.factories)
    except Exception as error:
        raise TypeError(f"`crash_dir` needs factories that can be pickled: {error}") from error
    return crash_records.recipe_of(plan, factories, registrations.pickled())


def _each_workers_variables(worker_env: WorkerEnv, num_workers: int) -> list[Variables]:
    if callable(worker_env):
        return [environment.checked(worker_env(index)) for index in range(num_workers)]
    return [environment.checked(worker_env)] * num_workers


def launch_program(pool: Pool, command: list[str], *variables: Variables) -> Pool:
    """Runs `command` as the supervisor; if it is empty, vecenv-worker.

    `variables` is one set for the whole program, or one for each native worker.
    """
    merged = environment.for_program(variables)
    entries = [os.fsencode(f"{name}={value}") for name, value in merged.items()]
    pool.check(bridge.launch_program(pool.handle, list(map(os.fsencode, command)), entries))
    return pool


def _launch_fork(pool: Pool, plan: Plan) -> Pool:
    flush_streams()
    pool.faults.hang_hint = threads_left_by_fork()
    learner = os.getpid()
    try:
        outcome = bridge.launch_fork(pool.handle)
        if os.getpid() != learner:
            supervisor.run_forked(outcome, plan)
    finally:
        # Whatever happens, the child must not go on to run the learner's code.
        if os.getpid() != learner:
            os._exit(1)
    pool.check(outcome)
    return pool


def launch(settings: Settings, env_fns: Sequence[Any], class_name: str, daemon: bool) -> Pool:
    """Returns a pool whose start is under way. The last two are for what its workers are called."""
    context, gpus, restart_on = settings["context"], settings["gpus"], settings["restart_on"]
    method = _start_method(context)
    if settings["num_workers"] == 0:
        own_pool.check_settings(settings)
        check_factories(env_fns)
        return own_pool.OwnPool(settings, list(env_fns))
    variables = _each_workers_variables(settings["worker_env"], settings["num_workers"])
    variables = variables if gpus is None else placement.place(gpus, variables)
    if isinstance(env_fns, NativeEnvs):
        return launch_program(Pool(settings, env_fns.options), [], *variables)

    lineage = new_lineage(class_name, bool(daemon), method, settings["num_workers"])
    method = method if gpus is None else placement.start_method(context, method)
    common = variables[0] if all(own == variables[0] for own in variables) else None
    check_factories(env_fns)
    plan = Plan(
        method=method,
        factories=list(env_fns) if method == "fork" else pickled_factories(env_fns),
        restart_on=restart_on if method == "fork" else cloudpickle.dumps(restart_on),
        registrations=[] if method == "fork" else registrations.pickled(),
        environment=environment.for_workers(),
        variables=variables,
        # The first worker keeps its own copy of the imports, so two workers would gain nothing.
        shares_imports=method != "spawn" and common is not None and settings["num_workers"] > 2,
        entropy=learner_entropy(),
        argv=list(sys.argv),
        authkey=bytes(multiprocessing.current_process().authkey),
        replay=settings["replay"],
        secret=os.urandom(8),
        accelerate=settings["accelerate"],
        learner=learner_id(),
        lineage=lineage,
        reports=reports.PROGRAM_DESCRIPTOR,
        log_settings=reports.packed_settings(list(warnings.filters)),
        coverage=line_coverage.worker_config(),
    )
    recipe = _recipe(plan) if settings["crash_dir"] else None
    if method == "fork":
        pool = Pool(settings, {}, recipe)
        pool.lifetime.reports = Reports(pool.handle)
        plan.reports = pool.lifetime.reports.descriptor
        return _launch_fork(pool, plan)
    pool = Pool(settings, {"plan": pickle.dumps(plan)}, recipe)
    pool.lifetime.reports = Reports(pool.handle)
    return launch_program(pool, python_command("_supervisor.main"), common or {})
