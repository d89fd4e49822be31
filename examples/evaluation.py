"""A long evaluation in flat memory: python examples/evaluation.py [STEPS [DEVICE]]

An evaluation that appends each step's tensors to a list fills the GPU sooner or later. This one
records a window of steps on the host, reduces it to a few numbers, and reuses the window.
With a device, such as cuda:1, the policy runs there under torch.
"""

from __future__ import annotations

import resource
import sys
from typing import Any

import numpy as np

import vecenv

NUM_ENVS = 256
WINDOW = 500


def policy(observations: Any) -> Any:
    """Pushes the cart under the pole. It takes an array or a tensor."""
    return (observations[:, 2] + observations[:, 3] > 0) * 1


def evaluate(steps: int, device: Any) -> None:
    envs = vecenv.make_vec(
        "native/CartPole-v1", NUM_ENVS, device=device, on_fault="replay_or_raise"
    )
    rollout = vecenv.Rollout(envs, WINDOW)  # a window that will not fit fails here
    observations, _ = rollout.reset(seed=0)
    unfinished = np.zeros(NUM_ENVS)
    episodes, total, widest = 0, 0.0, 0.0

    for done in range(WINDOW, steps + 1, WINDOW):
        while not rollout.is_full:
            observations = rollout.step(policy(observations))[0]
        for rewards, ended in zip(rollout.rewards, rollout.terminated | rollout.truncated):
            unfinished += rewards
            episodes, total = episodes + ended.sum(), total + unfinished[ended].sum()
            unfinished[ended] = 0
        angles = rollout.observations[:WINDOW, :, 2][~rollout.skip]
        widest = max(widest, np.abs(angles).max())
        rollout.clear()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{done:>9,} steps  {episodes:>7,} episodes  mean return {total / max(episodes, 1):.1f}"
            f"  widest angle {widest:.3f}  peak memory {peak:.0f} MiB"
        )
    envs.close()


def main() -> None:
    device = None
    if len(sys.argv) > 2:
        import torch

        device = torch.device(sys.argv[2])
    evaluate(int(sys.argv[1]) if len(sys.argv) > 1 else 20_000, device)


if __name__ == "__main__":
    main()
