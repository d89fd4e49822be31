"""The `vecenv-server` command of a pip installation, which is a C program in the package."""

from __future__ import annotations

import os
import sys
from typing import Any, NoReturn

from vecenv._common import bridge
from vecenv._common.options import OPTIONS, Kind, Option, check_options
from vecenv._learner import libzmq


def command() -> list[str]:
    """It runs Python envs in this interpreter, unless a later --python names another."""
    program = str(bridge.BUILT / "vecenv-server")
    return [program, "--python", sys.executable, "--libzmq", libzmq.files()]


def _importable_name(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    if name.startswith("__main__:") or "<" in name:
        raise ValueError(f"A server imports the types in `restart_on`, and cannot reach {name}.")
    return name


def _flags(option: Option, value: Any) -> list[str]:
    if value == option.c_default:
        return []
    if option.kind == Kind.SWITCH:
        return [option.server_flag]
    if option.name == "restart_on":
        return [f"{option.flag}={_importable_name(kind)}" for kind in value]
    return [f"{option.flag}={','.join(map(str, value)) if isinstance(value, list) else value}"]


def flags_for(options: dict[str, Any]) -> list[str]:
    """The server's flags for these arguments of `AsyncVectorEnv`."""
    for name in options:
        if not (name in OPTIONS and OPTIONS[name].is_server_flag):
            raise TypeError(f"`{name}` is not an option of envs that run under a server.")
    settings = check_options(options)
    return [flag for name, value in settings.items() for flag in _flags(OPTIONS[name], value)]


def main() -> NoReturn:
    arguments = command()
    os.execv(arguments[0], [*arguments, *sys.argv[1:]])
