"""A pool's `gpus` become environment variables, set before a worker imports your envs' modules.

Indices count within the learner's `CUDA_VISIBLE_DEVICES`, which may hold UUIDs: under `4,5,6`,
`gpus=[2]` is GPU 6. One that does not exist is a `DeviceError`, or with no driver a warning.

| Variable | With a GPU | With `gpus=()` |
|---|---|---|
| `CUDA_VISIBLE_DEVICES` | That GPU alone | Empty |
| `EGL_DEVICE_ID`, `EGL_VISIBLE_DEVICES` | EGL's index for it | Removed |
| `MUJOCO_EGL_DEVICE_ID` | The number by which its reader knows that GPU | Removed |
| `__EGL_VENDOR_LIBRARY_FILENAMES` | Unchanged | Every EGL driver but NVIDIA's |

- EGL numbers GPUs in its own order, so a short-lived process asks the driver, and there is a
  warning if that fails. A renderer that reads none of these variables may pick another GPU.
- MuJoCo 4.2 counts among the visible GPUs, so it is given 0. Older MuJoCo, dm_control and robosuite
  are given EGL's index; the last two as a worker imports them.
- `worker_env` overrides the EGL variables, and its values reach every library as they are.
- An explicit `context="fork"` is a `DeviceError` once the learner has started CUDA. Until then it
  works, but modules that the learner has imported have seen the learner's variables.
- CUDA libraries call a worker's GPU "GPU 0", so their out-of-memory errors gain its true index.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import glob
import itertools
import json
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from vecenv._common import bridge, egl_readers
from vecenv._common.environment import GPU_VARIABLE, Variables
from vecenv._common.errors import DeviceError

_MASK = "CUDA_VISIBLE_DEVICES"
# EGL has no mask. These are read by MuJoCo and its kin, by pyrender, by PyBullet, and by us.
_EGL_CHOICES = (egl_readers.CHOICE, "EGL_DEVICE_ID", "EGL_VISIBLE_DEVICES", egl_readers.EGL_INDEX)
_EGL_VENDORS = "__EGL_VENDOR_LIBRARY_FILENAMES"
_EGL_FOLDERS = "/etc/glvnd/egl_vendor.d:/usr/share/glvnd/egl_vendor.d"
_NO_SUCH_DEVICE = (100, 101)
_PROBE_SECONDS = 120


def checked(gpus: Any) -> list[int] | None:
    if gpus is None:
        return None
    is_list = isinstance(gpus, Iterable) and not isinstance(gpus, (str, bytes))
    indices = list(gpus) if is_list and getattr(gpus, "ndim", 1) == 1 else [None]
    if not all(
        type(i) is not bool and isinstance(i, (int, np.integer)) and i >= 0 for i in indices
    ):
        raise ValueError(
            f"`gpus` must be a list of GPU indices such as [1, 2], or () for none, not {gpus!r}."
        )
    return list(map(int, indices))


def start_method(context: Any, method: str) -> str:
    """The start method under `gpus`. It avoids fork, since libraries that the learner has imported
    have read the learner's variables already."""
    if method != "fork":
        return method
    if context is None:
        return "forkserver"
    if bridge.cuda_is_started():
        raise DeviceError(
            'With context="fork", `gpus` cannot take effect, because this process has already '
            'started CUDA. Leave `context` out, or use "forkserver" or "spawn".'
        )
    return method


def _mask_entry(gpu: int) -> str:
    """Its entry in the learner's CUDA_VISIBLE_DEVICES. A worker's value of that variable counts
    among all GPUs, not among the learner's."""
    mask = os.environ.get(_MASK)
    if mask is None:
        return str(gpu)
    # CUDA ignores an entry that is not valid, and all that follow it.
    is_valid = re.compile(r"[0-9]+|(GPU|MIG)-.+").fullmatch
    entries = list(itertools.takewhile(is_valid, map(str.strip, mask.split(","))))
    if gpu >= len(entries):
        raise DeviceError(
            f'`gpus` names GPU {gpu}, but {_MASK} is "{mask}", which leaves {len(entries)}. '
            "Indices count from 0 within it."
        )
    return entries[gpu]


def _probe(entry: str) -> dict[str, Any]:
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("gpu_probe.py"))]
    try:
        outcome = subprocess.run(
            command,
            env={**os.environ, _MASK: entry},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(
            f"The driver did not answer about {_MASK}={entry} in {_PROBE_SECONDS} s."
        ) from None
    # A driver may print too, and may crash as the process ends.
    for line in outcome.stdout.splitlines():
        if line.startswith(b'{"has_driver"'):
            return dict(json.loads(line))
    raise DeviceError(
        f"A process that asked the driver about {_MASK}={entry} ended with code "
        f"{outcome.returncode}. {outcome.stderr.decode(errors='replace')}".strip()
    )


def _variables_for(gpu: int, entry: str, found: dict[str, Any]) -> Variables:
    variables: Variables = {_MASK: entry, GPU_VARIABLE: str(gpu)}
    if not found["has_driver"]:
        warnings.warn("`gpus` is given, but there is no NVIDIA driver.", stacklevel=1)
    elif found["error"] in _NO_SUCH_DEVICE:
        raise DeviceError(f"`gpus` names GPU {gpu}, but CUDA finds none with {_MASK}={entry}.")
    elif found["error"]:
        raise DeviceError(f"CUDA could not start for GPU {gpu} (driver error {found['error']}).")
    elif len(found["egl"]) == 1:
        variables.update(dict.fromkeys(_EGL_CHOICES, str(found["egl"][0])))
        if egl_readers.mujoco_counts_as_cuda():
            variables[egl_readers.CHOICE] = "0"
    elif found["has_egl"]:
        warnings.warn(
            f"EGL does not say which of its devices is GPU {gpu}, so workers may render on "
            "another. Choose it in `worker_env`.",
            stacklevel=1,
        )
    return variables


def _egl_vendors_but_nvidia() -> str:
    """libglvnd's list of drivers without NVIDIA's, which leaves EGL with software rendering."""
    folders = os.environ.get("__EGL_VENDOR_LIBRARY_DIRS", _EGL_FOLDERS).split(":")
    files = [
        file
        for folder in filter(None, folders)
        for file in sorted(glob.glob(f"{glob.escape(folder)}/*.json"))
    ]
    kept = []
    for file in os.environ[_EGL_VENDORS].split(":") if _EGL_VENDORS in os.environ else files:
        with contextlib.suppress(OSError):
            if b"EGL_nvidia" not in Path(file).read_bytes():
                kept.append(file)
    return ":".join(kept)


def place(gpus: list[int], variables: list[Variables]) -> list[Variables]:
    """Adds to each worker's variables. Those that it has already stay."""
    if any(_MASK in own for own in variables):
        raise ValueError(f"`gpus` sets {_MASK}, so `worker_env` must not.")
    if not gpus:
        hidden: Variables = dict.fromkeys((*_EGL_CHOICES, GPU_VARIABLE))
        hidden.update({_MASK: "", _EGL_VENDORS: _egl_vendors_but_nvidia()})
        return [{**hidden, **own} for own in variables]
    entries = {gpu: _mask_entry(gpu) for gpu in gpus}
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        findings = list(threads.map(_probe, entries.values()))
    placed = {
        gpu: _variables_for(gpu, entries[gpu], found) for gpu, found in zip(entries, findings)
    }
    variables = [
        {**own, egl_readers.EGL_INDEX: None} if egl_readers.CHOICE in own else own
        for own in variables
    ]
    return [{**placed[gpu], **own} for gpu, own in zip(itertools.cycle(gpus), variables)]


def for_server(flag: str | None, num_workers: int) -> list[Variables]:
    """Each worker's variables, given vecenv-server's `--gpus`."""
    variables: list[Variables] = [{}] * num_workers
    if flag is None:
        return variables
    return place([int(index) for index in flag.split(",") if index], variables)
