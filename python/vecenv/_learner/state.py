"""A saved state as the dict that users hold. C writes its bytes; see runtime/learner/state."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space

_FORMAT = "vecenv state"
_VERSION = 1


def as_dict(data: bytes, num_envs: int) -> dict[str, Any]:
    return {"format": _FORMAT, "version": _VERSION, "num_envs": num_envs, "data": data}


def data_of(state: Any) -> bytes:
    if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
        raise ValueError(f"That {type(state).__name__} is not what `state_dict` returns.")
    if state.get("version") != _VERSION:
        raise ValueError(
            f"The state has format version {state.get('version')!r}, but this vecenv reads up to "
            f"{_VERSION}; upgrade vecenv."
        )
    if not isinstance(state.get("data"), (bytes, bytearray)):
        raise ValueError('The state is damaged: it has no bytes under "data".')
    return bytes(state["data"])


def _with_subspaces(spaces: Any) -> Iterator[Space[Any]]:
    for space in spaces:
        yield space
        parts = getattr(space, "spaces", ())
        yield from _with_subspaces(parts.values() if isinstance(parts, Mapping) else parts)
        for name in ("feature_space", "node_space", "edge_space"):
            if isinstance(part := getattr(space, name, None), Space):
                yield from _with_subspaces([part])


def save_generators(spaces: Sequence[Space[Any]]) -> bytes:
    """Those that `sample` draws from, as JSON."""
    # The attribute, since the property would seed a space that has no generator yet.
    generators = [getattr(space, "_np_random", None) for space in _with_subspaces(spaces)]
    states = [own and own.bit_generator.state for own in generators]
    return json.dumps(states, default=np.ndarray.tolist).encode()


def restore_generators(spaces: Sequence[Space[Any]], saved: bytes) -> None:
    for space, state in zip(_with_subspaces(spaces), json.loads(saved or b"[]")):
        if state:
            if space.np_random.bit_generator.state["bit_generator"] != state["bit_generator"]:
                space._np_random = np.random.Generator(getattr(np.random, state["bit_generator"])())
            space.np_random.bit_generator.state = state
