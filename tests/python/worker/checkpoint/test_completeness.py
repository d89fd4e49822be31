"""Which checkpoints count as complete, and how the others name what they lack."""

import itertools
import threading

import gymnasium
import numpy as np
import pytest

from support.checkpointed import Card, Declared, Handle, Holder, Hooked, assigning, restored
from vecenv._common.api_adapters import EvaluatedOldGymEnv
from vecenv._worker.checkpoint.checkpoints import Checkpoints
from vecenv._worker.host import _replay_choice


def test_who_has_declared_itself():
    class Heir(Declared):
        pass

    class OnlyHooks(Holder):
        vecenv_save = vecenv_restore = print

    def verdict(env):
        own = Checkpoints(gymnasium.wrappers.TimeLimit(env, 5), pickles=True)
        assert not own.is_builtin and own.save()[1] == own.is_declared == (not own.unknown_layers)
        return own.unknown_layers

    assert verdict(Declared()) == verdict(Holder(vecenv_complete=True)) == []
    assert verdict(Heir()) == ["Heir"] and verdict(OnlyHooks()) == ["OnlyHooks"]
    assert verdict(Declared(vecenv_complete=False)) == ["Declared"]
    assert verdict(gymnasium.Wrapper(Holder())) == ["Wrapper", "Holder"]


@pytest.mark.parametrize(
    "make_value",
    [itertools.count, Handle, lambda: Handle().close, lambda: np.zeros(12 << 20, np.uint8)],
)
def test_a_declaration_does_not_cover_what_nothing_saves(make_value):
    class Excluding(Holder):
        vecenv_complete, vecenv_exclude = True, ("x",)

    assert restored(lambda: Declared(x=make_value()), assigning())[1:] == (["Declared.x"], False)
    assert restored(lambda: Excluding(x=make_value()), assigning())[1:] == ([], True)


@pytest.mark.parametrize("seed", [None, 0])
def test_draws_from_a_space_of_the_class_are_named_as_missing(seed):
    class Sampling(Holder):
        vecenv_complete = True
        observation_space = gymnasium.spaces.Dict(a=gymnasium.spaces.Discrete(9, seed=seed))

    def draw(env):
        env.observation_space["a"].sample()

    class Excluding(Sampling):
        vecenv_complete, vecenv_exclude = True, ("observation_space",)

    assert restored(Sampling, assigning())[1:] == ([], True)
    assert restored(Sampling, draw)[1:] == (["Sampling.observation_space"], False)
    assert restored(Excluding, draw)[1:] == ([], True)


def test_a_declaration_covers_functions():
    def make_env():
        env = Declared(rules=[abs, np.sin, lambda: env], library=np)
        env.choose = env.poke
        return env

    assert restored(make_env, assigning())[1:] == ([], True)


def test_a_hook_covers_a_simulator_but_not_a_change_that_is_left_out():
    def make_env():
        return Hooked(simulator=Handle())

    env, missing, is_complete = restored(make_env, lambda env: env.simulator.values.append(1))
    assert env.simulator.values == [1] and (missing, is_complete) == ([], True)
    _, missing, is_complete = restored(make_env, assigning(lock=threading.Lock()))
    assert missing[0] == "Hooked.lock" and not is_complete


def test_the_names_of_what_is_missing():
    class InC(itertools.count):
        __slots__ = ("shown",)

    def make_env():
        counter = itertools.count()
        tools = {"count": counter, 2: [Card(Handle())]}
        hidden = {"tools": tools, "next": lambda: next(counter), "in_c": InC()}
        env = Holder(**hidden, large=np.zeros(1 << 20), seen=[Card(1)], rule=lambda: 1)
        return gymnasium.wrappers.TimeLimit(env, 5)

    def change(env):
        env.env._task, env.env.frames = Handle(), [0] * 1_000_000

    names = ["_task", "frames", "next", "in_c", "large", "tools['count']", "tools[2][0].rank"]
    missing = restored(make_env, change)[1]
    assert sorted(missing) == sorted(f"TimeLimit.env.{name}" for name in names)
    assert missing[0] == "TimeLimit.env._task"
    many = restored(lambda: Holder(all=[Handle() for _ in range(50)]), assigning())[1]
    assert len(many) == 21 and many[-1] == "30 more"


def test_an_adapter_for_another_api_is_no_layer_of_its_own():
    def make_env():
        return EvaluatedOldGymEnv(lambda: Holder(simulator=Handle()))

    own = Checkpoints(make_env(), pickles=True)
    assert own.unknown_layers == ["Holder"] and own.saves_every_reset
    assert restored(make_env, assigning())[1] == ["Holder.simulator"]


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [(None, None, None), (True, None, True), (None, True, True), (True, False, False)],
)
def test_any_layer_may_forbid_replay_or_ask_for_it(outer, inner, expected):
    env = gymnasium.Wrapper(type("Inner", (Holder,), {"vecenv_replay": inner})())
    env.vecenv_replay = outer
    assert _replay_choice(env) is expected
