"""Builds the C half as products.mk describes it, and puts it in the wheel."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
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


def require_tools(*programs: str) -> None:
    missing = [program for program in programs if not shutil.which(program)]
    if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
        missing.append("Python's headers")
    if missing:
        sys.exit(
            f"vecenv cannot be built without {' and '.join(missing)}. Install its wheel, or use a "
            "conda environment, which needs no root. On Debian or Ubuntu, you can also run:\n"
            f"    sudo apt-get install gcc libc6-dev python3-dev{' make' * ('make' in missing)}"
        )


def read_variables(path: Path, given: dict[str, str]) -> dict[str, list[str]]:
    """The words of each variable in a makefile of plain assignments."""
    values = dict(given)
    for line in path.read_text().replace("\\\n", "").splitlines():
        if line and not line.startswith("#"):
            name, value = line.split(" := ")
            value = value.replace("$$", "$")
            values[name] = re.sub(r"\$\((.+?)\)", lambda found: values[found[1]], value)
    return {name: shlex.split(value) for name, value in values.items()}


def flags_in(variable: str, default: Sequence[str] = ()) -> list[str]:
    return shlex.split(os.environ[variable]) if variable in os.environ else list(default)


def build(root: Path, compiler: list[str], includes: list[str], scratch: Path, out: Path) -> None:
    """Does what `make package` does."""
    table = read_variables(root / "products.mk", {"BUILD": shlex.quote(str(out))})
    command = [*compiler, *table["THREADS"], *flags_in("CFLAGS", table["CFLAGS_DEFAULT"])]

    def run(*arguments: str | Path) -> None:
        if subprocess.run([*command, *arguments], cwd=root).returncode != 0:
            sys.exit(f"vecenv could not be built: {compiler[0]} failed on {arguments[-1]}.")

    def sources_of(product: str) -> list[Path]:
        found = (sorted(root.glob(f"{folder}/**/*.c")) for folder in table[f"{product}.folders"])
        return [path.relative_to(root) for paths in found for path in paths]

    bridge = sources_of(*table["BRIDGE"])

    def compile_one(source: Path) -> Path:
        flags = [*table["LANGUAGE"], *table["CODE"], *flags_in("CPPFLAGS")]
        if source in bridge:
            flags += [*table["BRIDGE_CODE"], *(f"-isystem{folder}" for folder in includes)]
        made = scratch / source.with_suffix(".o")
        made.parent.mkdir(parents=True, exist_ok=True)
        run(*flags, "-o", made, "-c", source)
        return made

    sources = sorted({source for product in table["PRODUCTS"] for source in sources_of(product)})
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        objects = dict(zip(sources, threads.map(compile_one, sources)))
    for header in table["PACKAGE_HEADERS"]:
        (out / header).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(root / header, out / header)
    for product in table["PRODUCTS"]:
        inputs = [objects[source] for source in sources_of(product)]
        flags = [*table.get(f"{product}.flags", []), *table["LIBC"]]
        run(*flags_in("LDFLAGS"), *inputs, *flags, "-o", out / product)


class CompileHook(BuildHookInterface):  # type: ignore[misc,unused-ignore]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        refuse_unsupported_systems()
        compiler = flags_in("CC") or ["cc"]
        require_tools(compiler[0], *["make"] * (version == "editable"))
        import numpy  # only now, since it does not load on an unsupported system

        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            # In place, so that `make package` later builds only what has changed.
            command = ["make", "-s", f"-j{len(os.sched_getaffinity(0))}", "package"]
            command += [f"PYTHON={sys.executable}", f"NUMPY_INCLUDE={numpy.get_include()}"]
            subprocess.run(command, cwd=self.root, check=True)
        else:
            includes = [sysconfig.get_path("include"), numpy.get_include()]
            scratch = Path(self._scratch.name)
            build(Path(self.root), compiler, includes, scratch / "objects", scratch / "lib")
            build_data["force_include"][str(scratch / "lib")] = "vecenv/_lib"
        # abi3 fits every CPython from 3.9 on, but no free-threaded one and no PyPy.
        build_data["pure_python"] = False
        build_data["tag"] = f"cp39-abi3-linux_{platform.machine()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
