"""Compares vecenv with Gymnasium and its peers. Prints tables, and writes JSON and a chart."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

from contest import Contest, Plan
from scoring import score
from summary import summarize
from table import LEGEND, print_table, print_targets
from targets import ROWS, TABLE
from workloads import CORES, DETAILS, Contender, Workload

FORMAT_VERSION = 1
WORKLOADS = (*DETAILS, *TABLE)
ROOT = Path(__file__).resolve().parent.parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="TEXT", help="table, row1 to row8, a name or a part of one")
    add("--contenders", nargs="+", metavar="TEXT", help="those with any of these in their names")
    add("--lean", action="store_true", help="only the contenders that the table compares")
    add("--rounds", type=int, default=12, help="turns for each contender (default: 12)")
    add("--out", type=Path, default=ROOT / "build/bench.json", help="default: build/bench.json")
    add("--chart", type=Path, help="default: docs/speed.svg, if all the table ran")
    add("--peers", type=Path, help="run the peers too, from the virtual environments in here")
    add("--with-torch", action="store_true", help="and those that need torch")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def matches(name: str, texts: list[str] | None) -> bool:
    return not texts or any(text.lower() in name.lower() for text in texts)


def is_named(workload: Workload, texts: list[str] | None) -> bool:
    """A whole name means that workload alone, though it may be a part of others' names."""
    names = {each.name for each in WORKLOADS}
    return not texts or any(
        text == workload.name if text in names else matches(workload.name, [text]) for text in texts
    )


def entered(workload: Workload, arguments: argparse.Namespace) -> Workload:
    rows = [row for row in ROWS if workload in row.workloads]
    named = [row for row in rows if {"table", f"row{row.number}"} & {*(arguments.only or ())}]
    is_chosen = bool(named) or is_named(workload, arguments.only)
    compared = {name for row in named or rows for name in (row.ours, row.against)}

    def takes_part(contender: Contender) -> bool:
        return (
            is_chosen
            and matches(contender.name, arguments.contenders)
            and (contender.name in compared or not arguments.lean)
            and (arguments.peers or not contender.venv)
            and (arguments.with_torch or contender.venv != "torch")
        )

    contenders = tuple(filter(takes_part, workload.contenders))
    is_weighed = workload.is_weighed and not arguments.lean
    return replace(workload, contenders=contenders, is_weighed=is_weighed)


def describe_machine() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": CORES,
        "memory_bytes": psutil.virtual_memory().total,
        "kernel": platform.release(),
        "python": platform.python_version(),
    }


def measure(workload: Workload, baseline: str, plan: Plan, peers: Path | None) -> dict[str, Any]:
    began = time.monotonic()
    contenders = Contest(workload, plan, peers).run()
    record = {
        "name": workload.name,
        "group": workload.group,
        "baseline": baseline,
        "wall_seconds": time.monotonic() - began,
        "contenders": contenders,
    }
    for contender in contenders:
        contender["summary"] = None if contender["failure"] else summarize(record, contender)
    return record


def main() -> None:
    arguments = parse_arguments()
    baselines = {workload.name: workload.contenders[0].name for workload in WORKLOADS}
    workloads = [each for whole in WORKLOADS if (each := entered(whole, arguments)).contenders]
    if not workloads:
        sys.exit("Nothing matches. The workloads are:\n  " + "\n  ".join(baselines))
    os.environ.setdefault("BARE_CARTPOLES", str(ROOT / "build/release/bare-cartpoles.so"))
    peers = arguments.peers and arguments.peers.resolve()
    plan = Plan(arguments.rounds)
    results: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "machine": describe_machine(),
        "plan": asdict(plan),
        "workloads": [],
    }
    print("{cpu}, {cores} cores, Python {python}".format(**results["machine"]))
    print(LEGEND, flush=True)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for workload in workloads:
        results["workloads"].append(measure(workload, baselines[workload.name], plan, peers))
        results["targets"] = score(ROWS, results["workloads"])
        arguments.out.write_text(json.dumps(results, indent=1) + "\n")
        print_table(results["workloads"][-1])
    print(f"\nWrote {arguments.out}")

    failures = [
        f"{contender['name']} failed on {workload['name']}: {contender['failure']}"
        for workload in results["workloads"]
        for contender in workload["contenders"]
        if contender["failure"] and not contender["is_peer"]
    ]
    is_whole = not (arguments.contenders or arguments.lean or failures)
    is_whole &= not arguments.only or "table" in arguments.only
    if chart := arguments.chart or (is_whole and ROOT / "docs/speed.svg"):
        # Only now, since NumPy in this process would take a share of the contenders' PSS.
        from chart import draw

        draw(results, chart)
        print(f"Wrote {chart}")
    if results["targets"]:
        print_targets(results["targets"])
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
