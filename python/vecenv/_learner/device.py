"""A pool's `device` says where its observations are delivered, and as what.

None and `"cpu"` give NumPy arrays, and a `torch.device` gives tensors. `"cuda:N"`, or `"cuda"` for
the current GPU, gives arrays with `shape`, `dtype`, DLPack and `numpy()`. JAX copies a 64-bit leaf
to 32 bits unless `jax_enable_x64` is set. Rewards, flags, infos and leaves of variable size stay on
the host. Gymnasium's observation wrappers and Stable-Baselines3's algorithms need NumPy arrays.

Actions and `env_ids` may then be tensors, or any CUDA array with DLPack. They are copied to the
host, which waits for the work that makes them. `bfloat16` becomes `float32`.

**Buffers.** The constructor pins the shared slots, and reserves `device_buffers` batches on the
GPU. Rows from `recv`, booleans, and slots that CUDA refuses to pin go through a pinned area first.
A batch holds its buffer while it or any view of it is alive. It never changes, and outlives
`close`. `envs.observations` holds the last whole batch, and `copy` has no effect. When every buffer
is held, a call raises `DeviceError` before any env moves.

**Streams.** `from_dlpack` makes the consumer's stream wait for the copy; for a tensor, that is
torch's current stream. You may drop a batch while work on it is queued there. On the default
stream, the next copy into its buffer waits for an event. On any other, the learner waits for the
whole GPU, since that stream may be gone; more `device_buffers` make that rarer. If you use a batch
on a second stream, order it yourself, and keep the batch until the first has waited for that work.
torch's `record_stream` does not cover it.

**Contexts.** The learner gets only that GPU's primary context, which torch, JAX and CuPy share. A
thread's current GPU stays as it was, but one that had no context is left on the pool's. The
supervisor and the workers make no CUDA call, and "forkserver" keeps the driver's descriptors out of
them.

**Runtimes.** It loads the first libcudart 11, 12 or 13 that the driver can run: one that is loaded
already, one from pip (`nvidia-cuda-runtime*`), one on the library path, or one in
`/usr/local/cuda`. A missing or old driver, a missing runtime, a bad index or too little GPU memory
is a `DeviceError` from the constructor.
"""

from __future__ import annotations

import ctypes
import gc
import glob
import math
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from vecenv._common import bridge
from vecenv._common.errors import DeviceError
from vecenv._common.layout import Leaf
from vecenv._learner.dlpack import DeviceArray
from vecenv._learner.pool import Pool

_CURRENT = -1


def packaged_runtimes() -> bytes:
    """The CUDA runtimes that pip installed, newest first. They are tried before the system's, which
    a torch that is imported later would otherwise use in place of its own."""
    paths = [
        path
        for folder in sys.path
        for path in glob.glob(
            f"{glob.escape(os.path.abspath(folder))}/nvidia/*/lib/libcudart.so.1*"
        )
    ]
    return os.fsencode(":".join(sorted(paths, key=os.path.basename, reverse=True)))


class Device:
    """A GPU, or torch's CPU. Making one only checks the arguments; `attach` loads CUDA."""

    def __init__(self, device: Any, buffers: int) -> None:
        torch = sys.modules.get("torch")
        self._torch = torch if torch and isinstance(device, torch.device) else None
        is_named = self._torch or isinstance(device, str)
        match = re.fullmatch(r"cpu(?::0)?|(cuda)(?::([0-9]{1,9}))?", str(device))
        if not (is_named and match):
            raise ValueError(
                f'`device` must be None, "cpu", "cuda", "cuda:N" or a torch.device of those, not '
                f"{device!r}."
            )
        self.gpu = int(match[2] or _CURRENT) if match[1] else None
        self.is_gpu = self.gpu is not None
        self.gives_tensors = self._torch is not None
        self.buffers = buffers

    @classmethod
    def named(cls, device: Any, buffers: int) -> Device | None:
        """None for NumPy arrays on the host."""
        self = cls("cpu" if device is None else device, buffers)
        return self if self._torch or self.is_gpu else None

    def attach(self, pool: Pool) -> None:
        """Call it after the supervisor is launched, so that the supervisor does not inherit
        CUDA."""
        if self.gpu is None:
            return
        if self.gpu == _CURRENT and self._torch and self._torch.cuda.is_initialized():
            # To spare a context, torch may not have told CUDA of its choice yet.
            self.gpu = self._torch.cuda.current_device()
        self.gpu = bridge.gpu_start((self.gpu, packaged_runtimes()))
        if self._torch and not self._torch.cuda.is_available():
            raise DeviceError(
                f"CUDA works, but not in this build of torch ({self._torch.__version__}). Install "
                "one that was built for CUDA, in a version that the driver can run."
            )
        pool.check(bridge.use_device(pool.handle, (self.gpu, self.buffers)))

    def require_room(self, buffers: Any, kind: str) -> None:
        """Takes a pool's handle or a device pool."""
        if bridge.has_room(buffers):
            return
        gc.collect()
        if not bridge.has_room(buffers):
            raise DeviceError(
                f"All {self.buffers} buffers on cuda:{self.gpu} are held by earlier {kind}, or by "
                "views of them. Drop one, keep a clone in its place, record them in a `Rollout`, "
                "or raise `device_buffers`."
            )

    def wrap(self, batch: Any, leaves: Sequence[Leaf], rows: int) -> list[Any]:
        """Takes a batch from the bridge; or with no GPU, the columns themselves."""
        if self.gpu is None:
            assert self._torch
            return list(map(self._torch.from_numpy, batch))
        arrays = [
            DeviceArray(batch, column, self.gpu, (rows, *leaf.shape), leaf.dtype)
            for column, leaf in enumerate(leaves)
        ]
        return list(map(self._torch.from_dlpack, arrays)) if self._torch else arrays

    def pinned(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        """An array in page-locked host memory. Its elements are not set."""
        size = dtype.itemsize * math.prod(shape)
        owner, address = bridge.pinned(self.gpu, size)
        memory: Any = (ctypes.c_char * size).from_address(address)
        memory.owner = owner
        return np.ndarray(shape, dtype, memory)
