"""Workers that die before, during and after a save or a load."""

import os
import random

import numpy as np
import pytest

import vecenv
from support import (
    ZEROS,
    Dial,
    assert_identical,
    be_killed,
    kill_worker,
    make_from,
    once,
    segfault,
)
from support.matrices import some_of
from support.states import Declared, Walker, assert_resumes, play, started, wrapped_cartpole


@pytest.mark.parametrize("workers", [1, 4])
def test_a_death_after_a_load_is_recovered_from_any_source(make, source, workers):
    def noisy():
        return Declared(lambda: np.random.rand())

    saving = started(make(noisy, num_workers=workers))
    loading = make_from(source, make, noisy, num_workers=workers)
    assert_resumes(saving, loading, 1)
    assert kill_worker(loading, 0).exact
    assert_identical(play(loading, 40), play(saving, 40))


def test_the_wrappers_keep_what_was_loaded_when_the_episode_is_lost(make):
    loading = make(Walker, on_fault="raise")
    episodes = loading.load_state_dict(started(make(Walker), 200).state_dict())[0][:, 1]
    os.kill(loading.worker_pids[0], 9)
    with pytest.raises(vecenv.WorkerKilledError):
        play(loading, 1)
    assert 1 < loading.reset()[0][0, 1] <= episodes[0] + 1


def test_a_truncation_that_is_yet_to_be_reported_is_saved(make, mode):
    saving, loading = (make(wrapped_cartpole, replay=False, autoreset_mode=mode) for _ in range(2))
    started(saving, 3)
    kill_worker(saving, 2)
    loading.load_state_dict(saving.state_dict())
    expected = play(saving, 20)
    assert expected[0][3].tolist() == [False, False, True, False]
    assert_identical(play(loading, 20), expected)


class Hooked(Declared):
    vecenv_complete = vecenv_mid_episode = True

    def __init__(self, on_save=int, on_restore=int):
        super().__init__()
        self.on_save, self.on_restore = on_save, on_restore

    def vecenv_save(self):
        self.on_save()
        return self.move(0)

    def vecenv_restore(self, position):
        self.on_restore()
        self.move(-self.move(0))
        self.move(position)


def test_a_worker_that_is_killed_in_a_save_or_a_load_is_asked_again(make):
    armed = Dial("armed")

    def pool():
        on_save, on_restore = once("saved", be_killed), once("restored", be_killed)
        return make(lambda: Hooked(lambda: armed.get() and on_save(), on_restore), 2, num_workers=1)

    saving, loading = started(pool()), pool()
    armed.set(1)
    assert assert_resumes(saving, loading) == [True] * 2
    assert [len(envs.faults) for envs in (saving, loading)] == [1, 1]


def test_a_save_that_keeps_crashing_raises_and_the_run_goes_on(make):
    armed = Dial("armed")
    envs = started(make(lambda: Hooked(lambda: armed.get() and segfault()), 1))
    calm = started(make(Hooked, 1))
    armed.set(1)
    with pytest.raises(vecenv.WorkerCrashError):
        envs.state_dict()
    armed.set(0)
    assert_identical(play(envs, 30), play(calm, 30))


def test_a_load_that_keeps_crashing_gives_up_on_its_envs(make):
    state = started(make(Hooked, 1)).state_dict()
    envs = make(lambda: Hooked(on_restore=segfault), 1)
    with pytest.raises(vecenv.RestoreError, match="env 0 ended its worker"):
        envs.load_state_dict(state)
    assert play(started(envs), 1)


def test_a_raised_fault_fails_the_save_and_a_load_ends_it(make):
    envs = started(make(wrapped_cartpole, on_fault="raise"))
    state = envs.state_dict()
    expected = play(envs, 20)
    os.kill(envs.worker_pids[1], 9)
    with pytest.raises(vecenv.WorkerKilledError):
        envs.state_dict()
    envs.load_state_dict(state)
    assert_identical(play(envs, 20), expected)


@pytest.mark.mostly_long
@pytest.mark.parametrize("seed", some_of(range(200), 16))
def test_random_saves_loads_and_kills_follow_a_plain_env(make, closing, seed):
    """The reference is a new pool that is given each env's history of actions."""
    chance = random.Random(seed)
    factory = chance.choice([None, wrapped_cartpole, Declared, Walker])
    mode = chance.choice(["NextStep", "SameStep"])

    def pool(count, **options):
        options["autoreset_mode"] = mode
        if factory:
            return make(factory, count, **options)
        return closing(vecenv.make_vec("native/CartPole-v1", count, **options))

    envs = pool(4, num_workers=chance.choice([1, 2, 4]), max_restarts=99)
    envs.reset(seed=0)
    histories, saved = [(env,) for env in range(4)], []
    for _ in range(60):
        if chance.random() < 0.1:
            os.kill(envs.worker_pids[chance.randrange(4)], 9)
        ids = chance.sample(range(4), chance.randint(1, 4))
        if chance.random() < 0.3:
            saved.append((envs.state_dict(env_ids=ids), [histories[env] for env in ids]))
        elif saved and chance.random() < 0.3:
            state, own = chance.choice(saved)
            ids = ids if len(own) == 1 else chance.sample(range(4), len(own))
            envs.load_state_dict(state, env_ids=ids)
            for row, env in enumerate(ids):
                histories[env] = own[row % len(own)]
        actions = ZEROS + [chance.randrange(2) for _ in range(4)]
        observations = envs.step(actions)[0]
        histories = [(*history, action) for history, action in zip(histories, actions)]
    for (first_seed, *actions), observation in zip(histories, observations):
        plain = pool(1)
        plain.reset(seed=first_seed)
        assert_identical([plain.step(np.array([own]))[0][0] for own in actions][-1], observation)
