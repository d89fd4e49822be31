"""The wrappers that most training scripts put around an env."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium import wrappers

Env = gymnasium.Env[Any, Any]


def _clipped(value: Any) -> Any:
    return np.clip(value, -10, 10)


def continuous_control(env: Env) -> Env:
    """The stack that CleanRL's ppo_continuous_action.py uses."""
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(env))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(env, _clipped, env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env, gamma=0.99), _clipped)


def atari(env: Env) -> Env:
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(env), 4)
