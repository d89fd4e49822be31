"""The class for gym 0.21's API. It uses gym's spaces where gym is installed."""

import collections
import functools
import gc
import multiprocessing
import os
import signal
import uuid
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest

import vecenv
from support import (
    assert_identical,
    be_killed,
    block_until,
    in_a_fork,
    kill_worker,
    once,
    run_script,
)
from vecenv.legacy import AsyncVectorEnv

try:
    import gym
except ImportError:
    gym = gymnasium

needs_old_gym = pytest.mark.skipif(gym.__version__ != "0.21.0", reason="needs gym 0.21")
ACTIONS = np.random.default_rng(0).normal(size=(8, 4, 2))


class Pusher(gym.Env if gym is not gymnasium else object):
    """Like Push-T: seeded by a call, with a reward whose last bit differs between processes."""

    metadata = {"render.modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, length=5, **hooks):
        box = functools.partial(gym.spaces.Box, -99, 99, dtype=np.float32)
        self.observation_space = gym.spaces.Dict({"place": box((2,)), "image": box((3, 2))})
        self.action_space = box((2,))
        self.length, self.hooks, self.start = length, hooks, 0

    def seed(self, seed=None):
        self.start = seed

    def reset(self):
        self.place, self.steps = np.random.RandomState(self.start).normal(size=2), 0
        return self.observe()

    def step(self, action):
        self.steps += 1
        self.hooks.get(f"step{self.steps}", bool)()
        self.action, self.place = action, self.place + action
        reward = 1 / (1 + np.abs(self.place).sum()) + self.hooks.get("noise", float)()
        return self.observe(), reward, self.steps >= self.length, {"place": self.place}

    def observe(self):
        return {"image": np.outer([1, 2, 3], self.place), "place": self.place}

    def render(self, mode="human"):
        return mode

    def close(self):
        self.hooks.get("close", bool)()


class Recorder:
    """Keeps the score, and writes a file that is whole only once `render` has closed it."""

    def __init__(self, env):
        self.env, self.path, self.file = env, None, None

    def __getattr__(self, name):
        return getattr(self.env, name)

    def prepare(self, seed):
        self.render()
        self.path = f"video-{seed}-{uuid.uuid4()}"
        self.seed(seed)

    def reset(self):
        self.rewards = []
        return self.env.reset()

    def step(self, action):
        result = self.env.step(action)
        self.rewards.append(result[1])
        self.file = self.file or open(self.path, "w")  # noqa: SIM115
        self.file.write(f"{result[0]['place']}\n")
        return result

    def render(self):
        if self.file:
            self.file.close()
        self.file = None
        return self.path


@pytest.fixture
def legacy(closing):
    def make(factories, *arguments, **options):
        each = factories if isinstance(factories, list) else [factories] * 4
        return closing(AsyncVectorEnv(each, *arguments, **{"context": "fork", **options}))

    return make


def pushers(**hooks):
    return [lambda env=env: Recorder(Pusher(**(hooks if env == 2 else {}))) for env in range(4)]


def evaluate(envs, first_seed, after_step=bool):
    envs.call_each("prepare", [(first_seed + env,) for env in range(4)])
    batches = [envs.reset()]
    for step, actions in enumerate(ACTIONS):
        batches.append(envs.step(actions)[0])
        after_step(step)
    videos = [Path(path).read_text() for path in envs.render()]
    return batches, videos, envs.get_attr("rewards")


def test_results_have_the_old_forms(legacy, context):
    envs, twin = legacy(Pusher, context=context), Pusher()
    assert envs.num_envs == 4 and envs.metadata == Pusher.metadata
    assert envs.single_observation_space == twin.observation_space
    assert envs.observation_space["image"].shape == (4, 3, 2)
    assert envs.action_space == gym.spaces.Tuple((twin.action_space,) * 4)
    envs.seed(7)
    twin.seed(10)
    observations = envs.reset()
    assert type(observations) is collections.OrderedDict
    assert list(observations) == list(twin.observation_space.spaces)
    assert_identical(observations["place"][3], twin.reset()["place"].astype(np.float32))
    for actions in ACTIONS:  # past the end of the episode
        observations, rewards, dones, infos = envs.step(actions)
        observation, reward, done, info = twin.step(actions[3])
        assert_identical(observations["image"][3], observation["image"].astype(np.float32))
        assert_identical((rewards[3], dones[3], infos[3]), (reward, np.bool_(done), info))
    assert dones.all() and type(infos) is tuple
    assert_identical(envs.get_attr("action")[3], ACTIONS[-1, 3])


@needs_old_gym
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1"])
def test_autoreset_gives_the_results_of_gyms_own_class(legacy, closing, env_id):
    factories = [lambda: gym.make(env_id)] * 3
    ours = legacy(factories, autoreset=True, num_workers=2)
    theirs = closing(gym.vector.AsyncVectorEnv(factories, context="fork"))
    assert isinstance(ours, gym.vector.VectorEnv)
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    for envs in (ours, theirs):
        envs.seed(3)
    assert_identical(ours.reset(), theirs.reset())
    finished = 0
    for _ in range(210):
        actions = theirs.action_space.sample()
        expected = theirs.step(actions)
        assert_identical(ours.step(actions), expected)
        finished += expected[2].sum()
    assert finished >= 3


def test_calls_use_plain_attribute_access(legacy):
    envs = legacy(pushers())
    envs.set_attr("length", [1, 2, 3, 4])
    envs.set_attr("odd:name", 5)
    assert envs.get_attr("length") == (1, 2, 3, 4) and envs.call("odd:name") == (5,) * 4
    assert [env.length for env in envs.get_attr("env")] == [5] * 4
    envs.seed([4, 3, None, 1])
    assert envs.get_attr("start") == (4, 3, None, 1)
    assert legacy(Pusher).render(mode="rgb_array") == ("rgb_array",) * 4
    with pytest.raises(AttributeError, match="missing"):
        envs.call("missing")
    with pytest.raises(ValueError, match="cannot run `reset`"):
        envs.call("reset")


def test_actions_of_any_space_go_to_their_envs_as_they_are(legacy):
    class Picky(Pusher):
        def step(self, action):
            return self.observe(), 1, False, collections.OrderedDict(action=action)

    envs = legacy(Picky)
    envs.reset()
    actions = ({"a": 1}, (2, 3), np.float16(4), None)
    _, rewards, _, infos = envs.step(actions)
    assert_identical(rewards, np.ones(4))
    assert_identical(infos, tuple(collections.OrderedDict(action=own) for own in actions))
    with pytest.raises(ValueError, match="3 actions for 4 envs"):
        envs.step(actions[:3])


def test_a_space_of_the_users_own_gives_a_tuple(legacy):
    class Words(gym.Space):
        spaces = ("short", "long")

        def __eq__(self, other):
            return isinstance(other, Words)

    class Talker(Pusher):
        def __init__(self):
            super().__init__()
            self.observation_space = gym.spaces.Tuple([Words(), gym.spaces.Discrete(9)])

        def observe(self):
            return "a" * self.steps, self.steps

    envs = legacy(Talker)
    envs.reset()
    assert_identical(envs.step(ACTIONS[0])[0], (("a",) * 4, np.ones(4, np.int64)))


@pytest.mark.parametrize(
    ("result", "complaint"),
    [
        (([1.5, 2], 0, False, {}), "holds 1.5"),
        (([1, 2, 3], 0, False, {}), "has shape"),
        (([1, 2], None, False, {}), "the reward is None"),
        (([1, 2], 0, False, False, {}), "not 5 values"),
    ],
)
def test_a_wrong_result_is_refused(legacy, result, complaint):
    class Wrong:
        observation_space = action_space = gym.spaces.MultiDiscrete([9, 9])

        def reset(self):
            return [0, 0]

        def step(self, action):
            return result

    envs = legacy(Wrong)
    envs.reset()
    with pytest.raises(ValueError, match=complaint):
        envs.step(ACTIONS[0])


@pytest.mark.parametrize("num_workers", [None, 2])
def test_an_evaluation_whose_workers_are_killed_gives_the_same_scores(legacy, num_workers):
    def kill(step):
        if step in (2, 7):
            os.kill(envs.worker_pids[2], signal.SIGKILL)

    def noise():
        return 3e-16 * len(list(Path().glob("killed")))

    wanted = [evaluate(legacy(pushers()), seed) for seed in (0, 10)]
    for path in Path().glob("video-*"):
        path.unlink()
    envs = legacy(pushers(step5=once("killed", be_killed), noise=noise), num_workers=num_workers)
    for seed, (batches, videos, scores) in zip((0, 10), wanted):
        got = evaluate(envs, seed, kill)
        assert_identical(got[:2], (batches, videos))
        np.testing.assert_allclose(got[2], scores, rtol=0, atol=1e-15)
    assert [fault.recovery for fault in envs.faults] == ["replayed"] * 5
    assert len(list(Path().glob("video-*"))) == 8


@pytest.mark.parametrize(
    ("hooks", "options", "cause"),
    [
        ({"noise": lambda: 1e-6 * os.getpid()}, {}, "another reward"),
        ({"noise": lambda: 1e-6 * os.getpid()}, {"on_fault": "restart"}, "another reward"),
        ({}, {"replay": False}, "not replayed"),
    ],
)
@pytest.mark.parametrize("last_step", [3, 7])
def test_a_fault_that_is_not_replayed_is_raised(legacy, hooks, options, cause, last_step):
    envs = legacy(pushers(**hooks), **options)
    with pytest.raises(vecenv.WorkerKilledError, match=cause) as raised:
        evaluate(envs, 0, lambda step: step == last_step and kill_worker(envs, 2))
    assert raised.value.recovery is None
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(ACTIONS[0])
    assert_identical(evaluate(envs, 10)[:2], evaluate(legacy(pushers()), 10)[:2])


def test_with_autoreset_a_lost_episode_is_cut_short(legacy):
    envs = legacy(functools.partial(Pusher, 3), autoreset=True, replay=False)
    first = envs.reset()
    kill_worker(envs, 1)
    _, rewards, dones, infos = envs.step(ACTIONS[0])
    assert dones.tolist() == [False, True, False, False] and rewards[1] == 0
    assert infos[1] == {"TimeLimit.truncated": True, "fault": envs.faults[0]}
    envs.step(ACTIONS[1])
    observations, _, dones, infos = envs.step(ACTIONS[2])
    assert dones[0] and list(infos[0]) == ["place"]
    assert_identical(observations["place"][0], first["place"][0])


@pytest.mark.parametrize("replay", [False, True])
def test_with_autoreset_a_fresh_start_does_not_repeat_the_factorys_seed(legacy, replay):
    envs = legacy(lambda: Pusher(noise=os.getpid), autoreset=True, replay=replay)
    first = envs.reset()["place"][0]
    envs.step(ACTIONS[0])
    for env in (1, 2):
        kill_worker(envs, env)
    observations, _, dones, _ = envs.step(ACTIONS[1])
    assert dones.tolist() == [False, True, True, False]
    assert len({place.tobytes() for place in (first, *observations["place"][1:3])}) == 3

    kill_worker(envs, 0)
    envs.step(ACTIONS[2])
    envs.seed([0] * 4)
    assert (envs.reset()["place"] == first).all()


@needs_old_gym
@pytest.mark.parametrize("context", ["forkserver", "spawn"])
def test_workers_know_the_envs_that_the_script_registered_with_gym(context):
    printed = run_script(f"""
        import gym, vecenv

        class Own(gym.Env):
            observation_space = action_space = gym.spaces.Discrete(9)

            def reset(self):
                return 7

        gym.register("Own-v0", entry_point="__main__:Own")
        envs = vecenv.legacy.AsyncVectorEnv([lambda: gym.make("Own-v0")], context="{context}")
        print(envs.reset())
    """)
    assert printed == "[7]\n"


def test_it_loads_on_first_use_and_beside_a_folder_called_gym():
    Path("gym").mkdir()
    printed = run_script("""
        import sys, vecenv
        print("vecenv.legacy" in sys.modules, vecenv.legacy.AsyncVectorEnv.is_vector_env)
        print(hasattr(vecenv, "missing"))
    """)
    assert printed == "False True\nFalse\n"


def test_an_env_may_have_none_for_metadata(legacy):
    assert legacy(type("Bare", (Pusher,), {"metadata": None})).metadata == {}


def test_pending_calls_and_closing_raise_gyms_errors(legacy):
    envs = legacy([functools.partial(Pusher, step1=lambda: block_until("go"))] * 4)
    with pytest.raises(gym.error.NoAsyncCallError):
        envs.step_wait()
    envs.reset()
    envs.step_async(ACTIONS[0])
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.01)
    with pytest.raises(gym.error.AlreadyPendingCallError):
        envs.seed(0)
    Path("go").touch()
    assert len(envs.step_wait()) == 4
    envs.close()
    assert envs.closed
    with pytest.raises(gym.error.ClosedEnvironmentError):
        envs.reset()


def test_arguments_in_their_old_order(legacy):
    space, actions = Pusher().observation_space, gym.spaces.Discrete(3)
    envs = legacy(Pusher, lambda: 1 / 0, space, actions, False, False)
    assert envs.single_action_space is actions
    assert envs.reset()["place"] is envs.step(ACTIONS[0])[0]["place"]
    with pytest.raises(RuntimeError, match="only if all are equal"):
        legacy(Pusher, None, actions)
    with pytest.raises(TypeError, match="dummy_env_fn"):
        legacy(Pusher, space)
    with pytest.raises(ValueError, match="worker"):
        legacy(Pusher, worker=print)
    with pytest.raises(TypeError, match="autoreset_mode"):
        legacy(Pusher, autoreset_mode="SameStep")


def test_the_metadata_is_the_envs_own(legacy):
    class Marked(Pusher):
        metadata = {"autoreset_mode": "own", "render.modes": []}  # noqa: RUF012

    assert legacy(Marked).metadata == Marked.metadata
    assert "autoreset_mode" not in legacy(Pusher).metadata


@in_a_fork
def test_installed_defaults_apply_where_they_keep_the_results_form():
    other = gymnasium.spaces.Discrete(2)
    vecenv.install(num_workers=1, context="spawn", on_fault="raise")
    vecenv.install(batch_size=9, copy=False, observation_mode=(other, other))
    envs = AsyncVectorEnv([Pusher] * 4)
    assert (envs.num_workers, envs._envs.context) == (1, "spawn")
    assert envs.reset()["place"] is not envs.step(ACTIONS[0])[0]["place"]
    kill_worker(envs, 0)
    with pytest.raises(vecenv.WorkerKilledError):
        envs.step(ACTIONS[1])


def test_an_env_with_gymnasiums_api_is_told_apart(legacy):
    envs = legacy(lambda: gymnasium.make("CartPole-v1"))
    with pytest.raises(ValueError, match="the observation alone"):
        envs.reset()


def test_envs_are_closed_though_nobody_calls_close():
    run_script("""
        import os, pathlib
        from test_legacy import AsyncVectorEnv, Pusher

        def make():
            return Pusher(close=lambda: pathlib.Path(f"closed-{os.getpid()}").touch())

        AsyncVectorEnv([make] * 2).reset()
        assert len(list(pathlib.Path().glob("closed-*"))) == 2
        kept = AsyncVectorEnv([make] * 3)
    """)
    assert len(list(Path().glob("closed-*"))) == 5


def test_a_workers_garbage_collection_copies_little_of_a_large_learner(legacy):
    class Collector(Pusher):
        def collect(self):
            before = psutil.Process().memory_full_info().uss
            gc.collect()
            return psutil.Process().memory_full_info().uss - before

    data_set = [[index] for index in range(1_000_000)]
    assert max(legacy([Collector] * 2).call("collect")) < 5 << 20 < 64 * len(data_set)


def test_building_large_spaces_leaves_no_freed_memory_in_the_learner():
    printed = run_script("""
        import ctypes, psutil
        from test_legacy import AsyncVectorEnv, Pusher, gym

        def make():
            env = Pusher()
            env.observation_space = gym.spaces.Box(0, 1, (256, 256, 3))
            return env

        envs = AsyncVectorEnv([make] * 16, num_workers=1)
        before = psutil.Process().memory_info().rss
        ctypes.CDLL(None).malloc_trim(0)
        print(before - psutil.Process().memory_info().rss)
    """)
    assert int(printed) < 4 << 20


@pytest.mark.parametrize("autoreset", [False, True])
def test_a_state_goes_on_in_another_pool_and_branches(closing, autoreset):
    saving, loading = (
        closing(AsyncVectorEnv([Pusher] * 4, autoreset=autoreset, num_workers=workers))
        for workers in (4, 1)
    )
    saving.seed(3)
    saving.action_space.seed(4)
    saving.reset()
    for actions in ACTIONS[:3]:
        latest = saving.step(actions)
    observations, infos = loading.load_state_dict(saving.state_dict())
    assert_identical(observations, latest[0])
    assert_identical([info["place"] for info in infos], [info["place"] for info in latest[3]])
    assert [info["exact"] for info in infos] == [False] * 4
    for _ in range(9):
        assert_identical(*(envs.step(envs.action_space.sample()) for envs in (loading, saving)))
    loading.load_state_dict(saving.state_dict([2]), [0, 1])
    places = loading.step(np.ones((4, 2)))[0]["place"]
    assert_identical(places, saving.step(np.ones((4, 2)))[0]["place"][[2, 2, 2, 3]])


def test_a_state_of_the_other_mode_is_refused(closing):
    saving, loading = (closing(AsyncVectorEnv([Pusher], autoreset=own)) for own in (False, True))
    with pytest.raises(ValueError, match="autoreset"):
        loading.load_state_dict(saving.state_dict())


def test_with_no_workers(closing):
    def use(num_workers):
        envs = closing(AsyncVectorEnv([Pusher] * 4, num_workers=num_workers))
        envs.seed(3)
        return envs.reset(), [envs.step(actions)[0] for actions in ACTIONS], envs.get_attr("start")

    assert_identical(use(0), use(None))
