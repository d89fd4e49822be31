"""Proves each class on the built-in list, and tries what a factory can do to spoil one."""

import contextlib
import copy
import functools
import importlib
import itertools
import mmap
import random

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.classic_control import CartPoleEnv

from support import assert_identical, run_script
from support.checkpointed import Player, assert_goes_on_from_any_step, is_plain_for_the_bridge
from vecenv._common.api_adapters import StableBaselinesEnv
from vecenv._worker.checkpoint.builtin_envs import CLASSES
from vecenv._worker.checkpoint.checkpoints import Checkpoints

pytestmark = pytest.mark.filterwarnings("ignore")


def made(name, **options):
    try:
        return gymnasium.make(name, max_episode_steps=25, **options)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        pytest.skip(str(error))


def latest(name, **options):
    versions = [own.version for own in gymnasium.registry.values() if own.id.startswith(f"{name}-")]
    return lambda: made(f"{name}-v{max(versions)}", **options)


def simulated(name):
    mujoco = pytest.importorskip("mujoco")
    if name == "Pusher-v4" and int(mujoco.__version__.split(".")[0]) >= 3:
        pytest.skip("it needs MuJoCo 2")
    return made(name)


def atari(game="Pong", **options):
    return made(f"ale_py:ALE/{game}-v5", **options)


def around(wrapper, *arguments, env=latest("Pendulum"), needs="numpy"):  # noqa: B008
    def make_env():
        pytest.importorskip(needs)
        return getattr(wrappers, wrapper)(env(), *arguments)

    return make_env


ROBOTS = "Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum"
ROBOTS += " Pusher Reacher Swimmer Walker2d"
SIMPLE = "Acrobot CartPole MountainCar MountainCarContinuous Pendulum Blackjack CliffWalking Taxi"
# Each key is the id of the env, or the name of the class, that it proves.
CASES = {
    **{name: latest(name) for name in SIMPLE.split()},
    "FrozenLake": latest("FrozenLake", map_name="8x8"),
    **{
        f"{name}-v{version}": functools.partial(simulated, f"{name}-v{version}")
        for name, version in itertools.product(ROBOTS.split(), (4, 5))
    },
    "AtariEnv": lambda: atari("Breakout", repeat_action_probability=0.9, frameskip=(2, 5)),
    "AtariPreprocessing": around("AtariPreprocessing", env=lambda: atari(frameskip=1), needs="cv2"),
    "FrameStackObservation": around("FrameStackObservation", 3, env=atari),
    "GrayscaleObservation": around("GrayscaleObservation", env=atari),
    "ResizeObservation": around("ResizeObservation", (32, 32), env=atari, needs="cv2"),
    "FilterObservation": around("FilterObservation", [0, 2], env=latest("Blackjack")),
    "FlattenObservation": around("FlattenObservation", env=latest("Blackjack")),
    **{
        name: around(name, *arguments)
        for name, *arguments in [
            *(["Autoreset"], ["OrderEnforcing"], ["PassiveEnvChecker"], ["TimeLimit", 9]),
            *(["RecordEpisodeStatistics"], ["StickyAction", 0.5], ["DelayObservation", 2]),
            *(["MaxAndSkipObservation"], ["NormalizeObservation"], ["TimeAwareObservation"]),
            *(["NormalizeReward"], ["ClipAction"], ["RescaleAction", 0.0, 1.0]),
            *(["DtypeObservation", np.float64], ["RescaleObservation", 0.0, 1.0]),
            *(["ReshapeObservation", (3, 1)], ["ClipReward", -2.0, 0.0]),
        ]
    },
}


def test_the_list_and_the_cases_agree():
    def class_of(name):
        for spec in gymnasium.registry.values():
            if name in (spec.id, spec.name) and spec.namespace is None:
                return tuple(spec.entry_point.split(":"))
        return ("ale_py.env" if name == "AtariEnv" else getattr(wrappers, name).__module__), name

    assert {class_of(name) for name in CASES} == CLASSES


def play(env, episode):
    """All that one episode gives. Only the first has a seed."""
    actions = copy.deepcopy(env.action_space)
    actions.seed(episode)
    results = [copy.deepcopy(env.reset(seed=None if episode else 1))]
    while len(results) == 1 or not any(results[-1][2:4]):
        results.append(copy.deepcopy(env.step(actions.sample())))
        # It is the time on the clock.
        results[-1][4].get("episode", {}).pop("t", None)
    return results


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", CASES)
def test_a_restored_env_goes_on_bit_for_bit(name):
    old = CASES[name]()
    writers = {pickles: Checkpoints(old, pickles) for pickles in (False, True)}
    saved, episodes = {}, []
    for episode in range(7):
        if episode in (3, 4):
            pickles = episode == 4
            saved[episode] = pickles, *writers[pickles].save()
        episodes.append(play(old, episode))
    for first, (pickles, checkpoint, is_complete) in saved.items():
        new = CASES[name]()
        own = Checkpoints(new, pickles)
        assert own.is_builtin and is_complete and is_plain_for_the_bridge(checkpoint)
        assert own.restore(checkpoint, only_wrappers=False, may_warm_up=False) == []
        assert_identical([play(new, episode) for episode in range(first, 7)], episodes[first:])
        assert own.save()[1]


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", CASES)
def test_it_goes_on_from_any_step_in_a_fresh_env_and_in_a_used_one(name):
    assert_goes_on_from_any_step(CASES[name])


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", CASES)
def test_a_used_env_goes_back_to_before_a_reset_and_to_its_factorys_state(name):
    player = Player(CASES[name]())
    unused = player.save()
    first = player.play(40)
    before_reset = player.checkpoints.save()[0], player.time, True
    player.is_done = True
    later = player.play(40)
    for state, expected in [((None, 0, True), first), (before_reset, later), (unused, first)]:
        assert player.load(state) == []
        assert_identical(player.play(40), expected)


@pytest.mark.mostly_long
@pytest.mark.parametrize("name", [*SIMPLE.split(), "FrozenLake"])
def test_an_env_that_has_drawn_itself_is_still_saved_whole(name, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    pytest.importorskip("pygame")
    saver, other = (Player(latest(name, render_mode="rgb_array")()) for _ in "ab")
    saver.play(5)
    picture = saver.env.render()
    state = saver.save()
    for player in (other, saver):
        player.play(3)
        assert player.load(state) == [] and player.checkpoints.save()[1]
        assert_identical(player.env.render(), picture)


class Heir(CartPoleEnv):
    pass


def changed(**attributes):
    env = CartPoleEnv()
    vars(env).update(attributes)
    return env


SHARED = np.random.default_rng(0)
SPOILED = {
    "a subclass": Heir,
    "a method of its own": lambda: changed(step=lambda action: None),
    "an importable function": lambda: changed(reset=importlib.reload),
    "a partial": lambda: changed(step=functools.partial(print)),
    "a value with state": lambda: changed(gravity=itertools.count()),
    "the user's object": lambda: changed(gravity=type("Drifting", (float,), {})(9.8)),
    "the user's space": lambda: changed(action_space=type("Own", (gymnasium.Space,), {})()),
    "shared memory": lambda: changed(gravity=np.frombuffer(mmap.mmap(-1, 8))),
    "the global generator": lambda: changed(_np_random=np.random.mtrand._rand),
    "a shared generator": lambda: changed(_np_random=SHARED),
    "a window": lambda: CartPoleEnv(render_mode="human"),
    "its own denial": lambda: changed(vecenv_complete=False),
    "the user's function": lambda: wrappers.TransformReward(CartPoleEnv(), abs),
}


@pytest.mark.parametrize("name", SPOILED)
def test_what_takes_an_env_off_the_list(name):
    own = Checkpoints(SPOILED[name](), pickles=True)
    assert not (own.is_builtin or own.is_declared or own.save()[1]) and len(own.unknown_layers) == 1


@pytest.mark.parametrize(("kind", "name"), [(CartPoleEnv, "step"), (gymnasium.Env, "reset")])
def test_a_patched_class_is_off_the_list(monkeypatch, kind, name):
    original = getattr(kind, name)
    monkeypatch.setattr(kind, name, functools.wraps(original)(lambda *own: original(*own)))
    assert Checkpoints(CartPoleEnv(), pickles=True).unknown_layers == ["CartPoleEnv"]


def test_a_patch_that_comes_later_makes_checkpoints_incomplete():
    env = CartPoleEnv()
    own = Checkpoints(env, pickles=True)
    env.step = importlib.reload
    assert not own.save()[1]


def test_a_mujoco_callback_takes_its_envs_off_the_list():
    mujoco, env = pytest.importorskip("mujoco"), simulated("Hopper-v5")
    with contextlib.ExitStack() as stack:
        mujoco.set_mjcb_control(lambda model, data: None)
        stack.callback(mujoco.set_mjcb_control, None)
        assert Checkpoints(env, pickles=True).unknown_layers == ["HopperEnv"]


def test_an_emulator_that_writes_files_is_off_the_list():
    env = atari()
    env.unwrapped.ale.setString("record_screen_dir", ".")
    assert Checkpoints(env, pickles=True).unknown_layers == ["AtariEnv"]


def test_what_leaves_an_env_on_the_list():
    env = wrappers.TimeLimit(changed(gravity=3.0, vecenv_replay=True), 5)
    env.reset(seed=1)
    assert Checkpoints(StableBaselinesEnv(lambda: env), pickles=True).is_builtin


def heavier(index):
    env = simulated("Hopper-v5").unwrapped
    env.model.body_mass[1] += index
    return env


@pytest.mark.parametrize(
    ("make_env", "name"),
    [
        (lambda index: changed(gravity=random.Random(index).random()), "CartPoleEnv.gravity"),
        (
            lambda index: made("FrozenLake-v1", desc=["SF", "FG" if index else "HG"]).unwrapped,
            "FrozenLakeEnv.P",
        ),
        (heavier, "HopperEnv.model"),
    ],
)
def test_a_factory_that_builds_another_env_the_second_time_is_found_out(make_env, name):
    checkpoint = Checkpoints(make_env(0), pickles=True).save()[0]
    assert Checkpoints(make_env(0), pickles=True).restore(checkpoint, False, False) == []
    assert name in Checkpoints(make_env(1), pickles=True).restore(checkpoint, False, False)


def test_checking_imports_no_simulator():
    script = """
        import sys, gymnasium
        from vecenv._worker.checkpoint.checkpoints import Checkpoints
        own = Checkpoints(gymnasium.make("CartPole-v1"), pickles=True)
        print(own.save()[1], {"mujoco", "ale_py", "jax"} & set(sys.modules))
    """
    assert run_script(script) == "True set()\n"
