"""Large batches are lent, not copied, and no caller can tell but by the speed."""

import gc
import os
import random
import threading
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

from support import ZEROS, kill_worker, run_script

SHAPE = (4, 84, 121)


class Frames(gymnasium.Env):
    """Each byte of a frame is the number of steps taken."""

    observation_space = spaces.Box(0, 255, SHAPE, np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.frame(), {}

    def step(self, action):
        self.steps += 1
        return self.frame(), 0.0, False, False, {}

    def frame(self):
        return np.full(SHAPE, self.steps % 256, np.uint8)


class Labelled(Frames):
    observation_space = spaces.Dict(image=Frames.observation_space, steps=spaces.Discrete(999))

    def frame(self):
        return {"image": super().frame(), "steps": self.steps}


def is_lent(array):
    return not array.flags.owndata


def holds(array, steps):
    return bool((np.asarray(array) == steps % 256).all())


def test_the_usual_loop_copies_nothing_even_if_one_batch_is_kept(make):
    envs = make(Frames)
    first, _ = envs.reset()
    for steps in range(1, 20):
        observations = envs.step(ZEROS)[0]
        assert is_lent(observations) and holds(observations, steps) and holds(first, 0)
    assert type(observations) is np.ndarray and observations.flags.carray


@pytest.mark.parametrize("num_workers", [None, 1])
def test_what_is_kept_never_changes_and_outlives_the_pool(make, num_workers):
    envs = make(Frames, num_workers=num_workers)
    envs.reset()
    views = [
        lambda a: a,
        lambda a: a[3, ::2].T,
        memoryview,
        lambda a: np.frombuffer(a[1], np.uint8),
    ]
    draws, kept, lent = random.Random(0), [], 0
    for steps in range(1, 200):
        if steps % 7 == 0:
            # The envs' last rows are then in different slots.
            parts = [envs.step(ZEROS[:2], ids)[0] for ids in ([0, 3], [2, 1])]
            observations = np.concatenate(parts)
        else:
            observations = envs.step(ZEROS)[0]
        if steps % 90 == 0:
            kill_worker(envs, 1)
        lent += is_lent(observations)
        kept.append((draws.choice(views)(observations), steps))
        assert all(holds(*each) for each in kept)
        kept = [each for each in kept if draws.random() < 0.7 or steps > 195]
    assert 50 < lent < 170
    envs.close()
    gc.collect()
    assert len(kept) >= 4 and all(holds(*each) for each in kept)


def test_the_callers_writes_reach_no_later_batch(make):
    envs = make(Frames, replay=False)
    envs.reset()
    observations = envs.step(ZEROS)[0]
    assert is_lent(observations)
    observations[:] = 99
    after_reset, _ = envs.reset(options={"reset_mask": np.arange(4) == 0})
    assert holds(after_reset[0], 0) and holds(after_reset[1:], 1)
    after_reset[:] = 99
    kill_worker(envs, 2)
    after_kill, _, _, truncated, _ = envs.step(ZEROS)
    assert truncated[2] and holds(after_kill[2], 1)
    assert holds(observations, 99) and holds(after_reset, 99)
    del observations, after_reset, after_kill
    envs.reset()
    kinds = []
    for steps in range(1, 700):
        observations = envs.step(ZEROS)[0]
        assert holds(observations, steps)
        observations[steps % 4, 1, 2, 3] = ~observations[0, 0, 0, 0]
        kinds.append(is_lent(observations))
    # Writing makes a view dearer than a copy, so one is tried only now and then.
    assert 0 < sum(kinds[10:]) < 20


def test_a_forked_child_keeps_its_batch_while_the_slot_is_used_again(make):
    envs = make(Frames)
    envs.reset()
    observations = envs.step(ZEROS)[0]
    observations[0] = 77
    assert is_lent(observations)
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.read(reader, 1)
            is_whole = holds(observations[0], 77) and holds(observations[1:], 1)
            del observations, envs.observations
            os._exit(0 if is_whole else 1)
        finally:
            os._exit(2)
    del observations
    for _ in range(6):
        envs.step(ZEROS)
    envs.close()
    del envs.observations
    os.write(writer, b"x")
    assert os.waitpid(child, 0)[1] == 0
    os.close(reader)
    os.close(writer)


def test_only_large_columns_are_lent(make):
    envs = make(Labelled)
    envs.reset()
    counts = []
    for _ in range(10):
        observations = envs.step(ZEROS)[0]
        assert is_lent(observations["image"]) and not is_lent(observations["steps"])
        counts.append(observations["steps"])
    assert [count[0] for count in counts] == list(range(1, 11))


def test_another_thread_may_drop_batches(make):
    envs = make(Frames)
    envs.reset()
    outcomes, threads = [], []
    for steps in range(1, 100):
        batch = [envs.step(ZEROS)[0], steps]
        threads.append(
            threading.Thread(target=lambda b=batch: outcomes.append(holds(b.pop(0), b[0])))
        )
        threads[-1].start()
    for thread in threads:
        thread.join()
    assert outcomes == [True] * 99


def test_after_close_only_the_batches_that_are_kept_take_memory(make):
    envs = make(Frames)
    envs.reset()
    batches = [envs.step(ZEROS)[0] for _ in range(3)]
    assert all(map(is_lent, batches))
    supervisor = psutil.Process(envs.worker_pids[0]).ppid()
    files = Path(f"/proc/{supervisor}/fd").iterdir()
    with next(f for f in files if "memfd:vecenv " in os.readlink(f)).open("rb") as segment:

        def taken():
            return os.fstat(segment.fileno()).st_blocks * 512 / batches[0].nbytes

        sizes = [taken()]
        envs.close()
        sizes.append(taken())
        del batches[:2]
        sizes.append(taken())
    assert sizes[0] - sizes[1] >= 2 and sizes[1] - sizes[2] >= 2 and holds(batches[0], 3)


def test_the_last_array_takes_the_segment_with_it():
    output = run_script("""
        import vecenv
        from learner.test_views import ZEROS, Frames

        def mapped():
            return "memfd:vecenv" in open("/proc/self/maps").read()

        envs = vecenv.AsyncVectorEnv([Frames] * 4, context="fork")
        envs.reset()
        row = envs.step(ZEROS)[0][2]
        envs.close()
        del envs
        print(mapped(), row.min(), row.max())
        del row
        print(mapped())
    """)
    assert output.split() == ["True", "1", "1", "False"]


def test_a_learner_that_locks_its_memory_gets_right_batches():
    output = run_script("""
        import ctypes
        import vecenv
        from learner.test_views import ZEROS, Frames, holds

        envs = vecenv.AsyncVectorEnv([Frames] * 4, context="fork")
        observations, _ = envs.reset()
        address, size = ctypes.c_void_p(observations.ctypes.data), ctypes.c_size_t(8192)
        print(ctypes.CDLL(None).mlock(address, size))
        del observations
        print(all(holds(envs.step(ZEROS)[0], steps) for steps in range(1, 600)))
    """)
    assert output.split() == ["0", "True"]
