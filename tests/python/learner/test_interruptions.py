"""Ctrl-C never loses a result that the envs have finished."""

import itertools
import os
import signal
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError

from support import ZEROS, Counter, Fixed, assert_identical, counters, kill_worker
from vecenv import legacy


def interrupted_at(point, use):
    """Raises KeyboardInterrupt as the given Python call begins or C call ends, as a signal does."""
    events = itertools.count()

    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(events) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        use()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


class Tally(Counter):
    """Every reset, step and call gives the number of them so far."""

    done = 0

    def count(self):
        self.done += 1
        return self.done

    def reset(self, *, seed=None, options=None):
        return np.array([self.count(), 0]), {"pickled": range(3)}

    def step(self, action):
        return np.array([self.count(), 0]), 0.0, False, False, {"pickled": range(3)}


def start_then_wait(envs):
    envs.step_async(ZEROS)
    envs.step_wait()


@pytest.mark.parametrize(
    ("use", "wait"),
    [
        (lambda envs: envs.step(ZEROS), lambda envs: envs.step_wait()[0][0, 0]),
        (lambda envs: envs.step([0] * 4), lambda envs: envs.step_wait()[0][0, 0]),
        (start_then_wait, lambda envs: envs.step_wait()[0][0, 0]),
        (lambda envs: envs.reset(), lambda envs: envs.reset_wait()[0][0, 0]),
        (lambda envs: envs.call("count"), lambda envs: envs.call_wait()[0]),
    ],
    ids=["step", "step of a list", "step_wait", "reset", "call"],
)
def test_wherever_ctrl_c_lands_the_result_can_be_waited_for(make, use, wait):
    envs = make(Tally, num_workers=1)
    envs.reset()
    recovered = 0
    for point in itertools.count():
        before = envs.get_attr("done")[0]
        if not interrupted_at(point, lambda: use(envs)):
            break
        try:
            assert wait(envs) == before + 1
            recovered += 1
        except NoAsyncCallError:
            assert envs.get_attr("done")[0] == before, point
    assert recovered > 3


@pytest.fixture
def cut_off(monkeypatch):
    """Interrupts a step whose batch is built. Returns that batch."""

    def cut_off(envs):
        def interrupted(batch):
            built.append(deliver(batch))
            raise KeyboardInterrupt

        built, deliver = [], envs._deliver
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(envs, "_deliver", interrupted)
            envs.step(ZEROS)
        return built[0]

    return cut_off


def test_a_real_signal_in_the_last_moment_of_a_step(make):
    learner = os.getpid()
    envs = make(counters(step1=lambda: os.kill(learner, signal.SIGINT)))
    envs.reset()
    with pytest.raises(KeyboardInterrupt):
        envs.step(ZEROS)
    with pytest.raises(AlreadyPendingCallError):
        envs.step(ZEROS)
    assert envs.step_wait()[0][:, 1].tolist() == [1] * 4
    assert envs.step(ZEROS)[0][:, 1].tolist() == [2] * 4


@pytest.mark.parametrize("size", [2, 1 << 16])
def test_the_batch_outlasts_a_death_and_a_loan(make, cut_off, size):
    class Walker(Fixed):
        def reset(self, *, seed=None, options=None):
            self.observation = np.zeros(size, np.float32)
            return self.observation, {}

        def step(self, action):
            self.observation = self.observation + 1
            return self.observation, float(self.observation[0]), False, False, {"text": "x"}

    envs = make(lambda: Walker(spaces.Box(0, 99, (size,))))
    envs.reset()
    for _ in range(4):
        envs.step(ZEROS)
    first = cut_off(envs)
    kill_worker(envs, 1)
    assert_identical(envs.step_wait(), first)
    assert (first[0] == 5).all() and (envs.step(ZEROS)[0] == 6).all()


def test_a_masked_reset_does_not_make_up_for_the_batch(make, cut_off):
    envs = make(Counter)
    envs.reset()
    cut_off(envs)
    envs.reset(options={"reset_mask": np.arange(4) != 1})
    with pytest.raises(gymnasium.error.ResetNeeded, match="env 1"):
        envs.step(ZEROS)


def test_the_class_for_old_gym(closing):
    class Old(Tally):
        def reset(self):
            return super().reset()[0]

        def step(self, action):
            return super().step(action)[0], 0.0, False, {}

    envs = closing(legacy.AsyncVectorEnv([Old] * 4, context="fork", num_workers=1))
    envs.reset()
    for point in itertools.count():
        before = envs.get_attr("done")[0]
        if not interrupted_at(point, lambda: envs.step(ZEROS)):
            break
        if envs._pool.pending():
            assert envs.step_wait()[0][0, 0] == before + 1
        else:
            assert envs.get_attr("done")[0] == before, point
