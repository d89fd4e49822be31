"""One fixed script of resets and steps, and where two runs of it differ."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import hashlib
import os
import pickle
import signal
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import psutil

from vecenv._cli.doctor.subject import RandomAgent, Subject
from vecenv._common.errors import FaultError
from vecenv._learner.vector_env import AsyncVectorEnv

# A script has this many parts. Each begins with a reset, so that even an env with long episodes
# carries state across resets. Only the first has a seed. A kill comes midway in the last but one.
PARTS = 4
# A journal this small soon overflows, as that of a long run does.
_SMALL_JOURNAL = 4 << 20


class Death(enum.Enum):
    EARLY = enum.auto()
    LATE = enum.auto()  # the journal no longer reaches back to the factories
    LATE_WITH_STANDBY = enum.auto()  # which is killed too
    BEYOND_JOURNAL = enum.auto()  # it does not even reach the last reset


class Output(NamedTuple):
    """Infos are left out, as replay leaves them out: many hold a time."""

    place: str
    observations: bytes
    rewards: bytes = b""
    flags: bytes = b""


@dataclasses.dataclass
class Run:
    start: float  # seconds
    outputs: list[Output] = dataclasses.field(default_factory=list)
    held: list[int | None] = dataclasses.field(default_factory=list)  # by each worker, at the end
    fault: FaultError | None = None  # of the worker that was killed


def _pieces(value: Any) -> Iterator[bytes]:
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype != object:
        yield f"{value.dtype}{value.shape}".encode()
        yield value.tobytes()
    elif isinstance(value, Mapping):
        yield from _pieces(list(value.items()))
    elif isinstance(value, (tuple, list, np.ndarray)):
        yield b"[%d" % len(value)
        for item in value:
            yield from _pieces(item)
    else:
        yield pickle.dumps(value)


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(b"".join(_pieces(value)), digest_size=16).digest()


@contextlib.contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """The workers' global streams follow from the learner's."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)


def _overfill_journal(envs: AsyncVectorEnv) -> None:
    """In several calls, so that standbys are renewed as in a long run."""
    padding = bytes(_SMALL_JOURNAL // envs.num_workers // 6)
    for _ in range(8):
        # Reading an attribute changes nothing. A native env has none of this name.
        with contextlib.suppress(AttributeError):
            envs.call("metadata", padding)


def _standbys_beside(worker: int) -> Iterator[int]:
    """The standbys of the worker's pool, which are its siblings."""
    with contextlib.suppress(psutil.Error):
        for sibling in psutil.Process(psutil.Process(worker).ppid()).children():
            with contextlib.suppress(psutil.Error):
                if sibling.name() == "vecenv-standby":
                    yield sibling.pid


def kill_last_worker(envs: AsyncVectorEnv, with_standby: bool = False) -> int | None:
    if pid := envs.worker_pids[-1]:
        for victim in [*(_standbys_beside(pid) if with_standby else ()), pid]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(victim, signal.SIGKILL)
    return pid


@dataclasses.dataclass
class Script:
    subject: Subject
    num_envs: int
    part_steps: int

    @property
    def steps(self) -> int:
        return PARTS * self.part_steps

    def _steps(
        self, agent: RandomAgent, done: int, death: Death | None
    ) -> tuple[list[Output], int | None]:
        """Also gives the pid that it killed."""
        outputs, killed_pid = [], None
        age = 0  # of the last env's episode; a kill between two would leave nothing to replay
        for step in range(self.part_steps):
            is_due = (step >= self.part_steps // 2 and age > 0) or step == self.part_steps - 1
            if death and is_due and not killed_pid:
                if death is Death.BEYOND_JOURNAL:
                    _overfill_journal(agent.envs)
                killed_pid = kill_last_worker(agent.envs, death is Death.LATE_WITH_STANDBY)
            observations, rewards, terminated, truncated, _ = agent.step()
            age = -1 if terminated[-1] or truncated[-1] else age + 1
            flags = terminated.tobytes() + truncated.tobytes()
            place = f"step {done + step + 1}"
            outputs.append(Output(place, _digest(observations), rewards.tobytes(), flags))
        return outputs, killed_pid

    def run(self, num_workers: int, numpy_seed: int = 0, death: Death | None = None) -> Run:
        is_late = death not in (None, Death.EARLY)
        settings = {"replay_bytes": _SMALL_JOURNAL} if is_late else {}
        on_fault = "restart" if death else "raise"
        pool = self.subject.pool(self.num_envs, num_workers, on_fault, **settings)
        opened = time.monotonic()
        with _numpy_seeded(numpy_seed), pool as envs:
            run = Run(start=time.monotonic() - opened)
            agent = RandomAgent(envs, self.steps)
            killed_pid = None
            for part in range(PARTS):
                is_fatal = part == PARTS - 2
                if is_fatal and is_late:
                    _overfill_journal(envs)
                observations = agent.reset(None if part else 0)
                done = part * self.part_steps
                place = f"the reset after step {done}" if part else "the first reset"
                outputs, pid = self._steps(agent, done, death if is_fatal else None)
                run.outputs += [Output(place, _digest(observations)), *outputs]
                killed_pid = killed_pid or pid
            run.held = [worker.private_bytes for worker in envs.stats().workers]
            run.fault = next((own for own in envs.faults if own.pid == killed_pid), None)
        return run


def difference(one: Run, other: Run) -> str | None:
    """The first difference, such as "the observations differ at step 3", or None."""
    pairs = [pair for pair in zip(one.outputs, other.outputs) if pair[0] != pair[1]]
    if not pairs:
        return None
    ours, theirs = pairs[0]
    if ours.observations != theirs.observations:
        return f"the observations differ at {ours.place}"
    if ours.flags != theirs.flags:
        return f"an episode ends in only one at {ours.place}"
    gap = np.abs(np.frombuffer(ours.rewards) - np.frombuffer(theirs.rewards)).max()
    return f"the rewards differ by {gap:.2g} at {ours.place}"
