"""Values and envs for the tests of checkpoints."""

import copy
import dataclasses
import enum
import random

import numpy as np

from support import Counter, assert_identical
from vecenv._worker.checkpoint.checkpoints import Checkpoints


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


def assigning(**values):
    return lambda env: vars(env).update(values)


def is_plain_for_the_bridge(value, depth=0):
    """Whether python/bridge/codec.c encodes it without a pickle."""
    if type(value) in (list, tuple):
        return depth < 50 and all(is_plain_for_the_bridge(own, depth + 1) for own in value)
    if isinstance(value, np.generic):
        return value.dtype.kind in "biuf"
    if type(value) is int:
        return -(2**63) <= value < 2**63
    return (
        value.isascii() if type(value) is str else type(value) in (type(None), bool, float, bytes)
    )


def restored(make_env, change, only_wrappers=False, may_warm_up=True):
    """A new env that was given a changed one's checkpoint, what it lacks, and the verdict."""
    old, new = make_env(), make_env()
    checkpoints = Checkpoints(old, pickles=True)
    change(old)
    checkpoint, is_complete = checkpoints.save()
    assert is_plain_for_the_bridge(checkpoint)
    missing = Checkpoints(new, pickles=True).restore(checkpoint, only_wrappers, may_warm_up)
    return new, missing, is_complete


class Player:
    """Steps an env with actions that depend only on the time, and resets it when it is done."""

    def __init__(self, env, pickles=False):
        self.env, self.checkpoints = env, Checkpoints(env, pickles)
        self.actions = copy.deepcopy(env.action_space)
        self.time, self.is_done = 0, True

    def play(self, steps, seed=1):
        results = []
        for _ in range(steps):
            self.actions.seed(self.time + 1000 * seed)
            if self.is_done:
                result = self.env.reset(seed=None if self.time else seed)
            else:
                result = self.env.step(self.actions.sample())
            results.append(copy.deepcopy(result))
            self.time, self.is_done = self.time + 1, any(result[2:4])
            # It is the time on the clock.
            results[-1][-1].get("episode", {}).pop("t", None)
        return results

    def save(self):
        checkpoint, _, is_enough = self.checkpoints.save_mid_episode()
        assert is_enough and is_plain_for_the_bridge(checkpoint)
        return checkpoint, self.time, self.is_done

    def load(self, saved):
        checkpoint, self.time, self.is_done = saved
        return self.checkpoints.restore(checkpoint)


def assert_goes_on_from_any_step(make_env, steps=80, points=4, look=lambda env: None, seed=0):
    """Compares a saved env, a fresh one and one that has run with a twin that has no checkpoints.
    `look` gives what must be right at once after a restore."""
    twin, saver, fresh = Player(make_env()), Player(make_env()), Player(make_env())
    # Unlike the one that its checkpoints were made for, this has nothing of vecenv's in it.
    twin.env = make_env()
    choices = random.Random(seed)
    times = {1, *choices.sample(range(2, steps // 2), points)}
    expected, saved = [], []
    for time in range(steps):
        if time in times:
            saved.append((saver.save(), look(twin.env)))
        expected += twin.play(1)
        assert_identical(saver.play(1), expected[-1:])
    choices.shuffle(saved)
    for player, (state, sight) in zip([fresh, *[saver] * points], saved):
        assert player.load(state) == []
        assert_identical(look(player.env), sight)
        # What is saved right after a restore is as good, whatever the env does in between.
        again = player.save()
        player.play(choices.randrange(1, 30), seed=2)
        assert player.load(again) == []
        assert_identical(player.play(steps - state[1]), expected[state[1] :])


class Declared(Holder):
    vecenv_complete = True


class Hooked(Holder):
    vecenv_complete = True

    def vecenv_save(self):
        return self.simulator.values, lambda: "anything that can be pickled"

    def vecenv_restore(self, state):
        self.simulator.values = state[0]
