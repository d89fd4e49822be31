"""`make test-gvisor` runs these inside gVisor, whose /proc only imitates Linux's."""

import mmap
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import vecenv
from support import Counter, forever, kill_worker, once
from vecenv._cli.doctor import machine

MIB = 1 << 20
HOARD = []


@pytest.fixture
def make(tmp_path, monkeypatch):
    assert machine.inspect().proc_is_emulated, "run `make test-gvisor`"
    monkeypatch.chdir(tmp_path)
    pools = []

    def make(*hooks, **options):
        factories = [lambda own=own: Counter(**own) for own in hooks]
        pools.append(vecenv.AsyncVectorEnv(factories, context="fork", **options))
        pools[-1].reset(seed=0)
        return pools[-1]

    yield make
    for envs in pools:
        envs.close()


def test_a_killed_worker_comes_back_exactly(make):
    envs = make({}, {})
    for _ in range(3):
        observations = envs.step([0, 0])[0]
        fault = kill_worker(envs, 0)
        assert (fault.recovery, fault.exact) == ("replayed", True)
    np.testing.assert_array_equal(observations[0, 1], observations[1, 1])


def test_mapped_files_do_not_count_but_a_leak_does(make):
    def read():
        with open("data", "wb+") as file:
            file.truncate(80 * MIB)
            HOARD.append(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
        assert not any(HOARD[0][:: mmap.PAGESIZE])
        time.sleep(1)  # many looks

    def leak():
        HOARD.append(b"x" * 80 * MIB)
        forever()

    envs = make({"step": once("read", read), "poke": once("leaked", leak)}, memory_limit=50 * MIB)
    envs.step([0])
    assert not envs.faults
    envs.call("poke")
    assert [(type(own), own.phase) for own in envs.faults] == [(vecenv.WorkerOOMError, "call")]


def test_an_env_that_polls_or_waits_for_its_child_is_not_deadlocked(make):
    def poll():
        for _ in range(15):
            time.sleep(0.2)

    def wait_for_child():
        spin = "import time\nend = time.time() + 3\nwhile time.time() < end: pass"
        subprocess.check_call([sys.executable, "-c", spin])

    envs = make({"step": poll}, {"step": wait_for_child}, idle_timeout=0.5)
    envs.step([0, 0])
    assert not envs.faults


def test_a_fault_is_not_given_the_stack_of_the_last(make):
    def crash():
        os.kill(os.getpid(), signal.SIGSEGV)

    envs = make({"step": once("crashed", crash)})
    envs.step([0])
    assert "in crash" in envs.faults[0].stack
    assert not kill_worker(envs, 0).stack


def test_the_doctor_says_what_cannot_be_seen():
    finding = machine.check(machine.inspect())["oom_group"]
    assert finding.status == "unknown" and "step_timeout" in finding.advice
