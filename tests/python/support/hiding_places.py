"""Places in which an env may keep a counter, and things that it may do to the world."""

import collections
import csv
import ctypes
import dataclasses
import gzip
import itertools
import logging
import mmap
import os
import queue
import socket
import sqlite3
import subprocess
import tempfile
import threading
from pathlib import Path

import numpy as np

LIBC = ctypes.CDLL(None)
LIBC.fopen.restype = ctypes.c_void_p
MODULE_COUNT = [0]


def bump(cell):
    cell[0] += 1
    return int(cell[0])


class InClass:
    count = 0

    def __call__(self):
        InClass.count += 1
        return InClass.count


@dataclasses.dataclass
class InSlots:
    __slots__ = ("count",)
    count: int

    def __call__(self):
        self.count += 1
        return self.count


class Closable:
    def __init__(self, draw):
        self.draw = draw

    def __call__(self):
        return self.draw()

    def close(self):
        pass


class InLargeArray:
    def __init__(self):
        self.cells = np.zeros(1_500_000)

    def __call__(self):
        return bump(self.cells)


def in_a_closure():
    cell = [0]
    return lambda: bump(cell)


def in_c():
    LIBC.srand(1)
    return LIBC.rand


def in_a_thread():
    numbers = queue.Queue(1)
    threading.Thread(target=lambda: any(map(numbers.put, itertools.count())), daemon=True).start()
    return numbers.get


def in_a_child():
    script = "n=0; while read -r _; do n=$((n+1)); echo $n; done"
    child = subprocess.Popen(["sh", "-c", script], stdin=-1, stdout=-1, bufsize=0)
    return lambda: child.stdin.write(b"\n") and int(child.stdout.readline())


def in_a_mapping():
    cells = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    return lambda: bump(cells)


def in_a_pipe():
    out, into = os.pipe()
    os.write(into, bytes(range(256)) * 8)
    return lambda: os.read(out, 1)[0]


def in_a_files_offset():
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    file.write(bytes(range(256)) * 8)
    file.seek(0)
    return lambda: file.read(1)[0]


def in_a_file():
    file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def draw():
        count = int(os.pread(file.fileno(), 20, 0) or 0) + 1
        return os.pwrite(file.fileno(), b"%d" % count, 0) and count

    return draw


# Each makes a function that gives the next number. A fork has all of the first kind.
IN_MEMORY = {
    "module": lambda: lambda: bump(MODULE_COUNT),
    "class": InClass,
    "closure": in_a_closure,
    "count": lambda: itertools.count().__next__,
    "generator": lambda: (number for number in range(10**6)).__next__,
    "slots": lambda: InSlots(0),
    "closable": lambda: Closable(in_a_closure()),
    "large array": InLargeArray,
    "rand": in_c,
    "offset": in_a_files_offset,
}
BEYOND_A_FORK = {
    "thread": in_a_thread,
    "child": in_a_child,
    "mapping": in_a_mapping,
    "pipe": in_a_pipe,
}
PLACES = {**IN_MEMORY, **BEYOND_A_FORK, "file": in_a_file}


def held_open(mode, buffering):
    def begin(path):
        file = open(path, mode, buffering)  # noqa: SIM115
        return (lambda row: file.write(f"{row}\n")), file.close

    return begin


def reopened(path):
    def write(row):
        with open(path, "a") as file:
            csv.writer(file).writerow([row])

    return write, int


def through_stdio(path):
    file = ctypes.c_void_p(LIBC.fopen(os.fsencode(path), b"a"))
    return (lambda row: LIBC.fputs(b"%d\n" % row, file) + LIBC.fflush(file)), int


def through_logging(path):
    log = logging.Logger(path)
    log.addHandler(logging.FileHandler(path))
    return (lambda row: log.warning("%d", row)), int


def through_a_shell(path):
    return (lambda row: row % 7 or os.system(f"seq {row - 6} {row} >> '{path}'")), int


def in_a_file_each(path):
    def write(row):
        with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
            file.write(f"{row}\n")
        os.replace(file.name, f"{path}-{os.urandom(8).hex()}")

    return write, int


def compressed(path):
    file = gzip.open(path, "wt")  # noqa: SIM115
    return (lambda row: file.write(f"{row}\n") and file.flush()), file.close


def in_a_database(path):
    database = sqlite3.connect(path, isolation_level=None)
    database.execute("pragma synchronous = off")
    database.execute("create table if not exists rows (row)")
    return (lambda row: database.execute("insert into rows values (?)", [row])), database.close


def over_a_socket(path):
    def write(row):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.sendto(b"%s %d" % (path.encode(), row), "collector")

    return write, int


# Each takes a path, and makes a function that writes a row and one that closes.
TO_FILES = {
    "w": held_open("w", 1),
    "a": held_open("a", 1),
    "buffered w": held_open("w", -1),
    "buffered a": held_open("a", -1),
    "reopened": reopened,
    "stdio": through_stdio,
    "logging": through_logging,
    "shell": through_a_shell,
    "a file each": in_a_file_each,
    "gzip": compressed,
}
EFFECTS = {**TO_FILES, "sqlite": in_a_database, "socket": over_a_socket}


def rows_in(path, effect):
    if effect == "sqlite":
        database = sqlite3.connect(path)
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        return [row for (row,) in database.execute("select * from rows")]
    if effect == "a file each":
        return sorted(int(each.read_text()) for each in Path().glob(f"{path}-*"))
    data = Path(path).read_bytes()
    return list(map(int, (gzip.decompress(data) if effect == "gzip" else data).split()))


class Collector:
    """The other end of `over_a_socket`."""

    def __init__(self):
        self.rows = collections.defaultdict(list)
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind("collector")
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def _listen(self):
        while message := self._socket.recv(200):
            path, row = message.split()
            self.rows[path.decode()].append(int(row))

    def finish(self):
        self._socket.sendto(b"", "collector")
        self._thread.join()
        self._socket.close()
        os.unlink("collector")
        return self.rows
