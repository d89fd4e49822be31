"""Workers' environment variables and thread limits."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, Optional

import threadpoolctl

from vecenv._common import egl_readers

# None removes a variable.
Variables = dict[str, Optional[str]]

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# With these, a library that a worker imports would take it for a rank of the learner's job.
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
# The loader and libc read these as a program starts, so a fork cannot change them.
_LOADER_PREFIXES = ("LD_", "GLIBC_TUNABLES", "MALLOC_")
# A worker's entry in `gpus`.
GPU_VARIABLE = "VECENV_GPU"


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
    egl_readers.watch_imports()


def thread_limits() -> dict[str, int]:
    """The thread counts that the environment asks for, as threadpoolctl takes them."""
    numbers = [os.environ.get(name, "") for name in _THREAD_VARIABLES]
    wanted = {"openmp": numbers[0], "blas": numbers[1] or numbers[2] or numbers[0]}
    return {kind: int(text) for kind, text in wanted.items() if text.isdigit() and int(text) > 0}


def limit_loaded_libraries() -> None:
    """Applies the thread counts to libraries that were loaded before the variables were set."""
    limits = thread_limits()
    threadpoolctl.threadpool_limits(limits)
    if "torch" in sys.modules and "openmp" in limits:
        sys.modules["torch"].set_num_threads(limits["openmp"])


def for_program(variables: Sequence[Variables]) -> dict[str, str]:
    """A supervisor's whole environment, given each worker's variables or one set for all. Those
    that differ are in the form that runtime/native/variables.c reads."""
    base = for_workers()
    update(packed := dict(base), variables[0])
    if all(own == variables[0] for own in variables):
        return packed
    names = {*_THREAD_VARIABLES}.union(*variables)
    environments = [{name: base[name] for name in names & base.keys()} for _ in variables]
    for environment, own in zip(environments, variables):
        update(environment, own)
    for name in names:
        if len({own.get(name) for own in environments}) == 1:
            continue
        if name.startswith(_LOADER_PREFIXES):
            raise ValueError(
                f"The workers of a native env are forks of one program, so {name} cannot differ "
                "between them."
            )
        packed.pop(name, None)
        for worker, environment in enumerate(environments):
            if name in environment:
                packed[f"VECENV_FOR_{worker}_{name}"] = environment[name]
    return packed
