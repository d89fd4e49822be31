"""Makes a vector env from an id, and chooses how to pack its envs into workers."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import gymnasium
from gymnasium.envs import registration

from vecenv._common import arguments
from vecenv._common.options import OPTIONS
from vecenv._learner import known_envs
from vecenv._learner.install import KEYWORDS, installed
from vecenv._learner.launch import NativeEnvs
from vecenv._learner.vector_env import AsyncVectorEnv

Wrapper = Callable[[gymnasium.Env[Any, Any]], gymnasium.Env[Any, Any]]

_MAX_ENVS = OPTIONS["num_envs"].most


def make_one(spec: registration.EnvSpec, kwargs: Any, wrappers: Sequence[Wrapper]) -> Any:
    env = gymnasium.make(spec, **kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env


def native_name(id: Any) -> str | None:
    if isinstance(id, os.PathLike) or (isinstance(id, str) and id.endswith(".so")):
        return os.path.abspath(os.fsdecode(id))
    return id if isinstance(id, str) and id.startswith("native/") else None


def _spec_for(id: Any) -> registration.EnvSpec:
    if isinstance(id, registration.EnvSpec):
        return copy.deepcopy(id)
    if not isinstance(id, str):
        raise gymnasium.error.Error(f"An env id is a str, a path or an EnvSpec, not {type(id)}.")
    # Unlike gymnasium.spec, this takes "module:Env-v0" and ids with no version.
    return copy.deepcopy(registration._find_spec(id))


def make_vec(
    id: str | os.PathLike[str] | registration.EnvSpec,
    num_envs: int = 1,
    vectorization_mode: Any = None,
    vector_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Wrapper] | None = None,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> AsyncVectorEnv:
    """Makes an `AsyncVectorEnv` from an id.

    Unless you set `num_workers`, it packs only native envs, Gymnasium's own classes and Atari,
    under Gymnasium's own wrappers. Any other env may keep state in its module, so it gets a process
    of its own. So does a subclass, an env with a function as a wrapper or an argument, one with
    `render_mode="human"`, a MuJoCo env that renders, a Python env with a `batch_size` below
    `num_envs`, and any env with "async".

    It always runs the envs that `gymnasium.make` gives, whereas `gymnasium.make_vec` prefers an
    id's vector entry point. For "ALE/Pong-v5" that preprocesses the frames, so such an id raises
    `ValueError` until you pass "async" or `wrappers`. Gymnasium's own ids need no such choice, and
    give the results of its "sync" mode.

    A native env takes its options as keywords, and has no `wrappers` or `render`. Its seeds run
    from 0 to 2^63 - 1. Actions are cast to their space's dtype, and a cast to integers must change
    no value. Its workers are forks of one program, so variables such as `LD_PRELOAD` cannot differ
    between them. An option that it does not read is a `TypeError`, and a plug-in that cannot be
    loaded, or has another `VECENV_PLUGIN_ABI`, is an `ImportError`.

    Args:
        id: A Gymnasium id or spec, a built-in env such as "native/CartPole-v1", or a plug-in, as a
            `pathlib.Path` or a string that ends in ".so".
        num_envs: How many envs.
        vectorization_mode: None or "async".
        vector_kwargs: Arguments for `AsyncVectorEnv`.
        wrappers: Applied to each Python env, in order.
        env_kwargs: Arguments for the env, whatever their names, such as its own `device`.
        **kwargs: Those that `AsyncVectorEnv` takes go to it, and the rest to the env.
    """
    mode = getattr(vectorization_mode, "value", vectorization_mode)
    if mode not in (None, "async"):
        raise ValueError(f'vecenv has only the "async" mode, not {vectorization_mode!r}.')
    own = {name: kwargs.pop(name) for name in KEYWORDS if name in kwargs}
    own = {**(vector_kwargs or {}), **own}
    kwargs.update(env_kwargs or {})

    native = native_name(id)
    if native:
        if wrappers:
            raise ValueError("A native env runs no Python. Wrap the vector env instead.")
        if kwargs.get("render_mode", "") is None:
            del kwargs["render_mode"]
        native_envs = NativeEnvs(native, kwargs, arguments.count("num_envs", num_envs, 1))
        packing = None if mode else "auto"
        return AsyncVectorEnv(native_envs, **{"num_workers": packing, **installed, **own})

    # A spec taken from a vector env holds these, and they make the same vector env again.
    spec = _spec_for(id)
    num_envs = arguments.count("num_envs", spec.kwargs.pop("num_envs", num_envs), 1, _MAX_ENVS)
    recorded_mode = spec.kwargs.pop("vectorization_mode", None)
    own = {**spec.kwargs.pop("vector_kwargs", {}), **own}
    wrappers = spec.kwargs.pop("wrappers", wrappers or ())
    kwargs, spec.kwargs = {**spec.kwargs, **kwargs}, {}

    # With wrappers, Gymnasium refuses the id's own vector env, so the caller cannot mean that.
    wants_single_envs = (
        mode or recorded_mode in ("async", "sync") or wrappers or spec.additional_wrappers
    )
    if not wants_single_envs and known_envs.vector_env_may_differ(spec):
        raise ValueError(
            f"For {spec.id}, gymnasium.make_vec uses the id's own vector env, whose data may "
            "differ from gymnasium.make's: Atari's preprocesses its frames. vecenv runs the envs "
            'of gymnasium.make. To get those, pass vectorization_mode="async" (and '
            'num_workers="auto" to pack them), or your own `wrappers`. For the other, call '
            "gymnasium.make_vec."
        )

    factory = functools.partial(gymnasium.make, spec, **kwargs)
    if wrappers:
        factory = functools.partial(make_one, spec, kwargs, wrappers)
    options = {**installed, **own}
    packs = (
        "async" not in (mode, recorded_mode)
        # A slow env holds up those that share its worker, which would defeat a smaller batch.
        and options.get("batch_size") in (None, num_envs)
        and known_envs.is_safe_to_pack(spec, kwargs, wrappers)
    )
    options.setdefault("num_workers", "auto" if packs else None)
    envs = AsyncVectorEnv([factory] * num_envs, **options)
    recorded = {"num_envs": num_envs, "vector_kwargs": own, "wrappers": wrappers}
    envs.spec = copy.copy(spec)
    envs.spec.kwargs = {**kwargs, "vectorization_mode": "async"}
    envs.spec.kwargs.update({key: value for key, value in recorded.items() if value})
    return envs
