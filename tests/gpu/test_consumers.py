"""Delivery to JAX and CuPy, where they are installed."""

import os

import numpy as np
import pytest
from hardware import gpu_count, gpu_index, gpu_name, images

pytestmark = pytest.mark.skipif(not gpu_count(), reason="it needs a GPU")
# Or JAX would take most of each GPU's memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"


def expect_round_trips(take, make_actions, to_numpy):
    with images() as host, images(device=gpu_name()) as envs:
        host.reset(seed=0), envs.reset(seed=0)
        for step in range(20):
            actions = np.arange(step, step + 64, dtype=np.int32) % 2
            ours, theirs = envs.step(make_actions(actions)), host.step(actions)
            np.testing.assert_array_equal(to_numpy(take(ours[0]) + 1), theirs[0] + 1)
            np.testing.assert_array_equal(ours[1], theirs[1])


def test_jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX cannot use the GPU")
    with jax.default_device(jax.devices()[gpu_index()]):
        expect_round_trips(jax.dlpack.from_dlpack, jax.numpy.asarray, np.asarray)


def test_cupy():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Device(gpu_index()):
        expect_round_trips(cupy.from_dlpack, cupy.asarray, cupy.asnumpy)
