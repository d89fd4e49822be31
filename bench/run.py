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
from summary import summarize
from table import LEGEND, print_table
from workloads import CORES, WORKLOADS, Workload

FORMAT_VERSION = 1
ROOT = Path(__file__).resolve().parent.parent


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="TEXT", help="workloads with any of these in their names")
    add("--contenders", nargs="+", metavar="TEXT", help="the same, for contenders")
    add("--rounds", type=int, default=12, help="turns for each contender (default: 12)")
    add("--out", type=Path, default=ROOT / "build/bench.json", help="default: build/bench.json")
    add("--chart", type=Path, help="default: docs/speed.svg, if the run is whole and succeeds")
    add("--peers", type=Path, help="run the peers too, from the virtual environments in here")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    return arguments


def matches(name: str, texts: list[str] | None) -> bool:
    return not texts or any(text.lower() in name.lower() for text in texts)


def entered(workload: Workload, arguments: argparse.Namespace) -> Workload:
    contenders = tuple(
        contender
        for contender in workload.contenders
        if matches(workload.name, arguments.only)
        and matches(contender.name, arguments.contenders)
        and (arguments.peers or not contender.venv)
    )
    return replace(workload, contenders=contenders)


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
        arguments.out.write_text(json.dumps(results, indent=1) + "\n")
        print_table(results["workloads"][-1])
    print(f"\nWrote {arguments.out}")

    failures = [
        f"{contender['name']} failed on {workload['name']}: {contender['failure']}"
        for workload in results["workloads"]
        for contender in workload["contenders"]
        if contender["failure"] and not contender["is_peer"]
    ]
    is_whole = not (arguments.only or arguments.contenders or failures)
    if chart := arguments.chart or (is_whole and ROOT / "docs/speed.svg"):
        # Only now, since NumPy in this process would take a share of the contenders' PSS.
        from chart import draw

        draw(results, chart)
        print(f"Wrote {chart}")
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
