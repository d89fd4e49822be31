"""Draws the README's chart from the JSON that run.py wrote."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from targets import ROWS, TABLE
from workloads import BARE_ZEROMQ, IN_LOCK_STEP

Record = dict[str, Any]
TITLE = "Steps a second, and the ratio to Gymnasium"
REAL_WORK = ("mujoco", "atari", "training")
# Of vecenv's settings, only those in the table of targets. Every other library has its bar.
IN_THE_TABLE = {(workload.name, row.ours) for row in ROWS for workload in row.workloads}
COLUMNS = 3
# Mid-tones on no background, which can be read on both light and dark pages.
INK, OURS, OTHERS = "#767d87", "#2f81f7", "#a0a7b0"
STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "vecenv",
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "font.size": 8.5,
    "text.color": INK,
}
BAR_INCHES = 0.17
NAME_WIDTH, LABEL_WIDTH = 1.25, 1.15  # beside a longest bar of 1


def label(summary: Record) -> str:
    speed = summary["steps_per_second"]["median"]
    text = f"{speed / 1e6:.1f}M" if speed >= 1e6 else f"{speed:,.0f}"
    if not summary["ratio"]:
        return text
    ratio = summary["ratio"]["median"]
    return f"{text} ({ratio:.{2 if ratio < 1 else 1}f}x)"


def measured(workload: Record) -> list[Record]:
    return [
        each
        for each in workload["contenders"]
        if each["summary"]
        and each["name"] != IN_LOCK_STEP.name
        and ((workload["name"], each["name"]) in IN_THE_TABLE or "vecenv" not in each["name"])
    ]


def is_limit(contender: Record) -> bool:
    return bool(contender["library"] == "limit" or contender["name"] == BARE_ZEROMQ.name)


def draw_workload(axes: Axes, workload: Record, lines: int) -> None:
    summaries = {each["name"]: each["summary"] for each in measured(workload)}
    speeds = {name: summary["steps_per_second"]["median"] for name, summary in summaries.items()}
    limits = {each["name"] for each in measured(workload) if is_limit(each)}
    # A limit far beyond the rest would flatten their bars, so it is cut off.
    best = max((speed for name, speed in speeds.items() if name not in limits), default=math.inf)
    longest = min(max(speeds.values()), 2.5 * best)
    axes.set(xlim=(-NAME_WIDTH, 1 + LABEL_WIDTH), ylim=(lines - 1.5, -1.5))
    axes.text(-NAME_WIDTH, -1.1, workload["name"], weight="bold", va="center")
    for line, (name, speed) in enumerate(speeds.items()):
        length = min(speed / longest, 1)
        if speed > longest:
            axes.text(0, line, "off the scale", style="italic", va="center")
        elif name in limits:
            axes.barh(line, length, 0.6, fill=False, edgecolor=OTHERS, clip_on=False)
        else:
            colour = OURS if name.startswith("vecenv") else OTHERS
            axes.barh(line, length, 0.7, color=colour, clip_on=False)
        axes.text(-0.03, line, name, ha="right", va="center")
        axes.text(length + 0.03, line, label(summaries[name]), va="center")


def footer(results: Record) -> str:
    contenders = [each for workload in results["workloads"] for each in measured(workload)]
    versions = {each["library"]: each["versions"].get(each["library"]) for each in contenders}
    return (
        "{cpu}, {cores} cores. ".format(**results["machine"])
        + f"Medians of {results['plan']['rounds']} rounds. "
        + "Outlines are bare loops, with no vector env.\n"
        + ", ".join(f"{library} {version}" for library, version in versions.items() if version)
    )


def draw(results: Record, path: Path) -> None:
    ran = {workload["name"]: workload for workload in results["workloads"] if measured(workload)}
    workloads = [ran[workload.name] for workload in TABLE if workload.name in ran]
    # Its bars are multiples of Gymnasium's speed, which those rows lack.
    workloads = [own for own in workloads if own["group"] != "stacks"]
    # Real work first, and within each part panels of like height share a row.
    workloads.sort(key=lambda own: (own["group"] not in REAL_WORK, -len(measured(own))))
    strips: list[tuple[int, str | list[Record]]] = [(2, TITLE)]  # a height in lines, and content
    for first in range(0, len(workloads), COLUMNS):
        row = workloads[first : first + COLUMNS]
        strips.append((max(len(measured(workload)) for workload in row) + 2, row))
    heights = [lines for lines, _ in strips] + [2]
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(10.5, BAR_INCHES * sum(heights)))
        grid = figure.add_gridspec(
            len(heights),
            COLUMNS,
            height_ratios=heights,
            left=0.01,
            right=0.99,
            bottom=0,
            top=1,
            wspace=0.02,
            hspace=0,
        )
        for index, (lines, content) in enumerate(strips):
            if isinstance(content, str):
                blank(figure, grid[index, :]).text(0, 0.45, content, size=11, weight="bold")
                continue
            for column, workload in enumerate(content):
                draw_workload(blank(figure, grid[index, column]), workload, lines)
        blank(figure, grid[-1, :]).text(0, 0.5, footer(results), va="center")
        figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def blank(figure: Figure, place: Any) -> Axes:
    axes = figure.add_subplot(place)
    axes.set_axis_off()
    return axes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    draw(json.loads(arguments.json.read_text()), arguments.svg)
