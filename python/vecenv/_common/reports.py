"""What a worker tells its learner beside its replies, and the settings that it gets in return.

All of a pool's workers append their reports to one file in memory. Each is a line of base64, so
one that a death has cut short spoils no other.
"""

from __future__ import annotations

import binascii
import contextlib
import logging
import pickle
import socket
import struct
import sys
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

# VECENV_PROGRAM_REPORTS: where a supervisor that is no fork of the learner finds the file.
PROGRAM_DESCRIPTOR = 5
ROOT = "root"
CONSOLE = "console"
# REPORT_SETTINGS_SIZE: the room for the packed settings.
_SETTINGS_SIZE = 32 << 10


class Report(NamedTuple):
    kind: str  # "log", "warning", "breakpoint" or "coverage"
    envs: range  # one env; or all of its worker's, if it is not known which
    content: Any
    is_from_start: bool
    is_from_replacement: bool

    @property
    def env_id(self) -> int | None:
        return self.envs[0] if len(self.envs) == 1 else None

    @property
    def origin(self) -> str:
        first, last = self.envs[0], self.envs[-1]
        return f"env {first}" if first == last else f"envs {first} to {last}"

    def encode(self) -> bytes:
        return b"\n" + binascii.b2a_base64(pickle.dumps(tuple(self)))

    @classmethod
    def decode(cls, line: bytes) -> Report | None:
        with contextlib.suppress(Exception):
            return cls(*pickle.loads(binascii.a2b_base64(line)))
        return None


class LogSettings(NamedTuple):
    """The learner's, with loggers by name."""

    levels: dict[str, int]  # those that are set
    disabled_level: int  # of `logging.disable`
    handlers: dict[str, list[tuple[str | None, int]]]  # each one's destination and level
    filters: list[tuple[Any, ...]]  # of `warnings`, each as `plain_filter` gives it

    def pack(self) -> bytes:
        return zlib.compress(pickle.dumps(tuple(self)))

    @classmethod
    def unpack(cls, packed: bytes) -> LogSettings | None:
        with contextlib.suppress(zlib.error):
            return cls(*pickle.loads(zlib.decompress(packed)))
        return None


def class_name(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__qualname__


def plain_filter(item: tuple[Any, ...]) -> tuple[Any, ...]:
    """With its categories by name, so that a worker need import nothing for it."""
    action, message, category, module, line = item
    categories = category if isinstance(category, tuple) else (category,)
    return action, message, tuple(map(class_name, categories)), module, line


def all_loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(own for own in named if isinstance(own, logging.Logger))]


def find_logger(name: str) -> logging.Logger | None:
    """It makes none, since a library that is imported later may want one of its own class."""
    found = logging.root if name == ROOT else logging.root.manager.loggerDict.get(name)
    return found if isinstance(found, logging.Logger) else None


def lineage(name: str) -> Iterator[str]:
    """A logger's name and its ancestors'."""
    while name and name != ROOT:
        yield name
        name = name.rpartition(".")[0]
    yield ROOT


def destination_of(handler: logging.Handler) -> str | None:
    """The console or a file's path. None for all else, of which each process has its own."""
    if isinstance(handler, logging.FileHandler):
        return handler.baseFilename
    consoles = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    is_console = isinstance(handler, logging.StreamHandler) and handler.stream in consoles
    return CONSOLE if is_console else None


def packed_settings(filters: list[Any]) -> bytes:
    """A sweep may make a logger for each of thousands of trials. If they do not all fit, those
    with the longest names are left out, and have their ancestors' levels in a worker."""
    root, *others = all_loggers()
    named = [own for own in others if own.level or own.handlers]
    named.sort(key=lambda own: len(own.name))
    while len(packed := _settings_of([root, *named], filters).pack()) > _SETTINGS_SIZE and named:
        del named[len(named) // 2 :]
    return packed


def _settings_of(loggers: list[logging.Logger], filters: list[Any]) -> LogSettings:
    return LogSettings(
        {own.name: own.level for own in loggers if own.level or own is logging.root},
        logging.root.manager.disable,
        {
            own.name: [(destination_of(handler), handler.level) for handler in own.handlers]
            for own in loggers
            if own.handlers
        },
        list(map(plain_filter, filters)),
    )


def peer_pid(connection: socket.socket) -> int:
    """Anybody on the machine can connect to an abstract address, or take one that is free."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return int(struct.unpack("3i", credentials)[0])
