"""Boots the guests that run the scenarios, and checks their reports.

Usage: boot.py FOLDER C_LEARNER [TEXT]

FOLDER/packages holds Debian's kernel and busybox, unpacked. A guest has no disk and no network,
and sees the project, Python and the system's libraries read-only, at their own paths.
"""

from __future__ import annotations

import lzma
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import catalog
import scenarios

HERE = Path(__file__).resolve().parent
FAILED = "FAILED tests/oom/scenarios.py::"
MEMORY_MIB = 320
SECONDS_FOR_A_GUEST = 1500
# In the order of loading. A kernel may have some of them built in.
MODULES = (
    "virtio_ring",
    "virtio",
    "virtio_pci_legacy_dev",
    "virtio_pci_modern_dev",
    "virtio_pci",
    "netfs",
    "fscache",
    "9pnet",
    "9pnet_virtio",
    "9p",
)
LIBRARY_FOLDERS = (Path("/lib"), Path("/lib64"))


def outermost(folders: list[Path]) -> list[Path]:
    real = {folder.resolve() for folder in folders if folder.exists()}
    return sorted(folder for folder in real if real.isdisjoint(folder.parents))


def make_initramfs(folder: Path, shares: list[Path], command: list[str]) -> Path:
    os.umask(0o022)
    root = folder / "root"
    shutil.rmtree(root, ignore_errors=True)
    for name in ("guest/bin", "guest/modules", "proc", "sys", "dev", "etc", "tmp"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    for link in filter(Path.is_symlink, LIBRARY_FOLDERS):
        (root / link.name).symlink_to(link.resolve())

    busybox = next(folder.glob("packages/**/bin/busybox"))
    shutil.copy(busybox, root / "guest")
    shutil.copy(HERE / "init", root)
    shutil.copy("/etc/ld.so.cache", root / "etc")
    modules = {path.name.partition(".")[0]: path for path in folder.glob("packages/**/*.ko*")}
    for index, name in enumerate(filter(modules.__contains__, MODULES)):
        data = modules[name].read_bytes()
        data = lzma.decompress(data) if modules[name].suffix == ".xz" else data
        (root / f"guest/modules/{index:02}-{name}.ko").write_bytes(data)
    (root / "guest/shares").write_text("".join(f"s{i} {path}\n" for i, path in enumerate(shares)))
    (root / "guest/command").write_text(f"exec {shlex.join(command)}\n")

    archive = folder / "initramfs"
    names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
    with archive.open("wb") as file:
        pack = [busybox, "cpio", "-o", "-H", "newc"]
        subprocess.run(pack, input=names.encode(), stdout=file, cwd=root, check=True)
    return archive


def boot(folder: Path, arguments: list[str], shares: list[Path], log: Path) -> list[str]:
    """Runs guest.py in a new guest, and returns the lines that it printed."""
    initramfs = make_initramfs(folder, shares, [sys.executable, str(HERE / "guest.py"), *arguments])
    command = ["timeout", "--foreground", "--signal=KILL", str(SECONDS_FOR_A_GUEST)]
    command += ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "Nehalem", "-smp", "2"]
    command += ["-m", str(MEMORY_MIB), "-nodefaults", "-nic", "none", "-display", "none"]
    command += ["-kernel", str(next(folder.glob("packages/**/vmlinuz-*")))]
    command += ["-initrd", str(initramfs), "-serial", f"file:{log}", "-serial", "stdio"]
    # One core runs. A busy host stalls each of two by itself, and a kernel that has stalled between
    # finding memory short and choosing a victim kills again after the first has freed its memory.
    command += ["-no-reboot", "-append", "console=ttyS0 quiet panic=-1 mitigations=off maxcpus=1"]
    for index, path in enumerate(shares):
        options = f"mount_tag=s{index},security_model=none,readonly=on,multidevs=remap"
        command += ["-virtfs", f"local,path={str(path).replace(',', ',,')},{options}"]

    lines = []
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace"
    ) as qemu:
        for line in qemu.stdout:
            print(line, end="", flush=True)
            lines.append(line.rstrip())
    return lines


def main(folder: Path, c_learner: Path, only: str) -> int:
    if platform.machine() != "x86_64":
        sys.exit("The guest runs this machine's programs, and is made for x86-64 only.")
    began = time.monotonic()
    filler = folder / "filler"
    with filler.open("wb") as file:
        file.truncate(scenarios.LIMIT)
    needed = [HERE.parents[1], folder, c_learner.parent, Path(sys.prefix), Path(sys.base_prefix)]
    shares = outermost([*needed, Path("/usr"), *LIBRARY_FOLDERS])

    passed, problems = 0, []
    for guest in catalog.GUESTS:
        cases = catalog.cases(guest, only)
        if not cases:
            continue
        log = folder / f"kernel-{guest}.log"
        lines = boot(folder, [guest, only, str(c_learner), str(filler)], shares, log)
        matches = map(re.compile(r"(PASS|FAIL) (\S+) (.*)").fullmatch, lines)
        verdicts = {match[2]: (match[1], match[3]) for match in matches if match}
        for case in cases:
            verdict, reason = verdicts.get(case.name, (None, None))
            passed += verdict == "PASS"
            if verdict == "FAIL":
                problems.append(f"{FAILED}{case.name} - {reason}")
        missing = [case.name for case in cases if case.name not in verdicts]
        if missing or catalog.CLOSING_MARKER not in lines:
            last_words = [*lines[-2:], *log.read_text(errors="replace").splitlines()[-2:]]
            problems.append(
                f"{FAILED}{[*missing, guest][0]} - the guest ended early, with {len(missing)} "
                f"cases left. It and its kernel ({log}) last said {last_words}"
            )
    if not passed and not problems:
        problems.append(f"No scenario has a name that matches {only!r}.")
    print(*problems, f"{passed} passed in {time.monotonic() - began:.0f} s", sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), "".join(sys.argv[3:])))
