"""The caller's list of episodes, checked and copied."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from vecenv._learner.storage import require_memory

# An episode and its result, without its info.
_EPISODE_BYTES = 600
_MAX_FROM_ITERATOR = 1_000_000


class Episode(NamedTuple):
    seed: int
    options: dict[str, Any] | None


def _read_episode(name: str, given: Any) -> Episode:
    fields = given if isinstance(given, Mapping) else {"seed": given}
    for key in fields.keys() - {"seed", "options"}:
        raise ValueError(f'{name} has the key {key!r}. Put all but "seed" into its "options".')
    seed, options = fields.get("seed"), fields.get("options")
    if isinstance(seed, bool) or not isinstance(seed, (int, np.integer)) or seed < 0:
        raise ValueError(f"{name} needs a seed that is an integer of at least 0, not {seed!r}.")
    if options is None:
        return Episode(int(seed), None)
    if not isinstance(options, Mapping):
        raise TypeError(f"{name} needs options that are a dict or None, not {options!r}.")
    if "reset_mask" in options:
        raise ValueError(f'{name} is one episode, so its options cannot have a "reset_mask".')
    # A generator may change one dict, or one array, and yield it again.
    return Episode(int(seed), copy.deepcopy(dict(options)))


def read_episodes(episodes: Any) -> list[Episode]:
    if isinstance(episodes, (Mapping, str, bytes)) or not isinstance(episodes, Iterable):
        raise TypeError(
            '`episodes` must be seeds, such as `range(100)`, or dicts with "seed" and "options", '
            f"not {episodes!r}."
        )
    most = _MAX_FROM_ITERATOR
    if isinstance(episodes, Sized):
        most = len(episodes)
        advice = "Evaluate them in parts."
        require_memory(most * _EPISODE_BYTES, f"An evaluation of {most:,} episodes", advice)
    given = enumerate(itertools.islice(episodes, most + 1))
    listed = [_read_episode(f"`episodes[{index}]`", own) for index, own in given]
    if len(listed) > most:
        raise ValueError(
            f"`episodes` gave more than {most:,}, and may never end. If it does, pass a list."
        )
    return listed
