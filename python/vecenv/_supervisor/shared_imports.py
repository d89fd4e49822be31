"""Shares heavy imports: the supervisor repeats the first worker's before it forks the rest."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import random
import sys
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv._common import memfd

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, np.random.BitGenerator)


def _what_a_fork_would_share() -> tuple[Any, ...]:
    """Process state that an import must leave alone. A GPU, lock or port is a descriptor."""
    threads, descriptors = (set(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
    return len(threads), descriptors, list(sys.path), os.getcwd()


def _has_own_generator(module: Any) -> bool:
    """Workers that inherited a module's generator would all draw the same numbers from it."""
    values = list(getattr(module, "__dict__", {}).values())
    for kind in [value for value in values if issubclass(type(value), type)]:
        values.extend(vars(kind).values())
    reseeded = (np.random.mtrand._rand, random._inst)
    return any(
        issubclass(type(value), _GENERATORS)
        and type(value) is not random.SystemRandom
        and value not in reseeded
        for value in values
    )


class _Recorder:
    """An import finder that finds nothing, and notes the order in which modules are asked for. It
    also patches `os.putenv`, to learn whether the factory sets a variable outside an import."""

    def __init__(self) -> None:
        self.names: dict[str, None] = {}
        self.prepared_environment = False
        self._putenv = os.putenv

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        self.names[name] = None

    def putenv(self, name: Any, value: Any) -> None:
        # What a module sets for itself, it sets again in the supervisor. What a factory sets
        # before an import, such as MUJOCO_GL, may differ between workers.
        frames = traceback.walk_stack(sys._getframe())
        is_importing = any(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)
        self.prepared_environment |= not is_importing
        self._putenv(name, value)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        os.putenv = self.putenv
        try:
            yield
        finally:
            os.putenv = self._putenv
            with contextlib.suppress(ValueError):
                sys.meta_path.remove(self)


class ImportReport:
    """A file that the first worker writes and the supervisor polls."""

    def __init__(self) -> None:
        try:
            self._file = memfd.create("vecenv-imports")
        except OSError:
            with tempfile.TemporaryFile() as file:
                self._file = os.dup(file.fileno())

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """In the first worker, around its first env's factory."""
        recorder = _Recorder()
        before = _what_a_fork_would_share()
        with recorder.listening():
            yield
        names = [name for name in recorder.names if name in sys.modules]
        if (
            _what_a_fork_would_share() != before
            or recorder.prepared_environment
            or any(_has_own_generator(sys.modules[name]) for name in names)
        ):
            names = []
        os.write(self._file, " ".join([*names, ""]).encode() + b"\n")
        os.close(self._file)

    def import_if_written(self) -> bool:
        """In the supervisor."""
        report = os.pread(self._file, os.fstat(self._file).st_size, 0)
        if not report.endswith(b"\n"):
            return False
        os.close(self._file)
        # The first worker has shown any warning or log record, and a worker that needs a module
        # that fails here will import it, or fail, by itself.
        show, disabled = warnings.showwarning, logging.root.manager.disable
        logging.disable()
        warnings.showwarning = lambda *args, **kwargs: None
        for name in report.decode().split():
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
        warnings.showwarning = show
        if logging.root.manager.disable == logging.CRITICAL:
            logging.disable(disabled)
        return True
