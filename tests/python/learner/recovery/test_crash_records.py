"""Saving a crash that repeats, and `vecenv replay`."""

import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import vecenv
from support import ROOT, Counter, counters, run_script

STORED = ROOT / "tests/records"

# The crash needs a call, an attribute, the actions, and both generators to be as they were.
SCRIPT = """
    import ctypes, os, gymnasium, numpy as np, vecenv

    class Fragile(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1, (2,), np.float64)
        action_space = gymnasium.spaces.Discrete(5)

        def __init__(self):
            self.total, self.limit, self.is_armed = 0, None, False

        def arm(self):
            self.is_armed = True

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            return np.zeros(2), {{}}

        def step(self, action):
            self.total += int(action)
            if self.is_armed and self.total == self.limit and not vecenv.is_replaying():
                {deed}
            draws = np.array([self.np_random.random(), np.random.random()])
            return draws, 0, action == 3, False, {{}}

    envs = vecenv.AsyncVectorEnv([Fragile] * 4, num_workers=2, crash_dir="crashes/new", {options})
    envs.call("arm")
    envs.set_attr("limit", [-1, -1, -1, 24])
    envs.reset()
    try:
        for step in range(30):
            envs.step(np.full(4, step % 4 + 1) % 4 + np.array([0, 1, 1, 0]))
    except vecenv.WorkerError:
        pass
    print(*[fault.record for fault in envs.faults if fault.record][:1])
"""


def replay(*arguments, **options):
    command = [Path(sys.executable).with_name("vecenv"), "replay", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=100, **options)


def record_of(deed, options=""):
    path = run_script(SCRIPT.format(deed=deed, options=options)).strip()
    Path("script.py").unlink()
    return path


def test_a_segfault_is_reproduced(context):
    run = replay(record_of("ctypes.string_at(0)", f"context={context!r}"))
    assert run.returncode == -signal.SIGSEGV
    assert "crashed with SIGSEGV" in run.stderr and "in step" in run.stderr


def test_an_exception_can_be_debugged():
    path = record_of("raise FloatingPointError('blew up')", "restart_on=FloatingPointError")
    run = replay(path, "--pdb", input="p self.total + 1000\nq\n")
    assert run.returncode == 1 and "FloatingPointError: blew up" in run.stderr
    assert "1024" in run.stdout


def test_a_raised_fault_is_saved_at_once_and_may_not_repeat():
    path = record_of("os.path.exists('fixed') or os.abort()", "on_fault='raise'")
    assert replay(path).returncode == -signal.SIGABRT
    Path("fixed").touch()
    run = replay(path)
    assert run.returncode == 0 and "the crash did not repeat" in run.stderr


@pytest.fixture
def native_record(closing):
    options = {"failure": "abort", "fail_in": "reset", "fail_times": 2, "crash_dir": "."}
    envs = closing(vecenv.make_vec("native/Synthetic-v0", 2, **options))
    envs.reset(seed=0)
    first, second = envs.faults
    assert first.record is None and f"vecenv replay {second.record}" in str(second)
    return Path(second.record)


def test_a_native_crash_is_reproduced(native_record):
    assert replay(native_record).returncode == -signal.SIGABRT


@pytest.mark.long
def test_a_damaged_record_gets_a_clear_error(native_record):
    whole = native_record.read_bytes()
    flipped = bytearray(whole)
    flipped[-9] ^= 1
    for content, problem in [
        (b"", "is not a vecenv crash record"),
        (b"\x80\x04 some pickle" * 9, "is not a vecenv crash record"),
        (whole[:22], "cut short"),
        (whole[:-1], "cut short"),
        (whole[:28] + b"\xff" * 8 + whole[36:], "cut short"),
        (whole + b"\n", "do not match its checksum"),
        (flipped, "do not match its checksum"),
        (whole[:20] + b"\x03" + whole[21:], "has format version 3"),
    ]:
        Path("bad").write_bytes(content)
        run = replay("bad")
        assert run.returncode == 65 and run.stderr.count("\n") == 1 and problem in run.stderr
    assert "missing cannot be read: No such file" in replay("missing").stderr


@pytest.mark.parametrize("path", sorted(STORED.glob("*.vecenv")), ids=lambda path: path.name)
def test_records_of_every_released_version_still_reproduce(path):
    run = replay(path, env={**os.environ, "PYTHONPATH": str(STORED)})
    assert run.returncode == -signal.SIGABRT, run.stderr


def test_a_record_names_only_modules_that_will_not_move():
    script = """
        import contextlib, os, gymnasium, vecenv

        class Abort(gymnasium.Wrapper):
            def step(self, action):
                os.abort()

        class Mark:
            pass

        def old_env():
            env = gymnasium.make("CartPole-v1").unwrapped
            env.reset, env.step = env.observation_space.sample, lambda _: os.abort()
            return env

        for envs in (
            vecenv.make_vec("CartPole-v1", wrappers=[Abort], crash_dir="crashes"),
            vecenv.legacy.AsyncVectorEnv([old_env], crash_dir="crashes"),
        ):
            envs.set_attr("mark", Mark())
            envs.reset()
            with contextlib.suppress(vecenv.WorkerError):
                envs.step([0])
            envs.close()
    """
    run_script(script)
    records = b"".join(path.read_bytes() for path in Path("crashes").iterdir())
    assert set(re.findall(rb"vecenv\.[\w.]+", records)) == {b"vecenv._stored_names"}
    assert all(name in records for name in (b"make_one", b"OldGymEnv", b"find_original"))


def test_a_folder_that_is_gone_does_not_stop_the_run(make):
    envs = make(counters(step=lambda: signal.raise_signal(signal.SIGABRT)), crash_dir="crashes")
    Path("crashes").rmdir()
    envs.reset()
    fault = envs.step(np.zeros(4, np.int64))[4]["fault"][2]
    assert fault.record is None and "could not be saved in crash_dir: No such file" in str(fault)


def test_what_cannot_be_recorded_is_refused_at_once(make):
    lock = threading.Lock()
    with pytest.raises(TypeError, match="`crash_dir` needs factories that can be pickled"):
        make(lambda: Counter(lock=lock), crash_dir="crashes")
    with pytest.raises(ValueError, match="crash_dir needs replay"):
        make(Counter, crash_dir="crashes", replay=False)
