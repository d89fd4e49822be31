"""examples/ppo.py and examples/preemption.py."""

import contextlib
import fcntl
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import ROOT

PPO = str(ROOT / "examples" / "ppo.py")
F_SETPIPE_SZ = 1031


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


@pytest.mark.long
def test_ppo_learns_the_same_weights_while_its_whole_tree_is_killed():
    output = subprocess.check_output([sys.executable, ROOT / "examples/preemption.py"], text=True)
    calm, troubled = re.findall(r"weights ([0-9a-f]{16})", output)
    assert calm == troubled and output.count("    killed ") == 8


def test_a_kill_in_the_middle_of_a_save_leaves_the_checkpoint_before_it():
    def weights(name, updates):
        command = [sys.executable, PPO, "--checkpoint", name, "--updates", updates]
        return subprocess.check_output(command, text=True).split()[-1]

    weights("troubled", "2")
    # The save cannot end, since nothing reads the other end of this small pipe.
    os.mkfifo("troubled.partial")
    with open(os.open("troubled.partial", os.O_RDWR), "rb", buffering=0) as pipe:
        fcntl.fcntl(pipe, F_SETPIPE_SZ, 4096)
        with subprocess.Popen([sys.executable, PPO, "--checkpoint", "troubled"]) as job:
            torn = pipe.read(1000)
            for process in [*psutil.Process(job.pid).children(recursive=True), job]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
    os.remove("troubled.partial")
    Path("troubled.partial").write_bytes(torn)
    assert weights("troubled", "5") == weights("calm", "5") != weights("shorter", "4")
