"""Reserves a set of arrays all at once, or says why they will not fit."""

from __future__ import annotations

import contextlib
import errno
import json
import math
import os
import shutil
import urllib.parse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vecenv._common import amounts, bridge
from vecenv._common.errors import MemoryBudgetError
from vecenv._common.layout import Leaf
from vecenv._learner.device import Device

# The version of the files' names, axes and meanings. A change to any of those needs a new one.
_FORMAT = 1


def size_of(leaves: Sequence[Leaf]) -> int:
    return sum(leaf.dtype.itemsize * math.prod(leaf.shape) for leaf in leaves)


def require_memory(size: int, subject: str, advice: str) -> None:
    left = bridge.memory_left()
    if size > left:
        needed, free = amounts.size(size), amounts.size(left)
        raise MemoryBudgetError(
            f"{subject} needs {needed} of memory, and {free} are left. {advice}"
        )


def in_memory(leaves: Sequence[Leaf], device: Device | None, subject: str) -> list[Any]:
    """Zeros, which are pinned if the device is a GPU."""
    allocate = device.pinned if device and device.is_gpu else np.empty
    try:
        arrays = [allocate(leaf.shape, leaf.dtype) for leaf in leaves]
    except MemoryError as error:
        raise MemoryBudgetError(
            f"{subject} needs {amounts.size(size_of(leaves))} of memory, which could not be "
            "reserved."
        ) from error
    for array in arrays:
        # The kernel gives no page until it is written to.
        array.fill(0)
    return arrays


def is_in_memory(folder: Path) -> bool:
    """Whether it is on a tmpfs, whose files take memory, however much room it claims."""
    import psutil  # only here, so that `import vecenv` does not load it into every worker

    with contextlib.suppress(OSError):
        for mount in psutil.disk_partitions(all=True):
            is_tmpfs = mount.fstype in ("tmpfs", "ramfs") and os.path.exists(mount.mountpoint)
            if is_tmpfs and os.stat(mount.mountpoint).st_dev == folder.stat().st_dev:
                return True
    return False


def _file_name(leaf: Leaf) -> str:
    parts = [urllib.parse.quote(str(key), safe="").replace(".", "%2E") for key in leaf.path]
    return ".".join([*parts, "npy"])


def _new_file(path: Path, leaf: Leaf, made: list[Path]) -> Any:
    with open(path, "xb") as file:
        made.append(path)
        header = {"descr": leaf.dtype.str, "fortran_order": False, "shape": leaf.shape}
        np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call,unused-ignore]
        file.flush()
        # With holes in the file, a full disk would be a SIGBUS in the middle of the run.
        os.posix_fallocate(file.fileno(), 0, file.tell() + size_of([leaf]))
    return np.asarray(np.load(path, mmap_mode="r+" if size_of([leaf]) else None))


def _write_index(leaves: Sequence[Leaf], path: Path, made: list[Path]) -> None:
    files = {_file_name(leaf): leaf.path for leaf in leaves}
    with open(path, "x") as file:
        made.append(path)
        json.dump({"format": _FORMAT, "files": files}, file, indent=2)


def in_files(leaves: Sequence[Leaf], folder: Path, subject: str) -> list[Any]:
    """Zeros, in new .npy files. After a failure, none of them is left."""
    free = shutil.disk_usage(folder).free
    needs = f"{subject} needs {amounts.size(size_of(leaves))} in {folder}"
    if size_of(leaves) > free:
        raise MemoryBudgetError(f"{needs}, and {amounts.size(free)} are free.")
    made: list[Path] = []
    try:
        _write_index(leaves, folder / "rollout.json", made)
        return [_new_file(folder / _file_name(leaf), leaf, made) for leaf in leaves]
    except BaseException as error:
        for path in made:
            path.unlink()
        lacks_room = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM)
        if isinstance(error, OSError) and error.errno in lacks_room:
            raise MemoryBudgetError(f"{needs}, which could not be reserved: {error}") from error
        if isinstance(error, FileExistsError):
            error.strerror = "A rollout overwrites no file; give it another `directory`"
        raise
