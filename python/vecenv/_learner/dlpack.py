"""Arrays on a GPU: ours for other libraries to take, and theirs brought to the host."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from vecenv._common import bridge

_CPU, _CUDA, _CUDA_HOST = 1, 2, 3
_LEGACY_STREAM, _NO_WAIT = 1, -1


class DeviceArray:
    """An array in a GPU's memory, for the `from_dlpack` of torch, JAX or CuPy to take with no copy.

    It holds one of a fixed set of buffers for as long as it, or anything taken from it, lives.

    Attributes:
        shape: A tuple, with the rows first.
        dtype: A NumPy dtype.
    """

    def __init__(
        self, batch: Any, column: int, gpu: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> None:
        self._batch, self._column, self._gpu = batch, column, gpu
        self.shape, self.dtype = shape, dtype

    def __dlpack_device__(self) -> tuple[int, int]:
        return _CUDA, self._gpu

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Makes `stream` wait until the array has arrived, as the array API standard asks.

        With `copy=True` the consumer gets memory of its own, which holds no buffer.
        """
        place = self.__dlpack_device__() if dl_device is None else tuple(dl_device)
        if place == (_CPU, 0) and copy is not False:
            options = {} if max_version is None else {"max_version": max_version, "copy": True}
            on_host: Any = self.numpy()
            try:
                return on_host.__dlpack__(**options)
            except TypeError:  # before NumPy 2.1
                return on_host.__dlpack__()
        if place != self.__dlpack_device__():
            raise BufferError(
                f"This array can be shared or copied on cuda:{self._gpu}, or copied to the host. "
                "To move it elsewhere, take it first."
            )
        # The standard forbids 0, but torch 1.10 gives it. The legacy stream orders either default.
        stream = _LEGACY_STREAM if stream is None or stream == 0 else stream
        if type(stream) is not int or stream < _NO_WAIT:
            raise ValueError(f"`stream` must be None, -1, 1, 2 or a cudaStream_t, not {stream!r}.")
        is_versioned = max_version is not None and max_version[0] >= 1
        waiter = None if stream == _NO_WAIT else stream
        return bridge.export(self._batch, (self._column, waiter, is_versioned, copy))

    def numpy(self) -> np.ndarray[Any, Any]:
        """Returns a copy on the host, as a NumPy array."""
        return _download(self, self._gpu, None)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            f"This array is on cuda:{self._gpu}. Take it with `from_dlpack`, or copy it to the "
            "host with `.numpy()`."
        )

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device='cuda:{self._gpu}')"

    def __reduce__(self) -> NoReturn:
        raise TypeError("An array on a GPU cannot be pickled or copied. Use `.numpy()`.")


def _download(array: Any, gpu: int, out: np.ndarray[Any, Any] | None) -> np.ndarray[Any, Any]:
    try:
        capsule = array.__dlpack__(stream=_LEGACY_STREAM, max_version=(1, 0))
    except TypeError:
        capsule = array.__dlpack__(stream=_LEGACY_STREAM)
    address, dtype, lengths, steps = bridge.inspect_tensor(capsule)
    shape = tuple(memoryview(lengths).cast("q"))
    in_order = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    strides = in_order if steps is None else tuple(memoryview(steps).cast("q"))
    if strides == in_order or 0 in shape:
        if out is None or (out.shape, out.dtype) != (shape, dtype):
            out = np.empty(shape, dtype)
        bridge.download((gpu, out.ctypes.data, address, out.nbytes))
        return out
    # One copy of all that a view spans is cheaper than one for each of its runs.
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides)]
    before = -sum(reach for reach in reaches if reach < 0) * dtype.itemsize
    span = np.empty(sum(map(abs, reaches)) + 1, dtype)
    bridge.download((gpu, span.ctypes.data, address - before, span.nbytes))
    return np.ndarray(shape, dtype, span, before, [step * dtype.itemsize for step in strides])


def _from_torch(torch: Any, tensor: Any, out: np.ndarray[Any, Any] | None) -> Any:
    tensor = tensor.detach()
    # NumPy has no bfloat16, which a policy under autocast gives.
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    if out is not None and out.shape == tensor.shape and str(tensor.dtype) == f"torch.{out.dtype}":
        torch.from_numpy(out).copy_(tensor)
        return out
    return tensor.cpu().numpy()


def to_host(value: Any, out: np.ndarray[Any, Any] | None = None) -> Any:
    """Replaces the other libraries' arrays in a nested value with NumPy's.

    An array with just the shape and dtype of `out`, which is contiguous, may be copied into that.
    """
    if isinstance(value, np.ndarray):
        return value
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        return _from_torch(torch, value, out)
    if hasattr(value, "__dlpack_device__"):
        kind, index = value.__dlpack_device__()
        if kind == _CUDA:
            return _download(value, index, out)
        if kind not in (_CPU, _CUDA_HOST):
            raise TypeError(
                f"This {type(value).__name__} is on a device of DLPack type {int(kind)}, and not "
                "in plain CUDA memory. Copy it to the host first."
            )
        return np.asarray(value)
    if isinstance(value, Mapping):
        return {key: to_host(part) for key, part in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(to_host, value))
    return value
