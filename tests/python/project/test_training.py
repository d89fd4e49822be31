"""examples/ppo.py."""

import re
import subprocess
import sys

import pytest

from support import ROOT

PPO = str(ROOT / "examples" / "ppo.py")


@pytest.mark.long
def test_ppo_learns_the_same_weights_while_workers_are_killed():
    output = subprocess.check_output([sys.executable, PPO], text=True)
    calm, troubled = re.findall(r"(\d+) workers died, (\d+) were replayed; weights (\w+)", output)
    assert calm[:2] == ("0", "0") and troubled == ("25", "25", calm[2])
    # A random policy gets about 22.
    assert max(map(int, re.findall(r"average (\d+)", output))) > 400


def test_without_replay_the_weights_differ():
    command = [sys.executable, "-m", "vecenv", "run", "--no-replay", PPO, "--updates", "3"]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 1 and done.stdout.endswith("The weights differ.\n")
