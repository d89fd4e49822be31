"""Trains PPO on CartPole twice, killing workers the second time, and compares the weights.

With --checkpoint it trains once, saves after each update, and goes on from there when it is run
again. It needs only NumPy. The training code knows nothing of the kills.
"""

from __future__ import annotations

import argparse
import hashlib
import logging
import os
import pickle
import random
import signal
import sys
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

import vecenv

Array = np.ndarray[Any, Any]

NUM_ENVS, NUM_WORKERS, ROLLOUT_STEPS = 8, 4, 128
EPOCHS, MINIBATCHES = 8, 4
DISCOUNT, GAE_LAMBDA, CLIP, LEARNING_RATE = 0.99, 0.95, 0.2, 0.01
HIDDEN = 32
STEPS_BETWEEN_KILLS = 150


class Network:
    """One hidden layer, trained by Adam."""

    def __init__(self, inputs: int, outputs: int, rng: np.random.Generator) -> None:
        self.weights = [
            rng.normal(0, 1, (inputs, HIDDEN)),
            np.zeros(HIDDEN),
            rng.normal(0, 0.01, (HIDDEN, outputs)),
            np.zeros(outputs),
        ]
        self.moments = [np.zeros((2, *weight.shape)) for weight in self.weights]
        self.steps = 0

    def __call__(self, inputs: Array) -> Any:
        self.inputs, self.hidden = inputs, np.tanh(inputs @ self.weights[0] + self.weights[1])
        return self.hidden @ self.weights[2] + self.weights[3]

    def descend(self, slope: Array) -> None:
        """Takes the slope of the loss at each output of the last call."""
        inner = slope @ self.weights[2].T * (1 - self.hidden**2)
        gradients = [self.inputs.T @ inner, inner.sum(0), self.hidden.T @ slope, slope.sum(0)]
        self.steps += 1
        rate = LEARNING_RATE * np.sqrt(1 - 0.999**self.steps) / (1 - 0.9**self.steps)
        for weight, (mean, square), gradient in zip(self.weights, self.moments, gradients):
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient**2 - square)
            weight -= rate * mean / (np.sqrt(square) + 1e-8)


def chance_of_right(actor: Network, observations: Array) -> Any:
    return 1 / (1 + np.exp(-actor(observations)[:, 0]))


def advantages_of(values: Array, rewards: Array, terminated: Array, ended: Array) -> Array:
    """The row after an episode's end holds its last observation, so a truncation bootstraps."""
    advantages = np.zeros_like(values)
    for t in reversed(range(len(rewards))):
        surprise = rewards[t] + DISCOUNT * values[t + 1] * ~terminated[t] - values[t]
        advantages[t] = surprise + DISCOUNT * GAE_LAMBDA * advantages[t + 1] * ~ended[t]
    return advantages[:-1]


def improve(actor: Network, critic: Network, minibatch: list[Array]) -> None:
    observations, actions, old_chances, advantages, targets = minibatch
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    chances = chance_of_right(actor, observations)
    ratios = np.where(actions, chances, 1 - chances) / old_chances
    is_unclipped = np.where(advantages > 0, ratios < 1 + CLIP, ratios > 1 - CLIP)
    actor.descend((is_unclipped * advantages * ratios * (chances - actions))[:, None])
    critic.descend(critic(observations) - targets[:, None])


class Learner:
    """All that training carries from one update to the next, but for the envs."""

    def __init__(self, seed: int) -> None:
        self.rng = np.random.default_rng(seed)
        self.actor, self.critic = Network(4, 1, self.rng), Network(4, 1, self.rng)
        self.ended, self.running = np.zeros(NUM_ENVS, bool), np.zeros(NUM_ENVS)
        self.returns: list[float] = []
        self.updates = 0

    def update(self, envs: Any, observations: Array) -> Array:
        rows = []
        for _ in range(ROLLOUT_STEPS):
            chances = chance_of_right(self.actor, observations)
            actions = (self.rng.random(NUM_ENVS) < chances).astype(np.int64)
            # The step after an episode's end only resets that env.
            row = [observations, actions, np.where(actions, chances, 1 - chances), ~self.ended]
            observations, rewards, terminated, truncated, _ = envs.step(actions)
            self.ended = terminated | truncated
            rows.append([*row, rewards, terminated, self.ended])
            self.running += rewards
            self.returns = [*self.returns, *self.running[self.ended]][-16:]
            self.running[self.ended] = 0

        seen, taken, likelihoods, is_real, *outcomes = map(np.array, zip(*rows))
        values = self.critic(np.concatenate([seen, observations[None]]))[..., 0]
        advantages = advantages_of(values, *outcomes)
        columns = (seen, taken, likelihoods, advantages, advantages + values[:-1])
        batch = [column[is_real] for column in columns]
        for _ in range(EPOCHS):
            for chosen in np.array_split(self.rng.permutation(is_real.sum()), MINIBATCHES):
                improve(self.actor, self.critic, [column[chosen] for column in batch])
        self.updates += 1
        return observations


def save(checkpoint: Path, learner: Learner, envs: Any) -> None:
    """The new file replaces the old only once it is whole, so a kill leaves one of the two."""
    print(f"    saving update {learner.updates}", flush=True)
    partial = Path(f"{checkpoint}.partial")
    with partial.open("wb") as file:
        pickle.dump((learner, envs.state_dict()), file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(checkpoint)
    print("    saved", flush=True)


def train(envs: Any, updates: int, seed: int, checkpoint: Path | None = None) -> str:
    """Returns a digest of the weights."""
    if checkpoint and checkpoint.exists():
        learner, state = pickle.loads(checkpoint.read_bytes())
        observations, _ = envs.load_state_dict(state)
    else:
        learner = Learner(seed)
        observations, _ = envs.reset(seed=seed)
    while learner.updates < updates:
        observations = learner.update(envs, observations)
        if checkpoint:
            save(checkpoint, learner, envs)
        if learner.updates % 10 == 0 or learner.updates == updates:
            steps, mean = learner.updates * ROLLOUT_STEPS * NUM_ENVS, np.mean(learner.returns)
            print(f"    {steps:7,} steps: the last 16 episodes average {mean:.0f}")
    weights = learner.actor.weights + learner.critic.weights
    return hashlib.sha256(b"".join(weight.tobytes() for weight in weights)).hexdigest()[:16]


def make_envs() -> vecenv.AsyncVectorEnv:
    factories = [lambda: gymnasium.make("CartPole-v1")] * NUM_ENVS
    return vecenv.AsyncVectorEnv(factories, num_workers=NUM_WORKERS)


class Killer:
    """Sends SIGKILL to a random worker now and then, while a step is under way."""

    def __init__(self, envs: Any) -> None:
        self.envs, self.reset, self.steps = envs, envs.reset, 0

    def step(self, actions: Array) -> Any:
        self.steps += 1
        if self.steps % STEPS_BETWEEN_KILLS:
            return self.envs.step(actions)
        victim = random.choice(self.envs.worker_pids)
        self.envs.step_async(actions)
        os.kill(victim, signal.SIGKILL)
        return self.envs.step_wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path)
    arguments = parser.parse_args()
    if arguments.checkpoint:
        envs = make_envs()
        print("weights", train(envs, arguments.updates, arguments.seed, arguments.checkpoint))
        envs.close()
        return 0

    logging.getLogger("vecenv").setLevel(logging.ERROR)

    digests = set()
    for kills in (False, True):
        print("With kills:" if kills else "Left alone:")
        envs = make_envs()
        digest = train(Killer(envs) if kills else envs, arguments.updates, arguments.seed)
        replayed = sum(fault.recovery == "replayed" for fault in envs.faults)
        print(f"    {len(envs.faults)} workers died, {replayed} were replayed; weights {digest}")
        digests.add(digest)
        envs.close()
    print("The weights are the same, bit for bit." if len(digests) == 1 else "The weights differ.")
    return len(digests) - 1


if __name__ == "__main__":
    sys.exit(main())
