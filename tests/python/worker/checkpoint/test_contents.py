"""What a checkpoint carries to a replacement, what it leaves behind, and what it says of that."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import gc
import itertools
import os
import pickle
import random
import tracemalloc
import weakref
from unittest import mock

import gymnasium
import numpy as np
import pytest

from support import assert_identical
from support.checkpointed import (
    Card,
    Color,
    Declared,
    Handle,
    Holder,
    Hooked,
    is_plain_for_the_bridge,
    restored,
)
from vecenv._worker.checkpoint.checkpoints import Checkpoints
from vecenv._worker.checkpoint.writer import Writer


def carried(make_attributes, change):
    return restored(lambda: Holder(**make_attributes()), change)[0]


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
    checkpoints = Checkpoints(env, pickles=True)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    env.done = 1
    assert held < 1 << 20 and checkpoints.save()[0][1:4] == [[], [], None]


def test_a_baseline_keeps_nothing_alive():
    env = Holder(simulator=Handle(), cards=[Card(1)])
    references = weakref.ref(env.simulator), weakref.ref(env.cards[0])
    checkpoints = Checkpoints(env, pickles=True)
    checkpoints.save()
    gc.disable()
    try:
        env.simulator = env.cards = None
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


class Stack(list):
    pass


class Dice(random.Random):
    pass


class Text(str):
    pass


def test_what_needs_a_pickle_keeps_its_sharing():
    twins = [type("Twin", (), {}) for _ in range(2)]

    def change(env):
        env.shared, env.dice, env.text, env.kind = [1], Dice(3), Text("a"), Card
        env.stack = Stack([env.shared, env.card])
        env.stack.append(env.stack)
        env.stack.label = "top"
        env.twin = twins[1]()
        env.twin.itself, env.compare = env.twin, env.card.__eq__
        env.counts = collections.defaultdict(lambda: 7, a=env.shared)
        env.typed = np.ones(2, np.dtype("f4", metadata={"unit": "m"}))
        env.crowd = [random.Random(index) for index in range(1000)]

    env = carried(lambda: {"card": Card(1)}, change)
    assert type(env.stack) is Stack and env.stack.label == "top" and env.stack[2] is env.stack
    assert env.stack[0] is env.shared is env.counts["a"] and env.counts["b"] == 7
    assert env.stack[1] is env.card is env.compare.__self__ and env.kind is Card
    assert type(env.twin) is twins[1] and env.twin.itself is env.twin
    assert type(env.dice) is Dice and env.dice.random() == Dice(3).random()
    assert type(env.text) is Text and env.typed.dtype.metadata == {"unit": "m"}
    assert env.crowd[999].random() == random.Random(999).random()


@dataclasses.dataclass(frozen=True)
class Level:
    number: object


class Rank(enum.IntEnum):
    ONE = 1


Pair = collections.namedtuple("Pair", "x y")
LOOK_ALIKES = [
    *((0, 0.0), (0, False), (1, True), (0.0, -0.0), (1, Rank.ONE), (0j, -0j), ("a", Text("a"))),
    *((1.0, np.float64(1)), (np.float64(0), np.int64(0)), (np.float32(0), np.float32(-0.0))),
    *((decimal.Decimal("1.0"), decimal.Decimal("1.00")), (range(0), range(1, 1))),
    *((np.timedelta64(0, "s"), np.timedelta64(0, "h")), ((1, 2), Pair(1, 2))),
    *((Level(1), Level(True)), (frozenset([1]), frozenset([1.0]))),
]
PLACES = {
    "a list": lambda item: [item, 5],
    "a value": lambda item: {"a": item},
    "a key": lambda item: {item: 5},
    "a key beside an object": lambda item: {item: 5, "card": Card(1)},
    "a set": lambda item: {item},
    "a tuple": lambda item: [(5, (item,))],
    "a deque": lambda item: collections.deque([item], 3),
    "an OrderedDict": lambda item: collections.OrderedDict([(item, 5)]),
    "a large table": lambda item: {key: [[5], {(item,): item}] for key in range(300)},
}


@pytest.mark.parametrize("place", PLACES)
def test_a_change_that_equality_cannot_see(place):
    def types_in(value):
        if isinstance(value, (list, tuple, set, frozenset, dict, collections.deque)):
            parts = value.items() if isinstance(value, dict) else value
            return type(value), [types_in(part) for part in parts]
        return type(value), repr(value)

    def change(item, env):
        env.x.clear()
        (getattr(env.x, "update", None) or env.x.extend)(PLACES[place](item))

    for before, after in LOOK_ALIKES:
        assert before == after
        env = carried(
            lambda item=before: {"x": PLACES[place](item)}, functools.partial(change, after)
        )
        assert types_in(env.x) == types_in(PLACES[place](after))


def test_a_large_table_is_not_copied_and_costs_nothing_while_it_is_unchanged():
    words = {f"word{index}": index for index in range(20_000)}
    tracemalloc.start()
    each = [Checkpoints(Holder(words=words), pickles=True) for _ in range(8)]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 200_000 and each[0].save()[0][0][1] == []
    words["word7"] = 7.0
    assert len(each[0].save()[0][0][1]) == 1


@pytest.mark.parametrize("first", [[], [Card(1)], None], ids=["table", "objects", "new"])
def test_a_growing_list_is_given_up_at_once_until_it_shrinks(first):
    env = Holder(transitions=None if first is None else list(first))
    checkpoints = Checkpoints(env, pickles=True)
    env.transitions = [] if first is None else env.transitions
    env.transitions += [(np.zeros(64), 1.0) for _ in range(10_000)]
    assert len(checkpoints.save()[0][2]) == 1
    with mock.patch.object(Writer, "_write_array") as write_array:
        for _ in range(3):
            env.transitions.append((np.zeros(64), 1.0))
            assert len(checkpoints.save()[0][2]) == 1
    assert not write_array.called
    del env.transitions[100:]
    assert checkpoints.save()[0][2] == []


class Lazy(Holder):
    """Builds its simulator in its first reset, and its camera in its first step."""

    def __init__(self):
        super().__init__(is_built=False, simulator=None, camera=None, log=[])

    def reset(self, **kwargs):
        if not self.is_built:
            self.simulator, self.is_built = Handle(), True
        self.log.append("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self.camera = self.camera or Handle()
        return super().step(action)


def play_lazy(**options):
    def change(env):
        for _ in range(2):
            env.reset()
            env.step(0)
        env.env.log.clear()

    return restored(lambda: gymnasium.wrappers.TimeLimit(Lazy(), 5), change, **options)[:2]


def test_a_warm_up_builds_the_simulator_and_leaves_no_other_trace():
    env, missing = play_lazy()
    assert env.env.simulator and env.env.camera and (env.env.resets, env.env.log) == (2, [])
    assert missing == ["TimeLimit.env.simulator", "TimeLimit.env.camera"]


@pytest.mark.parametrize("only_wrappers", [False, True])
def test_without_a_warm_up_a_layer_gets_no_flag_for_what_it_lacks(only_wrappers):
    env, missing = play_lazy(may_warm_up=False, only_wrappers=only_wrappers)
    assert (env._elapsed_steps, env.env.resets, env.env.is_built) == (1, 0, False)
    assert missing[0] == "TimeLimit.env"


def test_what_came_before_a_restore_and_the_lost_env_had_undone_is_undone():
    def make_env():
        return Holder(path=None, cards=[Card(1)], grid=np.zeros(3), table={"a": [0] * 300})

    checkpoint = Checkpoints(make_env(), pickles=True).save()[0]
    env = make_env()
    own, cards = Checkpoints(env, pickles=True), env.cards
    own.begin_restore()
    cards.append(Card(2))
    env.path, env.cards, env.extra, env.grid[0], env.table["a"][0] = "video.mp4", [], 1, 1, 1
    own.restore(checkpoint, False, True)
    assert env.path is None and env.cards is cards and cards == [Card(1)]
    assert not hasattr(env, "extra") and not env.grid.any() and not any(env.table["a"])


def test_a_checkpoint_from_a_crash_record_of_format_1():
    changes = pickle.dumps([(("x",), False, Card(2)), (("cards",), True, [3])])
    hooks = pickle.dumps([((), True, ([4], None))])
    env = Hooked(cards=[], gone=1, simulator=Handle())
    checkpoint = [changes, [("gone",)], [(("lock",), False)], hooks]
    assert Checkpoints(env, pickles=True).restore(checkpoint, False, True)[0] == "Hooked.lock"
    assert (env.x, env.cards, env.simulator.values) == (Card(2), [3], [4])
    assert not hasattr(env, "gone")


@pytest.mark.parametrize("pickles", [False, True])
def test_jax_arrays_and_keys(pickles):
    jax = pytest.importorskip("jax")
    arrays = [jax.numpy.arange(6).reshape(2, 3), jax.numpy.ones(2, "bfloat16")]
    arrays += [jax.random.PRNGKey(1), jax.numpy.asarray(0.5), jax.numpy.full((2,), 3)]
    old, new = (Declared(key=jax.random.key(0), fixed=arrays[0]) for _ in range(2))
    checkpoints = Checkpoints(old, pickles)
    old.key, old.arrays = jax.random.split(jax.random.key(1, impl="rbg")), arrays
    checkpoint, is_complete = checkpoints.save()
    assert is_complete and is_plain_for_the_bridge(checkpoint)
    assert Checkpoints(new, pickles).restore(checkpoint, False, True) == []
    assert list(map(repr, [new.key, *new.arrays])) == list(map(repr, [old.key, *arrays]))


@pytest.mark.filterwarnings("ignore")
def test_a_jax_env_goes_on_as_it_would_have():
    pytest.importorskip("flax")

    def play(env, seed=None):
        return [np.array(env.reset(seed=seed)[0]), *(np.array(env.step(1)[0]) for _ in range(3))]

    old, new = (gymnasium.make("phys2d/CartPole-v1") for _ in range(2))
    checkpoints = Checkpoints(old, pickles=True)
    play(old, seed=1)
    checkpoint = checkpoints.save()[0]
    Checkpoints(new, pickles=True).restore(checkpoint, False, False)
    assert checkpoint[2] == []
    assert_identical([play(new), play(new)], [play(old), play(old)])
