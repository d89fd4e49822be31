"""`breakpoint()` in an env gives a prompt on the learner's terminal."""

import contextlib
import io
import os
import pty
import re
import select
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

import vecenv
from support import (
    TESTS,
    ZEROS,
    counters,
    is_gone,
    kill_worker,
    make_from,
    run,
    threaded,
    wait_until,
)

PROLOGUE = """
import fcntl, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
import pdb, gymnasium, vecenv
from pdb import set_trace

class Maze(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(100)
    def __init__(self, name, stop=None):
        self.name, self.stop = name, stop
    def reset(self, *, seed=None, options=None):
        return 0, {}
    def step(self, action):
        reward = 1.0
        if action == 1:
            breakpoint()
        elif action == 2:
            pdb.set_trace()
        elif action == 3:
            set_trace()
        reward += 1
        return 0, reward, False, False, {}

def make(**options):
    envs = vecenv.AsyncVectorEnv([lambda n=n: Maze(n) for n in "abc"], **options)
    envs.reset()
    return envs
"""


class Terminal:
    def __init__(self, descriptor):
        self.descriptor, self.unread = descriptor, ""

    def expect(self, pattern):
        """Returns all that is shown, up to the pattern's end."""
        while not (found := re.search(pattern, self.unread)):
            assert select.select([self.descriptor], [], [], 100)[0], self.unread
            try:
                self.unread += os.read(self.descriptor, 4096).decode()
            except OSError:
                pytest.fail(f"It ended before {pattern!r}: {self.unread}")
        shown, self.unread = self.unread[: found.end()], self.unread[found.end() :]
        return shown

    def prompt(self):
        return self.expect(r"\(Pdb\) ")

    def press(self, keys):
        os.write(self.descriptor, keys.encode())

    def ask(self, command):
        self.press(command + "\n")
        return self.prompt()


@contextlib.contextmanager
def on_a_terminal(source):
    Path("script.py").write_text(PROLOGUE + textwrap.dedent(source))
    ours, theirs = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = {**os.environ, "PYTHONPATH": str(TESTS), "TERM": "dumb"}
    command = [sys.executable, "script.py"]
    with subprocess.Popen(command, env=environment, start_new_session=True, **streams) as process:
        os.close(theirs)
        try:
            yield Terminal(ours)
            assert process.wait(100) == 0
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.parametrize("num_workers", [None, 1])
def test_envs_that_stop_take_turns(context, num_workers):
    with on_a_terminal(f"""
        envs = make(context="{context}", num_workers={num_workers})
        print("got", envs.step([1, 2, 3])[1].tolist(), envs.faults)
    """) as terminal:
        for _ in range(3):
            env = int(re.search(r"env (\d) \(pid \d+\) has stopped", terminal.prompt())[1])
            assert "has stopped" not in terminal.ask("next")
            assert f"'{'abc'[env] * 2}'" in terminal.ask("p self.name * 2")
            stack = terminal.ask("where")
            assert "reward += 1" in stack or "return 0, reward" in stack
            assert "run_worker" not in stack and "<module>" not in stack
            terminal.ask(f"!reward = {10 * env}")
            terminal.press("continue\n")
        rewards = r"\[(0|1)\.0, 1\1\.0, 2\1\.0\]"  # `next` may or may not have passed the addition
        terminal.expect(rf"got {rewards} \[\]")


def test_stepping_off_the_end_and_stopping_again():
    with on_a_terminal("""
        envs = make(context="fork", num_workers=1)
        for actions in ([1, 0, 0], [1, 0, 0], [0, 0, 0]):
            print("got", envs.step(actions)[1].tolist())
    """) as terminal:
        terminal.prompt()
        assert "--Return--" in terminal.ask("return")
        assert "got [2.0, 2.0, 2.0]" in terminal.ask("step")
        line = PROLOGUE.splitlines().index("        return 0, reward, False, False, {}") + 1
        terminal.ask(f"break {line}, self.name == 'c'")
        assert "env 2 " in terminal.ask("continue")
        assert "env 2 " in terminal.ask("continue")
        terminal.press("continue\n")
        terminal.expect("got")


def test_ctrl_c_a_death_and_quitting():
    with on_a_terminal("""
        import bdb
        envs = make(context="fork")
        try:
            envs.step([0, 1, 0])
        except bdb.BdbQuit:
            print("it quit after", len(envs.faults), "fault")
    """) as terminal:
        pid = int(re.search(r"pid (\d+)", terminal.prompt())[1])
        # readline loses a signal that comes before it waits for a key.
        learner = psutil.Process(pid).parent().parent()
        wait_until(lambda: learner.status() == psutil.STATUS_SLEEPING)
        terminal.press("\x03")
        terminal.expect("KeyboardInterrupt")
        terminal.prompt()
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: is_gone(pid))
        assert "env 1 " in terminal.ask("p 1")  # the step is tried again
        terminal.press("quit\n")
        terminal.expect("it quit after 1 fault")


class Person(io.StringIO):
    """Types `continue` at each prompt, after so many seconds."""

    def __init__(self, seconds=0.0):
        super().__init__()
        self.seconds, self.prompts = seconds, 0

    def readline(self, size=-1):
        self.prompts += 1
        time.sleep(self.seconds)
        return "continue\n"


def stop():
    breakpoint()


@pytest.mark.parametrize("kind", ["deadlines", "signs of a hang"])
def test_every_clock_waits(make, monkeypatch, caplog, kind):
    limit = 2
    names = {
        "deadlines": ("start_timeout", "reset_timeout", "step_timeout"),
        "signs of a hang": ("idle_timeout", "heartbeat_timeout", "stall_warning"),
    }[kind]
    monkeypatch.setattr(sys, "stdin", person := Person(limit + 0.5))
    hooks = dict.fromkeys(("start", "reset", "step") if kind == "deadlines" else ("step",), stop)
    factory = threaded(counters(0, **hooks)[0])
    envs = make([factory], replay_seconds=limit, **dict.fromkeys(names, limit))
    envs.reset()
    envs.step_async(ZEROS[:1])
    assert envs.step_wait(timeout=limit)[1].all()
    assert person.prompts == len(hooks) and envs.faults == [] and caplog.records == []
    # Nor does the person's time count as work that a replay would have to repeat.
    assert kind == "deadlines" or kill_worker(envs, 0).recovery == "replayed"


def test_a_breakpoint_in_close(make, monkeypatch):
    monkeypatch.setattr(sys, "stdin", person := Person())
    make(counters(close=lambda: stop() or Path("closed").touch())).close()
    assert person.prompts == 1 and Path("closed").exists()


def test_a_replay_does_not_stop(make, monkeypatch, source):
    monkeypatch.setattr(sys, "stdin", person := Person())
    envs = make_from(source, make, counters(0, start=stop, step2=stop)[:1])
    envs.reset(seed=0)
    run(envs, 3)
    assert kill_worker(envs, 0).recovery == "replayed"
    assert run(envs, 1) == 1 and person.prompts == 2


def test_commands_from_a_pipe_and_then_none(make, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.StringIO("p 6 * 7\ncontinue\n"))
    envs = make(counters(step=stop))
    envs.reset()
    envs.step(ZEROS)
    assert "(Pdb) 42\n" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match=r"env 2 stopped at a breakpoint.*standard input"):
        envs.step(ZEROS)
    envs.reset()


def test_under_pytests_capture(make, request):
    if request.config.getoption("capture") == "no":
        pytest.skip("nothing is captured")
    with pytest.raises(RuntimeError, match="-s"):
        make(counters(reset=stop)).reset()


def test_under_a_server(serve, connect, monkeypatch):
    Path("stopping.py").write_text(
        "from support import Counter\ndef make():\n    return Counter(reset=lambda: breakpoint())\n"
    )
    with pytest.raises((RuntimeError, vecenv.VecEnvError), match="no terminal"):
        connect(serve("stopping:make")).reset()


def test_the_doctor_hides_its_output_and_so_does_not_wait():
    with on_a_terminal("""
        from vecenv._cli.doctor.capture import captured
        try:
            with captured():
                make(context="fork").step([1, 0, 0])
        except RuntimeError as error:
            print(error)
    """) as terminal:
        terminal.expect("env 0 stopped at a breakpoint")


def test_a_fork_at_the_prompt_does_not_keep_the_terminal(make, monkeypatch):
    fork = "!import os, signal; os.fork() or signal.pause()"
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{fork}\ncontinue\n"))
    envs = make(counters(poke=lambda: stop() or len(psutil.Process().children())))
    assert envs.call("poke")[2] == 1
    envs.close(terminate=True)
