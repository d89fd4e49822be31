"""The envs and wrappers whose checkpoints are known to be complete, and that have no effect outside
their process. test_builtin_envs.py proves each one.

Box2D's envs are absent: their physics world outlives a reset, and no checkpoint can see into it.
"""

from __future__ import annotations

import collections
import functools
import sys
import types
from collections.abc import Iterable
from typing import Any

from vecenv._worker.checkpoint import atari, mujoco_state
from vecenv._worker.checkpoint.nodes import Node
from vecenv._worker.checkpoint.plain_data import SCALARS

_MUJOCO = {
    "ant": "Ant",
    "half_cheetah": "HalfCheetah",
    "hopper": "Hopper",
    "humanoid": "Humanoid",
    "humanoidstandup": "HumanoidStandup",
    "inverted_double_pendulum": "InvertedDoublePendulum",
    "inverted_pendulum": "InvertedPendulum",
    "pusher": "Pusher",
    "reacher": "Reacher",
    "swimmer": "Swimmer",
    "walker2d": "Walker2d",
}
_GYMNASIUM = {
    "envs.classic_control.acrobot": "AcrobotEnv",
    "envs.classic_control.cartpole": "CartPoleEnv",
    "envs.classic_control.continuous_mountain_car": "Continuous_MountainCarEnv",
    "envs.classic_control.mountain_car": "MountainCarEnv",
    "envs.classic_control.pendulum": "PendulumEnv",
    "envs.toy_text.blackjack": "BlackjackEnv",
    "envs.toy_text.cliffwalking": "CliffWalkingEnv",
    "envs.toy_text.frozen_lake": "FrozenLakeEnv",
    "envs.toy_text.taxi": "TaxiEnv",
    **{f"envs.mujoco.{file}_v{v}": f"{name}Env" for file, name in _MUJOCO.items() for v in (4, 5)},
    "wrappers.atari_preprocessing": "AtariPreprocessing",
    "wrappers.common": "Autoreset OrderEnforcing PassiveEnvChecker RecordEpisodeStatistics "
    "TimeLimit",
    "wrappers.stateful_action": "StickyAction",
    "wrappers.stateful_observation": "DelayObservation FrameStackObservation "
    "MaxAndSkipObservation NormalizeObservation TimeAwareObservation",
    "wrappers.stateful_reward": "NormalizeReward",
    "wrappers.transform_action": "ClipAction RescaleAction",
    "wrappers.transform_observation": "DtypeObservation FilterObservation FlattenObservation "
    "GrayscaleObservation RescaleObservation ReshapeObservation ResizeObservation",
    "wrappers.transform_reward": "ClipReward",
}
# By name, so that checking imports nothing.
CLASSES = frozenset(
    [("ale_py.env", "AtariEnv")]
    + [(f"gymnasium.{file}", name) for file, names in _GYMNASIUM.items() for name in names.split()]
)

_PACKAGES = ("gymnasium", "ale_py", "numpy", "mujoco")
_STANDARD = SCALARS | {str, bytes, dict, list, tuple, collections.deque, collections.OrderedDict}
# Opaque objects that these classes may hold, since a reset or an adapter restores their state. The
# last is an enum that older releases of ale-py define in C.
_OPAQUE = ("EnvSpec", "MjModel", "MjData", "MujocoRenderer", "ALEInterface", "Action")


def _is_from_packages(module: Any) -> bool:
    return str(module).partition(".")[0] in _PACKAGES


def is_original(member: Any) -> bool:
    """Whether it is not a user's patch. A function is judged by its globals, since
    `functools.wraps` gives a patch the name of what it replaces."""
    if isinstance(member, property):
        return all(map(is_original, (member.fget, member.fset)))
    if isinstance(member, (staticmethod, classmethod)):
        return is_original(member.__func__)
    if type(member) is types.FunctionType:
        # `singledispatch` makes such a wrapper.
        if member.__globals__ is vars(functools) and hasattr(member, "__wrapped__"):
            return is_original(member.__wrapped__)
        return _is_from_packages(member.__globals__.get("__name__"))
    if type(member).__name__ in ("_lru_cache_wrapper", "AcceleratedMethod"):
        return is_original(member.__wrapped__)
    return not callable(member)


def _is_usual(part: Any) -> bool:
    """Whether it is something that the class could have put there itself."""
    if not isinstance(part, Node):
        if isinstance(part, type):
            return part in _STANDARD or _is_from_packages(part.__module__)
        is_usual = type(part) in _STANDARD or _is_from_packages(type(part).__module__)
        return is_original(part) if callable(part) else is_usual
    if part.kind is types.FunctionType:
        return is_original(part.reference())
    if part.kind is atari.Recorder:
        return True
    if type(part) is Node and part.kind.__name__ not in _OPAQUE:
        return False
    return part.kind in _STANDARD or _is_from_packages(part.kind.__module__)


def _reaches_outside(attributes: dict[str, Any]) -> bool:
    """Whether it was set up to have effects, or state, beyond what a checkpoint holds."""
    if "ale" in attributes and "env" not in attributes and atari.has_outside_state(attributes):
        return True
    if "model" in attributes and mujoco_state.has_callbacks():
        return True
    # The attribute and getrefcount's argument are two references. A third may be another env's.
    is_shared = attributes.get("_np_random") and sys.getrefcount(attributes["_np_random"]) > 2
    return bool(is_shared) or attributes.get("render_mode") == "human"


def is_for_drawing(value: Any) -> bool:
    """Whether it is pygame's, and so something that a built-in env's `render` can make again."""
    if type(value) in (list, dict):
        return all(map(is_for_drawing, value.values() if type(value) is dict else value))
    return type(value).__module__.partition(".")[0] == "pygame"


def is_builtin(layer: Any, parts: Iterable[Any]) -> bool:
    """`parts` are the baseline's constants and nodes for all that the layer holds."""
    kind = type(layer)
    if (kind.__module__, kind.__qualname__) not in CLASSES:
        return False
    bases = [base for base in kind.__mro__ if base.__module__ not in ("builtins", "typing", "abc")]
    return (
        all(is_original(member) for base in bases for member in vars(base).values())
        and all(map(_is_usual, parts))
        and not _reaches_outside(vars(layer))
    )
