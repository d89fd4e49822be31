"""The envs that more than one test module uses."""

import random

import gymnasium
import numpy as np
from gymnasium import spaces

ZEROS = np.zeros(4, np.int64)
DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


class Counter(gymnasium.Env):
    """Observes a random tag for the episode, and the steps in it. Hooks run in its methods."""

    observation_space = spaces.Box(0, 2**40, (2,), np.int64)
    action_space = spaces.Discrete(2)

    def __init__(self, length=100, **hooks):
        self.length = length
        self.hooks = hooks
        self.reward = 1.0
        self.resets = 0
        self._run_hook("start")

    def _run_hook(self, name):
        return self.hooks.get(name, lambda: None)()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.resets += 1
        self._run_hook("reset")
        self._run_hook(f"reset{self.resets}")
        self.options = options
        self.state = np.array([self.np_random.integers(2**40), 0])
        return self.state, {}

    def step(self, action):
        self.state[1] += 1
        self._run_hook("step")
        self._run_hook(f"step{self.state[1]}")
        return self.state, self.reward, bool(self.state[1] >= self.length), False, {}

    def poke(self):
        return self._run_hook("poke")

    def run(self, function, *args, **kwargs):
        return function(*args, **kwargs)

    def close(self):
        self._run_hook("close")


def counters(special=2, length=100, **hooks):
    """Four factories, of which one has the hooks."""
    return [
        lambda env=env: Counter(length, **(hooks if env == special else {})) for env in range(4)
    ]


class Fixed(gymnasium.Env):
    """Always gives the observation, reward and info that it was made with."""

    def __init__(self, space=None, observation=0, info=None, action_space=None, reward=0.0):
        self.observation_space = spaces.Discrete(2) if space is None else space
        self.action_space = spaces.Discrete(2) if action_space is None else action_space
        self.observation, self.reward = observation, reward
        self.info = {} if info is None else info

    def reset(self, *, seed=None, options=None):
        return self.observation, self.info

    def step(self, action):
        self.action = action
        return self.observation, self.reward, False, False, self.info


class Levels(gymnasium.Env):
    """Shows its level and its step. The next level is drawn at one reset and shown at the next, so
    no replay of a single episode can tell whether the draw was right."""

    observation_space = spaces.Box(0, 2**62, (2,), np.int64)
    action_space = spaces.Discrete(2)

    def __init__(self, draw=int, effect=None, length=5):
        self.draw, self.effect, self.length = draw, effect, length
        self.coming = self.total = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.coming, self.steps = self.coming, self.draw(), 0
        return np.array([self.level, 0]), {}

    def step(self, action):
        self.steps += 1
        self.total += 1
        if self.effect:
            self.effect(self.total)
        return np.array([self.level, self.steps]), 1.0, self.steps == self.length, False, {}

    def run(self, function):
        return function(self)


def run(envs, steps):
    """Returns how many steps env 0 took, as opposed to resets and truncations."""
    return sum(int(envs.step(np.zeros(envs.num_envs, int))[1][0]) for _ in range(steps))


class Curriculum(gymnasium.Env):
    """Gets harder as it is played, and draws from every kind of generator."""

    observation_space = spaces.Box(-np.inf, np.inf, (5,), np.float64)

    def __init__(self):
        self.action_space = spaces.Discrete(3)
        self.level = 0
        self.scores = {}
        self.layouts = random.Random(7)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            np.random.seed(seed)
            random.seed(seed)
            self.action_space.seed(seed)
        self.level += sum(self.scores.values()) % 2
        self.left = 4 + self.layouts.randrange(5)
        return self.observe(), {"level": self.level}

    def observe(self):
        draws = np.random.randn(), random.random(), self.np_random.random()
        return np.array([*draws, self.action_space.sample(), self.level])

    def step(self, action):
        self.left -= 1
        self.scores[self.level] = self.scores.get(self.level, 0) + int(action)
        return self.observe(), self.scores[self.level], self.left == 0, False, {}


class Sampler(gymnasium.Env):
    """Observes an array of every dtype."""

    action_space = spaces.Discrete(2)

    def __init__(self):
        leaves = {name: spaces.Box(0, 1, (3, 2), np.dtype(name).type) for name in DTYPES}
        nested = spaces.Tuple([spaces.Discrete(9), spaces.Text(5), spaces.Box(0, 1, (0, 2))])
        self.observation_space = spaces.Dict({**leaves, "nested": nested})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        return self.observation_space.sample(), {}

    def step(self, action):
        return (
            self.observation_space.sample(),
            float(action),
            self.np_random.random() < 0.3,
            False,
            {},
        )
