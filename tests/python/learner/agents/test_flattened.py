"""`flattened()`: a Gymnasium vector env with a row for each agent of each env."""

import numpy as np
import pytest
from gymnasium.wrappers import vector

import vecenv
from support import assert_identical, go_on_alike, kill_worker
from support.games import Relay, spread, tag
from vecenv.pettingzoo import ParallelVectorEnv


@pytest.fixture
def play(closing):
    return lambda game, **options: closing(ParallelVectorEnv([game] * 2, **options))


@pytest.mark.parametrize("game", [spread, Relay])
def test_rows_are_the_agents_of_each_env(play, mode, game):
    flat, envs = play(game, autoreset_mode=mode).flattened(), play(game, autoreset_mode=mode)
    agents = envs.possible_agents

    def rows(each):
        return np.array([each[agent][env] for env in range(2) for agent in agents])

    assert_identical(flat.reset(seed=0)[0], rows(envs.reset(seed=0)[0]))
    ends = 0
    for _ in range(20):
        actions = flat.action_space.sample()
        observations, rewards, terminated, truncated, infos = flat.step(actions)
        expected = envs.step({agent: actions[i::3] for i, agent in enumerate(agents)})
        assert observations in flat.observation_space
        assert_identical([observations, rewards], [rows(expected[0]), rows(expected[1])])
        assert_identical(infos["alive"], rows(expected[4]["alive"]))
        has_ended = expected[4]["episode_end"]
        assert_identical(truncated if game is spread else terminated, has_ended.repeat(3))
        assert not (terminated if game is spread else truncated).any()
        if game is Relay:
            assert (infos["action_mask"][infos["alive"], 0] == 1).all()
            assert not infos["action_mask"][~infos["_action_mask"]].any()
        if has_ended.any() and mode == "SameStep":
            assert_identical(infos["final_obs"][4], expected[4]["final_obs"][1][agents[1]])
        if has_ended.any() and mode == "Disabled":
            ours = flat.reset(options={"reset_mask": terminated | truncated})[0]
            assert_identical(ours, rows(envs.reset(options={"reset_mask": has_ended})[0]))
        ends += has_ended.sum()
    assert ends == 4


def test_gymnasiums_statistics_give_each_agents_return(play):
    envs = vector.DictInfoToList(vector.RecordEpisodeStatistics(play(Relay).flattened()))
    envs.reset(seed=0)
    for _ in range(7):
        infos = envs.step(np.arange(6) % 3)[4]
    assert [info["episode"]["r"] for info in infos] == [0, 3, 6, 0.375, 3.375, 6.375]


def test_a_rollout_skips_the_rows_of_a_cut_game(play):
    envs = play(Relay, replay=False)
    rollout = vecenv.Rollout(envs.flattened(), 3)
    rollout.reset(seed=0)
    fault = kill_worker(envs, 1)
    _, _, terminated, truncated, infos = rollout.step(np.zeros(6, int))
    assert truncated.tolist() == [False] * 3 + [True] * 3
    assert rollout.skip[0].tolist() == [True, True, False] + [True] * 3
    assert not terminated.any() and infos["fault"].tolist() == [None] * 3 + [fault] * 3


@pytest.mark.parametrize("wrapper", [vector.ClipReward, vector.DictInfoToList])
def test_a_rollout_keeps_each_agents_own_steps_and_end(play, mode, wrapper):
    envs = play(Relay, autoreset_mode=mode).flattened()
    rollout = vecenv.Rollout(wrapper(envs, 0) if wrapper is vector.ClipReward else wrapper(envs), 8)
    rollout.reset(seed=0)
    for _ in range(8):
        rollout.step(np.ones(6, int))
    # The agents 2, 10 and 1 act from these steps. After the seventh, a new game may have begun.
    expected = np.array([[0 <= step - first < 3 for first in (2, 4, 0)] for step in range(8)])
    expected[7, 2] = mode == "SameStep"
    assert_identical(~rollout.skip, np.tile(expected, 2))
    ends = np.argwhere((rollout.terminated & ~rollout.skip)[:, :3]).tolist()
    assert ends == [[2, 2], [4, 0], [6, 1]] and not rollout.truncated.any()


def test_an_agent_that_is_truncated_early_says_so(play):
    class Timed(Relay):
        def step(self, actions):
            observations, rewards, ends, never, infos = super().step(actions)
            return observations, rewards, never, ends, infos

    (envs := play(Timed).flattened()).reset()
    for _ in range(3):
        _, _, terminated, truncated, infos = envs.step(np.ones(6, int))
    assert infos["agent_truncated"].tolist() == [False, False, True] * 2
    assert not (infos["agent_terminated"] | terminated | truncated).any()


def test_each_row_has_its_envs_frame(play):
    class Drawn(Relay):
        def render(self):
            return self.level

    (envs := play(Drawn).flattened()).reset(seed=4)
    assert envs.render() == (4, 4, 4, 5, 5, 5)


def test_it_saves_and_loads(play):
    first, second = play(spread).flattened(), play(spread).flattened()
    first.reset(seed=0)
    observations = first.step(first.action_space.sample())[0]
    assert_identical(second.load_state_dict(first.state_dict())[0], observations)
    assert_identical(second.action_space.sample(), first.action_space.sample())
    go_on_alike(second, first, 10)


def test_infos_that_differ_between_agents_keep_their_values(play):
    class Talking(Relay):
        def reset(self, **arguments):
            return super().reset(**arguments)[0], {1: {"say": 0.5}, 2: {"say": 3}, "map": "isle"}

    infos = play(Talking).flattened().reset()[1]
    assert infos["say"].tolist() == [3, 0, 0.5] * 2 and infos["map"].tolist() == ["isle"] * 6
    assert infos["_say"].tolist() == [True, False, True] * 2


def test_bad_input_is_refused(play):
    with pytest.raises(ValueError, match=r"'adversary_0' has Box.* and 'agent_0' has Box"):
        play(tag).flattened()
    (flat := play(Relay).flattened()).reset()
    with pytest.raises(ValueError, match="only some of the agents of env 1"):
        flat.reset(options={"reset_mask": np.arange(6) < 4})
    with pytest.raises(ValueError, match="2 actions for 6 rows"):
        flat.step([0, 0])
    with pytest.raises(TypeError, match="a batch of 6"):
        flat.step({2: [0, 0], 10: [0, 0], 1: [0, 0]})
