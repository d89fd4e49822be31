"""Takes some rows out of a batch."""

from __future__ import annotations

from typing import Any

from gymnasium import Space, spaces
from gymnasium.vector import utils
from numpy.typing import NDArray

Rows = NDArray[Any]


def observation_rows(space: Space[Any], batch: Any, rows: Rows) -> Any:
    """`space` is one env's."""
    if isinstance(space, spaces.Dict):
        return {key: observation_rows(part, batch[key], rows) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(observation_rows(part, own, rows) for part, own in zip(space.spaces, batch))
    if hasattr(batch, "shape"):
        return batch[rows]
    items = batch if type(batch) is tuple else list(utils.iterate(utils.batch_space(space), batch))
    empty: Any = utils.create_empty_array(space, len(rows))
    return utils.concatenate(space, [items[row] for row in rows], empty)


def info_rows(infos: dict[Any, Any], rows: Rows) -> dict[Any, Any]:
    """As in any batch, a key that none of the rows has is absent."""
    chosen = {}
    for key, column in infos.items():
        if f"_{key}" in infos and (mask := infos[f"_{key}"][rows]).any():
            chosen[key] = info_rows(column, rows) if isinstance(column, dict) else column[rows]
            chosen[f"_{key}"] = mask
    return chosen
