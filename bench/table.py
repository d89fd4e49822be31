"""Prints one workload's figures, and the table of targets."""

from __future__ import annotations

import math
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

Record = dict[str, Any]
MIB = 2**20
LEGEND = (
    "Medians over rounds. In brackets, the quartiles; ± is half the distance between them.\n"
    "Ratios are taken within each round. CPU s/M: all processes' CPU seconds a million steps."
)


def _median(figure: Record | None, spec: str, scale: float = 1) -> str:
    return format(figure["median"] * scale, spec) if figure else ""


def _with_spread(figure: Record, spec: str, scale: float = 1) -> str:
    spread = (figure["high"] - figure["low"]) / 2 / figure["median"]
    return f"{_median(figure, spec, scale)} ±{spread:3.0%}"


def _ratio(figure: Record | None) -> str:
    return "{median:.2f}x ({low:.2f}-{high:.2f})".format(**figure) if figure else ""


def _speed_cells(contender: Record) -> dict[str, str]:
    summary, p99, alone = contender["summary"], contender["p99_seconds"], contender.get("alone")
    cpu = summary["cpu_seconds_per_million"]
    return {
        "steps/s": _with_spread(summary["steps_per_second"], ",.0f"),
        "ratio": _ratio(summary["ratio"]),
        "of limit": _median(summary["share_of_limit"], ".1%"),
        "CPU s/M": _median(cpu, ".3f" if cpu["median"] < 1 else ",.1f"),
        "p99 ms": f"{1000 * p99:.3f}" if p99 else "",
        "PSS MiB": f"{alone['pss_bytes'] / MIB:,.0f}" if alone else "",
    }


def _network_cells(contender: Record) -> dict[str, str]:
    cells, summary = _speed_cells(contender), contender["summary"]
    del cells["of limit"]
    cells["of local"] = _median(summary["share_of_local"], ".1%")
    if shape := contender["task"]["env_kwargs"].get("shape"):
        cells["MB/s"] = _median(summary["steps_per_second"], ",.0f", math.prod(shape) / 1e6)
    return cells


def _scaling_cells(contender: Record) -> dict[str, str]:
    summary = contender["summary"]
    return {
        "learner's CPU µs a batch": _with_spread(summary["learner_seconds"], ",.1f", 1e6),
        "growth": _ratio(summary["learner_seconds_ratio"]),
    }


def _start_up_cells(contender: Record) -> dict[str, str]:
    summary = contender["summary"]
    return {
        "context": contender["settings"]["context"],
        "start s": _with_spread(summary["start_seconds"], ".2f"),
        "time ratio": _ratio(summary["start_seconds_ratio"]),
        "PSS MiB": _median(summary["pss_bytes"], ",.0f", 1 / MIB),
        "PSS ratio": _median(summary["pss_bytes_ratio"], ".2f"),
        "idle, of a core": _median(summary["idle_cores"], ".2%"),
    }


def _remark(contender: Record) -> str:
    if contender["failure"]:
        return str(contender["failure"])
    if not (contender["is_peer"] or contender["note"]):
        return ""
    settings = ", ".join(f"{name}={value!r}" for name, value in contender["settings"].items())
    facts = ", ".join(filter(None, [contender["versions"][contender["library"]], settings]))
    return f"{facts}. {contender['note']}".strip()


def print_table(workload: Record) -> None:
    by_group = {"scaling": _scaling_cells, "start-up": _start_up_cells, "network": _network_cells}
    cells_of = by_group.get(workload["group"], _speed_cells)
    contenders = workload["contenders"]
    rows = {each["name"]: cells_of(each) for each in contenders if not each["failure"]}
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    table.add_column(min_width=24)
    for heading in next(iter(rows.values()), [""]):
        table.add_column(f" {heading}", justify="right")
    for contender in contenders:
        cells = rows.get(contender["name"], {"": "no result"}).values()
        table.add_row(contender["name"], *(f" {cell}" for cell in cells))
    console = Console(width=120, markup=False, highlight=False)
    console.print(f"\n{workload['name']}", style="bold")
    console.print(table)
    for contender in contenders:
        if remark := _remark(contender):
            console.print(f"  {contender['name']}: {remark}", soft_wrap=True)


def _target_cells(line: Record) -> list[str]:
    target = f"{line['target']:.2f}" if line["target"] else ""
    if line["failure"]:
        return ["", "", "no result", "", target, ""]
    speeds = [f"{line[side]:,.0f}" for side in ("steps_per_second", "their_steps_per_second")]
    verdict = {True: "met", False: "missed", None: ""}[line["is_met"]]
    return [*speeds, _ratio(line["ratio"]), f"{line['overall_ratio']:.2f}x", target, verdict]


def print_columns(title: str, headings: list[str], rows: list[list[str]], names: int = 1) -> None:
    """The first `names` columns are aligned to the left."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    for index, heading in enumerate(headings):
        table.add_column(f" {heading}", justify="left" if index < names else "right")
    for cells in rows:
        table.add_row(*(f" {cell}" for cell in cells))
    console = Console(width=140, markup=False, highlight=False)
    console.print(f"\n{title}", style="bold")
    console.print(table)


def print_targets(lines: list[Record]) -> None:
    headings = ["row", "work", "against", "vecenv", "theirs", "ratio", "overall", "target", ""]
    rows = [
        [str(line["row"]), line["workload"], line["against"], *_target_cells(line)]
        for line in lines
    ]
    print_columns("Targets, in steps a second", headings, rows, names=3)
    print("  Overall is the ratio over all turns together, so rare pauses count in it.")
    for failure in dict.fromkeys(line["failure"] for line in lines if line["failure"]):
        print(f"  {failure}")
