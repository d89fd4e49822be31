"""Whether `device=` and `gpus=` would work here. No context is made."""

from __future__ import annotations

import multiprocessing
import os
from multiprocessing.connection import Connection
from typing import Any

from vecenv._cli.doctor.findings import Finding
from vecenv._common import bridge, gpu_probe
from vecenv._common.amounts import counted
from vecenv._learner.device import packaged_runtimes

_FACTS = ("has_driver", "gpus", "driver_version", "has_egl")
# Seconds. poll() overflows at 25 days.
_LONGEST_WAIT = 86400


def _ask(answer: Connection) -> None:
    # A driver may print.
    os.dup2(2, 1)
    count, version, problem = bridge.inspect_gpus(packaged_runtimes())
    answer.send((gpu_probe.probe(), count, version, problem.decode(errors="replace")))


def _ask_elsewhere(timeout: float) -> Any:
    """In a child, since the forked workers of a process that has started CUDA cannot use it."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=_ask, args=(writer,))
    with reader:
        with writer:
            process.start()
        try:
            if not reader.poll(timeout):
                raise TimeoutError
            return reader.recv()
        finally:
            process.kill()
            process.join(timeout)


def check(timeout: float) -> Finding:
    timeout = min(timeout, _LONGEST_WAIT)
    try:
        driver, count, version, problem = _ask_elsewhere(timeout)
    except (TimeoutError, EOFError) as error:
        is_late = isinstance(error, TimeoutError)
        outcome = f"did not answer in {timeout:g} s" if is_late else "crashed when it was asked"
        advice = "Check that nvidia-smi works."
        return Finding("problem", f"The driver {outcome}.", advice, **dict.fromkeys(_FACTS))
    release = f"{version // 1000}.{version % 1000 // 10}" if version else None
    values = driver["has_driver"], None if problem else count, release, driver.get("has_egl")
    facts = dict(zip(_FACTS, values))
    if not driver["has_driver"]:
        summary = "No NVIDIA driver. Only device= and gpus= need one."
        return Finding("ok", summary, **facts)
    if problem:
        return Finding("warning", f'device="cuda" will not work: {problem.rstrip(".")}.', **facts)
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    summary = counted(count, "GPU") + ("" if mask is None else f" in CUDA_VISIBLE_DEVICES={mask}")
    summary += f"; the driver runs CUDA {release}."
    if driver.get("has_egl"):
        return Finding("ok", f"{summary} EGL sees NVIDIA's devices.", **facts)
    advice = (
        "Only if envs are to render on a GPU: install libEGL and the driver's graphics libraries "
        "(NVIDIA_DRIVER_CAPABILITIES=all in a container)."
    )
    return Finding("ok", f"{summary} EGL sees none of them.", advice, **facts)
