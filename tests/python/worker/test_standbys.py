"""Standbys: where they work, that an env does not notice them, and that none is left behind."""

import fcntl
import os
import random
import signal
import time
from pathlib import Path

import psutil
import pytest

from support import (
    Levels,
    assert_twins,
    is_gone,
    kill_worker,
    run,
    standby_of,
    standbys_of,
    start_script,
    wait_until,
)
from support.hiding_places import PLACES


def slow_levels():
    """Renewals are paced by the time that envs spend in their steps."""
    return Levels(effect=lambda _: time.sleep(0.002))


def hidden_levels():
    return Levels(PLACES["module"]())


@pytest.mark.parametrize("num_workers", [None, 1])
def test_under_every_context_packed_or_not(make, context, num_workers):
    disturbed, calm = (
        make(hidden_levels, 3, context=context, num_workers=num_workers) for _ in range(2)
    )
    disturbed.reset(seed=0), calm.reset(seed=0)
    for _ in range(3):
        assert_twins(disturbed, calm, 14)
        fault = kill_worker(disturbed, 1)
        assert (fault.source, fault.exact) == ("standby", True)
    assert_twins(disturbed, calm, 20)


def test_behind_a_server(serve, connect):
    server = serve(f"{__name__}:hidden_levels")
    disturbed, calm = connect(server, 2), connect(server, 2)
    disturbed.reset(seed=0), calm.reset(seed=0)
    for _ in range(3):
        assert_twins(disturbed, calm, 14)
        fault = kill_worker(disturbed, 1)
        assert (fault.source, fault.exact) == ("standby", True)
    assert_twins(disturbed, calm, 20)


def test_a_standby_is_renewed_and_the_old_one_ends(make):
    envs = make(slow_levels, 1)
    envs.reset()
    first = standby_of(envs)
    wait_until(lambda: run(envs, 100) and is_gone(first))
    assert standby_of(envs) != first


def test_one_that_was_killed_is_no_fault_and_is_replaced(make):
    envs = make(slow_levels, 1)
    envs.reset()
    os.kill(first := standby_of(envs), signal.SIGKILL)
    wait_until(lambda: run(envs, 100) and set(standbys_of(envs)) - {first})
    assert envs.faults == [] and kill_worker(envs, 0).source == "standby"


def test_one_that_was_stopped_or_signalled_still_takes_over(make):
    envs = make(Levels, 1)
    envs.reset()
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGSTOP):
        os.kill(standby_of(envs), number)
    assert kill_worker(envs, 0).source == "standby" and run(envs, 5) == 5
    assert len(envs.faults) == 1


def test_there_is_none_without_replay(make):
    envs = make(Levels, 1, replay=False)
    envs.reset()
    run(envs, 10)
    assert len(psutil.Process(envs.worker_pids[0]).parent().children()) == 1


def test_the_env_sees_no_child_no_signal_and_no_fork_handler(make):
    seen = []

    def factory():
        signal.signal(signal.SIGCHLD, lambda *_: seen.append("SIGCHLD"))
        os.register_at_fork(before=lambda: seen.append("fork"))
        random.seed(5)
        return Levels()

    envs = make(factory, 1)
    envs.call("run", id)
    assert kill_worker(envs, 0).source == "standby"
    envs.call("run", lambda env: setattr(env, "look", None))
    assert envs.call("run", lambda _: (psutil.Process().children(), random.random())) == (
        ([], random.Random(5).random()),
    )
    assert envs.call(
        "run", lambda _: signal.getsignal(signal.SIGCHLD).__closure__[0].cell_contents
    ) == ([],)


def test_none_holds_a_lock_that_its_worker_has_released(make):
    def factory():
        env = Levels()
        env.file = open("lock", "w")  # noqa: SIM115
        fcntl.flock(env.file, fcntl.LOCK_EX)
        return env

    envs = make(factory, 1)
    envs.reset()
    envs.call("run", lambda env: env.file.close())
    with open("lock") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert kill_worker(envs, 0).source == "standby"


def test_one_from_before_a_thread_began_is_still_used(make):
    def draw(later=[]):  # noqa: B006
        later[:] = later or [PLACES["thread"]()]
        return later[0]()

    disturbed, calm = make(lambda: Levels(draw), 1), make(lambda: Levels(draw), 1)
    disturbed.reset(), calm.reset()
    for _ in range(2):
        assert_twins(disturbed, calm, 20)
        fault = kill_worker(disturbed, 0)
        assert (fault.source, fault.exact) == ("standby", True)
    assert_twins(disturbed, calm, 20)


def test_the_kernel_is_to_kill_it_before_its_worker(make):
    envs = make(Levels, 1)
    standby, worker = standby_of(envs), envs.worker_pids[0]

    def ranks():
        return [int(Path(f"/proc/{pid}/oom_score_adj").read_text()) for pid in (standby, worker)]

    wait_until(lambda: ranks() == [1000, 900])


@pytest.mark.parametrize("victim", ["learner", "supervisor"])
def test_none_outlives_its_pool(victim):
    script = """
        import signal, vecenv, support
        envs = vecenv.AsyncVectorEnv([support.Levels] * 2, context="fork")
        envs.reset()
        print(support.standby_of(envs, 0), support.standby_of(envs, 1), flush=True)
        signal.pause()
    """
    with start_script(script) as learner:
        standbys = list(map(int, learner.stdout.readline().split()))
        supervisor = psutil.Process(standbys[0]).ppid()
        try:
            os.kill(learner.pid if victim == "learner" else supervisor, signal.SIGKILL)
            wait_until(lambda: all(map(is_gone, standbys)))
        finally:
            learner.kill()
