"""Spaces that a layer has from its class. All envs of the class share their generators, so no
env's checkpoint holds those, and one that has drawn from them is incomplete."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import gymnasium

from vecenv._worker.checkpoint.contents import content_of
from vecenv._worker.checkpoint.nodes import Object, Path
from vecenv._worker.checkpoint.plain_data import is_own_generator
from vecenv._worker.checkpoint.writer import write_states


def _position_of(space: Any) -> list[Any]:
    if isinstance(space, (dict, list, tuple)):
        return list(map(_position_of, space.values() if isinstance(space, dict) else space))
    if not isinstance(space, gymnasium.Space):
        return []
    generator = vars(space).get("_np_random")
    return [
        is_own_generator(generator) and write_states(content_of(generator), pickles=False),
        *_position_of(vars(space).get("spaces")),
    ]


class ClassSpaces:
    def __init__(self, layers: Iterable[Object]) -> None:
        self._spaces = [
            ((*layer.path, name), space, _position_of(space))
            for layer in layers
            for name in ("observation_space", "action_space")
            if isinstance(space := getattr(layer.kind, name, None), gymnasium.Space)
            and name not in layer.content
            and name not in layer.excluded
        ]

    def drawn_from(self) -> list[Path]:
        return [path for path, space, first in self._spaces if _position_of(space) != first]
