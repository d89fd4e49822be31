"""One seeded run of an env, with or without kills, and how two runs differ."""

import contextlib
import functools
import random
import tempfile
from typing import NamedTuple

import gymnasium

import vecenv
from kills import Killer, Mortal, plan_kills
from support import assert_identical
from videos import videos_in

NUM_ENVS = 2
KILLS = 6
EPISODES_WITH_KILLS = 3
# State that was lost may show only in a later episode.
EPISODES_AFTER = 3


class Run(NamedTuple):
    # Observations, rewards and both flags. Infos may hold a clock, or the fault.
    steps: list
    videos: dict
    faults: list


def _steps_in(row, episodes):
    """An autoreset takes a step of its own."""
    return episodes * (row.episode_steps + 1)


def _make(row, index):
    return Mortal(gymnasium.wrappers.TimeLimit(row.factory(), row.episode_steps), index)


def random_kills(row, seed):
    steps = range(1, _steps_in(row, EPISODES_WITH_KILLS))
    return plan_kills(random.Random(f"{row.name} {seed}"), KILLS, steps, range(NUM_ENVS))


def play(row, seed, is_packed, kills):
    factories = [functools.partial(_make, row, index) for index in range(NUM_ENVS)]
    options = {"num_workers": 1 if is_packed else None, "max_restarts": KILLS}
    with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
        with contextlib.closing(vecenv.AsyncVectorEnv(factories, **options)) as envs:
            envs.action_space.seed(seed)
            killer, steps = Killer(envs), [envs.reset(seed=seed)[:1]]
            for step in range(_steps_in(row, EPISODES_WITH_KILLS + EPISODES_AFTER)):
                steps.append(killer.step(envs.action_space.sample(), kills.get(step))[:4])
            faults = envs.faults
        return Run(steps, videos_in("."), faults)


def first_difference(run, twin):
    """In words, or None if every bit is the same."""
    names = ("observations", "rewards", "terminated", "truncated")
    for step, (ours, theirs) in enumerate(zip(run.steps, twin.steps)):
        for name, *pair in zip(names, ours, theirs):
            try:
                assert_identical(*pair)
            except AssertionError:
                return f"{name} at step {step}"
    for name in sorted({*run.videos, *twin.videos}):
        if run.videos.get(name) != twin.videos.get(name):
            return f"video {name}"
    return None
