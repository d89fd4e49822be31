"""Workers' environment variables and thread limits."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any, Optional

import threadpoolctl

# None removes a variable.
Variables = dict[str, Optional[str]]

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# With these, a library that a worker imports would take it for a rank of the learner's job.
_MPI_PREFIXES = ("OMPI_", "PMI_", "PMIX_")
# These are read as a program starts.
_LOADER_PREFIXES = ("LD_", "GLIBC_TUNABLES", "MALLOC_")
# A worker's entry in `gpus`.
GPU_VARIABLE = "VECENV_GPU"
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|alloc_failed|MemoryAllocation", re.IGNORECASE)
_CUDA_LIBRARY = re.compile(r"cu(da|py|blas|dnn|fft|solver)|gpu|jax|xla", re.IGNORECASE)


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


def name_the_gpu(error: BaseException) -> None:
    """In a worker. CUDA libraries call its GPU "GPU 0", whichever that is."""
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    texts = [part for part in error.args if isinstance(part, str)]
    clues = " ".join([type(error).__module__, type(error).__name__, *texts])
    if not (mask and _OUT_OF_MEMORY.search(clues) and _CUDA_LIBRARY.search(clues)):
        return
    gpu = os.environ.get(GPU_VARIABLE)
    remark = (
        f"This worker runs on the learner's GPU {gpu} (CUDA_VISIBLE_DEVICES={mask}), which it "
        "knows as GPU 0."
        if gpu
        else f"This worker counts its GPUs within CUDA_VISIBLE_DEVICES={mask}."
    )
    with contextlib.suppress(Exception):
        if len(error.args) == len(texts) == 1 and remark not in texts[0]:
            error.args = (f"{texts[0]}\n{remark}",)
        notes = getattr(error, "__notes__", [])
        if remark not in str(error) and remark not in notes:
            error.__notes__ = [*notes, remark]
