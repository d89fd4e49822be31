"""A known env with only the default wrappers is stepped around them."""

import functools
import sys

import gymnasium
import numpy as np
import pytest

from support import assert_identical, assert_same_run, assert_twins, kill_worker
from support.accelerated import TASKS, needs_a_known_release, plain_twin
from support.comparisons import go_on_alike

pytest.importorskip("mujoco")
pytestmark = [pytest.mark.filterwarnings("ignore"), needs_a_known_release]


def pools(make, task, **options):
    factory = functools.partial(gymnasium.make, task, max_episode_steps=30)
    return [make(factory, 3, num_workers=1, accelerate=own, **options) for own in (True, False)]


@pytest.mark.parametrize("task", TASKS)
def test_every_task(make, task):
    factory = functools.partial(gymnasium.make, task, max_episode_steps=40)
    assert assert_same_run(make(factory, 2, num_workers=1), plain_twin(factory, 2), 100) > 0


@pytest.mark.parametrize("task", ["CartPole-v1", "Blackjack-v1", "FrozenLake-v1", "Pendulum-v1"])
def test_other_known_envs(make, task, mode):
    factory = functools.partial(gymnasium.make, task, max_episode_steps=12)
    ours, theirs = (make(factory, autoreset_mode=mode, accelerate=own) for own in (True, False))
    assert assert_same_run(ours, theirs, 50) > 0
    assert ours.get_attr("_elapsed_steps") == theirs.get_attr("_elapsed_steps")


def test_a_step_before_the_first_reset_is_still_refused(make):
    with pytest.raises(gymnasium.error.ResetNeeded):
        make(lambda: gymnasium.make("CartPole-v1"), 1).step(np.zeros(1, int))


@pytest.mark.parametrize("task", ["HalfCheetah-v5", "Pendulum-v1"])
def test_no_wrapper_is_called(make, task):
    def factory():
        def count(frame, event, _):
            if event == "call" and "wrappers" in frame.f_code.co_filename:
                with open("calls", "a") as file:
                    file.write(".")

        sys.setprofile(count)
        return gymnasium.make(task)

    envs = make(factory, 1)
    envs.reset(seed=0)
    sizes = []
    for _ in range(2):
        for _ in range(5):
            envs.step(envs.action_space.sample())
        with open("calls") as file:
            sizes.append(len(file.read()))
    assert sizes[0] == sizes[1] > 0
    assert envs.get_attr("_elapsed_steps") == (10,)


def test_through_kills_and_loads_in_every_mode(make, mode):
    ours, theirs = pools(make, "Hopper-v5", autoreset_mode=mode)
    assert assert_same_run(ours, theirs, 70) > 0
    if mode != "Disabled":
        states = [envs.state_dict([1]) for envs in (ours, theirs)]
        assert kill_worker(ours, 0).exact
        go_on_alike(ours, theirs, 13)
        for envs, state in zip((ours, theirs), states):
            envs.load_state_dict(state, [0, 2])
        go_on_alike(ours, theirs, 50)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("_healthy_reward", 3),
        ("_ctrl_cost_weight", np.float32(2)),
        ("frame_skip", 2),
        ("_max_episode_steps", 9),
        ("_elapsed_steps", 27),
        ("control_cost", lambda action: 4.0),
    ],
)
def test_an_attribute_that_is_set_in_mid_episode(make, name, value):
    ours, theirs = pools(make, "Walker2d-v5")
    assert_same_run(ours, theirs, 6)
    for envs in (ours, theirs):
        envs.set_attr(name, value)
    go_on_alike(ours, theirs, 40)


def test_an_env_that_is_replaced_by_a_subclass(make):
    from gymnasium.envs.mujoco.hopper_v5 import HopperEnv

    class Heavy(HopperEnv):
        def control_cost(self, action):
            return 7.0

    ours, theirs = pools(make, "Hopper-v5")
    assert_same_run(ours, theirs, 4)
    for envs in (ours, theirs):
        envs.set_attr("env", [Heavy() for _ in range(3)])
    assert_same_run(ours, theirs, 4)


def test_unusual_actions_between_usual_ones_count_toward_the_time_limit(make):
    ours, theirs = pools(make, "HalfCheetah-v5")
    assert_same_run(ours, theirs, 4)
    for odd in (np.ones((3, 6), int), [[0.5] * 6] * 3, np.full((3, 6), 1e13), np.ones((3, 6))) * 3:
        assert_identical(ours.step(odd), theirs.step(odd))
        assert_twins(ours, theirs, 3)


def test_an_observation_that_no_longer_fits_is_an_error(make):
    envs = pools(make, "Hopper-v5")[0]
    envs.reset(seed=0)
    for _ in range(4):
        envs.step(np.zeros((3, 3)))
    envs.set_attr("_exclude_current_positions_from_observation", False)
    with pytest.raises(ValueError, match="observation"):
        envs.step(np.zeros((3, 3)))
