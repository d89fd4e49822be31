"""`gpus=`, against a double of the driver that has four GPUs, which EGL lists as 4, 3, 2 and 1."""

import ctypes
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vecenv
from support import ROOT, ZEROS, Counter, counters, cuda_double, kill_worker

MASK = "CUDA_VISIBLE_DEVICES"
CHOICE = "MUJOCO_EGL_DEVICE_ID"


@pytest.fixture(autouse=True)
def _driver(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(cuda_double.build()))
    monkeypatch.delenv(MASK, raising=False)


def seen(envs, name):
    return list(envs.call("run", os.getenv, name))


@pytest.mark.parametrize("context", [None, "spawn"])
def test_each_worker_and_replacement_has_its_gpu_before_its_first_import(
    make, monkeypatch, context
):
    Path("gpu_env.py").write_text(
        "import os, support\n"
        "class Env(support.Counter):\n"
        f"    at_import = os.getenv('{MASK}'), os.getenv('EGL_DEVICE_ID')\n"
    )
    monkeypatch.syspath_prepend(os.getcwd())
    monkeypatch.delitem(sys.modules, "gpu_env", raising=False)
    envs = make(__import__("gpu_env").Env, 3, context=context, gpus=[3, 1])
    envs.reset()
    kill_worker(envs, 1)
    assert envs.get_attr("at_import") == (("3", "1"), ("1", "3"), ("3", "1"))
    assert MASK not in os.environ


def test_indices_count_within_the_learners_mask(make, monkeypatch):
    monkeypatch.setenv(MASK, "3, GPU-0,-1,2")
    envs = make(Counter, 2, context=None, gpus=[1, 0], worker_env={"EGL_DEVICE_ID": 7})
    assert seen(envs, MASK) == ["GPU-0", "3"]
    assert seen(envs, "EGL_VISIBLE_DEVICES") == ["4", "1"]
    assert seen(envs, "EGL_DEVICE_ID") == ["7", "7"]
    with pytest.raises(vecenv.DeviceError, match=r"GPU 2, but .* which leaves 2"):
        make(Counter, gpus=[2])


def gpu_that_mujoco_picks():
    from mujoco import egl

    display = egl.create_initialized_egl_device_display()
    return ctypes.cast(display, ctypes.POINTER(ctypes.c_int))[0]


@pytest.mark.parametrize("mask", ["0,1,2,3", "GPU-0,GPU-1,GPU-2,GPU-3"])
def test_mujoco_renders_on_the_workers_gpu(make, monkeypatch, mask):
    pytest.importorskip("mujoco")
    # PyOpenGL prefers these names.
    for name in ("libEGL.so", "libOpenGL.so"):
        Path(name).symlink_to(cuda_double.build() / "libEGL.so.1")
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{os.getcwd()}:{cuda_double.build()}")
    monkeypatch.setenv(MASK, mask)
    envs = make(Counter, 2, context="spawn", gpus=[3, 0])
    assert envs.call("run", gpu_that_mujoco_picks) == (3, 0)


@pytest.mark.parametrize("context", [None, "spawn"])
def test_dm_control_and_robosuite_are_given_egls_index(make, monkeypatch, context):
    """These stand in for the modules that read the variable."""
    names = "dm_control._render.pyopengl.egl_renderer", "robosuite.utils.binding_utils"
    for name in names:
        path = Path(name.replace(".", "/") + ".py")
        path.parent.mkdir(parents=True)
        for folder in list(path.parents)[:-1]:
            (folder / "__init__.py").touch()
        path.write_text(f"import os; at_import = os.getenv('{CHOICE}')")
    monkeypatch.syspath_prepend(os.getcwd())

    def read(name):
        return importlib.import_module(name).at_import, os.getenv(CHOICE)

    overrides = [{}, {CHOICE: "7"}]
    envs = make(Counter, 2, context=context, gpus=[3], worker_env=overrides.__getitem__)
    usual = seen(envs, CHOICE)[0]
    assert envs.call("run", read, names[0]) == (("1", usual), ("7", "7"))
    assert envs.call("run", read, names[1]) == ((None, "1"), ("7", "7"))


def test_no_gpus_hides_them_from_cuda_and_egl(make, monkeypatch):
    for name in ("nvidia", "mesa"):
        Path(f"{name}.json").write_text(
            json.dumps({"ICD": {"library_path": f"libEGL_{name}.so.0"}})
        )
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_DIRS", os.getcwd())
    monkeypatch.setenv("MUJOCO_EGL_DEVICE_ID", "2")
    envs = make(Counter, 1, context=None, gpus=())
    assert seen(envs, MASK) == [""] and seen(envs, "MUJOCO_EGL_DEVICE_ID") == [None]
    assert seen(envs, "__EGL_VENDOR_LIBRARY_FILENAMES") == [os.path.abspath("mesa.json")]


def test_fork_serves_only_until_any_library_has_started_cuda():
    source = """
import ctypes, vecenv
driver = ctypes.CDLL("libcuda.so.1")
for _ in range(2):
    try:
        print(vecenv.make_vec("CartPole-v1", context="fork", gpus=[2]).num_envs)
    except vecenv.DeviceError as error:
        print(error)
    driver.cuInit(0)
"""
    before, after = subprocess.check_output([sys.executable, "-c", source], text=True).splitlines()
    assert before == "1" and "already started CUDA" in after


def test_native_workers_get_their_own_variables(closing):
    report = (
        "#include <stdio.h>\n#include <unistd.h>\nextern char **environ;\n"
        "__attribute__((constructor)) static void report(void) {\n"
        '  char name[32]; sprintf(name, "%d.env", getpid()); FILE *file = fopen(name, "w");\n'
        '  for (char **entry = environ; *entry; entry++) fprintf(file, "%s%c", *entry, 0);\n'
        "  fclose(file);\n}"
    )
    Path("report.c").write_text(report)
    sources = ["report.c", ROOT / "examples/corridor.c"]
    subprocess.check_call(["cc", "-shared", "-fPIC", f"-I{ROOT}/include", *sources, "-o", "env.so"])

    def variables(worker):
        return {
            "RANK": worker,
            "ALL": "a=b",
            **({"PATH": None, "OMP_NUM_THREADS": 3} if worker == 1 else {}),
        }

    # With replay, a standby would take over, and would not load the plug-in again.
    options = {"gpus": [2, 0], "worker_env": variables, "replay": False}
    envs = closing(vecenv.make_vec("env.so", 12, num_workers=12, **options))
    envs.reset()
    kill_worker(envs, 1)
    envs.step([0] * 12)
    for worker, pid in enumerate(envs.worker_pids):
        entries = Path(f"{pid}.env").read_text().split("\0")[:-1]
        own = dict(entry.split("=", 1) for entry in entries)
        assert len(own) == len(entries) and not any("VECENV_FOR" in name for name in own)
        assert (own[MASK], own["EGL_DEVICE_ID"]) == [("2", "2"), ("0", "4")][worker % 2]
        assert (own["RANK"], own["ALL"], "PATH" in own) == (str(worker), "a=b", worker != 1)
        assert worker != 1 or own["OMP_NUM_THREADS"] == "3"
    with pytest.raises(ValueError, match="LD_PRELOAD cannot differ"):
        vecenv.make_vec("env.so", 2, num_workers=2, worker_env=lambda index: {"LD_PRELOAD": index})


def test_an_out_of_memory_error_names_the_gpu(make, monkeypatch):
    def fail():
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has 1.00 GiB")

    def fail_otherwise():
        raise MemoryError("out of memory")

    monkeypatch.setenv(MASK, "0,3")
    factories = counters(1, step=fail, poke=fail_otherwise)
    envs = make(factories, context=None, num_workers=2, gpus=[1, 0])
    envs.reset()
    with pytest.raises(RuntimeError) as info:
        envs.step(ZEROS)
    assert f"the learner's GPU 1 ({MASK}=3)" in str(info.value)
    with pytest.raises(MemoryError) as info:
        envs.call("poke")
    assert str(info.value) == "out of memory"


def test_with_no_driver_there_is_a_warning(closing, monkeypatch):
    Path("stub.c").write_text("int cuInit(unsigned flags) { return 34; }")
    subprocess.check_call(["cc", "-shared", "-fPIC", "stub.c", "-o", "libcuda.so.1"])
    monkeypatch.setenv("LD_LIBRARY_PATH", os.getcwd())
    with pytest.warns(UserWarning, match="no NVIDIA driver"):
        closing(vecenv.make_vec("native/CartPole-v1", gpus=[1])).reset()


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        *(
            ({"gpus": bad}, ValueError, "`gpus` must be")
            for bad in (1, np.array(1), "0,1", [-1], [True], [1.0])
        ),
        ({"gpus": [0, 4]}, vecenv.DeviceError, "GPU 4, but CUDA finds none"),
        ({"gpus": [0], "worker_env": {MASK: "1"}}, ValueError, "`worker_env` must not"),
    ],
)
def test_bad_placements(make, options, kind, words):
    with pytest.raises(kind, match=words):
        make(Counter, context=None, **options)
