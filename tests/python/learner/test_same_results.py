"""Real envs give Gymnasium's results, bit for bit."""

import functools
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import vector as wrappers

import vecenv
from support import assert_identical, assert_same_run
from support.conformance import case, over_the_network
from support.versions import REFERENCE_MODES, in_mode

ENV_IDS = ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1", "HalfCheetah-v5"]


class FloatProbability(gymnasium.Wrapper):
    """FrozenLake's is the int 1 after a reset, so Gymnasium would round its siblings' 1/3 to 0."""

    def reset(self, **kwargs):
        observation, info = super().reset(**kwargs)
        return observation, {"prob": float(info["prob"])}


def make_env(env_id):
    env = gymnasium.make(env_id, max_episode_steps=25)
    return FloatProbability(env) if env_id == "FrozenLake-v1" else env


def factories(env_id, count=3):
    return [functools.partial(make_env, env_id)] * count


def test_frozen_lakes_probabilities_survive_a_siblings_reset(make):
    plain = make(functools.partial(gymnasium.make, "FrozenLake-v1", max_episode_steps=25), 3)
    theirs = gymnasium.vector.SyncVectorEnv(factories("FrozenLake-v1"))
    assert assert_same_run(plain, theirs, 80, np.testing.assert_equal) >= 9


@pytest.mark.parametrize("num_workers", [None, 2])
@pytest.mark.parametrize("env_id", ENV_IDS)
def test_trajectories(make, closing, env_id, mode, num_workers):
    theirs = gymnasium.vector.AsyncVectorEnv(factories(env_id), context="fork", **in_mode(mode))
    ours = make(factories(env_id), autoreset_mode=mode, num_workers=num_workers)
    assert ours.metadata == {"autoreset_mode": ours.autoreset_mode, **closing(theirs).metadata}
    assert assert_same_run(ours, theirs, 80) >= 9


def test_every_context(make, context):
    ours = make(factories("CartPole-v1"), context=context)
    assert assert_same_run(ours, gymnasium.vector.SyncVectorEnv(factories("CartPole-v1")), 60)


def without_clock(result):
    for key in ("t", "_t"):
        result[-1].get("episode", {}).pop(key, None)
    return result


def test_vector_wrappers(make):
    def wrap(envs):
        envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(wrappers.ClipAction(envs)))
        return wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(envs))

    ours = wrap(make(factories("Pendulum-v1"), num_workers=2))
    theirs = wrap(gymnasium.vector.SyncVectorEnv(factories("Pendulum-v1")))
    assert_same_run(ours, theirs, 60, lambda *pair: assert_identical(*map(without_clock, pair)))
    assert list(ours.return_queue) == list(theirs.return_queue) != []


def test_infos_as_a_list(make):
    ours = wrappers.DictInfoToList(make(factories("FrozenLake-v1")))
    theirs = wrappers.DictInfoToList(gymnasium.vector.SyncVectorEnv(factories("FrozenLake-v1")))
    assert_identical(ours.reset(seed=1), theirs.reset(seed=1))


def test_make_vec(closing):
    shared = {"wrappers": [gymnasium.wrappers.TimeAwareObservation], "g": 3.0}
    ours = closing(vecenv.make_vec("Pendulum-v1", 5, autoreset_mode="SameStep", **shared))
    theirs = gymnasium.make_vec("Pendulum-v1", 5, "async", in_mode("SameStep"), **shared)
    assert assert_same_run(ours, closing(theirs), 210) == 5
    assert repr(ours) == "AsyncVectorEnv(Pendulum-v1, num_envs=5)"
    assert assert_same_run(closing(vecenv.make_vec(ours.spec)), theirs, 210) == 5


def test_render_and_generators(make):
    factory = functools.partial(gymnasium.make, "FrozenLake-v1", render_mode="ansi")
    ours, theirs = make(factory, 2), gymnasium.vector.SyncVectorEnv([factory] * 2)
    assert_same_run(ours, theirs, 3)
    assert (ours.render_mode, ours.render()) == ("ansi", theirs.render())
    assert ours.np_random_seed == theirs.np_random_seed == (3, 4)
    assert ours.np_random[1].random() == theirs.np_random[1].random()


def test_seeded_spaces_keep_their_streams(make):
    def factory():
        env = gymnasium.make("Pendulum-v1")
        env.action_space.seed(5)
        return env

    theirs = gymnasium.vector.SyncVectorEnv([factory] * 4)
    np.testing.assert_array_equal(make(factory).action_space.sample(), theirs.action_space.sample())


@pytest.mark.parametrize("dtype", ["q", "Q", ">f4", ">i2", "g", "c8"])
def test_arrays_of_unusual_dtypes_keep_their_values(make, dtype):
    values = np.arange(6, dtype=dtype).reshape(2, 3)
    envs = make(factories("CartPole-v1"))
    for sent in (values, values.T, pickle.loads(pickle.dumps(values)), values[1, 2]):
        envs.set_attr("kept", [sent] * envs.num_envs)
        received = envs.get_attr("kept")[0]
        assert received.dtype.name == sent.dtype.name and np.array_equal(received, sent)


test_over_the_network = over_the_network(
    *(
        case(test_trajectories, env_id=env_id, mode=mode, num_workers=2)
        for env_id, mode in zip(
            ["HalfCheetah-v5", "Blackjack-v1", "FrozenLake-v1"], REFERENCE_MODES
        )
    ),
    case(test_vector_wrappers),
)
