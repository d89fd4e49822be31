"""A load that replays an episode repeats nothing that the episode did to the world."""

import multiprocessing
import os
import socket
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest

import vecenv
from support import assert_identical
from support.hiding_places import EFFECTS, Collector, in_a_child, in_a_thread, rows_in
from support.states import Walker, assert_resumes, play, started


class Writer(Walker):
    """Each row is a number that the learner gave for that step alone."""

    def __init__(self, effect):
        write, self.close = EFFECTS[effect]("rows")
        super().__init__(effect=write, ending=0)


def step_with(envs, rows):
    return [envs.step(np.array([row]))[:4] for row in rows]


@pytest.mark.parametrize("effect", sorted(set(EFFECTS) - {"shell"}))
def test_each_row_is_written_once(make, effect):
    collector = Collector()
    envs = make(lambda: Writer(effect), 1)
    envs.reset(seed=0)
    step_with(envs, range(5))
    state = envs.state_dict()
    step_with(envs, range(5, 8))
    envs.load_state_dict(state, strict=False)
    is_lost = step_with(envs, [8])[0][3][0]
    envs.reset()
    step_with(envs, [9])
    envs.close()
    sent = collector.finish()["rows"]
    assert is_lost == (effect in ("gzip", "sqlite", "socket"))
    rows = sent if effect == "socket" else rows_in("rows", effect)
    if effect == "gzip":
        # Its worker was stopped, so the stream has no end, and the next factory began another.
        kept = zlib.decompressobj(wbits=31).decompress(Path("rows.kept-1").read_bytes())
        rows = [*map(int, kept.split()), *rows]
    assert rows == [row for row in range(10) if row != 8 or not is_lost]
    assert not list(Path().glob(".vecenv*"))


def test_nothing_is_printed_or_shared_again(make, capfd):
    count = multiprocessing.RawValue("i")
    np.zeros(1, np.int64).tofile("mapped")

    def factory():
        mapped = np.memmap("mapped", np.int64)

        def effect(_):
            os.write(1, b"stepped\n")
            count.value += 1
            mapped[0] += 1

        return Walker(effect=effect, ending=0)

    envs = started(make(factory, 1), 5)
    envs.load_state_dict(envs.state_dict())
    play(envs, 1)
    assert (count.value, *np.fromfile("mapped", np.int64)) == (6, 6)
    assert capfd.readouterr().out.count("stepped") == 6


SIMULATOR = """
import socket, sys
peer = socket.socket(fileno=int(sys.argv[1]))
peer = peer.accept()[0] if sys.argv[2] == "tcp" else peer
while request := peer.recv(1):
    peer.send(request)
"""


def over_a_socket(family):
    def connect():
        if family == "tcp":
            theirs = socket.create_server(("127.0.0.1", 0))
            ours = socket.create_connection(theirs.getsockname())
        else:
            ours, theirs = socket.socketpair()
        number = theirs.fileno()
        subprocess.Popen([sys.executable, "-c", SIMULATOR, str(number), family], pass_fds=[number])
        theirs.close()
        return lambda: ours.send(b"x") and ours.recv(1)

    return connect


@pytest.mark.parametrize(
    "start", [in_a_thread, in_a_child, over_a_socket("unix"), over_a_socket("tcp")]
)
def test_an_env_may_talk_to_its_own_threads_and_children(make, start):
    def factory():
        ask = start()
        return Walker(effect=lambda _: ask(), ending=0)

    saving, loading = started(make(factory, 2)), started(make(factory, 2, num_workers=1), 2)
    assert_resumes(saving, loading)
    assert not loading.faults


@pytest.mark.parametrize("on_fault", ["restart", "raise", "replay_or_raise"])
@pytest.mark.parametrize("family", [socket.AF_UNIX, socket.AF_INET])
def test_a_service_is_not_sent_the_episode_again(make, family, on_fault):
    with socket.socket(family) as service:
        service.bind("service" if family == socket.AF_UNIX else ("127.0.0.1", 0))
        service.listen()

        def factory():
            connection = socket.socket(family)
            connection.connect(service.getsockname())
            return Walker(effect=lambda _: connection.send(b"x"), ending=0)

        envs = started(make(factory, 1, on_fault=on_fault), 5)
        with pytest.raises(vecenv.RestoreError, match=r"env 0 was stopped .* before it talked"):
            envs.load_state_dict(envs.state_dict())
        envs.close()
        service.setblocking(False)
        received = b""
        with pytest.raises(BlockingIOError):
            while True:
                with service.accept()[0] as peer:
                    received += peer.recv(99)
    assert received == b"x" * 5


def test_an_env_that_opts_in_may_talk(make):
    class Idempotent(Writer):
        vecenv_replay = True

    collector = Collector()
    envs = started(make(lambda: Idempotent("socket"), 1), 5)
    state, expected = envs.state_dict(), play(envs, 3)
    envs.load_state_dict(state)
    assert_identical(play(envs, 3), expected)
    assert len(collector.finish()["rows"]) == 16


def test_a_file_that_an_episode_wrote_stays_as_it_is(make):
    def factory():
        return Walker(effect=lambda action: Path("latest").write_text(str(action)), ending=0)

    envs = make(factory, 1)
    envs.reset(seed=0)
    step_with(envs, [1, 2])
    state = envs.state_dict()
    step_with(envs, [3])
    envs.load_state_dict(state)
    assert os.listdir() == ["latest"] and Path("latest").read_text() == "3"
