"""What closing lets finish: the work in hand, and the processes that envs started."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import Counter, forever, is_gone, leak_a_mib, wait_until
from support.servers import as_served
from vecenv._learner import faults

pytestmark = pytest.mark.filterwarnings("ignore:Closing while")

# Far above the short grace of 3 s, and far below the long one of 60 s.
SOON = 30


def saver():
    def save():
        time.sleep(4)  # the work, which outlasts the short grace
        Path("saved").touch()

    return Counter(poke=save, step=save, close=Path("closed").touch)


def seconds_to_close(envs, **options):
    began = time.monotonic()
    envs.close(**options)
    return time.monotonic() - began


@pytest.mark.parametrize(
    "begin",
    [
        lambda envs: envs.call_async("poke"),
        lambda envs: envs.step_async([0]),
        lambda envs: envs.send([0]),
    ],
    ids=["call", "step", "send"],
)
def test_work_in_hand_gets_the_long_grace(make, begin):
    envs = make([saver])
    envs.reset()
    begin(envs)
    envs.close()
    assert Path("saved").exists() and Path("closed").exists()


@pytest.mark.parametrize("is_overdue", [False, True])
def test_work_in_hand_behind_a_server(serve, connect, is_overdue):
    def poke():
        Path("began").touch()
        time.sleep(600 if is_overdue else 4)
        Path("saved").touch()

    envs = connect(serve(as_served([lambda: Counter(poke=poke)]), "--allow-call", "poke"), 1)
    envs.call_async("poke")
    if is_overdue:
        wait_until(Path("began").exists)
        with pytest.raises(multiprocessing.TimeoutError):
            envs.call_wait(0.01)
    assert seconds_to_close(envs) < SOON and Path("saved").exists() != is_overdue


@pytest.mark.parametrize("why", ["step_wait", "recv", "discarded", "deadline"])
def test_overdue_work_gets_the_short_grace(make, why):
    envs = make([lambda: Counter(step=forever)], step_timeout=2 if why == "deadline" else None)
    envs.reset()
    (envs.send if why == "recv" else envs.step_async)([0])
    wait_until(Path("blocked").exists)
    if why != "deadline":
        with pytest.raises(multiprocessing.TimeoutError):
            (envs.recv if why == "recv" else envs.step_wait)(0.01)
    if why == "discarded":
        envs.reset_async()
    assert seconds_to_close(envs) < SOON


ENCODER = """
import os, sys, time
sys.stdin.read()
{work}
open(f"video {{os.getpid()}}", "w").close()
"""
SLEEPS = "time.sleep(1)"
COMPUTES = "end = time.monotonic() + 4\nwhile time.monotonic() < end: pass"


class Recorder(Counter):
    def __init__(self, source, own_session=False, **hooks):
        super().__init__(5, **hooks)
        command = [sys.executable, "-c", source]
        self.child = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=own_session)
        self.child_pid = self.child.pid

    def close(self):
        self.child.stdin.close()


@pytest.mark.parametrize(
    ("work", "own_session"),
    [(SLEEPS, False), (SLEEPS, True), (COMPUTES, False)],
    ids=["sleeps", "own session", "computes"],
)
def test_a_child_gets_time_to_end(make, work, own_session):
    envs = make([lambda: Recorder(ENCODER.format(work=work), own_session)])
    (pid,) = envs.get_attr("child_pid")
    envs.close()
    assert Path(f"video {pid}").exists() and is_gone(pid)


def test_a_recycled_workers_child_ends_before_its_replacement_starts(make):
    def start():
        with open("videos at each start", "a") as file:
            print(len(list(Path().glob("video *"))), file=file)

    def factory():
        return Recorder(ENCODER.format(work=SLEEPS), start=start, step=leak_a_mib)

    envs = make([factory], memory_limit="150MiB")
    envs.reset()
    first = envs.worker_pids
    wait_until(lambda: envs.step([0]) and envs.worker_pids != first)
    envs.step([0])
    assert Path("videos at each start").read_text().split()[:2] == ["0", "1"]


STUBBORN = """
import signal, time
signal.signal(signal.SIGTERM, lambda *_: open("terminated", "w").close())
open("ready", "w").close()
time.sleep(600)
"""


def test_a_child_that_never_ends_gets_sigterm_and_then_sigkill(make):
    envs = make([lambda: Recorder(STUBBORN)])
    (pid,) = envs.get_attr("child_pid")
    wait_until(Path("ready").exists)
    assert seconds_to_close(envs) < SOON and Path("terminated").exists() and is_gone(pid)


def test_terminate_gives_a_child_no_time(make):
    envs = make([lambda: Recorder(STUBBORN)])
    (pid,) = envs.get_attr("child_pid")
    wait_until(Path("ready").exists)
    envs.close(terminate=True)
    assert is_gone(pid) and not Path("terminated").exists()


def test_with_no_children_nothing_is_waited_for(make, context):
    assert seconds_to_close(make(Counter, 2, context=context)) < 2.5


def test_a_worker_that_died_just_before_still_closes_its_env(make, monkeypatch):
    monkeypatch.setattr(faults, "_FRESH_SECONDS", 60)
    envs = make(lambda: Counter(close=Path("closed").touch), 1)
    envs.reset()
    envs.step([0])
    os.kill(pid := envs.worker_pids[0], 9)
    wait_until(lambda: envs.worker_pids[0] != pid)
    envs.close()
    assert Path("closed").exists()
