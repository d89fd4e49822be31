"""Rewards and flags that have a shape."""

import gymnasium
import numpy as np
import pytest

import vecenv
from support import ZEROS, Counter, Fixed, assert_identical, go_on_alike, kill_worker, make_from
from support.servers import as_served

mo_gymnasium = pytest.importorskip("mo_gymnasium")
pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")


def treasure():
    return mo_gymnasium.make("deep-sea-treasure-v0")


class Chunked(gymnasium.Wrapper):
    """Takes eight steps at once, and declares nothing."""

    def step(self, action):
        rewards, ends = np.zeros(8, np.float32), np.zeros(8, bool)
        for index in range(8):
            observation, rewards[index], ends[index], _, info = self.env.step(action)
            if ends[index]:
                break
        return observation, rewards, ends, False, info


def chunked():
    return Chunked(gymnasium.make("CartPole-v1"))


def assert_as_a_plain_loop(envs, factory, mode, shapes):
    plain = [factory() for _ in range(envs.num_envs)]
    envs.reset(seed=0)
    envs.action_space.seed(0)
    for index, env in enumerate(plain):
        env.reset(seed=index)
    is_over, ends = np.zeros(len(plain), bool), 0
    for _ in range(60):
        actions = envs.action_space.sample()
        _, *got, infos = envs.step(actions)
        expected = [np.zeros((len(plain), *shape), dtype) for shape, dtype in zip(shapes, "d??")]
        for index, env in enumerate(plain):
            if is_over[index]:
                env.reset()
                continue
            for column, value in zip(expected, env.step(actions[index])[1:4]):
                column[index] = value
        assert_identical(got, expected)
        assert "shaped" not in repr(infos)
        is_over = np.array([np.any(ended) or cut for ended, cut in zip(*expected[1:])])
        ends += is_over.sum()
        if mode != "NextStep" and is_over.any():
            for index in np.flatnonzero(is_over):
                plain[index].reset()
            if mode == "Disabled":
                envs.reset(options={"reset_mask": is_over})
            is_over[:] = False
    assert ends > len(plain)


CASES = [(treasure, [(2,), (), ()]), (chunked, [(8,), (8,), ()])]


@pytest.mark.parametrize(("factory", "shapes"), CASES)
def test_they_arrive_as_a_plain_loop_gives_them(make, mode, factory, shapes):
    envs = make(factory, num_workers=2, autoreset_mode=mode)
    assert_as_a_plain_loop(envs, factory, mode, shapes)


def test_they_cross_the_network(serve, connect):
    envs = connect(serve(as_served([treasure] * 4)))
    assert envs.reward_space == treasure().unwrapped.reward_space
    assert_as_a_plain_loop(envs, treasure, "NextStep", CASES[0][1])


def test_a_declared_shape_holds_before_the_first_step(make):
    envs = make(treasure)
    envs.async_reset(seed=0)
    assert_identical(envs.recv()[1], np.zeros((4, 2)))


def test_a_wrapper_may_make_one_number_of_them(make):
    envs = make(lambda: mo_gymnasium.wrappers.LinearReward(treasure(), np.array([0.5, 2.0])))
    envs.async_reset(seed=0)
    assert_identical(envs.recv()[1], np.zeros(4))
    assert_identical(envs.step(ZEROS)[1], np.full(4, -2.0))


def test_mo_gymnasiums_statistics_work(make):
    envs = mo_gymnasium.wrappers.vector.MORecordEpisodeStatistics(make(treasure))
    envs.reset(seed=0)
    infos = envs.step(np.ones(4, int))[4]
    assert infos["episode"]["r"] == pytest.approx(np.tile([0.7, -1], (4, 1)))


def test_they_survive_a_death(make, source):
    disturbed, calm = make_from(source, make, chunked), make(chunked)
    for envs in (disturbed, calm):
        envs.reset(seed=0)
    go_on_alike(disturbed, calm, 5)
    assert kill_worker(disturbed, 1).recovery == "replayed"
    go_on_alike(disturbed, calm, 20)


def test_a_replay_compares_each_entry(make, tmp_path):
    class Swapping(Counter):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, [0, 1] if (tmp_path / "swap").exists() else [1, 0], *rest

    envs = make_from("repeat", make, Swapping)
    envs.reset(seed=0)
    envs.step(ZEROS)
    (tmp_path / "swap").touch()
    assert kill_worker(envs, 2).recovery == "truncated"
    _, rewards, _, truncated, _ = envs.step(ZEROS)
    assert rewards.tolist() == [[0, 1], [0, 1], [0, 0], [0, 1]]
    assert truncated.tolist() == [False, False, True, False]


def test_a_loaded_pool_knows_their_shape_though_no_env_steps(make):
    first, second = (make(lambda: Chunked(Counter(3))) for _ in range(2))
    first.reset(seed=0)
    assert first.step(ZEROS)[2].any(axis=1).all()
    second.load_state_dict(first.state_dict())
    assert_identical(second.step(ZEROS), first.step(ZEROS))


@pytest.mark.parametrize(("other", "shape"), [(np.ones(3), r"\(3,\)"), (1.0, r"\(\)")])
def test_shapes_that_differ_are_an_error(make, other, shape):
    envs = make([lambda own=own: Fixed(reward=own) for own in [[1, 2], [1, 2], other, [1, 2]]])
    with pytest.raises(ValueError, match=rf"reward .* \(2,\) in env 0 and {shape} in env 2"):
        envs.step(ZEROS)
    envs.reset()


def test_a_list_of_false_flags_ends_nothing(make):
    class Listing(Counter):
        def step(self, action):
            return *super().step(action)[:2], [False, False], [False], {}

    envs = make(Listing)
    envs.reset()
    for step in range(1, 4):
        observations, _, terminated, truncated, _ = envs.step(ZEROS)
        assert (observations[:, 1] == step).all()
        assert_identical((terminated, truncated), (np.zeros((4, 2), bool), np.zeros(4, bool)))


@pytest.mark.parametrize(("factory", "shape"), [(treasure, None), (chunked, (8,))])
def test_a_rollout_keeps_them(make, factory, shape):
    rollout = vecenv.Rollout(make(factory), 10, reward_shape=shape)
    rollout.reset(seed=0)
    steps = [rollout.step(np.ones(4, int)) for _ in range(10)]
    assert_identical(rollout.rewards, np.array([step[1] for step in steps]))
    ends = np.array([step[2].reshape(4, -1).any(axis=1) for step in steps])
    assert_identical(rollout.terminated, ends)
    assert ends.any() and (rollout.skip[1:] == ends[:-1]).all()


def test_an_evaluation_adds_them_up_and_resumes(make):
    envs = make(lambda: Chunked(Counter(11)))
    for policy in (lambda observations, _: np.zeros(len(observations), int), lambda *_: 1 / 0):
        results = vecenv.evaluate(envs, policy, range(6), results="scores.jsonl")
        for result in results:
            assert result["returns"] == [2] * 3 + [1] * 5
            assert (result["return"], result["length"], result["terminated"]) == (11, 2, True)


def test_a_state_loads_just_after_an_episodes_end(make, mode):
    first, second = (make(lambda: Chunked(Counter(3)), autoreset_mode=mode) for _ in range(2))
    for envs in (first, second):
        envs.reset(seed=0)
        observations, rewards, ends, *_ = envs.step(ZEROS)
    assert ends.any(axis=1).all() and rewards.any()
    assert_identical(second.load_state_dict(first.state_dict())[0], observations)


def test_a_rollout_asks_for_a_shape_that_was_not_declared(make):
    rollout = vecenv.Rollout(make(chunked), 10)
    rollout.reset(seed=0)
    with pytest.raises(ValueError, match=r"reward_shape=\(8,\)"):
        rollout.step(ZEROS)
