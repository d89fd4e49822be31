"""Python envs as a command line names them: a Gymnasium id, or "module:factory"."""

from __future__ import annotations

import functools
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

import gymnasium

# The packages that register ids in a namespace of another name. Atari's older ids have none.
_PACKAGES = {"ALE": "ale_py", "": "ale_py", "dm_control": "shimmy", "bsuite": "shimmy"}


def _register(name: str) -> None:
    """Imports the package of an id that is not known yet, as a script would have."""
    known = (spec.id.rpartition("-v")[0] for spec in gymnasium.registry.values())
    if ":" in name or name in gymnasium.registry or name in known:
        return
    namespace = name.rpartition("/")[0]
    package = _PACKAGES.get(namespace, namespace)
    if package.isidentifier() and importlib.util.find_spec(package):
        importlib.import_module(package)


def find(name: str) -> Any:
    """From "module:attribute", or None."""
    module, has_module, path = name.rpartition(":")
    if not (has_module and all(part.isidentifier() for part in path.split("."))):
        return None
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def make(name: str, options: dict[str, Any], env_in_batch: int, cycles: bool = False) -> Any:
    """With `cycles`, a list of factories starts over at its end."""
    try:
        factory = find(name)
    except AttributeError:
        # It may be Gymnasium's "module:Id", with no version.
        if not any(spec.name == name.rpartition(":")[2] for spec in gymnasium.registry.values()):
            raise
        factory = None
    if factory is None:
        _register(name)
        return gymnasium.make(name, **options)
    if not isinstance(factory, Sequence):
        return factory(**options)
    if cycles and factory:
        env_in_batch %= len(factory)
    if env_in_batch >= len(factory):
        raise ValueError(
            f"{name} holds {len(factory)} factories, so there is no env {env_in_batch}."
        )
    return factory[env_in_batch](**options)
