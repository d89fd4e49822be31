"""The main job: an evaluation whose workers are killed while their videos are open."""

import contextlib
import functools
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
from pusht_eval import FIRST_SEED

import pusht_runner
from holdings import open_files
from kills import Killer, plan_kills
from pusht_runner import ACTIONS_PER_STEP, STEPS
from vecenv.legacy import AsyncVectorEnv
from videos import videos_in

pytestmark = pytest.mark.light

NUM_ENVS = 3
FILMED = (0, 1)
ROUNDS = 2
# By this step the encoder has let its first frame out, which is when PyAV opens the file.
FILE_IS_OPEN = 8
# Push-T adds up its shapes' areas in the order of their addresses, which differ between runs.
LAST_BITS = 1e-12


def evaluate(folder, seed, buffered, num_workers, kills):
    """Returns the rewards, each episode's frames, the faults, and the kills at an open video."""
    init_functions = [
        pusht_runner.init_function(FIRST_SEED + seed + episode, episode % NUM_ENVS in FILMED)
        for episode in range(ROUNDS * NUM_ENVS)
    ]
    steps, at_open_video = itertools.count(), set()

    def step(actions):
        kill = kills.get(number := next(steps))
        if kill and any(
            name.endswith(".mp4") for name, _ in open_files(envs.worker_pids[kill.env])
        ):
            at_open_video.add(number)
        return killer.step(actions, kill)

    Path(folder).mkdir()
    with contextlib.chdir(folder):
        factories = pusht_runner.factories(NUM_ENVS, buffered)
        envs = AsyncVectorEnv(factories, num_workers=num_workers, max_restarts=len(kills))
        with contextlib.closing(envs):
            killer = Killer(envs)
            rewards, paths = pusht_runner.evaluate(envs, init_functions, step)
            # Before `close`, since a runner hands the videos on while its pool lives.
            videos = videos_in(".")
            assert set(videos) == set(filter(None, paths))
            return rewards, [videos.get(path) for path in paths], envs.faults, at_open_video


@functools.cache
def twin_of(seed, buffered):
    return evaluate("twin", seed, buffered, None, {})[:2]


@pytest.mark.parametrize("num_workers", [None, 2], ids=["alone", "packed"])
@pytest.mark.parametrize("buffered", [True, False], ids=["buffered", "flushed"])
def test_kills_change_no_score_and_no_video(seed, buffered, num_workers):
    generator = random.Random(f"{seed} {buffered} {num_workers}")
    early, late = {}, {}
    for first in range(0, ROUNDS * STEPS, STEPS):
        early |= plan_kills(generator, 1, range(first, first + FILE_IS_OPEN), range(NUM_ENVS))
        late |= plan_kills(generator, 3, range(first + FILE_IS_OPEN, first + STEPS), FILMED)

    twin_rewards, twin_videos = twin_of(seed, buffered)
    rewards, videos, faults, at_open_video = evaluate(
        "killed", seed, buffered, num_workers, early | late
    )

    assert max(map(max, twin_rewards)) > 0.1
    assert [len(own) for own in twin_rewards] == [STEPS * ACTIONS_PER_STEP] * ROUNDS * NUM_ENVS
    assert [len(own) for own in twin_videos if own] == [STEPS * ACTIONS_PER_STEP] * (
        ROUNDS * len(FILMED)
    )
    assert at_open_video >= set(late)
    assert [fault.recovery for fault in faults] == ["replayed"] * len(early | late)
    # A score is an episode's best reward.
    np.testing.assert_allclose(rewards, twin_rewards, rtol=0, atol=LAST_BITS)
    assert videos == twin_videos
    assert all(fault.exact for fault in faults)
