"""ParallelVectorEnv, beside plain loops."""

import functools
import json
import pickle

import gymnasium
import numpy as np
import pytest

import vecenv
from support import Counter, assert_identical, kill_worker, threaded
from support.games import PlainLoop, Relay, spread, tag, zombies
from support.servers import as_served
from vecenv._cli.doctor import command as doctor
from vecenv.pettingzoo import AECVectorEnv, ParallelVectorEnv

ONES = np.ones(4, int)
EVERYONE = {1: ONES, 2: ONES, 10: ONES}


@pytest.fixture
def play(closing):
    def play(factory, num_envs=4, **options):
        factories = factory if isinstance(factory, list) else [factory] * num_envs
        return closing(ParallelVectorEnv(factories, **{"num_workers": 2, **options}))

    return play


@pytest.mark.parametrize("game", [tag, Relay])
def test_results_are_a_plain_loops_through_kills(play, mode, game):
    loop = PlainLoop(envs := play(game, autoreset_mode=mode), game)
    loop.reset(seed=5)
    for env in (0, 3, 0):
        loop.step(6)
        assert kill_worker(envs, env).exact
    loop.step(10)
    assert loop.ends >= 12 and (game is tag or loop.early_deaths)


@pytest.mark.long
def test_a_real_game_in_which_agents_die(play):
    loop = PlainLoop(envs := play(zombies, 2), zombies)
    loop.reset(seed=0)
    while loop.ends < 2 or not loop.early_deaths:
        loop.step(40)
        assert kill_worker(envs, loop.ends % 2).recovery == "replayed"
    loop.step(5)


def test_every_context(play, context):
    loop = PlainLoop(play(Relay, context=context), Relay)
    loop.reset(seed=0)
    loop.step(10)


def test_envs_may_list_their_agents_in_any_order(play):
    envs = play([Relay, lambda: Relay((1, 2, 10))] * 2)
    assert envs.possible_agents == [2, 10, 1]
    loop = PlainLoop(envs, Relay)
    loop.reset(seed=0)
    loop.step(10)


def test_the_global_state_is_batched(play):
    loop = PlainLoop(envs := play(spread), spread)
    loop.reset(seed=0)
    loop.step(3)
    assert_identical(envs.state(), np.stack([game.state() for game in loop.games]))
    (relay := play(Relay)).reset(seed=4)
    assert_identical(relay.state(), {"time": np.array([[0, 4], [0, 5], [0, 6], [0, 7]])})


def test_attributes_are_found_behind_pettingzoos_wrappers(play):
    envs = play(spread)
    envs.set_attr("max_cycles", [1, 2, 3, 4])
    assert envs.get_attr("max_cycles") == (1, 2, 3, 4)
    envs.reset()
    infos = envs.step(dict.fromkeys(envs.possible_agents, ONES))[4]
    assert infos["episode_end"].tolist() == [True, False, False, False]


def test_an_env_behind_those_wrappers_can_forbid_a_replay(play):
    def forbidding():
        env = spread()
        env.unwrapped.vecenv_replay = False
        return env

    (envs := play(forbidding)).reset()
    assert kill_worker(envs, 0).recovery == "truncated"


def test_a_cut_truncates_those_that_were_alive(play, mode):
    envs = play(Relay, replay=False, num_workers=4, autoreset_mode=mode)
    envs.reset(seed=0)
    for _ in range(2):
        envs.step(EVERYONE)
    kill_worker(envs, 1)
    _, rewards, terminations, truncations, infos = envs.step(EVERYONE)
    assert {agent: own[1] for agent, own in truncations.items()} == {1: True, 2: True, 10: False}
    assert not any(own[1] for own in (*rewards.values(), *terminations.values()))
    for key in ("episode_end", "fault_truncated"):
        assert infos[key].tolist() == [False, True, False, False]
    assert infos["alive"][1][1] == (mode == "SameStep") and not infos["alive"][2][1]
    assert envs.state()["time"][:, 0].tolist() == [3, 0, 3, 3]


@pytest.mark.parametrize("game", [tag, Relay])
@pytest.mark.parametrize("steps", [3, 7, 11])
def test_a_saved_game_goes_on_in_another_pool(play, game, steps):
    loop = PlainLoop(play(game), game)
    loop.reset(seed=1)
    loop.step(steps)
    state = pickle.dumps(loop.envs.state_dict())
    loop.envs = play(game, num_workers=3)
    _, infos = loop.envs.load_state_dict(pickle.loads(state))
    for agent, is_alive in infos["alive"].items():
        assert is_alive.tolist() == [agent in own for own in loop.alive]
    loop.step(20)


def test_a_game_loads_just_after_a_same_step_autoreset(play):
    loop = PlainLoop(envs := play(Relay, autoreset_mode="SameStep"), Relay)
    loop.reset(seed=1)
    loop.step(7)
    assert loop.ends == 4
    envs.load_state_dict(envs.state_dict([2]), [2])
    loop.step(8)


def test_a_game_that_declares_itself_complete_is_exact_from_a_checkpoint(play):
    class Complete(Relay):
        vecenv_complete = vecenv_mid_episode = True

    loop = PlainLoop(envs := play(threaded(Complete), replay_bytes=3000), Complete)
    loop.reset(seed=0)
    loop.step(60)
    assert kill_worker(envs, 0).exact
    assert envs.load_state_dict(envs.state_dict())[1]["exact"].all()
    loop.step(10)


@pytest.mark.parametrize("game", [tag, Relay])
def test_through_a_server(serve, connect, game):
    envs = ParallelVectorEnv(connect(serve(as_served([game] * 4), "--allow-call", "state")))
    loop = PlainLoop(envs, game)
    loop.reset(seed=0)
    loop.step(9)
    assert kill_worker(envs, 2).recovery == "replayed"
    loop.step(9)
    assert len(envs.state()["time"] if game is Relay else envs.state()) == 4


def test_send_and_recv_keep_each_envs_own_agents(play):
    envs = play(Relay, batch_size=2)
    envs.async_reset(seed=0)
    lengths = np.zeros(4, int)
    while lengths.min() < 20:
        _, _, terminations, _, infos = envs.recv()
        ids = infos["env_id"]
        assert terminations[1].tolist() == (lengths[ids] % 8 == 3).tolist()
        lengths[ids] += 1
        actions = {agent: ONES[:2] for agent, is_alive in infos["alive"].items() if is_alive.any()}
        envs.send(actions, ids)


def test_each_agent_may_have_several_objectives(play):
    class Twofold(Relay):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, {agent: [own, -1] for agent, own in rewards.items()}, *rest

    (envs := play(Twofold, 2)).reset(seed=0)
    rewards = envs.step({1: [1, 2]})[1]
    assert rewards[1].tolist() == [[1, -1], [2.125, -1]] and rewards[2].tolist() == [[0, 0]] * 2


def test_an_absent_agents_action_is_ignored(play):
    (envs := play(Relay)).reset(seed=0)
    envs.step({1: ONES, 2: [None, "wait", -7, None]})
    assert envs.get_attr("steps") == (1,) * 4


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ({1: ONES, "ghost": ONES}, "action for 'ghost', but env 0 has no such agent"),
        ({2: ONES}, "agent 1 of env 0 is alive, but has no action"),
        ({1: [0, 0, None, 0]}, "agent 1 of env 2 is alive, but has no action"),
        ({1: [0, 0, 0, "up"]}, "agent 1 of env 3 has the action 'up'"),
        ({1: ONES[:3]}, "agent 1 of env 0 needs an action from a batch of 4"),
        ({1: np.array(["up"] * 4)}, "agent 1 of env 0 has the action"),
        ({1: [[0, 1], 0, 0, 0]}, "agent 1 of env 0 has the action"),
        ({1: dict.fromkeys(range(4), 0)}, "agent 1 of env 0 needs an action from a batch of 4"),
        ({1: 1}, "agent 1 of env 0 needs an action from a batch of 4"),
        ([{1: 1}] * 4, "a dict with a batch for each agent"),
    ],
)
def test_bad_actions_step_nothing(play, actions, message):
    (envs := play(Relay)).reset(seed=0)
    with pytest.raises((ValueError, TypeError), match=message):
        envs.step(actions)
    assert envs.get_attr("steps") == (0,) * 4
    envs.step({1: ONES})


class Wider(Relay):
    def action_space(self, agent):
        return gymnasium.spaces.Discrete(3 + (agent == 10))


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        (lambda: Relay((1, 2)), "Env 0 has the agent '10', but env 3 does not"),
        (lambda: Relay((1, 2, 10, 7)), "Env 3 has the agent '7', but env 0 does not"),
        (Counter, "Env 0 has the agent '1', but env 3 does not"),
        (Wider, "Env 3's action_space .* differ at '10'"),
        (lambda: Relay((1, "1")), "a name of its own"),
    ],
)
def test_envs_that_disagree_are_refused(play, odd, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        play([Relay] * 3 + [odd])


def test_an_agent_that_was_not_possible_is_an_error(play):
    class Haunted(Relay):
        def step(self, actions):
            step = super().step(actions)
            self.agents.append("ghost")
            return step

    (envs := play([Relay, Haunted])).reset()
    with pytest.raises(ValueError, match="'ghost' is not among") as caught:
        envs.step({1: [0, 0]})
    assert "env 1" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("kind", "factory", "advice"),
    [
        (ParallelVectorEnv, Counter, "vecenv.AsyncVectorEnv"),
        (AECVectorEnv, Relay, "vecenv.pettingzoo.ParallelVectorEnv"),
    ],
)
def test_the_wrong_class_names_the_right_one(closing, kind, factory, advice):
    with pytest.raises(TypeError, match=advice):
        kind([factory])


def test_spaces_may_be_any_functions(play):
    def game():
        env = Relay()
        env.observation_space = functools.partial(env.observation_space)
        return env

    PlainLoop(play(game), game).reset(seed=0)


@pytest.mark.parametrize("kind", [ParallelVectorEnv, vecenv.AsyncVectorEnv])
def test_what_would_end_a_game_at_its_first_death_refuses_it(closing, kind):
    envs = closing(kind([Relay]))
    with pytest.raises(TypeError, match="envs of one agent"):
        vecenv.evaluate(envs, lambda *_: None, range(1))
    with pytest.raises(TypeError, match="flattened"):
        vecenv.Rollout(envs, 4)


def test_the_doctor_examines_a_game(capfd, closing):
    assert doctor.main(["support.games:Relay", "--json", "--seconds", "0.5"]) == 0
    assert json.loads(capfd.readouterr().out)["env"]["runs"]["status"] == "ok"


def test_it_is_a_name_of_the_package():
    assert vecenv.pettingzoo.ParallelVectorEnv is ParallelVectorEnv


def test_with_no_workers(play):
    loop = PlainLoop(play(Relay, num_workers=0), Relay)
    loop.reset(seed=0)
    loop.step(10)
