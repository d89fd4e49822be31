"""An env and a policy to evaluate, and the plain loop whose results `evaluate` must give."""

import gymnasium
import numpy as np
from gymnasium import spaces


class Walk(gymnasium.Env):
    """Its length and its rewards follow from the seed and the actions. `hook(seed, step)` runs in
    each reset, with step 0, and in each step."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, hook=None, render_mode=None):
        self.hook, self.render_mode = hook, render_mode
        self.seeds, self.total_steps = [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.seed, self.steps, self.options = seed or 0, 0, options
        self.length = (options or {}).get("length", self.np_random.integers(1, 6) ** 2)
        return self.observe(), {"seed": seed}

    def observe(self):
        if self.hook:
            self.hook(self.seed, self.steps)
        return np.array([self.np_random.normal(), self.seed, self.steps])

    def step(self, action):
        self.steps += 1
        self.total_steps += 1
        reward = self.np_random.random() * (1 + action)
        is_over, is_odd = bool(self.steps >= self.length), bool(self.seed % 2)
        info = {
            "seed": self.seed,
            "deep": {"steps": self.steps},
            **({"odd": "y"} if is_odd else {}),
        }
        return self.observe(), reward, is_over and is_odd, is_over and not is_odd, info

    def render(self):
        """Its sides are odd, and its brightness shows the step."""
        return np.full((33, 47, 3), 20 + 8 * self.steps, np.uint8)


def policy(observations, infos=None):
    return (observations[:, 0] > 0).astype(np.int64)


def plain_loop(factory, episodes, policy=policy, max_steps=None):
    env, results = factory(), []
    for episode in episodes:
        given = {"options": None, **(episode if isinstance(episode, dict) else {"seed": episode})}
        observation, _ = env.reset(**given)
        total, length, terminated, truncated = 0.0, 0, False, False
        while not (terminated or truncated or length == max_steps):
            observation, reward, terminated, truncated, info = env.step(
                policy(observation[None])[0]
            )
            total, length = total + float(reward), length + 1
        outcome = {"return": total, "length": length, "terminated": terminated, "info": info}
        results.append({**given, **outcome})
    return results


def never(observations, infos):
    raise AssertionError("no episode should have been run")


class Watcher:
    """The policy, which notes the episodes that start, and calls `hook(turn)` first."""

    def __init__(self, hook=None):
        self.hook, self.turns, self.started = hook, 0, []

    def __call__(self, observations, infos):
        self.turns += 1
        self.started += infos["episode_index"][infos["episode_start"]].tolist()
        if self.hook:
            self.hook(self.turns)
        return policy(observations)
