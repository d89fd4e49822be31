"""A state that does not fit is refused, and an episode that cannot come back is said to be lost."""

import logging
import time

import gymnasium
import numpy as np
import pytest
from gymnasium.error import ResetNeeded

import vecenv
from support import ZEROS, assert_identical
from support.states import Walker, play, started, wrapped_cartpole

VERSION_AT = 20


def with_data(change):
    return lambda state: {**state, "data": change(state["data"])}


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 2]) + data[at + 1 :]


DAMAGE = {
    "not what `state_dict` returns": lambda state: state["data"],
    "dict is not what": lambda state: {"model": state},
    "format version 2.*upgrade": lambda state: {**state, "version": 2},
    "format version 3.*upgrade": with_data(lambda data: flipped(data, VERSION_AT)),
    "no bytes": with_data(str),
    "not a vecenv state": with_data(lambda data: b""),
    "cut short, at 25": with_data(lambda data: data[:25]),
    "cut short": with_data(lambda data: data[:-1]),
    "checksum": with_data(lambda data: flipped(data, len(data) // 2)),
    "match its checksum": with_data(lambda data: data + b"\n"),
}


def assert_refused(make, state, problem, **arguments):
    envs, calm = (started(make(wrapped_cartpole, num_workers=2)) for _ in range(2))
    envs.action_space.sample(), calm.action_space.sample()
    with pytest.raises(ValueError, match=problem):
        envs.load_state_dict(state, **arguments)
    assert_identical(play(envs, 20), play(calm, 20))


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_damaged_or_newer_state_changes_nothing(make, problem):
    state = started(make(wrapped_cartpole, num_workers=1), 3).state_dict()
    assert_refused(make, DAMAGE[problem](state), problem)


def test_every_changed_byte_is_noticed(closing):
    envs = started(closing(vecenv.make_vec("native/CartPole-v1", 2)))
    state = envs.state_dict()
    for at in range(len(state["data"])):
        with pytest.raises(ValueError, match="the state"):
            envs.load_state_dict({**state, "data": flipped(state["data"], at)})


def more_actions():
    env = wrapped_cartpole()
    env.action_space = gymnasium.spaces.Discrete(3)
    return env


@pytest.mark.parametrize(
    ("factory", "options", "problem"),
    [
        (Walker, {}, "another observation_space"),
        (more_actions, {}, "another action_space"),
        (wrapped_cartpole, {"num_envs": 3}, "has 3 envs, but the pool has 4"),
        (wrapped_cartpole, {"num_envs": 1}, "has 1 env, but the pool has 4; name"),
        (
            wrapped_cartpole,
            {"autoreset_mode": "SameStep"},
            "same-step autoreset, and this has next",
        ),
        (
            lambda: gymnasium.Wrapper(wrapped_cartpole()),
            {},
            "env 0 is FrameStack.*CartPole-v1>+, but its state is of Wrapper<FrameStack",
        ),
    ],
)
def test_a_state_of_other_envs_changes_nothing(make, factory, options, problem):
    assert_refused(make, make(factory, num_workers=1, **options).state_dict(), problem)


@pytest.mark.parametrize(
    ("env_ids", "problem"),
    [
        ([0, 4], "no env 4"),
        ([0, -1], "no env -1"),
        ([1, 1], "env 1 is named more than once"),
        ([0, 1, 2], "has 2 envs, but env_ids names 3"),
        ([], "names no env"),
        ([True, False], "integers"),
    ],
)
def test_bad_ids_change_nothing(make, env_ids, problem):
    state = make(wrapped_cartpole, 2, num_workers=1).state_dict()
    assert_refused(make, state, problem, env_ids=env_ids)


def test_saving_an_unknown_env_is_refused(make):
    with pytest.raises(ValueError, match="no env 4"):
        make(Walker).state_dict(env_ids=[4])


class Robot(Walker):
    vecenv_replay = False


@pytest.mark.parametrize(("factory", "options"), [(Robot, {}), (Walker, {"replay": False})])
def test_an_episode_that_cannot_be_saved_is_told_at_once_and_loads_only_as_a_truncation(
    make, caplog, factory, options, mode
):
    def pool():
        return make(lambda: factory(ending=0), autoreset_mode=mode, **options)

    saving, loading, calm = started(pool()), started(pool(), 3), started(pool(), 3)
    for _ in range(2):
        saving.reset()
    with caplog.at_level(logging.WARNING, "vecenv"):
        state, _ = saving.state_dict(), saving.state_dict()
    assert caplog.text.count("env 0's episode could not be saved") == 1
    with pytest.raises(vecenv.RestoreError, match="env 0 cannot be brought back"):
        loading.load_state_dict(state)
    assert_identical(play(loading, 3), play(calm, 3))

    observations, infos = loading.load_state_dict(state, strict=False)
    assert_identical(observations, saving.observations)
    assert not infos["exact"].any()
    assert play(loading, 1)[0][3].all()
    assert play(loading, 1)[0][0][:, 1].tolist() == [4] * 4


def test_an_env_that_may_not_be_replayed_is_saved_between_its_episodes(make):
    saving, loading = (make(lambda: Robot(ending=1)) for _ in range(2))
    loading.load_state_dict(started(saving, 5).state_dict())
    assert_identical(play(loading, 9), play(saving, 9))


def test_an_episode_that_replays_otherwise_is_lost_and_its_siblings_are_not(make, caplog):
    def pool():
        clocked = [lambda: Walker(time.perf_counter, ending=0)]
        return make([lambda: Walker(ending=0)] * 3 + clocked, num_workers=1)

    saving, loading = started(pool()), pool()
    state = saving.state_dict()
    with pytest.raises(vecenv.RestoreError, match=r"env 3 gave another observation.*strict=False"):
        loading.load_state_dict(state)
    with pytest.raises(ResetNeeded):
        loading.step(ZEROS)
    loading.load_state_dict(state, strict=False)
    assert "env 3 gave another observation" in caplog.text
    ours, theirs = loading.step(ZEROS), saving.step(ZEROS)
    assert ours[3].tolist() == [False, False, False, True]
    assert_identical(ours[0][:3], theirs[0][:3])


def test_lost_copies_of_one_env_do_not_go_on_to_the_same_episodes(make):
    envs = started(make(lambda: Robot(ending=0)))
    envs.load_state_dict(envs.state_dict(env_ids=[0]), env_ids=range(4), strict=False)
    assert len(np.unique(play(envs, 2)[1][0][:, 0])) == 4
