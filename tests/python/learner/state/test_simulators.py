"""Pools of MuJoCo and Atari envs are saved directly, at any step of an episode."""

import functools
import gc
import pkgutil

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from support import assert_identical, assert_same_step, kill_worker
from support.states import assert_resumes, play, started

pytestmark = pytest.mark.filterwarnings("ignore")

BODIES = (
    "Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum "
    "Reacher Swimmer Walker2d"
)
# Gymnasium refuses Pusher-v4 with MuJoCo 3.
ROBOTS = [f"{name}-v{version}" for name in BODIES.split() for version in (5, 4)] + ["Pusher-v5"]
GAMES = ["Pong", "Breakout", "Qbert", "Seaquest", "SpaceInvaders"]


def robot(env_id, steps=50):
    pytest.importorskip("mujoco")
    return lambda: gymnasium.make(env_id, max_episode_steps=steps)


def normalized(env_id):
    inner = robot(env_id)

    def make_env():
        env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(inner()))
        return wrappers.NormalizeReward(wrappers.NormalizeObservation(env))

    return make_env


def atari(game, frames=400):
    """With the usual wrappers. Actions stick in a quarter of the frames, as by default."""
    pytest.importorskip("ale_py")
    pytest.importorskip("cv2")

    def make_env():
        env = gymnasium.make(f"ALE/{game}-v5", frameskip=1, max_num_frames_per_episode=frames)
        env = wrappers.RecordEpisodeStatistics(wrappers.AtariPreprocessing(env))
        return wrappers.FrameStackObservation(env, 4)

    return make_env


SIMULATORS = {
    # Its reward starts from positions that the step before left behind.
    "Ant": functools.partial(normalized, "Ant-v5"),
    "Pong": functools.partial(atari, "Pong"),
}


@pytest.fixture(params=SIMULATORS)
def factory(request):
    return SIMULATORS[request.param]()


def assert_resumes_when_packed_otherwise(make, factory):
    """Into a new pool, and back into the first once that has moved on. Episodes end meanwhile."""
    saving = started(make(factory, 3, num_workers=1), 23)
    loading = make(factory, 3, num_workers=3)
    assert assert_resumes(saving, loading, 110) == [True] * 3
    play(saving, 7)
    assert assert_resumes(loading, saving, 40) == [True] * 3
    assert not saving.faults + loading.faults


@pytest.mark.mostly_long
@pytest.mark.parametrize("env_id", ROBOTS)
def test_robots_go_on_in_a_pool_that_is_packed_otherwise(make, env_id):
    assert_resumes_when_packed_otherwise(make, robot(env_id))


@pytest.mark.mostly_long
@pytest.mark.parametrize("game", GAMES)
def test_games_go_on_in_a_pool_that_is_packed_otherwise(make, game):
    assert_resumes_when_packed_otherwise(make, atari(game))


def test_a_robot_is_saved_at_every_step_without_a_journal(make, mode):
    factory = normalized("Hopper-v5")
    saving, loading = (make(factory, 2, replay=False, autoreset_mode=mode) for _ in range(2))
    started(saving, 0)
    for _ in range(60):
        assert assert_resumes(saving, loading, 1) == [True] * 2
        play(loading, 3)


def test_the_action_that_sticks_comes_back_at_every_step(make):
    saving, loading = (make(atari("Breakout"), 2, replay=False) for _ in range(2))
    started(saving, 0)
    for _ in range(30):
        assert assert_resumes(saving, loading, 1) == [True] * 2
        play(loading, 1)


def test_one_env_branches_into_several_and_the_rest_go_on(make, factory):
    envs, calm = (started(make(factory, 3, num_workers=2), 30) for _ in range(2))
    sources = [2, 1, 2]
    observations, infos = envs.load_state_dict(envs.state_dict(env_ids=[2]), env_ids=[0, 2])
    assert_identical(observations, calm.observations[sources])
    assert infos["exact"].all()
    finished = 0
    for _ in range(110):
        actions = calm.action_space.sample()
        expected = [column[sources] for column in calm.step(actions)[:4]]
        assert_identical(list(envs.step(actions[sources])[:4]), expected)
        finished += expected[2] | expected[3]
    assert finished.all()


def test_a_worker_that_dies_after_a_load_comes_back_exactly(make, factory):
    saving, loading = started(make(factory, 2), 30), make(factory, 2, num_workers=1)
    assert_resumes(saving, loading, 3)
    assert kill_worker(loading, 0).exact
    for _ in range(40):
        actions = saving.action_space.sample()
        assert_same_step(loading.step(actions), saving.step(actions))


@pytest.mark.parametrize(
    "lacking",
    [
        *("mujoco.mj_saveModel", "mujoco.mj_makeConstraint", "mujoco.mjtEnableBit"),
        *("mujoco.MjData.efc_type", "ale_py.ALEState.__setstate__", "ale_py.ALEState.__eq__"),
        *(f"ale_py.ALEInterface.{name}" for name in ("cloneState", "restoreState", "getString")),
    ],
)
def test_a_release_that_lacks_something_is_replayed_and_not_exact(make, monkeypatch, lacking):
    factory = robot("Hopper-v5") if lacking.startswith("mujoco") else atari("Pong")
    # Gymnasium's own modules need some of these as they are imported.
    factory().close()
    owner, _, name = lacking.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(owner), name)
    saving, loading = started(make(factory, 1), 5), make(factory, 1)
    assert assert_resumes(saving, loading, 5) == [False]
    assert not saving.faults + loading.faults


@pytest.mark.parametrize("name", ["HalfCheetah", "Pong"])
def test_the_state_does_not_grow_within_a_long_episode(make, name):
    factory = atari(name, 100_000) if name == "Pong" else robot(f"{name}-v5", 100_000)
    envs, sizes = started(make(factory, 1), 50), []
    for _ in range(6):
        sizes.append(len(envs.state_dict()["data"]))
        results = play(envs, 100)
        assert not np.any([result[2:4] for result in results])
    # Atari's last calls take up to 2 KiB. A journal of these steps would take several times that.
    assert max(sizes) - min(sizes) < 4000


class Heavier:
    """As a value of `set_attr`, it changes the models of the worker that unpickles it."""

    def __reduce__(self):
        return triple_gravity, ()


def triple_gravity():
    for own in gc.get_objects():
        if type(own).__name__ == "HopperEnv":
            own.model.opt.gravity[2] = -30


def test_a_model_that_the_users_code_changed_is_saved_and_undone(make):
    first, second = (started(make(robot("Hopper-v5"), 1), 3) for _ in range(2))
    unchanged = second.state_dict()
    first.set_attr("note", Heavier())
    first.set_attr("note", None)
    for state, gravity in ((first.state_dict(), -30), (unchanged, -9.81)):
        second.load_state_dict(state)
        assert second.get_attr("model")[0].opt.gravity[2] == gravity
