"""Trains ppo.py twice, killing its whole process tree again and again the second time."""

from __future__ import annotations

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil


def kill_tree(pid: int) -> None:
    root = psutil.Process(pid)
    root.suspend()
    for process in [*root.children(recursive=True), root]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def run_until_killed(command: list[str], seconds: float | None) -> list[str]:
    """Kills it after that long, or with None as it begins to save. Returns what it printed."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout
        lines = [job.stdout.readline()] if seconds is None else []
        time.sleep(seconds or 0)
        kill_tree(job.pid)
        return [line.strip() for line in [*lines, *job.stdout]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=8)
    parser.add_argument("--updates", default="60")
    arguments = parser.parse_args()
    ppo = [sys.executable, str(Path(__file__).with_name("ppo.py")), "--updates", arguments.updates]

    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        calm = subprocess.check_output([*ppo, "--checkpoint", f"{folder}/calm"], text=True)
        seconds = time.monotonic() - began
        print("Left alone:", calm.splitlines()[-1])

        command = [*ppo, "--checkpoint", f"{folder}/troubled"]
        for kill in range(arguments.kills):
            lines = run_until_killed(command, None if kill % 2 else random.uniform(0, seconds / 3))
            saves = [line for line in lines if line.startswith("saving")]
            if not saves:
                print("    killed before its first save")
            elif lines[-1] == saves[-1]:
                print("    killed while", saves[-1])
            else:
                print("    killed after", saves[-1])
        troubled = subprocess.check_output(command, text=True)
        print("With kills:", troubled.splitlines()[-1])

    is_same = calm.splitlines()[-1] == troubled.splitlines()[-1]
    print("The weights are the same, bit for bit." if is_same else "The weights differ.")
    return 0 if is_same else 1


if __name__ == "__main__":
    sys.exit(main())
