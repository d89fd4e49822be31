"""MuJoCo's checkpoints: all that an env can read of its data, and the changes to its model."""

import gc
import pickle
import types
import weakref

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

from support import assert_identical, run_script
from support.checkpointed import Declared, Player, assert_goes_on_from_any_step
from vecenv._worker.checkpoint.checkpoints import Checkpoints

mujoco = pytest.importorskip("mujoco")
pytestmark = pytest.mark.filterwarnings("ignore")

TERRAIN = """
    <mujoco>
      <asset><hfield name="hills" nrow="100" ncol="100" size="1 1 1 1"/></asset>
      <worldbody><geom type="hfield" hfield="hills"/></worldbody>
    </mujoco>
"""


def robot(name="Hopper-v5", **options):
    return gymnasium.make(name, max_episode_steps=30, **options)


def sight(env):
    model, data = env.unwrapped.model, env.unwrapped.data
    forces = np.zeros((data.ncon, 6))
    for index, force in enumerate(forces):
        mujoco.mj_contactForce(model, data, index, force)
    names = "qpos qacc xpos xipos geom_xmat cfrc_ext cinert cvel sensordata actuator_force"
    arrays = {name: getattr(data, name).copy() for name in names.split()}
    return arrays, data.time, forces, [(own.geom1, own.geom2, own.dist) for own in data.contact]


@pytest.mark.parametrize("name", ["HalfCheetah-v5", "Ant-v5", "HumanoidStandup-v5"])
def test_derived_fields_and_contacts_are_as_the_last_step_left_them(name):
    sights = []

    def look(env):
        sights.append(sight(env))
        return sights[-1]

    assert_goes_on_from_any_step(lambda: robot(name), points=15, look=look)
    assert any(forces.any() for _, _, forces, _ in sights)


def test_the_usual_wrappers_for_training():
    def make_env():
        env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(robot("Walker2d-v5")))
        env = wrappers.NormalizeObservation(env)
        env = wrappers.TransformObservation(env, lambda x: x.clip(-10, 10), env.observation_space)
        return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda x: np.clip(x, -9, 9))

    assert_goes_on_from_any_step(make_env)


class Randomised(gymnasium.Wrapper):
    """Changes other fields in each episode, and pushes the robot in some steps."""

    def __init__(self, env):
        super().__init__(env)
        self.model, self.episodes = env.unwrapped.model, 0

    def reset(self, **options):
        result = self.env.reset(**options)
        model, factor = self.model, self.np_random.uniform(0.8, 1.2)
        self.episodes += 1
        if self.episodes % 3 == 2:
            model.body_mass[1:] *= factor
            mujoco.mj_setConst(model, mujoco.MjData(model))
        elif self.episodes % 3 == 0:
            model.opt.gravity[2] *= factor
            model.opt.timestep *= factor
            model.geom_friction[:] *= factor
            model.geom_conaffinity[2] ^= 1
            model.vis.headlight.ambient[0] = factor
            model.tex_data[:9] += 1
        return result

    def step(self, action):
        if self.np_random.random() < 0.2:
            self.unwrapped.data.xfrc_applied[1] = self.np_random.normal(size=6)
        return self.env.step(action)


def test_domain_randomisation():
    def make_env():
        env = Randomised(robot())
        # Older releases have another name for it. It is small, so that it has a spare copy.
        env.model.tex_data[:] = 0
        return env

    def look(env):
        model = env.model
        return sight(env), model.vis.headlight.ambient.copy(), model.tex_data[:9].copy()

    if not hasattr(mujoco.MjModel, "tex_data"):
        pytest.skip("it needs MuJoCo 3.2")
    assert_goes_on_from_any_step(make_env, steps=240, points=12, look=look)


def test_a_subclass_is_enough_without_being_complete():
    from gymnasium.envs.mujoco.ant_v5 import AntEnv

    class Seeking(AntEnv):
        def reset_model(self):
            self.goal = self.np_random.normal(size=3)
            return super().reset_model()

        def step(self, action):
            distance = np.linalg.norm(self.goal - self.data.subtree_com[0]) + self.data.ncon
            observation, _, *rest = super().step(action)
            return observation, -distance, *rest

    assert_goes_on_from_any_step(lambda: wrappers.TimeLimit(Seeking(), 20))
    assert Checkpoints(Seeking(), pickles=False).save_mid_episode()[1:] == (False, True)


def test_an_index_in_the_model_is_left_out_and_undone():
    player = Player(robot())
    state = player.save()
    player.env.unwrapped.model.geom_condim[1] = 6
    assert player.checkpoints.save_mid_episode() is None
    checkpoint, is_complete = player.checkpoints.save()
    assert not is_complete
    assert Player(robot()).load((checkpoint, 0, True)) == ["TimeLimit.env.env.env.model"]
    assert player.load(state) == [] and player.env.unwrapped.model.geom_condim[1] == 1


class Terrain(gymnasium.Env):
    vecenv_complete = True

    def __init__(self, height):
        self.model = mujoco.MjModel.from_xml_string(TERRAIN)
        self.model.hfield_data[:50] = height


@pytest.mark.parametrize("height", [0, 0.5])
def test_a_large_array_is_carried_and_is_put_back_only_if_it_was_blank(height):
    old, new = Terrain(height), Terrain(height)
    saver, loader = Checkpoints(old, pickles=False), Checkpoints(new, pickles=False)
    old.model.hfield_data[:] = np.roll(old.model.hfield_data, 100) if height else 0.25
    assert loader.restore(saver.save()[0]) == []
    assert_identical(new.model.hfield_data, old.model.hfield_data)
    assert loader.restore(None) == (["Terrain.model"] if height else [])
    assert new.model.hfield_data.any() == bool(height)


def test_a_model_that_changed_before_the_first_checkpoint_is_still_the_factorys():
    old, new = Player(robot()), Player(robot())
    old.env.unwrapped.model.body_mass[1] = 9
    new.env.unwrapped.model.dof_damping[:] = 3
    assert new.load(old.save()) == []
    assert_identical(new.play(20), old.play(20))


def test_a_callback_is_not_enough():
    player = Player(robot())
    mujoco.set_mjcb_control(lambda model, data: None)
    try:
        assert player.checkpoints.save_mid_episode() is None
    finally:
        mujoco.set_mjcb_control(None)


def test_data_from_another_release_gives_the_arrays_that_both_have():
    old, new = Player(robot()), Player(robot())
    old.play(5)
    state = pickle.loads(pickle.dumps(old.save()).replace(b",cinert:", b",cother:"))
    assert new.load(state) == ["TimeLimit.env.env.env.data"]
    assert_identical(new.play(20), old.play(20))


def test_data_that_does_not_match_its_layout_is_refused():
    old, new, twin = Player(robot()), Player(robot()), Player(robot())
    old.play(5)
    assert_identical(new.play(9), twin.play(9))
    checkpoint = pickle.loads(pickle.dumps(old.save()[0]).replace(b"qpos:48", b"qpos:56"))
    with pytest.raises(ValueError, match="do not match their layout"):
        new.checkpoints.restore(checkpoint)
    assert_identical(new.play(20), twin.play(20))


def test_a_simulator_that_the_env_replaces_is_freed_and_missing():
    player = Player(robot().unwrapped)
    state, env = player.save(), player.env
    old = [weakref.ref(own) for own in (env.model, env.data, env.model.opt.gravity, env.data.qpos)]
    env.model, env.data = env._initialize_simulation()
    env.mujoco_renderer = None
    gc.collect()
    assert [reference() for reference in old] == [None] * 4
    assert player.checkpoints.save_mid_episode() is None
    assert {"HopperEnv.model", "HopperEnv.data"} <= set(player.load(state))


BALL = """
    <mujoco><worldbody>
      <geom type="plane" size="1 1 1"/><body pos="0 0 .05"><freejoint/><geom size="{}"/></body>
    </worldbody></mujoco>
"""


def ball(radius):
    return mujoco.MjModel.from_xml_string(BALL.format(radius))


def holding(**attributes):
    return types.SimpleNamespace(**attributes)


# Each lays out a model and its data. The smaller ball would touch nothing.
LAYOUTS = {
    "apart": lambda model, data: {"a": holding(model=model), "b": holding(data=data)},
    "beside one of other sizes": lambda model, data: {
        "all": [mujoco.MjModel.from_xml_string(TERRAIN), data, model]
    },
    "nearer than its like": lambda model, data: {"a": ball(0.01), "b": holding(m=model, d=data)},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_data_that_does_not_name_its_model(monkeypatch, layout):
    monkeypatch.delattr(mujoco.MjData, "model", raising=False)
    models = ball(0.1), ball(0.1)
    old, new = map(mujoco.MjData, models)
    saver, loader = (
        Checkpoints(Declared(**LAYOUTS[layout](*pair)), pickles=False)
        for pair in zip(models, (old, new))
    )
    mujoco.mj_step(models[0], old, 3)
    checkpoint, is_complete = saver.save()
    assert is_complete and loader.restore(checkpoint) == []
    assert new.ncon == old.ncon == 1
    assert_identical(new.qpos, old.qpos)


@pytest.mark.parametrize("count", [0, 2])
def test_data_whose_model_cannot_be_told_is_missing(monkeypatch, count):
    monkeypatch.delattr(mujoco.MjData, "model", raising=False)
    models = {"model": ball(0.1), "other": ball(0.01)}
    env = Declared(data=mujoco.MjData(models["model"]), **(models if count else {}))
    own = Checkpoints(env, pickles=False)
    checkpoint, is_complete = own.save()
    assert not is_complete and own.restore(checkpoint) == ["Declared.data"]


def test_the_size_does_not_grow_with_the_episode():
    player, sizes = Player(gymnasium.make("HalfCheetah-v5")), []
    for _ in range(8):
        player.play(100)
        sizes.append(len(pickle.dumps(player.save())))
    assert max(sizes) < 1.1 * min(sizes) < 20_000


def test_render_shows_the_restored_state(monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "egl")
    script = """
        import gymnasium
        from vecenv._worker.checkpoint.checkpoints import Checkpoints
        env = gymnasium.make("Ant-v5", render_mode="rgb_array", width=96, height=96)
        own = Checkpoints(env, pickles=False)

        def run():
            for _ in range(15):
                env.step(env.action_space.sample())
            return env.render()

        env.reset(seed=0)
        try:
            saved = run()
        except Exception:
            print("no EGL")
        else:
            checkpoint, later = own.save_mid_episode()[0], run()
            print(own.restore(checkpoint), (later == saved).all(), (env.render() == saved).all())
            env.close()
    """
    if (printed := run_script(script)) == "no EGL\n":
        pytest.skip("it needs EGL")
    assert printed.endswith("[] False True\n")


@pytest.mark.parametrize("changes_first", [False, True])
def test_a_model_that_is_watched_later(changes_first):
    """It is changed after the watch begins, or before, as no built-in env would."""
    env = robot()
    checkpoints = Checkpoints(env, pickles=False, watches=False)
    env.reset(seed=0)
    assert checkpoints.save()[1]
    if not changes_first:
        checkpoints.watch(is_late=True)
    env.unwrapped.model.body_mass[1] = 99
    checkpoints.watch(is_late=True)
    checkpoint, is_complete = checkpoints.save()
    other = robot()
    missing = Checkpoints(other, pickles=False, watches=False).restore(checkpoint)
    assert is_complete == (other.unwrapped.model.body_mass[1] == 99) == (not changes_first)
    assert missing == ["TimeLimit.env.env.env.model"] * changes_first
