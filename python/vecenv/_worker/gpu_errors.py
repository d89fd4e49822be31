"""Adds the GPU's real index to an out-of-memory error. A worker sees only its own GPU, so CUDA
libraries call it "GPU 0", whichever it is."""

import contextlib
import os
import re

from vecenv._common.environment import GPU_VARIABLE

_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|alloc_failed|MemoryAllocation", re.IGNORECASE)
_CUDA_LIBRARY = re.compile(r"cu(da|py|blas|dnn|fft|solver)|gpu|jax|xla", re.IGNORECASE)


def name_the_gpu(error: BaseException) -> None:
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    texts = [part for part in error.args if isinstance(part, str)]
    clues = " ".join([type(error).__module__, type(error).__name__, *texts])
    if not (mask and _OUT_OF_MEMORY.search(clues) and _CUDA_LIBRARY.search(clues)):
        return
    gpu = os.environ.get(GPU_VARIABLE)
    remark = (
        f"This worker runs on the learner's GPU {gpu} (CUDA_VISIBLE_DEVICES={mask}), which it "
        "knows as GPU 0."
        if gpu
        else f"This worker counts its GPUs within CUDA_VISIBLE_DEVICES={mask}."
    )
    with contextlib.suppress(Exception):
        if len(error.args) == len(texts) == 1 and remark not in texts[0]:
            error.args = (f"{texts[0]}\n{remark}",)
        notes = getattr(error, "__notes__", [])
        if remark not in str(error) and remark not in notes:
            error.__notes__ = [*notes, remark]
