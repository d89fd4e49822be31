"""Values and envs for the tests of checkpoints."""

import dataclasses
import enum

import numpy as np

from support import Counter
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


class Declared(Holder):
    vecenv_complete = True


class Hooked(Holder):
    vecenv_complete = True

    def vecenv_save(self):
        return self.simulator.values, lambda: "anything that can be pickled"

    def vecenv_restore(self, state):
        self.simulator.values = state[0]
