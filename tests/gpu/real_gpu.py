"""`make test-gpu`. Takes a device; by default the last GPU, so that a stray context on 0 shows.

With "cpu", it rehearses the checks that need no GPU.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
import traceback
import unittest
from pathlib import Path

import gymnasium
import numpy as np
import torch

import vecenv

ROOT = Path(__file__).resolve().parents[2]
IMAGES = {"num_envs": 64, "obs_size": 84 * 84, "episode_length": 7}
LONG_KERNEL = 50_000_000  # cycles


def images(**options):
    return contextlib.closing(vecenv.make_vec("native/Synthetic-v0", **{**IMAGES, **options}))


def assert_same(tensor, array, device):
    assert tensor.device == device, tensor.device
    np.testing.assert_array_equal(tensor.cpu().numpy(), array)


def descendants(pid):
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text():
                yield int(status.parent.name)
                yield from descendants(status.parent.name)


def gpus_with_a_context():
    driver = ctypes.CDLL("libcuda.so.1")
    found = []
    for index in range(torch.cuda.device_count()):
        handle, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        assert driver.cuDeviceGet(ctypes.byref(handle), index) == 0
        outputs = ctypes.byref(flags), ctypes.byref(is_active)
        assert driver.cuDevicePrimaryCtxGetState(handle, *outputs) == 0
        found += [index] * is_active.value
    return found


def check_declarations(device):
    """By nvcc, which alone knows where its toolkit keeps the headers."""
    nvcc = shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    folders = [ROOT, ROOT / "include", Path(torch.__path__[0], "include/ATen")]
    has_dlpack_1 = "DLManagedTensorVersioned" in (folders[-1] / "dlpack.h").read_text()
    flags = ["-DWITH_CUDA", *["-DWITH_DLPACK"] * has_dlpack_1, *(f"-I{own}" for own in folders)]
    subprocess.check_call([nvcc, "-c", *flags, ROOT / "tests/gpu/declarations.c", "-o", os.devnull])


def check_a_learner_without_torch(device):
    """Also the default context, a runtime that we must find, and an exit with a batch held."""
    script = Path(__file__).with_name("plain_learner.py")
    subprocess.check_call([sys.executable, script, str(device)], timeout=300)


def check_errors(device):
    count = torch.cuda.device_count()
    for options, words in (
        ({"device": f"cuda:{count}"}, f"CUDA sees {count} GPU"),
        ({"device": device, "num_envs": 512, "device_buffers": 2**16}, "too little memory"),
        ({"gpus": [count]}, f"names GPU {count}"),
    ):
        with unittest.TestCase().assertRaisesRegex(vecenv.DeviceError, words):
            images(**options)
    assert torch.ones(3, device=device).sum().item() == 3, "an error was left for torch to find"


def check_contexts(device):
    """By open device files, since in a container NVML names processes by the host's pids."""
    python_envs = vecenv.make_vec("CartPole-v1", 4, device=device, context="forkserver")
    with contextlib.closing(python_envs), images(device=device) as native_envs:
        for envs in (python_envs, native_envs):
            envs.reset()
            os.kill(envs.worker_pids[0], signal.SIGKILL)
            envs.step(envs.action_space.sample())
        others = list(descendants(os.getpid()))
        assert {*python_envs.worker_pids, *native_envs.worker_pids} < set(others)
        for pid in others:
            files = [os.path.realpath(link) for link in Path(f"/proc/{pid}/fd").iterdir()]
            assert not [file for file in files if file.startswith("/dev/nvidia")], (pid, files)
    assert device.type == "cpu" or gpus_with_a_context() == [device.index]


def check_values_across_a_restart(device):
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


def check_first_ready(device):
    with images() as host, images(device=device, batch_size=24) as envs:
        zeros = np.zeros(64, np.int64)
        expected = np.stack([host.reset(seed=0)[0], *(host.step(zeros)[0] for _ in range(40))])
        turns = zeros.copy()
        envs.async_reset(seed=0)
        for _ in range(40):
            observations, *_, infos = envs.recv()
            ids = infos["env_id"]
            assert_same(observations, expected[turns[ids], ids], device)
            turns[ids] += 1
            envs.send(zeros[: len(ids)], ids)


def check_stream_order(device):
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


def check_dlpack_both_ways(device):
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


def check_rollout(device):
    with images() as host, images(device=device) as envs:
        pair = [vecenv.Rollout(own, 16, minibatch_size=100) for own in (envs, host)]
        for rollout, place in zip(pair, (device, "cpu")):
            rollout.reset(seed=0)
            while not rollout.is_full:
                rollout.step(torch.ones(64, dtype=torch.int64, device=place))
        for ours, theirs in zip(*(rollout.minibatches(seed=0) for rollout in pair)):
            for name in theirs:
                assert_same(ours[name], theirs[name], device)


class Witness(gymnasium.Wrapper):
    def gpus(self):
        """From the driver, since only a recent torch gives UUIDs."""
        driver, found = ctypes.CDLL("libcuda.so.1"), []
        handle, uuid = ctypes.c_int(), ctypes.create_string_buffer(16)
        driver.cuInit(0)
        while driver.cuDeviceGet(ctypes.byref(handle), len(found)) == 0:
            assert driver.cuDeviceGetUuid(uuid, handle) == 0
            found.append(uuid.raw.hex())
        return found

    def egl(self):
        return os.environ.get("MUJOCO_EGL_DEVICE_ID")


def check_placement(device):
    uuids = Witness.gpus(None)
    assert len(uuids) == torch.cuda.device_count()
    for gpus in (list(reversed(range(len(uuids)))), []):
        count = max(len(gpus), 1)
        envs = vecenv.make_vec(
            "CartPole-v1", count, wrappers=[Witness], num_workers=count, gpus=gpus
        )
        with contextlib.closing(envs):
            assert list(envs.call("gpus")) == ([[uuids[gpu]] for gpu in gpus] or [[]])
            print(f"  gpus={gpus}: EGL devices {envs.call('egl')}")
    assert gpus_with_a_context() == [device.index]


def seconds_a_step(envs, device, finish):
    zeros, times = np.zeros(envs.num_envs, np.int64), []
    for _ in range(30):
        began = time.perf_counter()
        finish(envs.step(zeros)[0])
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure_delivery(device):
    """The three take turns. Delivery is what each adds to a step that stays on the host."""
    for num_envs, shape in ((64, (4, 84, 84)), (256, (4, 84, 84)), (64, (3, 224, 224))):
        sizes = {"num_envs": num_envs, "obs_size": int(np.prod(shape)) // 4}
        with images(**sizes) as host, images(**sizes, device=device) as envs:
            host.reset(seed=0), envs.reset(seed=0)
            turns = [
                (host, id),
                (host, lambda batch: torch.as_tensor(batch).to(device)),
                (envs, id),
            ]
            rounds = [[seconds_a_step(own, device, end) for own, end in turns] for _ in range(10)]
        bare, theirs, ours = np.median(rounds[1:], axis=0) * 1e6
        noise = np.ptp(np.percentile(rounds[1:], [25, 75], axis=0), axis=0).max() * 1e6
        gain = (theirs - bare) / max(ours - bare, noise)
        ratio = f"{gain:.1f}x" if theirs - bare > noise else "within the noise"
        print(
            f"  {num_envs} x {shape} bytes: a step takes {bare:.0f} us on the host, {theirs:.0f} "
            f"with torch.as_tensor().to(), and {ours:.0f} with device=; the widest interquartile "
            f"range is {noise:.0f}. Delivery alone: {ratio}; the target is 2x."
        )


def main():
    if len(sys.argv) < 2 and not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    device = torch.device(sys.argv[1] if sys.argv[1:] else f"cuda:{torch.cuda.device_count() - 1}")
    checks = [check_declarations, check_values_across_a_restart, check_first_ready, check_rollout]
    checks += [check_contexts, check_a_learner_without_torch]
    if device.type == "cuda":
        device = torch.device("cuda", device.index or 0)
        print(torch.cuda.get_device_name(device), "with torch", torch.__version__)
        checks += [check_stream_order, check_dlpack_both_ways, check_placement, check_errors]
    failed = []
    for check in [*checks, measure_delivery]:
        print(check.__name__.replace("_", " "), flush=True)
        try:
            check(device)
        except Exception:
            traceback.print_exc()
            failed.append(check.__name__)
    if failed:
        sys.exit(f"Failed on {device}: {', '.join(failed)}")
    print(f"All passed on {device}.")


if __name__ == "__main__":
    main()
