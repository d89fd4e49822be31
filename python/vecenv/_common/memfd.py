"""os.memfd_create, which conda's Pythons lack, being built for a glibc older than ours."""

from __future__ import annotations

import ctypes
import os


def create(name: str, *, inheritable: bool = False) -> int:
    close_on_exec = 0 if inheritable else 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor
