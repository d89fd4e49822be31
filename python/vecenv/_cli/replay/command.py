"""`vecenv replay`: runs a crash record's envs again, in this one process."""

from __future__ import annotations

import faulthandler
import os
import sys
from typing import Any

from vecenv._cli.replay import format_1
from vecenv._common import bridge, crash_records, environment
from vecenv._common.pickling import dumps_for_learner, format_error
from vecenv._common.plan import WorkerSpec
from vecenv._common.processes import flush_streams
from vecenv._worker.host import EnvHost


class _RecordHost(EnvHost):
    """Keeps an env's latest exception for the person who is debugging."""

    is_reproducing = True
    error: BaseException | None = None

    def describe_error(self, error: BaseException) -> dict[str, Any] | None:
        self.error = error
        return {"type": type(error).__qualname__, "message": str(error)}


class _Format1Host(format_1.CallsFirstHost, _RecordHost):
    pass


def main(path: str, debugs: bool) -> int:
    """Returns the exit code for the process, unless the crash ends it first."""
    try:
        version, native_env, message, recipe, fields = bridge.open_record(os.fsencode(path))
    except ValueError as problem:
        print(problem, file=sys.stderr)
        return os.EX_DATAERR
    if native_env:
        program = str(bridge.BUILT / "vecenv-worker")
        flush_streams()
        os.execv(program, [program, "--replay", path])
    print(f"Reproducing: {os.fsdecode(message)}", file=sys.stderr, flush=True)
    spec, plan = WorkerSpec(*fields), crash_records.plan_of(recipe)
    sys.path += [entry for entry in recipe["path"] if entry not in sys.path]
    sys.argv = plan.argv
    if version == 1:
        format_1.provide_old_modules()
    environment.update(os.environ, plan.variables[spec.worker])
    faulthandler.enable()
    host = (_Format1Host if version == 1 else _RecordHost)(spec, plan, sys.stderr.fileno())
    is_clean, outcome = bridge.reproduce(host, dumps_for_learner)
    if host.error and not is_clean:
        print(format_error(host.error), file=sys.stderr)
    print(os.fsdecode(outcome), file=sys.stderr)
    if host.error and not is_clean and debugs:
        import pdb

        pdb.post_mortem(host.error.__traceback__)
    return 0 if is_clean else 1
