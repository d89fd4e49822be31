"""A program that prints what CUDA and EGL find under its CUDA_VISIBLE_DEVICES (the mask).

The learner cannot look for itself: that would start CUDA in it, and under its own mask. This makes
no context, and needs only the standard library.
"""

from __future__ import annotations

import ctypes
import json
from ctypes import POINTER, byref, c_char_p, c_int, c_ssize_t, c_uint, c_void_p
from typing import Any

_STUB_DRIVER = 34
_EGL_EXTENSIONS = 0x3055
_EGL_CUDA_DEVICE_NV = 0x323A
_MAX_EGL_DEVICES = 256


def _cuda_devices_of_egl() -> dict[int, int | None]:
    """For each of NVIDIA's EGL devices, its CUDA device, or None if the mask hides it."""
    try:
        find = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    except OSError:
        return {}
    find.restype = c_void_p

    def function(name: bytes, *types: Any) -> Any:
        address = find(name)
        return ctypes.CFUNCTYPE(*types)(address) if address else lambda *_: None

    list_devices = function(b"eglQueryDevicesEXT", c_uint, c_int, c_void_p, POINTER(c_int))
    get_text = function(b"eglQueryDeviceStringEXT", c_char_p, c_void_p, c_int)
    get_number = function(b"eglQueryDeviceAttribEXT", c_uint, c_void_p, c_int, POINTER(c_ssize_t))
    devices, count, number = (c_void_p * _MAX_EGL_DEVICES)(), c_int(), c_ssize_t()
    list_devices(len(devices), devices, byref(count))
    return {
        index: number.value if get_number(device, _EGL_CUDA_DEVICE_NV, byref(number)) else None
        for index, device in enumerate(devices[: count.value])
        if b"EGL_NV_device_cuda" in (get_text(device, _EGL_EXTENSIONS) or b"").split()
    }


def probe() -> dict[str, Any]:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return {"has_driver": False}
    device = c_int()
    error = driver.cuInit(0) or driver.cuDeviceGet(byref(device), 0)
    if error:
        return {"has_driver": error != _STUB_DRIVER, "error": error}
    egl = _cuda_devices_of_egl()
    matches = [index for index, own in egl.items() if own == device.value]
    return {"has_driver": True, "error": 0, "has_egl": bool(egl), "egl": matches}


if __name__ == "__main__":
    print("\n" + json.dumps(probe()))
