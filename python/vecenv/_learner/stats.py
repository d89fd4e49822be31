"""Where a pool's time and memory go, worked out from the counters in its segment."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from vecenv._learner.bottleneck import Counters, judge

# As in runtime/protocol/counters.h
_BUCKETS = np.arange(256)
_BUCKET_MIDDLES = np.ldexp(1 + (_BUCKETS % 8 + 0.5) / 8, _BUCKETS // 8 - 23)
_POOLS_SUMS = (
    *("seconds", "steps", "faults", "reset_seconds", "learner_cpu_seconds"),
    *("learner_seconds", "env_seconds", "slowest_seconds", "transport_seconds"),
)
_WORKERS_SUMS = ("steps", "resets", "busy_seconds", "reset_seconds", "delay_seconds", "step_times")


@dataclasses.dataclass(frozen=True)
class WorkerStats:
    """The figures of one worker, including those that it replaced. What is unknown is None.

    A `RemoteVectorEnv` does not know its workers' memory, acceleration or `state_seconds`, and
    counts their wait for a core as transport.

    Attributes:
        pid: Its process id.
        env_ids: The envs that it holds.
        state: "start", "idle", "reset", "step", "call", "replay", "close", "stopped" (by a signal
            or a debugger), "down" (until it is replaced) or "gone" (for good).
        state_seconds: How long it has been in that state.
        steps_per_second: The rate of all its envs together.
        step_p50: The median seconds to step all of its envs, without resets, to within 6%.
        step_p99: The same at the 99th percentile.
        reset_mean: Seconds to reset one env.
        private_bytes: What its end would free, with its children. An exact measurement takes about
            8 ms for each GiB mapped, and gets at most 0.5% of the time. In between, this follows
            resident memory, which misses pages that it copies from the learner.
        memory_growth: The trend of its resident memory, in bytes a second.
        gpu_bytes: From NVML, which in a container usually cannot tell. This has run only against a
            test double.
        restarts: Counted from the pool's start.
        accelerated: The names of its envs' and wrappers' classes that are accelerated.
        not_accelerated: For each class that could be, but was found to need Python, why.
    """

    pid: int | None
    env_ids: range
    state: str
    state_seconds: float | None
    steps_per_second: float
    step_p50: float | None
    step_p99: float | None
    reset_mean: float | None
    private_bytes: int | None
    memory_growth: float | None
    gpu_bytes: int | None
    restarts: int
    accelerated: tuple[str, ...]
    not_accelerated: dict[str, str] = dataclasses.field(hash=False)


@dataclasses.dataclass(frozen=True)
class Stats:
    """Where a pool's time and memory go, as `envs.stats()` returns it.

    The four shares are of `seconds`, and add up to 1. Work that the learner overlaps with its own
    is in none of them. `bottleneck` is one of these:

    - `learner`: Most time is spent outside the envs, or for a server, in the client and network.
    - `envs`: Most is the envs' own work, or their waiting, which the verdict tells apart.
    - `straggler`: Most is the wait for the slowest worker, which the verdict may name.
    - `resets`: Resets take a quarter of the time or more, and half of the envs' part.
    - `workers`: Workers outnumber cores, and steps take under 0.25 ms or transport takes a quarter.
    - `cores`: Workers wait a quarter of the time or more for cores that others are using.
    - `transport`: Steps are cheap beside the cost of moving their results.
    - `stuck`: An operation has lasted 5 s and ten usual batches, or a worker is stopped or gone.
    - `start`: The pool is waiting for a worker to start or to replay.
    - `idle`: Nothing was stepped in this time or for a minute, or the learner is stopped.
    - `unknown`: The envs are at work, but no step has finished in this time.

    Attributes:
        seconds: The time that it covers.
        steps: The steps of single envs, of which an autoreset is one.
        steps_per_second: Their rate.
        learner_share: Time outside calls to the envs.
        env_share: Time in those calls while the average worker works, or waits its turn at a core.
        slowest_share: The further wait for each batch's slowest worker, or for a recovery. It is 0
            in first-ready stepping.
        transport_share: The rest: encoding, copying, batching infos, waking, and the network.
        faults: How many workers died. One that is recycled is only a restart.
        bottleneck: A name from the list above.
        verdict: A sentence with the remedy.
        accelerated: As in `workers`, for the classes that all of them accelerate.
        not_accelerated: As in `workers`, for any of them. `print` shows it too.
        workers: One item for each worker.
    """

    seconds: float
    steps: int
    steps_per_second: float
    learner_share: float
    env_share: float
    slowest_share: float
    transport_share: float
    faults: int
    bottleneck: str
    verdict: str
    accelerated: tuple[str, ...]
    not_accelerated: dict[str, str] = dataclasses.field(hash=False)
    workers: tuple[WorkerStats, ...] = dataclasses.field(repr=False)
    _counters: Counters = dataclasses.field(repr=False, compare=False)

    def scalars(self, prefix: str = "vecenv/", per_worker: bool = False) -> dict[str, float]:
        """Returns the known figures as a flat dict, for TensorBoard or W&B.

        Of the workers it gives the median `step_p50`, the largest `step_p99`, and the sums of their
        memory and restarts.

        Args:
            prefix: What each key begins with.
            per_worker: Whether to add each worker's figures, as "worker0/step_p50" and so on.
        """
        found = _numbers(self)
        for name, combine in (
            *(("step_p50", np.median), ("step_p99", max), ("restarts", sum)),
            *(("private_bytes", sum), ("memory_growth", sum), ("gpu_bytes", sum)),
        ):
            known = [value for own in self.workers if (value := getattr(own, name)) is not None]
            if known:
                found[name] = float(combine(known))
        for index, own in enumerate(self.workers if per_worker else ()):
            found.update({f"worker{index}/{name}": value for name, value in _numbers(own).items()})
        return {prefix + name: value for name, value in found.items()}

    def __str__(self) -> str:
        return (
            f"{self.steps_per_second:,.0f} steps a second: learner {self.learner_share:.0%}, "
            f"envs {self.env_share:.0%}, slowest env {self.slowest_share:.0%}, "
            f"transport {self.transport_share:.0%}. {self.verdict}"
        ) + "".join(
            f" {name} is not accelerated, since {reason}."
            for name, reason in self.not_accelerated.items()
        )


def _numbers(stats: Stats | WorkerStats) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in vars(stats).items()
        if isinstance(value, (int, float)) and name != "pid"
    }


def _quantile(counts: Any, share: float) -> float | None:
    """From a histogram of step times, to within 6%."""
    running = np.cumsum(counts, dtype=float)
    index = int(np.searchsorted(running, share * running[-1]))
    return float(_BUCKET_MIDDLES[index % len(counts)]) if running[-1] > 0 else None


def _worker_between(now: Counters, before: Counters, seconds: float) -> Counters:
    own = {**now, **{name: now[name] - before[name] for name in _WORKERS_SUMS}}
    if now["pid"] == before["pid"] and "cpu_seconds" in now and "cpu_seconds" in before:
        own["cpu_seconds"] -= before["cpu_seconds"]
        own["queued_seconds"] -= before["queued_seconds"]
        if seconds > 0:
            own["memory_growth"] = (now["anonymous_bytes"] - before["anonymous_bytes"]) / seconds
    return own


def _between(now: Counters, before: Counters) -> Counters:
    span = {**now, **{name: now[name] - before[name] for name in _POOLS_SUMS}}
    pairs = zip(now["workers"], before["workers"])
    span["workers"] = [_worker_between(*pair, span["seconds"]) for pair in pairs]
    return span


def _shares(span: Counters) -> dict[str, float]:
    names = ("learner", "env", "slowest", "transport")
    seconds = {name: span[f"{name}_seconds"] for name in names}
    # A wait that was open at the earlier reading may have been put down to another cause since.
    owed = -min(seconds["env"], 0)
    # Workers that share a core take turns, so their work takes longer than the average worker's.
    work = sum(min(own["busy_seconds"], own.get("cpu_seconds", 0)) for own in span["workers"])
    owed = max(owed, work / span["cores"] - seconds["env"])
    for name in ("transport", "slowest"):
        moved = min(owed, max(seconds[name], 0))
        seconds[name] -= moved
        seconds["env"] += moved
        owed -= moved
    total = sum(max(value, 0) for value in seconds.values())
    if total <= 0:
        return {**dict.fromkeys(names, 0.0), "learner": 1.0}
    return {name: max(value, 0) / total for name, value in seconds.items()}


def _rate(steps: int, seconds: float) -> float:
    return steps / seconds if seconds > 0 else 0.0


def _worker_stats(own: Counters, span: Counters) -> WorkerStats:
    # See _worker/acceleration.
    lines = [line.partition(": ")[::2] for line in own["acceleration"].splitlines()]
    return WorkerStats(
        pid=own["pid"] or None,
        env_ids=range(own["first_env"], own["first_env"] + own["env_count"]),
        state=own["state"],
        state_seconds=own["state_seconds"] if span["role"] != "client" and own["pid"] else None,
        steps_per_second=_rate(own["steps"], span["seconds"]),
        step_p50=_quantile(own["step_times"], 0.5),
        step_p99=_quantile(own["step_times"], 0.99),
        reset_mean=own["reset_seconds"] / own["resets"] if own["resets"] else None,
        private_bytes=own.get("private_bytes"),
        memory_growth=own.get("memory_growth"),
        gpu_bytes=own.get("gpu_bytes"),
        restarts=own["restarts"],
        accelerated=tuple(name for name, reason in lines if not reason),
        not_accelerated={name: reason for name, reason in lines if reason},
    )


def stats_from(counters: Counters, since: Stats | None = None) -> Stats:
    if since is not None and not (
        isinstance(since, Stats) and since._counters["supervisor"] == counters["supervisor"]
    ):
        raise ValueError("`since` must be what an earlier `stats()` of these same envs returned.")
    # Until a batch is finished, the wait for it counts as the envs' work.
    counters = {**counters, "env_seconds": counters["env_seconds"] + counters["waiting_seconds"]}
    span = counters if since is None else _between(counters, since._counters)
    shares = _shares(span)
    bottleneck, verdict = judge(span, shares)
    workers = tuple(_worker_stats(own, span) for own in span["workers"])
    reasons = {name: why for own in workers for name, why in own.not_accelerated.items()}
    names = dict.fromkeys(name for own in workers for name in own.accelerated)
    return Stats(
        seconds=span["seconds"],
        steps=span["steps"],
        steps_per_second=_rate(span["steps"], span["seconds"]),
        learner_share=shares["learner"],
        env_share=shares["env"],
        slowest_share=shares["slowest"],
        transport_share=shares["transport"],
        faults=span["faults"],
        bottleneck=bottleneck,
        verdict=verdict,
        accelerated=tuple(name for name in names if name not in reasons),
        not_accelerated=reasons,
        workers=workers,
        _counters=counters,
    )
