"""Checks of single arguments. Each raises an error that names the argument and its value."""

from __future__ import annotations

import enum
import errno
import numbers
import operator
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

# Gymnasium 1.0 has no autoreset modes.
AutoresetMode: Any = getattr(gymnasium.vector, "AutoresetMode", None) or enum.Enum(
    "AutoresetMode", {"NEXT_STEP": "NextStep", "SAME_STEP": "SameStep", "DISABLED": "Disabled"}
)

_MAX_COUNT = 2**31 - 1
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(ib|i|b)?|b)?")


def count(name: str, value: Any, least: int, most: int = 0) -> int:
    """With no `most`, a value too large for C is lowered to one that fits."""
    if not isinstance(value, (int, np.integer)) or value < least:
        raise ValueError(f"`{name}` must be an integer of at least {least}, not {value!r}.")
    if most and value > most:
        raise ValueError(f"`{name}` can be {most:,} at most, not {value:,}.")
    return min(operator.index(value), _MAX_COUNT)


def seconds(name: str, value: Any, is_optional: bool = True) -> float:
    """None becomes 0, which to C is no limit."""
    if value is None and is_optional:
        return 0.0
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        or_none = " or None" if is_optional else ""
        raise ValueError(f"`{name}` must be a positive number of seconds{or_none}, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"`{name}` must be True or False, not {value!r}.")
    return bool(value)


def size(name: str, value: Any) -> int:
    """In "2GiB" and "2g" a gigabyte is 2**30 bytes; in "2 GB" it is 10**9."""
    amount = None
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        number, prefix, suffix = match.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        amount = float(number) * (1000 if suffix == "b" else 1024) ** power
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        amount = float(value)
    if amount is None or not 1 <= amount < 2**63:
        raise ValueError(
            f'`{name}` must be a positive number of bytes, or a size such as "2GiB", "2 GB" or '
            f'"2g", not {value!r}.'
        )
    return int(amount)


def folder(name: str, value: Any) -> bytes:
    """Checks that it can be made, but makes nothing. None becomes no path."""
    if value is None:
        return b""
    if not isinstance(value, (str, os.PathLike)):
        raise TypeError(f"`{name}` must be a path or None, not {value!r}.")
    path = os.path.expanduser(value)
    nearest = os.path.abspath(path)
    while not os.path.lexists(nearest):
        nearest = os.path.dirname(nearest)
    if not (path and os.path.isdir(nearest)):
        raise NotADirectoryError(errno.ENOTDIR, f"Not a directory, as `{name}` must be", path)
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise PermissionError(errno.EACCES, f"Not writable, as `{name}` must be", nearest)
    return os.fsencode(path)


def closing_grace(timeout: Any, terminate: bool) -> float:
    """vecenv_request's `grace`: seconds, 0 for the defaults, or negative to kill at once."""
    if terminate or (timeout is not None and timeout <= 0):
        return -1.0
    return seconds("timeout", timeout)


def check_observation_mode(mode: Any) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, gymnasium.Space) for space in mode):
            raise TypeError(f"Both parts of `observation_mode` must be spaces, not {mode!r}.")
    elif mode not in ("same", "different"):
        raise ValueError(
            '`observation_mode` must be "same", "different", or the batched space and the single '
            f"space in a tuple, not {mode!r}."
        )


def one_for_each(name: str, values: Any, num_envs: int) -> list[Any]:
    if len(values) != num_envs:
        raise ValueError(f"Got {len(values)} {name} for {num_envs} envs.")
    return list(values)


def call_arguments(args_list: Any, kwargs_list: Any, num_envs: int) -> list[Any]:
    each_args = [()] * num_envs if args_list is None else args_list
    each_kwargs = [{}] * num_envs if kwargs_list is None else kwargs_list
    pairs = zip(
        one_for_each("entries in `args_list`", each_args, num_envs),
        one_for_each("entries in `kwargs_list`", each_kwargs, num_envs),
    )
    return [[list(args), dict(kwargs)] for args, kwargs in pairs]


def seeds(seed: Any, envs: Sequence[int]) -> list[Any]:
    if seed is None:
        return []
    if isinstance(seed, int):
        return [seed + env for env in envs]
    if not hasattr(seed, "__len__"):
        raise TypeError(f"`seed` must be a Python int, a list or None, not {type(seed)}.")
    return one_for_each("seeds", seed, len(envs))


def reset(seed: Any, options: Any, envs: Sequence[int]) -> tuple[list[Any], Any, bytes | None]:
    """The seeds, the options and the mask. With a list of options, there is a seed for each."""
    each_seed = seeds(seed, envs)
    if isinstance(options, (list, tuple)):
        each = one_for_each("options", options, len(envs))
        for env, own in zip(envs, each):
            if own is not None and (not isinstance(own, Mapping) or "reset_mask" in own):
                raise ValueError(
                    f"Env {env}'s options must be None, or a dict with no `reset_mask`: {own!r}"
                )
        return each_seed or [None] * len(envs), each, None
    if options is None or "reset_mask" not in options:
        return each_seed, options, None
    rest = {key: value for key, value in options.items() if key != "reset_mask"}
    return each_seed, rest, reset_mask(options["reset_mask"], len(envs))


def env_ids(ids: Any, num_envs: int) -> np.ndarray[Any, Any]:
    """As uint32. C checks for repeated and busy ids, and for unknown ones that fit that type."""
    array = np.asarray(ids)
    if array.ndim != 1 or (array.dtype.kind not in "iu" and array.size > 0):
        raise ValueError(
            f"`env_ids` must be a list or a 1-D array of integers, not {ids!r}. For a mask, use "
            "`np.flatnonzero(mask)`."
        )
    narrow = array.astype(np.uint32)
    if array.dtype != np.int32 and (unknown := array[narrow != array]).size > 0:
        raise ValueError(f"there is no env {unknown[0]}; the ids run from 0 to {num_envs - 1}")
    return narrow


def reset_mask(mask: Any, num_envs: int) -> bytes:
    subject = "`options['reset_mask']`"
    if not isinstance(mask, np.ndarray):
        raise TypeError(f"{subject} is a {type(mask).__name__}; it must be a NumPy array.")
    if mask.shape != (num_envs,):
        raise ValueError(f"{subject} has shape {mask.shape}, but there are {num_envs} envs.")
    if mask.dtype != np.bool_:
        raise TypeError(f"{subject} has dtype {mask.dtype}; it must be bool.")
    if not mask.any():
        raise ValueError(f"{subject} selects no env.")
    return mask.tobytes()
