"""Anything that C does not know gets Python, and stats() says why."""

import copy
import inspect
import pickle
import re
import shutil
import types
from pathlib import Path

import cloudpickle
import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import vecenv
from support import assert_same_run, assert_twins, run_script
from support.accelerated import needs_a_known_release
from vecenv._worker.acceleration import mujoco_envs

mujoco = pytest.importorskip("mujoco")
from gymnasium.envs.mujoco import MujocoEnv, humanoid_v5  # noqa: E402
from gymnasium.envs.mujoco.half_cheetah_v5 import HalfCheetahEnv  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore"), needs_a_known_release]
PATCHED = "something that it calls has been patched"


def cheetah():
    return gymnasium.make("HalfCheetah-v5")


def reasons_after_the_same_run(make, factory, between=lambda envs: None):
    ours, theirs = (make(factory, 2, num_workers=1, accelerate=own) for own in (True, False))
    assert_same_run(ours, theirs, 5)
    between(ours), between(theirs)
    assert_twins(ours, theirs, 5)
    return ours.stats().not_accelerated


def halved(function):
    return lambda *arguments, **named: function(*arguments, **named) / 2


PATCHES = {
    "a method": lambda env: setattr(type(env), "control_cost", halved(type(env).control_cost)),
    "a property": lambda env: setattr(MujocoEnv, "dt", property(lambda self: 3)),
    "an instance": lambda env: setattr(env, "_get_obs", halved(env._get_obs)),
    "a module": lambda env: setattr(humanoid_v5, "mass_center", halved(humanoid_v5.mass_center)),
    "mujoco": lambda env: setattr(mujoco, "mj_rnePostConstraint", lambda model, data: None),
}


class Patcher(gymnasium.Wrapper):
    def patch(self, what):
        PATCHES[what](self.unwrapped)


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize("what", PATCHES)
def test_a_patch_by_the_factory_or_later(make, what, is_late):
    def factory():
        env = Patcher(gymnasium.make("Humanoid-v5"))
        return env if is_late else env.patch(what) or env

    def patch(envs):
        assert not is_late or not envs.stats().not_accelerated
        return is_late and envs.call("patch", what)

    assert reasons_after_the_same_run(make, factory, patch) == {"HumanoidEnv": PATCHED}


def test_a_patched_step(make):
    def factory():
        env = cheetah()
        step = env.unwrapped.step
        env.unwrapped.step = lambda action: step(action / 2)
        return env

    assert reasons_after_the_same_run(make, factory) == {"HalfCheetahEnv": PATCHED}


def test_a_step_that_a_wrapper_bound_in_the_factory(make):
    def factory():
        env = gymnasium.Wrapper(HalfCheetahEnv())
        env.step = env.env.step
        return env

    reason = "Wrapper.step holds its Python method"
    assert reasons_after_the_same_run(make, factory) == {"HalfCheetahEnv": reason}


@pytest.mark.parametrize(
    ("name", "reasons"), [("observation", {"NormalizeObservation": PATCHED}), ("step", {})]
)
def test_only_a_patch_of_the_accelerated_method_is_reported(make, name, reasons):
    def factory():
        env = wrappers.NormalizeObservation(cheetah())
        setattr(env, name, lambda value: getattr(type(env), name)(env, value / 2))
        return env

    assert reasons_after_the_same_run(make, factory) == reasons


def test_more_reasons_than_there_is_room_for(make):
    def factory():
        env = gymnasium.make("Pendulum-v1")
        for index in range(9):
            env = type(f"Clip{index}".ljust(70, "x"), (wrappers.ClipAction,), {})(env)
        return env

    stats = make(factory, 1).stats()
    assert not stats.accelerated
    assert set(stats.not_accelerated.values()) == {"it is a subclass of ClipAction"}


def test_patched_statistics(make):
    def factory():
        env = wrappers.NormalizeObservation(cheetah())
        env.obs_rms.update = lambda batch: None
        return env

    assert list(reasons_after_the_same_run(make, factory)) == ["NormalizeObservation"]


def test_a_subclass_beside_its_base(make):
    class Heavy(HalfCheetahEnv):
        def control_cost(self, action):
            return 7.0

    ours, theirs = (
        make([HalfCheetahEnv, Heavy], num_workers=1, accelerate=own) for own in (True, False)
    )
    assert_same_run(ours, theirs, 9)
    assert ours.stats().accelerated == ("HalfCheetahEnv",)
    assert "Heavy is not accelerated, since it is a subclass of HalfCheetahEnv." in str(
        ours.stats()
    )


@pytest.mark.parametrize("module", [gymnasium, mujoco, np])
def test_an_unknown_release(make, module):
    def factory():
        env = cheetah()
        module.__version__ = "9.0.0"
        return env

    reason = f"vecenv does not know {module.__name__} 9.0.0"
    assert reasons_after_the_same_run(make, factory) == {"HalfCheetahEnv": reason}


def test_a_file_that_was_edited_in_place():
    shutil.copytree(Path(gymnasium.__file__).parent, "site/gymnasium")
    path = Path("site/gymnasium/envs/mujoco/inverted_pendulum_v5.py")
    path.write_text(path.read_text().replace("> 0.2", "> 0.9"))
    run_script("""
import sys
sys.path.insert(0, "site")
import vecenv
reasons = vecenv.make_vec("InvertedPendulum-v5", 1).stats().not_accelerated
assert "not those of its release" in reasons["InvertedPendulumEnv"]
""")


def test_a_difference_in_the_last_bit_is_found_by_the_check(make):
    def factory():
        plain = np.sum
        np.sum = lambda *arguments, **named: np.nextafter(plain(*arguments, **named), np.inf)
        return cheetah()

    reason = "C and Python gave different bits here"
    assert reasons_after_the_same_run(make, factory) == {"HalfCheetahEnv": reason}


def test_a_callback_is_not_run_for_the_check(make):
    def factory():
        env = cheetah()
        env.calls = calls
        mujoco.set_mjcb_control(lambda model, data: calls.append(0))
        return env

    calls = []
    envs = make(factory, 1)
    assert envs.get_attr("calls") == ([],) and "callback" in str(envs.stats())


def test_a_window_is_still_drawn(make):
    def factory():
        env = gymnasium.make("HalfCheetah-v5", render_mode="human").unwrapped
        env.frames = []
        env.mujoco_renderer = types.SimpleNamespace(render=env.frames.append, close=bool)
        return env

    envs = make(factory, 1)
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    assert envs.get_attr("frames") == (["human"] * 2,)
    assert envs.stats().not_accelerated == {"HalfCheetahEnv": "it renders to a window"}


def test_the_env_looks_and_copies_as_before_and_the_learners_class_is_untouched(make):
    class Inspector(gymnasium.Wrapper):
        def inspect(self):
            env = self.unwrapped
            twin, time = copy.deepcopy(self.env), env.data.time
            twin.reset()
            twin.step(np.zeros(6))
            stepped = pickle.loads(pickle.dumps(env.step))(action=np.zeros(6))
            facts = str(inspect.signature(env.step)), env.step.__doc__, env.step.__name__
            return *facts, sorted(vars(env)), env.data.time - time, len(stepped)

    ours, theirs = (make(lambda: Inspector(cheetah()), 1, accelerate=own) for own in (True, False))
    assert_same_run(ours, theirs, 3)
    assert ours.call("inspect") == theirs.call("inspect")
    assert ours.stats().accelerated and inspect.isfunction(HalfCheetahEnv.step)


def test_a_method_can_be_sent_to_the_learner(make):
    class Sender(gymnasium.Wrapper):
        def send(self):
            step = type(self.unwrapped).step
            return step, copy.deepcopy(step) is step, cloudpickle.dumps(self.unwrapped.step)

    ((function, is_own_copy, bound),) = make(lambda: Sender(cheetah()), 1).call("send")
    assert function is pickle.loads(bound).__func__ is HalfCheetahEnv.step and is_own_copy


def test_a_pool_inside_a_worker(make):
    class Nesting(gymnasium.Wrapper):
        def nest(self):
            envs = vecenv.AsyncVectorEnv([cheetah], context="fork")
            envs.reset(seed=0)
            envs.step(envs.action_space.sample())
            found = envs.stats().accelerated, envs.load_state_dict(envs.state_dict())[1]["exact"][0]
            envs.close()
            return found

    assert make(lambda: Nesting(cheetah()), 1).call("nest") == ((("HalfCheetahEnv",), True),)


@pytest.mark.parametrize(
    ("flags", "expected"), [((), "AcceleratedMethod"), (("--no-accelerate",), "function")]
)
def test_behind_a_server(serve, connect, flags, expected):
    Path("served.py").write_text("""
import gymnasium
class Env(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("HalfCheetah-v5"))
    def kind(self):
        return type(type(self.unwrapped).step).__name__
""")
    envs = connect(serve("served:Env", "--allow-call=kind", *flags), 1)
    assert envs.call("kind") == (expected,)


def test_every_mujoco_task_of_gymnasiums_has_a_recipe():
    entry_points = {str(own.entry_point) for own in gymnasium.registry.values()}
    tasks = {own for own in entry_points if re.match(r"gymnasium\.envs\.mujoco\..*_v[45]:", own)}
    assert {":".join(key) for key in mujoco_envs.RECIPES} == tasks
