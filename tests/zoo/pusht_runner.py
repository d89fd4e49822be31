"""Evaluates a policy on Push-T through the calls that diffusion_policy's runner makes."""

import functools
import uuid

import cloudpickle
import gymnasium
import numpy as np
import pusht_eval
from gymnasium import spaces

from kills import die_if_asked
from videos import Video

ACTIONS_PER_STEP = 8
STEPS = 20


class RecordedPushT:
    """Has gym 0.21's API, takes several actions in a step, and keeps its own rewards."""

    def __init__(self, index, buffered):
        self.index, self.buffered = index, buffered
        size = {"visualization_width": 96, "visualization_height": 96}
        self.env = gymnasium.make(pusht_eval.ENV_ID, **size)
        self.observation_space = self.env.observation_space
        self.action_space = spaces.Box(0, 512, (ACTIONS_PER_STEP, 2), np.float32)
        self.episode_seed = self.path = self.video = None

    def run_function(self, pickled):
        cloudpickle.loads(pickled)(self)

    def reset(self):
        self.rewards, self.done = [], False
        self.observation = self.env.reset(seed=self.episode_seed)[0]
        return self.observation

    def step(self, actions):
        for action in actions:
            if self.done:
                break
            self.observation, reward, terminated, truncated, _ = self.env.step(action)
            self.rewards.append(reward)
            self.done = terminated or truncated
            if self.path:
                self.video = self.video or Video(self.path, self.buffered)
                self.video.add(self.env.render())
        die_if_asked(self.index)
        return self.observation, max(self.rewards), self.done, {}

    def render(self):
        """Ends the video, and returns its path."""
        if self.video:
            self.video.close()
        self.video = None
        return self.path

    def close(self):
        self.render()


def init_function(seed, is_filmed):
    def init(env):
        env.render()
        # The worker makes the name up, so a call that ran twice would leave a stray video.
        env.path = f"{uuid.uuid4().hex}.mp4" if is_filmed else None
        env.episode_seed = seed

    return cloudpickle.dumps(init)


def factories(count, buffered):
    return [functools.partial(RecordedPushT, index, buffered) for index in range(count)]


def plan_actions(observations):
    """Heads for the example's target in equal strides."""
    pusher, target = observations[:, :2], pusht_eval.policy(observations)
    return np.linspace(pusher, target, ACTIONS_PER_STEP + 1, axis=1, dtype=np.float32)[:, 1:]


def evaluate(envs, init_functions, step):
    """Runs the episodes, a pool's worth at a time. Returns each one's rewards and video's path."""
    rewards, paths = [], []
    for first in range(0, len(init_functions), envs.num_envs):
        chunk = init_functions[first : first + envs.num_envs]
        envs.call_each("run_function", args_list=[(function,) for function in chunk])
        observations = envs.reset()
        for _ in range(STEPS):
            observations = step(plan_actions(observations))[0]
        paths += envs.render()
        rewards += envs.get_attr("rewards")
    return rewards, paths
