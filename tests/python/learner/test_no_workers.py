"""With num_workers=0 the envs run in the calling thread, and give what a worker gives."""

import cProfile
import faulthandler
import gc
import logging
import multiprocessing
import os
import pstats
import random
import signal
import sys
import threading
import time
import traceback
import warnings
import weakref
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium import error as gym_error
from gymnasium import spaces

import vecenv
from support import (
    ZEROS,
    Counter,
    Curriculum,
    Fixed,
    Levels,
    Sampler,
    assert_identical,
    assert_same_run,
    counters,
    go_on_alike,
    in_a_fork,
    run,
)


def cart_pole():
    return gymnasium.make("CartPole-v1")


@pytest.fixture
def pair(make):
    """A pool with no workers, and its twin with one."""
    return lambda *args, **options: [make(*args, num_workers=n, **options) for n in (0, 1)]


@pytest.mark.parametrize("factory", [cart_pole, Sampler, Curriculum])
def test_the_results_are_a_workers(pair, mode, factory):
    assert assert_same_run(*pair(factory, autoreset_mode=mode), 40) > 0


def test_unseeded_global_draws_are_a_workers(pair):
    assert_same_run(*pair(lambda: Levels(lambda: np.random.randint(1 << 30))), 20)


def test_messages_that_are_longer_than_a_ring(pair):
    large = np.arange(1 << 18)
    image = spaces.Box(0, 1 << 18, large.shape, np.int64)
    own, twin = pair(lambda: Fixed(image, large, {"large": large}, action_space=image), 2)
    assert_same_run(own, twin, 3)
    assert_identical(own.get_attr("action"), twin.get_attr("action"))


def test_calls_and_first_ready(pair):
    def use(envs):
        envs.set_attr("reward", [1.0, 2.0, 3.0, 4.0])
        envs.async_reset(seed=0)
        results = [envs.recv()]
        for _ in range(6):
            envs.send(ZEROS[:2], results[-1][4]["env_id"])
            results += [envs.call("run", divmod, 7, 2), envs.recv()]
        return results

    assert_identical(*map(use, pair(Counter, batch_size=2)))


class Replayable(Curriculum):
    vecenv_replay = True


def test_a_load_repeats_no_side_effect(make):
    def log():
        with open("log", "a") as file:
            file.write("step\n")

    envs = make(lambda: Counter(step=log), 1, num_workers=0)
    envs.reset()
    envs.step([0])
    with pytest.raises(vecenv.RestoreError, match=r"num_workers=0.* set `vecenv_replay = True`"):
        envs.load_state_dict(envs.state_dict())
    assert Path("log").read_text() == "step\n"


@pytest.mark.parametrize("factory", [cart_pole, Replayable])
@pytest.mark.parametrize("workers", [(0, 0), (0, 1), (1, 0)])
def test_a_state_goes_either_way(make, factory, workers):
    saved, loaded = (make(factory, num_workers=count) for count in workers)
    saved.reset(seed=0)
    run(saved, 13)
    loaded.load_state_dict(saved.state_dict())
    go_on_alike(loaded, saved)


def test_a_save_includes_a_step_under_way(make):
    envs, twin = make(Replayable, num_workers=0), make(Replayable, num_workers=0)
    envs.reset(seed=0)
    envs.step_async(ZEROS)
    assert_identical(twin.load_state_dict(envs.state_dict())[0], envs.step_wait()[0])


def test_evaluate_and_rollout(closing):
    def use(num_workers):
        envs = closing(vecenv.make_vec("CartPole-v1", 4, num_workers=num_workers))
        scores = vecenv.evaluate(envs, lambda seen, _: (seen[:, 2] > 0).astype(int), range(6))
        rollout = vecenv.Rollout(envs, 20)
        rollout.reset(seed=0)
        while not rollout.is_full:
            rollout.step(ZEROS)
        return [score["return"] for score in scores], list(rollout.minibatches(0))

    assert_identical(use(0), use(1))


def test_stats_count_the_envs_time_as_theirs(make):
    envs = make(counters(step=lambda: time.sleep(0.01)), num_workers=0)
    envs.reset()
    run(envs, 5)
    counters_now = envs._pool.counters()
    assert counters_now["steps"] == 20 and counters_now["env_seconds"] >= 0.05
    assert [worker.pid for worker in envs.stats().workers] == [os.getpid()] and str(envs.stats())
    assert (envs.num_workers, envs.worker_pids, envs.faults) == (0, [os.getpid()] * 4, [])


def test_a_profiler_and_a_traceback_see_the_env(make):
    def deep_in_the_env():
        callers.append([frame.name for frame in traceback.extract_stack()])
        if len(callers) == 2:
            raise error

    callers, error = [], KeyError("wall")
    envs = make(counters(step=deep_in_the_env), num_workers=0)
    envs.reset()
    with cProfile.Profile() as profile:
        envs.step(ZEROS)
    assert "deep_in_the_env" in {name for *_, name in pstats.Stats(profile).stats}
    assert "test_a_profiler_and_a_traceback_see_the_env" in callers[0]
    with pytest.raises(KeyError) as caught:
        envs.step(ZEROS)
    assert caught.value is error and caught.traceback[-1].name == "deep_in_the_env"
    assert error.__notes__ == ["Raised in env 2."]
    with pytest.raises(gym_error.ResetNeeded):
        envs.step(ZEROS)
    envs.reset()


def test_the_learner_is_left_as_it_was(make):
    def facts():
        return (
            repr(np.random.get_state()[1:]) + np.random.get_state()[1].tobytes().hex(),
            (random.getstate(), type(random._inst), np.random.bit_generator.randbits),
            [signal.getsignal(number) for number in signal.valid_signals()],
            (faulthandler.is_enabled(), os._exit, sys.argv, dict(os.environ)),
            (logging.Logger.callHandlers, warnings.showwarning, sys.breakpointhook),
            dict(vars(gymnasium.wrappers.NormalizeObservation)),
            (multiprocessing.current_process().name, psutil.Process().children()),
            (psutil.Process().name(), threading.enumerate()),
        )

    def factory():
        random.gauss(0, 1)
        return gymnasium.wrappers.NormalizeObservation(Replayable())

    before = facts()
    envs = make(factory, num_workers=0)
    envs.reset(seed=0)
    run(envs, 7)
    envs.load_state_dict(envs.state_dict())
    assert facts() == before


def test_closing_frees_everything():
    made, closed = weakref.WeakSet(), []

    def factory():
        made.add(env := Counter(close=lambda: closed.append(True)))
        return env

    gc.collect()
    before = psutil.Process().num_fds()
    envs = vecenv.AsyncVectorEnv([factory] * 4, num_workers=0)
    observations = envs.reset(seed=0)[0]
    envs.close()
    gc.collect()
    assert (len(closed), len(made), psutil.Process().num_fds()) == (4, 0, before)
    assert observations.shape == (4, 2)
    vecenv.AsyncVectorEnv([factory], num_workers=0)
    assert len(closed) == 5


def test_a_factory_that_fails_closes_those_before_it():
    closed = []
    with pytest.raises(ZeroDivisionError):
        factories = [lambda: Counter(close=lambda: closed.append(True)), lambda: 1 / 0]
        vecenv.AsyncVectorEnv(factories, num_workers=0)
    assert closed == [True]


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit])
def test_an_interruption_wins_over_another_envs_error(make, kind):
    def interrupt():
        raise kind

    factories = [lambda: Counter(step1=lambda: 1 / 0), lambda: Counter(step1=interrupt)]
    envs = make(factories, num_workers=0)
    envs.reset()
    with pytest.raises(kind):
        envs.step([0, 0])
    envs.reset()


def test_a_handler_that_interrupts_an_env(make):
    envs = make(
        counters(step1=lambda: envs.state_dict(), step2=lambda: envs.close()), num_workers=0
    )
    envs.reset()
    with pytest.raises(RuntimeError, match="num_workers=0"):
        envs.step(ZEROS)
    envs.reset()
    envs.set_attr("state", [np.array([0, 1])] * 4)
    with pytest.raises(gym_error.ClosedEnvironmentError), pytest.warns(match="pending"):
        envs.step(ZEROS)


def test_a_forked_child_cannot_use_it(make):
    envs = make(Counter, num_workers=0)
    envs.reset()
    envs.step_async(ZEROS)
    in_a_fork(lambda: pytest.raises(gym_error.ClosedEnvironmentError, envs.step_wait))()
    assert envs.step_wait()[1].all()


@pytest.mark.parametrize(
    "options",
    [
        {"step_timeout": 1},
        {"memory_limit": "1GiB"},
        {"restart_on": KeyError},
        {"worker_env": {"A": 1}},
        {"gpus": []},
        {"crash_dir": "crashes"},
    ],
)
def test_options_that_need_a_worker(make, options):
    with pytest.raises(
        ValueError, match=f"`{next(iter(options))}` cannot apply with num_workers=0"
    ):
        make(Counter, num_workers=0, **options)


def test_envs_that_need_a_worker():
    with pytest.raises(ValueError, match="for Python envs"):
        vecenv.make_vec("native/CartPole-v1", 2, num_workers=0)
    with pytest.raises(ValueError, match="not for remote envs"):
        vecenv.RemoteVectorEnv("tcp://127.0.0.1:1", 2, num_workers=0)
