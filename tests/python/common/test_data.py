"""Observations, actions and infos arrive unchanged, or not at all."""

import collections
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from support import ZEROS, Counter, Fixed, assert_identical
from support.conformance import case, over_the_network
from vecenv._common import pickling

GRID = spaces.Box(0, 255, (2, 3), np.uint8)


class Words(gymnasium.Space):
    def __eq__(self, other):
        return isinstance(other, Words)


def nest(space, value, depth):
    for _ in range(depth):
        space, value = spaces.Tuple([space]), (value,)
    return space, value


def sampled(space):
    space.seed(0)
    return space, space.sample()


@pytest.mark.parametrize(
    ("space", "value"),
    [
        sampled(spaces.Text(8)),
        sampled(spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, (2,))])),
        sampled(spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3))),
        sampled(spaces.Sequence(spaces.Discrete(3), stack=True)),
        sampled(spaces.Box(0, 1, (3,), np.float16)),
        sampled(spaces.Box(0, 1, (3,), np.bool_)),
        sampled(spaces.Box(0, 1, (0,))),
        sampled(spaces.Box(0, 1, (1,) * 14)),
        sampled(spaces.Dict({1: spaces.Discrete(3), 2: spaces.Text(2)})),
        (spaces.Dict(), {}),
        (Words(), ["any", {"thing"}]),
        (spaces.Sequence(spaces.Discrete(9)), (np.int64(1),) * 100_000),
        nest(GRID, np.ones((2, 3), np.uint8), 40),
    ],
)
def test_any_space_is_as_in_sync(make, space, value):
    factories = [lambda: Fixed(space, value)] * 2
    theirs = gymnasium.vector.SyncVectorEnv(factories)
    assert_identical(make(factories).reset(), theirs.reset())


@pytest.mark.parametrize(
    ("value", "says"),
    [
        (np.zeros((3, 2), np.uint8), r"has shape \(3, 2\), but its space has shape \(2, 3\)"),
        (np.zeros(1, np.uint8), r"has shape \(1,\), but its space has shape \(2, 3\)"),
        (None, r"is None, not numbers of shape \(2, 3\)"),
        ([[1, 2, 3], [4]], "not numbers"),
        (np.full((2, 3), "7"), "not numbers"),
        (np.full((2, 3), 300.7), "holds 300.7"),
        (np.full((2, 3), 44.5), "holds 44.5"),
        ([[1, 2, 3], [4, 5, 300.0]], "holds 300.0"),
        (np.full((2, 3), -1), "holds -1"),
        (np.full((2, 3), np.nan), "holds nan"),
    ],
)
def test_a_wrong_observation_is_an_error(make, value, says):
    space = spaces.Dict(camera=GRID)
    values = [{"camera": value if env == 2 else GRID.low} for env in range(4)]
    envs = make([lambda own=own: Fixed(space, own) for own in values], num_workers=2)
    with pytest.raises(ValueError, match=rf"env 2's observation\['camera'\] .*{says}"):
        envs.reset()


@pytest.mark.parametrize(
    ("value", "kind", "says"),
    [
        ({}, KeyError, "env 0.*has no"),
        ({"a": (0, 0)}, ValueError, "2 parts"),
        (5, TypeError, "int"),
    ],
)
def test_a_wrong_structure_is_an_error(make, value, kind, says):
    with pytest.raises(kind, match=says):
        make(lambda: Fixed(spaces.Dict(a=spaces.Tuple([spaces.Discrete(2)])), value)).reset()


@pytest.mark.parametrize(
    "value",
    [
        [[44] * 3] * 2,
        np.full((2, 3), 44.0),
        np.full((1, 2, 1, 3), 44, np.uint8),
        np.full((3, 2), 44, np.uint8).T,
        np.full((2, 3), 44, ">i4"),
    ],
)
def test_a_harmless_difference_passes(make, value):
    assert_identical(make(lambda: Fixed(GRID, value)).reset()[0], np.full((4, 2, 3), 44, np.uint8))


def test_a_missing_axis_of_length_1_and_float64_pass(make):
    observations, _ = make(lambda: Fixed(spaces.Box(0, 1, (1,)), 0.1)).reset()
    assert_identical(observations, np.full((4, 1), 0.1, np.float32))
    observations, _ = make(lambda: Fixed(spaces.Box(0, 1, (2,)), np.full(2, 0.1))).reset()
    assert_identical(observations, np.full((4, 2), 0.1, np.float32))


@pytest.mark.parametrize("reward", [2, np.float16(2), np.int8(2), np.array(2.0), np.array([2.0])])
def test_a_reward_is_any_one_number(make, reward):
    assert_identical(make(lambda: Fixed(reward=reward)).step(ZEROS)[1], np.full(4, 2.0))


@pytest.mark.parametrize("reward", [None, "2", [1, None], [[1], [1, 2]]])
def test_any_other_reward_is_an_error(make, reward):
    with pytest.raises(ValueError, match="the reward"):
        make(lambda: Fixed(reward=reward)).step(ZEROS)


@pytest.mark.parametrize(
    "actions",
    [
        np.arange(8).reshape(4, 2) / 7,
        np.arange(8, dtype=np.float32).reshape(2, 4).T,
        np.arange(4, dtype=np.int8),
        np.arange(400_000.0).reshape(4, -1),
        np.arange(8).reshape(4, 2).astype(np.complex64),
        [[0.5, 1], (2, 3), None, "left"],
    ],
)
def test_actions_reach_the_env_as_they_were_given(make, actions):
    envs = make(lambda: Fixed(action_space=spaces.Box(0, 1, (2,), np.float32)), num_workers=2)
    envs.step(actions)
    assert_identical(envs.get_attr("action"), tuple(actions))


def test_an_env_may_keep_its_actions(make):
    class Hoarder(Fixed):
        kept = ()

        def step(self, action):
            self.kept += (action,)
            return super().step(action)

    envs = make(lambda: Hoarder(action_space=spaces.Box(0, 9)), num_workers=2)
    for value in range(3):
        envs.step(np.full((4, 1), value))
    assert np.ravel(envs.get_attr("kept")[3]).tolist() == [0, 1, 2]


def objects(*values):
    column = np.empty(len(values), object)
    for index, value in enumerate(values):
        column[index] = value
    return column


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ((0, 0.75), np.array([0, 0.75])),
        ((0, np.nan), np.array([0, np.nan])),
        ((False, np.inf), np.array([0, np.inf])),
        ((True, 2), np.array([1, 2])),
        ((np.uint8(1), 300), np.array([1, 300])),
        ((np.zeros(2, int), np.full(2, 0.5)), np.array([[0, 0], [0.5, 0.5]])),
        ((np.array(["a"]), np.array(["abc"])), np.array([["a"], ["abc"]])),
        ((np.float32(1), 1e300), np.array([1, 1e300])),
        # Gymnasium's dtype stands where it changes no value.
        ((0, 2.0), np.array([0, 2])),
        ((0.5, 2), np.array([0.5, 2])),
        ((np.float32(1), 0.1), np.array([1, 0.1], np.float32)),
        ((np.zeros(2), [1, 2]), np.array([[0.0, 0], [1, 2]])),
        ((np.zeros(2), np.zeros(3)), None),
        ((np.zeros(2), 1.0), None),
        ((1, None), None),
        ((0.5, None), None),
        ((0.5, "1.5"), None),
        ((1, 2**70), None),
        ((2**60 + 1, 0.5), None),
        ((1, {"a": 1}), None),
        (({"a": 1}, 1), None),
    ],
)
def test_infos_of_mixed_kinds_lose_nothing(make, values, expected):
    _, infos = make([lambda own=own: Fixed(info={"x": own}) for own in values]).reset()
    assert_identical(infos["x"], objects(*values) if expected is None else expected)
    assert infos["_x"].all()


@pytest.mark.parametrize("keys", [("a", np.str_("a")), (np.str_("a"), "a"), (1, np.int64(1))])
def test_equal_info_keys_of_different_types_share_a_column(make, keys):
    factories = [lambda key=key: Fixed(info={"b": 0, key: 5}) for key in keys]
    assert_identical(make(factories).reset(), gymnasium.vector.SyncVectorEnv(factories).reset())


@pytest.mark.parametrize(
    ("value", "dtype"),
    [([2**60 + 1, 1.0], np.int64), ([2**64 - 1, 1], np.uint64), ([2**80, 1], float)],
)
def test_a_lists_large_integers_are_exact(make, value, dtype):
    observations, _ = make(lambda: Fixed(spaces.Box(0, 1, (2,), dtype), value), 1).reset()
    assert observations[0].tolist() == value


def test_infos_with_other_keys_and_dict_types(make):
    info = collections.OrderedDict({1: 2, ("a",): 3, "inner": collections.Counter(a=1)})
    factories = [lambda: Fixed(info=info)] * 2
    assert_identical(make(factories).reset(), gymnasium.vector.SyncVectorEnv(factories).reset())


def test_a_value_that_holds_itself_goes_through(make):
    loop = []
    loop.extend([loop, loop])
    (copy,) = make(Counter, 1).call("run", lambda value: value, loop)
    assert copy[0] is copy


def test_a_final_observation_is_not_spoilt_by_the_reset(make):
    class InPlace(Counter):
        def reset(self, **kwargs):
            if self.resets:
                self.state[:] = 0
            return super().reset(**kwargs)

    envs = make(lambda: InPlace(length=1), autoreset_mode="SameStep")
    envs.reset()
    assert envs.step(ZEROS)[4]["final_obs"][0][1] == 1


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_reset_after_done_cancels_the_autoreset(make, shared_memory):
    envs = make(lambda: Counter(length=1), shared_memory=shared_memory)
    envs.reset()
    assert envs.step(ZEROS)[2].all()
    envs.reset()
    assert envs.step(ZEROS)[1].all()


def test_with_no_autoreset_a_finished_env_steps_on(make):
    envs = make(lambda: Counter(length=1), autoreset_mode="Disabled")
    envs.reset()
    assert [envs.step(ZEROS)[0][0, 1] for _ in range(3)] == [1, 2, 3]


@pytest.mark.parametrize("copy", [True, False])
def test_copy(make, copy):
    envs = make(Counter, copy=copy)
    kept = [envs.reset()[0], envs.step(ZEROS)[0], envs.step(ZEROS)[0]]
    envs.close()
    assert [batch[0, 1] for batch in kept] == ([0, 1, 2] if copy else [2, 2, 2])
    assert len({batch.ctypes.data for batch in kept}) == (3 if copy else 1)


def test_fixed_spaces_and_numeric_infos_need_no_pickle_and_no_python_per_env(make):
    space = spaces.Dict(a=GRID, b=spaces.Tuple([spaces.Discrete(2)]))
    info = {"x": 1.5, "y": {"z": np.float32(1), "won": np.True_}, "v": np.ones(3)}

    def forbid_pickles():
        pickling.pickle = pickling._Pickler = None

    def factory():
        env = Fixed(space, space.sample(), info, space)
        env.forbid_pickles = forbid_pickles
        return env

    def calls_in_a_step(num_envs):
        envs = make(factory, num_envs, num_workers=1)
        envs.call("forbid_pickles")
        actions, files = envs.action_space.sample(), []
        sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
        infos = envs.step(actions)[4]
        sys.setprofile(None)
        assert infos["y"]["z"].sum() == num_envs and pickling.__file__ not in files
        # How often the pool waits depends on timing.
        return sum(not file.endswith("/pool.py") for file in files)

    assert calls_in_a_step(2) == calls_in_a_step(50)


EVERY_SPACE = spaces.Dict(
    z=spaces.Tuple([spaces.Text(8), spaces.MultiBinary(3), spaces.MultiDiscrete([2, 5])]),
    a=spaces.OneOf([spaces.Discrete(3, start=1), spaces.Box(0, 1, (2,))]),
    m=spaces.Sequence(spaces.Box(-1, 1, (2,), "float16"), stack=True),
    seed=0,
)


test_over_the_network = over_the_network(
    case(test_any_space_is_as_in_sync, space=EVERY_SPACE, value=EVERY_SPACE.sample()),
    case(test_a_wrong_observation_is_an_error, says="is None", value=None),
    case(test_infos_with_other_keys_and_dict_types),
    case(test_an_env_may_keep_its_actions),
    case(test_copy, copy=False),
    case(test_a_final_observation_is_not_spoilt_by_the_reset),
)


def test_infos_that_look_alike_but_for_a_dtype_a_shape_or_a_long_key(make):
    long = "k" * 60
    infos = [
        {"a": np.float32(1), "b": np.ones((2, 3)), "c": 0.5, long + "1": 1.0},
        {"a": np.float32(2), "b": np.zeros((2, 3)), "c": -0.25, long + "2": 2.0},
        {"c": 0.75, "a": np.int32(3)},
        {"a": np.float32(4), "b": np.ones((3, 2)), "c": 1e300, long + "1": 4.0},
    ]
    envs = make([lambda own=own: Fixed(spaces.Discrete(2), 0, info=own) for own in infos])
    envs.reset()
    for _ in range(2):
        merged = envs.step(ZEROS)[4]
        assert_identical(merged["a"], np.array([1, 2, 3, 4], np.float32))
        assert_identical(list(merged["b"]), [own.get("b") for own in infos])
        assert merged["c"].tolist() == [0.5, -0.25, 0.75, 1e300]
        assert merged[long + "1"].tolist() == [1, 0, 0, 4]
        assert merged[f"_{long}2"].tolist() == [False, True, False, False]
