"""What a checkpoint carries to a replacement, and what it leaves behind."""

import collections
import dataclasses
import datetime
import decimal
import enum
import gc
import itertools
import multiprocessing
import os
import time
import tracemalloc
import weakref
from pathlib import Path
from unittest import mock

import gymnasium
import numpy as np
import pytest

import vecenv
from support import Counter, assert_identical, kill_worker
from vecenv._checkpoint import Checkpoints, Restoration


class Color(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Card:
    rank: int
    color: Color = Color.RED


class Handle:
    """Stands for a simulator: not plain data."""

    def __init__(self):
        self.values = []

    def close(self):
        pass


class Holder(Counter):
    def __init__(self, **attributes):
        super().__init__()
        vars(self).update(attributes)


def carried(make_attributes, change):
    """A new env that was given the checkpoint of a changed one."""
    old, new = Holder(**make_attributes()), Holder(**make_attributes())
    checkpoints = Checkpoints(old)
    change(old)
    Restoration(Checkpoints(new)).restore(checkpoints.save(), set())
    return new


@pytest.mark.parametrize(
    "value",
    [
        2**70,
        np.float32(0.1),
        "text",
        decimal.Decimal("0.1"),
        datetime.date(2020, 2, 29),
        os.path.join,
        bytearray(b"x"),
        (1, [2.0, None]),
        {(0, 1): {"a": np.arange(6).reshape(2, 3).T}},
        frozenset([1]),
        collections.deque([1, 2], maxlen=5),
        collections.Counter("aab"),
        collections.OrderedDict(b=1, a=2),
        np.array([("a", 1.0)], "U3,f4"),
        np.array([None, [1]], object),
        [Card(3, Color.BLUE)],
        gymnasium.spaces.Discrete(7),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_data(value):
    assert_identical(carried(lambda: {"x": 0}, lambda env: setattr(env, "x", value)).x, value)


def test_changes_in_place_keep_objects_and_their_sharing():
    def attributes():
        grid, deck = np.zeros((300, 300)), [Card(1), Card(2), Card(3)]
        table = {0: {1: [(1.0, 2)]}}
        return {"grid": grid, "row": grid[1], "deck": deck, "table": table, "top": None, "gone": 1}

    def change(env):
        env.grid[1, 2] = 5
        env.deck.reverse()
        env.deck[1].rank = 9
        env.top, env.middle = env.deck[0], env.deck[1]
        env.table[0][1].append(3)
        env.choose = env.poke
        del env.gone

    env = carried(attributes, change)
    assert env.row[2] == 5 and env.row.base is env.grid
    assert [card.rank for card in env.deck] == [3, 9, 1]
    assert env.top is env.deck[0] and env.middle is env.deck[1]
    assert env.table == {0: {1: [(1.0, 2), 3]}} and not hasattr(env, "gone")
    assert env.choose.__self__ is env


def test_sharing_that_began_after_the_factory():
    def attributes():
        first, second = Card(1), Card(2)
        first.rule = second.rule = lambda: None
        tasks = [{"wins": 0}, {"wins": 0}]
        return {"card": first, "cards": [first, second], "tasks": tasks, "queue": {1: 0, 2: 0}}

    def change(env):
        env.card.rank, env.card = 7, env.cards[1]
        env.cards = env.cards[::-1]
        env.task = env.tasks[1]
        env.state = np.arange(4.0)
        env.position = env.state[2:]
        env.queue[1] = env.queue.pop(1)

    env = carried(attributes, change)
    env.state += 1
    assert [card.rank for card in env.cards] == [2, 7] and env.card is env.cards[0]
    assert env.task is env.tasks[1] and env.position.tolist() == [3, 4]
    assert list(env.queue) == [2, 1]


@pytest.mark.parametrize(
    "make_new",
    [
        lambda: np.full(2, 0.5),
        lambda: np.ones(3, int),
        lambda: gymnasium.spaces.Discrete(9),
        type(None),
    ],
)
def test_a_new_object_at_a_freed_ones_address(make_new):
    def attributes():
        is_array = isinstance(make_new(), np.ndarray)
        return {"x": np.zeros(2, int) if is_array else gymnasium.spaces.Discrete(2)}

    def change(env):
        del env.x
        env.x = make_new()

    assert_identical(carried(attributes, change).x, make_new())


def test_what_the_factory_made_for_its_own_process_stays():
    ports = itertools.count(5000)
    env = carried(lambda: {"port": next(ports), "done": 0}, lambda env: setattr(env, "done", 1))
    assert (env.port, env.done) == (5001, 1)


def test_graphs_of_objects_and_frozen_keys():
    @dataclasses.dataclass(frozen=True)
    class Task:
        number: int

    def attributes():
        ring = [Card(0) for _ in range(1500)]
        for index, card in enumerate(ring):
            card.next, card.near = ring[index - 1], [ring[index * step % 1500] for step in (7, 11)]
        return {"ring": ring, "wins": {Task(1): [Card(0)]}, "done": {Task(1)}}

    def change(env):
        for card in env.ring:
            card.rank = 1
        env.wins[Task(1)][0].rank = 2
        env.done.add(Task(2))

    env = carried(attributes, change)
    assert sum(card.rank for card in env.ring) == 1500
    assert env.wins[Task(1)][0].rank == 2 and env.done == {Task(1), Task(2)}


def test_a_graph_that_is_too_large_is_cut_short_and_crowds_nothing_out():
    def attributes():
        cards = [Card(np.zeros(512)) for _ in range(5000)]
        for index, card in enumerate(cards):
            card.near = [cards[(index * step + 1) % 5000] for step in range(8)]
        return {"cards": cards, "last": Card([0])}

    assert carried(attributes, lambda env: env.last.rank.append(1)).last.rank == [0, 1]


def test_hooks_on_an_object_with_slots():
    class Slotted:
        __slots__ = ("value",)

        def vecenv_save(self):
            return self.value

        def vecenv_restore(self, state):
            self.value = state

    env = carried(lambda: {"x": [Slotted()]}, lambda env: setattr(env.x[0], "value", 3))
    assert env.x[0].value == 3


def test_a_leak_is_left_behind():
    def change(env):
        env.frames += [np.ones(1 << 20, np.uint8) for _ in range(5)]
        env.numbers = list(range(1_000_000))
        env.kept = np.ones(3 << 20, np.uint8)
        env.loop = [1]
        env.loop.append(env.loop)
        for index in range(10):
            setattr(env, f"part{index}", bytes([index]) * (3 << 20))

    env = carried(lambda: {"frames": []}, change)
    assert env.frames == [] and not hasattr(env, "numbers") and env.kept.all()
    assert env.loop[1] is env.loop
    assert sum(name.startswith("part") for name in vars(env)) == 4


def test_a_data_set_is_not_copied_and_a_touchy_attribute_is_left_alone():
    images = [np.zeros(3072, np.uint8) for _ in range(10_000)]
    tracemalloc.start()
    env = Holder(images=images, gone=weakref.proxy(Handle()), by_card={Handle(): []}, done=0)
    env.pretender = mock.MagicMock(spec=dict)
    checkpoints = Checkpoints(env)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    env.done = 1
    assert held < 1 << 20 and checkpoints.save()[1:] == [[], [], None]


def test_a_baseline_keeps_nothing_alive():
    env = Holder(simulator=Handle(), cards=[Card(1)])
    references = weakref.ref(env.simulator), weakref.ref(env.cards[0])
    checkpoints = Checkpoints(env)
    checkpoints.save()
    gc.disable()
    try:
        env.simulator = env.cards = None
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


def test_memory_that_is_shared_with_the_learner_is_not_rolled_back(make):
    level = np.frombuffer(multiprocessing.RawArray("d", 1))
    envs = make(lambda: Holder(level=level), 1)
    level[0] = 1
    envs.reset()
    level[0] = 2
    assert kill_worker(envs, 0).recovery == "replayed" and level[0] == 2


def killed_after_resets(envs, resets=3):
    for _ in range(resets):
        envs.reset()
        envs.step([0])
    return kill_worker(envs, 0)


def test_hooks_carry_what_is_not_plain(make, context):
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

    envs = make(Saved, 1, context=context)
    assert killed_after_resets(envs).recovery == "replayed" and envs.step([0])[1] == 3
    assert killed_after_resets(make(Hooked, 1, replay_bytes=400)).recovery == "truncated"


def test_a_hook_that_fails_harms_no_run_and_half_a_hook_is_refused(make):
    class Half(Counter):
        def vecenv_save(self):
            raise OSError("cannot save")

    with pytest.raises(TypeError, match="Half has `vecenv_save`, but no `vecenv_restore`"):
        make(Half)
    Half.vecenv_restore = print
    assert killed_after_resets(make(Half, 1)).steps_compared == 3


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


def test_a_simulator_that_is_built_late(make):
    envs = make(Lazy, 1)
    envs.reset()
    envs.call("load", "terrain")
    assert killed_after_resets(envs).recovery == "replayed"
    assert envs.call("loaded") == (["terrain"],) and envs.get_attr("resets") == (4,)


@pytest.mark.parametrize("excluded", [(), ("connection",)])
def test_a_handle_that_looks_like_plain_data(make, excluded):
    class Client(Counter):
        vecenv_exclude = excluded
        connection = None

        def reset(self, **kwargs):
            self.connection = self.connection or os.getpid()
            if self.connection != os.getpid():
                raise ConnectionError
            return super().reset(**kwargs)

    envs = make(lambda: gymnasium.wrappers.RecordEpisodeStatistics(Client(length=1)), 1)
    envs.set_attr("reward", 4.0)
    assert killed_after_resets(envs).recovery == ("replayed" if excluded else "truncated")
    envs.reset()
    assert envs.step([0])[1] == 4 and envs.get_attr("episode_count")[0] >= 3


class Hidden(Counter):
    """Its methods change what no checkpoint can see."""

    def __init__(self):
        super().__init__()
        self.simulator = Handle()
        self.path = None

    def put(self, value):
        self.simulator.values.append(value)

    other = render = put

    @property
    def values(self):
        self.simulator.values.append("read")
        return self.simulator.values[:-1]

    def reset(self, **kwargs):
        self.path = None
        return super().reset(**kwargs)


def test_calls_outlive_checkpoints_but_reads_and_renders_do_not(make):
    envs = make(Hidden, 1)
    envs.call("put", "seed")
    envs.set_attr("path", "video.mp4")
    envs.reset()
    envs.call("render", "old frame")
    envs.call_each("put", [["level"]])
    envs.reset()
    envs.get_attr("values")
    envs.call("render", "frame")
    envs.call("put", "push")
    kill_worker(envs, 0)
    assert envs.get_attr("values") == (["seed", "level", "frame", "push"],)
    assert envs.get_attr("path") == (None,)


def test_what_an_old_call_did_and_the_env_undid_stays_undone(make):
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

    envs = make(Arena, 1)
    envs.call("add")
    assert killed_after_resets(envs).recovery == "replayed" and envs.step([0])[1] == 1


def test_an_old_call_neither_rewrites_its_file_nor_meets_a_deadline(make):
    class Saver(Counter):
        simulator = Handle()

        def save(self):
            Path("saved").write_text(str(self.resets))
            self.simulator.values.append(Path("saved").read_text())
            np.savez("saved.npz", resets=self.resets)
            Path("new").write_text(str(self.resets))
            os.replace("new", "replaced")
            self.log = open("log", "w", buffering=1)  # noqa: SIM115
            self.log.write("opened\n")
            time.sleep(1.5)

        def step(self, action):
            if not vecenv.is_replaying():
                self.log.write("step\n")
            return super().step(action)

    envs = make(Saver, 1, start_timeout=1)
    envs.reset()
    envs.call("save")
    fault = killed_after_resets(envs)
    envs.step([0])
    assert fault.recovery == "replayed" and Path("saved").read_text() == "1"
    assert np.load("saved.npz")["resets"] == 1 and Path("replaced").read_text() == "1"
    assert envs.get_attr("simulator")[0].values == ["0"] and not Path("new").exists()
    assert Path("log").read_text().split() == ["opened"] + ["step"] * 4


def test_an_object_that_packed_envs_share(make):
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
    envs = make([lambda: factory(7), lambda: factory(3), lambda: factory(100)], **options)
    envs.reset()
    for step in range(1, 21):
        envs.step([0] * 3)
        if step % 8 == 0:
            kill_worker(envs, 0)
    assert envs.get_attr("score")[0].rank == 60


def test_calls_that_outlive_checkpoints_are_bounded(make):
    envs = make(Hidden, 1)
    envs.call("other", "once")
    for index in range(500):
        envs.call("put", index)
    envs.call("put", bytes(17 << 20))
    envs.reset()
    kill_worker(envs, 0)
    assert envs.get_attr("values") == (["once", *range(436, 500)],)


def test_an_attribute_that_is_set_mid_episode_is_set_there_again(make):
    envs = make(Counter, 1)
    envs.reset()
    for reward in (2.0, 3.0, 4.0):
        envs.step([0])
        envs.set_attr("reward", reward)
    fault = kill_worker(envs, 0)
    assert (fault.recovery, fault.steps_compared) == ("replayed", 3)
    assert envs.step([0])[1] == 4


def test_is_replaying_is_false_at_all_other_times(make):
    envs = make(Counter, 1)
    killed_after_resets(envs)
    assert envs.call("run", vecenv.is_replaying) == (False,) and not vecenv.is_replaying()
