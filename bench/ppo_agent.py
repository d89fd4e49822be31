"""PPO's two networks, its loss and Adam, in NumPy, with CleanRL's sizes for continuous actions."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
WIDTH = 64
CLIP, VALUE_WEIGHT, LONGEST_GRADIENT = 0.2, 0.5, 0.5
LEARNING_RATE, ADAM_DECAYS, ADAM_EPSILON = 3e-4, (0.9, 0.999), 1e-5


class Samples(NamedTuple):
    observations: Array
    actions: Array
    log_densities: Array  # less a constant, which cancels in a ratio
    values: Array
    advantages: Array


def _orthogonal(draws: np.random.Generator, rows: int, columns: int) -> Array:
    left, _, right = np.linalg.svd(draws.normal(size=(rows, columns)), full_matrices=False)
    return np.asarray(left @ right)


def _forward(layers: list[Array], inputs: Array) -> list[Array]:
    """Each layer's input, and then the output. A layer's last row is its bias."""
    signals = [inputs]
    for layer in layers:
        total = signals[-1] @ layer[:-1] + layer[-1]
        signals.append(total if layer is layers[-1] else np.tanh(total))
    return signals


def _backward(layers: list[Array], signals: list[Array], slope: Array) -> list[Array]:
    gradients: list[Array] = []
    for layer, inputs in zip(layers[::-1], signals[-2::-1]):
        gradients[:0] = [(inputs.T @ slope).ravel(), slope.sum(0)]
        if layer is not layers[0]:
            slope = (slope @ layer[:-1].T) * (1 - inputs * inputs)
    return gradients


class Agent:
    def __init__(self, observation_size: int, action_size: int, dtype: Any = np.float32) -> None:
        self._draws = np.random.default_rng(0)
        hidden = [(observation_size, WIDTH, 2**0.5), (WIDTH, WIDTH, 2**0.5)]
        plan = [*hidden, (WIDTH, action_size, 0.01), *hidden, (WIDTH, 1, 1.0)]
        ends = np.cumsum([(rows + 1) * columns for rows, columns, _ in plan])
        # One vector, so that Adam takes a few calls. The layers are views of it.
        self.weights = np.zeros(ends[-1] + action_size, dtype)
        *parts, self._log_deviations = np.split(self.weights, ends)
        layers = [part.reshape(-1, columns) for part, (_, columns, _) in zip(parts, plan)]
        for layer, (rows, columns, gain) in zip(layers, plan):
            layer[:-1] = gain * _orthogonal(self._draws, rows, columns)
        self._actor, self._critic = layers[:3], layers[3:]
        self._moments = np.zeros((2, self.weights.size), dtype)
        self._updates = 0

    def _log_densities(self, noise: Array) -> Array:
        return np.asarray(-0.5 * (noise * noise).sum(1) - self._log_deviations.sum())

    def act(self, observations: Array) -> tuple[Array, Array]:
        """Draws actions, and gives their log densities."""
        means = _forward(self._actor, observations)[-1]
        noise = self._draws.standard_normal(means.shape, means.dtype)
        return means + noise * np.exp(self._log_deviations), self._log_densities(noise)

    def values(self, observations: Array) -> Array:
        return _forward(self._critic, observations)[-1][:, 0]

    def loss_and_gradient(self, samples: Samples) -> tuple[float, Array]:
        count = len(samples.values)
        advantages = samples.advantages - samples.advantages.mean()
        advantages /= advantages.std() + 1e-8
        actor = _forward(self._actor, samples.observations)
        deviations = np.exp(self._log_deviations)
        noise = (samples.actions - actor[-1]) / deviations
        ratios = np.exp(self._log_densities(noise) - samples.log_densities)
        free, clipped = -advantages * ratios, -advantages * ratios.clip(1 - CLIP, 1 + CLIP)
        density_slope = (free * (free >= clipped) / count)[:, None]

        critic = _forward(self._critic, samples.observations)
        change = critic[-1][:, 0] - samples.values
        error = change - samples.advantages
        clipped_error = change.clip(-CLIP, CLIP) - samples.advantages
        squares = np.maximum(error**2, clipped_error**2)
        value_slope = VALUE_WEIGHT / count * error * (error**2 == squares)

        loss = (np.maximum(free, clipped) + VALUE_WEIGHT / 2 * squares).mean()
        gradients = [
            *_backward(self._actor, actor, density_slope * noise / deviations),
            *_backward(self._critic, critic, value_slope[:, None]),
            (density_slope * (noise * noise - 1)).sum(0),
        ]
        return float(loss), np.concatenate(gradients)

    def learn(self, samples: Samples) -> None:
        _, gradient = self.loss_and_gradient(samples)
        gradient *= min(1, LONGEST_GRADIENT / (float(np.linalg.norm(gradient)) + 1e-6))
        self._updates += 1
        unbiased = []
        for moment, decay, newest in zip(self._moments, ADAM_DECAYS, (gradient, gradient**2)):
            moment += (1 - decay) * (newest - moment)
            unbiased.append(moment / (1 - decay**self._updates))
        self.weights -= LEARNING_RATE * unbiased[0] / (np.sqrt(unbiased[1]) + ADAM_EPSILON)
