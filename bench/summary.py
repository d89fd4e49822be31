"""Medians, spreads and ratios, from the raw figures of the rounds."""

from __future__ import annotations

import statistics
from typing import Any, Callable

from workloads import PACKED

Record = dict[str, Any]
Figure = Callable[[Record], float]


def speed(turn: Record) -> float:
    return float(turn["steps"] / turn["seconds"])


def quartiles(values: list[float]) -> Record:
    low, median, high = (
        statistics.quantiles(values, method="inclusive") if len(values) > 1 else values * 3
    )
    return {"low": low, "median": median, "high": high}


def spread_of(figure: Figure, contender: Record) -> Record:
    return quartiles([figure(turn) for turn in contender["rounds"]])


def ratio_of(figure: Figure, contender: Record, other: Record | None) -> Record | None:
    """Within each round, so that the machine's drift cancels."""
    if other is None or other["failure"]:
        return None
    pairs = zip(contender["rounds"], other["rounds"])
    return quartiles([figure(ours) / figure(theirs) for ours, theirs in pairs])


def summarize(workload: Record, contender: Record) -> Record:
    named = {each["name"]: each for each in workload["contenders"]}
    baseline = named.get(workload["baseline"])
    # A limit in lock-step comes before the free one.
    limits = [each for each in named.values() if each["library"] == "limit"]

    def with_ratio(key: str) -> Record:
        return {
            key: spread_of(lambda turn: turn[key], contender),
            f"{key}_ratio": ratio_of(lambda turn: turn[key], contender, baseline),
        }

    if workload["group"] == "scaling":
        return with_ratio("learner_seconds")
    if workload["group"] == "start-up":
        idles = "idle_cores" in contender["rounds"][0]
        return {
            **with_ratio("start_seconds"),
            **with_ratio("pss_bytes"),
            "idle_cores": spread_of(lambda turn: turn["idle_cores"], contender) if idles else None,
        }
    return {
        "steps_per_second": spread_of(speed, contender),
        "ratio": ratio_of(speed, contender, baseline),
        "share_of_limit": ratio_of(speed, contender, limits[-1] if limits else None),
        "share_of_local": ratio_of(speed, contender, named.get(PACKED.name)),
        "cpu_seconds_per_million": spread_of(
            lambda turn: 1e6 * turn["cpu_seconds"] / turn["steps"], contender
        ),
    }
