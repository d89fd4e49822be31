"""`vecenv.install()`. It cannot be undone, so each test runs in a fork."""

import inspect
import os
import pickle
import warnings
from pathlib import Path

import gymnasium
import psutil
import pytest

import vecenv
from support import ZEROS, Counter, assert_same_run, in_a_fork, kill_worker

Gymnasiums = gymnasium.vector.AsyncVectorEnv
COUNTERS = [Counter] * 4


@in_a_fork
def test_every_path_leads_to_our_class():
    vecenv.install(num_workers=2)
    from gymnasium.vector import AsyncVectorEnv
    from gymnasium.vector.async_vector_env import AsyncVectorEnv as FromItsModule

    assert AsyncVectorEnv is FromItsModule is vecenv.AsyncVectorEnv
    assert pickle.loads(pickle.dumps(AsyncVectorEnv)) is AsyncVectorEnv
    assert "num_workers" in inspect.signature(AsyncVectorEnv).parameters
    made = gymnasium.make_vec("CartPole-v1", 4, "async")
    for envs in (
        AsyncVectorEnv(COUNTERS),
        Gymnasiums(COUNTERS),
        made,
        gymnasium.make_vec(made.spec),
    ):
        assert type(envs) is vecenv.AsyncVectorEnv and isinstance(envs, Gymnasiums)
        assert len(set(envs.worker_pids)) == 2
        envs.close()


@in_a_fork
def test_make_vec_gives_the_same_results_despite_a_kill():
    arguments = {"wrappers": [gymnasium.wrappers.NormalizeObservation], "max_episode_steps": 9}
    theirs = gymnasium.make_vec("CartPole-v1", 4, "async", **arguments)
    vecenv.install()
    ours = gymnasium.make_vec("CartPole-v1", 4, "async", **arguments)
    assert (type(theirs), ours.spec, repr(ours)) == (Gymnasiums, theirs.spec, repr(theirs))
    kill_worker(ours, 1)
    ours.reset(seed=0)
    theirs.reset(seed=0)
    for _ in range(20):
        assert (ours.step(ZEROS)[0] == theirs.step(ZEROS)[0]).all()
    theirs.close()


@in_a_fork
def test_make_vecs_other_modes_are_untouched():
    def kinds():
        cases = [("CartPole-v1", None), ("Pendulum-v1", None), ("CartPole-v1", "sync")]
        return [type(gymnasium.make_vec(name, 2, mode)) for name, mode in cases]

    before = kinds()
    vecenv.install(num_workers=2)
    assert kinds() == before and vecenv.AsyncVectorEnv not in before


@in_a_fork
def test_defaults_add_up_and_yield_to_arguments():
    vecenv.install(num_workers=2, context="fork", autoreset_mode="SameStep")
    vecenv.install(worker_env=lambda worker: {"RANK": "ab"[worker]}, batch_size=3)
    vecenv.install()
    envs = gymnasium.vector.AsyncVectorEnv(COUNTERS)
    assert (envs.context, envs.autoreset_mode.value, envs.batch_size) == ("fork", "SameStep", 3)
    assert envs.call("run", os.getenv, "RANK") == ("a", "a", "b", "b")

    envs = gymnasium.vector.AsyncVectorEnv(COUNTERS, True, True, None, num_workers=1)
    assert (envs.context, envs.num_workers) == (None, 1)
    vecenv.install(num_workers=None, worker_env=None)
    assert vecenv.AsyncVectorEnv(COUNTERS).num_workers == 4


@in_a_fork
def test_subclasses():
    vecenv.install(num_workers=1)

    class Doubling(gymnasium.vector.AsyncVectorEnv):
        def __init__(self, count):
            super().__init__([Counter] * count)

        def step_wait(self, timeout=None):
            observations, rewards, *rest = super().step_wait(timeout)
            return observations, 2 * rewards, *rest

    class Early(Gymnasiums):
        pass

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        envs = Doubling(4)
    envs.reset()
    assert envs.num_workers == 1 and envs.step(ZEROS)[1].tolist() == [2] * 4

    with pytest.warns(UserWarning, match="Early stays on Gymnasium's workers") as caught:
        early = Early(COUNTERS)
    assert caught[0].filename == __file__ and len(early.processes) == 4
    assert_same_run(vecenv.AsyncVectorEnv(COUNTERS), early, 3)
    early.close()


@in_a_fork
def test_our_make_vec_takes_the_defaults_before_its_own():
    def workers(name, **options):
        return vecenv.make_vec(name, 64 if "native" in name else 5, **options).num_workers

    vecenv.install(batch_size=2)
    assert workers("CartPole-v1") == 5
    vecenv.install(num_workers=3)
    assert workers("CartPole-v1") == workers("native/CartPole-v1") == 3
    assert workers("CartPole-v1", num_workers=1) == 1
    vecenv.install(num_workers=None, batch_size=None)
    assert workers("CartPole-v1") == 5


@pytest.mark.skipif(not getattr(Gymnasiums, "__parameters__", ()), reason="it is not generic")
@in_a_fork
def test_the_class_takes_type_arguments():
    assert len(vecenv.AsyncVectorEnv[int, int](COUNTERS).worker_pids) == 4
    vecenv.install()

    class Typed(gymnasium.vector.AsyncVectorEnv[int, int]):
        pass

    assert len(Typed(COUNTERS).worker_pids) == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_worker": 2}, "`num_worker` is no option.* Did you mean `num_workers`"),
        ({"env_fns": []}, "`env_fns` is no option"),
        ({"num_workers": -1}, "`num_workers` must be"),
        ({"batch_size": 0}, "`batch_size` must be"),
        ({"memory_limit": "lots"}, "`memory_limit` must be"),
        ({"context": "thread"}, "thread"),
        ({"restart_on": "OSError"}, "`restart_on` must hold"),
        ({"worker_env": ["A=1"]}, "worker_env"),
    ],
)
@in_a_fork
def test_a_bad_option_changes_nothing(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        vecenv.install(replay=False, **options)
    assert gymnasium.vector.AsyncVectorEnv is Gymnasiums
    assert inspect.signature(vecenv.AsyncVectorEnv).parameters["replay"].default is True


@in_a_fork
def test_installing_starts_nothing_and_fixes_crash_dir():
    here = Path.cwd()
    vecenv.install(crash_dir="crashes", batch_size=5000, context="spawn")
    assert not psutil.Process().children() and not os.listdir()
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    gymnasium.vector.AsyncVectorEnv(COUNTERS, batch_size=None, context="fork").close()
    assert (here / "crashes").is_dir() and not os.listdir()
