"""Restores into an env that has run, and when a checkpoint is enough to go on from."""

import collections
import itertools
import pickle
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.envs.classic_control import CartPoleEnv

from support import assert_identical, run_script
from support.checkpointed import Card, Declared, Handle, Holder, Hooked
from vecenv._worker.checkpoint.checkpoints import Checkpoints


def furnished():
    deck = [Card(1), Card(2)]
    return Declared(
        level=1,
        grid=np.arange(6.0),
        blank=np.zeros(100_000),
        table={"a": [1, 2], "b": {3}},
        deck=deck,
        top=deck[0],
        queue=collections.deque([0], maxlen=3),
        dice=np.random.default_rng(5),
    )


def contents(env):
    assert env.top is env.deck[0]
    names = vars(env).keys() - vars(Declared()).keys() - {"dice"}
    return {name: getattr(env, name) for name in sorted(names)}, env.dice.bit_generator.state


def change_in_place(env):
    env.grid += 1
    env.blank[7] += 1
    env.table["a"].append(3)
    env.top.rank += 1
    env.queue.append(1)
    env.dice.random()


def replace(env):
    env.level, env.grid, env.table, env.blank = 2, np.ones(2), {}, np.ones(100_000)
    env.deck = [Card(9)]
    env.top, env.dice, env.extra = env.deck[0], np.random.default_rng(6), "new"


def delete(env):
    del env.level, env.grid, env.queue, env.deck[1]


CHANGES = [lambda env: None, change_in_place, replace, delete]


@pytest.mark.parametrize("pickles", [False, True])
@pytest.mark.parametrize(("saved", "own"), list(itertools.product(CHANGES, CHANGES)))
def test_a_restore_undoes_what_its_checkpoint_does_not_mention(saved, own, pickles):
    old, new = furnished(), furnished()
    saver, loader = Checkpoints(old, pickles), Checkpoints(new, pickles)
    saved(old)
    checkpoint = saver.save()[0]
    for _ in range(3):
        own(new)
        assert loader.restore(checkpoint) == []
        assert_identical(contents(new), contents(old))
        # What was built again counts as the factory's, so its own checkpoints are right too.
        third = furnished()
        assert Checkpoints(third, pickles).restore(loader.save()[0]) == []
        assert_identical(contents(third), contents(old))
        assert loader.restore(None) == []
        assert_identical(contents(new), contents(furnished()))


def test_what_has_no_spare_copy_is_missing_unless_the_checkpoint_has_it():
    env = Declared(large=np.arange(100_000.0))
    own = Checkpoints(env, pickles=False)
    untouched = own.save()[0]
    env.large[0] = 5
    changed = own.save()[0]
    env.large = None
    assert own.restore(changed) == [] and env.large[:2].tolist() == [5, 1]
    assert own.restore(untouched) == own.restore(None) == ["Declared.large"]


def test_the_factorys_state_lacks_what_only_a_hook_can_set():
    assert Checkpoints(Hooked(simulator=Handle()), pickles=True).restore(None) == ["Hooked"]


def test_a_checkpoint_that_cannot_be_read_changes_nothing():
    env = furnished()
    own = Checkpoints(env, pickles=False)
    change_in_place(env)
    checkpoint = own.save()[0]
    replace(env)
    before = pickle.dumps(contents(env))
    version, changes = checkpoint[0]
    damaged = [[(version, [*changes, ("no tag", None)]), *checkpoint[1:]], [], "text"]
    damaged += [checkpoint[:3], [*checkpoint[:3], 7, *checkpoint[4:]], [*checkpoint[:5], 7]]
    for bad in [*damaged, checkpoint[:4]]:
        with pytest.raises(ValueError, match="refused"):
            own.restore(bad)
        assert pickle.dumps(contents(env)) == before


def scaled(factor):
    return lambda reward: factor * reward


@pytest.mark.parametrize("kind", [Declared, Holder])
@pytest.mark.parametrize(
    "make_value",
    [
        int,
        lambda n: np.full(3, n),
        lambda n: {"maze": [[n]]},
        lambda n: {n: Card(0)},
        lambda n: [Card(n)],
        lambda n: list(range(n, 50_000)),
        scaled,
        lambda n: scaled(np.full(3, n)),
    ],
)
def test_another_value_from_the_factory_is_missing(kind, make_value):
    def missing(n):
        return Checkpoints(kind(setting=make_value(n)), pickles=False).restore(checkpoint)

    checkpoint = Checkpoints(kind(setting=make_value(1)), pickles=False).save()[0]
    assert missing(2) == [f"{kind.__name__}.setting"]
    assert kind is Holder or missing(1) == []


def test_another_value_that_a_hook_replaces_is_not_missing():
    class Maze(Declared):
        vecenv_complete = True

        def vecenv_save(self):
            return self.walls

        def vecenv_restore(self, state):
            self.walls = state

    checkpoint = Checkpoints(Maze(walls=[1]), pickles=False).save()[0]
    assert Checkpoints(Maze(walls=[2]), pickles=False).restore(checkpoint) == []


def test_a_set_of_strings_is_the_same_in_another_process(monkeypatch):
    script = """
        import gymnasium
        from vecenv._worker.checkpoint.checkpoints import Checkpoints
        env = gymnasium.Env()
        env.words, env.tags = set("abcdefgh"), {"kinds": frozenset("abcdefgh")}
        print(Checkpoints(env, pickles=False).save()[0])
    """
    printed = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        printed.add(run_script(script))
    assert len(printed) == 1


def wrapped(**attributes):
    env = gymnasium.Wrapper(CartPoleEnv())
    vars(env).update(attributes)
    return env


def subclass(base, **members):
    return type("Own", (base,), members)


# Each has a factory, and whether its checkpoints are enough.
VERDICTS = {
    "a plain wrapper": (lambda: wrapped(seen=[Card(1)]), True),
    "a function of numbers": (lambda: wrappers.TransformReward(CartPoleEnv(), scaled(2)), True),
    "a function of a list": (lambda: wrappers.TransformReward(CartPoleEnv(), scaled([])), False),
    "a wrapper with hidden state": (lambda: wrapped(levels=itertools.count()), False),
    "an unknown env": (Holder, False),
    "a subclass with no simulator": (subclass(CartPoleEnv), False),
    "a declared env": (Declared, False),
    "an env that opts in": (subclass(Holder, vecenv_mid_episode=True), True),
    "one with a simulator": (lambda: subclass(Holder, vecenv_mid_episode=True)(x=Handle()), False),
    "a hook": (lambda: Hooked(simulator=Handle()), False),
    "a hook that opts in": (
        lambda: subclass(Hooked, vecenv_mid_episode=True)(simulator=Handle()),
        True,
    ),
    "a wrapper that opts out": (
        lambda: subclass(gymnasium.Wrapper, vecenv_mid_episode=False)(CartPoleEnv()),
        False,
    ),
    "a wrapper that excludes": (
        lambda: subclass(gymnasium.Wrapper, vecenv_exclude="x")(CartPoleEnv()),
        False,
    ),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_which_checkpoints_are_enough(name):
    make_env, is_enough = VERDICTS[name]
    own = Checkpoints(make_env(), pickles=True)
    assert (own.save_mid_episode() is not None) == is_enough
    assert own.save_mid_episode(only_if_enough=False)[2] == is_enough


def test_a_change_that_is_left_out_is_not_enough():
    env = wrapped()
    own = Checkpoints(env, pickles=True)
    env.lock = threading.Lock()
    assert own.save_mid_episode() is None


def test_a_hook_that_has_not_opted_in_is_not_run_in_mid_episode():
    env = subclass(Hooked, vecenv_save=lambda self: pytest.fail("it ran"))()
    own = Checkpoints(env, pickles=True)
    assert own.restore(own.save_mid_episode(only_if_enough=False)[0]) == ["Own"]
