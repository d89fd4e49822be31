"""What docs/reference/limits.md refuses is refused quickly, and in little memory."""

import itertools
import resource
from contextlib import closing

import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from support import Counter, Fixed, in_a_fork, kill_worker, run
from support.caps import MIB, cap_memory, capped

NATIVE = "native/CartPole-v1"


def nested(depth):
    return {"inner": nested(depth - 1)} if depth else {}


def evaluate(make, episodes):
    with closing(make(Counter, 1)) as envs:
        vecenv.evaluate(envs, lambda *_: [0], episodes)


def reset_with_info(make, info):
    with closing(make(lambda: Fixed(info=info), 1)) as envs:
        return envs.reset()


def roll_out(make, steps):
    with closing(make(Counter, 1)) as envs:
        vecenv.Rollout(envs, steps)


REFUSALS = {
    "envs": (lambda _: vecenv.make_vec("CartPole-v1", 10**11), "16,777,216 at most"),
    "native envs": (lambda _: vecenv.make_vec(NATIVE, 2**24 + 1), "to 16777216"),
    "workers": (lambda make: make(Counter, 2**14 + 1), "16,384 workers at most"),
    "device buffers": (lambda make: make(Counter, device_buffers=2**16 + 1), "65,536 at most"),
    "servers": (lambda _: vecenv.RemoteVectorEnv(["tcp://127.0.0.1:65536"]), "up to 65535"),
    "nested infos": (lambda make: reset_with_info(make, nested(51)), "nested more than 50 deep"),
    "episodes": (lambda make: evaluate(make, range(10**10)), "10,000,000,000 episodes needs"),
    "endless episodes": (lambda make: evaluate(make, itertools.count()), "may never end"),
    "rollout": (lambda make: roll_out(make, 10**9), "needs .* of memory.*`ulimit -v`"),
}


@pytest.mark.parametrize("case", REFUSALS)
@capped()
def test_input_past_a_limit(make, case):
    attempt, says = REFUSALS[case]
    with pytest.raises((ValueError, vecenv.MemoryBudgetError), match=says):
        attempt(make)


@capped()
def test_an_info_at_the_limit_and_one_that_holds_itself(make):
    assert "inner" in reset_with_info(make, nested(49))[1]
    endless = {}
    endless.update(one=endless, other=endless)
    with pytest.raises(ValueError, match="nested more than 50 deep"):
        reset_with_info(make, endless)


@capped()
def test_a_value_that_would_unfold_without_end_travels_as_a_pickle(make):
    value = []
    for _ in range(40):
        value = [value, value]
    first, second = reset_with_info(make, {"value": value})[1]["value"][0]
    assert first is second


@capped(room=48 * MIB)
def test_under_ulimit_the_journal_leaves_room_for_the_run(make):
    with closing(make(Counter, 2)) as envs:
        envs.reset()
        for _ in range(100):
            assert envs.call("run", len, bytes(MIB // 2)) == (MIB // 2,) * 2
        assert run(envs, 3) == 3 and kill_worker(envs, 0).exact


def with_frames(make, size, num_envs):
    space = spaces.Box(0, 255, (size,), np.uint8)
    with closing(
        make(lambda: Fixed(space, np.zeros(size, np.uint8)), num_envs, num_workers=1)
    ) as envs:
        envs.reset()
        return [envs.step(np.zeros(num_envs, int)) for _ in range(1000)]


def call_with(make, size):
    with closing(make(Counter)) as envs:
        envs.call("run", len, bytes(size))


TOO_LARGE = {
    "tables": lambda _: vecenv.make_vec(NATIVE, 1 << 23),
    "shared memory": lambda make: with_frames(make, MIB // 4, 512),
    "batch space": lambda make: with_frames(make, MIB // 4, 64),
    "kept batches": lambda make: with_frames(make, MIB // 4, 2),
    "call": lambda make: call_with(make, 40 * MIB),
}


@pytest.mark.parametrize("flag", ["-v", "-d"])
@pytest.mark.parametrize("case", TOO_LARGE)
@in_a_fork
def test_what_does_not_fit_under_ulimit_names_it(make, case, flag):
    cap_memory(64 * MIB, resource.RLIMIT_AS if flag == "-v" else resource.RLIMIT_DATA)
    with pytest.raises((MemoryError, vecenv.VecEnvError), match=f"`ulimit {flag}` lets") as raised:
        TOO_LARGE[case](make)
    assert str(raised.value).count("ulimit") == 1
