"""NVIDIA's real headers and runtimes, which `make venv` fetches. They need no GPU."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, cuda_double

MAJORS = [11, 12, 13]
pytestmark = pytest.mark.skipif(not Path(sys.prefix, "cuda-13").exists(), reason="run `make venv`")

OPEN = """
import re, vecenv
try:
    vecenv.make_vec("native/CartPole-v1", device="cuda:0").reset()
except vecenv.DeviceError as error:
    print(error)
print(*sorted(set(re.findall(r"/.*libcudart.*", open("/proc/self/maps").read()))))
"""


def package(major):
    return Path(sys.prefix, f"cuda-{major}").resolve()


def find(major, pattern):
    return next(package(major).glob(f"nvidia/*/{pattern}"))


def try_to_open(majors, before="", **variables):
    variables["PYTHONPATH"] = ":".join(map(str, [ROOT / "python", *map(package, majors)]))
    command = [sys.executable, "-c", before + OPEN]
    return subprocess.check_output(command, env={**os.environ, **variables}, text=True).splitlines()


@pytest.mark.parametrize("major", MAJORS)
def test_our_declarations_are_nvidias(major):
    # Before version 13, a few macros come only with the whole compiler.
    folders = [ROOT, find(major, "include"), find(13, "include")]
    command = ["cc", "-fsyntax-only", "-DWITH_CUDA", *(f"-I{folder}" for folder in folders)]
    subprocess.check_call([*command, ROOT / "tests/gpu/declarations.c"])


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a driver")
@pytest.mark.parametrize("major", MAJORS)
def test_no_driver(major):
    message, loaded = try_to_open([major])
    assert message.startswith("there is no NVIDIA driver")
    assert loaded == str(find(major, "lib/libcudart.so.*"))


def test_a_runtime_that_is_loaded_already_is_preferred():
    runtime = cuda_double.build() / "libcudart.so.12"
    assert try_to_open([13], f"import ctypes; ctypes.CDLL('{runtime}')") == [str(runtime)]


def copy_of_the_double(name):
    driver, path = cuda_double.build() / "libcuda.so.1", Path(name).resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    flags = f"-Wl,-soname,{path.name},-rpath,{driver.parent},--no-as-needed"
    subprocess.check_call(["cc", "-shared", flags, driver, "-o", path])
    return path


def test_so_is_one_that_a_wheel_has_renamed():
    runtime = copy_of_the_double("torch/lib/libcudart-d0da41ae.so.11.0")
    assert try_to_open([13], f"import ctypes; ctypes.CDLL('{runtime}')") == [str(runtime)]


def test_a_runtime_of_a_version_that_we_do_not_know_is_passed_over():
    names = [f"nvidia/cu{major}/lib/libcudart.so.{major}" for major in (10, 12, 14)]
    known = [*map(copy_of_the_double, names)][1]
    assert try_to_open([]) == [str(known)]


def test_a_driver_that_is_too_old_for_every_runtime():
    Path("old.c").write_text("int cuDriverGetVersion(int *version) { *version = 10020; return 0; }")
    subprocess.check_call(["cc", "-shared", "-fPIC", "old.c", "-o", "libcuda.so.1"])
    message, _ = try_to_open([12], LD_LIBRARY_PATH=os.getcwd())
    assert message.startswith("the NVIDIA driver is too old: it runs CUDA 10.2 at most")


def test_the_real_gpus_check_without_torch_passes_on_the_double():
    copy_of_the_double("nvidia/cuda_runtime/lib/libcudart.so.12")
    variables = {**os.environ, "PYTHONPATH": f"{ROOT / 'python'}:{os.getcwd()}"}
    command = [sys.executable, ROOT / "tests/gpu/plain_learner.py", "cuda:1"]
    outcome = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert outcome.returncode == 0 and "episode" in outcome.stderr, outcome.stderr
