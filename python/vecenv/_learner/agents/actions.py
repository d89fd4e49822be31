"""Checks the agents' actions before any env steps, and fills in those of absent agents."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv._common.agents import blank, is_array_space

_MISSING = "is alive, but has no action"


def is_batch(value: Any) -> bool:
    """A dict's keys and a string's letters would pass for rows."""
    has_rows = hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0
    return has_rows and not isinstance(value, (Mapping, str))


class _Check:
    """Of one batch of actions. `needed` tells the rows in which they will be used."""

    def __init__(self, needed: Any, envs: Any, agent_of: Any) -> None:
        self._needed, self._envs, self._agent_of = needed, envs, agent_of

    def _refuse(self, row: int, problem: str) -> None:
        raise ValueError(
            f"The agent {self._agent_of(row)!r} of env {self._envs[row]} {problem}. "
            "No env was stepped."
        )

    def _blame_first(self, problem: str) -> None:
        self._refuse(int(self._needed.argmax()), problem)

    def batch(self, space: Any, given: Any) -> Any:
        count = len(self._needed)
        if not self._needed.any():
            given = None
        elif given is None:
            self._blame_first(_MISSING)
        if isinstance(space, spaces.Dict):
            return {key: self.batch(own, self._part(given, key)) for key, own in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self.batch(own, self._part(given, i)) for i, own in enumerate(space))
        rows = [None] * count if given is None else given
        if not is_batch(rows) or len(rows) != count:
            self._blame_first(f"needs an action from a batch of {count}, but got {given!r:.80}")
        if type(rows) is np.ndarray and rows.dtype.kind in "biuf":
            return rows
        return self._from_rows(space, list(rows))

    def _part(self, given: Any, key: Any) -> Any:
        try:
            return None if given is None else given[key]
        except (KeyError, IndexError, TypeError):
            self._blame_first(f"has no [{key!r}] in its batch of actions")

    def _from_rows(self, space: Any, rows: list[Any]) -> Any:
        used = np.flatnonzero(self._needed).tolist()
        for row in used:
            if rows[row] is None:
                self._refuse(row, _MISSING)
        if not is_array_space(space):
            return tuple(rows)
        arrays = {row: np.asarray(rows[row]) for row in used}
        is_ragged = len({own.shape for own in arrays.values()}) > 1
        for row, own in arrays.items():
            if own.dtype.kind not in "biuf" or (is_ragged and own.shape != space.shape):
                self._refuse(row, f"has the action {rows[row]!r:.80}, which is not of {space}")
        # A row that is not used takes after one that is, so as not to change its dtype.
        filler = np.zeros_like(arrays[used[0]]) if used else blank(space)
        return np.array([arrays.get(row, filler) for row in range(len(rows))])


def shared_batch(space: Any, given: Any, needed: Any, envs: Any, agent_of: Any) -> Any:
    """`agent_of` names a row's agent."""
    return _Check(needed, envs, agent_of).batch(space, given)


def batch_for_each(
    each: Mapping[Any, Any], given: Any, needed: Mapping[Any, Any], envs: Any
) -> dict[str, Any]:
    """`each` has every agent's space. The result has the keys of the pool's action space."""
    if not isinstance(given, Mapping):
        raise TypeError(
            f"The actions must be a dict with a batch for each agent, not {type(given).__name__}."
        )
    for agent in given.keys() - each.keys():
        raise ValueError(
            f"There is an action for {agent!r}, but env {envs[0]} has no such agent, nor has any "
            f"other. They have {list(each)}. No env was stepped."
        )
    return {
        str(agent): shared_batch(space, given.get(agent), needed[agent], envs, lambda _, a=agent: a)
        for agent, space in each.items()
    }
