"""Torch's global generator is saved only in a worker with one env, and the verdicts say so."""

import sys
import types

import gymnasium
import numpy as np
import pytest

from support import Levels, kill_worker
from support.hiding_places import in_a_thread
from support.states import assert_resumes, play, started

NAME = "torch.default_generator"


class Tensor(np.ndarray):
    numpy = np.ndarray.__array__


class Generator:
    position = 0

    def get_state(self):
        return np.array([self.position]).view(Tensor)

    def set_state(self, state):
        self.position = int(state[0])

    def manual_seed(self, seed):
        self.position = seed


@pytest.fixture(autouse=True)
def _torch(monkeypatch):
    torch = types.ModuleType("torch")
    torch.default_generator, torch.from_numpy = Generator(), np.asarray
    torch.device, torch.set_num_threads = type("device", (), {}), int
    monkeypatch.setitem(sys.modules, "torch", torch)


def draw():
    generator = sys.modules["torch"].default_generator
    generator.position += 1
    return generator.position


class Direct(Levels):
    vecenv_complete = vecenv_mid_episode = True


class Replayed(Levels):
    vecenv_complete = True


def exact_after(loading, state):
    return loading.load_state_dict(state)[1]["exact"].tolist()


@pytest.mark.parametrize(("saved_in", "loaded_in"), [(1, 1), (1, 2), (2, 1)])
def test_a_load_names_it_if_either_worker_is_packed(make, caplog, saved_in, loaded_in):
    state = started(make(lambda: Direct(draw), 2, num_workers=saved_in)).state_dict()
    assert exact_after(make(lambda: Direct(draw), 2, num_workers=loaded_in), state) == [False] * 2
    assert NAME in caplog.text


@pytest.mark.parametrize(("source", "workers"), [(draw, 2), (int, 1)])
def test_a_load_is_exact_if_it_is_saved_or_not_drawn_from(make, source, workers):
    saving, loading = (make(lambda: Direct(source), 2, num_workers=workers) for _ in range(2))
    assert assert_resumes(started(saving), loading) == [True] * 2


def test_a_state_from_before_the_first_draw_is_not_exact_after_it(make):
    envs = make(lambda: Direct(draw), 2, num_workers=1)
    state = envs.state_dict()
    assert exact_after(started(envs), state) == [False] * 2


def test_a_worker_that_has_yet_to_import_torch_cannot_take_it(make, monkeypatch):
    state = started(make(lambda: Direct(draw), 1)).state_dict()
    monkeypatch.delitem(sys.modules, "torch")
    assert exact_after(make(lambda: Direct(draw), 1), state) == [False]


def test_a_known_env_is_exact_beside_one_that_draws(make):
    def cartpole():
        return gymnasium.make("CartPole-v1")

    def drawing():
        env = gymnasium.wrappers.TransformReward(cartpole(), lambda reward: draw())
        env.vecenv_complete = True
        return env

    saving, loading = (make([cartpole, drawing], num_workers=1) for _ in range(2))
    assert exact_after(loading, started(saving).state_dict()) == [True, False]


def test_a_fault_that_starts_from_a_checkpoint_names_it(make):
    def make_env():
        # A worker with a thread has no standby.
        in_a_thread()
        return Replayed(draw)

    envs = started(make(make_env, 2, num_workers=1, replay_bytes=3000))
    play(envs, 200)
    fault = kill_worker(envs, 0)
    assert not fault.exact and NAME in fault.lost_state


@pytest.mark.parametrize("steps", [2, 8])
def test_a_replay_that_makes_the_first_draw_is_not_exact(make, steps):
    saving, loading = (make(lambda: Replayed(draw), 2, num_workers=1) for _ in range(2))
    state = started(saving, steps).state_dict()
    assert not loading.load_state_dict(state, strict=False)[1]["exact"].any()
