"""`vecenv top`. Other pools may run on this machine, so the tests name their own."""

import contextlib
import ctypes
import fcntl
import gc
import io
import json
import multiprocessing
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
import time
import types
from pathlib import Path

import numpy as np
import psutil
import pytest
from rich.console import Console

import vecenv
from support import (
    ZEROS,
    Counter,
    block_until,
    kill_worker,
    start_script,
    wait_until,
)
from support.manual import expanded
from support.servers import NATIVE
from vecenv._cli.top import pools as _top_pools
from vecenv._cli.top.pools import PoolFinder
from vecenv._cli.top.view import View
from vecenv._common import bridge
from vecenv._learner import bottleneck, stats

TOP = [sys.executable, "-m", "vecenv", "top", "--interval", "0.05"]
NOBODY = 65534


def top(*arguments, **variables):
    command = [*TOP, *map(str, arguments)]
    return subprocess.check_output(command, env=os.environ | variables, text=True, timeout=60)


def view_of(finder, width=80, height=24):
    view = View(Console(file=io.StringIO(), width=width, height=height))
    view.pools = finder.read()
    return view


def supervisor_of(envs):
    return psutil.Process(envs.worker_pids[0]).ppid()


def test_json_has_the_documented_keys(make):
    envs = make(Counter, num_workers=2)
    envs.reset()
    envs.step(ZEROS)
    fault = kill_worker(envs, 3)
    [pool] = json.loads(top("--once", "--json", os.getpid()))
    assert (pool["pid"], pool["command"]) == (os.getpid(), psutil.Process().cmdline())
    assert (pool["role"], pool["steps"], pool["recent_steps_per_second"]) == ("local", 4, 0)
    assert [own["pid"] for own in pool["workers"]] == envs.worker_pids[::2]
    assert [own["env_ids"] for own in pool["workers"]] == [[0, 1], [2, 3]]
    assert pool["private_bytes"] > 0 and pool["gpu_bytes"] is None and pool["env"] is None
    [seen] = pool["recent_faults"]
    assert (seen["error"], seen["pid"], seen["signal"]) == ("WorkerKilledError", fault.pid, 9)
    documented = {
        *re.findall(r"`(\w+)`", expanded("commands.md")),
        *re.findall(r"(\w+): ", stats.Stats.__doc__ + stats.WorkerStats.__doc__),
    }
    assert {*pool, *seen, *pool["workers"][0]} <= documented


def test_no_pool_is_an_empty_list():
    assert top("--once", "--json", os.getpid()) == "[]\n"


def test_a_closed_output_is_named():
    done = subprocess.run(TOP, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr) == (1, "vecenv: standard output is closed\n")


def test_a_pipe_gets_plain_text_once(make):
    make(Counter).reset()
    output = top(os.getpid(), FORCE_COLOR="1", PYTHONIOENCODING="ascii")
    assert output.count("WORKER ") == 1 and "4 fine" in output
    assert "\x1b" not in output and "?" not in output.partition("Steps/s")[2]


def test_pools_come_and_go(make):
    finder = PoolFinder(os.getpid())
    first = make(Counter, 2)
    assert [len(own.workers) for own in finder.read()] == [2]
    second = make(Counter, 3)
    view = view_of(finder)
    view.switch(1)
    assert "Pool 2 of 2" in view.screen().plain
    first.close()
    view.pools = finder.read()
    assert "Pool 1 of 1" in view.screen().plain and "3 fine" in view.screen().plain
    second.close()
    assert not view.pools[0].read() and finder.read() == []


def test_nothing_of_a_pool_is_held_between_readings(make):
    """Or a `vecenv top` that is suspended would keep a finished pool's memory."""

    def holdings():
        maps = Path("/proc/self/maps").read_text()
        return maps.count("memfd:vecenv"), psutil.Process().num_fds()

    make(Counter)
    gc.collect()
    before, pools = holdings(), PoolFinder(os.getpid()).read()
    assert pools[0].stats and holdings() == before


def test_a_stuck_learner_and_then_a_stopped_one(monkeypatch):
    monkeypatch.setattr(bottleneck, "_STUCK_SECONDS", 0.2)
    script = """
        import support, vecenv
        envs = vecenv.AsyncVectorEnv(support.counters(step=lambda: support.block_until("go")))
        envs.reset()
        envs.step(support.ZEROS)
    """
    with start_script(script) as learner:
        try:
            wait_until(Path("blocked").exists)
            finder = PoolFinder(learner.pid)
            wait_until(lambda: "Worker 2 (env 2) has been" in view_of(finder).screen().plain)
            learner.send_signal(signal.SIGSTOP)
            wait_until(lambda: "The learner is stopped" in view_of(finder).screen().plain)
            assert finder.read()[0].workers[2].state == "step"
        finally:
            Path("go").touch()
            learner.send_signal(signal.SIGCONT)
    assert learner.returncode == 0


def test_a_client_and_its_server(serve, connect):
    server = serve()
    envs = connect(server, num_workers=2)
    envs.reset()
    envs.step(ZEROS)
    [client], [served] = PoolFinder(os.getpid()).read(), PoolFinder(server.process.pid).read()
    rows = [own.described() for own in (client, served)]
    assert [(own["role"], own["steps"]) for own in rows] == [("client", 4), ("served", 4)]
    assert rows[0]["private_bytes"] is None and rows[1]["private_bytes"] > 0
    assert "only on the servers" in view_of(PoolFinder(os.getpid())).screen().plain
    shown = view_of(PoolFinder(envs.worker_pids[0])).screen().plain
    assert f"Pool 1 of 1: {NATIVE} in vecenv-server --env" in shown


def test_the_verdict_forgets_what_is_older_than_its_window(make, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(_top_pools, "time", clock)
    envs, finder = make(Counter), PoolFinder(os.getpid())
    envs.reset()
    seen = {}
    for now in range(0, 50, 5):
        envs.step(ZEROS)
        [pool] = finder.read()
        seen[now] = pool.stats.steps // 4
    assert seen == {0: 1, 5: 2, 10: 2, 15: 3, 20: 4, 25: 5, 30: 6, 35: 6, 40: 6, 45: 6}
    assert list(pool.rates) == [4 / 5] * 9


def test_200_workers_at_80_by_24(closing):
    envs = closing(vecenv.make_vec(NATIVE, 200, num_workers=200))
    envs.reset()
    kill_worker(envs, 137, signal.SIGSEGV)
    envs.step(np.zeros(200, np.int64))
    finder = PoolFinder(os.getpid())
    view = view_of(finder)
    lines = view.screen().plain.split("\n")
    assert len(lines) == 24 and {len(line) for line in lines} == {80}
    marks = "".join(line[9:] for line in lines if re.fullmatch(r" +\d+ [.FSM ]+", line))
    marks = marks.replace(" ", "")
    assert len(marks) == 200 and marks.index("F") == 137
    assert any("WorkerCrashError: worker 137 while idle, SIGSEGV" in line for line in lines)
    heading = next(index for index, line in enumerate(lines) if line.startswith("WORKER"))
    assert lines[heading + 1].split()[:3] == ["F", "137", str(envs.worker_pids[137])]
    view.reorder()
    view.scroll(1000)
    assert view.screen().plain.split("\n")[-2].split()[0] == "199"
    for width, height in ((1, 1), (30, 8), (200, 60)):
        lines = view_of(finder, width, height).screen().plain.split("\n")
        assert len(lines) == height and {len(line) for line in lines} == {width}


@pytest.mark.long
def test_slow_leaking_and_stuck_workers_are_marked(make, monkeypatch):
    monkeypatch.setattr("vecenv._cli.top.view._LONG_SECONDS", 0.2)
    kept = []
    hooks = [{}, {}, {}, {"poke": lambda: kept.append(b"x" * (1 << 18))}]
    hooks += [{"step": lambda: time.sleep(0.02)}, {}]
    envs = make([lambda own=own: Counter(10_000, **own) for own in hooks])
    finder = PoolFinder(os.getpid())
    envs.reset()

    def shows(pattern):
        return re.search(pattern, view_of(finder).screen().plain)

    def both_are_marked():
        envs.step([0] * 6)
        envs.call("poke")
        return shows(r"\nS +4 ") and shows(r"\nM +3 ")

    assert wait_until(both_are_marked, 20)
    envs.set_attr("hooks", [{}] * 5 + [{"poke": lambda: block_until("go")}])
    envs.call_async("poke")
    assert wait_until(lambda: shows(r"RESTART *\n! +5 +\d+ call"), 20)
    Path("go").touch()
    envs.call_wait()


def test_text_from_other_processes_stays_plain(make):
    make(Counter)
    view = view_of(PoolFinder(os.getpid()), 200)
    view.pools[0].command = ["python", "[/x][red]:smile:", "\x1b]0;a\x07\n\x9b\u202e"]
    view.pools[0].counters["env"] = b"\x1b[2J\xff"
    lines = view.screen().plain.split("\n")
    assert all(line.isprintable() for line in lines) and len(lines) == 24
    assert "\\x1b[2J\ufffd in python [/x][red]:smile: \\x1b]0;a\\x07\\n\\x9b\\u202e" in lines[2]


def test_a_pool_of_another_release_is_mentioned(make):
    supervisor = supervisor_of(make(Counter))
    [segment] = [
        own for own in Path(f"/proc/{supervisor}/fd").iterdir() if "vecenv " in os.readlink(own)
    ]
    with open(segment, "r+b") as file:
        file.write(b"99.0.0\0")
    view = view_of(PoolFinder(os.getpid()))
    assert "It runs vecenv 99.0.0" in view.screen().plain
    pool = view.pools[0].described()
    assert (pool["release"], pool["steps"], pool["workers"]) == ("99.0.0", None, None)


def become_nobody():
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    # Else the change of user alone would hide it, and from its own user too.
    PR_SET_DUMPABLE = 4
    assert ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0) == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
def test_another_users_pools_stay_closed_even_to_root(make):
    def sees(supervisor):
        is_listed = any(own.supervisor == supervisor for own in PoolFinder().read())
        return [is_listed, bridge.open_stats_reader(supervisor) is not None]

    def as_nobody():
        become_nobody()
        with contextlib.closing(vecenv.AsyncVectorEnv([Counter], context="fork")) as envs:
            theirs.send([supervisor_of(envs), sees(supervisor_of(envs)), sees(roots)])
            theirs.recv()

    roots = supervisor_of(make(Counter))
    assert sees(roots) == [True, True]
    ours, theirs = multiprocessing.Pipe()
    other = multiprocessing.get_context("fork").Process(target=as_nobody)
    other.start()
    theirs.close()
    nobodys, its_own, others = ours.recv()
    from_root = sees(nobodys)
    ours.send("done")
    other.join()
    assert its_own == [True, True] and others == from_root == [False, False]


class Terminal:
    def __init__(self):
        self.screen, self.device = pty.openpty()
        self.resize(24)
        self.modes = termios.tcgetattr(self.device)
        self.process = subprocess.Popen(
            [*TOP, str(os.getpid())],
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.device),
            env={"TERM": "xterm", "LANG": "C.UTF-8"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def resize(self, rows):
        fcntl.ioctl(self.screen, termios.TIOCSWINSZ, struct.pack("4H", rows, 80, 0, 0))

    def expect(self, wanted, typed=b""):
        os.write(self.screen, typed)
        shown = bytearray()

        def has_come():
            while select.select([self.screen], [], [], 0)[0] and wanted not in shown:
                shown.extend(os.read(self.screen, 1 << 16))
            return wanted in shown

        wait_until(has_come)

    def assert_restored(self, code, typed=b""):
        self.expect(b"\x1b[?1049l\x1b[?25h", typed)
        assert self.process.wait(60) == code
        assert termios.tcgetattr(self.screen) == self.modes


@pytest.fixture
def terminal():
    own = Terminal()
    yield own
    own.process.kill()
    own.process.wait()
    os.close(own.screen)
    os.close(own.device)


def test_keys_in_a_terminal(terminal, closing):
    terminal.expect(b"is part of no pool")
    assert termios.tcgetattr(terminal.screen) != terminal.modes
    closing(vecenv.make_vec(NATIVE, 30, num_workers=30))
    terminal.expect(b"30 fine")
    terminal.expect(b"| 3-", b"\x1b[Bj")
    terminal.expect(b"-30 of 30", b"\x1bOF")
    terminal.resize(60)
    terminal.expect(b"| 1-30 of 30, by index", b"s")
    closing(vecenv.make_vec(NATIVE, 1))
    terminal.expect(b"Pool 1 of 2")
    terminal.expect(b"Pool 2 of 2", b"\t")
    terminal.assert_restored(0, b"q")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_a_signal_restores_the_terminal(terminal, number, code):
    terminal.expect(b"q quit")
    terminal.process.send_signal(number)
    terminal.assert_restored(code)
