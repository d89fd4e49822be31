"""The lines of the table of targets, from what was measured."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import geometric_mean
from typing import Any

from summary import ratio_of, speed, spread_of
from targets import Row

Record = dict[str, Any]
MEAN = "geometric mean"


def _overall_speed(contender: Record) -> float:
    turns = contender["rounds"]
    return speed({key: sum(turn[key] for turn in turns) for key in ("steps", "seconds")})


def _compare(ours: Record, theirs: Record) -> Record:
    for each in (ours, theirs):
        if each["failure"]:
            return {"failure": f"{each['name']}: {each['failure']}"}
    return {
        "failure": None,
        "steps_per_second": spread_of(speed, ours)["median"],
        "their_steps_per_second": spread_of(speed, theirs)["median"],
        "ratio": ratio_of(speed, ours, theirs),
        "overall_ratio": _overall_speed(ours) / _overall_speed(theirs),
    }


def _mean(lines: list[Record]) -> Record:
    """Its quartiles are the means of the workloads' quartiles, as their rounds are not shared."""
    if failures := [line["failure"] for line in lines if line["failure"]]:
        return {"failure": failures[0]}
    keys = ("steps_per_second", "their_steps_per_second", "overall_ratio")
    ratios = [line["ratio"] for line in lines]
    return {
        "failure": None,
        **{key: geometric_mean(line[key] for line in lines) for key in keys},
        "ratio": {key: geometric_mean(ratio[key] for ratio in ratios) for key in ratios[0]},
    }


def _line(row: Row, workload: str, target: float | None, figures: Record) -> Record:
    is_met = figures["ratio"]["median"] >= target if target and not figures["failure"] else None
    heading = {"row": row.number, "workload": workload, "ours": row.ours, "against": row.against}
    return {**heading, **figures, "target": target, "is_met": is_met}


def score(rows: Iterable[Row], workloads: list[Record]) -> list[Record]:
    """A line for each pair that ran, and a mean only where all of a row's workloads did."""
    ran = {
        (workload["name"], contender["name"]): contender
        for workload in workloads
        for contender in workload["contenders"]
    }
    lines = []
    for row in rows:
        own = [
            _line(row, name, row.target, _compare(ran[name, row.ours], ran[name, row.against]))
            for name in (workload.name for workload in row.workloads)
            if (name, row.ours) in ran and (name, row.against) in ran
        ]
        if row.target_of_mean and len(own) == len(row.workloads):
            own.append(_line(row, MEAN, row.target_of_mean, _mean(own)))
        lines += own
    return lines
