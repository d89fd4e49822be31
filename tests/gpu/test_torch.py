"""Delivery to torch, if that is installed. With no GPU, its tensors stay on the CPU."""

import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hardware import gpu_count, gpu_index, gpu_name, gpus_with_a_context, images

import vecenv

HERE = Path(__file__).resolve().parent
LONG_KERNEL = 50_000_000  # cycles

try:
    import torch
except ImportError:
    torch = None
pytestmark = pytest.mark.skipif(not torch, reason="torch is not installed")
HAS_GPU = bool(torch and torch.cuda.is_available() and gpu_count())
needs_a_gpu = pytest.mark.skipif(not HAS_GPU, reason="it needs torch with a GPU")


@pytest.fixture
def device():
    yield torch.device(gpu_name() if HAS_GPU else "cpu")
    assert not HAS_GPU or set(gpus_with_a_context()) <= {gpu_index()}


def assert_same(tensor, array, device):
    assert tensor.device == device, tensor.device
    np.testing.assert_array_equal(tensor.cpu().numpy(), array)


def test_our_declarations_are_those_of_torchs_dlpack():
    header = Path(torch.__path__[0], "include/ATen/dlpack.h")
    if not header.exists() or "DLManagedTensorVersioned" not in header.read_text():
        pytest.skip("this torch has no header of DLPack 1")
    folders = [HERE.parents[1], HERE.parents[1] / "include", header.parent]
    command = ["cc", "-fsyntax-only", "-DWITH_DLPACK", *(f"-I{own}" for own in folders)]
    subprocess.check_call([*command, HERE / "declarations.c"])


def test_values_across_a_restart(device):
    with images() as host, images(device=device) as envs:
        expected, kept = host.reset(seed=0)[0].copy(), envs.reset(seed=0)[0]
        for step in range(100):
            if step == 40:
                os.kill(envs.worker_pids[0], signal.SIGKILL)
            actions = torch.randint(2, (64, 2), device=device)[:, 0]
            ours, theirs = envs.step(actions), host.step(actions.cpu().numpy())
            assert_same(ours[0], theirs[0], device)
            np.testing.assert_array_equal(ours[1], theirs[1])
        assert [fault.recovery for fault in envs.faults] == ["replayed"]
        envs.close()
        assert_same(kept, expected, device)


@needs_a_gpu
def test_stream_order(device):
    """Each batch is dropped while a long kernel still stands before the work that reads it."""
    for stream in (torch.cuda.default_stream(device), torch.cuda.Stream(device)):
        with images() as host, images(device=device) as envs, torch.cuda.stream(stream):
            host.reset(seed=0), envs.reset(seed=0)
            zeros, pairs = np.zeros(64, np.int64), []
            for _ in range(20):
                observations = envs.step(zeros)[0]
                torch.cuda._sleep(LONG_KERNEL)
                pairs.append((observations.clone(), host.step(zeros)[0].copy()))
            for ours, theirs in pairs:
                assert_same(ours, theirs, device)


@needs_a_gpu
def test_dlpack_both_ways(device):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    with images() as host, images(device=str(device)) as envs, torch.cuda.device(device):
        host.reset(seed=0), envs.reset(seed=0)
        actions = torch.randint(2, (64, 2), device=device)[:, 1]
        ours, theirs = envs.step(Foreign(actions)), host.step(actions.cpu().numpy())
        np.testing.assert_array_equal(ours[1], theirs[1])
        np.testing.assert_array_equal(ours[0].numpy(), theirs[0])
        assert_same(torch.from_dlpack(ours[0]), theirs[0], device)
        assert torch.from_dlpack(ours[0]).data_ptr() == torch.from_dlpack(ours[0]).data_ptr()


def test_rollout(device):
    with images() as host, images(device=device) as envs:
        pair = [vecenv.Rollout(own, 16, minibatch_size=100) for own in (envs, host)]
        for rollout, place in zip(pair, (device, "cpu")):
            rollout.reset(seed=0)
            while not rollout.is_full:
                rollout.step(torch.ones(64, dtype=torch.int64, device=place))
        for ours, theirs in zip(*(rollout.minibatches(seed=0) for rollout in pair)):
            for name in theirs:
                assert_same(ours[name], theirs[name], device)
