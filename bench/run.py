"""Compares vecenv with Gymnasium. Contenders take turns, so that drift falls on all alike."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium

PYTHON_ENVS = ("gymnasium async", "vecenv", "vecenv no replay", "vecenv packed")
# The first contender of each is the baseline.
WORKLOADS = (
    ("CartPole-v1", 64, PYTHON_ENVS),
    ("HalfCheetah-v5", 64, PYTHON_ENVS),
    ("CartPole-v1", 4096, ("gymnasium numpy", "vecenv native")),
)
Figures = dict[str, float]


def measure(contender: str, env_id: str, num_envs: int) -> Figures:
    script = Path(__file__).resolve().with_name("measure.py")
    command = [sys.executable, str(script), contender, env_id, str(num_envs)]
    # MuJoCo prints warnings for each env, and leaves a log in the current folder.
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    if run.returncode != 0:
        raise SystemExit(f"{contender} failed on {env_id}:\n{run.stderr}")
    figures: Figures = json.loads(run.stdout)
    return figures


def median(rounds: list[Figures], name: str) -> float:
    return statistics.median(figures[name] for figures in rounds)


def row(contender: str, rounds: list[Figures], baseline: list[Figures]) -> str:
    def with_ratio(name: str, spec: str) -> str:
        return (
            f"{median(rounds, name):{spec}} {median(rounds, name) / median(baseline, name):6.2f}x"
        )

    speeds = [figures["speed"] for figures in rounds]
    spread = 100 * (max(speeds) - min(speeds)) / median(rounds, "speed")
    idle = f"{median(rounds, 'idle'):7.2f}%" if "idle" in rounds[0] else ""
    return (
        f"  {contender:16}{with_ratio('speed', '13,.0f')}{spread:7.0f}%"
        f"{with_ratio('memory', '9.0f')}{with_ratio('start', '9.3f')}{idle}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    cores = len(os.sched_getaffinity(0))
    print(f"Gymnasium {gymnasium.__version__}, {cores} cores, medians of {rounds} rounds")
    for env_id, num_envs, contenders in WORKLOADS:
        results: dict[str, list[Figures]] = {contender: [] for contender in contenders}
        for _ in range(rounds):
            for contender in contenders:
                results[contender].append(measure(contender, env_id, num_envs))
        title = f"{env_id} x {num_envs}"
        print(f"\n{title:22}{'steps/s':>9}{'spread':>16}{'PSS MiB':>9}{'start s':>17}{'idle':>16}")
        for contender in contenders:
            print(row(contender, results[contender], results[contenders[0]]), flush=True)


if __name__ == "__main__":
    main()
