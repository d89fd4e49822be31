"""Checkpoints that are data alone: what they carry, what they leave out, and what they refuse."""

import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import os
import pickle
import random
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces

from support import Bomb, Counter, assert_identical
from support.checkpointed import Card, Color, Handle, Holder, assigning
from vecenv._common import pickling
from vecenv._worker.checkpoint import data_form, writer
from vecenv._worker.checkpoint.checkpoints import Checkpoints

Point = collections.namedtuple("Point", "x y")
Walls = enum.Flag("Walls", "LEFT RIGHT TOP")


@dataclasses.dataclass(frozen=True)
class Task:
    number: int


class Hooked(Holder):
    def vecenv_save(self):
        return self.simulator.values

    def vecenv_restore(self, state):
        self.simulator.values = state


@contextlib.contextmanager
def without_pickle():
    """Whatever pickles or unpickles in Python fails. So does the bridge, if it needs a pickle."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(pickle, loads=None, dumps=None))
        stack.enter_context(mock.patch.object(pickling, "_dumps", None))
        yield


@pytest.fixture
def carried(make):
    """A new env that was given a changed one's checkpoint, by way of the bridge's codec."""
    envs = make(Counter, 1, replay=False)

    def carried(attributes, change, skipped=0, kind=Holder):
        old, new = kind(**attributes()), kind(**attributes())
        checkpoints, own = Checkpoints(old, pickles=False), Checkpoints(new, pickles=False)
        change(old)
        with without_pickle():
            envs.set_attr("parcel", [checkpoints.save()[0]])
            (checkpoint,) = envs.get_attr("parcel")
            own.restore(checkpoint, only_wrappers=False, may_warm_up=True)
        assert len(checkpoint[2]) == skipped
        return new

    return carried


def nested(depth, value=None):
    return [nested(depth - 1, value)] if depth else value


def test_the_codec_in_these_tests_cannot_fall_back_on_a_pickle(make):
    envs = make(Counter, 1)
    with without_pickle(), pytest.raises(TypeError, match="not callable"):
        envs.set_attr("parcel", [2**70])


def test_each_kind_of_value(carried):
    values = [
        *(None, True, 2**63 - 1, 2**63, -(2**63) - 1, -(7**99), -0.0, 1 - 2j, range(1, 2**70, 3)),
        *("text", "größe\udc80", b"\0", bytearray(b"x"), decimal.Decimal("0.10")),
        *(fractions.Fraction(1, 3), Path("/a/b"), datetime.date(2020, 2, 29), datetime.time(1, 2)),
        *(datetime.datetime(2020, 1, 1, tzinfo=datetime.timezone.utc), datetime.timedelta(1, 2)),
        *((), ("same", 0), [1, (2.0, [None])], {(0, 1): {"a": 1}, Task(1): 2}, {1}, frozenset([1])),
        *(collections.deque([1, 2], 5), collections.Counter("aab"), nested(15)),
        *(collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1])),
        *(Point(1, [2]), Color.BLUE, Walls.LEFT | Walls.TOP, Card(3, Color.BLUE), Task(2), float),
        *(types.SimpleNamespace(a=1), spaces.Discrete(7), spaces.Dict(a=spaces.Box(0, 1, (2,)))),
        *(np.float16(0.1), np.uint64(2**64 - 1), np.bool_(1), np.complex64(1j), np.str_("a")),
        *(np.datetime64("2020-01-01"), np.dtype("f4"), np.dtype("U3,f4"), np.float32),
        *(np.array(1.5), np.zeros((0, 3)), np.arange(3, dtype=">i2"), np.ones(2, complex)),
        *(np.array([("a", 1.0)], "U3,f4"), np.arange(4).astype("M8[s]")[::2], np.ones((1,) * 20)),
        *(np.arange(6).reshape(2, 3).T, np.array([[None, [1]], [Color.RED, "a"]], object)),
    ]
    env = carried(dict, assigning(**{f"x{index}": value for index, value in enumerate(values)}))
    for index, value in enumerate(values):
        assert_identical(getattr(env, f"x{index}"), value, repr(value))
        assert repr(getattr(env, f"x{index}")) == repr(value)


def test_layouts_and_views(carried):
    def change(env):
        env.columns = np.asfortranarray(np.arange(6).reshape(2, 3))
        env.state = np.arange(4.0)
        env.backwards, env.row = env.state[::-2], env.grid[1]
        env.row.flags.writeable = False
        env.grid[1, 2] = 5

    env = carried(lambda: {"grid": np.zeros((3, 3))}, change)
    env.state += 1
    assert env.columns.flags.f_contiguous and env.columns.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert env.backwards.tolist() == [4, 2] and env.row.tolist() == [0, 0, 5]
    assert env.row.base is env.grid and not env.row.flags.writeable


def test_generators_that_are_new_and_that_have_moved(carried):
    def generators():
        bits = [np.random.Generator(kind(1)) for kind in data_form._BITS]
        return [*bits, np.random.RandomState(1), random.Random(1)]

    def draw(own):
        # A normal leaves a spare one in the last two.
        return [one.gauss(0, 1) if hasattr(one, "gauss") else one.normal() for one in own]

    def change(env):
        env.new = generators()
        env.bits = env.new[0].bit_generator
        env.bits._seed_seq.spawn(2)
        draw(env.old + env.new)

    env, expected = carried(lambda: {"old": generators()}, change), generators()
    draw(expected)
    for _ in range(2):
        assert draw(env.old) == draw(env.new) == draw(expected)
    assert env.bits is env.new[0].bit_generator and env.bits._seed_seq.n_children_spawned == 2


def test_sharing_cycles_and_the_factorys_objects(carried):
    def attributes():
        return {"deck": [Card(1), Card(2)], "simulator": Handle(), "rule": lambda: 7, "gone": 1}

    def change(env):
        env.deck.reverse()
        env.top, env.tools = env.deck[0], [env.simulator, env]
        env.scores = collections.defaultdict(env.rule)
        env.card = env.same = Card({})
        env.card.rank["owner"] = env.card
        env.knot = ([],)
        env.knot[0].append(env.knot)
        del env.gone

    env = carried(attributes, change)
    assert [card.rank for card in env.deck] == [2, 1] and env.top is env.deck[0]
    assert env.tools == [env.simulator, env] and env.scores.default_factory is env.rule
    assert env.card is env.same is env.card.rank["owner"] and env.knot[0][0] is env.knot
    assert not hasattr(env, "gone")


def test_paths_with_odd_keys(carried):
    keys = [Task(1), Color.RED, (1, ("a", None)), 2**70, frozenset([1]), np.int8(3), os.path.join]

    def change(env):
        for card in env.cards.values():
            card.rank = 1
            del card.color

    env = carried(lambda: {"cards": {key: Card(0) for key in keys}}, change, skipped=2)
    assert [vars(card) for card in env.cards.values()] == [{"rank": 1}] * 6 + [vars(Card(0))]


def test_a_class_that_is_in_no_module_needs_a_name_of_its_own(carried):
    class Local:
        pass

    twins = [type("Twin", (), {}) for _ in range(2)]
    env = carried(dict, assigning(local=Local(), twin=twins[0]()), skipped=1)
    assert type(env.local) is Local and not hasattr(env, "twin")


def test_what_has_no_form_is_skipped_whole(carried):
    class Stack(list):
        pass

    class Dice(random.Random):
        pass

    shared = [1]
    values = [os.path.join, Card, Card(1).__eq__, Stack(), Dice(), collections.defaultdict(Card)]
    attributes = {f"x{index}": [shared, value] for index, value in enumerate(values)}
    env = carried(lambda: {"x0": 0}, assigning(**attributes, last=shared), skipped=len(values))
    assert env.x0 == 0 and env.last == [1] and not any(map(vars(env).get, attributes))


def test_hooks(carried, monkeypatch):
    def carry(state):
        def change(env):
            env.simulator.values = state

        return carried(lambda: {"simulator": Handle()}, change, kind=Hooked).simulator.values

    state = {"cards": [Card(2**70)], "deep": nested(34), "window": np.frombuffer(b"ab", "u1")}
    assert_identical(carry(state), state)
    monkeypatch.setattr(writer, "_MAX_TUPLES", 100)
    for state in (print, nested(50), [[] for _ in range(100)]):
        with pytest.raises(TypeError, match=r"`vecenv_save` returned cannot be saved as data"):
            carry(state)


def setting(form, key="x", is_in_place=False):
    """A checkpoint of version 1 with a harmless change, and then this one."""
    changes = [
        ("tuple", 100, ("tuple", 101, "done"), False, 1),
        ("tuple", 102, ("tuple", 103, key), is_in_place, form),
    ]
    return [(1, changes), [], [], None]


def view(shape, offset, strides, dtype="<f8"):
    base = ("array", 1, bytes(16), "<f8", "C", 2)
    return setting(("view", 0, base, dtype, ("tuple", 2, shape), offset, ("tuple", 3, strides), 1))


TRAP = ("object", 1, "types", "SimpleNamespace", "items", ("path", 2, "explode"))
HOSTILE = {
    "a pickle": ([pickle.dumps(Bomb()), [], [], None], "it is a pickle"),
    "pickled hooks": ([*setting(1)[:3], pickle.dumps(Bomb())], "unpack"),
    "a later version": ([(5, []), [], [], None], "version is 5"),
    "a pickle leaf": (setting(("pickle", 0, pickle.dumps(Bomb()))), "takes only data"),
    "a call": (setting(("call", 0, ("path", 1, "explode"), ("tuple", 2))), "takes only data"),
    "a pickle in a path": (
        setting(("at", None, ("apart", None, ("pickle", 0, pickle.dumps(Bomb()))))),
        "takes only data",
    ),
    "nothing": ([], "IndexError"),
    "an unknown tag": (setting(("reduce", 0, "os", "mkdir", "unpickled")), "is no tag"),
    "a function": (setting(("object", 0, "os", "mkdir")), "os.mkdir is no plain object"),
    "a resource": (setting(("object", 0, "subprocess", "Popen")), "no plain object"),
    "a user's resource": (setting(("object", 0, Handle.__module__, "Handle")), "no plain object"),
    "a module that is not loaded": (setting(("object", 0, "this", "s")), "no plain object"),
    "a module's lazy part": (setting(("object", 0, "numpy", "f2py.X")), "no plain object"),
    "another sort of class": (setting(("flag", 0, Card.__module__, "Card", 1)), "no plain flag"),
    "a class as a value": (setting(("class", 0, "eval")), "KeyError"),
    "pointers": (setting(("array", 0, bytes(8), "O", "C", 1)), "cannot stand for object"),
    "a view of pointers": (view(1, 0, 8, "O"), "cannot stand for object"),
    "a view past the end": (view(3, 0, 8), "overruns"),
    "a view before the start": (view(1, -8, 8), "overruns"),
    "a view that overflows": (view(5, 0, 2**62), "overruns"),
    "a view of any length": (view(-1, 0, 4), "no shape"),
    "a huge array": (setting(("objects", 0, ("tuple", 1, 2**40))), "too large"),
    "a short array": (setting(("objects", 0, ("tuple", 1, 2), None)), "lacks a part"),
    "half a pair": (setting(("tuple", 0, ("dict", 1, None, "key"))), "lacks a part"),
    "an object for a maker": (setting(("range", 0, TRAP)), "made of objects"),
    "an object for a dict": (setting(TRAP, "table", True), "cannot take"),
    "another hook": (setting(("path", 0, "explode"), "vecenv_restore"), "cannot take"),
    "an unknown path": (setting(("path", 0, "explode", "__globals__")), "KeyError"),
    "an unknown number": (setting(("same", 7)), "KeyError"),
    "no tag": (setting([1]), "has no tag"),
}


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_checkpoint_is_refused_and_changes_nothing(name):
    checkpoint, message = HOSTILE[name]
    env = Holder(done=0, table={}, explode=lambda: os.mkdir("unpickled"))
    own, modules = Checkpoints(env, pickles=False), set(sys.modules)
    with pytest.raises(ValueError, match=f"The checkpoint was refused: .*{message}"):
        own.restore(checkpoint, False, True)
    assert env.done == 0 and not os.listdir() and set(sys.modules) == modules
    own.restore(setting(2), False, True)
    assert (env.done, env.x) == (1, 2)


@pytest.mark.parametrize("pickles", [False, True])
def test_a_checkpoint_of_version_1(pickles):
    state = ("dict", 3, None, "state", ("int", 4, "ff"), "inc", 7)
    state = (
        "dict",
        2,
        None,
        "bit_generator",
        "PCG64",
        "state",
        state,
        "has_uint32",
        0,
        "uinteger",
        0,
    )
    value = ("list", 0, None, ("PCG64", 1, None, state), ("path", 5, "card"))
    env = Holder(card=Card(1))
    assert Checkpoints(env, pickles).restore(setting(value), False, True) == []
    assert env.x[0].state["state"] == {"state": 255, "inc": 7} and env.x[1] is env.card
