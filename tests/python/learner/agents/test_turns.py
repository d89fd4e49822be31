"""AECVectorEnv, beside PettingZoo's own `agent_iter` loop."""

import functools
import itertools
import re
import subprocess
import sys

import gymnasium
import numpy as np
import pettingzoo
import pytest
from mpe2 import simple_speaker_listener_v4

from support import ROOT, kill_worker
from support.games import Cards, assert_row
from support.servers import as_served
from vecenv.pettingzoo import AECVectorEnv

GAMES = {
    "tictactoe": functools.partial(pettingzoo.make, "aec", "classic/tictactoe-v3"),
    "connect four": functools.partial(pettingzoo.make, "aec", "classic/connect_four-v3"),
    "poker": functools.partial(pettingzoo.make, "aec", "classic/texas_holdem-v4"),
    "different spaces": simple_speaker_listener_v4.env,
}


@pytest.fixture
def play(closing):
    def play(name, **options):
        return closing(AECVectorEnv([GAMES[name]] * 3, **{"num_workers": 2, **options}))

    return play


def turns(game, seed):
    """Yields each turn of game after game, with the random legal move that it then makes."""
    random = np.random.default_rng(seed)
    for count in itertools.count():
        game.reset(seed=None if count else seed)
        for agent in game.agent_iter():
            observation, _, terminated, truncated, _ = last = game.last()
            action = None
            if not (terminated or truncated):
                everything = np.ones(game.action_space(agent).n)
                mask = observation["action_mask"] if type(observation) is dict else everything
                action = random.choice(np.flatnonzero(mask))
            yield agent, last, action, action is None and len(game.agents) == 1
            game.step(action)


class Follower:
    def __init__(self, envs, name):
        self.envs, self.ends = envs, 0
        self.is_shared = name != "different spaces"
        self.games = [turns(GAMES[name](), seed) for seed in range(3)]
        observations, infos = envs.reset(seed=0)
        self._check(observations, None, None, None, infos)

    def _check(self, observations, *rest):
        *outcomes, infos = rest
        self.turns = [next(game) for game in self.games]
        for row, (agent, last, action, is_last) in enumerate(self.turns):
            assert self.envs.possible_agents[infos["agent"][row]] == agent
            assert infos["alive"][row] == (action is not None)
            if self.is_shared:
                assert_row(observations, row, last[0])
            for other in () if self.is_shared else self.envs.possible_agents:
                assert_row(observations[other], row, last[0] if other == agent else None)
            if outcomes[0] is not None:
                assert [own[row] for own in outcomes] == list(last[1:4])
                assert infos["episode_end"][row] == is_last
            self.ends += is_last

    def step(self, count):
        for _ in range(count):
            actions = [action for _, _, action, _ in self.turns]
            if not self.is_shared:
                actions = {
                    mover: [own if agent == mover else None for agent, _, own, _ in self.turns]
                    for mover in self.envs.possible_agents
                }
            self._check(*self.envs.step(actions))


@pytest.mark.parametrize("name", GAMES)
def test_rows_are_those_of_agent_iter_through_kills(play, name):
    follower = Follower(envs := play(name), name)
    for env in (0, 2, 1):
        follower.step(25)
        assert kill_worker(envs, env).exact
    follower.step(35)
    assert follower.ends >= 6


@pytest.mark.parametrize("name", ["tictactoe", "poker"])
def test_saved_games_go_on_in_another_pool(play, name):
    follower = Follower(play(name), name)
    for steps in (3, 5, 6):
        follower.step(steps)
        state = follower.envs.state_dict()
        follower.envs = play(name, num_workers=3)
        infos = follower.envs.load_state_dict(state)[1]
        assert infos["alive"].tolist() == [own[2] is not None for own in follower.turns]
    follower.step(30)


def test_through_a_server(serve, connect):
    envs = AECVectorEnv(connect(serve(as_served([GAMES["tictactoe"]] * 3)), 3))
    follower = Follower(envs, "tictactoe")
    follower.step(12)
    assert kill_worker(envs, 0).recovery == "replayed"
    follower.step(12)


def test_a_cut_ends_the_game_at_one_row(play):
    (envs := play("tictactoe", replay=False, num_workers=3)).reset(seed=0)
    envs.step([0, 0, 0])
    kill_worker(envs, 1)
    _, rewards, terminated, truncated, infos = envs.step([1, 1, 1])
    for column in (truncated, infos["fault_truncated"], infos["episode_end"], ~infos["alive"]):
        assert column.tolist() == [False, True, False]
    assert infos["agent"].tolist() == [0, 1, 0] and not rewards.any() and not terminated.any()
    observations, *_, infos = envs.step([2, None, 2])
    assert infos["alive"].all() and observations["action_mask"].sum(axis=1).tolist() == [6, 9, 6]


def test_without_autoreset_a_finished_game_waits(play):
    (envs := play("tictactoe", autoreset_mode="Disabled")).reset()
    for move in (0, 3, 1, 4, 2, None, None, None):
        infos = envs.step([move] * 3)[4]
    assert infos["episode_end"].all() and not infos["alive"].any()
    infos = envs.reset(options={"reset_mask": np.array([True, False, False])})[1]
    assert infos["alive"].tolist() == [True, False, False]


@pytest.mark.parametrize(
    ("name", "actions", "message"),
    [
        ("tictactoe", [0, None, 0], "'player_1' of env 1 is alive, but has no action"),
        ("tictactoe", [0, 0], "'player_1' of env 0 needs an action from a batch of 3"),
        ("different spaces", {"listener_0": [0] * 3}, "'speaker_0' of env 0 is alive"),
        ("different spaces", {"speaker_0": [0] * 3, "x": [0] * 3}, "action for 'x'"),
    ],
)
def test_bad_actions_step_nothing(play, name, actions, message):
    follower = Follower(envs := play(name), name)
    with pytest.raises(ValueError, match=message):
        envs.step(actions)
    follower.step(2)


MOVE = {"word": ("a", "bc"), "bid": [1, 2]}


@pytest.mark.parametrize("is_served", [False, True])
def test_several_objectives_and_hands_of_any_size(closing, serve, connect, is_served):
    games = connect(serve(as_served([Cards] * 2)), 2) if is_served else [Cards] * 2
    (envs := closing(AECVectorEnv(games))).reset()
    # Once nobody is to move, the actions may be anything.
    steps = [envs.step(actions) for actions in (MOVE, MOVE, MOVE, [None, None], "pass")]
    assert [len(step[0][1]) for step in steps] == [3, 1, 1, 0, 3]
    assert [step[1].tolist() for step in steps] == [[[1, -3], [2, -3]]] * 3 + [[[0, 0]] * 2] * 2
    assert [step[2][0] for step in steps] == [False, False, True, True, False]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"word": ["a", None]}, "agent 0 of env 1 is alive, but has no action"),
        ({"word": "ab"}, "needs an action from a batch of 2"),
        ({"bid": {0: [2, 2], 1: [2, 2]}}, "needs an action from a batch of 2"),
    ],
)
def test_nothing_passes_for_a_missing_action(closing, change, message):
    (envs := closing(AECVectorEnv([Cards] * 2))).reset()
    with pytest.raises(ValueError, match=message):
        envs.step({**MOVE, **change})
    assert envs.get_attr("words") == ([], [])


def test_a_bad_action_is_blamed_on_its_own_env(play):
    (envs := play("tictactoe", replay=False, num_workers=3)).reset()
    kill_worker(envs, 0)
    assert envs.step([0, 0, 0])[4]["alive"].tolist() == [False, True, True]
    with pytest.raises(ValueError, match="of env 1 has the action 'up'"):
        envs.step([None, "up", 1])


def test_a_game_needs_a_reset_and_must_give_observations(closing):
    class Blind(Cards):
        def observe(self, agent):
            pass

    envs = closing(AECVectorEnv([Blind] * 2))
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(MOVE)
    with pytest.raises(ValueError, match="no observation for its live agent 0"):
        envs.reset()


def test_envs_that_differ_only_in_their_agents_are_refused(closing):
    poker = GAMES["poker"]
    with pytest.raises(ValueError, match="Env 1 has the agent 'player_2', but env 0 does not"):
        AECVectorEnv([poker, lambda: poker(num_players=3)])


def test_same_step_autoreset_is_refused(play):
    with pytest.raises(ValueError, match="another's row"):
        play("tictactoe", autoreset_mode="SameStep")


@pytest.mark.long
def test_the_example_learns_to_win():
    output = subprocess.check_output([sys.executable, ROOT / "examples/self_play.py"], text=True)
    before, after = map(int, re.findall(r"won (\d+)%", output))
    assert before < 70 and after > 85
