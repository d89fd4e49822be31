"""In a worker, C takes the place of these classes' costly methods, and gives the same bits:

- Gymnasium's MuJoCo envs, v5 and v4, over your own MuJoCo;
- `NormalizeObservation`, `NormalizeReward`, `ClipAction` and `FrameStackObservation`, on arrays.

Under `AtariPreprocessing`, the frames that it discards are not converted to RGB, and at the usual
settings only the rows of the screen that have changed are resized. Around any
[known](recovery.md#checkpoints) env, C also does the work of `gymnasium.make`'s default wrappers.

The objects stay Gymnasium's, with the same attributes, so resets, rendering, calls, checkpoints and
your own wrappers work as before. Each process first compares C with Python on a copy.

Python is used for a subclass, a patched method, `render_mode="human"`, an attribute or an action of
an unusual type, and a release that is not known: Gymnasium other than 1.0 to 1.4 or with edited
files, NumPy after 2, MuJoCo after 4, or ale-py after 0.12. `envs.stats()` then says why.
`accelerate=False` leaves everything to Python.

One thing differs. In a worker with such a MuJoCo env, MuJoCo's profiler is off, so the durations in
`data.timer` stay 0, unless you have given it a clock of your own with `mujoco.set_mjcb_time`.
"""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any, Callable

from vecenv._common import bridge
from vecenv._worker.acceleration import atari, mujoco_envs, releases, wrappers
from vecenv._worker.acceleration.methods import PATCHED, Recipe, Unfit, is_stand_in, stand_in
from vecenv._worker.acceleration.shortcuts import Shortcuts

# By name, so that looking imports nothing.
_RECIPES = {**mujoco_envs.RECIPES, **wrappers.RECIPES, **atari.RECIPES}
# For each class, why it has been left to Python, or "".
_reasons: dict[str, str] = {}
_REPORT_SIZE = 767  # ACCELERATION_TEXT_SIZE in runtime/protocol/segment_layout.h, less its NUL


def _note(kind: type, reason: str) -> None:
    _reasons[kind.__name__] = _reasons.get(kind.__name__) or " ".join(reason.split())
    text = "".join(f"{name}: {why}\n" for name, why in _reasons.items()).encode(errors="replace")
    # A line that was cut before its reason would read as an accelerated class.
    bridge.report_acceleration(text[: text.rfind(b"\n", 0, _REPORT_SIZE) + 1])


def _recipes_for(kind: type) -> tuple[Callable[[Any], Recipe], ...]:
    return _RECIPES.get((kind.__module__, kind.__qualname__), ())


def _replace_method(kind: type, recipe: Recipe) -> None:
    refusals: list[str] = []
    trial = stand_in(kind, recipe, refusals.append)
    try:
        is_same = not recipe.check or recipe.check(trial, trial.__wrapped__)
    except Exception as error:
        raise Unfit(f"comparing it with Python raised {error!r:.80}") from None
    if refusals or not is_same:
        raise Unfit(refusals[0] if refusals else "C and Python gave different bits here")
    setattr(kind, recipe.method, stand_in(kind, recipe, lambda reason: _note(kind, reason)))
    recipe.on_install()


def _note_bypasses(layer: Any) -> None:
    """An attribute may hide a stand-in, or hold a method that was bound before there was one."""
    kind = type(layer)
    for name, value in getattr(layer, "__dict__", {}).items():
        if is_stand_in(vars(kind).get(name)):
            _note(kind, PATCHED)
        elif type(value) is types.MethodType:
            owner = type(value.__self__)
            stand_ins = filter(is_stand_in, vars(owner).values())
            if any(own.__wrapped__ is value.__func__ for own in stand_ins):
                _note(owner, f"{kind.__name__}.{name} holds its Python method")


def install(layers: Iterable[Any]) -> None:
    """Takes the worker's envs and wrappers. It changes their classes, and none of the objects."""
    _reasons.clear()
    layers, seen = list(layers), set()
    for layer in layers:
        kind = type(layer)
        if kind not in seen and _recipes_for(kind):
            try:
                releases.require_known()
                for make_recipe in _recipes_for(kind):
                    _replace_method(kind, make_recipe(layer))
                _note(kind, "")
            except Unfit as reason:
                _note(kind, str(reason))
        elif kind not in seen and (base := next(filter(_recipes_for, kind.__mro__), None)):
            _note(kind, f"it is a subclass of {base.__name__}")
        seen.add(kind)
    for layer in layers:
        _note_bypasses(layer)


def way_finder(envs: list[Any]) -> Any:
    """For built-in envs, after `install`. None under a release that is not known."""
    try:
        releases.require_known()
    except Unfit:
        return None
    return Shortcuts(envs).way_of
