"""A PPO learner for any vector env that resets in the step after an episode's end.

It has CleanRL's settings for continuous actions, with the 2,048 steps of a rollout divided among
the envs. EnvPool takes no wrappers, so the learner itself normalises and clips for every library.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from ppo_agent import Agent, Array, Samples

ROLLOUT_STEPS, EPOCHS, MINIBATCHES = 2048, 10, 32
DISCOUNT, TRACE_DECAY = 0.99, 0.95
LARGEST = 10  # of a normalised observation or reward


class Moments:
    """The mean and the variance of all rows so far."""

    def __init__(self) -> None:
        self.mean: Any = 0.0
        self._variance: Any = 1.0
        self._count = 1e-4

    def add(self, rows: Array) -> None:
        self._count += len(rows)
        share, gap = len(rows) / self._count, rows.mean(0) - self.mean
        self.mean += share * gap
        self._variance += share * (rows.var(0) - self._variance + (1 - share) * gap**2)

    def scaled(self, rows: Array) -> Array:
        scaled: Array = rows / np.sqrt(self._variance + 1e-8)
        return scaled.clip(-LARGEST, LARGEST).astype(np.float32)


def advantages_of(rewards: Array, values: Array, terminated: Array, ended: Array) -> Array:
    """`values` has one more row than the rest, for the observations after the last step."""
    advantages: Array = rewards + DISCOUNT * values[1:] * ~terminated - values[:-1]
    for step in reversed(range(len(rewards) - 1)):
        advantages[step] += DISCOUNT * TRACE_DECAY * advantages[step + 1] * ~ended[step]
    return advantages


class Learner:
    def __init__(self, envs: Any, num_envs: int) -> None:
        # The matrices are small, and BLAS's spinning threads would take cores from the envs.
        threadpool_limits(1, "blas")
        self._envs = envs
        self._space = envs.single_action_space
        self._draws = np.random.default_rng(0)
        self._seen, self._returned = Moments(), Moments()
        self._returns = np.zeros(num_envs)
        self._ended = np.zeros(num_envs, bool)
        self._observations = self._normalized(envs.reset()[0])
        self.agent = Agent(self._observations.shape[1], self._space.shape[0])

    def _normalized(self, observations: Array) -> Array:
        self._seen.add(observations)
        return self._seen.scaled(observations - self._seen.mean)

    def _step(self) -> tuple[Array, ...]:
        before, is_reset = self._observations, self._ended
        actions, log_densities = self.agent.act(before)
        clipped = actions.clip(self._space.low, self._space.high).astype(self._space.dtype)
        observations, rewards, terminated, truncated, _ = self._envs.step(clipped)
        self._observations = self._normalized(observations)
        self._ended = terminated | truncated
        self._returns = DISCOUNT * self._returns * ~is_reset + rewards
        self._returned.add(self._returns)
        rewards = self._returned.scaled(rewards)
        return before, actions, log_densities, rewards, terminated, self._ended, is_reset

    def iterate(self) -> int:
        """Takes a rollout and learns from it. Returns the count of env steps and resets."""
        steps = [self._step() for _ in range(ROLLOUT_STEPS // len(self._ended))]
        observations, actions, log_densities, rewards, terminated, ended, is_reset = (
            np.array(column) for column in zip(*steps)
        )
        values = np.array([self.agent.values(own) for own in (*observations, self._observations)])
        advantages = advantages_of(rewards, values, terminated, ended)
        columns = (observations, actions, log_densities, values[:-1], advantages)
        kept = [column[~is_reset] for column in columns]
        for _ in range(EPOCHS):
            for chosen in np.array_split(self._draws.permutation(len(kept[0])), MINIBATCHES):
                self.agent.learn(Samples(*(column[chosen] for column in kept)))
        return int(is_reset.size)
