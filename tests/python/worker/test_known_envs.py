"""A worker whose one env is known keeps no standby while its checkpoints do as well."""

import itertools
import os
import subprocess
from pathlib import Path

import gymnasium
import pytest
from gymnasium.envs.classic_control import utils

import vecenv
from support import assert_twins, kill_worker, standby_of, standbys_of, wait_until
from support.servers import NATIVE

# Stands for a replacement on a machine with another libm.
UNSTEADY_SINE = """
    #include <math.h>
    #include <unistd.h>
    double sin(double x) { return (double)sinl(x) + (access("changed", F_OK) == 0); }
"""


@pytest.fixture
def twins(closing):
    """Makes two pools of one worker, and steps them alike."""

    def twins(name, num_envs=1, **options):
        pools = [closing(vecenv.make_vec(name, num_envs, num_workers=1, **options)) for _ in "ab"]
        for envs in pools:
            envs.reset(seed=0)
        assert_twins(*pools, 30)
        return pools

    return twins


def assert_exact_from(source, disturbed, calm):
    fault = kill_worker(disturbed, 0)
    assert (fault.source, fault.exact) == (source, True), fault
    assert_twins(disturbed, calm, 45)


@pytest.mark.parametrize(("name", "num_envs"), [("CartPole-v1", 1), (NATIVE, 1), (NATIVE, 3)])
def test_it_has_no_standby_and_is_exact_all_the_same(twins, name, num_envs):
    disturbed, calm = twins(name, num_envs)
    for _ in range(3):
        assert standbys_of(disturbed) == []
        assert_exact_from("checkpoint", disturbed, calm)


@pytest.mark.parametrize("name", ["CartPole-v1", NATIVE])
def test_set_attr_brings_a_standby(twins, name):
    disturbed, calm = twins(name)
    attribute, value = ("snapshot", *calm.get_attr("snapshot")) if name == NATIVE else ("tau", 0.01)
    for envs in (disturbed, calm):
        envs.set_attr(attribute, value)
    standby_of(disturbed)
    assert_exact_from("standby", disturbed, calm)


def test_a_method_call_brings_a_standby_and_get_attr_does_not(twins):
    disturbed, calm = twins("CartPole-v1")
    disturbed.get_attr("gravity")
    assert_twins(disturbed, calm, 2)
    assert standbys_of(disturbed) == []
    for envs in (disturbed, calm):
        envs.call("set_wrapper_attr", "gravity", 20.0)
    standby_of(disturbed)
    assert_exact_from("standby", disturbed, calm)


@pytest.mark.long
def test_a_long_episode_brings_a_standby(twins):
    disturbed, calm = twins("Pendulum-v1", max_episode_steps=10**9)
    assert standbys_of(disturbed) == []
    wait_until(lambda: assert_twins(disturbed, calm, 500) or standbys_of(disturbed))
    assert_exact_from("standby", disturbed, calm)


@pytest.mark.parametrize(("name", "num_envs"), [("CartPole-v1", 2), ("native/Synthetic-v0", 1)])
def test_packed_python_envs_and_the_synthetic_one_have_a_standby(twins, name, num_envs):
    disturbed, calm = twins(name, num_envs)
    standby_of(disturbed)
    assert_exact_from("standby", disturbed, calm)


def in_a_new_folder():
    os.mkdir("run")
    return gymnasium.make("CartPole-v1")


@pytest.mark.parametrize(
    ("factory", "source"),
    [
        (lambda: gymnasium.make("CartPole-v1"), "checkpoint"),
        (in_a_new_folder, "standby"),
        (lambda: gymnasium.make("Pendulum-v1", g=os.getpid() % 10), "standby"),
        (lambda: gymnasium.make("CartPole-v1", render_mode="rgb_array"), "standby"),
    ],
)
def test_only_a_factory_that_does_nothing_else_is_run_again(make, factory, source):
    envs = make(factory, 1)
    envs.reset(seed=0)
    fault = kill_worker(envs, 0)
    assert (fault.source, fault.exact) == (source, True)


def test_a_patched_helper_of_the_env_brings_a_standby(twins, monkeypatch):
    resets = itertools.count(1)
    monkeypatch.setattr(utils, "maybe_parse_reset_bounds", lambda *_: (0, 0.001 * next(resets)))
    assert_exact_from("standby", *twins("CartPole-v1", context="fork"))


def test_a_native_replay_that_goes_wrong_is_noticed_between_spot_checks(closing, monkeypatch):
    build = ["cc", "-shared", "-fPIC", "-fno-builtin", "-xc", "-", "-lm", "-o", "sine.so"]
    subprocess.run(build, input=UNSTEADY_SINE, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(Path("sine.so").resolve()))
    envs = closing(vecenv.make_vec("native/Pendulum-v1", 1))

    def fault_of_a_changed_replay():
        """None if a checkpoint came so late that no step was compared."""
        Path("changed").unlink(missing_ok=True)
        envs.reset(seed=0)
        for _ in range(17):
            envs.step([[0.5]])
        Path("changed").touch()
        fault = kill_worker(envs, 0)
        return fault if fault.steps_compared or not fault.exact else None

    fault = wait_until(fault_of_a_changed_replay)
    assert (fault.recovery, fault.exact) == ("truncated", False)
    assert "gave another" in str(fault)
