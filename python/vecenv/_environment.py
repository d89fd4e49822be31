"""Workers' environment variables and thread limits."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, MutableMapping
from typing import Any, Optional

import threadpoolctl

# None removes a variable.
Variables = dict[str, Optional[str]]

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# With these, a library that a worker imports would take it for a rank of the learner's job.
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")


def checked(variables: Any) -> Variables:
    if variables is None:
        return {}
    if not isinstance(variables, Mapping):
        raise TypeError(f"`worker_env` must be or return a dict, not {type(variables).__name__}.")
    result: Variables = {}
    for name, value in variables.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in f"{name}{value}":
            raise ValueError(f"`worker_env` cannot set {name!r} to {value!r}.")
        result[name] = None if value is None else str(value)
    return result


def for_workers() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(_MPI_PREFIXES)}


def update(environment: MutableMapping[str, str], variables: Variables) -> None:
    """Applies the variables, and asks for one thread unless the user has chosen a number."""
    for name, value in variables.items():
        if value is None:
            environment.pop(name, None)
        else:
            environment[name] = value
    if not any(name in environment for name in _THREAD_VARIABLES):
        environment.update(dict.fromkeys(_THREAD_VARIABLES, "1"))


def adopt(base: Mapping[str, str], variables: Variables) -> None:
    """Makes this process's environment `base` with the variables applied."""
    wanted = dict(base)
    update(wanted, variables)
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    for name, value in wanted.items():
        if os.environ.get(name) != value:
            os.environ[name] = value


def thread_limits() -> dict[str, int]:
    """What the environment asks of each kind of library."""
    numbers = [os.environ.get(name, "") for name in _THREAD_VARIABLES]
    wanted = {"openmp": numbers[0], "blas": numbers[1] or numbers[2] or numbers[0]}
    return {kind: int(text) for kind, text in wanted.items() if text.isdigit() and int(text) > 0}


def limit_loaded_libraries() -> None:
    """Libraries read those variables when they load, which those of a forked process have done."""
    limits = thread_limits()
    threadpoolctl.threadpool_limits(limits)
    if "torch" in sys.modules and "openmp" in limits:
        sys.modules["torch"].set_num_threads(limits["openmp"])
