"""Makes a manylinux wheel, with the libraries that it needs and their licences inside.

Usage: repair_wheel.py WHEEL FOLDER
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

COMMON_LICENCES = Path("/usr/share/common-licenses")
NOTICE = """\
The wheel's folder vecenv.libs holds shared libraries from these packages of {system}.
They are unchanged but for their names and search paths, and you may replace them. The folder
of each package, beside this file, holds its terms. `apt-get source NAME=VERSION` gets its source.

"""


def run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def run_tool(*arguments: str | Path) -> None:
    print(run(sys.executable, "-m", *arguments), end="")


def unpack(wheel: Path, folder: Path) -> Path:
    run(sys.executable, "-m", "wheel", "unpack", "--dest", folder, wheel)
    (tree,) = folder.iterdir()
    return tree


def libraries_needed_by(tree: Path) -> list[Path]:
    binaries = [path for path in tree.glob("vecenv/_lib/*") if path.is_file()]
    return [Path(path).resolve() for path in re.findall(r"=> (/.*) \(0x", run("ldd", *binaries))]


def package_of(library: Path) -> str:
    """The Debian package that installed it, whether as /lib or as /usr/lib."""
    if shutil.which("dpkg-query"):
        search = ["dpkg-query", "--search", str(library), str(library).removeprefix("/usr")]
        if found := subprocess.run(search, capture_output=True, text=True).stdout:
            return found.split(": ")[0]
    sys.exit(f"{library} would be bundled, but no Debian package gives its licence.")


def copy_terms(package: str, folder: Path) -> None:
    name = package.partition(":")[0]
    terms = Path("/usr/share/doc", name, "copyright")
    (folder / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(terms, folder / name)
    for licence in re.findall(rf"{COMMON_LICENCES}/([\w.-]*\w)", terms.read_text()):
        shutil.copy(COMMON_LICENCES / licence, folder / name)
    # The LGPL's third version is a set of additions to the GPL's.
    if any((folder / name / licence).exists() for licence in ("LGPL", "LGPL-3")):
        shutil.copy(COMMON_LICENCES / "GPL-3", folder / name)


def add_notices(tree: Path, originals: list[Path]) -> None:
    folder = next(tree.glob("*.dist-info")) / "licenses" / "bundled"
    lines = []
    for bundled in sorted(tree.glob("vecenv.libs/*")):
        name = re.sub(r"-[0-9a-f]{8}(?=\.)", "", bundled.name)  # auditwheel adds a hash
        package = package_of(next(path for path in originals if path.name == name))
        copy_terms(package, folder)
        columns = "${Package}, from ${source:Package}=${source:Version}"
        lines.append(f"{bundled.name}: {run('dpkg-query', '-W', '-f', columns, package)}\n")
    if lines:
        system = run("sh", "-c", '. /etc/os-release && printf %s "$PRETTY_NAME"')
        (folder / "README").write_text(NOTICE.format(system=system) + "".join(lines))


def main(wheel: Path, destination: Path) -> None:
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # for patchelf
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        originals = libraries_needed_by(unpack(wheel, scratch / "plain"))
        run_tool("auditwheel", "repair", "--wheel-dir", scratch, wheel)
        (repaired,) = scratch.glob("*.whl")
        tree = unpack(repaired, scratch / "repaired")
        add_notices(tree, originals)
        run_tool("wheel", "pack", "--dest-dir", destination, tree)
    run_tool("auditwheel", "show", destination / repaired.name)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
