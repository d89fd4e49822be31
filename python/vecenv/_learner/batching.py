"""The batch's spaces, and the conversions between their elements and C's columns."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.spaces.utils import is_space_dtype_shape_equiv
from gymnasium.vector import utils

from vecenv._common import arguments
from vecenv._common.coerce import coerce
from vecenv._common.layout import Layout, name_of
from vecenv._common.pickling import unpack_traits
from vecenv._common.spaces import Description, space_from


def described_traits(description: Description) -> dict[str, Any]:
    """Of a plug-in, or of a server's env. No pickle is read."""
    reward_space = description.get("reward_space")
    return {
        "reward_space": reward_space and space_from(reward_space),
        "reward_shape": description.get("reward_shape", ()),
        "observation_space": space_from(description["observation_space"]),
        "action_space": space_from(description["action_space"]),
        "metadata": dict(description.get("metadata", {"render_modes": []})),
        "render_mode": description.get("render_mode"),
    }


def read_traits(descriptions: list[Description | None]) -> list[dict[str, Any]]:
    """Each env's spaces. The first env's come with its metadata and render mode."""
    first = descriptions[0]
    assert first is not None
    if "python" not in first:
        return [described_traits(first)] * len(descriptions)
    load = functools.cache(unpack_traits)
    return [load(description["python"]) for description in descriptions if description]


def _differing_key(space: Any, first: Any) -> str:
    """Names it, since a Dict of many agents or sensors is long."""
    if isinstance(space, spaces.Dict) and isinstance(first, spaces.Dict):
        for key in (*first.spaces, *space.spaces):
            if space.spaces.get(key) != first.spaces.get(key):
                return f" They differ at {key!r}."
    return ""


def _check_all(traits: list[dict[str, Any]], key: str, matches: Any, advice: str) -> None:
    checked = set()
    for env, own in enumerate(traits):
        if id(own) not in checked and not matches(own[key]):
            where = _differing_key(own[key], traits[0][key])
            raise RuntimeError(f"Env {env}'s {key} is {own[key]}, {advice}{where}")
        checked.add(id(own))


def action_space_of(traits: list[dict[str, Any]]) -> Space[Any]:
    single: Space[Any] = traits[0]["action_space"]
    _check_all(
        traits,
        "action_space",
        lambda space: space is single or space == single,
        f"but env 0's is {single}. Actions can be batched only if all are equal.",
    )
    return single


def observation_spaces_of(traits: list[dict[str, Any]], mode: Any) -> tuple[Any, Any]:
    """The batched space and the single one."""
    single = mode[1] if isinstance(mode, tuple) else traits[0]["observation_space"]
    if mode == "same":
        _check_all(
            traits,
            "observation_space",
            lambda space: space is single or space == single,
            f'but env 0\'s is {single}. For other bounds, use observation_mode="different".',
        )
        return utils.batch_space(single, len(traits)), single
    if isinstance(mode, tuple):
        batched = mode[0]
    else:
        batched = utils.batch_differing_spaces([own["observation_space"] for own in traits])
    _check_all(
        traits,
        "observation_space",
        functools.partial(is_space_dtype_shape_equiv, single),
        f"which differs in shape or dtype from {single}.",
    )
    return batched, single


class Observations:
    def __init__(self, description: Description, space: Space[Any], num_envs: int) -> None:
        self.layout = Layout(description)
        self._num_envs = num_envs
        self._object_spaces = [
            functools.reduce(operator.getitem, path, space)  # type: ignore[arg-type]
            for path in self.layout.object_paths
        ]

    def zero_columns(self) -> tuple[np.ndarray[Any, Any], ...]:
        leaves = self.layout.leaves
        return tuple(np.zeros((self._num_envs, *leaf.shape), leaf.dtype) for leaf in leaves)

    def assemble(self, columns: tuple[Any, ...], objects: list[Any] | None) -> Any:
        rows = self._num_envs if objects is None else len(objects)
        batches = []
        for index, space in enumerate(self._object_spaces):
            batch: Any = utils.create_empty_array(space, rows)
            if objects is not None:
                items = [own[index] if own else None for own in objects]
                batch = utils.concatenate(space, items, batch)
            batches.append(batch)
        return self.layout.join(columns, batches)


class Actions:
    def __init__(self, description: Description, batched: Space[Any], is_native: bool) -> None:
        self.layout = Layout(description)
        self._batched = batched
        self.is_native = is_native

    def columns(self, actions: Any, count: int) -> tuple[Any, ...] | None:
        """None if the envs must get their actions one by one, as the objects that they are."""
        layout = self.layout
        if layout.object_paths:
            return None
        parts = (actions,) if layout.is_one_leaf else layout.split(actions, "actions")[0]
        columns = []
        for part, leaf in zip(parts, layout.leaves):
            is_array = type(part) is np.ndarray and part.ndim > 0
            if self.is_native:
                shape = (count, *leaf.shape)
                if not (is_array and part.dtype == leaf.dtype and part.shape == shape):
                    part = coerce(part, leaf.dtype, shape, name_of("actions", leaf.path))
            elif not is_array:
                return None
            columns.append(np.ascontiguousarray(part))
        return tuple(columns)

    def rows(self, actions: Any, count: int) -> list[Any]:
        rows = list(utils.iterate(self._batched, actions))
        return arguments.one_for_each("actions", rows, count)
