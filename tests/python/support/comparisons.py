"""Strict comparisons of values, and of two pools that are stepped alike."""

import numpy as np


def assert_identical(ours, theirs, where="result"):
    """The same types, dtypes, shapes, key order and bits."""
    assert type(ours) is type(theirs), f"{where}: {ours!r} and {theirs!r}"
    if isinstance(theirs, dict):
        assert list(ours) == list(theirs), where
        for key in theirs:
            assert_identical(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(theirs, (np.ndarray, np.generic)) and theirs.dtype != object:
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
        assert ours.tobytes() == theirs.tobytes(), f"{where}: {ours!r} and {theirs!r}"
    elif isinstance(theirs, (tuple, list, np.ndarray)):
        assert len(ours) == len(theirs), where
        for index, pair in enumerate(zip(ours, theirs)):
            assert_identical(*pair, f"{where}[{index}]")
    else:
        assert repr(ours) == repr(theirs), where


def assert_same_run(ours, theirs, steps, same=assert_identical, seed=3):
    """Steps both with the same actions, resetting by mask where nothing else resets."""
    for name in ("observation_space", "action_space"):
        assert getattr(ours, name) == getattr(theirs, name)
        assert getattr(ours, f"single_{name}") == getattr(theirs, f"single_{name}")
    same(ours.reset(seed=seed), theirs.reset(seed=seed))
    theirs.action_space.seed(seed)
    finished = 0
    for _ in range(steps):
        actions = theirs.action_space.sample()
        expected = theirs.step(actions)
        same(ours.step(actions), expected)
        done = expected[2] | expected[3]
        finished += done.sum()
        if done.any() and ours.metadata["autoreset_mode"].value == "Disabled":
            same(*(envs.reset(options={"reset_mask": done}) for envs in (ours, theirs)))
    return finished


def assert_twins(disturbed, calm, steps):
    for _ in range(steps):
        actions = calm.action_space.sample()
        assert_identical(disturbed.step(actions)[:4], calm.step(actions)[:4])


def comparable(infos):
    """Less the faults and the wall-clock times."""
    return {
        key: comparable(value) if isinstance(value, dict) else value
        for key, value in infos.items()
        if key not in ("fault", "_fault", "t")
    }


def assert_same_step(ours, theirs):
    assert_identical((*ours[:-1], comparable(ours[-1])), (*theirs[:-1], comparable(theirs[-1])))


def step_both(disturbed, calm):
    actions = calm.action_space.sample()
    expected = calm.step(actions)
    assert_same_step(disturbed.step(actions), expected)
    done = expected[2] | expected[3]
    if done.any() and calm.autoreset_mode.value == "Disabled":
        assert_same_step(*(envs.reset(options={"reset_mask": done}) for envs in (disturbed, calm)))


def without_faults(ours, theirs):
    assert_identical((*ours[:-1], {k: v for k, v in ours[-1].items() if "fault" not in k}), theirs)


def go_on_alike(ours, theirs, steps=40):
    for _ in range(steps):
        actions = theirs.action_space.sample()
        without_faults(ours.step(actions), theirs.step(actions))
