"""The class for TorchRL, against the real one."""

import functools
import json
import os
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from stacks import RUN, python, write
from tensordict import TensorDict, is_tensor_collection
from torchrl import envs as rl
from torchrl.collectors import Collector
from torchrl.data import Composite, NonTensor, Unbounded

import vecenv
from support import kill_worker
from vecenv.torchrl import ParallelEnv

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def cartpole(**options):
    return rl.GymEnv("CartPole-v1", **options)


def cheetah():
    return rl.GymWrapper(gymnasium.make("HalfCheetah-v5", max_episode_steps=12))


def transformed():
    transforms = rl.StepCounter(9), rl.RewardSum(), rl.CatFrames(2, -1, ["observation"])
    norm = rl.ObservationNorm(torch.ones(8), torch.ones(8), ["observation"])
    return rl.TransformedEnv(cartpole(), rl.Compose(*transforms, norm))


def pendulum():
    """Its state is among its inputs."""
    return rl.TransformedEnv(rl.PendulumEnv(), rl.StepCounter(7))


def nested():
    return rl.SerialEnv(2, cartpole)


class Wordy(rl.EnvBase):
    """Has an entry that is no tensor, and a width of its own."""

    def __init__(self, width=2):
        super().__init__()
        self.observation_spec = Composite(seen=Unbounded(width), word=NonTensor(example_data="a"))
        self.action_spec, self.reward_spec = Unbounded(1), Unbounded(1)
        self.width, self.count = width, 0

    def _observe(self):
        return TensorDict(seen=torch.full([self.width], float(self.count)), word=f"w{self.count}")

    def _reset(self, tensordict, start=0):
        self.count += start
        return self._observe()

    def _step(self, tensordict):
        self.count += 1
        done = torch.tensor([self.count % 6 == 0])
        return self._observe().update({"reward": tensordict["action"] * 2, "done": done})

    def _set_seed(self, seed):
        pass


FACTORIES = {
    "one-hot": cartpole,
    "categorical": functools.partial(cartpole, categorical_action_encoding=True),
    "skipping": functools.partial(cartpole, frame_skip=2),
    "mujoco": cheetah,
    "transformed": transformed,
    "native": pendulum,
    "nested": nested,
    "wordy": Wordy,
    "unlike": [functools.partial(Wordy, width) for width in (2, 3, 4)],
}
each_env = pytest.mark.parametrize("name", FACTORIES)


@pytest.fixture
def opened(closing, in_a_scratch_folder):
    class Closer:
        def __init__(self, env):
            self.close = functools.partial(env.close, raise_if_closed=False)

    def opened(kind, factory, **options):
        env = kind(3, FACTORIES.get(factory, factory), mp_start_method="fork", **options)
        closing(Closer(env))
        env.set_seed(1)
        return env

    return opened


def assert_same(ours, theirs):
    if ours.batch_size:
        assert ours.batch_size == theirs.batch_size
        for pair in zip(ours.unbind(0), theirs.unbind(0)):
            assert_same(*pair)
        return
    assert set(ours.keys()) == set(theirs.keys())
    for key in theirs.keys():  # noqa: SIM118
        own, other = ours[key], theirs[key]
        if is_tensor_collection(other):
            assert_same(own, other)
        else:
            assert (
                own == other if type(own) is str else own.dtype == other.dtype and own.equal(other)
            ), key


def play(env, state, steps, seed=0):
    """Returns each step, and the last state."""
    torch.manual_seed(seed)
    played = []
    for _ in range(steps):
        outcome, state = env.step_and_maybe_reset(state.update(env.full_action_spec.rand()))
        played.append(outcome.clone())
    return played, state.exclude(*env.action_keys)


def assert_same_play(ours, theirs):
    for pair in zip([*ours[0], ours[1]], [*theirs[0], theirs[1]]):
        assert_same(*pair)


@each_env
def test_it_gives_the_originals_results_through_a_kill(opened, name):
    ours, theirs = opened(ParallelEnv, name), opened(rl.ParallelEnv, name)
    if not ours._use_buffers:
        theirs = opened(rl.ParallelEnv, name, use_buffers=False)
    assert isinstance(ours, rl.ParallelEnv) and repr(ours.specs) == repr(theirs.specs)
    states = ours.reset(), theirs.reset()
    assert_same(*states)
    finished = 0
    for _ in range(3):
        plays = [play(env, state, 14) for env, state in zip((ours, theirs), states)]
        assert_same_play(*plays)
        finished += sum(step["next", "done"].sum() for step in plays[0][0])
        states = [state for _, state in plays]
        assert name == "nested" or kill_worker(ours, 1).exact
    assert finished


@pytest.mark.parametrize("name", ["one-hot", "transformed", "native", "nested"])
def test_under_a_transform_it_steps_and_resets_in_two_calls(opened, name):
    rollouts = []
    for kind in (ParallelEnv, rl.ParallelEnv):
        env = rl.TransformedEnv(opened(kind, name), rl.InitTracker())
        torch.manual_seed(0)
        rollouts.append(env.rollout(30, break_when_any_done=False))
    assert_same(*rollouts)


@pytest.mark.parametrize("name", ["one-hot", "transformed"])
def test_steps_of_some_envs_and_views(opened, name):
    results = []
    for kind in (ParallelEnv, rl.ParallelEnv):
        env = opened(kind, name)
        torch.manual_seed(0)
        rollout = env.rollout(60, break_when_any_done=False, break_when_all_done=True)
        results.append([rollout, env[1:].rollout(5)])
    for pair in zip(*results):
        assert_same(*pair)


def is_plain(env):
    """A saved state names each layer of its envs."""
    return b"PlainGymEnv" in env.state_dict(episodes=True)["vecenv"]["data"]


def test_only_a_plain_gym_env_is_stepped_without_tensordicts(opened):
    def patched():
        env = cartpole()
        env.read_reward = lambda reward: torch.ones(1) * 7
        return env

    assert is_plain(opened(ParallelEnv, "one-hot")) and not is_plain(opened(ParallelEnv, patched))
    fast, slow = (opened(ParallelEnv, "mujoco", accelerate=on) for on in (True, False))
    assert is_plain(fast) and not is_plain(slow)
    assert_same_play(*(play(env, env.reset(), 15) for env in (fast, slow)))
    assert "HalfCheetahEnv" in fast.stats().accelerated and fast.stats().steps >= 45
    pools = json.loads(python("-m", "vecenv", "top", "--once", "--json", str(os.getpid()))[0])
    assert [len(own["workers"]) for own in pools] == [3] * 4


@pytest.mark.parametrize("name", ["one-hot", "transformed", "native", "nested", "wordy"])
def test_an_episode_that_is_lost_is_truncated(opened, name):
    env = opened(ParallelEnv, name, replay=False)
    before, state = play(env, env.reset(), 2)
    assert not kill_worker(env, 1).exact
    (cut, after), _ = play(env, state, 2)
    assert cut["next", "done"].flatten(1).all(1).tolist() == [False, True, False]
    assert not cut["next", "reward"][1].any()
    if "truncated" in env.done_keys:
        assert cut["next", "truncated"][1].all() and not cut["next", "terminated"].any()
    keys = env.observation_keys
    assert_same(cut["next"][1].select(*keys), before[-1]["next"][1].select(*keys))
    assert not after["done"].any() and not after["next", "done"].any()


def test_a_loss_before_a_reset_of_part_of_a_nested_batch_is_not_hidden(opened):
    env = opened(ParallelEnv, "nested", replay=False)
    _, state = play(env, env.reset(), 2)
    kill_worker(env, 1)
    state["_reset"] = torch.zeros(3, 2, 1, dtype=torch.bool)
    state["_reset"][1, 0] = True
    [step], _ = play(env, env.reset(state), 1)
    assert step["next", "truncated"][1].all()


@pytest.mark.parametrize("name", ["one-hot", "mujoco", "transformed", "native", "wordy"])
def test_saved_episodes_go_on_in_another_pool(opened, name):
    env = opened(ParallelEnv, name)
    _, state = play(env, env.reset(), 20)
    saved = pickle.dumps(env.state_dict(episodes=True))
    other = opened(ParallelEnv, name, num_processes=1 if name in ("one-hot", "mujoco") else None)
    loaded = other.load_state_dict(pickle.loads(saved))
    expected, found = play(env, state, 30), play(other, loaded, 30)
    for pair in zip(found[0], expected[0]):
        assert_same(*(step["next"] for step in pair))


def test_the_envs_own_state_and_attributes(opened):
    ours, theirs = (
        opened(ParallelEnv, "transformed", replay=False),
        opened(rl.ParallelEnv, "transformed"),
    )
    assert_same(ours.reset(), theirs.reset())
    state = theirs.state_dict()
    assert repr(ours.state_dict()) == repr(state)
    state["worker1"]["transforms.3.loc"] += 100
    ours.load_state_dict(state)
    kill_worker(ours, 1)
    assert (ours.reset()["observation"].mean(1) > 50).tolist() == [False, True, False]
    assert list(ours.base_env.env_name) == list(theirs.base_env.env_name) == ["CartPole-v1"] * 3
    assert ours.set_seed(4) == theirs.set_seed(4)
    with pytest.raises(AttributeError, match="nothing"):
        ours.nothing()


def test_keywords_reach_each_env(opened):
    env = opened(ParallelEnv, Wordy, create_env_kwargs={"width": 5}, metadata_from_workers=True)
    state = env.reset(list_of_kwargs=[{"start": start} for start in (1, 2, 3)])
    assert state["seen"].tolist() == [[start] * 5 for start in (1, 2, 3)]


def test_statistics_that_envs_share_stay_shared(closing):
    creator = rl.EnvCreator(lambda: rl.TransformedEnv(cartpole(), rl.VecNorm(["observation"])))
    env = closing(ParallelEnv(2, creator, mp_start_method="spawn"))
    shared = creator.state_dict()["_extra_state"]
    before = shared["observation_count"].item()
    env.rollout(5)
    assert shared["observation_count"].item() > before + 9


def test_it_can_be_pickled_and_started_again(closing):
    env = ParallelEnv(2, cartpole, num_processes=1)
    env.reset()
    copy = closing(pickle.loads(pickle.dumps(env)))
    assert env.is_closed and copy.rollout(3).shape == (2, 3)
    assert len(set(copy.worker_pids)) == 1


def test_bad_input(opened):
    with pytest.raises(TypeError, match="`batch_size` is for vecenv"):
        opened(ParallelEnv, cartpole, batch_size=2)
    env = opened(ParallelEnv, cartpole, on_fault="raise")
    state = env.reset()
    os.kill(env.worker_pids[0], 9)
    with pytest.raises(vecenv.WorkerError):
        play(env, state, 5)


def test_its_collector_gets_the_same_batches_through_kills(opened):
    runs = []
    for kind in (ParallelEnv, rl.ParallelEnv):
        env = opened(kind, "mujoco")
        collector = Collector(
            env, frames_per_batch=60, total_frames=240, auto_register_policy_transforms=False
        )
        collector.set_seed(0)
        torch.manual_seed(0)
        collector.reset()
        runs.append([])
        for index, batch in enumerate(collector):
            runs[-1].append(batch.clone())
            if kind is ParallelEnv:
                assert kill_worker(env, index % 3).exact
    assert len(runs[0]) == 4
    for pair in zip(*runs):
        assert_same(*pair)


def test_an_unedited_script_survives_a_kill(in_a_scratch_folder):
    write(
        "train.py",
        """
        import os, torch
        from torchrl.collectors import Collector
        from torchrl.envs import GymEnv, ParallelEnv, StepCounter, TransformedEnv

        if __name__ == "__main__":
            torch.manual_seed(0)
            envs = ParallelEnv(2, lambda: GymEnv("Pendulum-v1"), mp_start_method="fork")
            envs.set_seed(0)
            env = TransformedEnv(envs, StepCounter(15))
            for batch in Collector(env, frames_per_batch=40, total_frames=120):
                print(batch["next", "reward"].sum().item())
                if "KILL" in os.environ:
                    os.kill(envs.worker_pids[0], 9)
        """,
    )
    printed, errors = python(*RUN, "train.py", KILL="1")
    sums = [
        [float(line) for line in text.split("\n") if line[:1] == "-"]
        for text in (printed, python("train.py")[0])
    ]
    assert len(sums[0]) == 3 and np.array_equal(*sums)
    assert "SIGKILL" in errors and "nothing was switched" not in errors
