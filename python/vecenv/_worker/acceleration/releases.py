"""The releases whose code the C follows."""

from __future__ import annotations

import functools
import re
import zlib
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from vecenv._worker.acceleration.methods import Unfit

# People edit an env's file in place, so a release is known by its files too.
_CHECKSUMS = {
    "1.0.0": 0x47CBD691,
    "1.1.0": 0x0DE47DDF,
    "1.1.1": 0x57C930B5,
    "1.2.0": 0x0076BEAF,
    "1.2.1": 0xD8A6A7AA,
    "1.2.2": 0xD8A6A7AA,
    "1.2.3": 0x4989896C,
    "1.3.0": 0x1303812A,
    "1.4.0": 0xFE7D8DB3,
}
_WRAPPERS = ("atari_preprocessing", "common", "stateful_observation", "stateful_reward")
_FILES = (
    *("core.py", "envs/mujoco/mujoco_env.py", "envs/mujoco/*_v[45].py"),
    *(f"wrappers/{name}.py" for name in (*_WRAPPERS, "transform_action", "utils")),
)


@functools.cache
def _numbers_in(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def release_of(module: Any) -> tuple[int, ...]:
    return _numbers_in(str(getattr(module, "__version__", "")))


def require_release(module: Any, oldest: tuple[int, ...], too_new: tuple[int, ...]) -> None:
    if not oldest <= release_of(module) < too_new:
        version = getattr(module, "__version__", "")
        raise Unfit(f"vecenv does not know {module.__name__} {version}")


@functools.cache
def checksum_of(init_file: str) -> int:
    """Takes `gymnasium.__file__`."""
    checksum = 0
    for pattern in _FILES:
        for path in sorted(Path(init_file).parent.glob(pattern)):
            checksum = zlib.crc32(path.read_bytes(), checksum)
    return checksum


def require_known() -> None:
    require_release(np, (1,), (3,))
    if gymnasium.__version__ not in _CHECKSUMS:
        raise Unfit(f"vecenv does not know gymnasium {gymnasium.__version__}")
    if checksum_of(gymnasium.__file__) != _CHECKSUMS[gymnasium.__version__]:
        raise Unfit(f"Gymnasium's files are not those of its release {gymnasium.__version__}")
