"""A part of `make test-gpu` that needs a process in which nothing else has loaded CUDA."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import vecenv

device = sys.argv[1]
envs, host = (vecenv.make_vec("CartPole-v1", 4, device=own) for own in (device, None))
kept, expected = envs.reset(seed=0)[0], host.reset(seed=0)[0]
rollout = vecenv.Rollout(envs, 1)
os.kill(envs.worker_pids[0], signal.SIGKILL)
for _ in range(20):
    ours, theirs = (own.step(np.zeros(4, np.int64))[0] for own in (envs, host))
    for array, wanted in ((ours, theirs), (kept, expected)):
        np.testing.assert_array_equal(array if device == "cpu" else array.numpy(), wanted)

supervisor = Path(f"/proc/{envs.worker_pids[0]}/stat").read_text().rpartition(")")[2].split()[1]
for pid in (supervisor, *envs.worker_pids):
    assert "libcuda" not in Path(f"/proc/{pid}/maps").read_text(), pid
assert "torch" not in sys.modules
