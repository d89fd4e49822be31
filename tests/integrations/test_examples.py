"""The examples that need DouZero and gym-pusht."""

import itertools
import os
import re
import signal
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import vecenv
from support import ROOT, assert_identical

sys.path.append(str(ROOT / "examples"))

import doudizhu
import pusht_eval

GAMES = [doudizhu.DouDizhu] * 6
TURNS = 200


def run_example(name, *arguments):
    command = [sys.executable, str(ROOT / "examples" / name), *arguments]
    return subprocess.check_output(command, text=True)


@pytest.fixture(scope="module")
def expected_turns():
    envs = gymnasium.vector.AsyncVectorEnv(GAMES, shared_memory=False)
    batches = list(itertools.islice(doudizhu.lock_step(envs), TURNS))
    envs.close()
    turns = [[(seen[env], rewards[env]) for _, seen, rewards in batches] for env in range(6)]
    sizes = [seen["z_batch"].nbytes for own in turns for seen, _ in own if seen]
    assert min(sizes) < 5000 and max(sizes) > 500_000
    assert all(any(seen is None and reward for seen, reward in own) for own in turns)
    return turns


@pytest.mark.parametrize("num_workers", [None, 2])
@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_doudizhu_plays_gymnasiums_games_despite_kills(expected_turns, num_workers, context):
    envs = vecenv.AsyncVectorEnv(GAMES, context=context, num_workers=num_workers, batch_size=3)
    turns = [[] for _ in GAMES]
    for ids, observations, rewards in doudizhu.first_ready(envs):
        for env, seen, reward in zip(ids, observations, rewards):
            turns[env].append((seen, reward))
            if (env, len(turns[env])) in ((0, 30), (5, 90), (0, 170)):
                os.kill(envs.worker_pids[env], signal.SIGKILL)
        if min(map(len, turns)) >= TURNS:
            break
    assert [fault.recovery for fault in envs.faults] == ["replayed"] * 3
    envs.close()
    assert_identical([own[:TURNS] for own in turns], expected_turns)


def test_doudizhu_reports_each_contender():
    output = run_example("doudizhu.py", "--envs", "4", "--seconds", "0.2", "--rounds", "1")
    assert [float(ratio) > 0 for ratio in re.findall(r"(\S+)x\n", output)] == [True] * 4


def score_alone(seed):
    env = pusht_eval.rounded_rewards(gymnasium.make(pusht_eval.ENV_ID))
    observation, rewards, is_over = env.reset(seed=seed)[0], [], False
    while not is_over:
        observation, reward, *ends, _ = env.step(pusht_eval.policy(observation[None])[0])
        rewards.append(reward)
        is_over = any(ends)
    return max(rewards)


def test_pusht_scores_are_those_of_lone_envs_despite_kills():
    output = run_example("pusht_eval.py", "--episodes", "6", "--kill-at", "20", "150", "280")
    expected = [score_alone(pusht_eval.FIRST_SEED + episode) for episode in range(6)]
    assert [float(score) for score in re.findall(r"seed \d+: (\S+)", output)] == expected
    assert np.mean(expected) > 0.2 and "3 workers died" in output
