"""When make_vec packs, and when it refuses an id."""

import dataclasses
import functools
import os

import gymnasium
import pytest
from gymnasium import wrappers
from gymnasium.envs.classic_control import CartPoleEnv
from gymnasium.envs.registration import EnvSpec, WrapperSpec

import vecenv
from support import Counter, Fixed
from support.versions import needs

CORES = len(os.sched_getaffinity(0))
COUNT = CORES + 1
scene = None


class GlobalScene(Fixed):
    def __init__(self):
        super().__init__(gymnasium.spaces.Discrete(8))

    def reset(self, *, seed=None, options=None):
        global scene
        scene = seed
        return scene, {}

    def step(self, action):
        return scene, 0.0, False, False, {}


class OwnCartPole(CartPoleEnv):
    pass


class OwnWrapper(gymnasium.Wrapper):
    pass


def test_an_env_with_state_in_its_module_is_not_packed(closing):
    envs = closing(vecenv.make_vec(EnvSpec("Scene-v0", GlobalScene), 8, context="fork"))
    envs.reset(seed=0)
    assert envs.step([0] * 8)[0].tolist() == list(range(8))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {}),
        ("FrozenLake-v1", {"is_slippery": False}),
        ("CartPole-v1", {"wrappers": [wrappers.RecordEpisodeStatistics]}),
        ("CartPole-v1", {"wrappers": [functools.partial(wrappers.ClipReward, max_reward=1)]}),
        (EnvSpec("Own-v0", Counter), {"num_workers": "auto"}),
        ("CartPole-v1", {"vectorization_mode": "async", "num_workers": "auto"}),
        pytest.param("ale_py:PongNoFrameskip-v4", {}, marks=needs("ale_py")),
    ],
)
def test_known_envs_and_those_asked_for_are_packed(closing, name, options):
    envs = closing(vecenv.make_vec(name, COUNT, context="fork", **options))
    assert len(set(envs.worker_pids)) == envs.num_workers == CORES


OWN_LAYER = WrapperSpec("OwnWrapper", f"{__name__}:OwnWrapper", {})


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CartPole-v1", {"vectorization_mode": "async"}),
        ("CartPole-v1", {"vectorization_mode": gymnasium.VectorizeMode.ASYNC}),
        ("native/Synthetic-v0", {"vectorization_mode": "async"}),
        (EnvSpec("Own-v0", OwnCartPole), {}),
        ("CartPole-v1", {"wrappers": [OwnWrapper]}),
        ("CartPole-v1", {"wrappers": [lambda env: env]}),
        ("CartPole-v1", {"wrappers": [functools.partial(wrappers.TransformReward, func=abs)]}),
        (dataclasses.replace(gymnasium.spec("CartPole-v1"), additional_wrappers=(OWN_LAYER,)), {}),
        ("CartPole-v1", {"render_mode": "human"}),
    ],
)
def test_other_envs_get_a_process_each(closing, name, options):
    envs = closing(vecenv.make_vec(name, COUNT, context="fork", **options))
    assert len(set(envs.worker_pids)) == COUNT


def test_an_id_with_a_vector_env_of_its_own_needs_a_choice(closing):
    spec = EnvSpec("Own-v0", Counter, vector_entry_point="elsewhere:OwnVectorEnv")
    with pytest.raises(ValueError, match=r'Own-v0.*vectorization_mode="async"'):
        vecenv.make_vec(spec, 2)
    chosen = closing(vecenv.make_vec(spec, 2, "async"))
    assert closing(vecenv.make_vec(chosen.spec)).num_envs == 2
    assert closing(vecenv.make_vec(spec, 2, wrappers=[OwnWrapper])).num_envs == 2


@needs("ale_py")
def test_atari_gives_raw_frames_only_if_asked(closing):
    name = "ale_py:ALE/Pong-v5"
    raw = closing(vecenv.make_vec(name, 1, "async"))
    assert raw.single_observation_space.shape == (210, 160, 3)
    if raw.spec.vector_entry_point is None:
        pytest.skip("this ale_py has no vector env")
    with pytest.raises(ValueError, match="preprocesses"):
        vecenv.make_vec(name, 2)
