"""The step in C gives the bits and the types of Gymnasium's."""

import gc
import random
import sys

import gymnasium
import numpy as np
import pytest

from support import assert_identical, assert_same_run, assert_same_step, kill_worker
from support.accelerated import (
    TASKS,
    Spy,
    assert_saw_the_same,
    needs_a_known_release,
    plain_twin,
    stand_in_for,
)
from support.comparisons import go_on_alike

mujoco = pytest.importorskip("mujoco")
pytestmark = [pytest.mark.filterwarnings("ignore"), needs_a_known_release]


def pair_of(task, **options):
    envs = [gymnasium.make(task, **options).unwrapped for _ in range(2)]
    for env in envs:
        env.reset(seed=0)
    return envs


def compare(ours, theirs, steps, seed=0):
    """Returns the refusals. Some actions are out of bounds, and some are zero."""
    fast, original, refusals = stand_in_for(ours)
    generator = np.random.default_rng(seed)
    for step in range(steps):
        scale = generator.choice([0, 1e-3, 1, 1, 1, 3]) * ours.action_space.high
        action = generator.uniform(-scale, scale).astype(np.float64 if step % 3 else np.float32)
        expected = original(theirs, action)
        assert_identical(fast(ours, action), expected)
        for name in ("qpos", "ctrl", "cfrc_ext"):
            assert_identical(getattr(ours.data, name), getattr(theirs.data, name))
        # It goes on for a while after a termination, where other branches are taken.
        if generator.random() < (0.1 if expected[2] else 0.002):
            assert_identical(ours.reset(), theirs.reset())
    return refusals


@pytest.mark.parametrize("steps", [300, pytest.param(5000, marks=pytest.mark.long)])
@pytest.mark.parametrize("task", TASKS)
def test_every_bit_of_every_task(task, steps):
    assert compare(*pair_of(task), steps) == []


def random_value(name, default, chance):
    if isinstance(default, bool):
        return chance.random() < 0.5
    kind = chance.choice([int, float, np.float64])
    if isinstance(default, tuple):
        ends = [own * chance.uniform(0.8, 1.2) if np.isfinite(own) else own for own in default]
        narrow = (kind(1), kind(2)) if "cost" in name or "force" in name else ends
        return chance.choice([tuple, list])(chance.choice([ends, narrow]))
    return kind(chance.choice([0, -2.7, 1.3, 3.1]))


@pytest.mark.parametrize("task", TASKS)
def test_options_of_any_usual_type_even_if_they_are_set_later(task):
    ours, theirs = pair_of(task)
    words = ("weight", "reward", "range", "terminate", "observation", "use_contact")
    defaults = {
        name: value
        for name, value in vars(ours).items()
        if name.startswith("_") and any(word in name for word in words)
    }
    chance = random.Random(task)
    for seed in range(12):
        values = {name: random_value(name, own, chance) for name, own in defaults.items()}
        values["frame_skip"] = chance.randint(1, 3)
        for env in (ours, theirs):
            vars(env).update(values)
            env.model.opt.timestep *= 0.99
            env.model.body_mass[1] *= 1.01
        assert compare(ours, theirs, 15, seed) == []


@pytest.mark.parametrize("body", [2, "aux_1"])
def test_an_ants_main_body_by_index_or_by_name(body):
    assert compare(*pair_of("Ant-v5", main_body=body), 30) == []


def test_a_model_of_another_shape():
    assert compare(*pair_of("Ant-v5", xml_file="humanoid.xml", healthy_z_range=(1, 2)), 60) == []


@pytest.mark.parametrize(
    "options",
    [
        {"ctrl_cost_weight": np.float32(0.1)},
        {"ctrl_cost_weight": np.ones(8)},
        {"healthy_reward": 1 << 40},
        {"terminate_when_unhealthy": 1},
        {"healthy_z_range": np.array([0.2, 1])},
        {"contact_force_range": (0, 1)},
        {"contact_force_range": (None, 1)},
    ],
    ids=str,
)
def test_an_unusual_option_is_left_to_python(options):
    assert compare(*pair_of("Ant-v5", **options), 20) == [
        "one of its attributes has an unusual type or value"
    ]


@pytest.mark.parametrize(
    "action",
    [[0.5] * 3, np.ones(3, int), np.ones(6)[::2], np.ones(3, np.float16), np.full(3, 1e30, "f4")],
    ids=repr,
)
def test_an_unusual_action_is_left_to_python(action):
    ours, theirs = pair_of("Hopper-v5")
    assert_identical(stand_in_for(ours)[0](ours, action), theirs.step(action))


@pytest.mark.parametrize("shape", [(2,), (1, 3), ()])
def test_an_action_of_the_wrong_shape_raises_gymnasiums_error(shape):
    env, _ = pair_of("Hopper-v5")
    with pytest.raises(ValueError, match="Action dimension mismatch"):
        stand_in_for(env)[0](env, np.ones(shape))
    assert env.data.time == 0


def test_an_error_in_mujoco_is_an_exception():
    def fail(model, data):
        raise KeyError("from a callback")

    env, _ = pair_of("Hopper-v5")
    fast = stand_in_for(env)[0]
    mujoco.set_mjcb_control(fail)
    try:
        with pytest.raises(KeyError, match="from a callback"):
            fast(env, np.zeros(3))
    finally:
        mujoco.set_mjcb_control(None)


def test_a_model_that_is_loaded_anew_is_followed_and_the_old_one_is_let_go():
    ours, theirs = pair_of("Reacher-v5")
    fast, original, refusals = stand_in_for(ours)
    for turn in range(30):
        for env in (ours, theirs):
            env.model = mujoco.MjModel.from_xml_path(env.fullpath)
            env.model.actuator_gear[:, 0] += turn
            env.data = env.data if turn % 2 else mujoco.MjData(env.model)
        assert_identical(fast(ours, np.ones(2)), original(theirs, np.ones(2)))
    assert refusals == []
    gc.collect()
    before = sys.getallocatedblocks()
    for _ in range(1000):
        ours.data = mujoco.MjData(ours.model)
        fast(ours, np.ones(2))
    gc.collect()
    assert sys.getallocatedblocks() - before < 300


@pytest.mark.parametrize("task", ["Ant-v4", "Humanoid-v5", "InvertedDoublePendulum-v5"])
def test_a_step_keeps_no_reference(task):
    env = pair_of(task, **({"frame_skip": 1} if "v5" in task else {}))[0]
    fast, action = stand_in_for(env)[0], np.zeros(env.action_space.shape)
    held = (env, env.model, env.data, action, env.init_qpos, np.dtype(float))
    fast(env, action)
    while gc.collect():
        pass
    before = sys.getallocatedblocks(), list(map(sys.getrefcount, held))
    for _ in range(1000):
        fast(env, action)
    gc.collect()
    assert sys.getallocatedblocks() - before[0] < 300
    assert list(map(sys.getrefcount, held)) == before[1]


@pytest.mark.mostly_long
@pytest.mark.parametrize("task", TASKS)
def test_a_pool_through_resets_kills_and_a_saved_state(make, task):
    def factory():
        return Spy(gymnasium.make(task, max_episode_steps=35))

    ours, theirs = make(factory, 2, num_workers=1), plain_twin(factory, 2)
    assert assert_same_run(ours, theirs, 80) > 0
    assert kill_worker(ours, 0).exact
    go_on_alike(ours, theirs, 30)
    loaded = make(factory, 2)
    loaded.load_state_dict(ours.state_dict())
    go_on_alike(loaded, theirs, 60)
    assert_saw_the_same(loaded, theirs)
    for stats in (ours.stats(), loaded.stats()):
        assert stats.accelerated == (f"{task[:-3]}Env",) and not stats.not_accelerated


def test_a_replacement_from_its_factory_is_accelerated_and_exact(make, context, mode):
    def factory():
        return gymnasium.make("Hopper-v5")

    ours, theirs = (
        make(factory, 2, context=context, autoreset_mode=mode, accelerate=is_on)
        for is_on in (True, False)
    )
    assert_same_run(ours, theirs, 60)
    assert kill_worker(ours, 0).exact
    assert_same_run(ours, theirs, 60, assert_same_step)
    assert [envs.stats().accelerated for envs in (ours, theirs)] == [("HopperEnv",), ()]
