"""The env of the stored Python records. They replay only while it behaves just as it does now."""

import os

import gymnasium
import numpy as np


class Doomed(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self):
        self.counts = np.zeros(3)
        self.limit = self.is_armed = None

    def arm(self):
        self.is_armed = True

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.zeros(2)
        self.head = self.state[:1]
        return self.state, {}

    def step(self, action):
        self.counts[action] += 1
        if self.is_armed and self.counts.sum() == self.limit:
            os.abort()
        self.state += self.np_random.random(), np.random.random()
        return self.state, self.counts[0], bool(self.head[0] > 2), False, {}


class OldDoomed(Doomed):
    """With gym 0.21's API."""

    def reset(self):
        return super().reset()[0]

    def step(self, action):
        observation, reward, done, _, info = super().step(action)
        return observation, reward, done, info
