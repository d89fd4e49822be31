"""Files that a replay makes or reads back: nobody sees them twice, or the fault says so."""

import contextlib
import gzip
import json
import os
import socket
import subprocess
import tempfile
import uuid
import zlib
from pathlib import Path

import pytest

import vecenv
from support import Levels, coming_from, kill_worker, run, threaded, wait_until


def started(make, source, factory):
    factory, options = coming_from(source, factory)
    envs = make(factory, 1, **options)
    envs.reset(seed=0)
    return envs


def rows(pattern):
    return sorted(int(row) for path in Path().glob(pattern) for row in path.read_text().split())


def publish_file(row):
    Path("part").write_text(str(row))
    assert os.path.getsize("part") > 0
    os.rename("part", f"out-{row}")


def publish_folder(row):
    os.mkdir("part")
    Path("part/data").write_text(str(row))
    os.rename("part", f"out-{row}")


@pytest.mark.parametrize("publish", [publish_file, lambda row: Path(f"out-{row}").touch()])
def test_what_a_consumer_has_taken_does_not_appear_again(make, publish):
    def effect(row):
        publish(row)
        # A listing goes around the guard's shadows, as another process does.
        assert not (vecenv.is_replaying() and f"out-{row}" in os.listdir())

    envs = started(make, "repeat", lambda: Levels(effect=effect))
    run(envs, 20)
    for path in Path().glob("out-*"):
        path.unlink()
    assert kill_worker(envs, 0).exact and os.listdir() == []


def test_a_folder_that_is_published_by_renaming_leaves_no_copy(make):
    envs = started(make, "repeat", lambda: Levels(effect=publish_folder))
    steps = run(envs, 20)
    assert kill_worker(envs, 0).exact
    assert rows("**/data") == list(range(1, steps + 1)) and len(os.listdir()) == steps


def test_an_env_goes_on_in_a_folder_whose_name_it_made_up(make):
    def factory():
        def draw():
            env.folder = Path(uuid.uuid4().hex)
            env.folder.mkdir()
            return 0

        env = Levels(draw, lambda row: (env.folder / str(row)).write_text(str(row)))
        return env

    envs = started(make, "repeat", factory)
    steps = run(envs, 8)
    fault = kill_worker(envs, 0)
    steps += run(envs, 8)
    assert (fault.recovery, fault.exact) == ("replayed", False)
    assert str(envs.get_attr("folder")[0]) not in fault.lost_state and fault.lost_state
    assert rows("*/*") == list(range(1, steps + 1))


@pytest.mark.parametrize("way", ["open", "mkstemp"])
def test_a_second_copy_under_a_made_up_name_is_named(make, way):
    def factory():
        def draw():
            if way == "open":
                env.file = open(uuid.uuid4().hex, "w")  # noqa: SIM115
            else:
                os.close(tempfile.mkstemp(dir=".")[0])
            return 0

        env = Levels(draw)
        return env

    envs = started(make, "repeat", factory)
    run(envs, 2)
    before = set(Path.cwd().iterdir())
    fault = kill_worker(envs, 0)
    copies = tuple(map(str, set(Path.cwd().iterdir()) - before))
    assert (fault.exact, fault.lost_state) == (False, copies) and len(copies) == 1


@pytest.mark.parametrize(
    ("source", "name"), [("repeat", lambda: f"{os.getpid()}.csv"), ("checkpoint", lambda: "a.csv")]
)
def test_a_new_log_does_not_get_the_rows_of_the_old(make, source, name):
    def factory():
        log = open(name(), "w", buffering=1)  # noqa: SIM115
        return Levels(effect=lambda row: print(row, file=log))

    envs = started(make, source, factory)
    steps = run(envs, 123)
    assert kill_worker(envs, 0).source == source
    steps += run(envs, 9)
    assert rows("*.csv") == list(range(1, steps + 1)) and len(os.listdir()) == 2


def test_a_factory_that_resumes_from_its_own_file_is_not_repeated_from(make):
    def factory():
        saved = Path("total")
        env = Levels(effect=lambda total: saved.write_text(str(total)))
        env.total = int(saved.read_text()) if saved.exists() else 0
        return env

    envs = started(make, "repeat", factory)
    steps = run(envs, 27)
    fault = kill_worker(envs, 0)
    steps += run(envs, 9)
    assert (fault.recovery, fault.source, fault.exact) == ("replayed", "checkpoint", False)
    assert rows("total") == [steps]


@pytest.mark.parametrize("source", ["standby", "repeat"])
def test_a_history_that_is_read_back_is_not_spoilt(make, source):
    def factory():
        def draw():
            env.history = json.loads(Path("history").read_text())
            return 0

        def effect(total):
            if env.steps == env.length:
                Path("history").write_text(json.dumps([*env.history, total]))

        env = Levels(draw, effect)
        return env

    Path("history").write_text("[]")
    envs = started(make, source, factory)
    run(envs, 6 * 12 + 2)
    before = json.loads(Path("history").read_text())
    assert "vecenv_replay" not in str(kill_worker(envs, 0))
    run(envs, 20)
    after = json.loads(Path("history").read_text())
    assert after[: len(before)] == before and after == sorted(set(after)) != before


def test_a_file_that_was_emptied_since_it_was_read_is_named(make):
    Path("order").write_text("7")
    envs = started(make, "repeat", lambda: Levels(effect=lambda _: Path("order").read_text()))
    run(envs, 3)
    Path("order").write_text("")
    assert kill_worker(envs, 0).lost_state == (os.path.abspath("order"),)


def test_an_env_that_is_not_replayed_does_not_go_back_over_its_files(make):
    def effect(total):
        with socket.socket(type=socket.SOCK_DGRAM) as connection:
            connection.sendto(b"go", address)
        if total % 5 == 0:
            with open(f"episode-{total}", "x") as file:
                file.write(str(total))

    with socket.socket(type=socket.SOCK_DGRAM) as robot:
        robot.bind(("127.0.0.1", 0))
        address = robot.getsockname()
        envs = started(make, "standby", lambda: Levels(effect=effect))
        steps = run(envs, 6 * 20 + 2)
        kill_worker(envs, 0)
        steps += run(envs, 20)
    assert len(rows("episode-*")) >= steps // 5 - 1


def test_a_background_job_is_not_done_again(make):
    def effect(row):
        wait = "until [ -e go ]; do sleep 0.05; done"
        subprocess.run(f"({wait}; echo {row} >> done) > /dev/null 2>&1 &", shell=True, check=True)

    Path("go").touch()
    envs = make(threaded(lambda: Levels(effect=effect)), 1)
    envs.reset()
    run(envs, 3)
    wait_until(lambda: rows("done") == [1, 2, 3])
    os.remove("go")
    assert kill_worker(envs, 0).recovery == "replayed"
    Path("go").touch()
    run(envs, 1)
    wait_until(lambda: 4 in rows("done"))
    # It waits for whatever the env has left running.
    envs.close()
    assert rows("done") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: os.rename("missing", "out/model"),
        lambda: os.rename("out/model", "out/model"),
        lambda: os.system("mv -n other out/model"),
        lambda: os.rmdir("out/model"),
        lambda: (Path("out/log").unlink(missing_ok=True), os.rmdir("out")),
    ],
    ids=["no source", "onto itself", "no clobber", "rmdir of a file", "rmdir of a full folder"],
)
def test_a_factory_s_call_that_fails_moves_nothing(make, attempt):
    def factory():
        with contextlib.suppress(OSError):
            attempt()
        return Levels()

    os.mkdir("out")
    Path("other").write_text("other")
    Path("out/model").write_text("model")
    envs = make(threaded(factory), 1)
    envs.reset()
    Path("out/log").write_text("log")
    kill_worker(envs, 0)
    assert Path("out/model").read_text() == "model"


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("name", ["log", "link"])
@pytest.mark.parametrize("way", ["a", "w", "truncate"])
def test_a_link_does_not_make_a_file_the_replay_s_own(make, link, name, way):
    def effect(total):
        link("log", "link")
        if way == "truncate":
            os.truncate(name, 0)
        else:
            with open(name, way) as file:
                file.write("row")
        os.remove("link")

    Path("log").touch()
    envs = started(make, "standby", lambda: Levels(effect=effect))
    run(envs, 2)
    Path("log").write_text("the learner's")
    before = os.stat("log").st_mtime_ns
    kill_worker(envs, 0)
    assert os.listdir() == ["log"] and os.stat("log").st_mtime_ns == before
    assert Path("log").read_text() == "the learner's"


def test_a_file_that_cannot_be_backed_up_is_not_replaced(make):
    path, held = Path("n" * 252), []
    envs = started(make, "standby", lambda: Levels(effect=lambda _: held.append(path.open("w"))))
    run(envs, 1)
    path.write_text("the learner's")
    assert not kill_worker(envs, 0).exact
    assert path.read_text() == "the learner's"


def test_a_factory_s_move_from_another_file_system_keeps_the_old_content(make):
    def factory():
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            Path(folder, "new").write_text("new")
            with contextlib.suppress(OSError):
                os.rename(f"{folder}/new", "model")
        return Levels()

    envs = make(threaded(factory), 1)
    envs.reset()
    Path("model").write_text("trained")
    kill_worker(envs, 0)
    assert os.listdir() == ["model"] and Path("model").read_text() == "trained"


def test_a_standby_that_is_not_replayed_does_not_go_on_in_its_stream(make):
    def factory():
        def effect(total):
            print(total, file=log, flush=True)
            with socket.socket(type=socket.SOCK_DGRAM) as connection:
                connection.sendto(b"go", address)

        log = gzip.open("log.gz", "wt")  # noqa: SIM115
        env = Levels(effect=effect)
        env.close = log.close
        return env

    with socket.socket(type=socket.SOCK_DGRAM) as robot:
        robot.bind(("127.0.0.1", 0))
        address = robot.getsockname()
        envs = started(make, "standby", factory)
        steps = run(envs, 63)
        kill_worker(envs, 0)
        steps += run(envs, 9)
        envs.close()
    # The first part was cut off by the kill, so it has no checksum.
    parts = [zlib.decompressobj(31).decompress(path.read_bytes()) for path in Path().glob("*.gz")]
    assert gzip.decompress(Path("log.gz").read_bytes()) and len(b"".join(parts).split()) == steps
