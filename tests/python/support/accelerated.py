"""Helpers for the tests of acceleration."""

import copy
import importlib.metadata
from importlib.util import find_spec

import gymnasium
import pytest

from support.comparisons import assert_identical
from vecenv._worker import acceleration
from vecenv._worker.acceleration import methods, releases

needs_a_known_release = pytest.mark.skipif(
    importlib.metadata.version("gymnasium") not in releases._CHECKSUMS,
    reason="this Gymnasium is not accelerated yet",
)


BODIES = (
    "Ant HalfCheetah Hopper Humanoid HumanoidStandup InvertedDoublePendulum InvertedPendulum "
    "Pusher Reacher Swimmer Walker2d"
)
TASKS = [f"{name}-v{version}" for name in BODIES.split() for version in (5, 4)]
if not (find_spec("mujoco") and importlib.metadata.version("mujoco").startswith("2.")):
    TASKS.remove("Pusher-v4")  # Gymnasium refuses it


def stand_in_for(layer, index=-1):
    """The C method, which is not installed; its original; and a list that gets its refusals."""
    refusals = []
    recipe = acceleration._recipes_for(type(layer))[index](layer)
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
