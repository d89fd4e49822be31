"""The `vecenv-server` command of a pip installation, which is a C program in the package."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

from vecenv import _bridge


def command() -> list[str]:
    """It runs Python envs in this interpreter, unless a later --python names another."""
    program = _bridge.BUILT / "vecenv-server"
    if not program.exists():
        raise FileNotFoundError(
            "vecenv was built without its network programs. Install libzmq3-dev and "
            "libsodium-dev, and then vecenv again."
        )
    return [str(program), "--python", sys.executable]


def main() -> NoReturn:
    try:
        arguments = command()
    except FileNotFoundError as error:
        sys.exit(f"vecenv-server: {error}")
    os.execv(arguments[0], [*arguments, *sys.argv[1:]])
