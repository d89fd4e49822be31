"""After a death, an env's state is its undisturbed twin's, or the fault says that it is not."""

import functools
import os
import time

import gymnasium
import numpy as np
import pytest

import vecenv
from support import (
    Levels,
    assert_identical,
    assert_twins,
    coming_from,
    kill_with_standby,
    kill_worker,
    leak_a_mib,
    run,
    start_thread,
    threaded,
    wait_until,
)
from support.hiding_places import BEYOND_A_FORK, IN_MEMORY, PLACES, Closable
from support.versions import needs


def twins(make, factory, num_envs=1, **options):
    pools = make(factory, num_envs, **options), make(factory, num_envs, **options)
    assert_identical(pools[0].reset(seed=0), pools[1].reset(seed=0))
    return pools


def hiding_in(place):
    return lambda: Levels(PLACES[place]())


@pytest.mark.mostly_long
@pytest.mark.parametrize("place", [*IN_MEMORY, *BEYOND_A_FORK])
def test_hidden_state_comes_back(make, place):
    disturbed, calm = twins(make, hiding_in(place), on_fault="replay_or_raise")
    for _ in range(3):
        assert_twins(disturbed, calm, 20)
        fault = kill_worker(disturbed, 0)
        source = "standby" if place in IN_MEMORY else "repeat"
        assert (fault.exact, fault.lost_state, fault.source) == (True, (), source), fault
    assert_twins(disturbed, calm, 30)


@pytest.mark.parametrize(
    ("place", "obstacle"),
    [
        ("thread", "it runs 1 other thread"),
        ("child", "it has a child process"),
        ("mapping", "it has mapped shared memory"),
        ("pipe", "it has pipe:"),
    ],
)
def test_a_checkpoint_is_not_called_exact(make, place, obstacle):
    envs = make(hiding_in(place), 1, replay_bytes=3000)
    envs.reset(seed=0)
    run(envs, 120)
    fault = kill_worker(envs, 0)
    assert (fault.recovery, fault.exact, fault.source) == ("replayed", False, "checkpoint")
    assert f"no standby, since {obstacle}" in str(fault) and "vecenv_complete" in str(fault)
    assert "Levels.draw" in fault.lost_state


def test_replay_or_raise_raises_unless_exact(make):
    envs = make(hiding_in("thread"), 1, replay_bytes=3000, on_fault="replay_or_raise")
    envs.reset(seed=0)
    run(envs, 120)
    os.kill(envs.worker_pids[0], 9)
    with pytest.raises(vecenv.WorkerKilledError, match="not exactly") as caught:
        run(envs, 1)
    assert not caught.value.exact and caught.value.recovery is None
    with pytest.raises(gymnasium.error.ResetNeeded):
        run(envs, 1)
    envs.reset()
    assert run(envs, 5) == 5


def test_state_in_a_file_that_a_replay_would_read_too_late(make):
    disturbed, calm = twins(make, hiding_in("file"))
    assert_twins(disturbed, calm, 100)
    fault = kill_worker(disturbed, 0)
    if fault.exact:
        assert_twins(disturbed, calm, 30)
    else:
        assert "read back what it had since written to" in str(fault)


def test_a_file_that_has_changed_since_it_was_read_is_named(make, tmp_path):
    setting = tmp_path / "setting"
    setting.write_text("1")
    envs = make(threaded(lambda: Levels(lambda: int(setting.read_text()))), 1)
    envs.reset(seed=0)
    began = time.time_ns()
    wait_until(lambda: setting.write_text("2") and setting.stat().st_mtime_ns > began)
    fault = kill_worker(envs, 0)
    assert (fault.recovery, fault.exact, fault.lost_state) == ("replayed", False, (str(setting),))


def test_an_env_that_declares_its_checkpoint_complete(make):
    class Declared(Levels):
        vecenv_complete = True

        def __init__(self):
            super().__init__(os.getuid)
            start_thread()

    disturbed, calm = twins(make, Declared, replay_bytes=3000)
    assert_twins(disturbed, calm, 120)
    fault = kill_worker(disturbed, 0)
    assert (fault.exact, fault.source) == (True, "checkpoint"), fault
    assert_twins(disturbed, calm, 30)


def test_gymnasiums_own_envs_are_exact_if_their_standby_is_gone(make):
    disturbed, calm = twins(make, lambda: gymnasium.make("CartPole-v1"), 2, num_workers=1)
    assert_twins(disturbed, calm, 100)
    fault = kill_with_standby(disturbed)
    assert (fault.exact, fault.source) == (True, "checkpoint") and len(disturbed.faults) == 1
    assert_twins(disturbed, calm, 100)


def test_a_young_pool_repeats_everything_if_its_standby_is_gone(make):
    disturbed, calm = twins(make, hiding_in("module"))
    assert_twins(disturbed, calm, 30)
    fault = kill_with_standby(disturbed)
    assert (fault.exact, fault.source) == (True, "repeat")
    assert_twins(disturbed, calm, 30)
    assert kill_worker(disturbed, 0).source == "standby"
    assert_twins(disturbed, calm, 30)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [pytest.param("BipedalWalker-v3", marks=needs("Box2D"))])
def test_a_physics_world_that_outlives_its_episodes(make, name):
    disturbed, calm = twins(
        make, lambda: gymnasium.make(name, max_episode_steps=40), max_restarts=9
    )
    for kill in range(32):
        assert_twins(disturbed, calm, 11 + kill)
        assert kill_worker(disturbed, 0).exact
    assert_twins(disturbed, calm, 200)


def test_a_list_of_every_frame(make):
    class Album(gymnasium.Wrapper):
        frames = ()

        def step(self, action):
            self.frames = self.frames or []
            self.frames.append(np.full((64, 64, 3), len(self.frames) % 256, np.uint8))
            return self.env.step(action)

        def shades(self):
            return [int(frame[0, 0, 0]) for frame in self.frames]

    envs = make(lambda: Album(Levels(length=20)), 1)
    envs.reset()
    steps = run(envs, 900)
    assert kill_worker(envs, 0).exact
    assert envs.call("shades") == ([index % 256 for index in range(steps)],)


@pytest.mark.parametrize("source", ["standby", "repeat"])
def test_every_one_of_many_calls(make, source):
    factory, options = coming_from(source, lambda: Levels(Closable([].append)))
    envs = make(factory, 1, **options)
    for item in range(200):
        envs.call("run", lambda env, item=item: env.draw.draw(item))
    assert kill_worker(envs, 0).exact
    assert envs.call("run", lambda env: env.draw.draw.__self__) == (list(range(200)),)


def test_reading_a_property_that_changes_the_env(make):
    class Ticket(Levels):
        @property
        def ticket(self):
            return self.draw()

    envs = make(lambda: Ticket(PLACES["count"]()), 1)
    assert [envs.get_attr("ticket")[0] for _ in range(3)] == [0, 1, 2]
    assert kill_worker(envs, 0).exact and envs.get_attr("ticket") == (3,)


def test_an_episode_far_longer_than_the_journal(make):
    envs = make(lambda: Levels(length=10**6), 1, replay_bytes="256KiB")
    envs.reset()
    run(envs, 30_000)
    assert kill_worker(envs, 0).exact and envs.step([0])[0][0, 1] == 30_001


def test_many_packed_envs_that_draw_from_the_global_generator(make):
    class Noise(Levels):
        def step(self, action):
            return np.array([0, np.random.randint(2**40, size=400)[0]]), 0.0, False, False, {}

    disturbed, calm = twins(make, Noise, 128, num_workers=1, replay_bytes="8MiB")
    assert_twins(disturbed, calm, 100)
    assert kill_worker(disturbed, 0).exact
    assert_twins(disturbed, calm, 10)


@pytest.mark.parametrize("source", ["standby", "repeat", "checkpoint"])
def test_a_change_that_equality_does_not_see(make, source):
    def factory():
        env = Levels()
        env.pair = [0, 0]
        return env

    factory, options = coming_from(source, factory)
    envs = make(factory, 1, **options)
    envs.call("run", lambda env: env.pair.__setitem__(slice(None), [0.0, False]))
    envs.reset()
    run(envs, 120)
    fault = kill_worker(envs, 0)
    assert fault.source == source and ("call('run')" in fault.lost_state) != fault.exact
    assert_identical(envs.get_attr("pair"), ([0.0, False],))


@pytest.mark.parametrize("seed", [None, 7])
def test_recycling_repeats_no_episode_and_says_what_it_lost(make, caplog, seed):
    def factory():
        draw = functools.partial(np.random.default_rng(seed).integers, 1, 2**60)
        return Levels(Closable(draw), lambda _: leak_a_mib())

    envs = make(factory, 1, memory_limit="80MiB")
    envs.reset()
    levels = {envs.step([0])[0][0, 0] for _ in range(6 * 60 - 1)}
    # A kill in mid-episode is rare. Its replay draws once from the generator that the factory made.
    kills = sum("passed its memory_limit" in str(own) for own in envs.faults) if seed else 0
    assert len(levels) >= 60 - kills and "nothing was lost" not in caplog.text
    assert envs.faults and {(type(own), own.exact) for own in envs.faults} == {
        (vecenv.WorkerOOMError, False)
    }
    assert "Levels.draw" in envs.faults[0].lost_state


@pytest.mark.parametrize("source", ["standby", "repeat", "checkpoint"])
def test_a_factory_that_makes_up_a_folders_name(make, source):
    def factory():
        os.mkdir(f"run-{np.random.default_rng().integers(2**60)}")
        return Levels()

    factory, options = coming_from(source, factory)
    envs = make(factory, 1, **options)
    envs.reset()
    run(envs, 120)
    assert kill_worker(envs, 0).recovery == "replayed" and run(envs, 6) == 5
    assert len(os.listdir()) == (1 if source == "standby" else 2)
