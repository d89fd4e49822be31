"""The native classic-control envs, against Gymnasium's."""

import copy
import hashlib
import struct

import gymnasium
import numpy as np
import pytest

import vecenv
from support import assert_identical, assert_same_run, kill_worker
from support.versions import in_mode

ACROBOT, CARTPOLE, CAR, CONTINUOUS_CAR, PENDULUM = TASKS = (
    "Acrobot-v1",
    "CartPole-v1",
    "MountainCar-v0",
    "MountainCarContinuous-v0",
    "Pendulum-v1",
)
# For observations. All else must be identical.
TOLERANCES = {ACROBOT: 1.2e-7, CARTPOLE: 1e-6}

each_task = pytest.mark.parametrize("task", TASKS)


@pytest.fixture
def native(closing):
    def make(task, count, num_workers=1, **options):
        return closing(vecenv.make_vec(f"native/{task}", count, num_workers=num_workers, **options))

    return make


@pytest.fixture
def pair(native):
    """Makes ours and Gymnasium's, with the same options."""

    def make(task, count, num_workers=1, **options):
        theirs = gymnasium.make_vec(task, count, "sync", disable_env_checker=True, **options)
        return native(task, count, num_workers, **options), theirs

    return make


def comparison(task):
    def assert_near(ours, theirs):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert np.abs(ours - theirs).max() <= TOLERANCES.get(task, 0)

    def assert_same(ours, theirs):
        assert_near(ours[0], theirs[0])
        assert_identical(ours[1:-1], theirs[1:-1])
        assert ours[-1].keys() == theirs[-1].keys()
        for env in np.flatnonzero(theirs[-1].get("_final_obs", ())):
            assert_near(ours[-1]["final_obs"][env], theirs[-1]["final_obs"][env])

    return assert_same


def assert_same_states(ours, theirs):
    for snapshot, state in zip(ours.get_attr("snapshot"), theirs.get_attr("state")):
        assert np.frombuffer(snapshot)[: len(state)].tolist() == list(map(float, state))


def driven(task, observations, random):
    """Balances the pole. In the other tasks it pushes along the motion, which gains height."""
    if task == CARTPOLE:
        return (observations @ [0.1, 0.3, 5, 1] > 0).astype(np.int64)
    along = np.sign(observations[:, -1])
    if task in (CONTINUOUS_CAR, PENDULUM):  # often beyond the bounds
        return random.normal(along).astype(np.float32)[:, None]
    is_random = random.random(len(along)) < 0.1
    return np.where(is_random, random.integers(3, size=len(along)), along + 1).astype(np.int64)


def drive_both(task, ours, theirs, steps, options=None):
    """Returns how many episodes terminated, and how many were truncated."""
    same, random = comparison(task), np.random.default_rng(0)
    expected = theirs.reset(seed=11, options=options)
    same(ours.reset(seed=11, options=options), expected)
    endings = np.zeros(2, int)
    for _ in range(steps):
        actions = driven(task, expected[0], random)
        expected = theirs.step(actions)
        same(ours.step(actions), expected)
        endings += np.sum(expected[2:4], axis=1)
    return tuple(endings)


@each_task
def test_a_few_envs_get_one_worker_by_default(closing, task):
    assert closing(vecenv.make_vec(f"native/{task}", 8, render_mode=None)).num_workers == 1


@each_task
def test_random_play_in_each_autoreset_mode(pair, task, mode):
    count = 75 if task == CARTPOLE else 7
    options = {"vector_kwargs": in_mode(mode), "max_episode_steps": 25}
    assert assert_same_run(*pair(task, count, 2, **options), 80, comparison(task)) >= 3 * count


@each_task
def test_every_episode_starts_in_exactly_the_same_state(pair, task):
    ours, theirs = pair(task, 4)
    bounds = {"x_init": 0.5, "y_init": 3} if task == PENDULUM else {"low": -1.0, "high": 0.25}
    for arguments in (
        {"seed": [0, 1, 2**32, 2**63 - 1]},
        {},
        {"options": bounds},
        {"options": {"reset_mask": np.array([False, True, True, False]), **bounds}},
        {"seed": [None, 5, None, None]},
    ):
        # A reset takes the mask out of the options that it is given.
        comparison(task)(ours.reset(**copy.deepcopy(arguments)), theirs.reset(**arguments))
        assert_same_states(ours, theirs)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (ACROBOT, {}),
        (CAR, {}),
        (CAR, {"goal_velocity": 0.035}),
        (CONTINUOUS_CAR, {}),
        (CONTINUOUS_CAR, {"goal_velocity": 0.045}),
    ],
)
def test_reaching_the_goal(pair, task, options):
    ours, theirs = pair(task, 5, vector_kwargs=in_mode("SameStep"), **options)
    terminated, _ = drive_both(task, ours, theirs, 300)
    assert terminated >= 3
    assert_same_states(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"g": 3.7}])
def test_a_spinning_pendulum_keeps_every_bit(pair, options):
    ours, theirs = pair(PENDULUM, 5, **options)
    assert drive_both(PENDULUM, ours, theirs, 350) == (0, 5)
    assert_same_states(ours, theirs)


def test_an_exact_pole_keeps_every_bit_up_to_its_time_limit(native):
    ours, theirs = native(CARTPOLE, 9, exact=True), gymnasium.make_vec(CARTPOLE, 9, "sync")
    assert drive_both(CARTPOLE, ours, theirs, 530) == (0, 9)
    assert_same_states(ours, theirs)


def test_a_balanced_pole_stays_close_for_200_steps(pair):
    assert drive_both(CARTPOLE, *pair(CARTPOLE, 19), 200) == (0, 0)


@pytest.mark.parametrize(
    ("task", "options"),
    [
        (ACROBOT, {"low": -12, "high": 12}),
        (CARTPOLE, {"low": -2, "high": 2}),
        (CAR, {"low": -1.5, "high": 1}),
        (CONTINUOUS_CAR, {"low": -1.5, "high": 1}),
        (PENDULUM, {"x_init": 50, "y_init": 20}),
    ],
)
def test_starts_outside_the_usual_range(pair, task, options):
    ours, theirs = pair(task, 19, max_episode_steps=8)
    assert sum(drive_both(task, ours, theirs, 10, options)) >= 19


def test_an_absurd_start_does_not_hang_the_acrobot(native):
    envs = native(ACROBOT, 4)
    envs.reset(seed=0, options={"low": 1e8, "high": 1e9})
    assert envs.step([1] * 4)[0] in envs.observation_space


def test_sutton_and_bartos_reward(pair):
    ours, theirs = pair(CARTPOLE, 19, sutton_barto_reward=True)
    assert assert_same_run(ours, theirs, 60, comparison(CARTPOLE)) > 19


def steps_until_truncated(envs, task, most):
    random = np.random.default_rng(0)
    observations, _ = envs.reset(seed=0)
    idle = np.full(envs.action_space.shape, task in (ACROBOT, CAR), envs.action_space.dtype)
    for step in range(1, most + 1):
        actions = driven(task, observations, random) if task == CARTPOLE else idle
        observations, _, terminated, truncated, _ = envs.step(actions)
        assert not terminated.any() and truncated.all() == truncated.any()
        if truncated.all():
            return step
    return None


@each_task
def test_time_limits(native, task):
    usual = gymnasium.spec(task).max_episode_steps
    assert steps_until_truncated(native(task, 9), task, usual + 1) == usual
    assert steps_until_truncated(native(task, 9, max_episode_steps=-1), task, usual + 1) is None


@each_task
def test_a_kill_in_mid_episode_is_replayed(native, task):
    envs, twin = (native(task, 21, 2, max_episode_steps=40) for _ in range(2))
    assert_identical(envs.reset(seed=0), twin.reset(seed=0))
    twin.action_space.seed(0)
    for step in range(130):
        if step in (15, 70):
            kill_worker(envs, 20)
        actions = twin.action_space.sample()
        assert_identical(envs.step(actions)[:4], twin.step(actions)[:4])
    assert [fault.recovery for fault in envs.faults] == ["replayed"] * 2


@each_task
def test_a_snapshot_carries_an_episode_to_other_envs(native, task):
    envs, other = (native(task, 9, max_episode_steps=20) for _ in range(2))
    envs.reset(seed=0)
    other.reset(seed=100)
    envs.action_space.seed(0)
    for _ in range(3):
        envs.step(envs.action_space.sample())
    other.set_attr("snapshot", envs.get_attr("snapshot"))
    for _ in range(50):
        actions = envs.action_space.sample()
        assert_identical(other.step(actions), envs.step(actions))
    with pytest.raises(ValueError, match="not a snapshot"):
        other.set_attr("snapshot", b"\xff" * 80)


@each_task
def test_a_bad_action_names_its_env(native, task):
    envs = native(task, 11)
    is_continuous = task in (CONTINUOUS_CAR, PENDULUM)
    for bad in [np.nan] if is_continuous else [-1, envs.single_action_space.n, 2**32]:
        for env in (3, 10):
            envs.reset(seed=0)
            actions = np.zeros(envs.action_space.shape, envs.action_space.dtype)
            actions[env] = bad
            with pytest.raises(ValueError, match=f"(?i)env {env}: .*, not {bad}"):
                envs.step(actions)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        (ACROBOT, {"max_episode_steps": 0}, "positive, or -1"),
        (CARTPOLE, {"sutton_barto_reward": "yes"}, "True or False"),
        (CARTPOLE, {"simd": "mmx"}, "one of: auto"),
        (CAR, {"goal_velocity": "fast"}, "goal_velocity must be a number"),
        (PENDULUM, {"g": np.nan}, "g must be a number"),
    ],
)
def test_a_bad_option_is_refused(native, task, options, message):
    with pytest.raises(ValueError, match=message):
        native(task, 1, **options)


def test_a_bad_reset_option_is_refused(native):
    with pytest.raises(ValueError, match="low must not be above high"):
        native(CAR, 1).reset(options={"low": 0})
    with pytest.raises(ValueError, match="y_init must be a number from 0"):
        native(PENDULUM, 1).reset(options={"y_init": -1})


# CartPole's kernels


@pytest.fixture(params=["portable", "avx2", "avx512"])
def cartpoles(request, native):
    """Makes CartPoles that use one kernel."""

    def make(count, **options):
        try:
            return native(CARTPOLE, count, simd=request.param, **options)
        except ValueError as error:
            if request.param == "portable" or "lacks the instructions" not in str(error):
                raise
            pytest.skip(f"this processor has no {request.param}")

    return make


@pytest.mark.parametrize("sutton_barto_reward", [False, True])
def test_a_kernel_gives_the_bits_of_single_steps(cartpoles, native, mode, sutton_barto_reward):
    options = {
        "autoreset_mode": mode,
        "max_episode_steps": 30,
        "sutton_barto_reward": sutton_barto_reward,
    }
    envs = cartpoles(83, **options)
    singly = native(CARTPOLE, 83, 12, **options)  # blocks too small for any kernel
    start = {"seed": 0, "options": {"low": -0.55, "high": 0.55}}  # some angles need libm
    assert_identical(envs.reset(**start), singly.reset(**start))
    envs.action_space.seed(0)
    for _ in range(70):
        actions = envs.action_space.sample()
        expected = singly.step(actions)
        assert_identical(envs.step(actions), expected)
        done = expected[2] | expected[3]
        if mode == "Disabled" and done.any():
            assert_identical(*(each.reset(options={"reset_mask": done}) for each in (envs, singly)))
    assert envs.get_attr("snapshot") == singly.get_attr("snapshot")


SNAPSHOT = struct.Struct("4d32s2q")  # state, generator, steps, whether it has fallen


def test_a_pole_that_fell_earlier_earns_nothing(cartpoles):
    envs = cartpoles(9)
    envs.reset()
    snapshots = [SNAPSHOT.pack(0, 0, 0.3, 0, b"", 5, env % 2) for env in range(9)]
    envs.set_attr("snapshot", snapshots)
    assert envs.step([0] * 9)[1].tolist() == [1, 0, 1, 0, 1, 0, 1, 0, 1]


def test_cartpole_gives_the_bits_that_crash_records_hold(cartpoles):
    envs = cartpoles(19)
    digest = hashlib.sha256(envs.reset(seed=0)[0].tobytes())
    for step in range(100):
        for column in envs.step((np.arange(19) * step // 3) % 2)[:4]:
            digest.update(column.tobytes())
        digest.update(b"".join(envs.get_attr("snapshot")))
    assert digest.hexdigest()[:16] == "b518080de41b8d13"
