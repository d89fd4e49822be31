"""What the learner hands to its supervisor and workers."""

from __future__ import annotations

import dataclasses
import multiprocessing.spawn
import os
import subprocess
import sys
from typing import Any, NamedTuple

from vecenv._common.environment import Variables


@dataclasses.dataclass
class Plan:
    """Under fork it is inherited. Otherwise the user's objects in it are pickles, which only a
    worker loads, since loading one may import anything."""

    method: str
    factories: list[Any]
    restart_on: Any
    registrations: list[bytes]
    environment: dict[str, str]
    variables: list[Variables]
    shares_imports: bool
    entropy: int
    argv: list[str]
    authkey: bytes
    replay: bool
    secret: bytes  # from which unseeded generators get their seeds
    forked_state: Any = None  # in a crash record, NumPy's global state at the fork
    host: Any = None  # a subclass of EnvHost
    first_env: int = 0  # under a server, the place of these envs in the client's batch


class Seat(NamedTuple):
    """vecenv_worker_spec."""

    segment: int
    stacks: int
    worker: int
    num_workers: int
    first_env: int
    env_count: int
    restarts: int
    beat_period: float
    has_standbys: int
    builds_late: int


def python_command(module: str) -> list[str]:
    """Runs one of our modules' `main` in an interpreter with this one's flags and path."""
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    code = f"import sys; sys.path[:] = sys.argv[1:]; from vecenv.{module} import main; main()"
    executable = os.fsdecode(multiprocessing.spawn.get_executable())
    return [executable, *flags, "-c", code, *map(str, sys.path)]
