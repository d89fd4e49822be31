"""A loaded pool goes on as the saved one would have."""

import os
import pickle
import random
import signal

import gymnasium
import numpy as np
import pytest
from gymnasium.error import AlreadyPendingCallError, ResetNeeded

import vecenv
from support import (
    ROOT,
    ZEROS,
    Counter,
    Curriculum,
    Sampler,
    assert_identical,
    block_until,
    counters,
    kill_worker,
    wait_until,
)
from support.states import Declared, Walker, assert_resumes, play, started, wrapped_cartpole

KINDS = {"native": None, "known": wrapped_cartpole, "declared": Declared, "unknown": Walker}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def pool(make, closing, kind):
    def pool(**options):
        if kind == "native":
            return closing(vecenv.make_vec("native/CartPole-v1", 4, **options))
        return make(KINDS[kind], **options)

    return pool


def test_a_pool_that_is_packed_otherwise_goes_on_alike_from_any_step(pool, kind, mode):
    saving = started(pool(num_workers=4, autoreset_mode=mode), 0)
    loading = pool(num_workers=2, autoreset_mode=mode)
    for steps in (0, 1, 7, 13):
        assert assert_resumes(saving, loading, 20 + steps) == [kind != "unknown"] * 4
        saving, loading = loading, saving
    assert not saving.faults + loading.faults


def test_saving_disturbs_nothing(pool, mode):
    saved, calm = (started(pool(num_workers=2, autoreset_mode=mode)) for _ in range(2))
    for _ in range(30):
        saved.state_dict()
        assert_identical(play(saved, 1), play(calm, 1))


def test_a_state_from_before_the_first_reset_makes_a_used_pool_new(pool):
    new, used = pool(), started(pool())
    used.load_state_dict(new.state_dict())
    assert_identical(play(started(used, 0), 30), play(started(new, 0), 30))


def test_one_env_goes_into_several_and_leaves_the_rest_alone(pool):
    envs, calm = (started(pool(num_workers=2)) for _ in range(2))
    observations, infos = envs.load_state_dict(envs.state_dict(env_ids=[3]), env_ids=[0, 2])
    assert_identical(observations, calm.observations[[3, 1, 3, 3]])
    assert infos["exact"][[1, 3]].all() and infos["_exact"].all()
    for step in range(40):
        actions = np.full(4, step % 2)
        for ours, theirs in zip(envs.step(actions)[:4], calm.step(actions)[:4]):
            assert_identical(ours, theirs[[3, 1, 3, 3]])


def test_envs_are_loaded_in_the_order_of_their_ids(pool):
    envs = started(pool(num_workers=2))
    before = envs.observations
    state = envs.state_dict(env_ids=[2, 0, 2])
    assert state["num_envs"] == 3
    assert_identical(envs.load_state_dict(state, env_ids=[0, 3, 1])[0], before[[2, 2, 2, 0]])


def test_a_search_that_saves_what_it_loaded_does_not_grow_its_states(make, caplog):
    envs, calm = (started(make(lambda: Walker(ending=0), num_workers=2)) for _ in range(2))
    for _ in range(40):
        state = envs.state_dict()
        play(envs, 3)
        envs.load_state_dict(state)
        assert_identical(play(envs, 1), play(calm, 1))
    assert len(envs.state_dict()["data"]) < 1.5 * len(calm.state_dict()["data"])
    assert caplog.text.count("was loaded without Walker.move") == 1


@pytest.mark.parametrize("factory", [wrapped_cartpole, Walker])
def test_the_state_does_not_grow_with_the_run(make, factory):
    envs = started(make(factory, 1), 100)
    sizes = [len(envs.state_dict()["data"]) for _ in range(20) if play(envs, 500)]
    assert min(sizes[-10:]) < 1.5 * max(sizes[:5])


def test_the_latest_infos_come_back_even_after_a_call(make):
    envs = make(lambda: gymnasium.make("Taxi-v3" if "Taxi-v3" in gymnasium.registry else "Taxi-v4"))
    envs.reset(seed=0)
    infos = envs.step(ZEROS)[4]
    envs.get_attr("spec")
    state = envs.state_dict()
    play(envs, 20)
    assert_identical(envs.load_state_dict(state)[1]["action_mask"], infos["action_mask"])


def test_observations_of_every_kind_come_back(make, mode):
    class OwnSpace(Sampler):
        vecenv_complete = True

    assert_resumes(
        started(make(OwnSpace, autoreset_mode=mode)), make(OwnSpace, autoreset_mode=mode)
    )


def test_the_generators_of_nested_spaces_come_back(make):
    saving, loading = make(Sampler), make(Sampler)
    saving.observation_space.seed(5)
    saving.single_action_space.seed(5)
    loading.load_state_dict(saving.state_dict())
    for name in ("observation_space", "single_action_space"):
        draws = [[getattr(envs, name).sample() for _ in range(9)] for envs in (saving, loading)]
        assert_identical(*draws)


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_global_generators_come_back_in_a_pool_that_is_packed_alike(make, workers, mode):
    class Complete(Curriculum):
        vecenv_complete = True

    saving = started(make(Complete, num_workers=workers, autoreset_mode=mode))
    loading = make(Complete, num_workers=workers, autoreset_mode=mode)
    for steps in (2, 1, 30):
        assert assert_resumes(saving, loading, steps) == [True] * 4
        saving, loading = loading, saving


@pytest.mark.parametrize("is_direct", [False, True])
def test_the_spare_of_a_gaussian_pair_comes_back_in_a_packed_worker(make, is_direct):
    class Noisy(Counter):
        vecenv_complete, vecenv_mid_episode = True, is_direct

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, random.gauss(0, 1), *rest

    saving, loading = started(make(Noisy, 3, num_workers=1)), make(Noisy, 3, num_workers=1)
    for _ in range(6):
        assert all(assert_resumes(saving, loading, 1))
        play(saving, 2)


def test_envs_that_shared_generators_keep_their_episodes_when_packed_otherwise_but_are_inexact(
    make, caplog
):
    def noisy():
        return Declared(lambda: np.random.rand() + random.random(), ending=0)

    envs = started(make(noisy, num_workers=1))
    for workers in (4, 2, 1):
        latest, state = envs.observations, envs.state_dict()
        envs = make(noisy, num_workers=workers)
        observations, infos = envs.load_state_dict(state)
        assert_identical(observations, latest)
        assert not infos["exact"].any()
        assert len({*envs.step(ZEROS)[1]}) == 4
    assert caplog.text.count("env 0 may go on with other numbers from the global generators") == 3


def test_an_env_that_lacks_nothing_by_name_is_told_once_how_to_be_exact(make, caplog):
    class Complete(Counter):
        vecenv_complete = True

    envs = started(make([Complete, Counter]))
    envs.load_state_dict(envs.state_dict(env_ids=[0]), env_ids=[0])
    assert not caplog.messages
    for _ in range(2):
        assert envs.load_state_dict(envs.state_dict())[1]["exact"].tolist() == [True, False]
    [message] = caplog.messages
    assert message.startswith("env 1 is not known to be exact") and "vecenv_complete" in message


def test_a_load_leaves_the_draws_of_a_sibling_alone(make):
    def factories():
        return [lambda: np.random.seed(0) or Walker(np.random.rand), Walker]

    envs, calm = (started(make(factories(), num_workers=1)) for _ in range(2))
    envs.load_state_dict(envs.state_dict(env_ids=[1]), env_ids=[1])
    assert_identical(play(envs, 30), play(calm, 30))


def test_what_was_set_and_called_comes_back_and_outlives_a_death(make, tmp_path):
    class Hidden(Declared):
        stride = property(lambda self: strides[id(self)], lambda self, to: set_stride(self, to))

    def set_stride(env, stride):
        strides[id(env)] = stride

    strides = {}

    saving, loading = started(make(Hidden, num_workers=2)), make(Hidden, replay=False)
    saving.set_attr("stride", [2.0, 3.0, 4.0, 5.0])
    play(saving, 100)
    saving.call("hurry")
    saving.call("get_wrapper_attr", "stride")
    saving.set_attr("stride", [6.0, 7.0, 8.0, 9.0])
    assert_resumes(saving, loading)
    kill_worker(loading, 1)
    play(loading, 1)
    assert loading.get_attr("stride") == (6.0, 7.0, 8.0, 9.0)


@pytest.mark.parametrize("batch_size", [2, 4])
def test_envs_that_recv_had_yet_to_return_are_returned_after_the_load(pool, batch_size):
    saving, loading = (pool(batch_size=batch_size, autoreset_mode="SameStep") for _ in range(2))
    started(saving).send(ZEROS[:3], [2, 0, 3])
    loading.async_reset(seed=9)
    loading.load_state_dict(saving.state_dict())
    with pytest.raises(AlreadyPendingCallError):
        loading.step(ZEROS)
    for _ in range(2 if batch_size == 2 else 1):
        assert_identical(loading.recv(), saving.recv())
    assert_identical(play(loading, 20), play(saving, 20))


def test_a_signals_handler_saves_from_within_a_step_whose_result_is_kept(make):
    def signal_and_wait():
        if not os.path.exists("go"):
            os.kill(learner, signal.SIGUSR1)
            block_until("go")

    def save(*_):
        wait_until(lambda: os.path.exists("blocked"))
        open("go", "w").close()
        states.append(saving.state_dict())

    learner, states = os.getpid(), []
    saving, loading = (make(counters(step3=signal_and_wait)) for _ in range(2))
    former = signal.signal(signal.SIGUSR1, save)
    try:
        assert started(saving, 3).observations[:, 1].tolist() == [3] * 4
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert_identical(loading.load_state_dict(*states)[0], saving.observations)
    assert_identical(loading.step(ZEROS), saving.step(ZEROS))


def test_a_pending_call_keeps_its_result(make):
    envs = started(make(Counter))
    envs.call_async("resets")
    envs.state_dict()
    assert envs.call_wait() == (1,) * 4


def test_envs_that_needed_a_reset_still_do(make):
    failing = make(counters(step2=lambda: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        started(failing)
    loading = make(Counter)
    loading.load_state_dict(failing.state_dict())
    with pytest.raises(ResetNeeded):
        loading.step(ZEROS)
    assert_identical(loading.reset(), failing.reset())


def test_a_load_stands_for_the_reset_that_a_failure_calls_for(make):
    envs = started(make(counters(step20=lambda: 1 / 0)))
    state = envs.state_dict()
    with pytest.raises(ZeroDivisionError):
        play(envs, 5)
    envs.load_state_dict(state)
    assert envs.step(ZEROS)[0][:, 1].tolist() == [18] * 4


@pytest.mark.parametrize("copy", [True, False])
def test_a_load_does_not_change_large_observations_that_are_held(closing, copy):
    def pool():
        return closing(vecenv.make_vec("native/Synthetic-v0", 2, copy=copy, obs_size=1 << 16))

    envs = started(pool(), 3)
    state, saved = envs.state_dict(), envs.observations.copy()
    held = envs.step(ZEROS[:2])[0]
    expected = held.copy()
    assert_identical(envs.load_state_dict(state)[0], saved)
    assert_identical(held, expected if copy else saved)


def test_a_known_env_is_saved_without_a_journal(make):
    saving, loading = (make(wrapped_cartpole, replay=False) for _ in range(2))
    assert assert_resumes(started(saving), loading) == [True] * 4


def test_an_env_with_other_arguments_is_not_exact(make, closing, caplog):
    def car(**arguments):
        return make(lambda: gymnasium.make("MountainCar-v0", **arguments))

    def native(**options):
        return closing(vecenv.make_vec("native/CartPole-v1", 4, **options))

    for saving, loading in [(car(), car(goal_velocity=1)), (native(), native(max_episode_steps=9))]:
        assert not loading.load_state_dict(started(saving, 3).state_dict())[1]["exact"].any()
    assert "goal_velocity" in caplog.messages[0]
    assert caplog.messages[1:] == ["env 0 was saved with other options."]


@pytest.mark.parametrize("name", KINDS)
def test_a_state_of_format_1_still_loads(make, closing, name):
    """The file has each kind's state after `started`, with its next observations."""
    state, expected = pickle.loads((ROOT / "tests/records/states-1.pickle").read_bytes())[name]
    envs = make(KINDS[name]) if KINDS[name] else closing(vecenv.make_vec("native/CartPole-v1", 4))
    envs.load_state_dict(state)
    np.testing.assert_allclose([step[0] for step in play(envs, 30)], expected, rtol=1e-4, atol=1e-5)
