"""Times delivery beside a plain copy, and stepping on more and more of this machine's cores.

Usage: measure.py FILE. Each figure is added to the file as soon as it is known.
"""

import contextlib
import ctypes
import functools
import importlib.util
import math
import os
import statistics
import sys
import time

import numpy as np
from hardware import IS_DOUBLE, gpu_index, gpu_name, images, runtime

import vecenv
from vecenv._cli.doctor import machine

TO_DEVICE = 1
BATCHES = ((64, (4, 84, 84)), (256, (4, 84, 84)), (64, (3, 224, 224)))
# Each has its options, and the envs for each worker.
WORKLOADS = {
    "CartPole-v1, in Python": ({"id": "CartPole-v1"}, 16),
    "images, 250 us a step": (
        {"id": "native/Synthetic-v0", "obs_size": 84 * 84, "step_cost": 250e-6},
        4,
    ),
}


def report(line):
    with open(sys.argv[1], "a") as file:
        print(line, file=file)


def succeed(error):
    assert error == 0, f"CUDA error {error}"


def seconds_a_step(envs, finish, steps):
    """The median, until the observations have arrived."""
    zeros, times, wait = np.zeros(envs.num_envs, np.int64), [], runtime().cudaDeviceSynchronize
    for _ in range(steps):
        began = time.perf_counter()
        finish(envs.step(zeros)[0])
        succeed(wait())
        times.append(time.perf_counter() - began)
    return statistics.median(times)


@contextlib.contextmanager
def plain_copy(size):
    """From pageable memory, into a buffer that is there already."""
    cuda, buffer = runtime(), ctypes.c_void_p()
    succeed(cuda.cudaSetDevice(gpu_index()))
    succeed(cuda.cudaMalloc(ctypes.byref(buffer), ctypes.c_size_t(size)))
    yield lambda batch: succeed(
        cuda.cudaMemcpy(
            buffer, ctypes.c_void_p(batch.ctypes.data), ctypes.c_size_t(size), TO_DEVICE
        )
    )
    succeed(cuda.cudaFree(buffer))


def torch_copy():
    if IS_DOUBLE or not importlib.util.find_spec("torch"):
        return None
    import torch

    return torch.cuda.is_available() and (lambda batch: torch.as_tensor(batch).to(gpu_name()))


def measure_delivery(num_envs, shape, by_torch):
    """They take turns. Delivery is what each adds to a step that stays on the host."""
    sizes = {"num_envs": num_envs, "obs_size": math.prod(shape) // 4}
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(images(**sizes))
        envs = stack.enter_context(images(**sizes, device=gpu_name()))
        plain = stack.enter_context(plain_copy(num_envs * math.prod(shape)))
        turns = {"host": (host, id), "device=": (envs, id), "cudaMemcpy": (host, plain)}
        turns.update({"torch.as_tensor().to()": (host, by_torch)} if by_torch else {})
        host.reset(seed=0), envs.reset(seed=0)
        rounds = [
            [seconds_a_step(*turn, 3 if IS_DOUBLE else 30) for turn in turns.values()]
            for _ in range(10)
        ][1:]
    if IS_DOUBLE:
        return
    bare, ours, *others = np.median(rounds, axis=0) * 1e6
    noise = np.ptp(np.percentile(rounds, [25, 75], axis=0), axis=0).max() * 1e6
    report(
        f"  {num_envs} x {shape} bytes: a step takes {bare:.0f} us on the host, and {ours:.0f} "
        f"with device=; the widest interquartile range is {noise:.0f}"
    )
    for name, theirs in zip(list(turns)[2:], others):
        gain = (theirs - bare) / max(ours - bare, noise)
        ratio = (
            f"{gain:.1f} times what device= adds" if theirs - bare > noise else "within the noise"
        )
        report(f"    {theirs:.0f} with {name}, which adds {ratio}")


def steps_a_second(options, workers, each):
    options = dict(options)
    envs = vecenv.make_vec(
        options.pop("id"), workers * each, num_workers=workers, device=gpu_name(), **options
    )
    with contextlib.closing(envs):
        envs.reset(seed=0)
        timed = functools.partial(seconds_a_step, envs, id)
        return envs.num_envs / timed(max(20, round(0.5 / timed(20))))


def measure_scaling():
    cores = machine.inspect().usable_cores
    counts = sorted({cores, *(2**power for power in range(cores.bit_length()))})
    report(f"Steps a second on {cores} cores, with delivery (load {os.getloadavg()[0]:.1f}):")
    for name, (options, each) in WORKLOADS.items():
        speeds = [steps_a_second(options, workers, each) for workers in counts]
        report(f"  {name}, {each} envs for each worker")
        for workers, speed in zip(counts, speeds):
            report(f"    {workers:4} workers {speed:12,.0f}  {speed / speeds[0]:5.1f} times one")


def main():
    by_torch = torch_copy()
    report(
        "Delivery was rehearsed but not timed, since the double's copies say nothing of a GPU's."
        if IS_DOUBLE
        else f"Delivery to {gpu_name()}. The target is that a plain copy adds twice as much:"
    )
    for num_envs, shape in BATCHES:
        measure_delivery(num_envs, shape, by_torch)
    measure_scaling()


if __name__ == "__main__":
    main()
