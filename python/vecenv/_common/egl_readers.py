"""Gives each library the MUJOCO_EGL_DEVICE_ID that it understands.

Recent MuJoCo counts that variable among the GPUs that CUDA can see. Older MuJoCo, dm_control and
robosuite count it in EGL's own list. Where the two differ, no one value suits all.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

CHOICE = "MUJOCO_EGL_DEVICE_ID"
# The index of a worker's GPU in EGL's list, unless the user has made that choice.
EGL_INDEX = "VECENV_EGL_INDEX"

# It reads the variable once, as it is imported.
_DM_CONTROL = "dm_control._render.pyopengl.egl_renderer"
# As it is imported, it refuses a value that is not in CUDA_VISIBLE_DEVICES. It uses it later.
_ROBOSUITE = "robosuite.utils.binding_utils"


def mujoco_counts_as_cuda() -> bool:
    """By its source, since importing it would load GL into the learner."""
    spec = importlib.util.find_spec("mujoco")
    source = Path(spec.origin).with_name("egl") / "__init__.py" if spec and spec.origin else None
    return bool(source and source.exists() and b"EGL_CUDA_DEVICE_NV" in source.read_bytes())


def _choose(value: str | None) -> None:
    if value is None:
        os.environ.pop(CHOICE, None)
    else:
        os.environ[CHOICE] = value


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        index, usual = os.environ[EGL_INDEX], os.environ.get(CHOICE)
        during, after = (index, usual) if self.name == _DM_CONTROL else (None, index)
        _choose(during)
        try:
            super().exec_module(module)
        finally:
            _choose(after)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name not in (_DM_CONTROL, _ROBOSUITE) or EGL_INDEX not in os.environ:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _Loader(name, spec.origin)
        return spec


def watch_imports() -> None:
    """For a process that has just been given a worker's variables."""
    if EGL_INDEX in os.environ and _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


# Under "spawn", a worker has its variables from its start.
watch_imports()
