"""Arguments and methods."""

import inspect
import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from support import ZEROS, Counter, Fixed, in_a_fork
from support.versions import HAS_MODES


def test_it_is_gymnasiums_class_with_none_of_its_code(make):
    theirs = gymnasium.vector.AsyncVectorEnv
    assert isinstance(make(Counter), theirs)
    public = [name for name in vars(theirs) if not name.startswith("_")]
    assert set(public) <= set(vars(vecenv.AsyncVectorEnv))
    parameters = list(inspect.signature(theirs).parameters)
    assert (
        list(inspect.signature(vecenv.AsyncVectorEnv).parameters)[: len(parameters)] == parameters
    )


@pytest.mark.parametrize(
    ("options", "kind", "says"),
    [
        ({"worker": print}, ValueError, "autoreset_mode"),
        ({"context": "thread"}, ValueError, "thread"),
        ({"observation_mode": "any"}, ValueError, "observation_mode"),
        ({"observation_mode": (1, 2)}, TypeError, "observation_mode"),
        ({"autoreset_mode": "Never"}, ValueError, "Never"),
        ({"max_concurrency": 0}, ValueError, "max_concurrency"),
        ({"num_workers": -1}, ValueError, "num_workers"),
        ({"num_workers": "all"}, ValueError, "num_workers"),
        ({"on_fault": "ignore"}, ValueError, "on_fault"),
        ({"restart_on": "OSError"}, TypeError, "restart_on"),
        ({"max_restarts": -1}, ValueError, "max_restarts"),
        ({"step_timeout": 0}, ValueError, "step_timeout"),
        ({"idle_timeout": 0}, ValueError, "idle_timeout"),
        ({"heartbeat_timeout": float("nan")}, ValueError, "heartbeat_timeout"),
        ({"worker_env": ["A=1"]}, TypeError, "worker_env"),
        ({"worker_env": {"A=": "1"}}, ValueError, "worker_env"),
        ({"env_fns": []}, ValueError, "env_fns"),
        ({"env_fns": [Counter()]}, TypeError, r"env_fns\[0\]"),
        ({"env_fns": [dict]}, TypeError, "must return an env"),
    ],
)
def test_a_bad_argument_is_named(options, kind, says):
    with pytest.raises(kind, match=says):
        vecenv.AsyncVectorEnv(**{"env_fns": [Counter], **options})


@pytest.mark.parametrize(
    ("arguments", "kind"),
    [
        ({"seed": [1, 2]}, ValueError),
        ({"seed": 1.5}, TypeError),
        ({"seed": -1}, gymnasium.error.Error),
        ({"options": {"reset_mask": [True] * 4}}, TypeError),
        ({"options": {"reset_mask": np.ones(3, bool)}}, ValueError),
        ({"options": {"reset_mask": np.ones(4)}}, TypeError),
        ({"options": {"reset_mask": np.zeros(4, bool)}}, ValueError),
    ],
)
def test_a_bad_reset(make, arguments, kind):
    with pytest.raises(kind):
        make(Counter).reset(**arguments)


def test_seeds_and_options(make):
    envs = make(Counter)
    envs.reset(seed=[5, 2**80, 7, 8], options={"level": 1})
    envs.reset(seed=[6, 6, None, 6], options={"reset_mask": np.array([1, 0, 1, 0], bool), "x": 2})
    assert envs.np_random_seed == (6, 2**80, 7, 8)
    assert envs.get_attr("options") == ({"x": 2}, {"level": 1}) * 2


def test_a_reset_mask_stays_in_the_callers_options(make):
    envs = make(Counter)
    envs.reset()
    mask = np.array([True, False, False, False])
    options = {"reset_mask": mask, "level": 1}
    for _ in range(2):
        envs.reset(options=options)
    assert list(options) == ["reset_mask", "level"] and options["reset_mask"] is mask
    assert envs.get_attr("resets") == (3, 1, 1, 1)


@pytest.mark.skipif(not HAS_MODES, reason="its wrappers know no reset_mask")
def test_gymnasiums_episode_statistics_follow_a_masked_reset(make):
    factories = [lambda length=length: Counter(length) for length in (2, 3, 3, 3)]
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(
        make(factories, autoreset_mode="Disabled")
    )
    envs.reset()
    envs.step(ZEROS)
    envs.reset(options={"reset_mask": envs.step(ZEROS)[2]})
    assert envs.step(ZEROS)[4]["episode"]["l"].tolist() == [0, 3, 3, 3]


@pytest.mark.parametrize(
    "refused",
    [{"stall_warning": -1}, {"restart_on": "OSError"}, {"context": "thread"}, {"gpus": "all"}],
    ids=str,
)
@in_a_fork
def test_refused_options_make_no_crash_dir(refused):
    for use in (vecenv.install, lambda **options: vecenv.AsyncVectorEnv([Counter], **options)):
        with pytest.raises((TypeError, ValueError)):
            use(crash_dir="runs/crashes", **refused)
    assert os.listdir() == []


def test_crash_dir_is_made_only_for_a_pool_that_starts(make):
    with pytest.raises(ValueError, match="needs replay"):
        make(Counter, crash_dir="runs/crashes", replay=False)
    assert os.listdir() == []
    make(Counter, crash_dir="runs/crashes")
    assert os.path.isdir("runs/crashes")
    Path("file").touch()
    with pytest.raises(NotADirectoryError, match="crash_dir"):
        vecenv.install(crash_dir="file/crashes")


@pytest.mark.parametrize(("num_workers", "sizes"), [(None, [1] * 5), (2, [3, 2]), (9, [1] * 5)])
def test_packing(make, num_workers, sizes):
    pids = make(Counter, 5, num_workers=num_workers).worker_pids
    assert [pids.count(pid) for pid in dict.fromkeys(pids)] == sizes


def test_make_vec_keeps_its_options_apart_from_the_envs(closing):
    spec = gymnasium.envs.registration.EnvSpec("Counter-v0", Counter)
    assert closing(vecenv.make_vec(spec, device="cpu")).get_attr("hooks") == ({},)
    envs = closing(vecenv.make_vec(spec, length=3, env_kwargs={"device": "cpu", "copy": 1}))
    assert envs.get_attr("hooks") == ({"device": "cpu", "copy": 1},) and envs.copy is True


def test_packing_refuses_one_env_in_two_places(make):
    env = Counter()
    assert make(lambda: env).num_envs == 4
    with pytest.raises(ValueError, match="same env"):
        make(lambda: env, num_workers=2)


def test_calls(make):
    envs = make(Counter, 2)
    assert envs.call("run", int, "11", base=2) == (3, 3)
    assert envs.call_each("run", [(int, "11"), (int, "11")], [{}, {"base": 3}]) == (11, 4)
    assert envs.call_each("run", kwargs_list=[{"function": list}, {"function": str}]) == ([], "")
    assert envs.call_each("length") == (100, 100)
    with pytest.raises(ValueError, match="1 entries in `args_list` for 2 envs"):
        envs.call_each("run", [(int,)])
    with pytest.raises(ValueError, match="3 values for 2 envs"):
        envs.set_attr("length", [1, 2, 3])
    large = np.arange(3_000_000)
    assert all(np.array_equal(-large, copy) for copy in envs.call("run", np.negative, large))


def boxes(*limits):
    return [lambda n=n: Fixed(spaces.Box(0, n, (2,)), np.zeros(2)) for n in limits]


def test_observation_modes(make):
    with pytest.raises(RuntimeError, match=r'Env 1.*observation_mode="different"'):
        make(boxes(1, 2))
    envs = make(boxes(1, 2), observation_mode="different")
    assert envs.observation_space.high.tolist() == [[1, 1], [2, 2]]
    custom = (spaces.Box(0, 9, (2, 2)), spaces.Box(0, 9, (2,)))
    envs = make(boxes(1, 2), observation_mode=custom)
    assert (envs.observation_space, envs.single_observation_space) == custom
    assert envs.reset()[0].shape == (2, 2)
    with pytest.raises(RuntimeError, match="shape or dtype"):
        make([*boxes(1), Fixed], observation_mode=custom)
    with pytest.raises(RuntimeError, match="action_space"):
        make([Fixed, lambda: Fixed(action_space=spaces.Discrete(3))])


def test_a_subclass_sees_every_step(closing):
    class Doubling(vecenv.AsyncVectorEnv):
        def step_wait(self, timeout=None):
            observations, rewards, *rest = super().step_wait(timeout)
            return observations, 2 * rewards, *rest

    envs = closing(Doubling([Counter] * 4))
    envs.reset()
    assert envs.step(ZEROS)[1].tolist() == [2] * 4
