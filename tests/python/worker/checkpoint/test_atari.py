"""Atari's checkpoints, which must hold more than the emulator's own state does."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from support import assert_identical
from support.checkpointed import Player, assert_goes_on_from_any_step

ale_py = pytest.importorskip("ale_py")
pytestmark = pytest.mark.filterwarnings("ignore")


def atari(game="Pong", **options):
    return gymnasium.make(f"ALE/{game}-v5", render_mode="rgb_array", **options)


def preprocessed(game):
    pytest.importorskip("cv2")
    env = wrappers.AtariPreprocessing(atari(game, frameskip=1, max_num_frames_per_episode=600))
    return wrappers.RecordEpisodeStatistics(wrappers.FrameStackObservation(env, 4))


def sight(env):
    return env.render(), env.unwrapped.ale.getRAM(), env.unwrapped.ale.lives()


@pytest.mark.mostly_long
@pytest.mark.parametrize("game", ["Pong", "Breakout", "Qbert", "Seaquest", "MsPacman", "Tetris"])
def test_games_with_the_usual_preprocessing(game):
    assert_goes_on_from_any_step(lambda: preprocessed(game), steps=320, look=sight)


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "options",
    [
        {"repeat_action_probability": 0.0},
        {"repeat_action_probability": 0.9},
        {"repeat_action_probability": 1.0},
        {"continuous": True, "repeat_action_probability": 0.6},
        {"obs_type": "ram", "full_action_space": True, "frameskip": (1, 4)},
    ],
    ids=str,
)
def test_the_emulators_options(options):
    assert_goes_on_from_any_step(lambda: atari(**options), steps=200, look=sight)


def test_the_sticky_action_comes_back_at_every_frame():
    saver, other = (Player(atari(frameskip=1, repeat_action_probability=0.5)) for _ in "ab")
    saver.play(60)
    other.play(9, seed=2)
    states, expected = zip(*((saver.save(), *saver.play(1)) for _ in range(90)))
    for time, state in enumerate(states[:-5]):
        assert other.load(state) == []
        assert_identical(other.play(5), list(expected[time : time + 5]))


class Cheating(gymnasium.Wrapper):
    """Keeps the emulator, writes to its memory, and resets the game only every other time."""

    def __init__(self, env):
        super().__init__(env)
        self.ale, self.resets = env.unwrapped.ale, 0

    def reset(self, **options):
        self.resets += 1
        return self.env.reset(**options) if self.resets % 2 else self.env.step(0)[::4]

    def step(self, action):
        self.ale.setRAM(13, int(action))
        self.ale.act(ale_py.Action.LEFT, paddle_strength=0.5)
        return self.env.step(action)


def test_a_users_wrapper_that_drives_the_emulator():
    assert_goes_on_from_any_step(lambda: wrappers.TimeLimit(Cheating(atari()), 15), look=sight)


def test_the_emulator_still_looks_like_one():
    env = Player(atari()).env.unwrapped
    assert isinstance(env.ale, ale_py.ALEInterface) and env.ale.getRAMSize() == 128
    assert type(copy.deepcopy(env).ale) is ale_py.ALEInterface


def test_after_the_envs_own_restore_a_checkpoint_is_not_enough_for_some_frames():
    player = Player(atari())
    player.play(30)
    for _ in range(20):
        state = player.env.unwrapped.clone_state(include_rng=True)
        player.play(2)
        player.env.unwrapped.restore_state(state)
        assert player.checkpoints.save_mid_episode() is None and player.checkpoints.save()[1]
        player.play(6)
        state, expected = player.save(), player.play(5)
        assert player.load(state) == []
        assert_identical(player.play(5), expected)


def test_what_no_checkpoint_holds_is_not_enough():
    hidden = gymnasium.Wrapper(atari())
    hidden.tools = [hidden.unwrapped.ale]
    assert Player(hidden).checkpoints.save_mid_episode() is None
    assert Player(atari(sound_obs=True)).checkpoints.save_mid_episode() is None
    player = Player(atari())
    player.env.unwrapped.ale.setFloat("repeat_action_probability", 0.5)
    player.play(2)
    assert player.checkpoints.save_mid_episode() is None


@pytest.mark.parametrize("options", [{"game": "Boxing"}, {"repeat_action_probability": 0.5}])
def test_another_game_or_setting_is_missing(options):
    player = Player(atari())
    player.play(30)
    assert "OrderEnforcing.env.env" in Player(atari(**options)).load(player.save())


@pytest.mark.parametrize("call", [(0, 99, 1), (0, -1, 1), (2, 128, 0), (2, 0, 256), (7, 0, 0)])
def test_a_call_that_the_emulator_does_not_take_is_refused(call):
    player = Player(atari())
    player.play(30)
    state, before = player.save(), player.env.render()
    data = pickle.dumps(state)
    last = np.array([0, player.env.unwrapped._action_set[0].value, 1], "<f8").tobytes()
    assert last in data
    with pytest.raises(ValueError, match="refused"):
        player.load(pickle.loads(data.replace(last, np.array(call, "<f8").tobytes())))
    assert_identical(player.env.render(), before)


def test_the_size_does_not_grow_with_the_episode():
    player, sizes = Player(atari(obs_type="ram")), []
    for _ in range(8):
        player.play(75)
        sizes.append(len(pickle.dumps(player.save())))
    assert not player.is_done and max(sizes) < 1.2 * min(sizes) < 50_000
