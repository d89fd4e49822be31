"""An operation with no deadline that takes far too long is logged, and left alone."""

import ctypes
import logging
import os
import re
import signal
import threading
from pathlib import Path

import psutil
import pytest

from support import (
    ZEROS,
    Counter,
    be_killed,
    block_until,
    counters,
    once,
    run_script,
    segfault,
    wait_until,
)


@pytest.fixture
def heard():
    """The stalls that were logged. The file "go" appears with the third of those that are stuck."""

    class Listener(logging.Handler):
        def emit(self, record):
            if "stuck_" in record.getMessage():
                messages.append(record.getMessage())
            if len(messages) == 3:
                Path("go").touch()

    messages, listener = [], Listener()
    logging.getLogger("vecenv").addHandler(listener)
    yield messages
    logging.getLogger("vecenv").removeHandler(listener)


def stuck_spinning():
    while not os.path.exists("go"):
        sum(range(10**6))


def stuck_asleep():
    # A signal would end this sleep early, and nothing in Python would try it again.
    while not os.path.exists("go"):
        assert ctypes.CDLL(None).usleep(900_000) == 0


@pytest.mark.parametrize("deed", [stuck_spinning, stuck_asleep])
def test_a_stuck_step(make, heard, deed):
    envs = make(counters(step=deed), num_workers=2, stall_warning=0.3)
    envs.reset()
    pids = envs.worker_pids
    assert envs.step(ZEROS)[1].all() and envs.faults == [] and envs.worker_pids == pids
    pattern = (
        rf"worker 1 \(pid {pids[2]}, envs 2 to 3\) .* ([\d.]+) s in step 1, at env 2, using (\d+)%"
    )
    facts = [[float(n) for n in re.match(pattern, message).groups()] for message in heard]
    assert facts[1][0] >= 0.6 and facts[2][0] >= 1.2
    assert (facts[2][1] > 5) == (deed is stuck_spinning)
    assert all(message.count(deed.__name__) == 1 for message in heard)


@pytest.mark.long
def test_asking_for_the_stack_disturbs_no_thread_and_no_system_call(make, heard):
    def dive(depth):
        return dive(depth - 1) + 1 if depth else 0

    def churn():
        while True:
            dive(900)

    def stuck_polling():
        for _ in range(100):
            sum(range(1000))
            assert ctypes.CDLL(None).usleep(50) == 0

    start = threading.Thread(target=churn, daemon=True).start
    envs = make(lambda: Counter(10**6, start=start, step=stuck_polling), 1, stall_warning=0.01)
    envs.reset()
    wait_until(lambda: envs.step([0]) and len(heard) > 50)
    assert envs.faults == []


def test_a_death_while_the_stack_is_awaited(make):
    def stuck():
        # The copy of the worker that should write its stack pauses instead.
        ctypes.CDLL(None).signal(signal.SIGRTMAX - 2, ctypes.CDLL(None).pause)
        wait_until(psutil.Process().children)
        be_killed()

    envs = make(counters(step=once("stuck", stuck)), stall_warning=0.2)
    envs.reset()
    assert envs.step(ZEROS)[4]["fault"][2].recovery == "replayed"


def test_a_start_that_never_ends_names_the_workers(make, heard):
    make([Counter, lambda: Counter(start=stuck_asleep)] * 2, stall_warning=0.3)
    assert "while starting" in heard[2] and "Workers that are not ready: 1, 3." in heard[2]


def test_a_later_crash_has_only_its_own_stack(make, heard):
    envs = make(counters(poke=stuck_spinning, step=segfault), stall_warning=0.5, replay=False)
    envs.reset()
    envs.call("poke")
    stack = envs.step(ZEROS)[4]["fault"][2].stack
    assert "in a call" in heard[0] and "segfault" in stack and "stuck_" not in stack


def test_a_deadline_or_none_turns_the_warning_off(make, caplog):
    factories = counters(step=lambda: block_until("go"))
    quiet = [
        make(factories, step_timeout=100, stall_warning=0.1),
        make(factories, stall_warning=None),
    ]
    loud = make([lambda: Counter(step=lambda: block_until("go"))], stall_warning=1)
    for envs in (*quiet, loud):
        envs.reset()
        envs.step_async([0] * envs.num_envs)
    wait_until(lambda: loud.faults or "env 0) has been busy for 1" in caplog.text)
    Path("go").touch()
    for envs in (*quiet, loud):
        envs.step_wait()
    assert not re.search(r"env 2\) has been busy .* in step", caplog.text)


def test_an_event_loop_whose_thread_stayed_in_the_learner():
    Path("service.py").write_text(
        "import asyncio, threading\n"
        "loop = asyncio.new_event_loop()\n"
        "threading.Thread(target=loop.run_forever, name='service-loop', daemon=True).start()\n"
        "def ask():\n"
        "    asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()\n"
    )
    stall, fault, cured = run_script("""
        import logging, re, service, vecenv
        from support import Counter, wait_until
        factories = [lambda: Counter(reset=service.ask)]
        heard = []
        logging.getLogger("vecenv").addFilter(lambda record: heard.append(record.getMessage()))
        envs = vecenv.AsyncVectorEnv(factories, context="fork", stall_warning=0.2)
        envs.reset_async()
        stalls = wait_until(lambda: envs.faults or [text for text in heard if "in ask" in text])
        print(stalls[0].split("\\n")[0])
        envs.close(terminate=True)
        try:
            vecenv.AsyncVectorEnv(
                factories, context="fork", reset_timeout=0.2, on_fault="raise"
            ).reset()
        except vecenv.WorkerTimeoutError as error:
            print(str(error).split("\\n")[0])
        advised = re.search('context="(.*?)"', heard[0])[1]
        print(len(vecenv.AsyncVectorEnv(factories, context=advised).reset()[0]))
    """).splitlines()
    for message in (stall, fault):
        assert "fork of the learner" in message and "thread 'service-loop'" in message
    assert cured == "1"
