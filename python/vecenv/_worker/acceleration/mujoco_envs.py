"""The step of Gymnasium's MuJoCo envs. python/bridge/acceleration/mujoco_tasks.h has the tasks."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import types
from typing import Any

import gymnasium
import numpy as np

from vecenv._worker.acceleration import releases
from vecenv._worker.acceleration.methods import PATCHED, Recipe, Unfit, bits_of
from vecenv._worker.checkpoint import builtin_envs, mujoco_state

_FUNCTIONS = ("mj_step", "mj_rnePostConstraint")
# Enough for an ant to reach the ground.
_CHECKED_STEPS = 8


def _copy_of(env: Any) -> Any:
    """It shares the model, which a step does not change, and has none of the user's functions."""
    mujoco, twin = sys.modules["mujoco"], object.__new__(type(env))
    vars(twin).update({name: own for name, own in vars(env).items() if not callable(own)})
    twin.data, twin.render_mode = mujoco.MjData(env.model), None
    twin.data.qpos, twin.data.qvel = env.data.qpos, env.data.qvel
    mujoco.mj_forward(env.model, twin.data)
    return twin


def _check(env: Any, *steps: Any) -> bool:
    low, high = env.model.actuator_ctrlrange.T
    drawn = np.random.default_rng(0).uniform(low, high, (_CHECKED_STEPS, len(low)))
    actions = [own.astype(np.float32) if index % 2 else own for index, own in enumerate(drawn)]
    runs = []
    for step in steps:
        twin = _copy_of(env)
        runs.append([bits_of((step(twin, own), twin.data.cfrc_ext)) for own in actions])
    return runs[0] == runs[1]


@functools.cache
def timer_pointer() -> ctypes.c_void_p | None:
    library = ctypes.CDLL(sys.modules["mujoco"]._functions.__file__)
    with contextlib.suppress(ValueError):
        return ctypes.c_void_p.in_dll(library, "mjcb_time")
    return None


def _stop_timers() -> None:
    """With each new MjData, the bindings turn on MuJoCo's profiler, which takes up to a fifth of a
    step to read the clock. They offer no way to turn it off."""
    if not sys.modules["mujoco"].get_mjcb_time() and (pointer := timer_pointer()) is not None:
        pointer.value = None


def _recipe(env: Any) -> Recipe:
    mujoco, kind = sys.modules["mujoco"], type(env)
    releases.require_release(mujoco, (2, 3), (5,))
    functions = [getattr(mujoco, name) for name in _FUNCTIONS]
    if any(type(own) is not types.BuiltinFunctionType for own in functions):
        raise Unfit(PATCHED)
    if mujoco_state.has_callbacks():
        raise Unfit("a comparison with Python would run your MuJoCo callback")
    is_v4, copies_tendons = kind.__module__.endswith("v4"), releases.release_of(gymnasium) >= (1, 4)
    return Recipe(
        "step",
        "mujoco_step",
        (kind.__name__, is_v4, copies_tendons, *functions, np, {}),
        functools.partial(_check, env),
        others=tuple((mujoco, name) for name in _FUNCTIONS),
        on_install=_stop_timers,
    )


RECIPES = {key: (_recipe,) for key in builtin_envs.CLASSES if ".mujoco." in key[0]}
