"""The checks that need no other GPU library. With no GPU, most of them run on the double."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from hardware import (
    IS_DOUBLE,
    driver,
    gpu_count,
    gpu_index,
    gpu_name,
    gpus_with_a_context,
    images,
    runtime,
    traces_of_cuda,
)

import vecenv
from vecenv._learner.dlpack import to_host

HERE = Path(__file__).resolve().parent
ZEROS = np.zeros(64, np.int64)
needs_a_gpu = pytest.mark.skipif(IS_DOUBLE, reason="it needs a GPU")


@pytest.fixture(autouse=True)
def _no_violation():
    yield
    if IS_DOUBLE:
        assert ctypes.CFUNCTYPE(ctypes.c_char_p)(("double_violation", driver()))() == b""


def test_our_declarations_are_the_toolkits():
    """By nvcc, which alone knows where its toolkit keeps the headers."""
    nvcc = shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not nvcc:
        pytest.skip("there is no nvcc")
    flags = ["-DWITH_CUDA", f"-I{HERE.parents[1]}", "-o", os.devnull]
    subprocess.check_call([nvcc, "-c", *flags, HERE / "declarations.c"])


@needs_a_gpu
def test_a_learner_that_finds_its_own_runtime():
    """Also the default context, and an exit with a batch held."""
    subprocess.check_call([sys.executable, HERE / "plain_learner.py", gpu_name()])


@pytest.mark.parametrize("moment", ["in_a_step", "in_a_copy"])
def test_kills_with_batches_in_flight_change_nothing(moment):
    """No batch is read, and so none is waited for, until three more have been started."""
    options = {"num_workers": 4, "step_cost": 0.0001}
    with images(**options) as host, images(**options, device=gpu_name(), device_buffers=6) as envs:
        unread, victims = [(envs.reset(seed=0)[0], host.reset(seed=0)[0].copy())], []

        def kill_one():
            victims.append(envs.worker_pids[len(victims) * 16 % 64])
            os.kill(victims[-1], signal.SIGKILL)

        for step in range(100):
            expected = host.step(ZEROS)[0].copy()
            envs.step_async(ZEROS)
            if step % 10 == 5 and moment == "in_a_step":
                kill_one()
            unread.append((envs.step_wait()[0], expected))
            if step % 10 == 5 and moment == "in_a_copy":
                kill_one()
            if len(unread) > 3:
                ours, theirs = unread.pop(0)
                np.testing.assert_array_equal(ours.numpy(), theirs)
        outcomes = [(fault.pid, fault.recovery, fault.exact) for fault in envs.faults]
        assert outcomes == [(pid, "replayed", True) for pid in victims]
    for ours, theirs in unread:
        np.testing.assert_array_equal(ours.numpy(), theirs)


def test_first_ready_batches_are_right_across_kills():
    with images() as host, images(device=gpu_name(), num_workers=4, batch_size=24) as envs:
        first = host.reset(seed=0)[0].copy()
        expected = np.stack([first, *(host.step(ZEROS)[0].copy() for _ in range(40))])
        turns = ZEROS.copy()
        envs.async_reset(seed=0)
        for turn in range(40):
            observations, *_, infos = envs.recv()
            ids = infos["env_id"]
            envs.send(ZEROS[: len(ids)], ids)
            if turn in (10, 25):
                os.kill(envs.worker_pids[ids[0]], signal.SIGKILL)
            np.testing.assert_array_equal(observations.numpy(), expected[turns[ids], ids])
            turns[ids] += 1
        assert [fault.recovery for fault in envs.faults] == ["replayed"] * 2


def test_a_copy_by_dlpack_outlives_the_buffers():
    class Copy:
        def __init__(self, array):
            place, capsule = array.__dlpack_device__(), array.__dlpack__(copy=True)
            self.__dlpack_device__, self.__dlpack__ = lambda: place, lambda **_: capsule

    with images() as host, images(device=gpu_name(), device_buffers=2) as envs:
        host.reset(seed=0), envs.reset(seed=0)
        pairs = [(Copy(envs.step(ZEROS)[0]), host.step(ZEROS)[0].copy()) for _ in range(8)]
    for ours, theirs in pairs:
        np.testing.assert_array_equal(to_host(ours), theirs)


class Witness(gymnasium.Wrapper):
    """No checkpoint is known to be complete for it, so its worker keeps a standby."""

    def gpus(self):
        found, handle, uuid = [], ctypes.c_int(), ctypes.create_string_buffer(16)
        driver().cuInit(0)
        while driver().cuDeviceGet(ctypes.byref(handle), len(found)) == 0:
            assert driver().cuDeviceGetUuid(uuid, handle) == 0
            found.append(uuid.raw.hex())
        return found


def test_only_the_learner_holds_a_context():
    options = {"num_workers": 2, "device": gpu_name(), "context": "forkserver"}
    python_envs = vecenv.make_vec("CartPole-v1", 4, wrappers=[Witness], **options)
    with contextlib.closing(python_envs), images(device=gpu_name()) as native_envs:
        for envs in (python_envs, native_envs):
            envs.reset()
            os.kill(envs.worker_pids[0], signal.SIGKILL)
            envs.step(envs.action_space.sample())
        seen = {}
        while sum(name == "vecenv-standby" for name, _ in seen.values()) < 2:
            python_envs.step(python_envs.action_space.sample())
            time.sleep(0.01)
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, FileNotFoundError, ProcessLookupError):
                    seen[process.pid] = process.name(), traces_of_cuda(process.pid)
        assert {*python_envs.worker_pids, *native_envs.worker_pids} < set(seen)
    assert not [(name, traces) for name, traces in seen.values() if traces]
    assert traces_of_cuda(os.getpid()), "the check cannot see a context"
    assert gpus_with_a_context() == [gpu_index()]


@needs_a_gpu
def test_each_worker_sees_only_its_gpu():
    uuids = Witness.gpus(None)
    assert len(uuids) == gpu_count()
    for gpus in (list(reversed(range(len(uuids)))), []):
        count = max(len(gpus), 1)
        envs = vecenv.make_vec(
            "CartPole-v1", count, wrappers=[Witness], num_workers=count, gpus=gpus
        )
        with contextlib.closing(envs):
            assert list(envs.call("gpus")) == ([[uuids[gpu]] for gpu in gpus] or [[]])
    assert set(gpus_with_a_context()) <= {gpu_index()}


def test_errors_name_their_cause():
    count = gpu_count()
    for options, words in (
        ({"device": f"cuda:{count}"}, f"CUDA sees {count} GPU"),
        ({"device": gpu_name(), "num_envs": 512, "device_buffers": 2**16}, "too little memory"),
        ({"gpus": [count]}, f"names GPU {count}"),
    ):
        with pytest.raises(vecenv.DeviceError, match=words):
            images(**options)
    assert runtime().cudaGetLastError() == 0, "an error was left for the next caller to find"
