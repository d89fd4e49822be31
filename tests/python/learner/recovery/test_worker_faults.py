"""A worker dies, hangs or freezes. With no replay, its episodes are truncated."""

import ctypes
import functools
import logging
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import spaces

import vecenv
from support import (
    ZEROS,
    Counter,
    Dial,
    Fixed,
    assert_identical,
    be_killed,
    block_until,
    counters,
    forever,
    is_gone,
    kill_worker,
    once,
    segfault,
    start_script,
    threaded,
    wait_until,
)
from support.conformance import case, over_the_network

ONLY_ENV_2 = [False, False, True, False]


@pytest.fixture
def make(make):
    return functools.partial(make, replay=False)


def abort():
    os.abort()


def exit_at_once():
    os._exit(3)


def exit_politely():
    sys.exit(4)


def exit_from_c():
    ctypes.CDLL(None).exit(5)


def spin_with_the_gil():
    sum(range(10**15))


def assert_goes_on(envs):
    first = envs.step(ZEROS)[0]
    second, rewards, _, truncated, infos = envs.step(ZEROS)
    assert (second[:, 1] == first[:, 1] + 1).all()
    assert rewards.all() and not truncated.any() and infos == {}


@pytest.mark.parametrize(
    ("deed", "kind", "number", "code"),
    [
        (be_killed, vecenv.WorkerKilledError, signal.SIGKILL, None),
        (segfault, vecenv.WorkerCrashError, signal.SIGSEGV, None),
        (abort, vecenv.WorkerCrashError, signal.SIGABRT, None),
        (exit_at_once, vecenv.WorkerCrashError, None, 3),
        (exit_politely, vecenv.WorkerCrashError, None, 4),
        (exit_from_c, vecenv.WorkerCrashError, None, 5),
    ],
)
def test_death_in_a_step(make, caplog, context, deed, kind, number, code):
    envs = make(counters(step2=once("died", deed)), context=context)
    envs.reset(seed=0)
    pids = envs.worker_pids
    last = envs.step(ZEROS)[0]
    observations, rewards, terminated, truncated, infos = envs.step(ZEROS)

    assert observations[2].tolist() == last[2].tolist()
    assert observations[:, 1].tolist() == [2, 2, 1, 2] and rewards.tolist() == [1, 1, 0, 1]
    assert truncated.tolist() == infos["_fault"].tolist() == ONLY_ENV_2 and not terminated.any()
    fault = infos["fault"][2]
    assert type(fault) is kind and envs.faults == [fault]
    assert (fault.env_ids, fault.pid, fault.phase) == ((2,), pids[2], "step")
    assert (fault.signal, fault.exit_code, fault.recovery) == (number, code, "truncated")
    assert fault.rss_bytes > 1 << 20
    if kind is vecenv.WorkerCrashError:
        assert deed.__name__ in fault.stack and "pytest" not in fault.stack
    assert [old != new for old, new in zip(pids, envs.worker_pids)] == ONLY_ENV_2
    assert_goes_on(envs)
    assert [(r.levelno, r.name) for r in caplog.records] == [(logging.WARNING, "vecenv")]


def test_death_while_idle(make, mode):
    envs = make(Counter, autoreset_mode=mode, num_workers=2)
    last, _ = envs.reset(seed=0)
    fault = kill_worker(envs, 0)
    assert (fault.phase, fault.env_ids) == ("idle", (0, 1))
    observations, _, _, truncated, infos = envs.step(ZEROS)
    assert truncated.tolist() == infos["_fault"].tolist() == [True, True, False, False]
    reported = infos["final_obs"] if mode == "SameStep" else observations
    assert_identical(list(reported[:2]), list(last[:2]))
    if mode == "Disabled":
        assert envs.step(ZEROS)[3].tolist() == truncated.tolist()
        envs.reset(options={"reset_mask": truncated})
    assert_goes_on(envs)


def test_the_last_good_observation_may_be_nested_and_ragged(make, mode):
    space = spaces.Dict(a=spaces.Tuple([spaces.Text(9), spaces.Discrete(5)]), b=spaces.Box(0, 1))
    value = {"a": ("word", np.int64(3)), "b": np.ones(1, np.float32)}
    envs = make(lambda: Fixed(space, value), autoreset_mode=mode)
    last, _ = envs.reset()
    kill_worker(envs, 2)
    observations, _, _, truncated, infos = envs.step(ZEROS)
    assert truncated.tolist() == ONLY_ENV_2
    assert_identical(observations, last)
    if mode == "SameStep":
        assert_identical(infos["final_obs"][2], value)


def test_death_in_a_reset_ends_no_episode(make):
    envs = make(counters(reset=once("died", be_killed)))
    observations, infos = envs.reset(seed=0)
    assert_identical(observations, make(Counter).reset(seed=0)[0])
    assert infos["_fault"].tolist() == ONLY_ENV_2 and infos["fault"][2].phase == "reset"
    assert_goes_on(envs)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_death_in_an_autoreset_ends_no_episode(make, mode):
    envs = make(counters(length=1, reset2=once("died", be_killed)), autoreset_mode=mode)
    envs.reset(seed=0)
    observations, rewards, terminated, truncated, infos = envs.step(ZEROS)
    assert rewards.all() and terminated.all() and not truncated.any()
    if mode == "SameStep":
        assert infos["final_obs"][2][1] == 1
    else:
        observations, rewards, _, truncated, infos = envs.step(ZEROS)
        assert not rewards.any() and not truncated.any()
    assert infos["_fault"].tolist() == ONLY_ENV_2 and not observations[:, 1].any()


def test_a_masked_reset_does_not_hide_a_siblings_loss(make):
    envs = make(Counter, num_workers=2)
    last, _ = envs.reset(seed=0)
    kill_worker(envs, 2)
    observations, _ = envs.reset(options={"reset_mask": np.array([False, False, False, True])})
    assert_identical(observations[:3], last[:3])
    *_, truncated, infos = envs.step(ZEROS)
    assert truncated.tolist() == infos["_fault"].tolist() == ONLY_ENV_2


def test_death_in_a_call_raises(make):
    envs = make(counters(poke=be_killed))
    envs.reset(seed=0)
    with pytest.raises(vecenv.WorkerKilledError) as caught:
        envs.call("poke")
    assert (caught.value.phase, caught.value.env_ids) == ("call", (2,))
    assert envs.step(ZEROS)[3].tolist() == ONLY_ENV_2
    assert_goes_on(envs)


def test_a_call_after_an_unreported_death_raises(make):
    envs = make(Counter)
    envs.reset(seed=0)
    fault = kill_worker(envs, 1)
    with pytest.raises(vecenv.WorkerKilledError) as caught:
        envs.get_attr("resets")
    assert caught.value is fault


def test_death_during_a_restart(make):
    def start():
        if os.path.exists("first died"):
            once("second died", be_killed)()

    envs = make(counters(start=start, step=once("first died", be_killed)))
    envs.reset(seed=0)
    assert envs.step(ZEROS)[3].tolist() == ONLY_ENV_2
    assert envs.step(ZEROS)[0][2, 1] == 0
    assert [fault.phase for fault in envs.faults] == ["step", "start"]
    assert_goes_on(envs)


def test_a_replacements_factory_may_raise(make):
    def start():
        if os.path.exists("broken"):
            os.remove("broken")
            raise ConnectionError("the simulator is down")

    envs = make(counters(start=start))
    Path("broken").touch()
    kill_worker(envs, 2)
    envs.reset(seed=0)
    assert "ConnectionError: the simulator is down" in envs.faults[1].stack
    assert_goes_on(envs)


@pytest.mark.parametrize("own_session", [False, True])
def test_a_dead_workers_children_neither_hide_it_nor_outlive_it(make, own_session):
    def fork_a_family():
        if (child := os.fork()) == 0:
            subprocess.run(["sleep", "600"], start_new_session=own_session)
            os._exit(0)
        return child

    envs = make(counters(poke=fork_a_family))
    envs.reset(seed=0)
    child = envs.call("poke")[2]
    (grandchild,) = wait_until(psutil.Process(child).children)
    wait_until(lambda: grandchild.name() == "sleep")
    os.kill(envs.worker_pids[2], signal.SIGKILL)
    assert envs.step(ZEROS)[3].tolist() == ONLY_ENV_2
    wait_until(lambda: is_gone(child) and is_gone(grandchild.pid))


@pytest.mark.parametrize("deed", [spin_with_the_gil, forever])
def test_a_stuck_step_times_out_with_its_stack(make, deed):
    envs = make(counters(step=once("stuck", deed)), step_timeout=2, heartbeat_timeout=1)
    envs.reset(seed=0)
    fault = envs.step(ZEROS)[4]["fault"][2]
    assert type(fault) is vecenv.WorkerTimeoutError and deed.__name__ in fault.stack
    assert_goes_on(envs)


def test_a_stopped_worker_is_frozen(make):
    envs = make(
        counters(step=once("x", lambda: signal.raise_signal(signal.SIGSTOP))), heartbeat_timeout=1
    )
    envs.reset(seed=0)
    assert type(envs.step(ZEROS)[4]["fault"][2]) is vecenv.WorkerFrozenError
    assert_goes_on(envs)


def test_a_replacement_that_is_stopped_under_its_guard_is_frozen(make):
    stopped = Dial("stopped")

    def stop_once_in_the_replay():
        if vecenv.is_replaying() and not stopped.get():
            stopped.set(1)
            signal.raise_signal(signal.SIGSTOP)

    factory = threaded(lambda: Counter(step=stop_once_in_the_replay))
    envs = make(factory, 1, heartbeat_timeout=1, replay=True)
    envs.reset(seed=0)
    envs.step([0])
    os.kill(envs.worker_pids[0], signal.SIGKILL)
    envs.step([0])
    assert list(map(type, envs.faults)) == [vecenv.WorkerKilledError, vecenv.WorkerFrozenError]


def test_suspending_the_whole_job_is_no_fault():
    with start_script("""
        import vecenv
        from support import ZEROS, block_until, counters
        envs = vecenv.AsyncVectorEnv(
            counters(step=lambda: block_until("go")), step_timeout=3, heartbeat_timeout=1
        )
        envs.reset()
        print(envs.step(ZEROS)[3].any(), envs.faults)
    """) as learner:
        wait_until(Path("blocked").exists)
        job = [psutil.Process(learner.pid), *psutil.Process(learner.pid).children(recursive=True)]
        for process in job:
            process.suspend()
        time.sleep(4)  # The suspension itself, which outlasts both limits.
        for process in job:
            process.resume()
        Path("go").touch()
        assert learner.communicate()[0] == "False []\n"


def test_a_worker_may_wait_for_the_learner_past_any_deadline(make):
    envs = make(lambda: Fixed(info={"large": np.ones(1 << 20)}), step_timeout=0.5)
    watch = make(counters(step=forever), step_timeout=1.5)
    envs.reset()
    watch.reset()
    envs.step_async(ZEROS)
    watch.step(ZEROS)
    assert envs.step_wait()[4]["large"].all() and envs.faults == []


def test_an_env_that_always_crashes_in_reset_hits_the_limit(make):
    envs = make(counters(reset=segfault))
    with pytest.raises(vecenv.RestartLimitError, match="max_restarts=5") as caught:
        envs.reset()
    assert len(envs.faults) == 6 and caught.value.__cause__ is envs.faults[-1]
    assert envs.worker_pids[2] is None and envs.faults[-1].recovery is None
    with pytest.raises(vecenv.RestartLimitError):
        envs.step(ZEROS)


def test_a_worker_that_is_given_up_is_not_said_to_have_recovered(make, caplog):
    def build():
        return segfault() if os.path.exists("broken") else Counter()

    envs = make(threaded(build), max_restarts=2, replay=True)
    envs.reset(seed=0)
    open("broken", "w").close()
    os.kill(envs.worker_pids[2], signal.SIGKILL)
    with pytest.raises(vecenv.RestartLimitError):
        envs.step(ZEROS)
    assert [(own.recovery, own.truncated_env_ids) for own in envs.faults] == [(None, ())] * 3
    first, second = caplog.messages
    assert "SIGKILL" in first and "SIGSEGV" in second
    assert "No replacement brought" in first and "Restarted" not in caplog.text


def test_a_recovery_that_loses_its_supervisor_says_so(make, caplog):
    def build():
        return forever() if os.path.exists("stuck") else Counter()

    envs = make(threaded(build), replay=True)
    envs.reset(seed=0)
    Path("stuck").touch()
    worker = psutil.Process(envs.worker_pids[2])
    supervisor = worker.parent()
    worker.kill()
    wait_until(lambda: envs.faults and Path("blocked").exists())
    supervisor.kill()
    with pytest.raises(vecenv.VecEnvError, match="supervisor"):
        envs.step(ZEROS)
    (fault,) = envs.faults
    assert (fault.recovery, fault.exact) == (None, False)
    assert "The supervisor was lost before its envs were back." in str(fault)
    assert "Restart" not in str(fault) + caplog.text


def test_each_fault_is_either_raised_or_logged(make, caplog):
    envs = make(Counter, on_fault="raise")
    envs.reset()
    pids = [kill_worker(envs, 2).pid]
    wait_until(lambda: envs.worker_pids[2])
    pids.append(kill_worker(envs, 2).pid)
    with pytest.raises(vecenv.WorkerKilledError) as caught:
        envs.step(ZEROS)
    envs.close()
    (logged,) = caplog.messages
    pids.remove(caught.value.pid)
    assert f"pid {pids[0]}," in logged


@pytest.mark.parametrize("is_idle", [False, True])
def test_on_fault_raise(make, caplog, is_idle):
    envs = make(Counter if is_idle else counters(step=once("died", be_killed)), on_fault="raise")
    envs.reset(seed=0)
    if is_idle:
        kill_worker(envs, 2)
    with pytest.raises(vecenv.WorkerKilledError) as caught:
        envs.step(ZEROS)
    assert envs.faults == [caught.value] and not caplog.records
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(ZEROS)
    assert envs.reset(seed=0)[1] == {}
    assert_goes_on(envs)


def test_the_reset_after_a_raise_does_not_fail_for_workers_that_died_too(make):
    envs = make(Counter, on_fault="raise")
    envs.reset()
    kill_worker(envs, 0)
    with pytest.raises(vecenv.WorkerKilledError):
        envs.step(ZEROS)
    kill_worker(envs, 1)
    os.kill(envs.worker_pids[2], signal.SIGKILL)
    assert envs.reset()[1]["_fault"].tolist() == [False, True, True, False]
    kill_worker(envs, 3)
    with pytest.raises(vecenv.WorkerKilledError):
        envs.step(ZEROS)


def test_a_step_that_its_deadline_cuts_short_is_never_delivered(make):
    envs = make(counters(step=once("stuck", ctypes.CDLL(None).pause)), step_timeout=1)
    envs.reset()
    *_, truncated, infos = envs.step(ZEROS)
    assert truncated.tolist() == ONLY_ENV_2 and type(infos["fault"][2]) is vecenv.WorkerTimeoutError


def test_render_works_after_a_truncation(make, mode):
    envs = make(lambda: gymnasium.make("FrozenLake-v1", render_mode="ansi"), autoreset_mode=mode)
    envs.reset()
    kill_worker(envs, 2)
    envs.step(ZEROS)
    assert all("FFG" in frame for frame in envs.render())


def test_restart_on(make, context):
    def fail():
        raise FloatingPointError("the physics blew up")

    envs = make(counters(step=once("x", fail)), restart_on=Exception, context=context)
    envs.reset(seed=0)
    assert envs.call("run", os.getpid) == tuple(envs.worker_pids)
    with pytest.raises(AttributeError):
        envs.call("missing")
    fault = envs.step(ZEROS)[4]["fault"][2]
    assert type(fault) is vecenv.WorkerCrashError and "the physics blew up" in str(fault)
    assert_goes_on(envs)


def test_attributes_hold_across_restarts(make):
    envs = make(Counter, num_workers=2)
    envs.set_attr("reward", 9.0)
    envs.set_attr("reward", [1.0, 2.0, 3.0, 4.0])
    kill_worker(envs, 3)
    envs.set_attr("length", 1)
    kill_worker(envs, 3)
    envs.reset(seed=0)
    _, rewards, terminated, *_ = envs.step(ZEROS)
    assert rewards.tolist() == [1, 2, 3, 4] and terminated.all()


@pytest.mark.parametrize("replay", [False, True])
def test_a_replacement_that_starts_afresh_repeats_no_random_stream(make, replay):
    def factory():
        np.random.seed(0)
        env = Counter()
        env.reset(seed=0)
        env.vecenv_replay = False
        env.own = np.random.default_rng()
        env.draw = lambda: (np.random.random(), random.random(), env.own.random())
        return env

    envs = make(factory, 1, replay=replay)
    tags, draws = set(), set()
    for _ in range(4):
        tags.add(envs.reset()[0][0, 0])
        draws.update(envs.call("draw")[0])
        kill_worker(envs, 0)
    assert len(tags) == 4 and len(draws) == 12


def test_a_restart_does_not_fork_the_learner(make):
    envs = make(Counter)
    parent = psutil.Process(envs.worker_pids[0]).ppid()
    kill_worker(envs, 0)
    assert psutil.Process(envs.worker_pids[0]).ppid() == parent != os.getpid()


def test_other_workers_finish_a_step_that_one_dies_in(make):
    factories = counters(step=be_killed)
    factories[0] = lambda: Counter(step=lambda: block_until("go"))
    envs = make(factories)
    envs.reset(seed=0)
    envs.step_async(ZEROS)
    wait_until(lambda: envs.faults)
    Path("go").touch()
    assert envs.step_wait()[1].tolist() == [1, 1, 0, 1]


def test_an_envs_own_fault_key_is_kept(make):
    envs = make(lambda: Fixed(info={"fault": 7}))
    envs.reset()
    fault = kill_worker(envs, 2)
    assert envs.step(ZEROS)[4]["fault"].tolist() == [7, 7, fault, 7]


def test_errors_pickle(make):
    fault = kill_worker(make(Counter), 0, signal.SIGSEGV)
    copy = pickle.loads(pickle.dumps(fault))
    assert (type(copy), str(copy), vars(copy)) == (type(fault), str(fault), vars(fault))
    for name in vecenv.__all__:
        if name.endswith("Error"):
            assert str(pickle.loads(pickle.dumps(getattr(vecenv, name)("text")))) == "text"


test_over_the_network = over_the_network(
    case(
        test_death_in_a_step,
        number=11,
        code=None,
        context=None,
        kind=vecenv.WorkerCrashError,
        deed=segfault,
    ),
    case(test_death_while_idle, mode="Disabled"),
    replay=False,
)
