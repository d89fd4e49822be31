"""What every class that holds an `AsyncVectorEnv` tells of its workers."""

from __future__ import annotations

from vecenv._common.errors import FaultError
from vecenv._learner.pool import Pool
from vecenv._learner.stats import Stats
from vecenv._learner.vector_env import AsyncVectorEnv


class Front:
    _envs: AsyncVectorEnv

    @property
    def _pool(self) -> Pool:
        return self._envs._pool

    @property
    def num_workers(self) -> int:
        """The number of worker processes."""
        return self._envs.num_workers

    @property
    def worker_pids(self) -> list[int | None]:
        """The pid of each env's worker; None for one that is gone for good."""
        return self._envs.worker_pids

    @property
    def faults(self) -> list[FaultError]:
        """The latest faults, oldest first."""
        return self._envs.faults

    def stats(self, since: Stats | None = None) -> Stats:
        """Where the time and the memory go."""
        return self._envs.stats(since)
