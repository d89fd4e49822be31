"""A crash record's recipe: what it takes to build the envs again. C stores it, and the rest."""

from __future__ import annotations

import os
import sys
from typing import Any

import numpy as np

from vecenv._common.plan import Plan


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


def plan_of(recipe: dict[str, Any]) -> Plan:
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
