"""The class for Stable-Baselines3, against the real one."""

import functools
import os
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

import vecenv
from support import ZEROS, Counter, Fixed, assert_identical, in_a_fork, kill_worker
from support.peers import HAS_TORCH, import_without_torch

import_without_torch("stable_baselines3")

from stable_baselines3.common import vec_env  # noqa: E402
from stable_baselines3.common.env_util import make_vec_env  # noqa: E402
from stable_baselines3.common.monitor import Monitor  # noqa: E402

from vecenv.sb3 import SubprocVecEnv  # noqa: E402


@pytest.fixture
def pair(closing):
    def make(env, count=3, options=None, **kwargs):
        ours, theirs = (
            make_vec_env(
                env,
                count,
                5,
                vec_env_cls=kind,
                vec_env_kwargs={"start_method": "fork", **own},
                **kwargs,
            )
            for kind, own in ((SubprocVecEnv, options or {}), (vec_env.SubprocVecEnv, {}))
        )
        return closing(ours), closing(theirs)

    return make


def comparable(result):
    """Without the monitor's clock and our faults."""
    for info in result[3]:
        info.get("episode", {}).pop("t", None)
        info.pop("fault", None)
    return result


def assert_same_steps(ours, theirs, steps, after_step=bool):
    assert_identical(ours.reset(), theirs.reset())
    theirs.action_space.seed(0)
    finished = 0
    for step in range(steps):
        assert_identical(ours.reset_infos, theirs.reset_infos)
        actions = np.array([theirs.action_space.sample() for _ in range(theirs.num_envs)])
        expected = comparable(theirs.step(actions))
        assert_identical(comparable(ours.step(actions)), expected)
        finished += expected[2].sum()
        after_step(step)
    return finished


@pytest.mark.mostly_long
@pytest.mark.parametrize("num_workers", [None, 2])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1", "Blackjack-v1"])
def test_step_for_step_through_kills(pair, env_id, num_workers):
    def kill(step):
        if step in (13, 40):
            os.kill(ours.worker_pids[1], signal.SIGKILL)

    ours, theirs = pair(
        env_id, options={"num_workers": num_workers}, env_kwargs={"max_episode_steps": 17}
    )
    assert isinstance(ours, vec_env.VecEnv) and ours.metadata == theirs.metadata
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    assert assert_same_steps(ours, theirs, 60, kill) >= 9
    assert [fault.recovery for fault in ours.faults] == ["replayed"] * 2


def test_dict_observations_and_rewards_keep_their_types_under_its_wrappers(pair):
    def make():
        env = wrappers.TimeAwareObservation(gymnasium.make("CartPole-v1"), flatten=False)
        return wrappers.TransformReward(env, np.float32)

    ours, theirs = (vec_env.VecNormalize(envs, norm_obs_keys=["obs"]) for envs in pair(make))
    assert assert_same_steps(ours, theirs, 60) >= 3
    assert ours.get_original_reward().dtype == np.float32


def test_seeds_and_options_hold_for_one_reset(pair):
    both = pair(Counter)
    for options in ([{"level": 1}, {}, {"level": 3}], {"level": 4}, None):
        for envs in both:
            envs.set_options(options)
        assert_identical(*(envs.reset() for envs in both))
        assert_identical(*(envs.get_attr("options") for envs in both))
    assert both[0].get_attr("options") == [None] * 3


@pytest.mark.parametrize("indices", [None, 1, -1, [2, 0], [1, 1], []])
def test_attributes_and_methods_by_index(pair, indices):
    answers = []
    for envs in pair(Counter, options={"num_workers": 2}):
        envs.set_attr("length", 7, indices)
        answers.append(
            (
                envs.get_attr("length"),
                envs.get_attr("length", indices),
                envs.env_method("run", dict, [("a", 1)], b=2, indices=indices),
                envs.env_method("reset", seed=3, indices=indices),
                envs.get_attr("resets"),
                [
                    envs.env_is_wrapped(kind, indices)
                    for kind in (Monitor, gymnasium.Wrapper, wrappers.TimeLimit)
                ],
                [envs.has_attr(name) for name in ("length", "poke", "missing")],
            )
        )
    assert_identical(*answers)


def test_get_attr_calls_nothing_and_mistakes_cost_nothing(pair):
    envs, _ = pair(Counter)
    envs.reset()
    envs.set_attr("function", abs)
    assert envs.get_attr("function") == [abs] * 3
    for error, mistake in (
        (AttributeError, lambda: envs.get_attr("missing")),
        (TypeError, lambda: envs.env_method("length")),
        (IndexError, lambda: envs.get_attr("length", [0, 3])),
    ):
        with pytest.raises(error):
            mistake()
    assert envs.step(ZEROS[:3])[0][:, 1].tolist() == [1] * 3


def test_a_wrapper_is_recognised_in_a_worker_that_has_only_a_copy_of_its_class(closing):
    class Local(gymnasium.Wrapper):
        pass

    envs = closing(SubprocVecEnv([lambda: Local(Counter()), Counter]))
    assert envs.env_is_wrapped(Local) == [True, False]


def test_a_monitors_log_has_each_episode_once_through_kills(closing):
    envs = closing(SubprocVecEnv([lambda: Monitor(Counter(3), "log")], "fork"))
    envs.reset()
    for step in range(12):
        if step % 4 == 3:
            kill_worker(envs, 0)
        envs.step([0])
    envs.close()
    rows = Path("log.monitor.csv").read_text().splitlines()[2:]
    assert [row.split(",")[:2] for row in rows] == [["3.0", "3"]] * 4


def test_images(pair):
    both = pair("CartPole-v1", 2)
    for envs in both:
        envs.reset()
    assert_identical(*(envs.get_images() for envs in both))
    assert_identical(*(envs.render() for envs in both))
    with pytest.warns(UserWarning, match="no images"):
        assert pair(Counter)[0].get_images() == [None] * 3


def test_a_lost_episode_looks_like_a_time_limit(pair):
    envs, _ = pair(Counter, options={"replay": False})
    first = envs.reset()
    kill_worker(envs, 1)
    observations, rewards, dones, infos = envs.step(ZEROS[:3])
    assert dones.tolist() == [False, True, False] and rewards.tolist() == [1, 0, 1]
    assert infos[1]["TimeLimit.truncated"] and infos[1]["fault"] is envs.faults[0]
    assert_identical(infos[1]["terminal_observation"], first[1])
    assert observations[1, 1] == 0


def test_by_default_it_uses_a_forkserver_and_envs_may_differ_in_bounds(closing):
    boxes = [spaces.Box(0, high, (1,)) for high in (1, 2)]
    factories = [functools.partial(Fixed, box, box.low, None, box) for box in boxes]
    envs = closing(SubprocVecEnv(factories))
    assert envs._envs.context == "forkserver" and envs.action_space == boxes[0]
    envs.reset()
    envs.step_async(np.zeros((2, 1)))
    assert envs.waiting
    assert envs.reset().shape == (2, 1) and not envs.waiting
    envs.close()
    assert envs.closed


@in_a_fork
def test_installed_defaults_apply_but_never_overwrite_a_batch():
    vecenv.install(num_workers=1, context="fork", copy=False, batch_size=9)
    envs = SubprocVecEnv([Counter] * 3)
    first = envs.reset()
    envs.step(ZEROS[:3])
    assert first[:, 1].tolist() == [0] * 3
    assert (envs.num_workers, envs._envs.context) == (1, "fork")
    with pytest.raises(TypeError, match="`copy`"):
        SubprocVecEnv([Counter], copy=False)


@pytest.mark.skipif(not HAS_TORCH, reason="needs torch; see `make test-integrations`")
def test_ppo_learns_the_same_weights_through_kills(pair):
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)

    def train(envs, kills):
        def callback(variables, _):
            if kills and variables["n_steps"] == 40:
                os.kill(envs.worker_pids[1], signal.SIGKILL)
            return True

        model = PPO("MlpPolicy", envs, n_steps=128, n_epochs=2, seed=0, device="cpu")
        return model.learn(1536, callback).policy.parameters_to_vector()

    ours, theirs = pair("CartPole-v1")
    assert_identical(train(ours, True), train(theirs, False))
    assert len(ours.faults) == 4


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Blackjack-v1"])
def test_a_loaded_state_goes_on_as_the_original_class_does(pair, env_id):
    saving, theirs = pair(env_id, env_kwargs={"max_episode_steps": 17})
    loading, _ = pair(env_id, options={"num_workers": 1}, env_kwargs={"max_episode_steps": 17})
    assert_same_steps(saving, theirs, 25)
    actions = np.ones(3, np.int64)
    latest = comparable(saving.step(actions))[0]
    theirs.step(actions)
    for envs in (saving, theirs):
        envs.seed(77)
        envs.action_space.seed(3)
    observations, infos = loading.load_state_dict(saving.state_dict())
    assert_identical(observations, latest)
    assert len(infos) == 3 and all("exact" in info for info in infos)
    assert loading.reset_infos == theirs.reset_infos
    for _ in range(40):
        ours, expected = (
            comparable(envs.step(np.array([envs.action_space.sample() for _ in range(3)])))
            for envs in (loading, theirs)
        )
        assert_identical(ours, expected)
    assert_identical(loading.reset(), theirs.reset())
    assert loading.get_attr("episode_returns") == theirs.get_attr("episode_returns")


@pytest.mark.skipif(not HAS_TORCH, reason="needs torch; see `make test-integrations`")
def test_ppo_goes_on_to_the_same_weights_from_a_checkpoint(pair):
    import torch
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    first, second = (pair("CartPole-v1")[0] for _ in range(2))
    model = PPO("MlpPolicy", first, n_steps=128, n_epochs=2, seed=0, device="cpu").learn(768)
    model.save("model")
    torch.save(first.state_dict(), "envs.pt")
    generators = torch.get_rng_state(), np.random.get_state()
    expected = model.learn(768, reset_num_timesteps=False).policy.parameters_to_vector()

    model = PPO.load("model", second, device="cpu", force_reset=False)
    second.load_state_dict(torch.load("envs.pt", weights_only=True))
    torch.set_rng_state(generators[0])
    np.random.set_state(generators[1])
    model.learn(768, reset_num_timesteps=False)
    assert_identical(model.policy.parameters_to_vector(), expected)


def test_with_no_workers(pair):
    ours, theirs = pair("CartPole-v1", options={"num_workers": 0})
    assert_same_steps(ours, theirs, 40)
    assert ours.worker_pids == [os.getpid()] * 3
