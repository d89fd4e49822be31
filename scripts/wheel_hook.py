"""Builds the C half with the Makefile, and puts it in the wheel."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def refuse_unsupported_systems() -> None:
    if sys.platform != "linux":
        sys.exit(f"vecenv runs only on Linux, not on {sys.platform}. WSL 2 or a container will do.")
    bits = sys.maxsize.bit_length() + 1
    if platform.machine() not in ("x86_64", "aarch64") or bits != 64:
        sys.exit(f"vecenv needs x86-64 or arm64, not a {bits}-bit Python on {platform.machine()}.")
    if sys.implementation.name != "cpython":
        sys.exit(f"vecenv needs CPython, not {sys.implementation.name}.")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit("vecenv does not support free-threaded Python; use the default build.")


def require_tools() -> None:
    compiler = shlex.split(os.environ.get("CC") or "cc")[0]
    missing = [program for program in (compiler, "make") if not shutil.which(program)]
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        missing.append("Python's headers")
    if missing:
        sys.exit(
            f"vecenv cannot be built without {' and '.join(missing)}. On Debian or Ubuntu, run:\n"
            "    sudo apt-get install gcc libc6-dev make python3-dev"
        )


class MakeHook(BuildHookInterface):  # type: ignore[misc,unused-ignore]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        refuse_unsupported_systems()
        require_tools()
        import numpy  # only now, since it does not load on an unsupported system

        self._scratch = tempfile.TemporaryDirectory()
        jobs = len(os.sched_getaffinity(0))
        command = ["make", "-s", f"-j{jobs}", "package", f"PYTHON={sys.executable}"]
        command.append(f"NUMPY_INCLUDE={numpy.get_include()}")
        if version != "editable":
            library = os.path.join(self._scratch.name, "lib")
            command += [f"BUILD={self._scratch.name}/build", f"PACKAGE_LIB={library}"]
            build_data["force_include"][library] = "vecenv/_lib"
        subprocess.run(command, cwd=self.root, check=True)
        # abi3 fits every CPython from 3.9 on, but no free-threaded one and no PyPy.
        build_data["pure_python"] = False
        build_data["tag"] = f"cp39-abi3-linux_{platform.machine()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
