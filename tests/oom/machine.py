"""The guest's cgroups, processes and OOM kills, as its root sees them."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import mmap
import os
import re
import signal
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Callable

MIB = 1 << 20
CGROUP_FOLDER = Path("/sys/fs/cgroup")
ROOTS = {"v2": CGROUP_FOLDER, "v1": CGROUP_FOLDER / "memory"}
CLONE_NEWNS, CLONE_NEWCGROUP, MS_BIND, MNT_DETACH = 0x20000, 0x2000000, 0x1000, 2
PR_SET_DUMPABLE = 4
MCL_CURRENT, MCL_ONFAULT = 1, 4
NOBODY = 65534
STANDBY = "vecenv-standby"

_libc = ctypes.CDLL(None, use_errno=True)
_numbers = itertools.count()


def _call(function: str, *arguments) -> None:
    encoded = [os.fsencode(each) if isinstance(each, (str, Path)) else each for each in arguments]
    if getattr(_libc, function)(*encoded) != 0:
        raise OSError(ctypes.get_errno(), f"{function}{arguments} failed")


def _mount(kind: str, folder: Path, options: str = "") -> None:
    folder.mkdir(exist_ok=True)
    _call("mount", kind, folder, kind, 0, options)


def mount_cgroups(version: str) -> None:
    if version == "v2":
        _mount("cgroup2", CGROUP_FOLDER)
    elif version == "v1":
        # systemd's hybrid layout, in which a v2 hierarchy with no controller is a decoy.
        _mount("tmpfs", CGROUP_FOLDER)
        _mount("cgroup2", CGROUP_FOLDER / "unified")
        _mount("cgroup", CGROUP_FOLDER / "cpu,cpuacct", "cpu,cpuacct")
        _mount("cgroup", ROOTS["v1"], "memory")


@contextlib.contextmanager
def dev_shm_of(size: int) -> Iterator[None]:
    _mount("tmpfs", Path("/dev/shm"), f"size={size}")
    try:
        yield
    finally:
        _call("umount2", "/dev/shm", MNT_DETACH)


def _field(file: str, name: str) -> int:
    lines = Path(file).read_text().splitlines()
    return next(int(words[1]) for words in map(str.split, lines) if words[0] == name)


def oom_kills() -> int:
    return _field("/proc/vmstat", "oom_kill")


def wait_until(condition: Callable[[], object]) -> None:
    """The scenario's alarm ends a wait in vain."""
    while not condition():
        time.sleep(0.01)


class Victims:
    """The names of the processes that the kernel kills for lack of memory from now on."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._before = oom_kills()
        self._log = os.open("/dev/kmsg", os.O_RDONLY)
        os.lseek(self._log, 0, os.SEEK_END)

    def count(self) -> int:
        return oom_kills() - self._before

    def names(self) -> list[str]:
        while len(self._names) < self.count():
            record = os.read(self._log, 8192).decode()
            self._names += re.findall(r"Killed process \d+ \((.*?)\)", record)
        return self._names

    def close(self) -> None:
        os.close(self._log)


def _status(pid: int) -> tuple[str, str, int]:
    """Its name, its state and its parent."""
    head, _, rest = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
    state, parent, *_ = rest.split()
    return head.partition("(")[2], state, int(parent)


def parent_of(pid: int) -> int:
    return _status(pid)[2]


def children(parent: int) -> list[int]:
    return list(map(int, Path(f"/proc/{parent}/task/{parent}/children").read_text().split()))


def children_named(parent: int, wanted: str) -> list[int]:
    found = []
    for pid in children(parent):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            name, state, _ = _status(pid)
            if name == wanted and state != "Z":
                found.append(pid)
    return found


@contextlib.contextmanager
def stopped(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: _status(pid)[1] == "T")
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def private_memory(pid: int) -> int:
    return _field(f"/proc/{pid}/smaps_rollup", "Private_Dirty:") * 1024


def available_memory() -> int:
    return _field("/proc/meminfo", "MemAvailable:") * 1024


def set_oom_score_adj(value: int) -> None:
    Path("/proc/self/oom_score_adj").write_text(str(value))


def oom_score_adj(pid: int) -> int:
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


def pin_own_pages() -> None:
    """Without this, a machine that is nearly full rereads Python's code from 9p for a minute."""
    _call("mlockall", MCL_CURRENT | MCL_ONFAULT)


def drop_privileges() -> None:
    """Becomes the project's owner, who can read its files, or nobody if that is root."""
    user = os.stat(__file__).st_uid or NOBODY
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)
    # An exec would do this. Without it, root would go on owning the files in /proc/self.
    _call("prctl", PR_SET_DUMPABLE, 1, 0, 0, 0)


class Cgroup:
    """A new memory cgroup. With `dies_whole`, v2 kills all of its processes at an OOM. With
    `throttles`, the limit is v2's memory.high, at which it kills none."""

    def __init__(
        self,
        version: str,
        limit: int | None = None,
        parent: Cgroup | None = None,
        dies_whole: bool = False,
        throttles: bool = False,
    ) -> None:
        self.version = version
        self.limit = limit
        above = parent.path if parent else ROOTS[version]
        if version == "v2":
            (above / "cgroup.subtree_control").write_text("+memory")
        self.path = above / f"job-{next(_numbers)}"
        self.path.mkdir()
        if limit:
            v2 = "memory.high" if throttles else "memory.max"
            self._file(v2=v2, v1="memory.limit_in_bytes").write_text(str(limit))
        if dies_whole and version == "v2":
            (self.path / "memory.oom.group").write_text("1")

    def _file(self, **names: str) -> Path:
        return self.path / names[self.version]

    def usage(self) -> int:
        return int(self._file(v2="memory.current", v1="memory.usage_in_bytes").read_text())

    def peak(self) -> int:
        return int(self._file(v2="memory.peak", v1="memory.max_usage_in_bytes").read_text())

    def join(self) -> None:
        (self.path / "cgroup.procs").write_text("0")

    @contextlib.contextmanager
    def visited(self) -> Iterator[None]:
        self.join()
        try:
            yield
        finally:
            (ROOTS[self.version] / "cgroup.procs").write_text("0")

    def contain(self) -> None:
        """Hides all that is above this cgroup from the caller, in the way that Docker does."""
        root = ROOTS[self.version]
        if self.version == "v2":
            _call("unshare", CLONE_NEWNS | CLONE_NEWCGROUP)
            _call("umount2", root, MNT_DETACH)
            _mount("cgroup2", root)
        else:
            _call("unshare", CLONE_NEWNS)
            Path("/guest/cgroup").mkdir(exist_ok=True)
            _call("mount", self.path, "/guest/cgroup", None, MS_BIND, None)
            _call("umount2", root, MNT_DETACH)
            _call("mount", "/guest/cgroup", root, None, MS_BIND, None)
            _call("umount2", "/guest/cgroup", MNT_DETACH)


@contextlib.contextmanager
def second_core() -> Iterator[None]:
    switch = Path("/sys/devices/system/cpu/cpu1/online")
    switch.write_text("1")
    try:
        yield
    finally:
        switch.write_text("0")


def let_die_at_once(pid: int) -> None:
    """The kernel gives up waiting for a small victim just before its memory is freed, so if that
    were preempted there, another would be killed."""
    os.sched_setscheduler(pid, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(1))


def limit_cpu(version: str, cores: float) -> None:
    """Moves the caller to a new cgroup whose parent has this quota."""
    root = CGROUP_FOLDER if version == "v2" else CGROUP_FOLDER / "cpu,cpuacct"
    if version == "v2":
        (root / "cgroup.subtree_control").write_text("+cpu")
    own = root / f"job-{next(_numbers)}" / "leaf"
    own.mkdir(parents=True)
    quota = own.parent / ("cpu.max" if version == "v2" else "cpu.cfs_quota_us")
    quota.write_text(str(round(cores * 100_000)))
    (own / "cgroup.procs").write_text("0")


def start(work: Callable[[], object], cgroup: Cgroup | None) -> int:
    """Runs `work` in a child process, and returns its pid."""
    pid = os.fork()
    if pid:
        return pid
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        set_oom_score_adj(0)
        if cgroup:
            cgroup.join()
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def oom_kill_a_stranger(cgroup: Cgroup | None) -> None:
    """Returns once the kernel has killed a new process, and no other, for lack of memory."""

    def hoard() -> None:
        set_oom_score_adj(1000)
        kept = []
        while True:
            kept.append(b"x" * MIB)

    before = oom_kills()
    _, status = os.waitpid(start(hoard, cgroup), 0)
    assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL
    assert oom_kills() == before + 1


def squeeze_until_a_kill(cgroup: Cgroup) -> None:
    """Takes memory a little at a time, and gives it all back once the kernel has killed another."""

    def hoard() -> None:
        set_oom_score_adj(-1000)
        before = oom_kills()
        with mmap.mmap(-1, available_memory(), mmap.MAP_PRIVATE) as kept:
            piece = bytes(MIB // 8)
            while oom_kills() == before:
                kept.write(piece)

    assert os.waitpid(start(hoard, cgroup), 0)[1] == 0


def reap_all() -> None:
    """Process 1 inherits every orphan, so this returns only when a pool has left none behind."""
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
