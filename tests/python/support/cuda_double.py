"""Loads tests/gpu/double.c in place of CUDA, and plays the part of a library such as torch."""

import ctypes
import functools
import gc
from ctypes import byref, c_char_p, c_int32, c_size_t, c_void_p, py_object

import numpy as np
import pytest

from support import ROOT, run_make
from vecenv._common import bridge

FOLDER = ROOT / "build/release/double"
TO_DEVICE, TO_HOST = 1, 2
CPU, CUDA = 1, 2
# Where device_type is, in DLManagedTensor and in DLManagedTensorVersioned.
DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}

capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.cache
def build():
    run_make("cuda-double")
    return FOLDER


@functools.cache
def load():
    cuda = ctypes.CDLL(str(build() / "libcudart.so.12"))
    cuda.double_violation.restype = c_char_p
    cuda.double_pinned_bytes.restype = c_size_t
    cuda.double_set_memory.argtypes = [c_size_t]
    return cuda


@pytest.fixture(name="cuda")
def cuda_fixture():
    """Fails the test over a violation, or an error that was left for the next caller to find."""
    cuda = load()
    cuda.double_forget()
    gc.collect()
    # Frees the batches that outlived an earlier test's pool.
    bridge.device_pool_open((bridge.gpu_start((0, b"")), [], 1))
    cuda.double_forget()
    yield cuda
    assert cuda.double_violation() == b""
    assert cuda.cudaGetLastError() == 0


def device_of(capsule):
    name = capsule_name(capsule)
    return (c_int32 * 2).from_address(capsule_pointer(capsule, name) + DEVICE_OFFSETS[name])


class Relabelled:
    """The double's device memory is the host's, so NumPy can stand for either side of DLPack."""

    def __init__(self, array, device, **options):
        if np.lib.NumpyVersion(np.__version__) < "2.1.0":
            pytest.skip("this NumPy does not know DLPack 1")
        self.array, self.device, self.options = array, device, options

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream=None, max_version=None, **_):
        capsule = self.array.__dlpack__(**{"max_version": max_version, **self.options})
        device_of(capsule)[:] = self.device
        return capsule


def take(array, **options):
    """A NumPy array over the device's memory. Reading it waits for nothing."""
    return np.from_dlpack(Relabelled(array, (CPU, 0), **options))


def new_stream(gpu):
    stream = c_void_p()
    assert load().cudaSetDevice(gpu) == 0
    assert load().cudaStreamCreateWithFlags(byref(stream), 1) == 0
    return stream.value


def queue_read(tensor, stream):
    """Like a kernel: the result is there only after `finish`."""
    out = np.zeros_like(tensor)
    places = c_void_p(out.ctypes.data), c_void_p(tensor.ctypes.data)
    assert load().cudaMemcpyAsync(*places, c_size_t(out.nbytes), TO_HOST, c_void_p(stream)) == 0
    return out


def finish(stream):
    assert load().cudaStreamSynchronize(c_void_p(stream)) == 0


def upload(values, gpu, view=lambda array: array, **options):
    """Another library's array, which has yet to be written when it is handed over."""
    cuda, address, values = load(), c_void_p(), np.ascontiguousarray(values)
    size = c_size_t(values.nbytes)
    assert cuda.cudaSetDevice(gpu) == cuda.cudaMalloc(byref(address), size) == 0
    pinned = c_void_p()
    assert cuda.cudaHostAlloc(byref(pinned), size, 0) == 0
    ctypes.memmove(pinned, values.ctypes.data, values.nbytes)
    assert cuda.cudaMemcpyAsync(address, pinned, size, TO_DEVICE, None) == 0
    memory = (ctypes.c_char * values.nbytes).from_address(address.value)
    return Relabelled(view(np.ndarray(values.shape, values.dtype, memory)), (CUDA, gpu), **options)


def fetch(value):
    """A nested value, with NumPy's arrays in place of those on the device."""
    if isinstance(value, dict):
        return {key: fetch(part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map(fetch, value))
    return (
        value.numpy() if hasattr(value, "__dlpack_device__") and hasattr(value, "numpy") else value
    )
