"""Rewards and flags that have a shape: several objectives, a chunk of steps, or one for each agent.

Most envs do not declare such a shape, so it cannot be part of the batch's layout. The runtime goes
on seeing one reward and two flags. The arrays travel in the step's info, where C makes columns of
them, and a replay compares them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from vecenv._common.coerce import coerce, coerce_reward

if TYPE_CHECKING:
    Array = np.ndarray[Any, Any]

# VECENV_SHAPED_KEY. It must be an info's first key.
SHAPED = "vecenv.shaped"
_NAMES = ("reward", "terminated", "truncated")
_FLOAT, _BOOL = np.dtype(np.float64), np.dtype(bool)


def _as_array(value: Any, dtype: np.dtype[Any], name: str) -> Array | None:
    """A copy of it, or None if it has no axes."""
    if isinstance(value, (list, tuple)):
        value = np.array(value, object)
    elif not getattr(value, "ndim", 0):
        return None
    array = np.asarray(value)
    if array.dtype.kind in "biuf":
        return np.array(array, dtype, order="C")
    return coerce(array, dtype, array.shape, f"the {name}")


def with_plain_outcome(
    observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any
) -> tuple[Any, float, bool, bool, Any]:
    """In a worker. An episode ends when any of its flags is set. A game's adapter may have put
    arrays into the info already."""
    shaped = {}
    if (array := _as_array(reward, _FLOAT, "reward")) is not None:
        # A sum would turn -0.0 into 0.0.
        reward = array.item() if array.size == 1 else float(array.sum())
        if array.size != 1:
            shaped["reward"] = array
    flags = []
    for name, flag in (("terminated", terminated), ("truncated", truncated)):
        array = _as_array(flag, _BOOL, name)
        flags.append(bool(flag if array is None else array.any()))
        if array is not None and array.size != 1:
            shaped[name] = array
    if shaped and hasattr(info, "items"):
        rest = dict(info.items())
        info = {SHAPED: {**rest.pop(SHAPED, {}), **shaped}, **rest}
    reward = reward if type(reward) is float else coerce_reward(reward)
    return observation, reward, flags[0], flags[1], info


def reward_traits(layers: Sequence[Any]) -> dict[str, Any]:
    """MO-Gymnasium's `reward_space`, and the shape that rewards surely have. A wrapper that makes
    one number of them leaves that space in place."""
    is_certain = True
    for layer in layers:
        own = getattr(layer, "__dict__", {})
        space = own.get("reward_space", getattr(type(layer), "reward_space", None))
        if isinstance(space, gymnasium.spaces.Box):
            return {"reward_space": space, "reward_shape": list(space.shape) if is_certain else []}
        is_certain &= type(layer).__module__ == "gymnasium.wrappers.common"
    return {}


def any_in_rows(flags: Any) -> Any:
    """One flag for each env."""
    flags = np.asarray(flags)
    return flags if flags.ndim < 2 else flags.reshape(len(flags), -1).any(axis=1)


class OutcomeShapes:
    """In the learner. It remembers the shapes, for a batch in which no env stepped."""

    def __init__(self, reward_shape: Sequence[int]) -> None:
        self.shapes = {"reward": tuple(reward_shape)} if reward_shape else {}

    def restore(self, plain: tuple[Array, ...], infos: dict[str, Any], env_ids: Any) -> Any:
        """Takes the arrays out of `infos`, and returns the rewards and the two flags."""
        sources = [infos] if SHAPED in infos else []
        if type(finals := infos.get("final_info")) is dict and SHAPED in finals:
            sources.append(finals)
        if not (sources or self.shapes):
            return plain
        found = [source.pop(SHAPED) for source in sources]
        for source in sources:
            del source[f"_{SHAPED}"]
        return [self._column(name, own, found, env_ids) for name, own in zip(_NAMES, plain)]

    def _column(self, name: str, plain: Array, found: list[Any], env_ids: Any) -> Array:
        parts = [(own[name], own[f"_{name}"]) for own in found if name in own]
        if parts and parts[0][0].ndim > 1:
            self.shapes[name] = parts[0][0].shape[1:]
            if parts[0][1].all():
                return parts[0][0]  # type: ignore[no-any-return]
        shape = self.shapes.get(name, ())
        if any(column.shape[1:] != shape or column.dtype == object for column, _ in parts):
            _refuse_mixed(name, plain, parts, env_ids)
        if not shape:
            return plain
        whole = np.empty((len(plain), *shape), plain.dtype)
        whole.T[...] = plain
        is_single = plain != 0
        for column, mask in parts:
            whole[mask], is_single[mask] = column[mask], False
        # A single flag holds for all entries, and so does the reward of 0 in a reset's row.
        if name == "reward" and is_single.any() and whole[0].size > 1:
            _refuse_mixed(name, plain, parts, env_ids)
        return whole


def _refuse_mixed(name: str, plain: Array, parts: list[Any], env_ids: Any) -> None:
    shapes = dict.fromkeys(np.flatnonzero(plain).tolist(), ())
    for column, mask in parts:
        shapes.update({row: np.shape(column[row]) for row in np.flatnonzero(mask).tolist()})
    firsts: dict[Any, int] = {}
    for row, shape in sorted(shapes.items()):
        firsts.setdefault(shape, row)
    found = " and ".join(
        f"{shape} in env {row if env_ids is None else env_ids[row]}"
        for shape, row in firsts.items()
    )
    found += "" if len(firsts) > 1 else ", and had another before"
    raise ValueError(f"Every env's {name} must have the same shape, but it has {found}.")
