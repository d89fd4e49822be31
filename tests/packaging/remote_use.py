"""Steps a native env and a Python env under a vecenv-server, and prints the libzmq of each end.

Usage: remote_use.py SERVER [FLAG...]
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import vecenv

ENVS = ("native/CartPole-v1", "CartPole-v1")


def episode(envs):
    batches = [envs.reset(seed=0)[0], *(envs.step([0, 1])[0] for _ in range(30))]
    envs.close()
    return batches


def describe(pid):
    libzmq = re.search(r"/\S*/libzmq\S*", Path(f"/proc/{pid}/maps").read_text())
    return libzmq and f"{Path(f'/proc/{pid}/exe').resolve()} {libzmq[0]}"


def children():
    tasks = Path("/proc/self/task").glob("*/children")
    return [pid for task in tasks for pid in task.read_text().split()]


def use(server, keys):
    log = ""
    while not (ready := re.search(r"ready on (\S+)", log)):
        line = server.stderr.readline()
        assert line, log
        log += line
    for env in ENVS:
        remote = vecenv.RemoteVectorEnv(ready[1], 2, env=env, **keys)
        ends = sorted(filter(None, map(describe, children())))
        np.testing.assert_array_equal(episode(remote), episode(vecenv.make_vec(env, 2)))
    print(*ends, sep="\n")


def main(command):
    for name in ("server", "client"):
        subprocess.run([*command, "--keygen", name], check=True, stdout=subprocess.DEVNULL)
    command += [f"--env={env}" for env in ENVS]
    command += ["--bind", "tcp://127.0.0.1:*", "--key", "server.key", "--clients", "client.pub"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            use(server, {"key": "client.key", "server_key": "server.pub"})
        finally:
            server.terminate()
    assert server.returncode == 0


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(sys.argv[1:])
