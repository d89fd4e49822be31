"""The files of a `Rollout` on disk: makes them, opens them again, and keeps other writers out.

The process may be killed at any instruction. So the index is written first under another name, and
gets its own only when all the files are whole. The writer's lock is on that file, since NFS cannot
lock a directory.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import shutil
import urllib.parse
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vecenv._common import amounts
from vecenv._common.errors import MemoryBudgetError
from vecenv._common.layout import Leaf
from vecenv._learner.storage import size_of

# The version of the files' names, axes and meanings. A change to any of those needs a new one.
_FORMAT = 1
_INDEX = "rollout.json"
_DRAFT = "rollout.json.new"
_PROGRESS_DRAFT = "rollout.progress.new"
_LACK_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM)

_locks: weakref.WeakSet[BinaryIO] = weakref.WeakSet()


def _close_inherited_locks() -> None:
    """A fork, such as a data loader, would hold them after the learner's death."""
    for file in _locks:
        file.close()


os.register_at_fork(after_in_child=_close_inherited_locks)


def holds_rollout(folder: Path) -> bool:
    return os.path.lexists(folder / _INDEX)


def new_stamp() -> int:
    return int.from_bytes(os.urandom(8), "little", signed=True)


def _file_name(leaf: Leaf) -> str:
    parts = [urllib.parse.quote(str(key), safe="").replace(".", "%2E") for key in leaf.path]
    return ".".join([*parts, "npy"])


def _take_room(file: BinaryIO, size: int) -> None:
    # With holes in the file, a full disk would be a SIGBUS in the middle of the run.
    os.posix_fallocate(file.fileno(), 0, size)


def _write_zeros(path: Path, leaf: Leaf) -> None:
    with open(path, "xb") as file:
        header = {"descr": leaf.dtype.str, "fortran_order": False, "shape": leaf.shape}
        np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call,unused-ignore]
        file.flush()
        _take_room(file, file.tell() + size_of([leaf]))


def _map(path: Path, leaf: Leaf, mode: Any = "r+") -> Any:
    return np.asarray(np.load(path, mmap_mode=mode if size_of([leaf]) else None))


class RolloutDirectory:
    """Holds the lock for as long as it lives. The last of the `leaves` is `skip`.

    `progress` is an int64 array: the number of whole steps, a stamp for this rollout, and one for
    each step. A stamp is a random number. A step's changes before its rows are overwritten, so
    stamps that are as they were show that the rows are too.
    """

    def __init__(
        self, folder: Path, leaves: Sequence[Leaf], spaces: str, subject: str, resume: bool
    ) -> None:
        self._folder = folder.absolute()
        self._leaves = {_file_name(leaf): leaf for leaf in leaves}
        self._skip = leaves[-1]
        self._progress = Leaf(("rollout", "progress"), np.dtype("<i8"), (2 + self._skip.shape[0],))
        self._names = [*self._leaves, _file_name(self._progress)]
        self._spaces = spaces
        needs = f"{subject} needs {amounts.size(size_of(leaves))} in {folder}"
        with contextlib.ExitStack() as undo:
            try:
                if resume and holds_rollout(folder):
                    self._reopen(self._lock(_INDEX, undo))
                else:
                    self._create(undo, needs)
                self.arrays = [_map(self._path_of(leaf), leaf) for leaf in leaves]
                self.progress = _map(self._path_of(self._progress), self._progress)
            except OSError as error:
                if error.errno not in _LACK_OF_ROOM:
                    raise
                raise MemoryBudgetError(f"{needs}, which could not be reserved: {error}") from error
            weakref.finalize(self, self._locked.close)
            undo.pop_all()

    def _path_of(self, leaf: Leaf) -> Path:
        return self._folder / _file_name(leaf)

    def _lock(self, name: str, undo: contextlib.ExitStack) -> BinaryIO:
        file = self._locked = undo.enter_context((self._folder / name).open("a+b", buffering=0))
        _locks.add(file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            reason = "Another Rollout, in this process or another, is using the directory"
            raise BlockingIOError(error.errno, reason, str(self._folder)) from None
        file.seek(0)
        return file

    def _require_absent(self, name: str) -> None:
        if os.path.lexists(self._folder / name):
            advice = "pass `resume=True`, or give it" if name == _INDEX else "give it"
            reason = f"A rollout overwrites no file; {advice} another `directory`"
            raise FileExistsError(errno.EEXIST, reason, str(self._folder / name))

    def _remove(self, names: Any) -> None:
        unwanted = {*names, _PROGRESS_DRAFT, _file_name(self._progress)}
        for name in unwanted.intersection(os.listdir(self._folder)):
            (self._folder / name).unlink()

    def _create(self, undo: contextlib.ExitStack, needs: str) -> None:
        """After a failure, none of the files is left."""
        self._require_absent(_INDEX)
        draft = self._lock(_DRAFT, undo)
        undo.callback((self._folder / _DRAFT).unlink, missing_ok=True)
        # Again, since another writer may have finished just before the lock was taken.
        self._require_absent(_INDEX)
        # A draft that is whole lists the empty files of a writer that was killed here.
        with contextlib.suppress(ValueError):
            self._remove(json.load(draft)["files"])
        draft.truncate(0)
        for name in self._names:
            self._require_absent(name)
        free = shutil.disk_usage(self._folder).free
        if size_of(list(self._leaves.values())) > free:
            raise MemoryBudgetError(f"{needs}, and {amounts.size(free)} are free.")

        files = {name: leaf.path for name, leaf in self._leaves.items()}
        index = {"format": _FORMAT, "files": files, "spaces": self._spaces}
        with open(draft.fileno(), "w", closefd=False) as text:
            json.dump(index, text, indent=2)
        with contextlib.ExitStack() as unfinished:
            unfinished.callback(self._remove, files)
            for leaf in self._leaves.values():
                _write_zeros(self._path_of(leaf), leaf)
            _map(self._path_of(self._skip), self._skip).fill(True)
            self._write_progress(0)
            unfinished.pop_all()
        os.rename(self._folder / _DRAFT, self._folder / _INDEX)

    def _write_progress(self, length: int) -> None:
        draft = self._folder / _PROGRESS_DRAFT
        draft.unlink(missing_ok=True)
        _write_zeros(draft, self._progress)
        _map(draft, self._progress)[:2] = length, new_stamp()
        draft.rename(self._path_of(self._progress))

    def _refusal(self, problem: str) -> ValueError:
        return ValueError(f"The rollout in {self._folder} cannot be resumed: {problem}.")

    def _reopen(self, index: BinaryIO) -> None:
        """Changes nothing until all is checked."""
        spaces = self._read_index(index)
        *_, skip = [self._read(leaf) for leaf in self._leaves.values()]
        if spaces != self._spaces:
            raise self._refusal("it is of envs whose spaces have other types or bounds")
        if os.path.lexists(self._path_of(self._progress)):
            length = self._read(self._progress)[0]
            if not 0 <= length <= len(skip):
                name = _file_name(self._progress)
                raise self._refusal(f"{name} is damaged; it counts {length} of {len(skip)} steps")
        else:
            # The format does not require that file. Only skipped steps can follow the last other.
            self._write_progress(np.flatnonzero(~skip.all(axis=1)).max(initial=-1) + 1)
        for name in self._names:
            with open(self._folder / name, "r+b") as file:
                _take_room(file, os.fstat(file.fileno()).st_size)

    def _read_index(self, file: BinaryIO) -> Any:
        """Returns its digest of the spaces, or ours if it has none."""
        try:
            index = json.load(file)
            if index["format"] > _FORMAT:
                problem = f"it has format {index['format']}, which needs a newer vecenv"
            elif others := sorted(index["files"].keys() ^ self._leaves.keys()):
                problem = f"it has other spaces or extras; only one of the two has {others[0]!r}"
            else:
                return index.get("spaces", self._spaces)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            problem = f"{_INDEX} is damaged ({error!r})"
        raise self._refusal(problem)

    def _read(self, leaf: Leaf) -> Any:
        name = _file_name(leaf)
        try:
            # Not "r+", in which NumPy pads a file that was cut short.
            array = _map(self._path_of(leaf), leaf, "r")
        except FileNotFoundError:
            raise self._refusal(f"{name} is missing") from None
        except OSError:
            raise
        except Exception as error:  # NumPy's parser of headers lets many kinds through
            raise self._refusal(f"{name} is damaged or cut short") from error
        if (array.dtype, array.shape) != (leaf.dtype, leaf.shape):
            raise self._refusal(
                f"{name} is {array.dtype} of shape {array.shape}, but these steps, envs and spaces "
                f"need {leaf.dtype} of shape {leaf.shape}"
            )
        if not array.flags.c_contiguous:
            raise self._refusal(f"{name} is not in C order")
        return array

    def flush(self) -> None:
        """What is written then outlasts the machine's crash too."""
        os.fsync(self._locked.fileno())
        for name in (*self._names, os.curdir):
            descriptor = os.open(self._folder / name, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
