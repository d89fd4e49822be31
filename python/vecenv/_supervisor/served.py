"""Where the supervisor of a vecenv-server's Python env begins."""

from __future__ import annotations

import functools
import hashlib
import os
import sys
from typing import Any, NoReturn

import numpy as np

from vecenv._common import environment, named_envs, placement
from vecenv._common.plan import Plan
from vecenv._supervisor import main as supervisor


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
        environment=environment.for_workers(),
        variables=variables,
        shares_imports=len(variables) > 2 and all(own == variables[0] for own in variables),
        entropy=options["seed"],
        argv=sys.argv,
        authkey=os.urandom(32),
        replay=options["replay"],
        secret=hashlib.sha256(options["entropy"]).digest()[:8],
        accelerate=options["accelerate"],
        is_served=True,
        first_env=first,
    )


def main() -> NoReturn:
    supervisor.main(_plan)
