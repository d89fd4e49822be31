"""The machine's limits, and what to change about them."""

from __future__ import annotations

import contextlib
import os
import resource
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from vecenv._cli.doctor.findings import Finding, Findings
from vecenv._common import bridge
from vecenv._common.amounts import counted, size

_AMPLE_SHM = 1 << 30
_USUAL_DESCRIPTORS = 1024
_HIGH_OOM_SCORE = 500
_MIN_SAMPLE_SECONDS = 0.05  # five of the kernel's ticks


class Machine(NamedTuple):
    """The fields of vecenv_machine, in order."""

    allowed_cores: int
    usable_cores: int
    cpu_quota: float
    memory_total: int
    memory_left: int
    memory_is_limited: bool
    oom_takes_group: bool
    has_memfd: bool
    proc_is_emulated: bool


def inspect(root: str = "") -> Machine:
    return Machine(*bridge.inspect_machine(os.fsencode(root)))


def _cpu_seconds(cores: set[int]) -> tuple[float, float]:
    """Their idle time, and all of their time."""
    rows = [row for core, row in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
    # The last two fields are for guests, whose time the first two include.
    return sum(row.idle + row.iowait for row in rows), sum(sum(row[:8]) for row in rows)


def idle_cores(seconds: float) -> float | None:
    """How many of this process's cores are idle, on average, in the next `seconds`. None if that
    is too short to tell, or the kernel does not say."""
    cores = os.sched_getaffinity(0)
    with contextlib.suppress(OSError):
        idle_before, all_before = _cpu_seconds(cores)
        time.sleep(seconds)
        idle_now, all_now = _cpu_seconds(cores)
        if all_now - all_before >= _MIN_SAMPLE_SECONDS * len(cores):
            return len(cores) * (idle_now - idle_before) / (all_now - all_before)
    return None


def _cores(machine: Machine) -> Finding:
    allowed, usable, quota = machine.allowed_cores, machine.usable_cores, machine.cpu_quota
    present = os.cpu_count() or allowed
    summary = counted(allowed, "core")
    summary += f" of {present}, by this process's affinity" if allowed < present else ""
    summary += f"; a CPU quota of {quota:g}." if quota else "; no CPU quota."
    finding = Finding(
        "ok", summary, present=present, allowed=allowed, usable=usable, quota=quota or None
    )
    if 0 < quota < allowed:
        finding.status = "warning"
        finding.advice = (
            f'The quota has room for {counted(usable, "worker")}, which num_workers="auto" knows '
            "and os.cpu_count() does not. For more, raise it: --cpus in Docker, limits.cpu in "
            "Kubernetes."
        )
    return finding


def _memory(machine: Machine) -> Finding:
    total, left, is_limited = machine.memory_total, machine.memory_left, machine.memory_is_limited
    facts = {"total_bytes": total, "left_bytes": left, "is_limited": is_limited}
    if not total:
        return Finding(
            "unknown",
            "Neither /proc/meminfo nor a cgroup's limit can be read.",
            "Set memory_limit, since memory_check can see nothing here.",
            **dict.fromkeys(facts),
        )
    whole = "that the container allows" if is_limited else "in the machine, swap included"
    finding = Finding("ok", f"{size(left)} left of {size(total)} {whole}.", **facts)
    if left < total / 4:
        finding.status = "warning"
        finding.advice = (
            "Raise the limit (--memory in Docker, limits.memory in Kubernetes), or end what holds "
            "the rest."
            if is_limited
            else "End what holds the rest, or pack envs with num_workers."
        )
    return finding


def _shared_memory(machine: Machine, root: str) -> Finding:
    try:
        space = os.statvfs(f"{root}/dev/shm")
        total, free = space.f_blocks * space.f_frsize, space.f_bavail * space.f_frsize
        # A tmpfs that was mounted with size=0 has no limit, and counts no blocks.
        summary = f"{size(free)} free of {size(total)}." if total else "It has no limit."
        is_small = total > 0 and free < _AMPLE_SHM
    except OSError as error:
        total = free = 0
        summary, is_small = f"It cannot be read: {error.strerror}.", True
    finding = Finding("ok", summary, total_bytes=total or None, free_bytes=free if total else None)
    finding.facts["is_used"] = not machine.has_memfd
    remedy = "--shm-size in Docker, or an emptyDir with medium: Memory in Kubernetes"
    if machine.has_memfd:
        finding.summary += " It does not limit vecenv, whose shared memory is a memfd."
        if is_small:
            finding.advice = f"Only if PyTorch's DataLoader or Ray needs more: {remedy}."
    else:
        finding.summary += " No memfd can be made here, so each pool's batches must fit in it."
        if is_small:
            finding.status, finding.advice = "warning", f"For image envs, enlarge it: {remedy}."
    return finding


def _descriptors() -> Finding:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    summary = f"{soft:,} for each process. A pool takes a few, however many workers it has."
    finding = Finding("ok", summary, limit=soft, hard_limit=hard)
    if soft < _USUAL_DESCRIPTORS:
        how = f"`ulimit -n {hard}`" if hard > soft else "--ulimit nofile in Docker, or limits.conf"
        finding.status = "warning"
        finding.advice = f"Packed envs share one limit. If they open files, raise it with {how}."
    return finding


def _oom_score(root: str) -> int:
    with contextlib.suppress(OSError):
        return int(Path(f"{root}/proc/self/oom_score_adj").read_text())
    return 0


def _oom_group(machine: Machine, root: str) -> Finding:
    if machine.proc_is_emulated:
        return Finding(
            "unknown",
            "This is a sandbox such as gVisor, which shows neither OOM kills nor brief use of the "
            "processor.",
            "Set memory_limit, and step_timeout, since idle_timeout ends no worker here.",
            is_on=None,
        )
    if not machine.oom_takes_group and (score := _oom_score(root)) >= _HIGH_OOM_SCORE:
        return Finding(
            "warning",
            f"Off, but with an oom_score_adj of {score}, an OOM kill may take a large learner "
            "before any worker.",
            "Leave memory_check on, so that a leaking worker is ended first. In Kubernetes, a "
            "larger requests.memory lowers the score.",
            is_on=False,
        )
    if not machine.oom_takes_group:
        return Finding("ok", "Off: an OOM kill takes one process, a worker first.", is_on=False)
    return Finding(
        "warning",
        "On (memory.oom.group): an OOM kill takes the learner along with the workers.",
        "Leave memory_check on and set memory_limit, so that workers are recycled in time. In "
        "Kubernetes, the kubelet's singleProcessOOMKill turns it off.",
        is_on=True,
    )


def check(machine: Machine, root: str = "") -> Findings:
    return {
        "cores": _cores(machine),
        "memory": _memory(machine),
        "dev_shm": _shared_memory(machine, root),
        "descriptors": _descriptors(),
        "oom_group": _oom_group(machine, root),
    }
