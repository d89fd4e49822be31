"""Gymnasium's costly wrappers. The time limit, the order check and the episode statistics take
about 0.1 µs each, which a stand-in would not better."""

from __future__ import annotations

import collections
import functools
import types
from typing import Any, Callable

import gymnasium
import numpy as np
from gymnasium import wrappers
from gymnasium.wrappers.utils import RunningMeanStd

from vecenv._worker.acceleration.methods import PATCHED, Recipe, Unfit, bits_of

_SIZE, _CHECKED_STEPS = 11, 6
_STATE = ("obs_rms", "return_rms", "discounted_reward", "obs_queue", "stacked_obs")


class _Noise(gymnasium.Env[Any, Any]):
    def __init__(self, dtype: Any) -> None:
        self.observation_space = gymnasium.spaces.Box(-1, 1, (_SIZE,), dtype)
        self.action_space = gymnasium.spaces.Box(-1, 1, (_SIZE,))
        self._generator = np.random.default_rng(0)

    def draw(self) -> Any:
        return self._generator.normal(size=_SIZE).astype(self.observation_space.dtype)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        own = self.draw()
        return own, own[0], bool(own[1] > 0.5), False, {}


def _run(wrap: Callable[[Any], Any], method: Any) -> list[Any]:
    results = []
    for env in (_Noise(np.float32), _Noise(np.float64)):
        wrapper = wrap(env)
        for _ in range(_CHECKED_STEPS):
            result = method(wrapper, env.draw())
            state = [own for name, own in vars(wrapper).items() if name in _STATE]
            results.append(bits_of([result, *(getattr(own, "__dict__", own) for own in state)]))
    return results


def _check(wrap: Callable[[Any], Any]) -> Callable[[Any, Any], bool]:
    return lambda ours, theirs: _run(wrap, ours) == _run(wrap, theirs)


def _normalize_observation(layer: Any) -> Recipe:
    others = ((RunningMeanStd, "update"),)
    return Recipe(
        "observation", "normalize_observation", (RunningMeanStd,), _check(type(layer)), others
    )


def _normalize_reward(layer: Any) -> Recipe:
    others = ((RunningMeanStd, "update"), (gymnasium.Wrapper, "step"))
    check = _check(type(layer))
    return Recipe("step", "normalize_reward", (RunningMeanStd,), check, others, True)


def _clip_action(layer: Any) -> Recipe:
    constants = getattr(getattr(type(layer).__init__, "__code__", None), "co_consts", ())
    codes = tuple(own for own in constants if type(own) is types.CodeType)
    if [own.co_name for own in codes] != ["<lambda>"]:
        raise Unfit(PATCHED)
    return Recipe("action", "clip_action", codes, _check(type(layer)))


def _stack_frames(layer: Any) -> Recipe:
    if type(getattr(layer, "stacked_obs", None)) is not np.ndarray:
        raise Unfit("its frames are not arrays")
    check = _check(functools.partial(wrappers.FrameStackObservation, stack_size=3))
    return Recipe("step", "stack_frames", (collections.deque,), check, takes_step_result=True)


RECIPES = {
    ("gymnasium.wrappers.stateful_observation", "NormalizeObservation"): (_normalize_observation,),
    ("gymnasium.wrappers.stateful_observation", "FrameStackObservation"): (_stack_frames,),
    ("gymnasium.wrappers.stateful_reward", "NormalizeReward"): (_normalize_reward,),
    ("gymnasium.wrappers.transform_action", "ClipAction"): (_clip_action,),
}
