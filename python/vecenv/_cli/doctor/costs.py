"""What one env in a worker of its own costs, in time and in memory."""

from __future__ import annotations

import contextlib
import dataclasses
import time

import psutil

from vecenv._cli.doctor import leaks, machine
from vecenv._cli.doctor.failures import cause_of
from vecenv._cli.doctor.findings import Finding, Findings
from vecenv._cli.doctor.leaks import Sample
from vecenv._cli.doctor.subject import RandomAgent, Subject
from vecenv._common.amounts import counted, duration, size
from vecenv._learner.stats import WorkerStats
from vecenv._learner.vector_env import AsyncVectorEnv

_ROUNDS = 16
_NOTABLE_RESET_SHARE = 0.5


class NotBuiltError(Exception):
    """There is no env to examine."""


@dataclasses.dataclass
class Costs:
    """In seconds. `step` and `reset` are the env's own; `seconds_a_step` adds the overhead."""

    start: float
    steps: int = 0
    episodes: int = 0
    seconds_a_step: float = 0
    worker: WorkerStats | None = None
    observation_bytes: int = 0
    samples: list[Sample] = dataclasses.field(default_factory=list)
    error: Exception | None = None

    @property
    def step(self) -> float:
        return (self.worker and self.worker.step_p50) or 0

    @property
    def reset(self) -> float:
        return (self.worker and self.worker.reset_mean) or 0

    @property
    def held(self) -> int | None:
        return self.held_after(0)

    def held_after(self, steps: int) -> int | None:
        nearest = min(self.samples, key=lambda own: abs(own.steps - steps), default=None)
        return nearest.held if nearest else None


def _descriptors_of(pid: int | None) -> int | None:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).num_fds() if pid else None
    return None


def _sample(envs: AsyncVectorEnv, costs: Costs, seconds: float) -> None:
    """Rounds of steps and a reset. They start short, so that a fast leak is stopped in time."""
    costs.observation_bytes = sum(column.nbytes for column in envs._observations.zero_columns())
    max_growth = leaks.max_growth(machine.inspect().memory_left)
    agent = RandomAgent(envs, batches=1024)
    deadline = time.monotonic() + seconds
    agent.reset(0)
    # The first reset often loads things.
    since = envs.stats()
    round_steps, stepping = 1, 0.0
    while True:
        began = time.monotonic()
        for _ in range(round_steps):
            _, _, terminated, truncated, _ = agent.step()
            costs.steps += 1
            costs.episodes += bool(terminated[0] or truncated[0])
            if time.monotonic() > deadline:
                break
        took = time.monotonic() - began
        stepping += took
        costs.seconds_a_step = stepping / costs.steps
        agent.reset()
        costs.worker = worker = envs.stats(since).workers[0]
        now = time.monotonic()
        costs.samples.append(
            Sample(now, costs.steps, worker.private_bytes, _descriptors_of(worker.pid))
        )
        is_long_enough = len(costs.samples) >= leaks.MIN_SAMPLES
        has_leaked = (worker.private_bytes or 0) - (costs.held or 0) > max_growth
        if (has_leaked and is_long_enough) or now > deadline + (0 if is_long_enough else seconds):
            return
        if took < seconds / _ROUNDS / 2 and not has_leaked:
            round_steps *= 2


def measure_costs(subject: Subject, seconds: float) -> Costs:
    began = time.monotonic()
    with contextlib.ExitStack() as closing:
        try:
            envs = closing.enter_context(subject.pool(1, 1))
        except Exception as error:
            message = f"{subject.name} could not be built. {cause_of(error)}"
            evidence = subject.evidence(error)
            lines = filter(None, [message, evidence["stack"], evidence["printed"]])
            raise NotBuiltError("\n".join(lines)) from error
        costs = Costs(start=time.monotonic() - began)
        try:
            _sample(envs, costs, seconds)
        except Exception as error:
            costs.error = error
    return costs


def memory_finding(
    first: int | None, other: int | None = None, packed: int | None = None
) -> Finding:
    facts = {"first_worker_bytes": first, "other_worker_bytes": other, "packed_env_bytes": packed}
    if first is None:
        return Finding("unknown", "It was not measured.", **facts)
    if other is None or packed is None:
        return Finding("ok", f"{size(first)} for a worker with one env.", **facts)
    summary = (
        f"{size(first)} for the first worker, {size(other)} for each other one, and "
        f"{f'about {size(packed)}' if packed else 'too little to see'} for each packed env."
    )
    return Finding("ok", summary, **facts)


def _resets(costs: Costs) -> Finding:
    resetting = costs.episodes * costs.reset
    share = resetting / (resetting + (costs.steps - costs.episodes) * costs.step or 1)
    summary = f"{duration(costs.reset)} on average"
    if costs.episodes:
        summary += f", {share:.0%} of its time over {counted(costs.episodes, 'episode')}."
    else:
        summary += ". No episode ended."
    finding = Finding("ok", summary, mean_seconds=costs.reset, share=share)
    if share > _NOTABLE_RESET_SHARE and costs.reset > 1e-3:
        finding.status = "warning"
        finding.advice = "One env's reset holds up a batch. With batch_size, the others go on."
    return finding


def cost_findings(costs: Costs) -> Findings:
    found = {"start": Finding("ok", f"{duration(costs.start)}.", seconds=costs.start)}
    if costs.worker and costs.worker.step_p99:
        p50, p99 = costs.step, costs.worker.step_p99
        summary = f"{duration(p50)} at the median, and {duration(p99)} at the 99th percentile."
        found["step"] = Finding("ok", summary, p50_seconds=p50, p99_seconds=p99)
        found["reset"] = _resets(costs)
    else:
        found["step"] = found["reset"] = Finding("unknown", "It failed before it was timed.")
    return {**found, "memory": memory_finding(costs.held)}
