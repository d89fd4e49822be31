"""The world outside sees each thing once, whatever a replacement runs again."""

import ctypes
import multiprocessing
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import wave
from pathlib import Path

import numpy as np
import pytest

import vecenv
from support import (
    SOURCES,
    Dial,
    Levels,
    be_killed,
    coming_from,
    forever,
    kill_worker,
    once,
    run,
    run_script,
    start_thread,
    threaded,
    wait_until,
)
from support.hiding_places import EFFECTS, TO_FILES, rows_in

each_source = pytest.mark.parametrize("source", SOURCES)


def started(make, source, factory, **options):
    factory, own = coming_from(source, factory)
    envs = make(factory, 1, **own, **options)
    envs.reset(seed=0)
    return envs


class Writer(Levels):
    def __init__(self, effect, path="log"):
        write, self.close = EFFECTS[effect](path)
        super().__init__(effect=write)


def files():
    """The content, the inode and the time of each."""
    found = {path: path.stat() for path in Path().rglob("*") if path.is_file()}
    return {path: (path.read_bytes(), own.st_ino, own.st_mtime_ns) for path, own in found.items()}


def save_with_sqlite(env):
    database = sqlite3.connect("saved")
    database.executescript(f"drop table if exists t; create table t as select {env.total}")
    database.close()


def save_with_tarfile(env):
    with tarfile.open("saved", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo(str(env.total)))


def save_in_a_cleared_folder(env):
    shutil.rmtree("saved", ignore_errors=True)
    Path(f"saved/{env.total}").mkdir(parents=True)
    Path(f"saved/{env.total}/done").touch()


SAVERS = {
    "savetxt": lambda env: np.savetxt("saved", [env.total]),
    "sqlite": save_with_sqlite,
    "tarfile": save_with_tarfile,
    "cleared folder": save_in_a_cleared_folder,
    "shell": lambda env: os.system(f"echo {env.total} > new && mv new saved"),
    "truncate": lambda env: os.ftruncate(os.open("saved", os.O_WRONLY | os.O_CREAT), env.total),
}


@each_source
@pytest.mark.parametrize("saver", SAVERS)
def test_what_a_call_saved_is_untouched(make, source, saver):
    envs = started(make, source, Levels)
    for steps in (100, 118, 2):
        envs.call("run", SAVERS[saver])
        run(envs, steps)
    before = files()
    fault = kill_worker(envs, 0)
    run(envs, 10)
    assert files() == before and fault.recovery == "replayed"
    assert fault.exact or "call('run')" in fault.lost_state
    assert fault.exact or source != "standby"


@pytest.mark.parametrize("opened", [str, lambda path: os.open(path, os.O_RDONLY)])
def test_a_mode_that_was_set_later_stays(make, opened):
    def share():
        os.chmod(opened("private"), 0o666)

    Path("private").touch()
    envs = started(make, "repeat", lambda: Levels(effect=lambda row: row == 2 and share()))
    run(envs, 3)
    assert os.stat("private").st_mode & 0o777 == 0o666
    os.chmod("private", 0o600)
    assert kill_worker(envs, 0).exact and os.stat("private").st_mode & 0o777 == 0o600


@each_source
def test_a_call_that_wrote_is_not_run_again(make, source):
    def save(env):
        if os.path.exists("saved"):
            forever()
        Path("saved").write_text("once")

    envs = started(make, source, Levels)
    run(envs, 100)
    envs.call("run", save)
    fault = kill_worker(envs, 0)
    assert (fault.recovery, len(envs.faults)) == ("replayed", 1)
    assert fault.lost_state == (() if source == "standby" else ("call('run')",))


def test_a_call_that_blocks_in_a_replay_meets_a_deadline(make):
    envs = started(make, "repeat", Levels, step_timeout=1, reset_timeout=1)
    envs.call("run", lambda _: vecenv.is_replaying() and threading.Event().wait())
    assert kill_worker(envs, 0).recovery == "truncated"
    assert type(envs.faults[1]) is vecenv.WorkerTimeoutError and run(envs, 7) == 5


def test_a_replay_that_deadlocks_meets_the_idle_timeout(make):
    def effect(_):
        return vecenv.is_replaying() and threading.Event().wait()

    envs = started(make, "repeat", lambda: Levels(effect=effect), idle_timeout=1)
    run(envs, 2)
    assert kill_worker(envs, 0).recovery == "truncated" and "idle_timeout" in str(envs.faults[1])


@pytest.mark.mostly_long
@pytest.mark.parametrize("source", ["standby", "repeat"])
@pytest.mark.parametrize("effect", TO_FILES)
def test_each_row_is_there_once(make, source, effect):
    envs = started(make, source, lambda: Writer(effect))
    steps = 0
    # Enough for a buffer to be flushed, and a whole number of the shell's batches.
    for turn in (90, 2880, 54) if "buffered" in effect else (90, 24, 54):
        steps += run(envs, turn)
        fault = kill_worker(envs, 0)
        assert (fault.exact, fault.source) == (True, source), fault
    steps += run(envs, 42)
    envs.close()
    assert rows_in("log", effect) == list(range(1, steps + 1))
    assert not list(Path().glob(".*")) and not list(Path().glob("tmp*"))
    # A gzip file's header holds the time, so it may not be made just the same again.
    assert effect == "gzip" or not list(Path().glob("*kept*"))


@pytest.mark.parametrize("effect", ["a", "buffered a", "reopened", "stdio", "logging"])
def test_no_row_is_doubled_after_a_checkpoint(make, effect):
    envs = started(make, "checkpoint", lambda: Writer(effect))
    steps = run(envs, 3003)
    assert kill_worker(envs, 0).source == "checkpoint"
    steps += run(envs, 42)
    envs.close()
    rows = rows_in("log", effect)
    assert rows == sorted(set(rows)) and (len(rows) == steps or "buffered" in effect)


@pytest.mark.parametrize("effect", ["w", "gzip"])
def test_the_interrupted_step_writes_over_what_it_wrote(make, effect):
    def factory():
        env = Writer(effect)
        write, die = env.effect, once("died", be_killed)
        env.effect = lambda row: (write(row), row == 13 and die())
        return env

    envs = started(make, "standby", factory)
    steps = run(envs, 30)
    assert [fault.exact for fault in envs.faults] == [True]
    envs.close()
    assert rows_in("log", effect) == list(range(1, steps + 1))


def test_an_env_that_leaves_its_rows_out_of_a_replay(make):
    def factory():
        env = Writer("w")
        write = env.effect
        env.effect = lambda row: vecenv.is_replaying() or write(row)
        return env

    envs = started(make, "standby", factory)
    steps = run(envs, 20)
    assert kill_worker(envs, 0).exact
    steps += run(envs, 20)
    assert rows_in("log", "w") == list(range(1, steps + 1))


@pytest.mark.parametrize("options", [{"replay_bytes": 3000}, {"replay": False}])
@pytest.mark.parametrize("way", ["open", "unlink", "replace", "ftruncate", "rmtree", "shell"])
def test_what_a_factory_would_destroy_is_kept(make, way, options):
    def factory():
        if way == "rmtree":
            shutil.rmtree("out", ignore_errors=True)
        os.makedirs("out", exist_ok=True)
        Path("new").touch()
        {
            "open": lambda: open("out/log.csv", "w").close(),
            "unlink": lambda: Path("out/log.csv").unlink(missing_ok=True),
            "replace": lambda: os.replace("new", "out/log.csv"),
            "ftruncate": lambda: open("out/log.csv", "a").truncate(0),  # noqa: SIM115
            "shell": lambda: os.system(": > out/log.csv"),
        }.get(way, int)()
        start_thread()
        return Writer("a", "out/log.csv")

    envs = make(factory, 1, **options)
    envs.reset()
    steps = run(envs, 120)
    fault = kill_worker(envs, 0)
    kept = "out.kept-1" if way == "rmtree" else "out/log.kept-1.csv"
    assert os.path.abspath(kept) in str(fault)
    assert rows_in(f"{kept}/log.csv" if way == "rmtree" else kept, "a") == list(range(1, steps + 1))


def test_a_fault_that_is_raised_logs_where_a_file_is_kept(make, caplog):
    envs = make(threaded(lambda: Writer("w")), 1, on_fault="raise")
    envs.reset()
    run(envs, 3)
    os.kill(envs.worker_pids[0], 9)
    with pytest.raises(vecenv.WorkerKilledError):
        run(envs, 1)
    envs.reset()
    assert rows_in("log.kept-1", "w") == [1, 2, 3] and "log.kept-1" in caplog.text


class Recorder(Levels):
    """A file for each episode, whose header is written last."""

    episodes = 0

    def reset(self, **kwargs):
        self.close()
        self.episodes += 1
        self.sound = wave.open(f"{self.episodes}.wav", "wb")  # noqa: SIM115
        self.sound.setparams((1, 1, 8000, 0, "NONE", ""))
        return super().reset(**kwargs)

    def step(self, action):
        self.sound.writeframes(bytes([self.total % 256]) * 3000)
        return super().step(action)

    def close(self):
        if self.episodes:
            self.sound.close()


@pytest.mark.parametrize("source", ["standby", "repeat"])
def test_a_file_that_was_begun_in_the_replay_ends_up_whole(make, source):
    def record(folder, kills):
        os.mkdir(folder)
        envs = started(make, source, lambda: os.chdir(folder) or Recorder())
        for step in range(40):
            run(envs, 1)
            assert step not in kills or kill_worker(envs, 0).exact
        envs.close()
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    assert record("killed", (2, 8, 21, 29)) == record("calm", ())


@each_source
def test_a_scratch_file_can_be_read_back(make, source):
    def draw():
        with tempfile.TemporaryDirectory(dir=".") as folder:
            Path(folder, "scene").write_text("3")
            Path("scene").write_text(str(np.random.randint(1000)))
            return int(Path(folder, "scene").read_text()) + int(Path("scene").read_text())

    envs = started(make, source, lambda: Levels(draw))
    run(envs, 123)
    before = files()
    assert kill_worker(envs, 0).recovery == "replayed" and files() == before
    assert os.listdir() == ["scene"]


@each_source
def test_a_database_is_neither_doubled_nor_spoilt(make, source):
    envs = started(make, source, lambda: Writer("sqlite"))
    steps = run(envs, 123)
    kill_worker(envs, 0)
    steps += run(envs, 20)
    envs.close()
    assert len(rows_in("log", "sqlite")) == steps


@each_source
def test_shared_memory_and_prints_are_not_repeated(make, capfd, source):
    steps = multiprocessing.Value("q")

    def effect(row):
        with steps.get_lock():
            steps.value += 1
        os.write(1, b"%d\n" % row)

    envs = started(make, source, lambda: Levels(effect=effect))
    taken = run(envs, 123)
    assert kill_worker(envs, 0).recovery == "replayed"
    taken += run(envs, 10)
    assert steps.value == taken
    assert list(map(int, capfd.readouterr().out.split())) == list(range(1, taken + 1))


def test_buffered_prints_come_once():
    script = """
        import vecenv, support
        envs = vecenv.AsyncVectorEnv([lambda: support.Levels(effect=print)], context="fork")
        envs.reset()
        for _ in range(3):
            support.run(envs, 1800)
            assert support.kill_worker(envs, 0).exact
        envs.close()
    """
    assert list(map(int, run_script(script).split())) == list(range(1, 4501))


@pytest.fixture
def robot():
    """Its address, and a function that gives all that it was sent."""
    server = socket.create_server(("127.0.0.1", 0))

    def received():
        server.setblocking(False)
        rows = []
        while True:
            try:
                connection = server.accept()[0]
            except BlockingIOError:
                return rows
            with connection, connection.makefile("rb") as lines:
                rows += map(int, lines)

    with server:
        yield server.getsockname(), received


def driving(address, way):
    held = socket.create_connection(address) if way in ("held", "in C") else None

    def send(row):
        line = b"%d\n" % row
        if way == "held":
            held.sendall(line)
        elif way == "in C":
            ctypes.CDLL(None).send(held.fileno(), line, len(line), 0)
        elif way == "child":
            code = f"import socket; socket.create_connection({address}).sendall({line})"
            subprocess.run([sys.executable, "-S", "-c", code], check=True)
        else:
            with socket.create_connection(address) as connection:
                connection.sendall(line)

    return Levels(effect=send, length=100)


@pytest.mark.parametrize("way", ["held", "in C", "connects", "child"])
def test_a_robot_gets_no_action_twice(make, robot, way):
    address, received = robot
    # With the thread, no standby after the last step can leave nothing to replay.
    envs = make(threaded(lambda: driving(address, way)), 1)
    envs.reset()
    run(envs, 4)
    fault = kill_worker(envs, 0)
    assert (fault.recovery, fault.exact, len(envs.faults)) == ("truncated", False, 1)
    assert "talked to" in str(fault) and "vecenv_replay = True" in str(fault)
    envs.close()
    assert received() == [1, 2, 3, 4]


def test_an_env_may_opt_in(make, robot):
    address, received = robot

    def factory():
        env = driving(address, "held")
        env.vecenv_replay = True
        return env

    envs = make(factory, 1)
    envs.reset()
    run(envs, 3)
    assert kill_worker(envs, 0).exact
    envs.close()
    assert received() == [1, 2, 3] * 2


@pytest.mark.parametrize("kind", ["Queue", "SimpleQueue"])
def test_the_learners_queue_gets_nothing_twice(make, kind):
    queue = getattr(multiprocessing.get_context("fork"), kind)()
    envs = make([threaded(lambda: Levels(effect=queue.put, length=99)), Levels], num_workers=1)
    envs.reset()
    run(envs, 4)
    assert [queue.get() for _ in range(4)] == [1, 2, 3, 4]
    assert 0 in kill_worker(envs, 0).truncated_env_ids
    envs.reset()
    envs.call("run", lambda env: env.effect and env.effect("end"))
    assert queue.get() == "end"


def test_only_the_env_that_talks_is_truncated(make, robot):
    envs = make([Levels, lambda: driving(robot[0], "held"), Levels], num_workers=1)
    envs.reset()
    run(envs, 4)
    assert kill_worker(envs, 0).truncated_env_ids == (1,)


@pytest.mark.parametrize("family", ["AF_INET", "AF_UNIX"])
def test_an_env_may_talk_to_its_own_child(make, family):
    code = f"""if True:
        import os, socket
        address = ("127.0.0.1", 0) if "{family}" == "AF_INET" else f"simulator-{{os.getpid()}}"
        server = socket.create_server(address, family=socket.{family})
        print(repr(server.getsockname()), flush=True)
        connection, count = server.accept()[0], 0
        while connection.recv(1):
            connection.send(bytes([count := count + 1]))
    """

    def factory():
        child = subprocess.Popen([sys.executable, "-S", "-c", code], stdout=subprocess.PIPE)
        link = socket.socket(getattr(socket, family))
        link.connect(eval(child.stdout.readline()))
        return Levels(lambda: link.send(b"?") and link.recv(1)[0])

    envs = make(factory, 1)
    envs.reset()
    run(envs, 20)
    assert kill_worker(envs, 0).exact
    assert [envs.reset()[0][0, 0] for _ in range(2)] == [4, 5]


@each_source
def test_a_module_that_a_replay_imports_can_write_afterwards(make, source, monkeypatch):
    Path("late.py").write_text("from builtins import open as bound_open")
    monkeypatch.syspath_prepend(".")
    envs = started(make, source, lambda: Levels(effect=lambda _: __import__("late")))
    run(envs, 123)
    assert kill_worker(envs, 0).recovery == "replayed"
    envs.call("run", lambda _: sys.modules["late"].bound_open("saved", "w", 1).write("yes\n"))
    assert Path("saved").read_text() == "yes\n"


def test_where_ptrace_is_refused_only_harmless_envs_are_replayed():
    """A filter of system calls refuses it here, as in some containers."""
    script = """
        import ctypes, platform, struct, gymnasium, vecenv, support
        number = {"x86_64": 101, "aarch64": 117}[platform.machine()]
        rules = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
        libc, word = ctypes.CDLL(None), ctypes.c_ulong
        assert libc.prctl(38, word(1), word(0), word(0), word(0)) == 0
        assert libc.prctl(22, word(2), struct.pack("HP", 4, ctypes.addressof(code))) == 0
        for factory in (lambda: gymnasium.make("CartPole-v1"), support.Levels):
            envs = vecenv.AsyncVectorEnv([factory], context="fork")
            envs.reset(seed=0)
            support.run(envs, 2)
            print(support.kill_worker(envs, 0))
    """
    known, unknown = run_script(script).splitlines()
    assert "; exact." in known
    assert "truncated" in unknown and "ptrace: Operation not permitted" in unknown


def test_a_replay_ends_with_its_guard(make):
    def effect(row):
        if vecenv.is_replaying() and not held.get():
            held.set(1)
            threading.Event().wait()
        write(row)

    held = Dial("held")
    write = TO_FILES["reopened"]("log")[0]
    envs = started(make, "repeat", lambda: Levels(effect=effect))
    run(envs, 3)
    os.kill(envs.worker_pids[0], 9)
    wait_until(lambda: (envs.stats() and envs._pool.update_faults()) or held.get())
    status = Path(f"/proc/{envs.worker_pids[0]}/status").read_text()
    tracer = int(status.split("TracerPid:")[1].split()[0])
    assert tracer > 0
    os.kill(tracer, 9)
    run(envs, 1)
    assert [fault.exact for fault in envs.faults] == [True, True]
    assert rows_in("log", "a") == [1, 2, 3, 4]
