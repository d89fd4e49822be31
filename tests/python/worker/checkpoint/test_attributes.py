"""Slots are attributes like any other."""

import dataclasses
import itertools
import sys

import gymnasium
import numpy as np
import pytest

from support.checkpointed import Declared, Handle, assigning, restored
from support.states import assert_resumes, started
from vecenv._worker.checkpoint.checkpoints import Checkpoints

both_ways = pytest.mark.parametrize("pickles", [False, True])


class Unit:
    __slots__ = ("bag", "hp")

    def __init__(self, hp, bag=None):
        self.hp, self.bag = hp, bag


class Heir(Unit):
    __slots__ = ("__weakref__", "rank")


class WithDict(Unit):
    pass


class WithDefault(Unit):
    hp = 0


class Private:
    __slots__ = ("__hp", "bag")
    hp = property(lambda self: self.__hp, lambda self, hp: setattr(self, "_Private__hp", hp))
    __init__ = Unit.__init__


class Guarded(Unit):
    __slots__ = ()

    def __init__(self, hp, bag):
        Unit.hp.__set__(self, hp)
        Unit.bag.__set__(self, bag)

    def __setattr__(self, name, value):
        raise TypeError("it is frozen")

    __delattr__ = __setattr__


KINDS = {kind.__name__: kind for kind in (Unit, Heir, WithDict, WithDefault, Private, Guarded)}


def add_generated(prefix, decorate):
    for frozen in (False, True):
        name = prefix + "Frozen" * frozen
        fields = {"__annotations__": {"hp": float, "bag": list}}
        KINDS[name] = globals()[name] = decorate(slots=True, frozen=frozen)(type(name, (), fields))


if sys.version_info >= (3, 10):
    add_generated("Dataclass", dataclasses.dataclass)
try:
    from attrs import define
except ImportError:
    pass
else:
    add_generated("Attrs", define)


def change_in_place(env):
    object.__setattr__(env.unit, "hp", env.unit.hp + 1)
    env.unit.bag.append(2)


def replace(env):
    env.unit = env.army[0] = type(env.unit)(7, [3])


def unset(env):
    object.__delattr__(env.unit, "bag")


def contents(env):
    assert env.unit is env.army[0]
    return type(env.unit), env.unit.hp, getattr(env.unit, "bag", "unset")


@both_ways
@pytest.mark.parametrize("kind", KINDS)
def test_slots_are_carried_and_undone(kind, pickles):
    def make_env():
        unit = KINDS[kind](1, [1])
        return Declared(unit=unit, army=[unit])

    for saved, own in itertools.product([id, change_in_place, replace, unset], repeat=2):
        old, new = make_env(), make_env()
        saver, loader = Checkpoints(old, pickles), Checkpoints(new, pickles)
        saved(old)
        own(new)
        checkpoint, is_complete = saver.save()
        assert is_complete and loader.restore(checkpoint) == []
        assert contents(new) == contents(old)
        assert loader.restore(None) == []
        assert contents(new) == contents(make_env())


def test_a_slot_is_restored_in_place_even_if_the_factory_left_it_unset():
    env = Declared(unit=(unit := Heir(1)))
    own = Checkpoints(env, pickles=False)
    unit.rank = 2
    checkpoint = own.save()[0]
    assert own.restore(None) == [] and not hasattr(unit, "rank")
    assert own.restore(checkpoint) == [] and env.unit is unit and unit.rank == 2


def test_a_layers_own_slots():
    class Slotted(Declared):
        __slots__ = ("level",)
        vecenv_complete = True

    env, missing, is_complete = restored(Slotted, lambda env: setattr(env, "level", 3))
    assert (env.level, missing, is_complete) == (3, [], True)


def test_an_object_with_no_slots_at_all_hides_nothing():
    class Rule:
        __slots__ = ()

    assert restored(lambda: Declared(rule=Rule()), assigning())[1:] == ([], True)


def test_what_a_slot_lacks_is_named():
    verdict = restored(lambda: Declared(unit=Unit(1, Handle())), assigning())[1:]
    assert verdict == (["Declared.unit.bag"], False)
    checkpoint = Checkpoints(Declared(unit=Unit(1)), pickles=False).save()[0]
    loader = Checkpoints(Declared(unit=Unit(2)), pickles=False)
    assert loader.restore(checkpoint) == ["Declared.unit"]


def test_a_new_key_at_a_freed_ones_address_is_found_in_its_set():
    class Place(Unit):
        __slots__ = ()

        def __hash__(self):
            return self.hp

    def move(env):
        # As if it had been freed, and another made in its memory.
        env.place.__init__(5)
        env.seen = {env.place}

    env, missing, _ = restored(lambda: Declared(place=Place(0)), move)
    assert env.place.hp == 5 and env.place in env.seen and not missing


def test_an_attribute_that_has_no_slot_is_refused_before_any_is_applied():
    old, new = Declared(unit=WithDict(1)), Declared(unit=Unit(1))
    saver = Checkpoints(old, pickles=False)
    old.added, old.unit.name = 1, "a"
    with pytest.raises(ValueError, match="refused"):
        Checkpoints(new, pickles=False).restore(saver.save()[0])
    assert not hasattr(new, "added")


def test_a_checkpoint_from_before_slots_were_seen_keeps_its_verdict():
    class Kept(gymnasium.Env):
        vecenv_complete = True

        def __init__(self):
            self.u = Unit(1)

        def vecenv_save(self):
            return self.u.hp

        def vecenv_restore(self, state):
            self.u.hp = state

    checkpoint = [
        (3, []),
        [],
        [],
        ("list", 0, None, ("tuple", 2, ("tuple", 1), True, 5)),
        True,
        b"\x8f\x1f&\x93",
    ]
    own = Checkpoints(env := Kept(), pickles=False)
    assert own.restore(checkpoint) == [] and own.is_complete(checkpoint) and env.u.hp == 5


class Ageing(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, np.inf, (), np.float64)
    action_space = gymnasium.spaces.Discrete(2)
    vecenv_complete = True

    def __init__(self):
        self.unit = Unit(0.0)

    def reset(self, *, seed=None, options=None):
        return np.array(self.unit.hp), {}

    def step(self, action):
        self.unit.hp += 1
        return np.array(self.unit.hp), 0.0, self.unit.hp % 5 == 0, False, {}


def test_a_load_late_in_a_run(make):
    saving = started(make(Ageing, 1, replay_bytes=3000), 303)
    assert assert_resumes(saving, make(Ageing, 1)) == [True]
