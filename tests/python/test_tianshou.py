"""The class for Tianshou, against the real one."""

import json
import os
import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from support import Counter, Fixed, assert_identical, block_until, counters, kill_worker
from support.peers import HAS_TORCH, import_without_torch

if sys.version_info < (3, 11):
    pytest.skip("Tianshou needs Python 3.11", allow_module_level=True)
import_without_torch("tianshou")

from tianshou import env as original  # noqa: E402

from vecenv.tianshou import ShmemVectorEnv, SubprocVectorEnv  # noqa: E402

needs_torch = pytest.mark.skipif(not HAS_TORCH, reason="needs torch; see `make test-integrations`")


def cartpole():
    return gymnasium.make("CartPole-v1", max_episode_steps=15)


@pytest.fixture
def opened(closing):
    def opened(factory, kind=SubprocVectorEnv, **options):
        factories = factory if isinstance(factory, list) else [factory] * 4
        return closing(kind(factories, context="fork", **options))

    return opened


def play(envs, steps, seed=0):
    """Steps some envs each time, in any order, and resets those that finish."""
    draws, results = np.random.default_rng(seed), []
    for _ in range(steps):
        ids = (
            draws.permutation(4)[: draws.integers(1, 5)].tolist() if draws.random() < 0.6 else None
        )
        results.append(envs.step(draws.integers(2, size=len(ids or range(4))), ids))
        done = results[-1][2] | results[-1][3]
        if done.any():
            results.append(envs.reset(np.array(ids or range(4))[done]))
    return results


@pytest.mark.parametrize("options", [{}, {"share_memory": True}])
@pytest.mark.parametrize("num_workers", [None, 2])
def test_it_gives_the_originals_results_through_a_kill(opened, options, num_workers):
    ours = opened(cartpole, num_workers=num_workers, **options)
    theirs = opened(cartpole, original.SubprocVectorEnv, **options)
    assert isinstance(ours, original.SubprocVectorEnv) and len(ours) == 4
    assert ours.action_space == theirs.action_space and ours.spec[3].id == "CartPole-v1"
    assert ours.seed(3) == theirs.seed(3)
    for keywords in ({}, {"seed": 1, "options": {"low": 0.0, "high": 0.01}}, {"env_id": 2}):
        assert_identical(ours.reset(**keywords), theirs.reset(**keywords))
    assert_identical(play(ours, 40), play(theirs, 40))
    assert kill_worker(ours, 1).exact
    assert_identical(play(ours, 40), play(theirs, 40))


BOX = spaces.Box(0, 1, (2,))
PAIR = spaces.Dict(a=BOX, b=spaces.Discrete(3))


@pytest.mark.parametrize(
    ("space", "observations", "reward", "options"),
    [
        (BOX, [np.full(2, 0.1)] * 4, np.float32(0.1), {}),
        (BOX, [np.full(2, 0.1)] * 4, 1, {"share_memory": True}),
        (BOX, [np.ones(size) for size in (1, 2, 3, 4)], 0.5, {}),
        (BOX, [{"agent_id": "a", "obs": np.ones(2), "mask": [True]}] * 4, [1, -1], {}),
        (spaces.Discrete(3), [2] * 4, np.array([1.0, 2.0]), {}),
    ],
)
def test_results_need_not_fit_the_spaces(opened, space, observations, reward, options):
    factories = [lambda own=own: Fixed(space, own, {"n": 1}, reward=reward) for own in observations]
    pair = [opened(factories, k, **options) for k in (SubprocVectorEnv, original.SubprocVectorEnv)]
    assert_identical(*((envs.reset(), envs.step([0, 1, 0, 1])) for envs in pair))


def test_a_dict_in_shared_memory_is_a_dict_for_each_env(opened):
    envs = opened(lambda: Fixed(PAIR, {"a": [0.5, 1], "b": 2}), ShmemVectorEnv)
    assert isinstance(envs, original.ShmemVectorEnv)
    observations, _ = envs.reset([3, 0])
    assert observations.dtype == object and len(observations) == 2
    assert_identical(observations[1], {"a": np.float32([0.5, 1]), "b": np.int64(2)})


@pytest.mark.parametrize("reward", [np.float32(1), [1, -1]])
def test_an_episode_that_is_lost_is_truncated(opened, reward):
    envs = opened(lambda: Fixed(BOX, {"odd": 1}, reward=reward), replay=False)
    envs.reset()
    expected = envs.step([0] * 4)[1]
    kill_worker(envs, 2)
    observations, rewards, terminated, truncated, infos = envs.step([0], [2])
    assert_identical(rewards, expected[:1] * 0)
    assert (observations[0], terminated[0], truncated[0]) == ({"odd": 1}, False, True)
    assert infos[0] == {"fault_truncated": True, "env_id": 2}
    envs.reset(2)
    assert_identical(envs.step([0] * 4)[1], expected)


def returned(result):
    return [info["env_id"] for info in result[4]]


@pytest.mark.parametrize("options", [{"wait_num": 3}, {"timeout": 0.01}])
def test_the_others_go_on_while_one_env_is_slow(opened, options):
    envs = opened(counters(step1=lambda: block_until("go")), **options)
    envs.reset()
    ready = returned(envs.step([0] * 4))
    while len(ready) < 3:
        ready += returned(envs.step(None))
    assert sorted(ready) == envs.ready_id == [0, 1, 3] and envs.waiting_id == [2]
    assert envs.reset([3, 0])[0][:, 1].tolist() == [0, 0]
    for misuse in (lambda: envs.step([0, 0], [1, 2]), lambda: envs.reset(2), envs.render):
        with pytest.raises(ValueError, match="Env 2 is still stepping"):
            misuse()
    open("go", "w").close()
    assert envs.get_env_attr("resets", 0) == [2]
    # Its result arrives during this reset, and is kept.
    envs.reset(1)
    result = envs.step(None)
    assert returned(result) == [2] and result[0][0, 1] == 1
    with pytest.raises(ValueError, match="No env is stepping"):
        envs.step(None)


def test_an_exception_leaves_no_env_waiting(opened):
    envs = opened(counters(step1=lambda: 1 / 0), wait_num=4, timeout=600)
    envs.reset()
    with pytest.raises(ZeroDivisionError):
        envs.step([0] * 4)
    assert envs.waiting_id == [] and envs.reset()[0].shape == (4, 2)


def test_a_saved_state_holds_the_steps_that_are_owed(opened):
    envs = opened(counters(step1=lambda: block_until("go")), wait_num=3)
    first = envs.reset()[0]
    envs.step([0] * 4)
    open("go", "w").close()
    other = opened(counters(step1=int), wait_num=3)
    other.load_state_dict(pickle.loads(pickle.dumps(envs.state_dict())))
    assert other.waiting_id == [2]
    assert other.step(None)[0].tolist() == [[first[2, 0], 1]]


def test_saving_stats_and_top(opened):
    envs, other = opened(cartpole), opened(cartpole, num_workers=1)
    envs.reset()
    play(envs, 20)
    observations, infos = other.load_state_dict(envs.state_dict())
    assert observations.shape == (4, 4) and all(info["exact"] for info in infos)
    assert_identical(play(other, 30), play(envs, 30))
    assert envs.stats().steps > 50
    top = [sys.executable, "-m", "vecenv", "top", "--once", "--json", str(os.getpid())]
    assert sorted(len(own["workers"]) for own in json.loads(subprocess.check_output(top))) == [1, 4]


def test_it_can_run_in_the_learner(closing):
    envs = closing(SubprocVectorEnv([Counter] * 4, wait_num=2, num_workers=0))
    envs.reset()
    assert returned(envs.step([0, 0], [3, 1])) == [1, 3]


def test_attributes_and_an_envs_own_seed(opened):
    class Seeded(Counter):
        def seed(self, seed):
            return [seed * 2]

    envs = opened([Counter, Seeded, Counter, Seeded], replay=False)
    assert envs.seed(5) == [None, [12], None, [16]]
    assert envs.get_env_attr("resets") == [1, 0, 1, 0]
    envs.set_env_attr("reward", 7.0, [3, 1])
    kill_worker(envs, 3)
    envs.reset()
    assert envs.get_env_attr("reward", [3, 0, 3]) == [7.0, 1.0, 7.0]
    assert envs.get_env_attr("nothing", 0) == [None]


def test_bad_input_steps_nothing(opened):
    for options in ({"wait_num": 5}, {"wait_num": -1}, {"timeout": 0}):
        with pytest.raises(ValueError, match=next(iter(options))):
            opened(Counter, **options)
    envs = opened(Counter)
    envs.reset()
    for actions, ids in (([0], [4]), ([0], [0, 1]), ([0, 0], [1, 1]), (None, None), ([0], None)):
        with pytest.raises(ValueError):
            envs.step(actions, ids)
    assert envs.step([0] * 4)[0][:, 1].tolist() == [1] * 4


def collector_of(envs, is_async=False):
    from tianshou import data
    from tianshou.algorithm.modelfree.dqn import DiscreteQLearningPolicy
    from tianshou.utils.net.common import Net
    from torch import manual_seed

    class Policy(DiscreteQLearningPolicy):
        def forward(self, batch, state=None):
            """The asynchronous collector fails without these entries, on the original too."""
            result = super().forward(batch)
            result.policy, result.state = data.Batch(act=result.act), data.Batch(act=result.act)
            return result

    manual_seed(0)
    model = Net(state_shape=(4,), action_shape=2)
    policy = Policy(model=model, action_space=envs.action_space[0])
    kind = data.AsyncCollector if is_async else data.Collector
    collector = kind(policy, envs, data.VectorReplayBuffer(4000, 4), raise_on_nan_in_buffer=True)
    envs.seed(0)
    collector.reset()
    return collector


@needs_torch
def test_its_collector_fills_the_same_buffer_through_kills(opened):
    buffers = []
    for kind in (SubprocVectorEnv, original.SubprocVectorEnv):
        collector = collector_of(envs := opened(cartpole, kind))
        for env, amount in enumerate([{"n_step": 60}, {"n_episode": 7}, {"n_step": 60}]):
            collector.collect(**amount)
            assert kind is not SubprocVectorEnv or kill_worker(envs, env).exact
        buffers.append(collector.buffer.sample(0)[0])
    assert len(buffers[0]) > 150 and buffers[0] == buffers[1]


@needs_torch
@pytest.mark.parametrize("wait_num", [None, 2])
def test_its_collectors_take_a_lost_episode(opened, wait_num):
    envs = opened(lambda: gymnasium.make("CartPole-v1"), wait_num=wait_num, replay=False)
    collector = collector_of(envs, is_async=bool(wait_num))
    collector.collect(n_step=8)
    kill_worker(envs, 1)
    while not collector.buffer.sample(0)[0].truncated.any():
        collector.collect(n_step=40)
    batch = collector.buffer.sample(0)[0]
    assert batch.truncated.sum() == 1 and np.array_equal(
        batch.info.fault_truncated, batch.truncated
    )
