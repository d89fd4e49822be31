"""Reserves a set of arrays all at once, or says why they will not fit."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vecenv._common import amounts, bridge
from vecenv._common.errors import MemoryBudgetError
from vecenv._common.layout import Leaf
from vecenv._learner.device import Device


def size_of(leaves: Sequence[Leaf]) -> int:
    return sum(leaf.dtype.itemsize * math.prod(leaf.shape) for leaf in leaves)


def require_memory(size: int, subject: str, advice: str) -> None:
    left = bridge.memory_left()
    if size > left:
        needed, free = amounts.size(size), amounts.size(left)
        cap = bridge.describe_address_space()
        raise MemoryBudgetError(
            f"{subject} needs {needed} of memory, and {free} are left. {advice}{cap}"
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
