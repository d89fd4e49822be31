"""AtariPreprocessing reads the screen itself, and discards the RGB observation of every frame that
it steps through. Making those takes a fifth of its time, so they are left out."""

from __future__ import annotations

import functools
import sys
from typing import Any

from gymnasium import Wrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit

from vecenv._worker.acceleration import releases
from vecenv._worker.acceleration.methods import Recipe, Unfit, function_of

# They hand an observation on unread; the checker does once it has made its checks.
_BLIND = frozenset({OrderEnforcing, PassiveEnvChecker, RecordEpisodeStatistics, TimeLimit})


def _blind_way_to_game(wrapper: Any, game_class: type) -> Any:
    """The game under the wrapper, or None if anything might look at its observation."""
    layer = wrapper.env
    while type(layer) in _BLIND and "step" not in (own := vars(layer)):
        if not (own.get("checked_step", True) and own.get("checked_data_reuse", True)):
            return None
        layer = layer.env
    own = vars(layer) if type(layer) is game_class else None
    return (
        layer if own and not ("step" in own or "_get_obs" in own or own.get("sound_obs")) else None
    )


def _step(original: Any, game_class: type, wrapper: Any, action: Any) -> Any:
    game = _blind_way_to_game(wrapper, game_class)
    if game is None:
        return NotImplemented
    game._get_obs = type(None)
    try:
        return original(wrapper, action)
    finally:
        del game._get_obs


def _recipe(wrapper: Any) -> Recipe:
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


RECIPES = {("gymnasium.wrappers.atari_preprocessing", "AtariPreprocessing"): _recipe}
