"""Things that a test can have an env do."""

import ctypes
import mmap
import os
import signal
from pathlib import Path

from support.processes import wait_until


class Dial:
    """A number that all processes share, even with a replay, whose writes have no effect. It is
    kept in a file's access time, which the guard lets through."""

    def __init__(self, name):
        self.path = os.path.abspath(name)
        Path(self.path).touch()
        self.set(0)

    def get(self):
        return int(os.stat(self.path).st_atime)

    def set(self, number):
        cwd, leave_as_it_is = -100, (1 << 30) - 2  # AT_FDCWD and UTIME_OMIT
        times = (ctypes.c_long * 4)(number, 0, 0, leave_as_it_is)
        assert ctypes.CDLL(None).utimensat(cwd, os.fsencode(self.path), times, 0) == 0

    def add(self, amount=1):
        self.set(self.get() + amount)


def fresh_memory(size):
    """Not from the heap, whose free space depends on the tests that ran before."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    memory[:: mmap.PAGESIZE] = b"x" * -(-size // mmap.PAGESIZE)
    return memory


def leak_a_mib(kept=[]):  # noqa: B006
    kept.append(fresh_memory(1 << 20))


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    ctypes.string_at(0)


def once(name, deed):
    """Does the deed the first time, whichever process that is in."""

    def hook():
        if not os.path.exists(name):
            Path(name).touch()
            deed()

    return hook


def block_until(name):
    """Leaves the file "blocked", and waits for the named one."""
    Path("blocked").touch()
    wait_until(Path(name).exists, 600)


def forever():
    block_until("never")


class Bomb:
    """Unpickling it leaves a trace."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)
