"""What a worker's death will cost, from the faults of workers that are killed on purpose."""

from __future__ import annotations

import re
import threading
from typing import Any

import gymnasium

from vecenv._cli.doctor.failures import cause_of
from vecenv._cli.doctor.findings import Finding, Findings, Status
from vecenv._cli.doctor.runs import Death, Run, Script, difference, kill_last_worker
from vecenv._common.amounts import counted
from vecenv._common.errors import FaultError
from vecenv._learner.vector_env import AsyncVectorEnv

NAMES = ("replay", "standby", "long_run", "recycling")

_SOURCES = {
    "standby": "a standby",
    "repeat": "its factory and every command since",
    "checkpoint": "a checkpoint",
}
_LOSS = re.compile(r"Restarted; .*?: env \d+ (.*?)\.(?= [A-Z\d]|$)")
_OPTED_OUT = "does not allow replay"
_OBSTACLE = re.compile(r"There was no standby, since (.*?)(, and a checkpoint |\.( [A-Z]|$))")
_REMEDY = re.compile(r"(To be exact|To keep an attribute|If it may do that again).*?\.(?= |$)")
_COMPLETE = (
    "This matters only if it leaks. To be exact, keep all state in attributes or `vecenv_save`, "
    "and set `vecenv_complete = True` on the env and its wrappers. Give a plug-in save and "
    "restore."
)
_OUTSIDE = "Look for state outside its process, and for a `vecenv_complete` that is not true."


def _found(pattern: re.Pattern[str], fault: FaultError | None, group: int = 1) -> str:
    match = fault and pattern.search(fault.args[0])
    return match[group] if match else ""


def _judge(run: Run, undisturbed: Run | None) -> Finding:
    fault = run.fault
    if fault is None:
        return Finding("unknown", "The worker was replaced before it was killed.", is_exact=None)
    facts: dict[str, Any] = {
        "is_exact": fault.exact,
        "recovery": fault.recovery,
        "source": fault.source,
        "lost_state": list(fault.lost_state),
        "steps_compared": fault.steps_compared,
    }
    remedy = _found(_REMEDY, fault, 0)
    lacks = f" Not restored: {', '.join(fault.lost_state)}." if fault.lost_state else ""
    if fault.recovery != "replayed":
        loss = _found(_LOSS, fault) or "could not be replayed"
        if undisturbed is None and loss.startswith("gave another"):
            remedy = "Make it deterministic first."
        status: Status = "warning" if loss == _OPTED_OUT else "problem"
        return Finding(status, f"A death truncates the episode: it {loss}.{lacks}", remedy, **facts)
    origin = f"The replacement came from {_SOURCES[fault.source or '']}"
    matched = f"{origin}, and matched {counted(fault.steps_compared, 'step')}"
    differs = undisturbed and difference(undisturbed, run)
    if differs:
        summary = f"Not exact. {matched}, yet against an undisturbed run, {differs}.{lacks}"
        advice = f"The fault says exact. {_OUTSIDE}" if fault.exact else remedy
        return Finding("problem", summary, advice, **{**facts, "is_exact": False})
    if not fault.exact:
        return Finding("warning", f"Not known to be exact. {matched}.{lacks}", remedy, **facts)
    if undisturbed is None:
        summary = f"{matched}. What followed cannot be compared, since no two runs are the same."
        return Finding("unknown", summary, **{**facts, "is_exact": None})
    return Finding("ok", f"Exact. {matched}. The run was the same as an undisturbed one.", **facts)


def _standby(script: Script, num_workers: int, late: Run) -> Finding:
    if late.fault and late.fault.source == "standby":
        return Finding("ok", "Nothing rules one out, while memory is spare.", obstacle=None)
    # Only the message of an inexact fault says why.
    obstacle = _found(_OBSTACLE, late.fault) or _found(
        _OBSTACLE, script.run(num_workers, death=Death.BEYOND_JOURNAL).fault
    )
    if not obstacle:
        return Finding("unknown", "Its faults do not say why it has none.", obstacle=None)
    return Finding("warning", f"Its worker has none, since {obstacle}.", obstacle=obstacle)


def _recycling(script: Script, num_workers: int, late: Run, undisturbed: Run | None) -> Finding:
    """A recycled worker comes from a checkpoint, as does one that dies late with no standby."""
    # A standby that was being made may escape the kill.
    for _ in range(3):
        if late.fault and late.fault.source == "standby":
            late = script.run(num_workers, death=Death.LATE_WITH_STANDBY)
    finding = _judge(late, undisturbed)
    if finding.facts.get("source") != "checkpoint" or _found(_LOSS, late.fault) == _OPTED_OUT:
        return Finding("unknown", "Not checked: it was not replayed from a checkpoint.")
    if finding.status in ("warning", "problem"):
        finding.status = "warning"
        finding.advice = finding.advice if late.fault and late.fault.exact else _COMPLETE
    return finding


def check(script: Script, num_workers: int, undisturbed: Run | None) -> Findings:
    """`undisturbed` is None for an env that does not repeat itself."""
    found: Findings = {}
    try:
        found["replay"] = _judge(script.run(num_workers, death=Death.EARLY), undisturbed)
        late = script.run(num_workers, death=Death.LATE)
        found["standby"] = _standby(script, num_workers, late)
        found["long_run"] = _judge(late, undisturbed)
        found["recycling"] = _recycling(script, num_workers, late, undisturbed)
    except Exception as error:
        summary = f"The run in which a worker was killed failed. {cause_of(error)}"
        advice = "A replacement must be able to build the env, though the old one was not closed."
        evidence = script.subject.evidence(error)
        failed = next(name for name in NAMES if name not in found)
        found[failed] = Finding("problem", summary, advice, is_exact=False, **evidence)
    return found


class _Probe(gymnasium.Env[Any, Any]):
    """An env that is replayed only under ptrace: it is unknown, and its thread bars a standby."""

    def __init__(self) -> None:
        self.observation_space = self.action_space = gymnasium.spaces.Discrete(1)
        threading.Thread(target=threading.Event().wait, daemon=True).start()

    def reset(self, **_: Any) -> tuple[int, dict[str, Any]]:
        return 0, {}


def check_ptrace(timeout: float) -> Finding:
    """Whether this machine lets a replay be traced."""
    try:
        envs = AsyncVectorEnv([_Probe], context="fork", start_timeout=timeout)
        try:
            envs.reset()
            kill_last_worker(envs)
            envs.reset()
            fault = envs.faults[0]
        finally:
            envs.close()
    except Exception as error:
        return Finding("unknown", f"A pool failed. {cause_of(error)}", is_allowed=None)
    if fault.exact:
        return Finding("ok", "Allowed, so a replay is kept from changing files.", is_allowed=True)
    return Finding(
        "warning",
        f"A death truncates the episode of most envs: one {_found(_LOSS, fault)}.",
        "Allow ptrace: kernel.yama.ptrace_scope of 0 or 1, a seccomp profile that has it, and no "
        "debugger that follows forks. Or set `vecenv_replay = True` on an env that is harmless to "
        "run twice.",
        is_allowed=False,
    )
