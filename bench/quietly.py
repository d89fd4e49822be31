"""MuJoCo prints warnings for each env, and leaves a log in the current folder."""

from __future__ import annotations

import os
import sys
import tempfile
from typing import Callable


def run_quietly(main: Callable[[], None]) -> None:
    """Runs it in a temporary folder. Only Python's own errors reach the terminal."""
    sys.stderr = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
