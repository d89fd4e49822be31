"""torch and JAX as real consumers. With no GPU, they take the double's memory as the host's."""

import contextlib
import gc
import subprocess
import sys
import types

import numpy as np
import pytest

import vecenv
from support import DTYPES, ROOT, TESTS, ZEROS, Sampler, assert_identical, cuda_double
from support.cuda_double import (  # noqa: F401
    CPU,
    Relabelled,
    cuda_fixture,
    finish,
    new_stream,
    queue_read,
)
from vecenv._learner.dlpack import DeviceArray

# First, or torch's own runtime would be the one that is chosen.
cuda_double.load()
vecenv._common.bridge.gpu_start((0, b""))

import jax  # noqa: E402
import torch  # noqa: E402

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_enable_x64", True)
CONSUMERS = {"torch": torch.from_dlpack, "jax": jax.dlpack.from_dlpack}


def synthetic(**options):
    return contextlib.closing(vecenv.make_vec("native/Synthetic-v0", 4, **options))


def address_of(array):
    return array.data_ptr() if torch.is_tensor(array) else array.unsafe_buffer_pointer()


@pytest.mark.parametrize(
    ("consumer", "version"), [("torch", None), ("torch", (1, 0)), ("jax", None)]
)
def test_every_dtype_is_taken_with_no_copy(cuda, monkeypatch, consumer, version):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    envs = vecenv.AsyncVectorEnv([Sampler] * 4, context="forkserver", device="cuda:1")
    with contextlib.closing(envs):
        observations = envs.reset(seed=0)[0]
        for array in (*(observations[name] for name in DTYPES), *observations["nested"][::2]):
            expected = array.numpy()
            taken = CONSUMERS[consumer](Relabelled(array, (CPU, 0), max_version=version))
            assert_identical(np.asarray(taken), expected)
            assert expected.size == 0 or address_of(taken) == cuda_double.take(array).ctypes.data


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_a_consumers_array_holds_its_buffer_until_it_is_dropped(cuda, consumer):
    with synthetic(device="cuda:1", device_buffers=2) as envs:
        array = envs.reset(seed=0)[0]
        expected = array.numpy()
        taken = CONSUMERS[consumer](Relabelled(array, (CPU, 0)))
        del array
        envs.step(ZEROS)[0].numpy()
        with pytest.raises(vecenv.DeviceError, match="All 2 buffers"):
            envs.step(ZEROS)
        assert taken.tolist() == expected.tolist()
        del taken
        gc.collect()
        envs.step(ZEROS)


@pytest.mark.parametrize("has_own_stream", [False, True])
def test_tensors_are_ordered_on_torchs_current_stream(cuda, monkeypatch, has_own_stream):
    """torch takes its CUDA path up to the capsule, which alone is relabelled."""
    export = DeviceArray.__dlpack__

    def relabelled(array, **options):
        capsule = export(array, **options)
        cuda_double.device_of(capsule)[:] = CPU, 0
        return capsule

    stream = new_stream(1) if has_own_stream else 0
    monkeypatch.setattr(DeviceArray, "__dlpack__", relabelled)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda _: types.SimpleNamespace(cuda_stream=stream)
    )
    with synthetic(device=torch.device("cuda:1")) as envs, synthetic() as host:
        envs.reset(seed=0), host.reset(seed=0)
        actions = torch.ones(4, dtype=torch.int64)
        reads = [queue_read(envs.step(actions)[0].numpy(), stream) for _ in range(12)]
        assert (cuda.double_device_waits() > 0) == has_own_stream
        finish(stream)
        assert_identical(reads, [host.step(ZEROS + 1)[0] for _ in reads])


def test_a_torch_that_cannot_use_cuda_is_named(cuda, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(vecenv.DeviceError, match="not in this build of torch"):
        synthetic(device=torch.device("cuda:1"))


def test_actions_straight_from_a_policy():
    actions = torch.tensor([[0.5], [-1.0], [2.0], [0.25]], requires_grad=True)
    outcomes = []
    for given in (
        actions.detach().numpy(),
        actions * 1,
        actions.bfloat16(),
        jax.numpy.array(actions.detach().numpy()),
    ):
        envs = vecenv.make_vec("native/Pendulum-v1", 4, device=torch.device("cpu"))
        with contextlib.closing(envs):
            envs.reset(seed=0)
            outcomes.append(envs.step(given)[0])
    assert all(torch.equal(outcome, outcomes[0]) for outcome in outcomes)


def test_torchs_out_of_memory_error_names_the_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
    vecenv._worker.gpu_errors.name_the_gpu(error)
    assert "CUDA_VISIBLE_DEVICES=5" in str(error)


@pytest.mark.parametrize(
    ("script", "arguments", "words"),
    [
        ("tests/gpu/real_gpu.py", ["cpu"], "All passed on cpu"),
        ("examples/evaluation.py", ["1000", "cpu"], "1,000 steps"),
    ],
)
def test_the_scripts_for_a_gpu_run_on_torchs_cpu(script, arguments, words):
    assert words in subprocess.check_output([sys.executable, ROOT / script, *arguments], text=True)
