"""When an episode cannot be replayed: what the error says, and what is still kept."""

import logging
import os
import time

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from support import (
    SMALL_JOURNAL,
    ZEROS,
    Counter,
    Dial,
    be_killed,
    counters,
    kill_worker,
    make_from,
    once,
    outgrow_journal,
    segfault,
    start_thread,
    threaded,
    wait_until,
)
from support.conformance import case, over_the_network

ONLY_ENV_2 = [False, False, True, False]


class Noisy(Counter):
    """One output depends on the process. It has no standby, which might be past that step."""

    def __init__(self, part):
        super().__init__(length=5)
        self.part = part
        start_thread()

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if self.state[1] == 2:
            if self.part == "error" and vecenv.is_replaying():
                raise OSError("no such frame")
            observation = observation + (os.getpid() if self.part == "observation" else 0)
            reward += os.getpid() if self.part == "reward" else 0
            truncated = self.part == "flag" and vecenv.is_replaying()
        return observation, reward, terminated, truncated, info


class Tally(gymnasium.Wrapper):
    episodes = 0

    def reset(self, **kwargs):
        self.episodes += 1
        return super().reset(**kwargs)


def run(envs, steps):
    for _ in range(steps):
        result = envs.step(np.zeros(envs.num_envs, np.int64))
    return result


def assert_only_env_2_was_truncated(envs, last, why):
    observations, rewards, _, truncated, infos = envs.step(ZEROS)
    fault = infos["fault"][2]
    assert truncated.tolist() == ONLY_ENV_2 and rewards.tolist() == [1, 1, 0, 1]
    assert (observations[2] == last[2]).all()
    assert (fault.recovery, fault.truncated_env_ids) == ("truncated", (2,)) and not fault.exact
    assert why in str(fault)
    assert run(envs, 1)[0][2, 1] == 0


@pytest.mark.parametrize("num_workers", [None, 1])
@pytest.mark.parametrize(
    ("part", "why"),
    [
        ("observation", "env 2 gave another observation on replay, after 1 matching step"),
        ("reward", "another reward"),
        ("flag", "another reward, flag"),
        ("error", "raised an error on replay (OSError: no such frame)"),
    ],
)
def test_any_difference_is_a_truncation(make, part, why, num_workers):
    factories = [Counter, Counter, lambda: Noisy(part), Counter]
    envs = make(factories, num_workers=num_workers)
    envs.reset(seed=0)
    last = run(envs, 3)[0]
    kill_worker(envs, 2)
    assert_only_env_2_was_truncated(envs, last, why)


def test_one_pixel_of_one_frame_is_a_difference(make):
    class Frames(Counter):
        observation_space = spaces.Box(0, 255, (480, 640, 3), np.uint8)

        def reset(self, **kwargs):
            return np.zeros((480, 640, 3), np.uint8), super().reset(**kwargs)[1]

        def step(self, action):
            frame = np.zeros((480, 640, 3), np.uint8)
            frame[311, 222, 1] = super().step(action)[0][1] == 2 and vecenv.is_replaying()
            return frame, 0, False, False, {}

    envs = make(threaded(Frames), 1)
    envs.reset()
    run(envs, 4)
    assert kill_worker(envs, 0).recovery == "truncated"


def test_replay_stops_at_the_first_difference(make):
    replayed = Dial("replayed")

    def factory():
        env = Noisy("reward")
        env.hooks = {"step": lambda: vecenv.is_replaying() and replayed.add()}
        return env

    envs = make(factory, 1)
    envs.reset()
    run(envs, 4)
    kill_worker(envs, 0)
    run(envs, 3)
    assert replayed.get() == 2


@pytest.mark.parametrize("options", [{}, {"on_fault": "raise"}])
def test_wrappers_keep_their_state(make, options):
    def factory():
        return gymnasium.wrappers.NormalizeObservation(Tally(Noisy("observation")))

    envs = make(factory, 1, **options)
    envs.reset()
    run(envs, 6 * 4 + 3)
    kill_worker(envs, 0)
    if options:
        with pytest.raises(vecenv.WorkerKilledError):
            run(envs, 1)
    envs.reset()
    assert envs.get_attr("obs_rms")[0].count > 24 and envs.get_attr("episodes")[0] >= 5


@pytest.mark.parametrize("deed", [segfault, be_killed])
@pytest.mark.parametrize("num_workers", [None, 1])
def test_the_interrupted_step_is_tried_once_more(make, caplog, deed, num_workers, source):
    envs = make_from(source, make, counters(step3=deed), num_workers=num_workers)
    envs.reset(seed=0)
    assert_only_env_2_was_truncated(envs, run(envs, 2)[0], "its worker died again")
    assert [fault.recovery for fault in envs.faults] == ["truncated"] * 2
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2


@pytest.mark.parametrize(("deed", "deaths"), [(segfault, 2), (be_killed, 4)])
def test_a_replay_that_dies_is_given_up(make, deed, deaths):
    factories = counters(step=lambda: vecenv.is_replaying() and deed())
    envs = make_from("repeat", make, factories, num_workers=2)
    envs.reset(seed=0)
    last = run(envs, 2)[0]
    kill_worker(envs, 2)
    assert_only_env_2_was_truncated(envs, last, "died again in the replay")
    assert [fault.phase for fault in envs.faults] == ["idle"] + ["replay"] * (deaths - 1)


@pytest.mark.parametrize(
    ("base", "outcome"),
    [(Counter, "Only its wrappers keep their state"), (Tally, "Its checkpoint was given up too")],
)
def test_a_checkpoint_that_kills_is_given_up(make, base, outcome):
    class Poisoned(base):
        def vecenv_save(self):
            return None

        def vecenv_restore(self, state):
            segfault()

    def factory():
        return Poisoned() if base is Counter else Poisoned(Counter())

    envs = make_from("checkpoint", make, [Counter, Counter, factory, Counter])
    last, _ = envs.reset(seed=0)
    kill_worker(envs, 2)
    assert_only_env_2_was_truncated(envs, last, "died again in the replay")
    assert outcome in str(envs.faults[-1])


@pytest.mark.parametrize("num_workers", [None, 1])
def test_state_that_keeps_leading_to_a_crash_is_given_up(make, num_workers):
    def factory():
        env = Counter(5, step2=lambda: env.resets > 3 and segfault())
        return Tally(env)

    envs = make([lambda: Tally(Counter()), factory], num_workers=num_workers)
    envs.reset()
    finished = sum(run(envs, 1)[2][1] for _ in range(40))
    assert len(envs.faults) == 4 and finished == 5 and envs.get_attr("episodes")[1] >= 6


def test_an_env_that_a_partial_restore_breaks_is_built_again(make):
    class Logger(Counter):
        def __init__(self):
            super().__init__(2)
            self.log, self.count = [], 0

        def step(self, action):
            self.log.append(bytes([self.count]) * (3 << 20))
            self.count += self.log[self.count][0] == self.count
            return super().step(action)

    envs = make(threaded(lambda: Tally(Logger())), 1, replay_bytes=200)
    envs.reset()
    run(envs, 4)
    assert "IndexError" in str(kill_worker(envs, 0))
    assert run(envs, 6)[2][0] and envs.get_attr("episodes")[0] >= 2
    assert len(envs.faults) == 2 and "was built again" in str(envs.faults[1])


def test_an_error_in_a_replayed_envs_next_reset_costs_it_no_state(make, source):
    envs = make_from(source, make, Counter, 1)
    envs.reset()
    assert kill_worker(envs, 0).recovery == "replayed"
    with pytest.raises(gymnasium.error.Error, match="Seed"):
        envs.reset(seed=-1)
    envs.reset()
    assert envs.get_attr("resets") == (2,)


def test_one_bad_action_costs_a_replayed_env_no_state(make, source):
    class Strict(Counter):
        def step(self, action):
            return super().step([0, 1][action])

    envs = make_from(source, make, Strict, 1)
    envs.reset()
    assert kill_worker(envs, 0).recovery == "replayed"
    with pytest.raises(IndexError):
        envs.step([2])
    envs.reset()
    assert envs.get_attr("resets") == (2,)


def test_closing_does_not_wait_for_a_replay(make):
    replayed, closed = Dial("replayed"), Dial("closed")

    def step():
        if vecenv.is_replaying():
            replayed.add()
            time.sleep(0.2)

    envs = make(threaded(lambda: Counter(1000, step=step, close=closed.add)), 1)
    envs.reset()
    run(envs, 200)
    os.kill(envs.worker_pids[0], 9)
    wait_until(lambda: envs.faults and replayed.get())
    envs.close()
    # An env that is behind its predecessor would write stale files if it were closed.
    assert replayed.get() < 200 and closed.get() == 0


def test_a_call_that_kills_twice_raises(make):
    envs = make(counters(poke=segfault), num_workers=2)
    last, _ = envs.reset(seed=0)
    with pytest.raises(vecenv.WorkerCrashError) as caught:
        envs.call("poke")
    assert ("crash_dir" in str(caught.value)) != isinstance(envs, vecenv.RemoteVectorEnv)
    assert_only_env_2_was_truncated(envs, last, "died again")


def test_a_call_raises_if_its_env_turns_out_to_differ(make):
    envs = make(lambda: Noisy("reward"), 1)
    envs.reset()
    run(envs, 3)
    os.kill(envs.worker_pids[0], 9)
    with pytest.raises(vecenv.WorkerKilledError, match="another reward"):
        envs.get_attr("resets")


def test_a_finished_episode_outlives_a_death_in_its_reset_and_a_failed_replay(make):
    def factory():
        env = Noisy("reward")
        env.hooks = {"reset2": once("died", be_killed)}
        return env

    envs = make(factory, 1, autoreset_mode="SameStep")
    envs.reset()
    _, rewards, terminated, truncated, infos = run(envs, 5)
    assert rewards[0] == 1 and terminated[0] and not truncated[0] and infos["final_obs"][0][1] == 5
    assert infos["fault"][0].truncated_env_ids == ()


@pytest.mark.parametrize(
    ("limit", "why"),
    [({"replay_bytes": "4KiB"}, "replay_bytes (4.0 KiB)"), ({"replay_seconds": 0.1}, "(0.1 s)")],
)
def test_an_episode_past_the_journals_limits(make, limit, why):
    envs = make(threaded(lambda: Counter(10**6, step=lambda: time.sleep(0.001))), 1, **limit)
    envs.reset()
    run(envs, 200)
    fault = kill_worker(envs, 0)
    assert fault.recovery == "truncated" and why in str(fault)
    run(envs, 3)
    assert kill_worker(envs, 0).recovery == "replayed"


def test_many_short_episodes_stay_within_a_small_journal(make):
    envs = make(threaded(lambda: Counter(5)), 8, num_workers=1, replay_bytes="8KiB")
    envs.reset()
    run(envs, 3000)
    assert kill_worker(envs, 0).recovery == "replayed"


def test_an_env_that_opts_out_is_never_run_again(make):
    class Robot(Counter):
        vecenv_replay = False

        def _run_hook(self, name):
            assert not vecenv.is_replaying() or os._exit(7)

    factories = [Counter, Counter, lambda: Tally(Robot()), Counter]
    envs = make(factories, num_workers=1, replay_bytes=SMALL_JOURNAL)
    envs.reset()
    envs.call("poke")
    outgrow_journal(envs)
    envs.reset()
    last = run(envs, 3)[0]
    kill_worker(envs, 2)
    assert_only_env_2_was_truncated(envs, last, "env 2 does not allow replay")
    assert len(envs.faults) == 1 and envs.get_attr("resets")[2] == 2


test_over_the_network = over_the_network(
    case(test_one_pixel_of_one_frame_is_a_difference),
    case(test_a_finished_episode_outlives_a_death_in_its_reset_and_a_failed_replay),
    case(test_a_call_that_kills_twice_raises),
)
