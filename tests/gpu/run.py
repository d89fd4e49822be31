"""`make test-gpu`: builds vecenv and runs every check of the GPU path, with no network.

Usage: run.py WHEELS [DEVICE]

It needs only the standard library. With no GPU, the test double of CUDA stands in.
"""

from __future__ import annotations

import collections
import contextlib
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
import time
import venv
import zipfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
VENV = ROOT / "build/gpu"
PYTHON = VENV / "bin/python"
DOUBLE = ROOT / "build/release/double"
SECONDS_IN_ALL = 520
VERDICTS = {"skipped": "skipped", "failure": "FAILED", "error": "FAILED"}


def make_venv(wheels: Path) -> None:
    """It has the wheels, and behind them all of this Python's packages, such as torch."""
    venv.create(VENV, clear=True, symlinks=True)
    packages = next(VENV.glob("lib/*/site-packages"))
    folders = [str(ROOT / "python"), *sys.path[1:]]
    (packages / "outside.pth").write_text("".join(f"{folder}\n" for folder in folders))
    installed = {
        re.sub(r"[-.]", "_", own.metadata["Name"] or "").lower()
        for own in importlib.metadata.distributions()
    }
    for wheel in sorted(wheels.glob("*.whl")):
        # A compiled package that is installed already suits this Python and its torch.
        if wheel.stem.endswith("-none-any") or wheel.name.split("-")[0].lower() not in installed:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(packages)


def why_no_gpu() -> str | None:
    command = [sys.executable, "-I", ROOT / "python/vecenv/_common/gpu_probe.py"]
    output = subprocess.check_output(command, text=True, timeout=60)
    found = json.loads(re.search(r'\{"has_driver".*', output)[0])
    if not found["has_driver"]:
        return "there is no NVIDIA driver"
    return f"CUDA finds no GPU (error {found['error']})" if found["error"] else None


class Stages:
    """Runs each stage in a process of its own, since a context lasts as long as its process."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.lines: list[str] = []
        self.has_failed = False

    def run(self, name: str, command: list[object], variables: dict[str, str], most: float) -> None:
        began = time.monotonic()
        seconds = max(0, min(most, self.began + SECONDS_IN_ALL - began))
        print(f"\n== {name}", flush=True)
        words = list(map(str, command))
        with subprocess.Popen(words, cwd=ROOT, env=variables, start_new_session=True) as process:
            try:
                verdict = "FAILED" if process.wait(seconds) else "done"
            except subprocess.TimeoutExpired:
                verdict = "FAILED, out of time"
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        self.has_failed |= verdict != "done"
        self.lines.append(f"{name}: {verdict}, in {time.monotonic() - began:.0f} s")

    def test(self, name: str, path: str, variables: dict[str, str], most: float) -> None:
        report = VENV / "report.xml"
        report.unlink(missing_ok=True)
        command = [PYTHON, "-m", "pytest", "-q", "-p", "pytest_timeout", "--tb=short"]
        self.run(name, [*command, f"--junitxml={report}", path], variables, most)
        outcomes = collections.defaultdict(list)
        for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
            found = [own for own in case if own.tag in VERDICTS]
            reason = found and found[0].get("message", "").partition("\n")[0][:200]
            outcomes[f"{VERDICTS[found[0].tag]} ({reason})" if found else ""] += [case.get("name")]
        self.lines.append(f"  {len(outcomes.pop('', []))} passed")
        for outcome, names in outcomes.items():
            functions = dict.fromkeys(name.partition("[")[0] for name in names)
            self.lines.append(f"  {len(names)} {outcome}: {', '.join(functions)}")


def main(wheels: Path, device: str | None) -> int:
    stages = Stages()
    absence = why_no_gpu()
    if absence and device:
        sys.exit(f"DEVICE is {device}, but {absence}.")
    make_venv(wheels)
    # The machine's own pytest plug-ins need not suit our pytest.
    real = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONUNBUFFERED": "1"}
    real.update(MAKEFLAGS="", GPU_UNDER_TEST=device or "")
    libraries = ":".join(filter(None, [str(DOUBLE), real.get("LD_LIBRARY_PATH")]))
    doubled = {**real, "LD_LIBRARY_PATH": libraries, "CUDA_DOUBLE": "1"}
    doubled.pop("CUDA_VISIBLE_DEVICES", None)
    best, where = (doubled, "the double") if absence else (real, "the GPU")

    figures = VENV / "figures.txt"
    make = ["make", "-s", f"-j{len(os.sched_getaffinity(0))}", f"PYTHON={PYTHON}", f"VENV={VENV}"]
    stages.run("The build", [*make, "package", "cuda-double"], real, 300)
    if not stages.has_failed:
        stages.test(f"Kills and contexts on {where}", "tests/gpu/test_plain.py", best, 150)
        stages.run(f"Timings on {where}", [PYTHON, "tests/gpu/measure.py", figures], best, 150)
        stages.test("torch", "tests/gpu/test_torch.py", real, 120)
        stages.test("JAX and CuPy", "tests/gpu/test_consumers.py", real, 90)
        stages.test("The suite's tests, on the double", "tests/python/learner/cuda", doubled, 300)

    print("", figures.read_text() if figures.exists() else "", *stages.lines, sep="\n")
    remark = f" Nothing ran on a GPU: {absence}." if absence else ""
    verdict = "Something FAILED" if stages.has_failed else "Nothing failed"
    print(f"{verdict}, in {time.monotonic() - stages.began:.0f} s.{remark}")
    return int(stages.has_failed)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), "".join(sys.argv[2:]) or None))
