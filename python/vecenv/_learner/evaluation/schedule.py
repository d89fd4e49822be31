"""Decides which episode runs next, on which envs, and when one has failed for good.

A worker's death spoils all of its episodes, and does not always show which one caused it. Those
that are spoiled twice in company wait for a later round, and each round uses at most half as many
envs. Only an episode that has its worker to itself is ever blamed.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence

from vecenv._common import errors

_MAX_OWN_FAILURES = 3
_MAX_FAILURES = 10
_FROM_OUTSIDE = (errors.WorkerKilledError, errors.WorkerFrozenError, errors.ServerLostError)


class Schedule:
    def __init__(self, episodes: Iterable[int], num_envs: int) -> None:
        self._num_envs = num_envs
        self._envs = range(num_envs)
        self._queue: collections.deque[int] = collections.deque()
        self._next_round = list(episodes)
        self._suspects: set[int] = set()
        self._failures: dict[int, list[bool]] = {}  # whether each was the episode's own

    def rounds(self) -> Iterator[range]:
        """Yields the envs to use. They are evenly spaced, and so spread over the workers."""
        least_stride = 1
        while self._next_round:
            stride = max(least_stride, self._num_envs // len(self._next_round))
            self._envs = range(0, self._num_envs, stride)
            self._queue, self._next_round = collections.deque(sorted(self._next_round)), []
            yield self._envs
            least_stride = 2 * stride

    def has_next(self) -> bool:
        return bool(self._queue)

    def take(self) -> int:
        return self._queue.popleft()

    def put_back(self, episodes: Sequence[int]) -> None:
        """They were interrupted by another's failure."""
        self._queue.extendleft(sorted(episodes, reverse=True))

    def retries(self, episode: int, error: Exception, env_ids: Sequence[int]) -> bool:
        """False if the episode is given up. Any of `env_ids` may have caused the error."""
        if sum(env in self._envs for env in env_ids) == 1:
            failures = self._failures.setdefault(episode, [])
            failures.append(not isinstance(error, _FROM_OUTSIDE))
            if sum(failures) == _MAX_OWN_FAILURES or len(failures) == _MAX_FAILURES:
                return False
        elif episode in self._suspects:
            self._next_round.append(episode)
            return True
        self._suspects.add(episode)
        # Last, when few others are under way for an exception to interrupt.
        self._queue.append(episode)
        return True
