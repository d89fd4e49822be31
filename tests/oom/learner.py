"""Drives a learner process, so that each scenario is written once for both APIs.

learner.c and python_learner.py each take these commands, one a line:

    open NUM_ENVS MEMORY_CHECK NAME=VALUE...  a worker for each env, which has the options of
                                              native/Synthetic-v0; resets with seed 0
    step                                      answers with "OBSERVATION,REWARD,TERMINATED,TRUNCATED"
                                              for each env
    pids                                      answers with each env's worker
    grow BYTES                                the learner itself keeps that much more
    close

The answer is "ok TEXT" or "error KIND MESSAGE". Before it may come any number of
"fault KIND RECOVERY PID EXACT SOURCE MESSAGE" and "event KIND MESSAGE".
"""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Callable, NamedTuple

import machine


class Fault(NamedTuple):
    kind: str
    recovery: str
    pid: int
    exact: bool
    source: str
    message: str


class LearnerError(Exception):
    def __init__(self, answer: str) -> None:
        super().__init__(answer)
        self.kind = answer.partition(" ")[0]


class Learner:
    def __init__(
        self,
        serve: Callable[[], object],
        cgroup: machine.Cgroup | None,
        contained: bool = False,
        score_from: str | None = None,
    ) -> None:
        """An oom_score_adj of 1000 may come from "root", as in Kubernetes, and can then never be
        lowered; or from its "user", as under Ray."""
        self.results: list[str] = []
        self.faults: list[Fault] = []
        self.events: list[str] = []
        self.transcript: list[str] = []
        its_input, commands = os.pipe()
        answers, its_output = os.pipe()

        def work() -> None:
            os.dup2(its_input, 0)
            os.dup2(its_output, 1)
            os.closerange(3, 256)
            if contained:
                cgroup.contain()
            machine.set_oom_score_adj(1000 if score_from == "root" else 0)
            machine.drop_privileges()
            if score_from == "user":
                machine.set_oom_score_adj(1000)
            serve()

        self._pid = machine.start(work, cgroup)
        os.close(its_input)
        os.close(its_output)
        self._commands = commands
        self._answers = os.fdopen(answers)

    def _ask(self, command: str, meanwhile: Callable[[], object] = lambda: None) -> str:
        os.write(self._commands, f"{command}\n".encode())
        meanwhile()
        for line in self._answers:
            word, _, rest = line.rstrip().partition(" ")
            if word == "ok":
                return rest
            self.transcript.append(f"after {len(self.results)} steps: {line}")
            if word == "error":
                raise LearnerError(rest)
            if word == "fault":
                kind, recovery, pid, exact, source, message = rest.split(" ", 5)
                self.faults.append(Fault(kind, recovery, int(pid), exact == "1", source, message))
            elif word == "event":
                self.events.append(rest.partition(" ")[0])
        raise EOFError(f"The learner died during {command!r}, after {len(self.results)} steps.")

    def open(self, num_envs: int = 2, memory_check: bool = True, **options: object) -> None:
        words = " ".join(f"{name}={value}" for name, value in options.items())
        self._ask(f"open {num_envs} {memory_check:d} {words}")

    def step(self, count: int = 1) -> None:
        for _ in range(count):
            self.results.append(self._ask("step"))

    def step_while(self, action: Callable[[], object]) -> None:
        self.results.append(self._ask("step", action))

    def step_until_fault(self, at_most: int) -> None:
        while not self.faults:
            assert len(self.results) < at_most, "no fault was reported"
            self.step()

    def pids(self) -> list[int]:
        return [int(word) for word in self._ask("pids").split()]

    def supervisor(self) -> int:
        return machine.parent_of(self.pids()[0])

    def standbys(self) -> list[int]:
        return machine.children_named(self.supervisor(), machine.STANDBY)

    def grow(self, size: int) -> None:
        self._ask(f"grow {size}")

    def close(self) -> None:
        self._ask("close")

    def end(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        with contextlib.closing(self._answers):
            os.close(self._commands)
