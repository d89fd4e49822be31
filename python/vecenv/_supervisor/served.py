"""The supervisor and the workers of a vecenv-server's Python env."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from typing import Any, NoReturn

import numpy as np

from vecenv._common import environment as _environment
from vecenv._common import named_envs, placement, wire_values
from vecenv._common.plan import Plan
from vecenv._common.spaces import Description, describe_in_full
from vecenv._supervisor import main as _supervisor
from vecenv._worker.host import EnvHost, portable


def _exception_type(name: str) -> type[BaseException]:
    kind = named_envs.find(name if ":" in name else f"builtins:{name}")
    if not (isinstance(kind, type) and issubclass(kind, BaseException)):
        raise TypeError(f"--restart-on takes an exception type, which {name} is not.")
    return kind


class _ServedHost(EnvHost):
    takes_pickles = False
    dumps = staticmethod(wire_values.dumps)
    _description_of = staticmethod(wire_values.describe_error)

    def _load_restart_on(self) -> tuple[type[BaseException], ...]:
        return tuple(map(_exception_type, self._plan.restart_on))

    def _describe(self, env_in_pool: int, made: Any) -> Description:
        """In full for every env, since the server compares their spaces."""
        self._load_restart_on()
        return {
            "observation_space": describe_in_full(made.observation_space, is_action=False),
            "action_space": describe_in_full(made.action_space, is_action=True),
            "metadata": portable(made.metadata, self.dumps),
            "render_mode": made.render_mode,
        }


def _plan(options: dict[str, Any]) -> Plan:
    """The options are those that net/server/session.c writes."""
    first = options["first_env"]
    variables = placement.for_server(options.get("gpus"), options["num_workers"])
    # So that factories draw the same again on another server.
    np.random.seed(options["seed"])
    return Plan(
        # Nothing in the plan is pickled, and NumPy is loaded already.
        method="fork",
        factories=[
            functools.partial(named_envs.make, options["env"], options["options"], env)
            for env in range(first, first + options["num_envs"])
        ],
        restart_on=options["restart_on"],
        registrations=[],
        environment=_environment.for_workers(),
        variables=variables,
        shares_imports=len(variables) > 2 and all(own == variables[0] for own in variables),
        entropy=options["seed"],
        argv=sys.argv,
        authkey=os.urandom(32),
        replay=options["replay"],
        secret=hashlib.sha256(options["entropy"]).digest()[:8],
        host=_ServedHost,
        first_env=first,
    )


def main() -> NoReturn:
    _supervisor.main(_plan)
