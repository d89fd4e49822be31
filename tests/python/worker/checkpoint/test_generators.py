"""After an incomplete restore, an env's random generators are seeded afresh."""

import pickle
import random

import numpy as np

from support.checkpointed import Handle, Holder
from vecenv._worker.checkpoint.checkpoints import Checkpoints


def hiding_generators():
    """An env, and for each place a function that draws from the generator there."""

    class Slotted:
        __slots__ = ("rng",)

    def levels(rng):
        while True:
            yield rng.random()

    enclosed, slotted, handle = np.random.default_rng(0), Slotted(), Handle()
    slotted.rng, handle.rng = random.Random(0), np.random.RandomState(0)
    handle.rng.normal()
    env = Holder(plain=np.random.default_rng(0), slotted=slotted, handle=handle, made=None)
    env.draw, env.bound = lambda: enclosed.random(), random.Random(0).random
    env.levels, env.boxed = levels(random.Random(0)), np.array([random.Random(0)], object)
    env.globals = [np.random.random, random.random, np.random, np.random.mtrand._rand]
    env.globals.append(np.random.Generator(np.random.mtrand._rand._bit_generator))
    return env, {
        "plain": env.plain.random,
        "children": lambda: env.plain.bit_generator._seed_seq.spawn(1)[0].generate_state(1)[0],
        "closure": env.draw,
        "slots": slotted.rng.random,
        "resource": handle.rng.normal,
        "method": env.bound,
        "frame": lambda: next(env.levels),
        "array": env.boxed[0].random,
    }


MODULES_OWN = random.Random(0)


def test_reseeding_finds_generators_wherever_they_are_but_the_global_ones():
    def draws(seed):
        env, places = hiding_generators()
        if seed is not None:
            Checkpoints(env, pickles=True).reseed(seed, only_unrestored=False)
        return [draw() for draw in places.values()]

    def global_states():
        return pickle.dumps((np.random.get_state(), random.getstate(), MODULES_OWN.getstate()))

    before = global_states()
    untouched, first, second = draws(None), draws(1), draws(2**64 - 1)
    assert len({*first, *second}) == 2 * len(first) and not {*first, *second} & {*untouched}
    assert draws(1) == first and global_states() == before


def test_reseeding_can_spare_what_was_restored():
    class Engine(Handle):
        def vecenv_save(self):
            return self.rng.getstate()

        def vecenv_restore(self, state):
            self.rng.setstate(state)

    def make_env():
        env, places = hiding_generators()
        env.engine = Engine()
        env.engine.rng = random.Random(0)
        return env, {**places, "hook": env.engine.rng.random, "made": lambda: env.made.random()}

    (old, expected), (new, places) = make_env(), make_env()
    checkpoints, own = Checkpoints(old, pickles=True), Checkpoints(new, pickles=True)
    old.made = np.random.default_rng(5)
    old.engine.rng.random()
    own.restore(checkpoints.save()[0], False, True)
    own.reseed(1, only_unrestored=True)
    same = [name for name, draw in places.items() if draw() == expected[name]()]
    assert same == ["plain", "children", "slots", "hook", "made"]
