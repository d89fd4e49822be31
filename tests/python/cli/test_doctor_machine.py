"""What `vecenv doctor` says of a machine, on copies of /proc and /sys."""

import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import TESTS, Counter, cuda_double, in_a_fork
from vecenv._cli.doctor import machine as _machine

GIB = 1 << 30
PLAIN = {"proc/meminfo": f"MemTotal: {16 << 20} kB\nMemAvailable: {12 << 20} kB\n"}
POD = {
    **PLAIN,
    "proc/self/cgroup": "0::/pod/job\n",
    "proc/self/mountinfo": "2 1 0:2 / /cg rw - cgroup2 cgroup2 rw\n",
    "cg/pod/job/cpu.max": "50000 100000\n",
    "cg/pod/job/memory.max": f"{8 * GIB}\n",
    "cg/pod/job/memory.current": f"{7 * GIB}\n",
    "cg/pod/job/memory.oom.group": "0\n",
}


def check(root, files, **changes):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
    found = _machine.check(_machine.inspect(str(root))._replace(**changes), str(root))
    return {name: finding.as_data() for name, finding in found.items()}


def test_a_plain_machine_needs_no_change(tmp_path):
    found = check(tmp_path, PLAIN)
    assert found["cores"]["usable"] == len(os.sched_getaffinity(0))
    assert found["memory"]["summary"].startswith("12.0 GiB left of 16.0 GiB in the machine")
    assert [found[name]["advice"] for name in ("cores", "memory", "oom_group")] == [None] * 3


def test_a_pod_with_a_quota_and_little_memory(tmp_path):
    found = check(tmp_path, POD)
    cores, memory = found["cores"], found["memory"]
    assert (cores["status"], cores["quota"], cores["usable"]) == ("warning", 0.5, 1)
    assert (memory["status"], memory["left_bytes"], memory["total_bytes"]) == (
        "warning",
        GIB,
        8 * GIB,
    )
    assert "--cpus" in cores["advice"] and "--memory" in memory["advice"]


def test_idle_cores_are_counted_among_our_own(tmp_path, monkeypatch):
    def tick(count):
        own = f"{3 * count} 0 0 {count} 0 0 0 0 0 0"
        other = f"0 0 0 {4 * count} 0 0 0 0 0 0"
        lines = [f"cpu  {own}", f"cpu0 {other}", f"cpu1 {own}", f"cpu2 {own}", "ctxt 7"]
        (tmp_path / "proc/stat").write_text("\n".join(lines))

    (tmp_path / "proc").mkdir()
    tick(1)
    monkeypatch.setattr(_machine.psutil, "PROCFS_PATH", str(tmp_path / "proc"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2})
    monkeypatch.setattr(_machine.time, "sleep", tick)
    assert _machine.idle_cores(50) == pytest.approx(0.5)
    assert _machine.idle_cores(50) is None


def test_a_group_oom_kill_is_seen_at_any_level(tmp_path):
    assert not check(tmp_path, POD)["oom_group"]["is_on"]
    found = check(tmp_path, {"cg/pod/memory.oom.group": "1\n"})["oom_group"]
    assert found["is_on"] and "memory_limit" in found["advice"]


def test_an_inherited_oom_score_is_a_warning(tmp_path):
    found = check(tmp_path, {**POD, "proc/self/oom_score_adj": "1000\n"})["oom_group"]
    assert found["status"] == "warning" and "oom_score_adj of 1000" in found["summary"]


def test_memory_that_cannot_be_read_is_unknown(tmp_path):
    found = check(tmp_path, {})["memory"]
    assert (found["status"], found["left_bytes"]) == ("unknown", None)


def test_dev_shm_matters_only_without_memfd(tmp_path):
    with_memfd = check(tmp_path, PLAIN)["dev_shm"]
    without = check(tmp_path, PLAIN, has_memfd=False)["dev_shm"]
    assert (with_memfd["status"], with_memfd["is_used"]) == ("ok", False)
    assert (without["status"], without["is_used"]) == ("warning", True)
    real = _machine.check(_machine.inspect())["dev_shm"]
    assert real.facts["total_bytes"] == (psutil.disk_usage("/dev/shm").total or None)


@in_a_fork
def test_a_low_descriptor_limit(tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 512))
    found = check(tmp_path, PLAIN)["descriptors"]
    assert found["status"] == "warning" and "ulimit -n 512" in found["advice"]


def test_a_pool_takes_no_more_descriptors_for_more_workers(make):
    """As the report says."""
    taken = []
    for num_envs in (3, 12):
        envs = make(Counter, num_envs)
        worker = psutil.Process(envs.worker_pids[-1])
        taken.append([own.num_fds() for own in (psutil.Process(), worker.parent(), worker)])
        envs.close()
    assert all(many <= few + 2 for few, many in zip(*taken))


def cuda_with(libraries, *flags):
    command = [sys.executable, "-m", "vecenv", "doctor", "--json", *flags]
    variables = {**os.environ, "LD_LIBRARY_PATH": str(libraries), "CUDA_VISIBLE_DEVICES": "0"}
    return json.loads(subprocess.check_output(command, env=variables))["machine"]["cuda"]


def driver_of(source):
    Path("driver.c").write_text(f"#include <stdlib.h>\n#include <unistd.h>\n{source}")
    subprocess.check_call(["cc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so.1"])
    return Path.cwd()


@pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="this machine has a driver")
def test_no_driver_is_no_problem(tmp_path):
    found = cuda_with(tmp_path)
    assert (found["status"], found["has_driver"]) == ("ok", False)


def test_gpus_are_counted(monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(cuda_double.build() / "libcudart.so.12"))
    found = cuda_with(cuda_double.build())
    assert (found["status"], found["gpus"], found["has_egl"]) == ("ok", 4, True)
    assert found["driver_version"] == "13.0" and "DEVICES=0" in found["summary"]


def test_counting_makes_no_context():
    script = """if True:
        from support import cuda_double
        cuda = cuda_double.load()
        print(cuda_double.bridge.inspect_gpus(b"")[0], cuda.double_contexts())
    """
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=TESTS)
    assert printed.split() == [b"4", b"0"]


def test_a_driver_that_cannot_be_used():
    names = ("cuInit", "cuDeviceGet", "cuCtxGetCurrent", "cuCtxSetCurrent")
    found = cuda_with(driver_of("".join(f"int {name}(void) {{ return 0; }}" for name in names)))
    assert found["status"] == "warning" and 'device="cuda" will not work' in found["summary"]


@pytest.mark.parametrize("deed, words", [("_Exit(9)", "crashed"), ("pause()", "did not answer")])
def test_a_driver_that_crashes_or_hangs(deed, words):
    timeout = "0.2" if deed == "pause()" else "60"
    found = cuda_with(driver_of(f"int cuInit(void) {{ {deed}; }}"), "--timeout", timeout)
    assert found["status"] == "problem" and words in found["summary"]
