"""coverage.py counts the lines that envs run in their workers."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("pytest_cov")

MAZE = """
import os, signal, gymnasium

class Maze(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(4)
    def __init__(self):
        self.built = True
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        if action == 1:
            return 1, 0.0, False, False, {}
        if action == 2:
            return 2, 0.0, False, False, {}
        if action == 3:
            return 3, 0.0, False, False, {}  # never
        return 0, 0.0, False, False, {}
    def close(self):
        self.built = False
"""
# The lines of `close` come from the first pool alone, and others from a pool that is never closed.
TRAINING = """
import vecenv, maze

def in_the_script():
    return maze.Maze()

def test_it():
    global envs
    vecenv.AsyncVectorEnv([maze.Maze], context={context!r}).close()
    envs = vecenv.AsyncVectorEnv([in_the_script] * 3, context={context!r})
    envs.reset()
    envs.step([0, 1, 2])

if __name__ == "__main__":
    test_it()
"""
WAYS = {
    "plain": ("", ["coverage run train.py"]),
    "pytest-cov": ("branch = True", ["pytest -q -p no:cacheprovider --cov=. train.py"]),
    "multiprocessing": (
        "concurrency = multiprocessing\nsource = .",
        ["coverage run train.py", "coverage combine"],
    ),
}


@pytest.mark.mostly_long
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_only_what_never_ran_is_missed(method, way):
    config, commands = WAYS[way]
    Path("maze.py").write_text(MAZE)
    Path("train.py").write_text(TRAINING.format(context=method))
    Path(".coveragerc").write_text(f"[run]\n{config}\n")
    clean = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    for command in [*commands, "coverage json --include=maze.py,train.py"]:
        subprocess.run([sys.executable, "-m", *command.split()], check=True, env=clean)
    never = next(n for n, line in enumerate(MAZE.splitlines(), 1) if line.endswith("# never"))
    files = json.loads(Path("coverage.json").read_text())["files"]
    measured = files["maze.py"]
    assert (
        TRAINING.splitlines().index("    return maze.Maze()") + 1
        in files["train.py"]["executed_lines"]
    )
    assert measured["missing_lines"] == [never]
    assert measured.get("missing_branches", [[never - 1, never]]) == [[never - 1, never]]
    assert [path.name for path in Path().glob(".coverage.*")] == []
