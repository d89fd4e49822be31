"""Episodes that a fault or an exception spoils."""

import contextlib
import os
import random
import signal
import threading
from pathlib import Path

import pytest

import vecenv
from support import (
    Dial,
    be_killed,
    block_until,
    forever,
    kill_worker,
    make_from,
    once,
    segfault,
    wait_until,
)
from support.conformance import case, over_the_network
from support.evaluations import Walk, Watcher, plain_loop, policy

SEEDS = range(12)
POOLS = {
    "default": {},
    "packed": {"num_workers": 2},
    "first_ready": {"num_workers": 2, "batch_size": 1},
    "no_replay": {"replay": False},
    "packed_no_replay": {"num_workers": 2, "replay": False, "batch_size": 3},
    "raise": {"on_fault": "raise", "num_workers": 2},
    "replay_or_raise": {"on_fault": "replay_or_raise", "batch_size": 2},
}


def killer(envs, every):
    draws = random.Random(0)

    def kill(turn):
        if turn % every == 0 and turn <= 6 * every:
            with contextlib.suppress(ProcessLookupError):  # a server has yet to tell of its death
                os.kill(draws.choice(envs.worker_pids), signal.SIGKILL)

    return Watcher(kill)


def walk_with(deed, seeds=(5,), step=1):
    return lambda: Walk(lambda seed, own: seed in seeds and own == step and deed())


def assert_only_these_failed(results, failed, error):
    wanted = plain_loop(Walk, [result["seed"] for result in results])
    for index in failed:
        assert error in results[index]["error"]
        blank = {"return": None, "length": None, "terminated": None, "info": {}}
        wanted[index].update(blank, error=results[index]["error"])
    assert results == wanted
    assert results.summary().failed == tuple(failed)


@pytest.mark.mostly_long
@pytest.mark.parametrize("pool", POOLS)
def test_kills_change_no_score(make, pool, mode):
    envs = make(Walk, 6, autoreset_mode=mode, **POOLS[pool])
    results = vecenv.evaluate(envs, killer(envs, 7), range(60))
    assert results == plain_loop(Walk, range(60)) and len(envs.faults) >= 3


@pytest.mark.parametrize("replay", [True, False])
def test_kills_change_no_score_of_a_native_env(closing, replay):
    envs = closing(vecenv.make_vec("native/CartPole-v1", 32, num_workers=2, replay=replay))
    wanted = vecenv.evaluate(envs, policy, range(300))
    assert vecenv.evaluate(envs, killer(envs, 5), range(300)) == wanted and len(envs.faults) >= 3


def test_only_a_fault_that_is_not_exact_starts_the_episode_again(make, source):
    envs = make_from(source, make, walk_with(once("killed", be_killed), step=3), 2)
    episodes = [{"seed": seed, "options": {"length": 5}} for seed in range(4, 8)]
    watcher = Watcher()
    assert vecenv.evaluate(envs, watcher, episodes) == plain_loop(Walk, episodes)
    [fault] = envs.faults
    assert (fault.recovery, fault.exact) == ("replayed", source != "checkpoint")
    assert sorted(watcher.started) == ([0, 1, 2, 3] if fault.exact else [0, 1, 1, 2, 3])


@pytest.mark.mostly_long
@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("where", ["reset", "step"])
def test_an_episode_that_always_crashes_fails_alone(make, pool, where):
    envs = make(walk_with(segfault, step=int(where == "step")), **POOLS[pool])
    assert_only_these_failed(vecenv.evaluate(envs, policy, SEEDS), [5], "WorkerCrashError")
    assert vecenv.evaluate(envs, policy, range(4)) == plain_loop(Walk, range(4))


@pytest.mark.parametrize("where", ["reset", "step"])
def test_failed_episodes_do_not_use_up_max_restarts(make, where):
    envs = make(walk_with(segfault, [0, 1], int(where == "step")), 1, max_restarts=2)
    assert_only_these_failed(vecenv.evaluate(envs, policy, range(3)), [0, 1], "SIGSEGV")
    if where == "reset":
        with pytest.raises(vecenv.RestartLimitError):
            envs.reset(seed=0)


@pytest.mark.parametrize("pool", ["default", "first_ready"])
@pytest.mark.parametrize("where", ["reset", "step"])
def test_an_episode_that_always_raises_fails_alone(make, pool, where, caplog):
    def divide():
        tries.add()
        return 1 / 0

    tries = Dial("tries")
    envs = make(walk_with(divide, step=int(where == "step")), **POOLS[pool])
    results = vecenv.evaluate(envs, policy, SEEDS)
    assert_only_these_failed(results, [5], "ZeroDivisionError: division by zero")
    assert "in divide" in results[5]["error"] and tries.get() == 3
    assert "Episode 5 (seed 5) failed: 'ZeroDivisionError" in caplog.text
    assert str(results.summary()).endswith("; 1 FAILED and left out (episode 5)")


def test_an_exception_that_does_not_come_again_costs_no_score(make):
    envs = make(walk_with(once("raised", lambda: 1 / 0)))
    assert vecenv.evaluate(envs, policy, SEEDS) == plain_loop(Walk, SEEDS)
    assert os.path.exists("raised")


def test_a_native_error_is_put_down_to_its_own_episode(closing):
    envs = closing(vecenv.make_vec("native/CartPole-v1", 8, num_workers=1))
    episodes = [0, 1, {"seed": 2, "options": {"low": 1, "high": 0}}, 3, 4, 5]
    results = vecenv.evaluate(envs, policy, episodes)
    assert "low must not be above high" in results.pop(2)["error"]
    assert results == vecenv.evaluate(envs, policy, [0, 1, 3, 4, 5])


@pytest.mark.long
def test_an_episode_that_hangs_fails(make):
    envs = make(walk_with(forever), step_timeout=1, replay=False)
    assert_only_these_failed(vecenv.evaluate(envs, policy, SEEDS), [5], "WorkerTimeoutError")


def test_kills_from_outside_get_ten_attempts(make):
    envs = make(walk_with(be_killed), 1, replay=False)
    watcher = Watcher()
    assert_only_these_failed(vecenv.evaluate(envs, watcher, [5, 6]), [0], "WorkerKilledError")
    assert watcher.started.count(0) == 10


def test_a_second_death_that_the_pool_does_not_raise(make):
    """Under "raise", one that comes while the first is being answered by resets is only logged."""

    def hook(seed, step):
        if seed == 0 and step == 1:
            once("killed", be_killed)()
        if seed == 0 and step == 0 and os.path.exists("killed") and not vecenv.is_replaying():
            block_until("go")
        if seed == 1 and step == 0:
            wait_until(Path("killed").exists)

    def kill_again(turn):
        if os.path.exists("killed") and not envs.faults:
            wait_until(lambda: envs.faults)
        elif envs.faults and not os.path.exists("go"):
            kill_worker(envs, 0)
            Path("go").touch()

    envs = make(lambda: Walk(hook), 2, on_fault="raise", batch_size=1)
    episodes = [0, {"seed": 1, "options": {"length": 2000}}]
    assert vecenv.evaluate(envs, Watcher(kill_again), episodes) == plain_loop(Walk, episodes)
    assert len(envs.faults) == 2


class Tunable(Walk):
    scale = staticmethod(lambda: 1)

    def tune(self):
        lock = threading.Lock()
        self.scale = lambda: 2 if lock else 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, self.scale() * reward, *rest


def test_no_episode_is_scored_on_an_env_that_lost_its_setup(make):
    def factory():
        return Tunable(lambda seed, step: seed == 5 and step and once("killed", be_killed)())

    envs = make_from("checkpoint", make, factory)
    envs.call("tune")
    with pytest.raises(vecenv.VecEnvError, match=r"may lack what call\('tune'\) did"):
        vecenv.evaluate(envs, policy, SEEDS)


def test_a_pool_that_cannot_go_on_raises_and_keeps_the_scores(make):
    def factory():
        assert not os.path.exists("killed")
        return walk_with(once("killed", be_killed))()

    with pytest.raises(vecenv.RestartLimitError):
        vecenv.evaluate(make(factory, 1, replay=False, max_restarts=2), policy, SEEDS, "scores")
    watcher = Watcher()
    assert vecenv.evaluate(make(Walk), watcher, SEEDS, "scores") == plain_loop(Walk, SEEDS)
    assert sorted(watcher.started) == list(range(5, 12))


def test_a_lost_server_changes_no_score_and_the_last_one_raises(serve, connect):
    servers = [serve(), serve()]
    envs = connect(servers, 8, server_timeout=1, reconnect_timeout=1)
    wanted = vecenv.evaluate(envs, policy, range(40))
    watcher = Watcher(lambda turn: turn == 9 and servers[0].kill())
    assert vecenv.evaluate(envs, watcher, range(40)) == wanted and envs.faults
    with pytest.raises(vecenv.ServerLostError):
        vecenv.evaluate(envs, Watcher(lambda turn: turn == 9 and servers[1].kill()), range(40))


test_over_the_network = over_the_network(
    case(test_kills_change_no_score, pool="packed_no_replay", mode="SameStep"),
    case(test_an_episode_that_always_crashes_fails_alone, pool="default", where="reset"),
    case(test_an_episode_that_always_crashes_fails_alone, pool="packed", where="step"),
    case(test_an_episode_that_always_raises_fails_alone, pool="default", where="step"),
)
