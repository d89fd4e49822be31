"""What a checkpoint carries to a replacement, and what it leaves behind."""

import multiprocessing
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import vecenv
from support import Counter, kill_worker, make_from, outgrow_journal
from support.checkpointed import Card, Handle, Holder


@pytest.fixture
def checkpointed(make):
    """Makes a pool that can come back only from its checkpoints."""
    return lambda factory, **options: make_from("checkpoint", make, factory, 1, **options)


def test_memory_that_is_shared_with_the_learner_is_not_rolled_back(make, source):
    level = np.frombuffer(multiprocessing.RawArray("d", 1))
    envs = make_from(source, make, lambda: Holder(level=level), 1)
    level[0] = 1
    envs.reset()
    level[0] = 2
    assert kill_worker(envs, 0).recovery == "replayed" and level[0] == 2


def killed_after_resets(envs, resets=3):
    for _ in range(resets):
        envs.reset()
        envs.step([0])
    return kill_worker(envs, 0)


def test_hooks_carry_what_is_not_plain(checkpointed, context):
    class Hooked(Counter):
        def __init__(self):
            super().__init__(reset=lambda: self.simulator.values.append(1))
            self.simulator = Handle()

        def step(self, action):
            return super().step(action)[0], len(self.simulator.values), False, False, {}

    class Saved(Hooked):
        def vecenv_save(self):
            return self.simulator.values

        def vecenv_restore(self, state):
            self.simulator.values = state

    envs = checkpointed(Saved, context=context)
    fault = killed_after_resets(envs)
    assert (fault.recovery, fault.source, fault.exact) == ("replayed", "checkpoint", False)
    assert envs.step([0])[1] == 3
    Saved.vecenv_complete = True
    assert killed_after_resets(checkpointed(Saved)).exact
    fault = killed_after_resets(checkpointed(Hooked))
    assert fault.recovery == "truncated" and "Hooked.simulator" in fault.lost_state


def test_a_hook_that_fails_harms_no_run_and_half_a_hook_is_refused(make):
    class Half(Counter):
        def vecenv_save(self):
            raise OSError("cannot save")

    with pytest.raises(TypeError, match="Half has `vecenv_save`, but no `vecenv_restore`"):
        make(Half)
    Half.vecenv_restore = print
    assert killed_after_resets(make_from("repeat", make, Half, 1)).steps_compared == 3


class Lazy(Counter):
    """Builds its simulator in its first reset."""

    def __init__(self):
        super().__init__()
        self.is_built = False
        self.simulator = None

    def reset(self, **kwargs):
        if not self.is_built:
            self.simulator, self.is_built = Handle(), True
        self.simulator.values[:1] = [0]
        return super().reset(**kwargs)

    def load(self, value):
        self.simulator.values.append(value)

    def loaded(self):
        return self.simulator.values[1:]


def test_a_simulator_that_is_built_late(make, source):
    envs = make_from(source, make, Lazy, 1)
    envs.reset()
    envs.call("load", "terrain")
    fault = killed_after_resets(envs)
    assert fault.recovery == "replayed" and envs.get_attr("resets") == (4,)
    if source == "checkpoint":
        assert envs.call("loaded") == ([],) and "call('load')" in fault.lost_state
    else:
        assert envs.call("loaded") == (["terrain"],) and fault.exact


@pytest.mark.parametrize("excluded", [(), ("connection",)])
def test_a_handle_that_looks_like_plain_data(checkpointed, excluded):
    class Client(Counter):
        vecenv_exclude = excluded
        connection = None

        def reset(self, **kwargs):
            self.connection = self.connection or os.getpid()
            if self.connection != os.getpid():
                raise ConnectionError
            return super().reset(**kwargs)

    envs = checkpointed(lambda: gymnasium.wrappers.RecordEpisodeStatistics(Client(length=1)))
    envs.set_attr("reward", 4.0)
    assert killed_after_resets(envs).recovery == ("replayed" if excluded else "truncated")
    envs.reset()
    assert envs.step([0])[1] == 4 and envs.get_attr("episode_count")[0] >= 3


def test_a_generator_that_the_replay_seeded_keeps_its_stream(make):
    disturbed, calm = make_from("checkpoint", make, Counter, 1), make(Counter, 1)
    for envs in (disturbed, calm):
        envs.reset(seed=1)
        envs.step([0])
    fault = kill_worker(disturbed, 0)
    assert (fault.source, fault.recovery, fault.exact) == ("checkpoint", "replayed", False)
    assert disturbed.reset()[0].tolist() == calm.reset()[0].tolist()


class Hidden(Counter):
    """Its methods change what no checkpoint can see."""

    def __init__(self):
        super().__init__()
        self.simulator = Handle()
        self.path = None

    def put(self, value):
        self.simulator.values.append(value)

    render = put

    @property
    def values(self):
        self.simulator.values.append("read")
        return self.simulator.values[:-1]

    def reset(self, **kwargs):
        self.path = None
        return super().reset(**kwargs)


def test_calls_before_a_checkpoint_are_named_and_not_run_again(checkpointed):
    envs = checkpointed(Hidden)
    envs.call("put", "seed")
    envs.set_attr("path", "video.mp4")
    envs.reset()
    envs.call("render", "old frame")
    envs.call_each("put", [["level"]])
    outgrow_journal(envs)
    envs.reset()
    envs.call("render", "frame")
    envs.call("put", "push")
    fault = kill_worker(envs, 0)
    assert envs.get_attr("values") == (["frame", "push"],) and envs.get_attr("path") == (None,)
    calls = [name for name in fault.lost_state if name.startswith("call")]
    assert calls == ["call('put')"] and not fault.exact


def test_what_an_old_call_did_and_the_env_undid_stays_undone(make, source):
    class Arena(Counter):
        def __init__(self):
            super().__init__()
            self.cards, self.grid = [Card(1)], np.zeros((300, 300))

        def add(self):
            self.cards.append(Card(2))
            self.grid[0, 0] = 1

        def reset(self, **kwargs):
            del self.cards[1:]
            self.grid[0, 0] *= self.resets > 0
            return super().reset(**kwargs)

        def step(self, action):
            return self.state, len(self.cards) + self.grid.sum(), False, False, {}

    envs = make_from(source, make, Arena, 1)
    envs.call("add")
    assert killed_after_resets(envs).recovery == "replayed" and envs.step([0])[1] == 1


def test_an_old_call_neither_rewrites_its_file_nor_meets_a_deadline(make, source):
    class Saver(Counter):
        log = None

        def save(self):
            Path("saved").write_text(str(self.resets))
            np.savez("saved.npz", resets=self.resets)
            Path("new").write_text(str(self.resets))
            os.replace("new", "replaced")
            self.log = open("log", "w", buffering=1)  # noqa: SIM115
            self.log.write("opened\n")
            time.sleep(1.5)

        def step(self, action):
            if self.log:
                self.log.write("step\n")
            return super().step(action)

    envs = make_from(source, make, Saver, 1, start_timeout=1)
    envs.reset()
    envs.call("save")
    fault = killed_after_resets(envs)
    envs.step([0])
    assert fault.recovery == "replayed" and Path("saved").read_text() == "1"
    assert np.load("saved.npz")["resets"] == 1 and Path("replaced").read_text() == "1"
    assert not Path("new").exists() and fault.exact == (source == "standby")
    # Without a standby the call is missing, and so is the log that it opened.
    assert ("call('save')" in fault.lost_state) != fault.exact
    assert Path("log").read_text().split() == ["opened"] + ["step"] * (3 + fault.exact)


def test_an_object_that_packed_envs_share(make, source):
    class Player(Counter):
        def step(self, action):
            self.score.rank += 1
            return super().step(action)

    def factory(length):
        env = Player(length)
        env.score = score
        return env

    score = Card(0)
    options = {"num_workers": 1, "autoreset_mode": "SameStep"}
    factories = [lambda: factory(7), lambda: factory(3), lambda: factory(100)]
    envs = make_from(source, make, factories, **options)
    envs.reset()
    for step in range(1, 21):
        envs.step([0] * 3)
        if step % 8 == 0:
            kill_worker(envs, 0)
    assert envs.get_attr("score")[0].rank == 60


def test_an_attribute_that_is_set_mid_episode_is_set_there_again(make, source):
    envs = make_from(source, make, Counter, 1)
    envs.reset()
    for reward in (2.0, 3.0, 4.0):
        envs.step([0])
        envs.set_attr("reward", reward)
    fault = kill_worker(envs, 0)
    assert fault.recovery == "replayed" and (fault.steps_compared == 3 or source == "standby")
    assert envs.step([0])[1] == 4


def test_is_replaying_is_false_at_all_other_times(make, source):
    envs = make_from(source, make, Counter, 1)
    killed_after_resets(envs)
    assert envs.call("run", vecenv.is_replaying) == (False,) and not vecenv.is_replaying()
