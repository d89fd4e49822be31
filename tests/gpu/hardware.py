"""The GPU under test, through CUDA's own libraries, and the pools that the checks share."""

import contextlib
import ctypes
import functools
import os
import re
from pathlib import Path

import vecenv
from vecenv._common import bridge
from vecenv._learner.device import packaged_runtimes

IS_DOUBLE = "CUDA_DOUBLE" in os.environ
IMAGES = {"num_envs": 64, "obs_size": 84 * 84, "episode_length": 7}


def images(**options):
    return contextlib.closing(vecenv.make_vec("native/Synthetic-v0", **{**IMAGES, **options}))


@functools.cache
def gpu_count():
    """0 with no GPU."""
    if IS_DOUBLE:
        ctypes.CDLL("libcudart.so.12")  # or one from pip would be preferred
    return bridge.inspect_gpus(packaged_runtimes())[0]


def gpu_index():
    """By default the last GPU, so that a stray context on the first shows."""
    name = os.environ.get("GPU_UNDER_TEST")
    return int(name.partition(":")[2] or 0) if name else gpu_count() - 1


def gpu_name():
    return f"cuda:{gpu_index()}"


@functools.cache
def driver():
    return ctypes.CDLL("libcuda.so.1")


def runtime():
    """The one that vecenv has loaded."""
    return ctypes.CDLL(re.search(r"/\S*libcudart\S*", Path("/proc/self/maps").read_text())[0])


def gpus_with_a_context():
    if IS_DOUBLE:
        return [index for index in range(gpu_count()) if driver().double_contexts() >> index & 1]
    found = []
    for index in range(gpu_count()):
        handle, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        assert driver().cuDeviceGet(ctypes.byref(handle), index) == 0
        outputs = ctypes.byref(flags), ctypes.byref(is_active)
        assert driver().cuDevicePrimaryCtxGetState(handle, *outputs) == 0
        found += [index] * is_active.value
    return found


def traces_of_cuda(pid):
    """A context needs both the driver's library and its devices. NVML cannot be asked, since in a
    container it names processes by the host's pids."""
    files = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
    files += Path(f"/proc/{pid}/maps").read_text().split()
    return sorted({file for file in files if re.search(r"^/dev/nvidia|/libcuda\.so", file)})
