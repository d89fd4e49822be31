"""One fixed script of resets and steps, and where two runs of it differ."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import pickle
import signal
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from vecenv._doctor._subject import Player, Subject
from vecenv._errors import FaultError

# Each begins with a reset, so that even long episodes hand their state on. Only the first has a
# seed. A kill comes in the middle of the last but one.
PARTS = 4
_LONGEST_PAUSE = 1.5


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
    faults: list[FaultError] = dataclasses.field(default_factory=list)
    killed_pid: int | None = None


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
    digest = hashlib.blake2b(digest_size=16)
    for piece in _pieces(value):
        digest.update(piece)
    return digest.digest()


@contextlib.contextmanager
def _numpy_seeded(seed: int) -> Iterator[None]:
    """The workers' global streams follow from the learner's."""
    before = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(before)


@dataclasses.dataclass
class Script:
    subject: Subject
    num_envs: int
    part_steps: int

    @property
    def steps(self) -> int:
        return PARTS * self.part_steps

    def _steps(self, player: Player, done: int, kills: bool) -> tuple[list[Output], int | None]:
        """Also gives the pid that it killed."""
        outputs, killed_pid = [], None
        age = 0  # of the last env's episode; a kill between two would leave nothing to replay
        for step in range(self.part_steps):
            is_due = (step >= self.part_steps // 2 and age > 0) or step == self.part_steps - 1
            if kills and is_due and not killed_pid and (killed_pid := player.envs.worker_pids[-1]):
                os.kill(killed_pid, signal.SIGKILL)
            observations, rewards, terminated, truncated, _ = player.step()
            age = -1 if terminated[-1] or truncated[-1] else age + 1
            flags = terminated.tobytes() + truncated.tobytes()
            place = f"step {done + step + 1}"
            outputs.append(Output(place, _digest(observations), rewards.tobytes(), flags))
        return outputs, killed_pid

    def run(self, num_workers: int, numpy_seed: int = 0, kills: bool = False) -> Run:
        pool = self.subject.pool(self.num_envs, num_workers, "restart" if kills else "raise")
        opened = time.monotonic()
        with _numpy_seeded(numpy_seed), pool as envs:
            run = Run(start=time.monotonic() - opened)
            player = Player(envs, self.steps)
            slowest_reset = 0.0
            for part in range(PARTS):
                is_fatal = kills and part == PARTS - 2
                if is_fatal:
                    # Checkpoints get 1% of the time. Without one at this reset, the replay might
                    # start from the very beginning, where no state can be hidden.
                    time.sleep(min(100 * num_workers * slowest_reset, _LONGEST_PAUSE))
                began = time.monotonic()
                observations = player.reset(None if part else 0)
                slowest_reset = max(slowest_reset, time.monotonic() - began)
                done = part * self.part_steps
                place = f"the reset after step {done}" if part else "the first reset"
                outputs, killed_pid = self._steps(player, done, is_fatal)
                run.outputs += [Output(place, _digest(observations)), *outputs]
                run.killed_pid = run.killed_pid or killed_pid
            run.held = [worker.private_bytes for worker in envs.stats().workers]
            run.faults = envs.faults
        return run


def difference(one: Run, other: Run) -> str | None:
    """The first, as in "the observations differ at step 3"."""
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
