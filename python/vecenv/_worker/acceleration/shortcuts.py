"""Finds the envs whose wrappers C may go around: see python/bridge/acceleration/shortcut.h."""

from __future__ import annotations

from typing import Any

from gymnasium import Env, Wrapper
from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit

from vecenv._worker.acceleration.methods import is_stand_in

# The flags that are all True once a wrapper's step only hands on.
_FLAGS: dict[Any, tuple[str, ...]] = {
    TimeLimit: (),
    OrderEnforcing: ("_has_reset",),
    PassiveEnvChecker: ("checked_step", "checked_data_reuse"),
}


class Shortcuts:
    """For a worker that runs none of the user's code as it steps: all of its envs are built in."""

    def __init__(self, envs: list[Any]) -> None:
        self._envs = envs
        self._steps = {kind: kind.step for kind in (Wrapper, *_FLAGS)}

    def way_of(self, index: int) -> Any:
        """The stand-in for a MuJoCo env's `step` or None, the env, and its TimeLimit or None.
        Otherwise None, or NotImplemented if it is too early to tell."""
        layer, limit = self._envs[index], None
        while (kind := type(layer)) in _FLAGS:
            own = vars(layer)
            if "step" in own or kind.step is not self._steps[kind] or (kind is TimeLimit and limit):
                return None
            for flag in _FLAGS[kind]:
                if own.get(flag, True) is not True:
                    return NotImplemented
            layer, limit = layer.env, layer if kind is TimeLimit else limit
        if not isinstance(layer, Env) or isinstance(layer, Wrapper):
            return None
        stand_in = kind.step if is_stand_in(kind.step) and "step" not in vars(layer) else None
        return (stand_in, layer, limit) if Wrapper.step is self._steps[Wrapper] else None
