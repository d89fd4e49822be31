"""What `vecenv run` does to other stacks, and with `--sync`."""

import copy
import functools
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import vecenv
from support import TESTS, Counter, assert_same_run, in_a_fork, kill_worker
from vecenv._cli import run, switches

SYNC = "gymnasium.vector.sync_vector_env"


def test_the_import_hook_waits_for_every_stack():
    source = Path(run._STARTUP, "sitecustomize.py").read_text()
    assert {SYNC, *re.findall(r'^    "([\w.]+)",$', source, re.MULTILINE)} == set(
        switches._SWITCHES
    )


@in_a_fork
def test_gymnasiums_sync_class():
    make = functools.partial(gymnasium.make_vec, "CartPole-v1", 3, "sync")
    theirs = make(vector_kwargs={"copy": False})
    switches.switch(SYNC, with_sync=True)
    ours = make(vector_kwargs={"copy": False})
    assert isinstance(ours, vecenv.AsyncVectorEnv) and isinstance(ours, type(theirs))
    assert assert_same_run(ours, theirs, 40) and kill_worker(ours, 1).exact
    assert len(ours.envs) == 3
    for reach in (lambda: ours.envs[0], lambda: list(ours.envs)):
        with pytest.raises(RuntimeError, match=r"reads `.envs\[0\]`.*leave out --sync"):
            reach()
    assert type(copy.deepcopy(theirs)) is type(theirs)
    ours.close()


@in_a_fork
def test_factories_draw_different_numbers_as_they_do_in_one_process():
    def make():
        env = Counter()
        env.task = np.random.random()
        return env

    def draws():
        np.random.seed(0)
        envs = gymnasium.vector.SyncVectorEnv([make] * 3)
        tasks = envs.get_attr("task")
        envs.close()
        return tasks

    theirs = draws()
    switches.switch(SYNC, with_sync=True)
    ours = draws()
    assert len(set(ours)) == 3 and ours[0] == theirs[0] and draws() == ours


@in_a_fork
def test_envs_that_the_script_holds_stay_where_they_are():
    switches.switch(SYNC, with_sync=True)
    env = Counter()
    envs = [env]
    for factory in (
        lambda: env,
        lambda own=env: own,
        lambda: envs[0],
        lambda: gymnasium.Wrapper(env),
        functools.partial(gymnasium.Wrapper, env),
    ):
        with pytest.warns(UserWarning, match="its factories hold envs that exist already"):
            assert gymnasium.vector.SyncVectorEnv([factory]).envs[0].unwrapped is env

    holder = types.SimpleNamespace(env=env)
    with pytest.raises(RuntimeError, match="an env that the script had made earlier"):
        gymnasium.vector.SyncVectorEnv([lambda: holder.env])

    class Own(gymnasium.vector.SyncVectorEnv):
        pass

    with pytest.warns(UserWarning, match="leaves this Own as it is: it is a subclass"):
        assert type(Own([Counter]).envs[0]) is Counter


SB3 = """
    import_without_torch("stable_baselines3")
    from stable_baselines3.common.vec_env import {name} as Kind

    envs = Kind([make] * 3, **{options})
    envs.seed(0)
    envs.reset()

    def step():
        result = envs.step([0, 1, 1])
        result[3][2].pop("fault", None)
        return result
"""
TIANSHOU = """
    import_without_torch("tianshou")
    from tianshou.env import {name} as Kind

    envs = Kind([make] * 3, **{options})
    envs.reset(seed=0)

    def step():
        return envs.step([0, 1], [2, 0]), envs.reset(0)
"""
SCRIPT = """
    import os, gymnasium
    from support.peers import import_without_torch

    def make():
        return gymnasium.make("MountainCar-v0", max_episode_steps=8)
    {}
    assert isinstance(envs, Kind)
    for count in range(20):
        print(step())
        if count == 3 and "KILL" in os.environ:
            os.kill(envs.worker_pids[2], 9)
    envs.close()
"""
needs_tianshou = pytest.mark.skipif(sys.version_info < (3, 11), reason="it needs Python 3.11")


@pytest.mark.parametrize(
    ("stack", "name", "options", "flags"),
    [
        (SB3, "SubprocVecEnv", {"start_method": "fork"}, ["--num-workers", "2"]),
        (SB3, "DummyVecEnv", {}, ["--sync"]),
        pytest.param(TIANSHOU, "SubprocVectorEnv", {"context": "fork"}, [], marks=needs_tianshou),
        pytest.param(TIANSHOU, "DummyVectorEnv", {}, ["--sync"], marks=needs_tianshou),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_an_unedited_script_prints_the_same_through_a_kill(
    stack, name, options, flags, monkeypatch
):
    source = SCRIPT.format(stack.format(name=name, options=options))
    Path("train.py").write_text(textwrap.dedent(source))
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    expected = subprocess.check_output([sys.executable, "train.py"], text=True)
    monkeypatch.setenv("KILL", "1")
    command = [sys.executable, "-m", "vecenv", "run", *flags, "train.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, expected), done.stderr
    assert "SIGKILL" in done.stderr and "nothing was switched" not in done.stderr


def test_a_release_that_we_do_not_know_is_left_as_it_is():
    Path("torchrl/envs").mkdir(parents=True)
    Path("torchrl/__init__.py").touch()
    Path("torchrl/envs/batched_envs.py").write_text(
        "class ParallelEnv:\n    def __init__(self, count): print(count)"
    )
    Path("torchrl-9.0.dist-info").mkdir()
    Path("torchrl-9.0.dist-info/METADATA").write_text("Name: torchrl\nVersion: 9.0")
    code = "from torchrl.envs.batched_envs import ParallelEnv; ParallelEnv(2)"
    command = [sys.executable, "-m", "vecenv", "run", "-c", code]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "2\n" and "needs torchrl 0.15, and found 9.0" in done.stderr
