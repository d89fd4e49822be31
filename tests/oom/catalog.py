"""The cases that scenarios.py declares, and the guest in which each runs."""

from __future__ import annotations

import re
from typing import Any, Callable, NamedTuple

# The memory controller cannot leave a hierarchy that has used it, so v1 has a guest of its own.
GUESTS = {"v2": ("none", "v2"), "v1": ("v1",)}
CLOSING_MARKER = "The guest has finished."


class Case(NamedTuple):
    name: str
    cgroups: str
    api: str
    function: Callable[..., None]
    arguments: dict[str, Any]


_cases: list[Case] = []


def scenario(*cgroup_versions: str, apis: tuple[str, ...] = ("c", "python"), **arguments: Any):
    """Adds a case for each API under each version: "v2", "v1", or "none" for no cgroup at all.

    A slow case that only varies what the supervisor sees runs through C alone.
    """

    def add(function):
        title = "-".join([function.__name__, *map(str, arguments.values())])
        for cgroups in cgroup_versions:
            for api in apis:
                _cases.append(Case(f"{cgroups}/{api}/{title}", cgroups, api, function, arguments))
        return function

    return add


def cases(guest: str, only: str) -> list[Case]:
    return [case for case in _cases if case.cgroups in GUESTS[guest] and re.search(only, case.name)]
