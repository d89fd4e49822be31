"""What the learner hands to its supervisor and workers."""

from __future__ import annotations

import dataclasses
import hashlib
import pickle
from typing import Any, NamedTuple

import numpy as np

from vecenv._common.environment import Variables
from vecenv._common.processes import Lineage


@dataclasses.dataclass
class Plan:
    """How to build a pool's envs. Under fork it is inherited. Otherwise it is sent, and the user's
    objects in it are pickles, which only a worker loads, since loading one may import anything."""

    method: str  # "fork", "forkserver" or "spawn"
    factories: list[Any]
    restart_on: Any
    registrations: list[bytes]
    environment: dict[str, str]
    variables: list[Variables]  # each worker's changes to `environment`
    shares_imports: bool
    entropy: int  # from which the workers' global generators get their seeds
    argv: list[str]
    authkey: bytes
    replay: bool
    secret: bytes  # from which unseeded generators get their seeds
    accelerate: bool = False
    learner: bytes = b""  # its `pickling.learner_id()`
    forked_state: Any = None  # in a crash record, NumPy's global state at the fork
    is_served: bool = False  # under a vecenv-server, which neither sends nor loads pickles
    first_env: int = 0  # under a server, the place of these envs in the client's batch
    lineage: Lineage | None = None  # None under a server
    reports: int | None = None  # the descriptor of the file for the workers' reports
    log_settings: bytes = b""  # the learner's at the start, as _common/reports.py packs them
    coverage: bytes | None = None  # the configuration of coverage.py, if the learner runs under it


class WorkerSpec(NamedTuple):
    """A worker's place in its pool: the fields of vecenv_worker_spec, in order."""

    segment: int
    stacks: int
    worker: int
    num_workers: int
    first_env: int
    env_count: int
    restarts: int
    beat_period: float
    has_standbys: int
    builds_late: int


def learner_entropy() -> int:
    """A hash of NumPy's global state, so that `np.random.seed` in the learner seeds the workers."""
    state = pickle.dumps(np.random.get_state(legacy=False))
    return int.from_bytes(hashlib.sha256(state).digest()[:4], "little")
