"""AtariPreprocessing reads the screen itself, and discards the RGB observation of every frame that
it steps through. Making those takes a fifth of its time, so they are left out.
python/bridge/acceleration/atari.c makes its own observation."""

from __future__ import annotations

import functools
import sys
import types
from typing import Any

import numpy as np
from gymnasium import Wrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit

from vecenv._worker.acceleration import releases
from vecenv._worker.acceleration.methods import PATCHED, Recipe, Unfit, bits_of, function_of

# They hand an observation on unread; the checker does once it has made its checks.
_BLIND = frozenset({OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit})


def _step(original: Any, game_class: type, wrapper: Any, action: Any) -> Any:
    inner = game = wrapper.env
    has_work = False
    while (kind := type(game)) in _BLIND and "step" not in (own := vars(game)):
        if not (own.get("checked_step", True) and own.get("checked_data_reuse", True)):
            return NotImplemented
        has_work = has_work or not (kind is PassiveEnvChecker or own.get("_has_reset"))
        game = game.env
    if kind is not game_class or "step" in (own := vars(game)) or "_get_obs" in own:
        return NotImplemented
    if own.get("sound_obs"):
        return NotImplemented
    game._get_obs, wrapper.env = type(None), inner if has_work else game
    try:
        return original(wrapper, action)
    finally:
        wrapper.env = inner
        del game._get_obs


def _step_recipe(wrapper: Any) -> Recipe:
    game = wrapper.env
    while type(game) in _BLIND:
        game = game.env
    kind = type(game)
    if (kind.__module__, kind.__qualname__) != ("ale_py.env", "AtariEnv"):
        raise Unfit(f"the {kind.__name__} inside it may read every frame")
    releases.require_release(sys.modules["ale_py"], (0, 9), (0, 13))
    step = functools.partial(_step, function_of(type(wrapper), "step"), kind)
    others = tuple((own, "step") for own in (*_BLIND, Wrapper, kind))
    # There is nothing to compare: the original runs, and does not use what is left out.
    return Recipe("step", "call_python", (step,), None, others)


def _compare_observations(kind: Any, *methods: Any) -> bool:
    """Another build of OpenCV might choose its method by the image's size."""
    twin, generator = object.__new__(kind), np.random.default_rng(0)
    vars(twin).update(frame_skip=4, screen_size=(84, 84), grayscale_obs=True)
    vars(twin).update(scale_obs=False, grayscale_newaxis=False)
    twin.obs_buffer = list(np.zeros((2, 210, 160), np.uint8))
    for rows in (slice(None), slice(207, None), slice(3, 60), slice(0, None, 11), slice(0)):
        for screen in twin.obs_buffer:
            screen[rows] = generator.integers(0, 256, screen[rows].shape)
        ours, theirs = (bits_of(method(twin)) for method in methods)
        if ours != theirs:
            return False
    return True


def _observation_recipe(wrapper: Any) -> Recipe:
    cv2: Any = sys.modules["cv2"]
    if type(cv2.resize) is not types.BuiltinFunctionType:
        raise Unfit(PATCHED)
    context: Any = (cv2.resize, cv2.INTER_AREA, {})
    check = functools.partial(_compare_observations, type(wrapper))
    return Recipe("_get_obs", "atari_observation", context, check, ((cv2, "resize"),))


# In this order, since the second notes what the class has as `_get_obs`.
_STEPS = (_observation_recipe, _step_recipe)
RECIPES = {("gymnasium.wrappers.atari_preprocessing", "AtariPreprocessing"): _STEPS}
