"""Envs and helpers for the tests of saving and loading."""

import pickle

import gymnasium
import numpy as np
from gymnasium import spaces

from support.comparisons import assert_identical, comparable


class Walker(gymnasium.Env):
    """Keeps its position where no checkpoint sees it, so only a replay brings an episode back."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(3)

    def __init__(self, noise=None, effect=None, ending=0.1):
        self.noise, self.effect, self.ending = noise, effect, ending
        self.episodes, self.stride = 0, 1.0
        position = [0.0]
        self.move = lambda distance: position.append(position.pop() + distance) or position[0]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episodes += 1
        self.move(-self.move(0))
        return self._observe(self.np_random.random()), {"episodes": self.episodes}

    def step(self, action):
        if self.effect:
            self.effect(int(action))
        distance = self.stride * action * self.np_random.random() + (self.noise or float)()
        is_over = self.np_random.random() < self.ending
        return self._observe(distance), distance, is_over, False, {"distance": distance}

    def _observe(self, distance):
        return np.array([self.move(distance), self.episodes])

    def hurry(self):
        self.stride *= 2


class Declared(Walker):
    vecenv_complete = True


def wrapped_cartpole():
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("CartPole-v1"))
    env = gymnasium.wrappers.NormalizeReward(gymnasium.wrappers.NormalizeObservation(env))
    return gymnasium.wrappers.FrameStackObservation(env, 3)


def play(envs, steps):
    """Steps with the action space's own generator, and returns all that came back."""
    results = []
    for _ in range(steps):
        *columns, infos = envs.step(envs.action_space.sample())
        results.append((*columns, comparable(infos)))
        done = columns[2] | columns[3]
        if done.any() and envs.autoreset_mode.value == "Disabled":
            results.append(envs.reset(options={"reset_mask": done})[0])
    return results


def started(envs, steps=17):
    envs.reset(seed=1)
    envs.action_space.seed(2)
    play(envs, steps)
    return envs


def assert_resumes(saving, loading, steps=30):
    """Returns `infos["exact"]`."""
    latest = saving.observations
    state = pickle.loads(pickle.dumps(saving.state_dict()))
    observations, infos = loading.load_state_dict(state)
    assert_identical(observations, latest)
    assert_identical(play(loading, steps), play(saving, steps))
    return infos["exact"].tolist()
