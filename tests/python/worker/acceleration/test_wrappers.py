"""The wrappers in C give the bits, the types and the attributes of Gymnasium's."""

import copy
import functools
import gc
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers

from support import assert_identical, assert_same_run, assert_same_step, kill_worker
from support.accelerated import (
    Spy,
    assert_saw_the_same,
    needs_a_known_release,
    plain_twin,
    stand_in_for,
)
from support.comparisons import step_both
from support.versions import needs

pytestmark = [pytest.mark.filterwarnings("ignore"), needs_a_known_release]
stack_of_three = functools.partial(wrappers.FrameStackObservation, stack_size=3)
STATE = ("obs_rms", "return_rms", "discounted_reward", "obs_queue", "stacked_obs")


class Echo(gymnasium.Env):
    """Returns the result that it is given as its action."""

    def __init__(self, shape=(5,), dtype=np.float64, low=-1):
        self.observation_space = spaces.Box(0, 9, shape, dtype)
        self.action_space = spaces.Box(low, 1, shape, np.result_type(dtype, np.float32))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        return action


def state_of(wrapper):
    parts = [getattr(own, "__dict__", own) for name, own in vars(wrapper).items() if name in STATE]
    return [list(own) if hasattr(own, "maxlen") else own for own in parts], wrapper.env.steps


def compare(wrap, arguments, after=lambda wrapper, step: None):
    ours, theirs = wrap(), wrap()
    fast, original, refusals = stand_in_for(ours)
    held = copied = None
    for step, argument in enumerate(arguments):
        result = fast(ours, argument)
        assert_identical(result, original(theirs, argument))
        assert_identical(state_of(ours), state_of(theirs))
        # What a caller kept from the step before has not changed.
        assert_identical(held, copied)
        held = result, dict(getattr(getattr(ours, "obs_rms", None), "__dict__", {}))
        copied = copy.deepcopy(held)
        after(ours, step), after(theirs, step)
    return refusals


def draws(shape, dtype, count=400):
    generator = np.random.default_rng(0)
    scales = 10.0 ** generator.integers(-20, 9, shape) * (generator.random(shape) < 0.9)
    return [(generator.normal(1, 1, shape) * scales).astype(dtype) for _ in range(count)]


def freeze_for_a_while(wrapper, step):
    wrapper.update_running_mean = not 100 < step < 150


@pytest.mark.parametrize("epsilon", [1e-8, 0.3, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1,), (37,), (3, 4, 2)])
def test_normalized_observations(shape, dtype, epsilon):
    def wrap():
        return wrappers.NormalizeObservation(Echo(shape, dtype), epsilon)

    assert compare(wrap, draws(shape, dtype), freeze_for_a_while) == []


def test_float32_statistics_after_more_samples_than_a_float32_counts():
    def age(wrapper, step):
        wrapper.obs_rms.count += 2.0**25 + 1

    wrap = functools.partial(wrappers.NormalizeObservation, Echo())
    assert compare(wrap, draws((5,), np.float32), age) == []


def test_a_count_that_is_an_int_stays_one():
    def wrap():
        wrapper = wrappers.NormalizeObservation(Echo())
        wrapper.obs_rms.count = 100
        return wrapper

    assert compare(wrap, draws((5,), np.float32, 5)) == []


@pytest.mark.parametrize(
    "odd", [np.full(5, np.nan), np.full(5, 1e200), np.ones(10)[::2], np.ones(5, int), [1.0] * 5]
)
def test_an_unusual_observation_is_left_to_python(odd):
    usual = draws((5,), np.float64, 5)
    compare(lambda: wrappers.NormalizeObservation(Echo()), [*usual, odd, *usual])


def results_with(rewards, flag=bool):
    return [(None, own, flag(step % 7 == 6), False, {}) for step, own in enumerate(rewards)]


@pytest.mark.parametrize("gamma", [0.99, 1, 0])
@pytest.mark.parametrize("kind", [float, int, np.float32, np.float64, np.int64])
@pytest.mark.parametrize("flag", [bool, np.bool_])
def test_normalized_rewards(kind, flag, gamma):
    rewards = map(kind, np.random.default_rng(0).normal(0, 30, 300))
    wrap = functools.partial(wrappers.NormalizeReward, gamma=gamma)
    assert compare(lambda: wrap(Echo()), results_with(rewards, flag), freeze_for_a_while) == []


@pytest.mark.parametrize("odd", [np.array(2.0), np.float16(2), True, np.inf, 1 << 80], ids=repr)
def test_after_an_unusual_reward_the_env_is_not_stepped_again(odd):
    compare(lambda: wrappers.NormalizeReward(Echo()), results_with([1.0, 2.0, odd, 3.0, 4.0]))


def test_a_result_that_is_a_list():
    results = [list(own) for own in results_with([1.0, 2.0, 3.0])]
    assert "tuple of five" in compare(lambda: wrappers.NormalizeReward(Echo()), results)[0]


@pytest.mark.parametrize("low", [-1, 0])
@pytest.mark.parametrize("space_dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_clipped_actions(dtype, space_dtype, low):
    edges = np.array([[0.0, 1, -1, np.inf, -np.inf], [-0.0] * 5, [np.nan] * 5], dtype)
    actions = [*np.random.default_rng(0).normal(size=(50, 5)).astype(dtype), *edges]
    assert compare(lambda: wrappers.ClipAction(Echo((5,), space_dtype, low)), actions) == []


def test_clipping_follows_the_inner_space_and_a_replaced_function():
    def change(wrapper, step):
        wrapper.env.action_space = spaces.Box(-0.1 * step - 0.1, 0.2, (5,))
        wrapper.func = wrapper.func if step < 5 else np.tanh

    actions = np.random.default_rng(0).normal(size=(9, 5))
    assert compare(lambda: wrappers.ClipAction(Echo()), actions, change) == [
        "its function or its bounds are unusual"
    ]


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_stacked_frames(dtype, size):
    frames = np.random.default_rng(0).integers(0, 9, (20, 3, 2)).astype(dtype)
    results = [(own, 0.0, False, False, {}) for own in frames]
    wrap = functools.partial(wrappers.FrameStackObservation, stack_size=size)
    assert compare(lambda: wrap(Echo((3, 2), dtype)), results) == []


def test_frames_that_need_a_cast_are_left_to_python():
    frames = [np.full(5, step / 3, "f8" if step == 4 else "f4") for step in range(12)]
    results = [(own, 0.0, False, False, {}) for own in frames]
    assert len(compare(lambda: stack_of_three(Echo((5,), np.float32)), results)) == 1


@pytest.mark.parametrize(
    "wrap",
    [wrappers.NormalizeObservation, wrappers.NormalizeReward, wrappers.ClipAction, stack_of_three],
)
def test_a_call_keeps_no_reference(wrap):
    wrapper = wrap(Echo())
    fast, values = stand_in_for(wrapper)[0], np.ones(5)
    argument = (values, 1.5, False, False, {}) if fast.__name__ == "step" else values
    counts = []
    for _ in range(2):
        for _ in range(1000):
            fast(wrapper, argument)
        gc.collect()
        held = (wrapper, wrapper.env, values, argument, wrapper.env.action_space)
        counts.append([sys.getallocatedblocks(), *map(sys.getrefcount, held)])
    assert counts[1][0] - counts[0][0] < 300 and counts[1][1:] == counts[0][1:]


def as_in_cleanrl(task):
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(gymnasium.make(task)))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(env, lambda own: np.clip(own, -10, 10), None)
    env = wrappers.TransformReward(wrappers.NormalizeReward(env), lambda own: np.clip(own, -10, 10))
    return Spy(stack_of_three(env))


@pytest.mark.parametrize("task", ["Pendulum-v1", pytest.param("Hopper-v4", marks=needs("mujoco"))])
def test_a_pool_with_the_usual_wrappers_among_the_users_own(make, task, mode):
    factory = functools.partial(as_in_cleanrl, task)
    ours, theirs = (make(factory, 2, autoreset_mode=mode, accelerate=own) for own in (True, False))
    assert assert_same_run(ours, theirs, 230, assert_same_step) > 0
    assert kill_worker(ours, 0).exact
    for envs in (ours, theirs):
        envs.set_attr("gamma", 0.5)
    for _ in range(30):
        step_both(ours, theirs)
    assert_saw_the_same(ours, theirs)
    assert_identical(*([vars(own) for own in envs.get_attr("obs_rms")] for envs in (ours, theirs)))
    names = ("FrameStackObservation", "NormalizeReward", "NormalizeObservation", "ClipAction")
    assert ours.stats().accelerated[:4] == names and not ours.stats().not_accelerated


def game(inner=lambda env: env, name="Breakout", frames=333, **options):
    env = gymnasium.make(f"ale_py:ALE/{name}-v5", frameskip=1, max_episode_steps=frames)
    return Spy(stack_of_three(wrappers.AtariPreprocessing(inner(env), **options)))


@needs("ale_py")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"name": "Qbert", "frames": None, "terminal_on_life_loss": True},
        {"name": "Riverraid", "screen_size": 64},
        {"terminal_on_life_loss": True, "grayscale_obs": False, "scale_obs": True},
    ],
)
def test_atari(make, options):
    factory = functools.partial(game, **options)
    ours, theirs = make(factory, 1), plain_twin(factory, 1)
    assert assert_same_run(ours, theirs, 120) > 0
    assert_saw_the_same(ours, theirs)
    assert ours.stats().accelerated == ("FrameStackObservation", "AtariPreprocessing")


@needs("ale_py")
def test_atari_makes_no_rgb_frame_unless_something_could_see_it(make):
    class Counting:
        def __init__(self, ale):
            self.ale, self.frames = ale, 0

        def __getattr__(self, name):
            self.frames += name == "getScreenRGB"
            return getattr(self.ale, name)

    env = game().env.env
    env.unwrapped.ale = Counting(env.unwrapped.ale)
    env.reset(seed=0)
    fast = stand_in_for(env)[0]
    fast(env, 0)
    before = env.unwrapped.ale.frames
    fast(env, 0)
    assert env.unwrapped.ale.frames == before and "_get_obs" not in vars(env.unwrapped)
    env.env = Spy(env.env)
    fast(env, 0)
    assert [own[0].shape for own in env.env.seen] == [(210, 160, 3)] * 4
    reasons = make(lambda: game(Spy), 1).stats().not_accelerated
    assert reasons == {"AtariPreprocessing": "the Spy inside it may read every frame"}


@needs("ale_py")
def test_screens_that_change_in_any_rows():
    ours, theirs = (game().env.env for _ in range(2))
    for env in (ours, theirs):
        env.reset(seed=0)
    fast, original, _ = stand_in_for(ours, 0)
    generator = np.random.default_rng(0)
    for _ in range(300):
        rows = generator.random(210) < generator.choice([0, 0.005, 0.05, 0.5])
        screens = generator.integers(0, 256, (2, rows.sum(), 160))
        for env in (ours, theirs):
            for screen, new in zip(env.obs_buffer, screens):
                screen[rows] = new
        assert_identical(fast(ours), original(theirs))
        assert_identical(ours.obs_buffer, theirs.obs_buffer)
