"""memory_limit and the check at the start. Real OOM kills are in tests/oom."""

import mmap
import os
import subprocess
import sys
import time

import gymnasium
import numpy as np
import psutil
import pytest

import vecenv
from support import (
    ZEROS,
    Counter,
    Curriculum,
    assert_same_step,
    counters,
    forever,
    fresh_memory,
    kill_worker,
    leak_a_mib,
    once,
    step_both,
    threaded,
    wait_until,
)
from vecenv._common.arguments import size

MIB = 1 << 20
HOARD = []


class Leak(gymnasium.Wrapper):
    vecenv_complete = True
    vecenv_exclude = ("kept",)

    def __init__(self, env, size=MIB):
        super().__init__(env)
        self.size, self.kept = size, []

    def step(self, action):
        self.kept.append(fresh_memory(self.size))
        return super().step(action)


class CompleteCurriculum(Curriculum):
    vecenv_complete = True


def recycles(caplog):
    return [record for record in caplog.records if "was recycled" in record.message]


@pytest.mark.mostly_long
@pytest.mark.parametrize("num_workers", [None, 1])
def test_an_env_that_keeps_1_mb_a_step_is_recycled(make, caplog, mode, num_workers):
    options = {"num_envs": 3, "autoreset_mode": mode, "num_workers": num_workers}
    leaky = make(
        lambda: Leak(CompleteCurriculum()), memory_limit="150MiB", max_restarts=0, **options
    )
    calm = make(Curriculum, **options)
    assert_same_step(leaky.reset(seed=0), calm.reset(seed=0))
    for _ in range(400):
        step_both(leaky, calm)
    assert leaky.faults == [] and len(recycles(caplog)) >= 4


def test_recycling_an_env_that_is_not_known_to_be_complete_is_a_fault(make, caplog):
    leaky = make(lambda: Leak(Curriculum()), 1, memory_limit="150MiB", max_restarts=0)
    calm = make(Curriculum, 1)
    assert_same_step(leaky.reset(seed=0), calm.reset(seed=0))
    while len(leaky.faults) < 2:
        step_both(leaky, calm)
    assert {(type(own), own.recovery, own.exact, own.source) for own in leaky.faults} == {
        (vecenv.WorkerOOMError, "replayed", False, "checkpoint")
    }
    assert "vecenv_complete" in str(leaky.faults[0]) and "no episode was lost" not in caplog.text


def test_a_leak_brings_checkpoints_that_time_would_not(make):
    class SlowToSave(Counter):
        vecenv_complete = True

        def vecenv_save(self):
            time.sleep(0.2)

        def vecenv_restore(self, state):
            pass

    envs = make(threaded(lambda: SlowToSave(5, step=leak_a_mib)), 1, memory_check=False)
    envs.reset()
    for _ in range(4 * 6 + 2):
        envs.step([0])
    fault = kill_worker(envs, 0)
    assert (fault.recovery, fault.steps_compared) == ("replayed", 2)


def test_recycling_closes_the_env_and_needs_no_replay(make, caplog, context):
    class Robot(Counter):
        vecenv_replay = False
        vecenv_complete = True

    def note_close():
        open(f"closed {os.getpid()}", "w").close()

    envs = make(lambda: Leak(Robot(5, close=note_close)), 1, memory_limit="200m", context=context)
    envs.reset()
    first = envs.worker_pids[0]
    ends = np.array([envs.step([0])[2:4] for _ in range(600)]).sum(axis=(0, 2))
    assert ends.tolist() == [100, 0] and envs.get_attr("resets") == (101,)
    assert envs.faults == [] and recycles(caplog) and os.path.exists(f"closed {first}")


def test_a_sibling_that_recycling_costs_its_episode_is_a_fault(make):
    class Robot(Counter):
        vecenv_replay = False

    envs = make(
        [lambda: Leak(Counter(5)), lambda: Robot(10**6)], num_workers=1, memory_limit="100m"
    )
    envs.reset()
    *_, truncated, infos = wait_until(lambda: "fault" in (step := envs.step([0, 0]))[4] and step)
    assert truncated.tolist() == [False, True] and type(infos["fault"][1]) is vecenv.WorkerOOMError


def test_a_worker_over_its_limit_is_killed_and_replayed(make):
    def hoard():
        HOARD.append(np.ones(200 * MIB, np.uint8))
        forever()

    envs = make(counters(step2=once("hoarded", hoard)), memory_limit="100MiB")
    envs.reset()
    envs.step(ZEROS)
    observations, _, _, truncated, infos = envs.step(ZEROS)
    fault = infos["fault"][2]
    assert type(fault) is vecenv.WorkerOOMError and fault.recovery == "replayed"
    assert "passed its memory_limit" in str(fault) and "memory_limit is 100.0 MiB" in str(fault)
    assert (observations[:, 1] == 2).all() and not truncated.any()


def test_an_episode_that_outgrows_the_limit_is_truncated(make):
    envs = make(lambda: Leak(Counter(10**6, step=lambda: time.sleep(0.002))), 1, memory_limit="80m")
    envs.reset()
    wait_until(lambda: envs.step([0])[3][0])
    assert {type(fault) for fault in envs.faults} == {vecenv.WorkerOOMError}
    assert envs.step([0])[0][0, 1] == 0


@pytest.mark.parametrize("is_fork", [False, True])
def test_children_count(make, is_fork):
    def start_child():
        if not is_fork:
            subprocess.run(
                [sys.executable, "-c", "import signal; x = b'x' * 2**28; signal.pause()"]
            )
        HOARD.append(np.ones(70 * MIB, np.uint8))
        if os.fork() == 0:
            HOARD.append(np.ones(70 * MIB, np.uint8))
        forever()

    envs = make(counters(step=once("started", start_child)), memory_limit="120MiB")
    envs.reset()
    assert type(envs.step(ZEROS)[4]["fault"][2]) is vecenv.WorkerOOMError


def test_pages_of_the_learner_and_of_files_do_not_count(make, caplog):
    dataset = np.ones(300 * MIB, np.uint8)
    with open("data", "wb+") as file:
        file.write(dataset[: 200 * MIB])
        file.flush()
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)

    def read():
        return int(dataset[::4096].sum()) + int(mapped[::4096].sum())

    def copy():
        dataset[::4096] = 2
        forever()

    envs = make(counters(0, 2, step=read, poke=once("copied", copy)), memory_limit="100MiB")
    envs.reset()
    for _ in range(30):
        envs.step(ZEROS)
    envs.call("poke")
    assert [fault.phase for fault in envs.faults] == ["call"] and not recycles(caplog)


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize("pieces", [1, 100])
def test_a_data_set_in_a_closure_is_never_copied(make, pieces):
    dataset = [np.ones(200 * MIB // pieces, np.uint8) for _ in range(pieces)]
    envs = make(counters(0, 2, step=lambda: len(dataset)))
    envs.reset()
    envs.state_dict()
    holder, other = map(peak_bytes, envs.worker_pids[:2])
    assert holder - other < 50 * MIB


def test_a_child_of_vfork_does_not_count_twice(make):
    def spawn_slowly():
        HOARD.append(fresh_memory(100 * MIB))
        # The child waits to open the pipe, and does so in its parent's memory.
        opening = [(os.POSIX_SPAWN_OPEN, 0, "pipe", os.O_RDONLY, 0)]
        os.waitpid(os.posix_spawnp("true", ["true"], {}, file_actions=opening), 0)

    os.mkfifo("pipe")
    envs = make(counters(0, poke=spawn_slowly), memory_limit="180MiB")
    envs.reset()
    worker = psutil.Process(envs.worker_pids[0])
    envs.call_async("poke")
    try:
        wait_until(lambda: worker.children() and peak_bytes(worker.pid) > 100 * MIB)
        wait_until(lambda: envs.stats().workers[0].private_bytes > 90 * MIB)
        assert envs.stats().workers[0].private_bytes < 150 * MIB
    finally:
        writer = os.open("pipe", os.O_RDWR)
    envs.call_wait()
    os.close(writer)
    assert not envs.faults


def test_a_limit_below_what_a_worker_needs_fails_the_start(make):
    def hoard():
        HOARD.append(np.ones(100 * MIB, np.uint8))
        forever()

    with pytest.raises(vecenv.WorkerOOMError, match="passed its memory_limit while starting"):
        make(counters(start=hoard), memory_limit="50MiB")


@pytest.mark.parametrize("num_workers", [2, 2000])
def test_envs_that_will_not_fit_are_refused_before_they_are_built(num_workers):
    def factory():
        with open("built", "a") as file:
            file.write("x")
        if os.path.getsize("built") > 100:
            raise AssertionError("it was not refused")
        HOARD.append(np.ones(10 * MIB, np.uint8))
        time.sleep(0.005)
        return Counter()

    with pytest.raises(vecenv.MemoryBudgetError, match=r"About \d+ would fit.*memory_check"):
        vecenv.AsyncVectorEnv([factory] * 100_000, num_workers=num_workers, context="fork")


@pytest.mark.long
def test_one_large_env_does_not_speak_for_the_rest(make):
    share = psutil.virtual_memory().total // 100
    large = [lambda: Counter(start=lambda: HOARD.append(np.ones(share, np.uint8)))]
    make(large + [Counter] * 119).reset()


def test_a_cache_that_loads_once_is_no_leak(make, caplog):
    def load():
        HOARD.append(np.ones(80 * MIB, np.uint8))

    envs = make(lambda: Counter(2, reset4=load), 1, memory_limit="200MiB")
    envs.reset()
    for _ in range(300):
        envs.step([0])
    assert not recycles(caplog)


def test_steps_before_a_recycling_count_towards_the_restart_budget(closing, caplog):
    options = {"failure": "leak", "fail_times": -1, "episode_length": 10**6, "step_cost": 0.002}
    envs = vecenv.make_vec("native/Synthetic-v0", memory_limit="80m", max_restarts=1, **options)
    closing(envs).reset()
    for _ in range(3):
        kill_worker(envs, 0)
        for _ in range(150):
            envs.step([0])
    assert len(envs.faults) == 3 and len(recycles(caplog)) >= 3


def test_factories_may_wait_for_each_other(make):
    def meet():
        open(f"here {os.getpid()}", "w").close()
        wait_until(lambda: len(os.listdir()) == 2)

    make(lambda: Counter(start=meet), 2).reset()


def test_sizes():
    for text in (2**31, 2.0**31, "2GiB", "2g", " 2 Gi", "2048m", "2147483648", ".001953125 TiB"):
        assert size("x", text) == 2**31
    assert size("x", "2 GB") == 2 * 10**9
    for bad in (0, -1, True, "", "2 gigs", "g", "1e3", float("nan"), float("inf"), [1]):
        with pytest.raises(ValueError, match="`x` must be a positive number of bytes"):
            size("x", bad)
