"""A saved state as the dict that users hold. C writes its bytes; see runtime/learner/state."""

from __future__ import annotations

import json
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np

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


def _with_subspaces(spaces: Any) -> Iterator[Any]:
    """They may be old gym's."""
    for space in spaces:
        yield space
        parts = getattr(space, "spaces", ())
        yield from _with_subspaces(parts.values() if isinstance(parts, Mapping) else parts)
        for name in ("feature_space", "node_space", "edge_space"):
            if (part := getattr(space, name, None)) is not None:
                yield from _with_subspaces([part])


def _generator_state(space: Any) -> Any:
    # The attribute, since the property would seed a space that has no generator yet.
    own = getattr(space, "_np_random", None)
    if isinstance(own, np.random.RandomState):
        return own.get_state(legacy=False)
    return own and own.bit_generator.state


def write_extra(spaces: Sequence[Any], own: Any) -> bytes:
    """The learner's part of a state: a line of JSON with the generators that the spaces' `sample`
    draws from, and then a pickle of what a class for another stack keeps, if anything."""
    states = list(map(_generator_state, _with_subspaces(spaces)))
    line = json.dumps(states, default=np.ndarray.tolist).encode()
    return line + b"\n" + (cloudpickle.dumps(own) if own else b"")


def restore_generators(spaces: Sequence[Any], extra: bytes) -> None:
    """A state from C has no extra."""
    for space, state in zip(_with_subspaces(spaces), json.loads(extra.partition(b"\n")[0] or "[]")):
        if not state:
            continue
        # Old gym's composite spaces may have none even when they are asked for one.
        own = space.np_random
        if "has_gauss" in state:
            space._np_random = own if own is not None else np.random.RandomState()
            space._np_random.set_state(state)
            continue
        if own is None or own.bit_generator.state["bit_generator"] != state["bit_generator"]:
            space._np_random = np.random.Generator(getattr(np.random, state["bit_generator"])())
        space.np_random.bit_generator.state = state


def own_part_of(extra: bytes) -> Any:
    pickled = extra.partition(b"\n")[2]
    return pickle.loads(pickled) if pickled else {}
