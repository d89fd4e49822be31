"""A Rollout that is opened again, and its state."""

import functools
import itertools
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from support import ZEROS, Counter, assert_identical, start_script

STEPS = 4
# Three windows. A job saves after each clear, and here and there.
PLAN = "reset step save step reset step step clear save step step save step step clear save step"
PLAN = PLAN.split()


def new_envs(mode="NextStep", num_envs=4):
    factories = [lambda n=n: Counter(n) for n in (1, 2, 3, 99)][:num_envs]
    return gymnasium.vector.SyncVectorEnv(factories, autoreset_mode=mode)


def new_rollout(envs=None, steps=STEPS, **options):
    options = {"extras": {"value": np.int32}, "directory": "run", "resume": True, **options}
    return vecenv.Rollout(envs or new_envs(), steps, **options)


def advance(rollout, steps=1, value=0):
    for _ in range(steps):
        rollout.step(ZEROS, value=ZEROS + value)
    return rollout


def begun(steps=2, **options):
    rollout = new_rollout(**options)
    rollout.reset(seed=0)
    return advance(rollout, steps)


def recorded(rollout):
    """A copy, with the latest observations last."""
    names = ("observations", "actions", "rewards", "terminated", "truncated", "skip")
    columns = [*(getattr(rollout, name) for name in names), rollout.extras["value"]]
    assert rollout.skip[len(rollout) :].all()
    rows = [column[: len(rollout)].copy() for column in columns]
    return [*rows, rollout.observations[len(rollout)].copy()]


def files():
    return {path.name: path.read_bytes() for path in Path("run").iterdir()}


def run_the_plan(folder, after_each=lambda rollout: None):
    """Goes on from the latest save. The envs are put back by making their calls again."""
    envs, saved = new_envs(), Path(f"{folder}.state")
    rollout = new_rollout(envs, directory=folder)
    done, state = pickle.loads(saved.read_bytes()) if saved.exists() else (0, None)
    for place, command in enumerate(PLAN[:done]):
        if command == "reset":
            envs.reset(seed=place)
        elif command == "step":
            envs.step(ZEROS + place % 2)
    rollout.load_state_dict(state) if state else rollout.clear()
    for place, command in list(enumerate(PLAN))[done:]:
        if command == "reset":
            rollout.reset(seed=place)
        elif command == "step":
            rollout.step(ZEROS + place % 2, value=ZEROS + place)
        elif command == "clear":
            rollout.clear()
        else:
            Path("new").write_bytes(pickle.dumps((place + 1, rollout.state_dict())))
            os.replace("new", saved)
        after_each(rollout)


def is_killed_at_line(count, work):
    """Runs `work` in a fork, which gets SIGKILL before that many of the rollout's lines are run."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.endswith(("/rollout.py", "/rollout_directory.py")):
            return None
        if event == "line" and next(lines) == count:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace

    if (pid := os.fork()) == 0:
        try:
            sys.settrace(trace)
            work()
            os._exit(0)
        finally:
            os._exit(1)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code != 0


def is_whole(found, expected):
    """The latest observations matter only to episodes that go on, which a reset ends first."""
    if len(found[0]) != len(expected[0]):
        return False
    if len(found[0]) == 0:
        return True
    has_ended = found[3][-1] | found[4][-1]
    truncated = expected[4].copy()
    truncated[-1] |= found[4][-1]
    pairs = zip(found[:-1], [*expected[:4], truncated, *expected[5:-1]])
    is_latest = (found[-1] == expected[-1]).all(axis=1)
    return all(np.array_equal(*pair) for pair in pairs) and (is_latest | has_ended).all()


@pytest.mark.parametrize(
    "first", [1, *(pytest.param(line, marks=pytest.mark.long) for line in range(2, 24))]
)
def test_after_a_kill_at_any_line_it_is_whole_and_goes_on_as_if_undisturbed(first, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # slow, and a kill does not need it
    moments = [recorded(new_rollout(directory="empty"))]
    run_the_plan("calm", lambda rollout: moments.append(recorded(rollout)))
    lengths = set()
    for count in itertools.count(first, 23):
        folder = f"run{count}"

        def work(folder=folder):
            with open(f"{folder}.done", "ab", buffering=0) as log:
                run_the_plan(folder, lambda _: log.write(b"."))

        if not is_killed_at_line(count, work):
            break
        done, found = os.path.getsize(f"{folder}.done"), recorded(new_rollout(directory=folder))
        assert any(is_whole(found, moment) for moment in moments[done : done + 2]), count
        lengths.add(len(found[0]))
        again = []
        run_the_plan(folder, lambda rollout, again=again: again.append(recorded(rollout)))
        assert_identical(again, moments[len(moments) - len(again) :])
    assert lengths >= set(range(STEPS))  # it is full for fewer lines than the stride


@pytest.mark.parametrize("since", ["reset", "clear"])
def test_a_kill_while_a_state_is_loaded_loses_nothing(since):
    for count in itertools.count(1):
        rollout = begun(directory=f"run{count}")
        state, expected = rollout.state_dict(), recorded(rollout)
        rollout.reset(seed=1)
        advance(rollout, 2)
        if since == "clear":
            rollout.clear()
        before = recorded(rollout)
        was_killed = is_killed_at_line(count, functools.partial(rollout.load_state_dict, state))
        del rollout
        rollout = new_rollout(directory=f"run{count}")
        assert is_whole(recorded(rollout), before) or is_whole(recorded(rollout), expected)
        rollout.load_state_dict(state)
        assert_identical(recorded(rollout), expected)
        if not was_killed:
            break
    assert count > 10


def test_after_kills_at_random_moments_each_step_that_it_counts_is_whole():
    """Its observations are large, so that many kills come in the middle of a row."""
    space = spaces.Box(0, 255, (1 << 18,), np.uint8)

    class Painter(gymnasium.Env):
        observation_space, action_space = space, spaces.Discrete(200)

        def reset(self, *, seed=None, options=None):
            return np.full(space.shape, 255, np.uint8), {}

        def step(self, action):
            return np.full(space.shape, action, np.uint8), action, False, False, {}

    envs, lengths = gymnasium.vector.SyncVectorEnv([Painter] * 2), set()
    for _ in range(40):
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                rollout = new_rollout(envs, 8)
                rollout.reset()
                os.write(writing, b".")
                for action in itertools.cycle(range(200)):
                    if rollout.is_full:
                        rollout.clear()
                    rollout.step(np.array([action] * 2), value=[action] * 2)
            finally:
                os._exit(1)
        os.close(writing)
        os.read(reading, 1), os.close(reading)
        time.sleep(random.uniform(0, 0.02))
        os.kill(pid, signal.SIGKILL)
        assert os.waitpid(pid, 0)[1] == signal.SIGKILL
        observations, actions, rewards, _, truncated, skip, values, latest = recorded(
            new_rollout(envs, 8)
        )
        following = np.concatenate([observations, [latest]])[1:]
        assert (actions == rewards).all() and (actions == values).all() and not skip.any()
        assert (following[~truncated] == actions[~truncated][:, None]).all()
        assert (observations == observations[..., :1]).all()
        lengths.add(len(actions))
    assert len(lengths) > 1


@pytest.mark.parametrize("directory", [None, "run"])
def test_a_state_keeps_the_pending_autoresets(mode, directory):
    envs, twin = new_envs(mode), begun(1, envs=new_envs(mode), directory="twin")
    options = {"envs": envs, "directory": directory, "resume": bool(directory)}
    state = pickle.dumps(begun(1, **options).state_dict())
    rollout = new_rollout(**options)
    rollout.load_state_dict(pickle.loads(state))
    for own in (rollout, twin):
        if mode == "Disabled":
            own.reset(seed=0, options={"reset_mask": np.array([True, False, False, False])})
        advance(own)
    assert_identical(recorded(rollout), recorded(twin))


@pytest.mark.parametrize("directory", [None, "run"])
def test_a_rollout_and_its_pool_go_on_together(make, directory):
    factories = [lambda n=n: Counter(n) for n in (1, 2, 3, 99)]
    options = {"directory": directory, "resume": bool(directory)}
    envs = make(factories)
    rollout = begun(2, envs=envs, **options)
    states = envs.state_dict(), rollout.state_dict()
    expected = recorded(advance(rollout, 2))
    del rollout

    envs = make(factories, num_workers=1)
    rollout = new_rollout(envs, **options)
    envs.load_state_dict(states[0])
    rollout.load_state_dict(states[1])
    assert_identical(recorded(advance(rollout, 2)), expected)
    rollout.clear()
    envs.load_state_dict(states[0])
    with pytest.raises(gymnasium.error.ResetNeeded):
        advance(rollout)


def test_a_state_whose_steps_are_gone_is_refused():
    def assert_refused(state):
        before = files(), len(rollout)
        with pytest.raises(ValueError, match="does not hold the steps"):
            rollout.load_state_dict(state)
        assert (files(), len(rollout)) == before

    rollout = begun(1)
    early, late = rollout.state_dict(), advance(rollout, 2).state_dict()
    assert_refused(begun(1, directory="other").state_dict())
    assert_refused(empty := begun(0, directory="empty").state_dict())
    stale = rollout.minibatches()
    rollout.load_state_dict(early)
    assert_refused(late)
    with pytest.raises(RuntimeError, match="cleared"):
        next(stale)
    rollout.clear()
    advance(rollout)
    assert_refused(early)
    new_rollout(directory="on another machine").load_state_dict(empty)


def test_a_damaged_newer_or_foreign_state_is_refused():
    rollout = begun()
    state = rollout.state_dict()
    before = len(advance(rollout)), files()
    for wrong, message in [
        (None, "is not what"),
        ({"format": 1}, "is not what"),
        ({**state, "rollout_format": 2}, "newer vecenv"),
        ({**state, "length": 1}, "damaged"),
        ({**state, "data": state["data"][:-1]}, "damaged"),
        ({**state, "data": None}, "damaged"),
        (begun(directory=None, resume=False).state_dict(), "only one of the two"),
        (begun(directory="other", envs=new_envs("SameStep")).state_dict(), "autoreset mode"),
    ]:
        with pytest.raises(ValueError, match=message):
            rollout.load_state_dict(wrong)
    assert (len(rollout), files()) == before


def edit(name, change):
    return lambda: Path("run", name).write_bytes(change(Path("run", name).read_bytes()))


def with_other_bounds():
    envs = new_envs()
    envs.single_action_space = spaces.Discrete(77)
    return {"envs": envs}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"steps": 5}, r"observations.npy is .* shape \(5, 4, .*shape \(6, 4, "),
        (lambda: {"envs": new_envs(num_envs=3)}, r"shape \(5, 3, "),
        (lambda: {"extras": {"value": np.float32}}, "value.npy is int32 .* need float32"),
        (lambda: {"extras": {}}, "only one of the two has 'value.npy'"),
        (with_other_bounds, "other types or bounds"),
        (edit("rollout.json", lambda old: old.replace(b'"format": 1', b'"format": 2')), "newer"),
        (edit("rollout.json", lambda old: old[:-9]), "rollout.json is damaged"),
        (edit("rollout.json", lambda old: b"[]"), "rollout.json is damaged"),
        (edit("rewards.npy", lambda old: old[:-1]), "rewards.npy is damaged or cut short"),
        (edit("rewards.npy", lambda old: b""), "rewards.npy is damaged"),
        (edit("rewards.npy", lambda old: old.replace(b"}", b"(")), "rewards.npy is damaged"),
        (edit("rollout.progress.npy", lambda old: old[:128] + b"c" + old[129:]), "99 of 4 steps"),
        (lambda: os.remove("run/skip.npy"), "skip.npy is missing"),
    ],
)
def test_other_or_damaged_files_are_refused_and_left_alone(change, message):
    begun()
    options = change()
    before = files()
    for _ in range(2):  # the first error's traceback must not hold the lock
        with pytest.raises(ValueError, match=message) as kept:  # noqa: F841
            new_rollout(**options if isinstance(options, dict) else {})
    assert files() == before


def test_an_index_that_an_editor_saved_still_reads():
    begun()
    index = json.loads(Path("run/rollout.json").read_text())
    text = json.dumps(index, indent=4, sort_keys=True).replace("\n", "\r\n")
    Path("run/rollout.json").write_text(text, "utf-8-sig")
    assert len(new_rollout()) == 2


def test_data_is_never_overwritten_unasked():
    begun()
    before = files()
    with pytest.raises(FileExistsError, match="resume=True"):
        new_rollout(resume=False)
    os.rename("run/rollout.json", "index")
    with pytest.raises(FileExistsError, match="overwrites no file"):
        new_rollout()
    os.rename("index", "run/rollout.json")
    assert files() == before
    with pytest.raises(ValueError, match="needs the `directory`"):
        new_rollout(directory=None)


def test_a_second_writer_is_refused_until_the_first_is_dead_though_its_fork_lives():
    source = """
        import os, sys, vecenv
        from support import ZEROS, Counter
        rollout = vecenv.Rollout(vecenv.AsyncVectorEnv([Counter] * 4), 4, directory="run")
        rollout.reset(), rollout.step(ZEROS)
        if os.fork() == 0:
            print(flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    with start_script(source, stdin=subprocess.PIPE) as learner:
        learner.stdout.readline()
        before = files()
        with pytest.raises(BlockingIOError, match="Another Rollout"):
            new_rollout(extras={})
        assert files() == before
        learner.kill(), learner.wait()
        rollout = new_rollout(extras={})
        assert len(rollout) == 1
    with pytest.raises(BlockingIOError, match="in this process"):
        new_rollout(extras={})
    del rollout
    assert len(new_rollout(extras={})) == 1
