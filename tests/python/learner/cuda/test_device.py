"""`device=`, against a double of CUDA that does no work until it is waited for."""

import concurrent.futures
import ctypes
import gc
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from support import (
    DTYPES,
    ROOT,
    TESTS,
    ZEROS,
    Counter,
    Fixed,
    Sampler,
    assert_identical,
    assert_same_run,
    cuda_double,
    kill_worker,
)
from support.cuda_double import (
    CUDA,
    capsule_name,
    cuda_fixture,  # noqa: F401
    device_of,
    fetch,
    finish,
    load,
    new_stream,
    queue_read,
    take,
    upload,
)


@pytest.fixture
def synthetic(cuda, closing):
    def make(**options):
        options = {"num_workers": 2, "episode_length": 5, "device": "cuda:1", **options}
        return closing(vecenv.make_vec("native/Synthetic-v0", 4, **options))

    return make


def run_on_host(synthetic, steps):
    host = synthetic(device=None)
    return [host.reset(seed=0)[0], *(host.step(ZEROS)[0] for _ in range(steps))]


def test_nested_observations_of_every_dtype_equal_the_hosts(cuda, make, mode):
    ours, theirs = (make(Sampler, autoreset_mode=mode, device=own) for own in ("cuda:2", None))
    assert assert_same_run(ours, theirs, 12, lambda a, b: assert_identical(fetch(a), b)) > 0
    observations, expected = ours.reset(seed=1)[0], theirs.reset(seed=1)[0]
    assert repr(observations["u1"]) == "DeviceArray(shape=(4, 3, 2), dtype=uint8, device='cuda:2')"
    observations["u1"].numpy()
    for name in DTYPES:
        assert_identical(take(observations[name]), expected[name])
        assert take(observations[name]).ctypes.data % 256 == 0
    assert take(observations["nested"][2]).shape == (4, 0, 2)


def test_a_load_delivers_the_saved_observations_and_spares_those_in_flight(synthetic):
    envs, expected = synthetic(), run_on_host(synthetic, 3)
    envs.reset(seed=0)
    envs.step(ZEROS)
    state = envs.state_dict()
    held = envs.step(ZEROS)[0]
    loaded = envs.load_state_dict(state)[0]
    later = envs.step(ZEROS)[0]
    assert_identical(fetch((held, loaded, later)), (expected[2], expected[1], expected[2]))


@pytest.mark.parametrize("can_pin", [True, False])
@pytest.mark.parametrize("replay", [True, False])
def test_no_slot_is_reused_before_its_copy_even_by_a_replacement(cuda, synthetic, can_pin, replay):
    cuda.double_fail(b"cudaHostRegister", 0 if can_pin else 1, 801)
    runs = []
    for envs in (
        synthetic(device=own, device_buffers=16, replay=replay) for own in ("cuda:1", None)
    ):
        kept = [envs.reset(seed=0)[0]]
        for step in range(10):
            if step == 3:
                kill_worker(envs, 0)
            kept.append(envs.step(ZEROS)[0])
        kept.append(envs.reset(options={"reset_mask": np.arange(4) == 1}, seed=5)[0])
        runs.append(tuple(kept))
    assert cuda.double_queued_copies() > 0, "a step must not wait for its own copy"
    assert_identical(fetch(runs[0]), runs[1])


def test_first_ready_batches_are_right(synthetic):
    expected = np.stack(run_on_host(synthetic, 30))
    envs = synthetic(batch_size=3, device_buffers=32)
    envs.reset(seed=1)
    envs.async_reset(seed=0)
    kept, turns = [], ZEROS.copy()
    for turn in range(30):
        observations, *_, infos = envs.recv()
        ids = infos["env_id"]
        kept.append((observations, expected[turns[ids], ids]))
        turns[ids] += 1
        if turn == 9:
            kill_worker(envs, 3)
        envs.send(upload(ZEROS[:3], 1), upload(ids, 1))
    for ours, theirs in kept:
        assert_identical(ours.numpy(), theirs)


def test_the_ids_of_a_reset_may_be_on_the_device(synthetic):
    envs = synthetic()
    envs.async_reset(seed=0, env_ids=upload(np.array([3, 1]), 1))
    assert_identical(envs.recv()[0].numpy(), run_on_host(synthetic, 0)[0][[3, 1]])


def test_a_send_waits_for_the_copy_of_a_whole_batch(synthetic):
    expected = run_on_host(synthetic, 0)[0]
    envs = synthetic()
    first = envs.reset(seed=0)[0]
    for ids in ([0], [0, 1], [0, 1, 3]):
        envs.step(ZEROS[: len(ids)], ids)
    assert_identical(first.numpy(), expected)


@pytest.mark.parametrize("kind", ["default", "own", "unnamed"])
def test_a_buffer_is_not_reused_under_work_that_is_still_queued(cuda, synthetic, kind):
    expected = run_on_host(synthetic, 12)[1:]
    envs = synthetic()
    envs.reset(seed=0)
    stream = None if kind == "default" else new_stream(1)
    reads = []
    for _ in expected:
        observations = envs.step(ZEROS)[0]
        if kind == "unnamed":
            observations.numpy()
        reads.append(
            queue_read(take(observations, stream=-1 if kind == "unnamed" else stream), stream)
        )
    assert cuda.double_device_waits() in ([0] if kind == "default" else range(1, 5))
    finish(stream)
    assert_identical(reads, expected)


def test_a_consumers_stream_may_be_destroyed_before_its_tensor(cuda, synthetic):
    envs = synthetic(device_buffers=2)
    stream = new_stream(1)
    tensor = take(envs.reset(seed=0)[0], stream=stream)
    read = queue_read(tensor, stream)
    assert cuda.cudaStreamDestroy(ctypes.c_void_p(stream)) == 0
    del tensor
    for _ in range(4):
        envs.step(ZEROS)[0].numpy()
    assert_identical(read, run_on_host(synthetic, 0)[0])


def test_the_double_shows_a_read_with_no_wait(synthetic):
    observations = synthetic().reset(seed=0)[0]
    assert set(take(observations, stream=-1).tobytes()) == {0xCD}


@pytest.mark.parametrize("stream", [None, 0, 1])
def test_each_name_of_the_default_stream_makes_it_wait(synthetic, stream):
    read = queue_read(take(synthetic().reset(seed=0)[0], stream=stream), None)
    finish(None)
    assert_identical(read, run_on_host(synthetic, 0)[0])


def test_a_kept_batch_never_changes_and_outlives_its_pool(cuda, synthetic):
    expected = run_on_host(synthetic, 0)[0]
    before = cuda.double_live_objects()
    envs = synthetic(copy=False)
    view = take(envs.reset(seed=0)[0])[1:]
    for _ in range(10):
        envs.step(ZEROS)[0].numpy()
    envs.observations = None
    envs.close()
    assert_identical(view, expected[1:])
    assert cuda.double_live_objects() == before + 2  # its memory and its event
    del view
    synthetic().close()
    assert cuda.double_live_objects() == before


def test_with_every_buffer_held_nothing_moves_and_nothing_is_lost(synthetic):
    expected = run_on_host(synthetic, 4)
    envs = synthetic(device_buffers=3)
    kept = [envs.reset(seed=0)[0], envs.step(ZEROS)[0], envs.step(ZEROS)[0]]
    for call in (
        envs.step,
        envs.step_async,
        lambda a: envs.step(a, [0, 1, 2, 3]),
        lambda _: envs.reset(),
    ):
        with pytest.raises(vecenv.DeviceError, match=r"All 3 buffers on cuda:1 .*device_buffers"):
            call(ZEROS)
    envs.send(ZEROS)
    with pytest.raises(vecenv.DeviceError):
        envs.recv()
    del kept[0]
    kept.append(envs.recv()[0])
    garbage = [kept.pop(0)]
    garbage.append(garbage)
    del garbage
    assert_identical(fetch((*kept, envs.step(ZEROS)[0])), tuple(expected[2:]))


def test_the_dlpack_protocol(cuda, synthetic):
    envs = synthetic(device_buffers=2)
    array = envs.reset(seed=0)[0]
    expected = array.numpy()
    assert array.__dlpack_device__() == (CUDA, 1) and len(array) == 4
    for version, name in (
        (None, b"dltensor"),
        ((0, 8), b"dltensor"),
        ((2, 1), b"dltensor_versioned"),
    ):
        capsule = array.__dlpack__(max_version=version, dl_device=(CUDA, 1), copy=False)
        assert capsule_name(capsule) == name and device_of(capsule)[:] == [CUDA, 1]
        assert_identical(take(array, max_version=version), expected)
    assert take(array).flags.writeable and np.shares_memory(take(array), take(array))
    assert_identical(np.from_dlpack(array, device="cpu"), expected)
    for options in ({"dl_device": (CUDA, 0)}, {"dl_device": (1, 0), "copy": False}):
        with pytest.raises(BufferError):
            array.__dlpack__(**options)
    for stream in (-2, "1"):
        with pytest.raises(ValueError, match="stream"):
            array.__dlpack__(stream=stream)
    for misuse in (np.asarray, pickle.dumps):
        with pytest.raises(TypeError, match=r"\.numpy\(\)"):
            misuse(array)

    del array
    envs.step(ZEROS)
    with pytest.raises(vecenv.DeviceError):
        envs.step(ZEROS)
    del capsule  # which nobody took
    envs.step(ZEROS)


def test_a_copy_is_the_consumers_own_and_holds_no_buffer(cuda, synthetic):
    expected = run_on_host(synthetic, 6)
    before = cuda.double_live_objects()
    envs, stream = synthetic(device_buffers=2), new_stream(1)
    envs.reset(seed=0)
    copies = [take(envs.step(ZEROS)[0], copy=True, stream=stream) for _ in range(6)]
    read = [queue_read(copy, stream) for copy in copies]
    finish(stream)
    assert_identical(read, expected[1:])

    copies[-1][:] = 0
    assert_identical(envs.observations.numpy(), expected[-1])
    for copy, flags in ((True, 2), (None, 0)):
        capsule = envs.observations.__dlpack__(max_version=(1, 0), copy=copy)
        address = cuda_double.capsule_pointer(capsule, capsule_name(capsule))
        assert ctypes.c_uint64.from_address(address + 24).value == flags
    for function in (b"cudaMalloc", b"cudaMemcpyAsync", b"cudaEventRecord"):
        cuda.double_fail(function, 1, 2)
        with pytest.raises(vecenv.DeviceError, match=function.decode()):
            envs.observations.__dlpack__(copy=True)
    del copies, capsule
    envs.observations = None
    envs.close()
    assert cuda.double_live_objects() == before + 1  # the stream


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_actions_may_be_on_a_device_in_any_layout(cuda, make, max_version):
    space = spaces.Dict(grip=spaces.Discrete(9), move=spaces.Tuple([spaces.Box(0, 99, (3,))]))
    envs = make(lambda: Fixed(action_space=space), device="cuda:1")
    envs.reset()
    values = np.arange(48, dtype=np.float32).reshape(8, 6)
    views = [lambda a: a.reshape(16, 3)[5:9], lambda a: a[:3, :4].T, lambda a: a[::-2, 1::2]]
    for gpu, view in enumerate(views, 1):
        move = upload(values, gpu, view, max_version=max_version)
        envs.step({"grip": upload(np.arange(4), 1), "move": (move,)})
        actions = envs.get_attr("action")
        assert [action["grip"] for action in actions] == [0, 1, 2, 3]
        assert_identical(np.stack([action["move"][0] for action in actions]), view(values))
    with pytest.raises(TypeError, match="dtype"):
        envs.step({"grip": upload(np.zeros(4, complex), 1), "move": (move,)})
    envs.step(envs.action_space.sample())


def test_only_the_learner_gets_a_context_and_only_on_its_gpu(cuda, make):
    def use(envs):
        envs.reset()[0].numpy()
        kill_worker(envs, 0)
        return envs.step(ZEROS)[0].numpy()

    forked, clean = (
        make(Counter, context=own, num_workers=1, device="cuda:3") for own in ("fork", "forkserver")
    )
    for envs in (forked, clean):
        with concurrent.futures.ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(use, envs).result()
    assert forked.call("run", lambda: load().double_violation()) == (b"",) * 4
    supervisor = (
        Path(f"/proc/{clean.worker_pids[0]}/stat").read_text().rpartition(")")[2].split()[1]
    )
    for pid in (clean.worker_pids[0], supervisor):
        assert "libcuda" not in Path(f"/proc/{pid}/maps").read_text()
    with concurrent.futures.ThreadPoolExecutor(1) as fresh_thread:
        fresh_thread.submit(forked.close).result()
    assert cuda.double_contexts() == 1 << 3


def test_the_callers_current_gpu_is_kept_and_is_what_cuda_means(cuda, synthetic):
    cuda.cudaSetDevice(2)
    assert synthetic(device="cuda").reset()[0].__dlpack_device__() == (CUDA, 2)
    envs = synthetic()
    envs.reset()[0].numpy()
    envs.close()
    current = ctypes.c_int()
    cuda.cudaGetDevice(ctypes.byref(current))
    assert current.value == 2 and cuda.double_contexts() == 0b110


def test_a_forked_child_leaves_cuda_alone(cuda, synthetic):
    envs = synthetic()
    observations = envs.reset(seed=0)[0]
    if (child := os.fork()) == 0:
        refusals = 0
        for misuse in (observations.numpy, synthetic):
            try:
                misuse()
            except vecenv.DeviceError as error:
                refusals += "forked child" in str(error)
        envs.close()
        del observations, misuse
        envs.__dict__.clear()
        gc.collect()
        os._exit(refusals + 10 * len(cuda.double_violation()[:1]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    assert_identical(observations.numpy(), run_on_host(synthetic, 0)[0])


def test_a_bad_index_and_too_little_memory_are_said_with_numbers(cuda, synthetic, monkeypatch):
    before = cuda.double_live_objects()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    with pytest.raises(vecenv.DeviceError, match=r'no cuda:4: CUDA sees 4 GPUs.*"4,5,6,7"') as info:
        synthetic(device="cuda:4")
    assert type(pickle.loads(pickle.dumps(info.value))) is vecenv.DeviceError

    cuda.double_set_memory(6 << 20)
    cuda.cudaSetDevice(1)
    cuda.cudaMalloc(ctypes.byref(theirs := ctypes.c_void_p()), ctypes.c_size_t(3 << 20))
    for buffers in (4, 7):
        message = f"{buffers} buffers of 1.0 MiB need {buffers}.0 MiB, and 3.0 MiB of its 6.0 MiB"
        with pytest.raises(vecenv.DeviceError, match=re.escape(message)):
            synthetic(obs_size=1 << 16, device_buffers=buffers)
    cuda.cudaFree(theirs)
    cuda.double_fail(b"cudaSetDevice", 1, 2)
    with pytest.raises(vecenv.DeviceError, match="even for a context"):
        synthetic()
    cuda.double_fail(b"cudaHostAlloc", 1, 2)
    with pytest.raises(vecenv.MemoryBudgetError, match="could not pin"):
        synthetic()
    assert cuda.double_live_objects() == before


def test_a_failed_copy_is_raised_and_no_step_is_skipped_in_silence(cuda, synthetic):
    expected = run_on_host(synthetic, 1)
    envs = synthetic()
    envs.reset(seed=0)
    envs.send(ZEROS)
    cuda.double_fail(b"cudaMemcpyAsync", 1, 700)
    with pytest.raises(vecenv.DeviceError, match=r"cudaMemcpyAsync failed on cuda:1: .*error 700"):
        envs.recv()
    assert_identical(envs.recv()[0].numpy(), expected[1])
    cuda.double_fail(b"cudaMemcpyAsync", 1, 700)
    with pytest.raises(vecenv.DeviceError):
        envs.step(ZEROS)
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(ZEROS)
    assert_identical(envs.reset(seed=0)[0].numpy(), expected[0])

    envs.step(ZEROS)
    cuda.double_fail(b"cudaEventSynchronize", 1, 700)
    for _ in range(2):
        with pytest.raises(vecenv.DeviceError, match="cudaEventSynchronize"):
            envs.step(ZEROS)


BROKEN_CONTEXT = """
import numpy as np, pytest, support, vecenv
from support import cuda_double
cuda = cuda_double.load()
envs = vecenv.make_vec("native/Synthetic-v0", 4, device="cuda:1")
rollout, pids = vecenv.Rollout(envs, 9), envs.worker_pids
kept = rollout.reset(seed=0)[0]
rollout.step(support.ZEROS)
cuda.double_stick(700)
for call in (lambda: rollout.step(support.ZEROS), envs.reset, kept.numpy):
    with pytest.raises(vecenv.DeviceError, match="error 700"):
        call()
with pytest.raises(vecenv.DeviceError, match="error 700"):
    next(rollout.minibatches())
envs.close()
print(len(rollout), rollout.observations[1].any(), all(map(support.is_gone, pids)))
"""


def test_after_a_sticky_error_calls_raise_and_the_process_ends_cleanly():
    variables = {**os.environ, "PYTHONPATH": f"{ROOT}/python:{TESTS}"}
    command = [sys.executable, "-c", BROKEN_CONTEXT]
    outcome = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert (outcome.stderr, outcome.stdout, outcome.returncode) == ("", "1 True True\n", 0)


@pytest.mark.parametrize("device", ["gpu", "cuda:-1", "cuda:x", 1, "cuda:1 "])
def test_a_device_that_is_none_of_ours(make, device):
    with pytest.raises(ValueError, match="`device` must be"):
        make(Counter, device=device)


def test_the_cpu_is_the_same_as_no_device(make):
    assert type(make(Counter, device="cpu").reset()[0]) is np.ndarray
    with pytest.raises(ValueError, match="device_buffers"):
        make(Counter, device="cuda", device_buffers=1)
