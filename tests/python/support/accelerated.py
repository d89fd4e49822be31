"""Helpers for the tests of acceleration."""

import copy
import importlib.metadata

import gymnasium
import pytest

from support.comparisons import assert_identical
from vecenv._worker import acceleration
from vecenv._worker.acceleration import methods, releases

needs_a_known_release = pytest.mark.skipif(
    importlib.metadata.version("gymnasium") not in releases._CHECKSUMS,
    reason="this Gymnasium is not accelerated yet",
)


def stand_in_for(layer):
    """The C method, which is not installed; its original; and a list that gets its refusals."""
    refusals = []
    recipe = acceleration._recipe_maker(type(layer))(layer)
    method = methods.stand_in(type(layer), recipe, refusals.append)
    return method, method.__wrapped__, refusals


class Spy(gymnasium.Wrapper):
    """A user's own wrapper, which sees types that batching would hide."""

    def __init__(self, env):
        super().__init__(env)
        self.seen = []

    def step(self, action):
        result = self.env.step(action)
        self.seen = [*self.seen[-50:], copy.deepcopy(result)]
        self.seen[-1][4].get("episode", {}).pop("t", None)
        return result


def plain_twin(factory, count):
    return gymnasium.vector.SyncVectorEnv([factory] * count)


def assert_saw_the_same(ours, theirs):
    assert_identical(ours.get_attr("seen"), tuple(theirs.get_attr("seen")))
