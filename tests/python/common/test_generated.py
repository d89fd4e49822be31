"""Generated spaces, infos, autoreset modes and packings give SyncVectorEnv's results."""

import contextlib
import copy
import fractions
import functools

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import vecenv
from support import assert_identical, assert_same_run
from support.versions import REFERENCE_MODES, in_mode

DTYPES = [
    "uint8",
    "int8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "float16",
    "float32",
    "float64",
]
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
keys = st.text("abé", min_size=1, max_size=2)

fixed_spaces = st.one_of(
    st.builds(lambda shape, dtype: spaces.Box(0, 9, shape, dtype), shapes, st.sampled_from(DTYPES)),
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-2, 2)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.MultiBinary, st.integers(1, 3)),
)
ragged_spaces = st.one_of(
    st.builds(spaces.Text, st.integers(1, 5)),
    st.builds(spaces.Sequence, fixed_spaces),
    st.builds(spaces.OneOf, st.lists(fixed_spaces, min_size=1, max_size=2)),
    st.builds(lambda: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))),
)
nested_spaces = st.recursive(
    st.one_of(fixed_spaces, fixed_spaces, ragged_spaces),
    lambda parts: st.one_of(
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple),
        st.dictionaries(keys, parts, min_size=1, max_size=3).map(
            lambda named: spaces.Dict(list(named.items()))
        ),
    ),
    max_leaves=5,
)

INFO_VALUES = {
    "int": lambda n: n - 50,
    "float": lambda n: n / 7,
    "bool": lambda n: n > 50,
    "numpy bool": lambda n: np.bool_(n > 50),
    "float32": lambda n: np.float32(n / 7),
    "uint8": np.uint8,
    "complex": np.complex64,
    "array": lambda n: np.arange(6, dtype=np.int16).reshape(2, 3) * np.int16(n),
    "strided array": lambda n: np.arange(6.0).reshape(2, 3).T * n,
    "empty array": lambda n: np.zeros((0, 2)),
    "text array": lambda n: np.array([f"{n:02}"]),
    "text": lambda n: "é" * n,
    "none": lambda n: None,
    "list": lambda n: [n, (1.5, b"x"), {"k": None}, 2**70][: n % 5],
    "object": lambda n: fractions.Fraction(n, 7),
}
info_kinds = st.recursive(
    st.sampled_from(sorted(INFO_VALUES)), lambda parts: st.dictionaries(keys, parts), max_leaves=4
)


class Generated(gymnasium.Env):
    def __init__(self, observation_space, action_space, info_kinds):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = copy.deepcopy(action_space)
        self.info_kinds = info_kinds

    def info(self, kinds):
        if isinstance(kinds, str):
            return INFO_VALUES[kinds](int(self.np_random.integers(100)))
        return {key: self.info(kinds[key]) for key in kinds if self.np_random.random() < 0.7}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample(), self.info(self.info_kinds)

    def step(self, action):
        reward, ends, runs_out = self.np_random.random(3)
        info = {**self.info(self.info_kinds), "action": [action]}
        return self.observation_space.sample(), reward, ends < 0.2, runs_out < 0.1, info


def in_key_order(value):
    """Under same-step autoreset, SyncVectorEnv orders the final keys unlike AsyncVectorEnv."""
    *batch, infos = value
    return (*batch, dict(sorted(infos.items())))


@pytest.mark.long
@pytest.mark.timeout(600)
@settings(max_examples=120)
@given(
    observation_space=nested_spaces,
    action_space=nested_spaces,
    infos=st.dictionaries(keys, info_kinds, max_size=4),
    mode=st.sampled_from(REFERENCE_MODES),
    num_envs=st.integers(1, 5),
    num_workers=st.sampled_from([None, 1, 2, 3]),
    copies=st.booleans(),
)
def test_against_sync(observation_space, action_space, infos, mode, num_envs, num_workers, copies):
    factories = [functools.partial(Generated, observation_space, action_space, infos)] * num_envs
    theirs = gymnasium.vector.SyncVectorEnv(factories, **in_mode(mode))
    ours = vecenv.AsyncVectorEnv(
        factories, context="fork", copy=copies, autoreset_mode=mode, num_workers=num_workers
    )
    with contextlib.closing(ours):
        assert_same_run(ours, theirs, 12, lambda *pair: assert_identical(*map(in_key_order, pair)))
