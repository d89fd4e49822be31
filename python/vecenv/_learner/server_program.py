"""The `vecenv-server` command of a pip installation, which is a C program in the package."""

from __future__ import annotations

import os
import sys
from typing import Any, NoReturn

from vecenv._common import arguments as _arguments
from vecenv._common import bridge, placement
from vecenv._learner.flags import flag_for

_SECONDS = (
    "start_timeout",
    "reset_timeout",
    "step_timeout",
    "idle_timeout",
    "heartbeat_timeout",
    "stall_warning",
)


def command() -> list[str]:
    """It runs Python envs in this interpreter, unless a later --python names another."""
    program = bridge.BUILT / "vecenv-server"
    if not program.exists():
        raise FileNotFoundError(
            "vecenv was built without its network programs. Install libzmq3-dev and "
            "libsodium-dev, and then vecenv again."
        )
    return [str(program), "--python", sys.executable]


def _flags_for(name: str, value: Any) -> list[str]:
    flag = flag_for(name)
    if name in _SECONDS:
        return [f"{flag}={_arguments.seconds(name, value)}"]
    if name == "max_restarts":
        return [f"{flag}={_arguments.count(name, value, 0)}"]
    if name == "memory_limit":
        return [] if value is None else [f"{flag}={_arguments.size(name, value)}"]
    if name == "memory_check":
        return [] if _arguments.flag(name, value) else ["--no-memory-check"]
    if name == "pin_workers":
        return [flag] if _arguments.flag(name, value) else []
    if name == "gpus":
        gpus = placement.checked(value)
        return [] if gpus is None else [f"{flag}={','.join(map(str, gpus))}"]
    if name != "restart_on":
        raise TypeError(f"`{name}` is not an option of envs that run under a server.")
    names = [f"{kind.__module__}:{kind.__qualname__}" for kind in _arguments.exception_types(value)]
    for own in names:
        if own.startswith("__main__:") or "<" in own:
            raise ValueError(f"A server imports the types in `restart_on`, and cannot reach {own}.")
    return [f"{flag}={own}" for own in names]


def flags_for(options: dict[str, Any]) -> list[str]:
    """From arguments of `AsyncVectorEnv`."""
    return [flag for name, value in options.items() for flag in _flags_for(name, value)]


def main() -> NoReturn:
    try:
        arguments = command()
    except FileNotFoundError as error:
        sys.exit(f"vecenv-server: {error}")
    os.execv(arguments[0], [*arguments, *sys.argv[1:]])
