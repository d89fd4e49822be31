"""The Python side of crash records: what goes in to build the envs again, and running one."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import os
import sys
from typing import Any

import numpy as np

from vecenv._common import bridge
from vecenv._common import environment as _environment
from vecenv._common.pickling import dumps_for_learner, format_error
from vecenv._common.plan import Plan, Seat
from vecenv._worker.host import EnvHost, flush_streams, is_replaying

# The modules that the pickles in a record of format 1 may name, and where they are now.
_MOVED = {
    "vecenv._dialects": "vecenv._worker.api_adapters",
    "vecenv._make": "vecenv._learner.make",
    "vecenv._pickling": "vecenv._common.pickling",
}


def recipe_of(plan: Plan, factories: list[bytes], registrations: list[bytes]) -> dict[str, Any]:
    """Plain values only, since later releases must read them."""
    distinct = {factory: index for index, factory in enumerate(dict.fromkeys(factories))}
    return {
        "factories": list(distinct),
        "factory_of_env": [distinct[factory] for factory in factories],
        "registrations": registrations,
        "variables": plan.variables,
        "entropy": plan.entropy,
        "secret": plan.secret,
        "forked_state": np.random.get_state() if plan.method == "fork" else None,
        "argv": plan.argv,
        "path": [os.path.abspath(entry) for entry in sys.path],
    }


def _plan_of(recipe: dict[str, Any]) -> Plan:
    return Plan(
        method="spawn",
        factories=[recipe["factories"][index] for index in recipe["factory_of_env"]],
        restart_on=None,
        registrations=recipe["registrations"],
        environment={},
        variables=recipe["variables"],
        shares_imports=False,
        entropy=recipe["entropy"],
        argv=recipe["argv"],
        authkey=b"",
        replay=True,
        secret=recipe["secret"],
        forked_state=recipe["forked_state"],
    )


class _LoneHost(EnvHost):
    """Keeps an env's latest exception for the person who is debugging."""

    is_alone = True
    error: BaseException | None = None
    _restored: frozenset[int] = frozenset()

    def restore(self, env: int, state: Any, only_wrappers: bool, may_warm_up: bool) -> list[bytes]:
        self._restored |= {env}
        return super().restore(env, state, only_wrappers, may_warm_up)

    def call(self, env: int, method: Any, arguments: Any) -> Any:
        """A record of format 1 has old calls run before its checkpoints are restored."""
        if env not in self._restored and is_replaying():
            self._checkpoints[env].begin_restore()
            with contextlib.suppress(Exception):
                return super().call(env, method, arguments)
            # It may need a simulator that the first reset builds.
            self._envs[env].unwrapped.reset()
        return super().call(env, method, arguments)

    def describe_error(self, error: BaseException) -> dict[str, Any] | None:
        self.error = error
        return {"type": type(error).__qualname__, "message": str(error)}


def reproduce(path: str, debugs: bool) -> int:
    """Returns the exit code for the process, unless the crash ends it first."""
    try:
        env, message, recipe, fields = bridge.open_record(os.fsencode(path))
    except ValueError as problem:
        print(problem, file=sys.stderr)
        return os.EX_DATAERR
    if env:
        program = str(bridge.BUILT / "vecenv-worker")
        flush_streams()
        os.execv(program, [program, "--replay", path])
    print(f"Reproducing: {os.fsdecode(message)}", file=sys.stderr, flush=True)
    seat, plan = Seat(*fields), _plan_of(recipe)
    sys.path += [entry for entry in recipe["path"] if entry not in sys.path]
    sys.argv = plan.argv
    sys.modules.update({old: importlib.import_module(new) for old, new in _MOVED.items()})
    _environment.update(os.environ, plan.variables[seat.worker])
    faulthandler.enable()
    host = _LoneHost(seat, plan, sys.stderr.fileno())
    is_uneventful, outcome = bridge.reproduce(host, dumps_for_learner)
    if host.error and not is_uneventful:
        print(format_error(host.error), file=sys.stderr)
    print(os.fsdecode(outcome), file=sys.stderr)
    if host.error and not is_uneventful and debugs:
        import pdb

        pdb.post_mortem(host.error.__traceback__)
    return 0 if is_uneventful else 1
