"""Env code raises."""

import os
import subprocess
import threading
import traceback

import gymnasium
import psutil
import pytest

import vecenv
from support import ZEROS, Counter, counters, forever, is_gone, once
from support.conformance import case, over_the_network


def raising(make_error):
    def fail_here():
        raise make_error()

    return fail_here


def printed(error):
    return "".join(traceback.format_exception(type(error), error, error.__traceback__))


@pytest.mark.parametrize("num_workers", [None, 1])
@pytest.mark.parametrize("method", ["reset", "step", "poke"])
def test_an_exception_arrives_and_the_worker_lives_on(make, method, num_workers):
    hook = once("raised", raising(lambda: KeyError("gone")))
    envs = make(counters(**{method: hook}), num_workers=num_workers)
    pids = envs.worker_pids
    with pytest.raises(KeyError) as caught:
        envs.reset(seed=0)
        envs.step(ZEROS)
        envs.call("poke")
    assert caught.value.args == ("gone",)
    assert "env 2" in printed(caught.value) and "in fail_here" in printed(caught.value)
    if method != "poke":
        with pytest.raises(gymnasium.error.ResetNeeded):
            envs.step(ZEROS)
        envs.reset(seed=0)
        envs.step(ZEROS)
    assert envs.step(ZEROS)[0][:, 1].tolist() == [2] * 4
    assert envs.worker_pids == pids and envs.faults == []


def test_a_call_may_probe_for_an_attribute(make):
    envs = make(lambda: gymnasium.Wrapper(Counter()))
    envs.reset()
    with pytest.raises(AttributeError, match="missing"):
        envs.call("missing")
    with pytest.raises(ValueError, match="step"):
        envs.call("step", 0)
    assert envs.step(ZEROS)[0][:, 1].tolist() == [1] * 4


class NeedsTwo(Exception):
    def __init__(self, what, count):
        super().__init__(f"{count} {what}")
        self.count = count


class Decorates(Exception):
    def __init__(self, what):
        super().__init__(f"bad {what}")


@pytest.mark.parametrize(
    "make_error",
    [
        lambda: subprocess.CalledProcessError(3, ["sim"], output=b"out"),
        lambda: subprocess.CalledProcessError(returncode=3, cmd="sim"),
        lambda: FileNotFoundError(2, "no such file", "model.xml"),
        lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"),
        lambda: NeedsTwo("legs", 5),
        lambda: Decorates("leg"),
        lambda: ValueError("lone \udc80 surrogate"),
        lambda: KeyboardInterrupt("from the env"),
    ],
)
def test_an_exception_keeps_its_type_text_and_attributes(make, make_error):
    expected = make_error()
    with pytest.raises(type(expected)) as caught:
        make(counters(poke=raising(make_error))).call("poke")
    vars(caught.value).pop("__notes__")
    assert (str(caught.value), vars(caught.value)) == (str(expected), vars(expected))


def test_a_local_exception_class_is_caught_as_itself(make, context):
    class Local(Exception):
        pass

    with pytest.raises(Local):
        make(counters(poke=raising(Local)), context=context).call("poke")


def test_an_exception_that_cannot_be_pickled(make):
    envs = make(counters(poke=raising(lambda: NeedsTwo("locks", threading.Lock()))))
    with pytest.raises(vecenv.VecEnvError, match=r"(?s)env 2 raised NeedsTwo: .* locks.*fail_here"):
        envs.call("poke")
    assert envs.get_attr("length") == (100,) * 4


def test_a_value_that_cannot_be_pickled_is_an_error_in_either_direction(make):
    envs = make(counters(poke=threading.Lock))
    with pytest.raises(TypeError, match="pickle"):
        envs.call("poke")
    with pytest.raises(TypeError, match="pickle"):
        envs.set_attr("length", [1, 2, threading.Lock(), 4])
    assert envs.get_attr("length") == (100,) * 4


@pytest.mark.parametrize("special", [0, 2])
@pytest.mark.parametrize(
    ("start", "kind"),
    [
        (raising(ZeroDivisionError), ZeroDivisionError),
        (forever, vecenv.WorkerTimeoutError),
        (os.abort, vecenv.WorkerCrashError),
    ],
)
def test_a_factory_that_fails_is_not_retried_and_leaves_nothing(context, special, start, kind):
    def counted_start():
        with open("starts", "a") as file:
            file.write(".")
        start()

    before = set(psutil.Process().children(recursive=True))
    timeout = (8 if context == "spawn" else 2) if start is forever else None
    with pytest.raises(kind):
        factories = counters(special, start=counted_start)
        vecenv.AsyncVectorEnv(factories, context=context, start_timeout=timeout)
    assert os.path.getsize("starts") == 1
    assert all(is_gone(p.pid) for p in set(psutil.Process().children(recursive=True)) - before)


def test_an_env_with_the_old_step_signature_is_told_so(make):
    class Old(Counter):
        def step(self, action):
            return self.state, 0.0, False, {}

    envs = make(Old)
    envs.reset()
    with pytest.raises(ValueError, match=r"truncated, info\), not 4 values"):
        envs.step(ZEROS)


test_over_the_network = over_the_network(
    case(test_an_exception_arrives_and_the_worker_lives_on, method="step", num_workers=2),
    case(test_a_call_may_probe_for_an_attribute),
)
