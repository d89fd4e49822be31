"""Values and envs for the tests of checkpoints."""

import dataclasses
import enum

import numpy as np

from support import Counter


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
