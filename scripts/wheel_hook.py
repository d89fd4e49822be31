"""Builds the C half with the Makefile, and puts it in the wheel."""

from __future__ import annotations

import os
import subprocess
import sys
import sysconfig
import tempfile
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class MakeHook(BuildHookInterface):  # type: ignore[misc,unused-ignore]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux":
            raise RuntimeError("vecenv runs only on Linux")
        if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
            raise RuntimeError("vecenv needs Python's headers: sudo apt-get install python3-dev")
        self._scratch = tempfile.TemporaryDirectory()
        command = ["make", f"-j{os.cpu_count()}", "package", f"PYTHON={sys.executable}"]
        if version != "editable":
            library = os.path.join(self._scratch.name, "lib")
            command += [f"BUILD={self._scratch.name}/build", f"PACKAGE_LIB={library}"]
            build_data["force_include"][library] = "vecenv/_lib"
        subprocess.run(command, cwd=self.root, check=True)
        # Nothing in it is tied to one version of Python.
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
