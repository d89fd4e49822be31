"""An env's crash, hang or exception, cut down to what fits a report."""

from __future__ import annotations

import contextlib
import re
import traceback
from pathlib import Path

from vecenv._common import errors
from vecenv._common.bridge import PACKAGE
from vecenv._common.pickling import RemoteTraceback

_MAX_FRAMES = 8
_FRAME = re.compile(r'^  File "(.*)", line (\d+),? in (.*)', re.MULTILINE)
_NOT_THE_ENVS = (f"{PACKAGE}/", "<frozen importlib", contextlib.__file__)
# What became of the doctor's own worker is of no interest.
_RECOVERY_TEXT = re.compile(r" (Restarted|Not restarted)\b.*", re.DOTALL)


class NoActionsError(Exception):
    """The doctor cannot play this env, which may be sound."""


def cause_of(error: BaseException) -> str:
    is_fault = isinstance(error, errors.FaultError)
    message = _RECOVERY_TEXT.sub("", error.args[0]) if is_fault else str(error)
    return f"{type(error).__name__}: {message}".rstrip(": ")


def stack_of(error: BaseException) -> str | None:
    """The innermost frame comes first. A native env's stack stays as it is."""
    if isinstance(error, errors.FaultError):
        text = error.stack or ""
    elif isinstance(error.__cause__, RemoteTraceback):
        text = str(error.__cause__)
    else:
        text = "".join(traceback.format_tb(error.__traceback__))
    frames = _FRAME.findall(text)
    if not frames:
        return text or None
    lines = [
        f"in {function} ({'/'.join(Path(file).parts[-2:])}:{line})"
        for file, line, function in (frames if "call first" in text else reversed(frames))
        if not file.startswith(_NOT_THE_ENVS)
    ]
    return "\n".join(lines[:_MAX_FRAMES]) or None


def advice_for(error: BaseException) -> str:
    if isinstance(error, (errors.WorkerTimeoutError, errors.WorkerFrozenError)):
        return (
            "If it is only slow, raise --timeout. If it hangs, set step_timeout and reset_timeout, "
            "so that its worker is replaced."
        )
    if isinstance(error, (errors.WorkerOOMError, errors.MemoryBudgetError)):
        return "It needs more memory than is left here."
    if isinstance(error, errors.WorkerError):
        return "A pool replaces such a worker. With crash_dir, `vecenv replay` shows the crash."
    return (
        "Its actions were random ones from its action space. If a run should survive this error, "
        "name it in restart_on."
    )
