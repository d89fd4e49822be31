"""Carries the learner's env registrations to workers that do not run its main module."""

from __future__ import annotations

import contextlib
import copy
import importlib
import pickle
import sys
import warnings
from typing import Any

import cloudpickle
import gymnasium


def _old_gyms_registry() -> Any:
    registry = importlib.import_module("gym.envs.registration").registry
    return registry if isinstance(registry, dict) else registry.env_specs


def _specs() -> list[Any]:
    specs = list(gymnasium.registry.values())
    if "gym.envs.registration" in sys.modules:
        # Not gym's own envs: loading their specs would import gym, which registers them anyway.
        old = _old_gyms_registry().values()
        specs += [spec for spec in old if not str(spec.entry_point).startswith("gym.")]
    return specs


def pickled() -> list[bytes]:
    found = []
    for spec in _specs():
        entry_point = spec.entry_point
        if isinstance(entry_point, str) and entry_point.startswith("__main__:"):
            creator = getattr(sys.modules["__main__"], entry_point.partition(":")[2], None)
            spec = copy.copy(spec)
            spec.entry_point = creator or entry_point
        # If a factory needs a spec that cannot be pickled, `gymnasium.make` will report it missing.
        with contextlib.suppress(Exception):
            found.append(cloudpickle.dumps(spec))
    return found


def adopt(registrations: list[bytes]) -> None:
    if registrations:
        # An env's own package may register it once more when it is imported.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
    for own in registrations:
        with contextlib.suppress(Exception):
            spec = pickle.loads(own)
            is_old = type(spec).__module__.startswith("gym.")
            (_old_gyms_registry() if is_old else gymnasium.registry)[spec.id] = spec
