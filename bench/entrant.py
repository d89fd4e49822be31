"""The harness's handle on one contender's tree of processes."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from workloads import Contender, Settings, Task

PATIENCE_SECONDS = 300
CLOSING_SECONDS = 20


class ContenderError(Exception):
    """A contender cannot go on. The others can."""


def summed_pss(pids: list[int]) -> int:
    total = 0
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            total += psutil.Process(pid).memory_full_info().pss
    return total


class Entrant:
    def __init__(self, contender: Contender, settings: Settings, peers: Path | None) -> None:
        self.contender = contender
        self.settings = settings
        python = Path(sys.executable)
        if contender.venv and peers:
            if not (peers / contender.venv / "installed").exists():
                raise ContenderError(f"not installed; see {contender.venv}/install.log under PEERS")
            python = peers / contender.venv / "bin/python"
        # MuJoCo floods stderr, and both it and PufferLib leave files in the current folder.
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "output")
        self._pipe, theirs = multiprocessing.Pipe()
        script = Path(__file__).resolve().with_name("learner_process.py")
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                [str(python), str(script), str(theirs.fileno())],
                cwd=self._folder.name,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        self._tree = [psutil.Process(self._process.pid)]
        self._is_answering = False

    def start(self, task: Task) -> float:
        """Returns the seconds from the constructor to the first batch."""
        task = self.contender.task or task
        return float(self.ask("start", self.contender.driver, task, self.settings))

    def take_turn(self, warm_up: float, seconds: float) -> dict[str, Any]:
        return dict(self.ask("take_turn", self._lasting_pids(), warm_up, seconds))

    def idle_cores(self, seconds: float) -> float:
        return float(self.ask("idle_cores", self._lasting_pids(), seconds))

    def pss_bytes(self) -> int:
        return summed_pss(self._pids())

    def ask(self, request: str, *arguments: Any, patience: float = PATIENCE_SECONDS) -> Any:
        deadline = time.monotonic() + patience
        self._is_answering = False
        try:
            self._signal_peer(signal.SIGCONT)
            self._pipe.send((request, arguments))
            # Forked workers hold the pipe open, so the learner's death need not close it.
            while not self._pipe.poll(1):
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() > deadline:
                    raise ContenderError(f"no answer to {request} in {patience} s")
            answer, error = self._pipe.recv()
        except (EOFError, OSError) as cause:
            last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise ContenderError(f"its process ended; last output: {last_line}") from cause
        finally:
            self._signal_peer(signal.SIGSTOP)
        if error:
            raise ContenderError(error)
        self._is_answering = True
        return answer

    def close(self) -> None:
        self._pids()
        if self._is_answering:
            with contextlib.suppress(ContenderError):
                self.ask("close", patience=CLOSING_SECONDS)
            self._is_answering = False
        for process in self._tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        self._pipe.close()
        self._folder.cleanup()

    def _pids(self) -> list[int]:
        # If the learner has died, the last list is the only way to find its workers.
        if self._process.poll() is None:
            self._tree[1:] = self._tree[0].children(recursive=True)
        return [process.pid for process in self._tree]

    def _lasting_pids(self) -> list[int]:
        """Less vecenv's standbys, which sleep, and may end in the middle of a turn."""
        lasting = []
        for pid in self._pids():
            with contextlib.suppress(psutil.NoSuchProcess):
                lasting += [pid] * (psutil.Process(pid).name() != "vecenv-standby")
        return lasting

    def _signal_peer(self, number: int) -> None:
        """Some peers spin while they wait, which would take CPU from another's turn."""
        if self.contender.venv and self._process.returncode is None:
            # A learner that has only just started has no group yet.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)
