"""Which episodes run, where, and what the policy and the caller see of them."""

import os
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import vecenv
from support import ZEROS, Fixed, Sampler, assert_identical, block_until, once
from support.conformance import case, over_the_network
from support.cuda_double import cuda_fixture  # noqa: F401
from support.evaluations import Walk, Watcher, never, plain_loop, policy

LAYOUTS = {
    "apart": {},
    "packed": {"num_workers": 2},
    "first_ready": {"batch_size": 2},
    "packed_first_ready": {"num_workers": 2, "batch_size": 1},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_episode_runs_once_and_scores_as_in_a_plain_loop(make, mode, layout):
    envs = make(Walk, 5, autoreset_mode=mode, **LAYOUTS[layout])
    seeds = [*range(30), 3, 3]
    results = vecenv.evaluate(envs, policy, seeds)
    assert results == plain_loop(Walk, seeds)
    assert sorted(np.concatenate(envs.get_attr("seeds"))) == sorted(seeds)
    assert sum(envs.get_attr("total_steps")) == sum(result["length"] for result in results)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "native/CartPole-v1"])
def test_cartpole(closing, mode, env_id):
    def lean(observations, infos=None):
        return (observations[:, 2] > 0).astype(np.int64)

    envs = closing(vecenv.make_vec(env_id, 7, num_workers=2, autoreset_mode=mode))
    episodes = [*range(20), {"seed": 1, "options": {"low": 0.1, "high": 0.15}}]
    results = vecenv.evaluate(envs, lean, episodes)
    assert results == plain_loop(lambda: gymnasium.make("CartPole-v1"), episodes, lean)


def test_a_remote_native_pool(serve, connect, closing):
    results = vecenv.evaluate(connect([serve(), serve()], 6), policy, range(20))
    local = closing(vecenv.make_vec("native/CartPole-v1", 1))
    assert results == vecenv.evaluate(local, policy, range(20))


def test_a_free_env_takes_the_next_episode_while_another_is_stuck(make):
    def stall(seed, step):
        if seed == 0:
            block_until("go")
        elif seed == 19:
            Path("go").touch()

    envs = make(lambda: Walk(stall), 2, batch_size=1)
    assert vecenv.evaluate(envs, policy, range(20)) == plain_loop(Walk, range(20))
    assert envs.get_attr("seeds") == ([0], list(range(1, 20)))


def test_the_policy_can_keep_state_for_each_episode(make):
    steps = {}

    def counting(observations, infos):
        assert observations[:, 1].tolist() == infos["seed"].tolist()
        assert all(len(column) == len(observations) for k, column in infos.items() if k != "deep")
        assert len(set(infos["env_id"])) == len(observations)
        for row, index in enumerate(infos["episode_index"]):
            steps[index] = 0 if infos["episode_start"][row] else steps[index] + 1
            assert observations[row, 1:].tolist() == [100 + index, steps[index]]
        actions = policy(observations)
        infos["env_id"][:] = infos["episode_index"][:] = 0
        return actions.tolist()

    results = vecenv.evaluate(make(Walk), counting, range(100, 120))
    assert [steps[index] + 1 for index in range(20)] == [result["length"] for result in results]


def test_rows_of_any_space(make):
    env, seen = Sampler(), {}

    def noting(observations, infos):
        rows = gymnasium.vector.utils.iterate(envs.observation_space, observations)
        for index, row in zip(infos["episode_index"], rows):
            seen.setdefault(index, []).append(row)
        return ZEROS[: len(infos["env_id"])]

    envs = make(Sampler)
    for seed, result in enumerate(vecenv.evaluate(envs, noting, range(12))):
        wanted = [env.reset(seed=seed)[0], *(env.step(0)[0] for _ in range(result["length"] - 1))]
        assert data_equivalence(seen[seed], wanted, exact=True)


def test_an_envs_own_keys_are_kept(make):
    def checking(observations, infos):
        assert infos["own_episode_index"][0] == "b" and infos["episode_index"][0] == 0
        return [0]

    info = {"env_id": "a", "episode_index": "b", "fault": {"c": 1}, "_d": 2}
    envs = make(lambda: Fixed(spaces.Discrete(2), 0, info))
    assert vecenv.evaluate(envs, checking, [0], max_steps=2)[0]["info"] == info


def test_options_go_to_their_own_episodes(make):
    def episodes():
        options = {"goal": {"at": np.zeros(2, np.float32)}}
        for seed in np.arange(9):
            options["length"] = seed + 1
            options["goal"]["at"][0] = seed
            yield {"seed": seed, "options": options} if seed % 4 else seed

    envs = make(Walk, 1)
    results = vecenv.evaluate(envs, policy, episodes())
    for seed in (1, 2, 3, 5, 6, 7):
        wanted = {"goal": {"at": np.float32([seed, 0])}, "length": np.int64(seed + 1)}
        assert_identical(results[seed]["options"], wanted)
        assert results[seed]["length"] == seed + 1
    assert results[::4] == plain_loop(Walk, [0, 4, 8])
    vecenv.evaluate(envs, policy, [{"seed": 7, "options": wanted}])
    assert_identical(envs.get_attr("options")[0], wanted)


@pytest.mark.parametrize("max_steps", [1, 9])
def test_max_steps(make, mode, max_steps):
    results = vecenv.evaluate(make(Walk, autoreset_mode=mode), policy, range(20), None, max_steps)
    assert results == plain_loop(Walk, range(20), max_steps=max_steps)


def test_few_episodes_are_spread_over_the_workers_and_other_envs_are_left_alone(make):
    envs = make(Walk, 6, num_workers=2)
    assert vecenv.evaluate(envs, never, []) == []
    assert vecenv.evaluate(envs, policy, np.array([5, 6])) == plain_loop(Walk, [5, 6])
    assert envs.get_attr("seeds") == ([5], [], [], [6], [], [])


def raise_an_error():
    raise vecenv.WorkerCrashError("the policy's own", env_ids=(0,))


@pytest.mark.parametrize("layout", ["apart", "packed_first_ready"])
@pytest.mark.parametrize("ending", ["success", "policy", "actions", "ctrl_c"])
def test_the_pool_is_usable_afterwards(make, layout, ending):
    learner = os.getpid()

    def interrupt():
        os.kill(learner, signal.SIGINT)
        block_until("go")

    def hook(seed, step):
        if ending == "ctrl_c" and seed == 7:
            once("interrupted", interrupt)()

    envs = make(lambda: Walk(hook), autoreset_mode="SameStep", **LAYOUTS[layout])
    error, given = {
        "success": (None, None),
        "policy": (vecenv.WorkerCrashError, Watcher(lambda turn: turn == 9 and raise_an_error())),
        "actions": (ValueError, lambda observations, infos: np.zeros(9, int)),
        "ctrl_c": (KeyboardInterrupt, policy),
    }[ending]
    for use in ("evaluate", "step"):
        if error and (use == "evaluate" or ending == "actions"):
            with pytest.raises(error):
                vecenv.evaluate(envs, given, range(20))
        Path("go").touch()
        if use == "evaluate":
            assert vecenv.evaluate(envs, policy, range(9)) == plain_loop(Walk, range(9))
    envs.reset(seed=0, options={"length": 1})
    assert envs.step(ZEROS)[4]["_final_info"].all()


def test_what_was_under_way_is_dropped(make):
    envs = make(Walk, batch_size=2)
    for begin in (envs.async_reset, envs.reset_async):
        begin(seed=50)
        assert vecenv.evaluate(envs, policy, range(6)) == plain_loop(Walk, range(6))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"episodes": 100}, r"range\(100\)"),
        ({"episodes": {"seed": 1}}, "must be seeds"),
        ({"episodes": [0, None]}, r"episodes\[1\]` needs a seed"),
        ({"episodes": [1.5]}, "not 1.5"),
        ({"episodes": [-1]}, "not -1"),
        ({"episodes": [{"options": {}}]}, "needs a seed"),
        ({"episodes": [{"seed": 0, "level": 2}]}, "the key 'level'"),
        ({"episodes": [{"seed": 0, "options": [1]}]}, "a dict or None"),
        ({"episodes": [{"seed": 0, "options": {"reset_mask": 1}}]}, "reset_mask"),
        ({"max_steps": 0}, "max_steps"),
        ({"policy": None}, "`policy` must be"),
        ({"results": 3}, "must be a path"),
        ({"results": "."}, "regular file"),
        ({"envs": gymnasium.vector.SyncVectorEnv([Walk])}, "vecenv's AsyncVectorEnv"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(make, arguments, cause):
    good = {"envs": make(Walk, 1), "policy": never, "episodes": [0], "results": "scores.jsonl"}
    with pytest.raises((TypeError, ValueError), match=cause):
        vecenv.evaluate(**{**good, **arguments})
    assert not os.listdir()


def test_arrays_on_a_gpu_are_refused(cuda, make):
    with pytest.raises(ValueError, match=r"with a torch\.device"):
        vecenv.evaluate(make(Walk, device="cuda:0"), never, [0])


test_over_the_network = over_the_network(
    case(
        test_each_episode_runs_once_and_scores_as_in_a_plain_loop, mode="SameStep", layout="packed"
    ),
    case(
        test_each_episode_runs_once_and_scores_as_in_a_plain_loop,
        mode="Disabled",
        layout="first_ready",
    ),
    case(test_the_policy_can_keep_state_for_each_episode),
    case(test_max_steps, mode="NextStep", max_steps=9),
)
