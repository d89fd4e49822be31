"""Scores a policy on gym-pusht, one episode for each seed, whether or not workers die.

pip install gym-pusht
"""

from __future__ import annotations

import argparse
import os
import random
import signal
from typing import Any

import gymnasium
import numpy as np

import vecenv

Array = np.ndarray[Any, Any]

ENV_ID = "gym_pusht:gym_pusht/PushT-v0"
FIRST_SEED = 100_000
GOAL = np.array([256, 256, np.pi / 4])
CLEARANCE = 105  # from the T's centre of mass, in pixels


def rounded_rewards(env: Any) -> Any:
    """The reward's last bits differ between instances, and replay compares every bit."""
    return gymnasium.wrappers.TransformReward(env, lambda reward: round(float(reward), 6))


def centre_of_mass(pose: Array) -> Any:
    """Points are complex numbers here."""
    return pose[..., 0] + 1j * pose[..., 1] + 45j * np.exp(1j * pose[..., 2])


def policy(observations: Array) -> Array:
    """Goes round the T, and pushes it towards the goal without turning it. Put yours here."""
    centre = centre_of_mass(observations[:, 2:])
    pusher = observations[:, 0] + 1j * observations[:, 1]
    error = centre - centre_of_mass(GOAL)
    outwards = np.exp(1j * np.angle(pusher - centre))
    turn = np.angle(error / outwards)
    round_it = centre + CLEARANCE * outwards * np.exp(1j * np.clip(turn, -0.4, 0.4))
    push = pusher - np.minimum(abs(error), 15) * np.exp(1j * (np.angle(error) - turn))
    target = np.where(abs(turn) < 0.35, push, round_it)
    return np.stack([target.real, target.imag], axis=1).clip(0, 512).astype(np.float32)


def evaluate(envs: Any, kill_at: set[int]) -> Array:
    """An episode's score is its best reward. One that is over is stepped no further."""
    observations, _ = envs.reset(seed=FIRST_SEED)
    ids, scores, step = np.arange(envs.num_envs), np.zeros(envs.num_envs), 0
    while len(ids):
        step += 1
        if step in kill_at:
            os.kill(envs.worker_pids[random.choice(ids.tolist())], signal.SIGKILL)
        observations, rewards, terminated, truncated, _ = envs.step(policy(observations), ids)
        scores[ids] = np.maximum(scores[ids], rewards)
        goes_on = ~(terminated | truncated)
        ids, observations = ids[goes_on], observations[goes_on]
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--episodes", type=int, default=16)
    parser.add_argument("--kill-at", type=int, nargs="*", default=[], metavar="STEP")
    arguments = parser.parse_args()

    # An episode that a fault cut short would be a wrong score, so that raises instead.
    envs = vecenv.make_vec(
        ENV_ID,
        arguments.episodes,
        wrappers=[rounded_rewards],
        num_workers="auto",
        on_fault="replay_or_raise",
    )
    scores = evaluate(envs, set(arguments.kill_at))
    for episode, score in enumerate(scores):
        print(f"seed {FIRST_SEED + episode}: {score:.6f}")
    print(f"mean score {scores.mean():.6f}; {len(envs.faults)} workers died and were replayed")
    envs.close()


if __name__ == "__main__":
    main()
