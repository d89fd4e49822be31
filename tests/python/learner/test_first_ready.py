"""`send` and `recv`, and stepping only some envs."""

import collections
import functools
import multiprocessing
import os
import signal
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces

import vecenv
from support import (
    ZEROS,
    Counter,
    Fixed,
    assert_identical,
    be_killed,
    block_until,
    counters,
    kill_worker,
    once,
    start_thread,
    wait_until,
)
from support.conformance import case, over_the_network
from support.versions import in_mode


def row_of(value, row):
    if isinstance(value, dict):
        kept = [key for key in sorted(value) if key[0] != "_" and key not in ("env_id", "fault")]
        return {k: row_of(value[k], row) for k in kept if value.get(f"_{k}", {row: True})[row]}
    return value[row]


class Twins:
    """Checks each row against a SyncVectorEnv of that env alone."""

    def __init__(self, factory, count, mode):
        self.envs = [
            gymnasium.vector.SyncVectorEnv([factory], **in_mode(mode)) for _ in range(count)
        ]
        self.expected = {}
        self.turns = collections.Counter()
        for env in range(count):
            self.reset(env, 7 + env)
            self.envs[env].action_space.seed(env)

    def reset(self, env, seed=None):
        observations, infos = self.envs[env].reset(seed=seed)
        self.expected[env] = (observations, np.zeros(1), *np.zeros((2, 1), bool), infos)

    def act(self, ids):
        actions = [self.envs[env].action_space.sample() for env in ids]
        for env, action in zip(ids, actions):
            self.expected[env] = self.envs[env].step(action)
        return np.concatenate(actions)

    def check(self, batch):
        for row, env in enumerate(batch[4]["env_id"].tolist()):
            self.turns[env] += 1
            for ours, theirs in zip(batch, self.expected.pop(env)):
                assert_identical(row_of(ours, row), row_of(theirs, 0))


def take_turn(envs, twins):
    batch = envs.recv()
    twins.check(batch)
    ids = batch[4]["env_id"]
    if envs.autoreset_mode.value == "Disabled":
        done = batch[2] | batch[3]
        envs.async_reset(env_ids=ids[done])
        for env in ids[done]:
            twins.reset(env)
        ids = ids[~done]
    if len(ids):
        envs.send(twins.act(ids.tolist()), ids)
    return batch


def run_until_each_has_had(envs, twins, turns):
    while min(twins.turns[env] for env in range(envs.num_envs)) < turns:
        take_turn(envs, twins)


@pytest.mark.mostly_long
@pytest.mark.parametrize("num_workers", [None, 2])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "HalfCheetah-v5"])
def test_each_env_has_its_own_trajectory_through_kills(make, env_id, mode, num_workers):
    factory = functools.partial(gymnasium.make, env_id, max_episode_steps=9)
    envs = make(factory, 5, batch_size=2, autoreset_mode=mode, num_workers=num_workers)
    twins = Twins(factory, 5, mode)
    envs.async_reset(seed=7)
    for env in (0, 4):
        run_until_each_has_had(envs, twins, max(twins.turns.values(), default=0) + 15)
        os.kill(envs.worker_pids[env], signal.SIGKILL)
        while "fault" not in (infos := take_turn(envs, twins)[4]) or not any(
            env in fault.env_ids for fault in infos["fault"][infos["_fault"]]
        ):
            pass
        row = infos["_fault"].argmax()
        assert infos["env_id"][row] in infos["fault"][row].env_ids
    run_until_each_has_had(envs, twins, max(twins.turns.values()) + 15)
    assert [fault.recovery for fault in envs.faults] == ["replayed"] * 2


def test_a_batch_has_envpools_form(closing):
    envs = closing(vecenv.make_vec("native/CartPole-v1", 100, batch_size=30))
    envs.async_reset()
    batches = [envs.recv() for _ in range(4)]
    assert [batch[0].shape for batch in batches] == [(30, 4)] * 3 + [(10, 4)]
    ids = np.concatenate([batch[4]["env_id"] for batch in batches])
    assert ids.dtype == np.int32 and sorted(ids) == list(range(100))
    assert batches[0][4]["_env_id"].tolist() == [True] * 30
    with pytest.raises(error.NoAsyncCallError, match="nothing to recv"):
        envs.recv()


@pytest.mark.parametrize("hook", ["step1", "reset2", "restart"])
def test_a_slow_step_reset_or_restart_holds_up_no_other_env(make, hook):
    def slow_restart():
        start_thread()  # or a standby would take over, and not start again
        if Path("killed").exists():
            block_until("go")

    hooks = {hook: lambda: block_until("go")}
    if hook == "restart":
        hooks = {"step1": once("killed", be_killed), "start": slow_restart}
    envs = make(counters(length=1, **hooks), batch_size=2)
    envs.async_reset()

    def take_turn():
        ids = envs.recv()[4]["env_id"]
        envs.send(ZEROS[:2], ids)
        return ids.tolist()

    wait_until(lambda: take_turn() and Path("blocked").exists())
    turns = collections.Counter()
    while min(turns[env] for env in (0, 1, 3)) < 50:
        turns.update(take_turn())
    assert 2 not in turns
    Path("go").touch()
    wait_until(lambda: 2 in take_turn())


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}, {"max_concurrency": 1}])
def test_envs_that_are_ready_take_strict_turns(make, options):
    envs = make(Counter, batch_size=1, **options)
    envs.async_reset()
    order = []
    for _ in range(40):
        envs.get_attr("reward")  # waits until all are ready
        ids = envs.recv()[4]["env_id"]
        order += ids.tolist()
        envs.send([0], ids)
    assert sorted(order[:4]) == [0, 1, 2, 3] and order == order[:4] * 10


@pytest.mark.parametrize("num_workers", [None, 1])
def test_evaluation_steps_only_the_unfinished_envs(make, num_workers):
    factories = [functools.partial(Counter, length) for length in (3, 1, 6, 4)]
    envs = make(factories, autoreset_mode="Disabled", num_workers=num_workers)
    envs.reset(seed=0)
    ids, returns = np.array([3, 2, 1, 0]), np.zeros(4)
    while len(ids):
        _, rewards, terminated, _, infos = envs.step(ZEROS[: len(ids)], ids)
        assert infos["env_id"].tolist() == ids.tolist()
        returns[ids] += rewards
        ids = ids[~terminated]
    assert returns.tolist() == [state[1] for state in envs.get_attr("state")] == [3, 1, 6, 4]
    observations, _ = envs.reset(options={"reset_mask": np.array([False, False, True, False])})
    assert observations[:, 1].tolist() == [3, 1, 0, 4]
    assert envs.step(ZEROS)[0][:, 1].tolist() == [4, 2, 1, 5]


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([0, 4], "no env 4"),
        ([0, -1], "no env -1"),
        (np.array([0, -1], np.int32), "no env -1"),
        ([0, 2**32 + 1], f"no env {2**32 + 1}"),
        ([0, 0], "env 0 is named more than once"),
        ([0, 3], "env 3 is still busy"),
        ([0, 1, 2], "2 actions for 3 envs"),
        ([0.0, 1.0], "integers"),
        ([True, False], "flatnonzero"),
        (0, "1-D"),
    ],
)
def test_bad_ids_are_refused_and_nothing_is_sent(make, ids, cause):
    envs = make(Counter, num_workers=2)
    envs.reset()
    envs.send([0], [3])
    for actions in (ZEROS[:2], [0, 0]):
        with pytest.raises(ValueError, match=cause):
            envs.send(actions, ids)
    assert envs.recv()[4]["env_id"].tolist() == [3]
    assert [state[1] for state in envs.get_attr("state")] == [0, 0, 0, 1]


def test_actions_that_wait_for_one_worker_keep_their_types(make):
    class Blocked(Fixed):
        def step(self, action):
            block_until("go")
            return super().step(action)

    envs = make(lambda: Blocked(action_space=spaces.Box(-9, 9, (2,))), 6, num_workers=1)
    envs.reset()
    actions = [np.full((1, 2), env - 0.7, np.float32 if env < 3 else float) for env in range(5)]
    actions.append([(1, 2)])
    for env, action in enumerate(actions):
        envs.send(action, [env])
    with pytest.raises(multiprocessing.TimeoutError, match="recv"):
        envs.recv(timeout=0.01)
    Path("go").touch()
    assert len(envs.recv()[1]) == 6
    assert_identical(envs.get_attr("action"), tuple(action[0] for action in actions))


def test_observations_of_any_space_and_an_envs_own_id(make):
    space = spaces.Dict(flag=spaces.MultiBinary(2), name=spaces.Text(9))
    observations = [{"flag": np.int8([env % 2, 1]), "name": "a" * (env + 1)} for env in range(4)]
    envs = make([functools.partial(Fixed, space, own, {"env_id": "x"}) for own in observations])
    envs.reset()
    batch, *_, infos = envs.step([0, 0], [3, 0])
    assert batch["name"] == ("aaaa", "a") and batch["flag"].tolist() == [[1, 1], [0, 1]]
    assert infos["env_id"].tolist() == [3, 0] and infos["own_env_id"].tolist() == ["x", "x"]


def test_seeds_go_by_env_and_a_full_reset_discards_what_is_out(make):
    envs = make(Counter, batch_size=4)
    wanted = envs.reset(seed=5)[0]
    envs.async_reset(seed=5, env_ids=[2])
    envs.async_reset(seed=[8, 5], options={"a": 1}, env_ids=[3, 0])
    assert_identical(envs.recv()[0], wanted[[2, 3, 0]])
    assert envs.get_attr("options") == ({"a": 1}, None, None, {"a": 1})
    envs.send(ZEROS)
    for refused in (
        lambda: envs.step(ZEROS),
        lambda: envs.reset(options={"reset_mask": ZEROS == 0}),
    ):
        with pytest.raises(error.AlreadyPendingCallError, match="recv has yet"):
            refused()
    envs.async_reset(seed=5)
    assert_identical(envs.recv()[0], wanted)
    envs.send(ZEROS)
    assert_identical(envs.reset(seed=5)[0], wanted)
    assert envs.step(ZEROS)[0][:, 1].tolist() == [1] * 4


def test_an_envs_exception_is_raised_and_a_reset_goes_on(make):
    envs = make(counters(step1=once("raised", lambda: 1 / 0)), batch_size=2)
    envs.reset()
    with pytest.raises(AttributeError):
        envs.call("missing")
    with pytest.raises(ZeroDivisionError):
        envs.step([0], [2])
    with pytest.raises(error.ResetNeeded, match="env 2"):
        envs.send([0], [2])
    envs.async_reset(env_ids=[2])
    envs.recv()
    assert envs.step([0, 0], [2, 1])[0][:, 1].tolist() == [1, 1]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_without_replay_a_death_truncates_with_the_last_good_observation(make, mode):
    envs = make(counters(step3=be_killed), replay=False, num_workers=2, autoreset_mode=mode)
    envs.reset(seed=0)
    for ids in ([2], [3, 2]):
        before = envs.step(ZEROS[: len(ids)], ids)[0]
    for row, env in ((1, 2), (0, 3)):
        observations, _, _, truncated, infos = envs.step([0], [env])
        assert truncated[0] and infos["fault"][0].recovery == "truncated"
        assert_identical(infos.get("final_obs", observations)[0], before[row])


def test_ctrl_c_in_recv_loses_nothing(make):
    learner = os.getpid()

    def interrupt():
        wait_until(Path("waiting").exists)
        os.kill(learner, signal.SIGINT)
        block_until("go")

    envs = make(counters(step1=interrupt))
    envs.reset()
    envs.send(ZEROS)
    with pytest.raises(KeyboardInterrupt):
        Path("waiting").touch()
        envs.recv()
    Path("go").touch()
    assert envs.recv()[0][:, 1].tolist() == [1] * 4
    assert envs.step(ZEROS)[0][:, 1].tolist() == [2] * 4


def test_a_batch_that_ctrl_c_cuts_off_comes_again(make, monkeypatch):
    def interrupted(batch):
        first.append(deliver(batch))
        raise KeyboardInterrupt

    envs = make(lambda: Fixed(info={"key": 1.5}), batch_size=3)
    envs.reset()
    kill_worker(envs, 1)
    first, deliver, seen = [], envs._deliver, []
    envs.send(ZEROS)
    for _ in range(2):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(envs, "_deliver", interrupted)
            envs.recv()
        batch = envs.recv()
        assert_identical(batch, first.pop())
        seen += [(env, "fault" in batch[4]) for env in batch[4]["env_id"].tolist()]
    assert sorted(env for env, _ in seen) == [0, 1, 2, 3] and (1, True) in seen
    envs.step(ZEROS)


def test_a_call_that_may_not_wait_is_refused_and_a_raised_fault_ends_the_flow(make):
    envs = make(counters(step1=lambda: block_until("go"), poke=be_killed), on_fault="raise")
    envs.reset()
    envs.send(ZEROS)
    with pytest.raises(error.AlreadyPendingCallError):
        envs.call_async("poke")
    Path("go").touch()
    with pytest.raises(vecenv.WorkerKilledError):
        envs.call("poke")
    envs.async_reset(env_ids=[0, 1, 2, 3])
    assert envs.recv()[0][:, 1].tolist() == [0] * 4


def test_batch_size_is_checked_and_unpacks_make_vec(make, closing):
    for size in (0, 5, 1.5):
        with pytest.raises(ValueError, match="batch_size"):
            make(Counter, batch_size=size)
    envs = closing(vecenv.make_vec("CartPole-v1", 5, batch_size=2, context="fork"))
    assert (envs.batch_size, envs.num_workers) == (2, 5)


test_over_the_network = over_the_network(
    case(test_a_slow_step_reset_or_restart_holds_up_no_other_env, hook="step"),
    case(test_evaluation_steps_only_the_unfinished_envs, num_workers=2),
    case(test_an_envs_exception_is_raised_and_a_reset_goes_on),
    case(test_without_replay_a_death_truncates_with_the_last_good_observation, mode="SameStep"),
)
