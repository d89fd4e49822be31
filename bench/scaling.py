"""Measures what is serial in the learner, and predicts from it the speed on more cores.

Pools of up to hundreds of workers, whose steps sleep, give the learner's CPU time for a batch.
That is fitted as a + b * workers + c * envs, and added to what one worker takes on real envs.
"""

from __future__ import annotations

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from contest import Contest, Plan
from run import ROOT, describe_machine, matches
from summary import speed
from table import print_columns
from workloads import CORES, Contender, Task, Workload

Record = dict[str, Any]
Size = tuple[int, int]  # workers, and envs

ENVS = ("HalfCheetah-v5", "CartPole-v1")
SIZES = (
    *((workers, workers) for workers in (2, 16, 64, 256, 512)),
    *((workers, 16 * workers) for workers in (16, 64, 256)),
    (16, 4096),
)
ENVS_PER_CORE = (4, 16, 64)
PREDICTED_CORES = (16, 64, 256)
FIGURES = {
    "learner_seconds": "learner's CPU",
    "sending_seconds": "of it, to send",
    "last_start_seconds": "last start",
}
CAVEATS = """\
A prediction, not a measurement. It has a worker on each core, envs that take equally long, and
no limit from memory, so a real machine may be slower. In brackets: with each batch's last worker
as late as here, where the workers queue for the cores. Serial: the share of a batch's time that the
learner spends on the workers after the first."""


class Fit(NamedTuple):
    fixed: float
    per_worker: float
    per_env: float

    def at(self, workers: int, envs: int) -> float:
        return self.fixed + self.per_worker * workers + self.per_env * envs

    def beyond_one(self, workers: int, envs_each: int) -> float:
        return self.at(workers, workers * envs_each) - self.at(1, envs_each)


def fit(seconds: dict[Size, float]) -> Fit:
    """By relative error, so that the largest pool does not decide it alone."""
    terms = np.array([np.array([1, *size]) / own for size, own in seconds.items()])
    return Fit(*np.linalg.lstsq(terms, np.ones(len(terms)), rcond=None)[0].tolist())


def predict(fits: dict[str, Fit], one_worker_seconds: float, cores: int, each: int) -> Record:
    """One worker's batch includes the learner's part for that worker, so only the rest is added."""
    more = {name: own.beyond_one(cores, each) for name, own in fits.items()}
    seconds = one_worker_seconds + more["learner_seconds"]
    lateness = max(more["last_start_seconds"] - more["sending_seconds"], 0)
    return {
        "cores": cores,
        "envs_per_core": each,
        "steps_per_second": cores * each / seconds,
        "with_late_starts": cores * each / (seconds + lateness),
        "serial_share": more["learner_seconds"] / seconds,
    }


def contender(driver: str, workers: int, task: Task) -> Contender:
    name = f"{driver}, {workers} workers, {task.num_envs} envs"
    return Contender(name, f"vecenv.{driver}", ({"num_workers": workers},), task=task)


def sleepers(env: str, workers: int, envs: int) -> Contender:
    # Long enough that all have started before the first one wakes.
    settings = {"like": env, "seconds": 1e-3 + 30e-6 * workers}
    return contender("sleeping_workers", workers, Task("Sleeper", envs, settings))


def measure(env: str, sizes: list[Size], rounds: int) -> Record:
    asleep = {size: sleepers(env, *size) for size in sizes}
    real = {
        (workers, each): contender("by_id", workers, Task(env, workers * each))
        for workers in sorted({1, CORES})
        for each in ENVS_PER_CORE
    }
    workload = Workload(env, "scaling", Task(env, 1), (*asleep.values(), *real.values()))
    plan = Plan(rounds, turn_seconds=0.1, warm_up_seconds=0.02, first_warm_up_seconds=0.05)
    records = Contest(workload, plan, None).run()
    if failures := [f"{each['name']}: {each['failure']}" for each in records if each["failure"]]:
        sys.exit("\n".join(failures))
    turns = {each["name"]: each["rounds"] for each in records}

    def median(own: Contender, figure: str) -> float:
        return float(statistics.median(turn[figure] for turn in turns[own.name]))

    costs = {name: {size: median(own, name) for size, own in asleep.items()} for name in FIGURES}
    fits = {name: fit(seconds) for name, seconds in costs.items()}
    speeds = {key: statistics.median(map(speed, turns[own.name])) for key, own in real.items()}
    return {
        "env": env,
        "pools": [
            {"workers": size[0], "envs": size[1], **{name: costs[name][size] for name in FIGURES}}
            for size in sizes
        ],
        "fits": {name: own._asdict() for name, own in fits.items()},
        "measured": [
            {"cores": cores, "envs_per_core": each, "steps_per_second": own}
            for (cores, each), own in speeds.items()
        ],
        "predicted": [
            predict(fits, each / speeds[1, each], cores, each)
            for cores in sorted({CORES, *PREDICTED_CORES})
            for each in ENVS_PER_CORE
        ],
    }


def report(result: Record) -> None:
    fits = {name: Fit(**own) for name, own in result["fits"].items()}
    pools = []
    for pool in result["pools"]:
        size = pool["workers"], pool["envs"]
        cells = [f"{1e6 * pool[n]:,.0f} ({1e6 * fits[n].at(*size):,.0f})" for n in FIGURES]
        pools.append([*map(str, size), *cells])
    title = f"Sleeping envs like {result['env']}: µs a batch, measured (and fitted)"
    print_columns(title, ["workers", "envs", *FIGURES.values()], pools)
    for name, label in FIGURES.items():
        terms = (1e6 * term for term in fits[name])
        print("  {}: {:.1f} + {:.3f} * workers + {:.4f} * envs".format(label, *terms))

    lines: dict[str, list[str]] = {}
    for own in result["measured"]:
        cell = f"{own['steps_per_second']:,.0f}"
        lines.setdefault(f"{own['cores']}, measured", []).append(cell)
    for own in result["predicted"]:
        cell = "{steps_per_second:,.0f} ({with_late_starts:,.0f}), {serial_share:3.0%} serial"
        lines.setdefault(f"{own['cores']}, predicted", []).append(cell.format(**own))
    headings = ["cores", *(f"{each} envs a core" for each in ENVS_PER_CORE)]
    title = f"{result['env']}: steps a second"
    print_columns(title, headings, [[name, *cells] for name, cells in lines.items()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", metavar="TEXT", help="envs with any of these in their names")
    add("--rounds", type=int, default=8, help="turns for each pool (default: 8)")
    add("--most-workers", type=int, default=512, help="in one pool (default: 512)")
    add("--out", type=Path, default=ROOT / "build/scaling.json", help="default: build/scaling.json")
    arguments = parser.parse_args()
    envs = [env for env in ENVS if matches(env, arguments.only)]
    if not envs or arguments.rounds < 1 or arguments.most_workers < 16:
        parser.error(f"it needs a round, 16 workers, and one of {', '.join(ENVS)}")
    sizes = [size for size in SIZES if size[0] <= arguments.most_workers]
    results: Record = {"machine": describe_machine(), "envs": []}
    for env in envs:
        results["envs"].append(measure(env, sizes, arguments.rounds))
        report(results["envs"][-1])
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(results, indent=1) + "\n")
    print(f"\n{CAVEATS}\nWrote {arguments.out}")


if __name__ == "__main__":
    main()
