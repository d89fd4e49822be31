"""`reset(options=[...])`, with one for each env."""

import fractions

import numpy as np
import pytest

import vecenv
from support import ZEROS, Counter, assert_identical, go_on_alike, kill_worker, make_from
from support.servers import as_served

TASKS = [{"task": 4}, {"task": 5}, None, {"task": 7}]


class Tasked(Counter):
    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed, options=options)
        observation[1] = (options or {}).get("task", 0)
        return observation, info


@pytest.mark.parametrize("num_workers", [1, 4])
def test_each_env_gets_its_own(make, num_workers):
    envs = make(Tasked, num_workers=num_workers)
    seeded = envs.reset(seed=3)[0][:, 0]
    options = [*TASKS[:3], {"task": 7, "pickled": fractions.Fraction(1, 3)}]
    assert_identical(envs.reset(seed=3, options=options)[0], np.c_[seeded, [4, 5, 0, 7]])
    assert envs.get_attr("options") == tuple(options)
    assert not np.isin(envs.reset(options=options)[0][:, 0], seeded).any()


def test_they_follow_the_order_of_env_ids(make):
    envs = make(Tasked, num_workers=2)
    envs.async_reset(options=TASKS[:2], env_ids=[3, 0])
    observations, *_, infos = envs.recv()
    assert dict(zip(infos["env_id"], observations[:, 1])) == {3: 4, 0: 5}


def test_they_are_replayed(make, source):
    disturbed, calm = make_from(source, make, Tasked, num_workers=2), make(Tasked)
    for envs in (disturbed, calm):
        envs.reset(seed=0, options=TASKS)
    go_on_alike(disturbed, calm, 3)
    assert kill_worker(disturbed, 0).recovery == "replayed"
    go_on_alike(disturbed, calm, 3)


def test_they_are_loaded_into_a_pool_that_is_packed_differently(make):
    first, second = make(Tasked, num_workers=1), make(Tasked)
    first.reset(seed=0, options=TASKS)
    first.step(ZEROS)
    second.load_state_dict(first.state_dict())
    go_on_alike(second, first, 3)


def test_they_cross_the_network(serve, connect):
    envs = connect(serve(as_served([Tasked] * 4)))
    assert envs.reset(options=TASKS)[0][:, 1].tolist() == [4, 5, 0, 7]


def test_packed_native_envs_get_their_own(closing):
    envs = closing(vecenv.make_vec("native/CartPole-v1", 3, num_workers=1))
    plain = envs.reset(seed=0)[0]
    options = [{"low": 1, "high": 1}, None, {"low": -2, "high": -2}]
    observations = envs.reset(seed=0, options=options)[0]
    assert observations.tolist() == [[1] * 4, plain[1].tolist(), [-2] * 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (TASKS[:3], "3 options for 4 envs"),
        ([{}, 5, {}, {}], "Env 1's options"),
        ([{}, {}, {"reset_mask": [True] * 4}, {}], "Env 2's options"),
    ],
)
def test_a_bad_list_resets_nothing(make, options, message):
    envs = make(Tasked)
    with pytest.raises(ValueError, match=message):
        envs.reset(options=options)
    assert envs.get_attr("resets") == (0,) * 4


def test_a_rollout_hands_them_on(make):
    rollout = vecenv.Rollout(make(Tasked), 2)
    rollout.reset(options=TASKS)
    assert rollout.observations[0, :, 1].tolist() == [4, 5, 0, 7]
