"""What `make_vec` can tell of an env from its spec, without building it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec

# The classes in these packages keep their state in their instances.
_ENVS = ("gymnasium.envs.", "ale_py.env.")
_WRAPPERS = ("gymnasium.wrappers.",)


def _is_from(entry_point: Any, packages: tuple[str, ...]) -> bool:
    """Takes a class, or "module:Class". A subclass has the module that defines it."""
    if isinstance(entry_point, str):
        return f"{entry_point.partition(':')[0]}.".startswith(packages)
    return isinstance(entry_point, type) and f"{entry_point.__module__}.".startswith(packages)


def _is_known(entry_point: Any, arguments: Iterable[Any], packages: tuple[str, ...]) -> bool:
    """A function among the arguments is unknown code, as in `TransformReward`."""
    if isinstance(entry_point, functools.partial):
        bound = [*arguments, *entry_point.args, *entry_point.keywords.values()]
        return _is_known(entry_point.func, bound, packages)
    return _is_from(entry_point, packages) and not any(map(callable, arguments))


def is_safe_to_pack(spec: EnvSpec, kwargs: Mapping[str, Any], wrappers: Iterable[Any]) -> bool:
    """Whether several of the env in one process are known to give the results of one in each."""
    # A process has one pygame window, and one current OpenGL context.
    mode = kwargs.get("render_mode")
    shares_display = mode == "human" or (
        mode is not None and _is_from(spec.entry_point, ("gymnasium.envs.mujoco.",))
    )
    layers = [(own.entry_point, (own.kwargs or {}).values()) for own in spec.additional_wrappers]
    return (
        not shares_display
        and _is_known(spec.entry_point, kwargs.values(), _ENVS)
        and all(_is_known(*layer, _WRAPPERS) for layer in layers)
        and all(_is_known(wrapper, (), _WRAPPERS) for wrapper in wrappers)
    )


def vector_env_may_differ(spec: EnvSpec) -> bool:
    """Whether the id has a vector env of its own that is not known to be the single env's task."""
    own = spec.vector_entry_point
    is_gymnasiums = all(_is_from(each, ("gymnasium.envs.",)) for each in (own, spec.entry_point))
    return own is not None and not is_gymnasiums
