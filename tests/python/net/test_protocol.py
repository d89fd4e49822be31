"""The wire protocol, as a client that shares no code with vecenv sees it."""

import os
import pickle
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq

import vecenv
from support import ZEROS, Bomb, Counter, assert_identical, block_until, small_client, wait_until
from support.liar import PICKLE
from support.servers import NATIVE, as_served
from support.small_client import Client

STEP = {"worker": 0, "op": "step", "actions": [{"dtype": 4, "shape": [4]}]}
HELLO = {"version": 1, "type": "hello"}


def next_header(socket, kind):
    while (header := msgpack.unpackb(socket.recv_multipart()[0]))["type"] != kind:
        pass
    return header


@pytest.fixture
def dial():
    with zmq.Context() as context:
        sockets = []

        def dial(server):
            sockets.append(context.socket(zmq.DEALER))
            sockets[-1].linger, sockets[-1].rcvtimeo = 0, 60_000
            sockets[-1].connect(server.endpoint)
            return sockets[-1]

        yield dial
        for socket in sockets:
            socket.close()


@pytest.mark.parametrize("env", [NATIVE, "CartPole-v1"])
def test_fifty_lines_are_a_client(serve, closing, env):
    assert len(Path(small_client.__file__).read_text().splitlines()) <= 50
    client = Client(serve(env).endpoint, 4)
    local = closing(vecenv.make_vec(env, 4, autoreset_mode="SameStep"))
    assert_identical(client.reset([5, 6, 7, 8]), local.reset(seed=5)[0])
    finished = 0
    for actions in np.random.default_rng(0).integers(2, size=(100, 4)):
        expected = local.step(actions)[:4]
        assert_identical(client.step(actions), expected)
        finished += expected[2].sum()
    assert finished > 4


def test_a_retry_gets_the_kept_reply_and_does_not_step(serve, dial):
    server = serve("support:Counter")
    client = Client(server.endpoint, 4)
    client.reset([0, 1, 2, 3])
    first = client.step(ZEROS)
    client.socket.close()
    client.socket = dial(server)
    client.sent -= 1
    client.received -= 1
    assert_identical(client.step(ZEROS), first)
    assert client.step(ZEROS)[0][:, 1].tolist() == [2] * 4


def test_a_message_out_of_turn_is_dropped_and_the_pong_shows_the_gap(serve):
    client = Client(serve("support:Counter").endpoint, 4)
    client.reset([0, 1, 2, 3])
    client.send("work", ZEROS.tobytes(), seq=3, items=[STEP])
    assert next_header(client.socket, "pong")["ack"] == 1
    assert client.step(ZEROS)[0][:, 1].tolist() == [1] * 4


def test_unknown_keys_are_ignored(serve, dial):
    socket = dial(serve())
    socket.send(msgpack.packb({**HELLO, "later": {"release": [1.5, None]}}))
    assert next_header(socket, "hello")["envs"] == [NATIVE]


def test_bad_messages_are_refused_and_other_clients_go_on(serve, connect, dial):
    server = serve(NATIVE, "--max-message", "64KiB")
    envs = connect(server)
    envs.reset(seed=0)
    hello = msgpack.packb(HELLO)
    opening = {"version": 1, "type": "open", "pool": bytes(16), "num_envs": 1}
    nested = b"\x83" + hello[1:] + b"\xa1x" + b"\x91" * 5000 + b"\xc0"
    socket = dial(server)
    for frames, code in [
        ([b""], "malformed"),
        ([b"\xc1"], "malformed"),
        ([hello[:-1]], "malformed"),
        ([hello + b"\x00"], "malformed"),
        ([b"\xdf\xff\xff\xff\xff"], "malformed"),
        ([nested], "malformed"),
        ([pickle.dumps(HELLO)], "malformed"),
        ([{**HELLO, **dict.fromkeys(map(str, range(40)))}], "malformed"),
        ([{**HELLO, "version": 2}], "version"),
        ([{**HELLO, "type": "dance"}], "malformed"),
        ([hello, bytes(100_000)], "too_large"),
        ([hello, *[b""] * 5000], "too_large"),
        ([{**opening, "env": "os:getcwd"}], "unknown_env"),
        ([{**opening, "num_envs": -1}], "malformed"),
        ([{**opening, "num_workers": 2}], "malformed"),
        ([{**opening, "num_envs": 5000}], "full"),
        ([{**opening, "pool": b"short"}], "malformed"),
        ([{**opening, "type": "ping"}], "unknown_pool"),
    ]:
        socket.send_multipart([msgpack.packb(f) if isinstance(f, dict) else f for f in frames])
        assert next_header(socket, "refusal")["code"] == code, frames[0]
        envs.step(ZEROS)
    assert not envs.faults and server.log.count("opened") == 1


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    ("item", "frames"),
    [
        (STEP, []),
        (STEP, [bytes(31)]),
        ({**STEP, "actions": [{"dtype": 4, "shape": [5]}]}, [bytes(40)]),
        ({**STEP, "worker": 1}, [bytes(32)]),
        ({**STEP, "tasks": b"\1\1\1\7"}, [bytes(32)]),
        ({"worker": 0, "op": "restore"}, [pickle.dumps(Bomb())]),
        ({"worker": 0, "op": "step", "arguments": [PICKLE] * 4}, []),
        ({"worker": 0, "op": "reset", "options": {"a": [PICKLE]}}, []),
    ],
)
def test_a_bad_command_is_refused_and_runs_nothing(serve, item, frames):
    server = serve(as_served([lambda: Counter(step=lambda: os.mkdir("stepped"))] * 4))
    client = Client(server.endpoint, 4)
    client.reset([0, 1, 2, 3])
    client.send("work", *frames, seq=2, items=[item])
    assert next_header(client.socket, "refusal")["code"] == "malformed"
    client.send("close")
    server.await_line("pool 1 is closed")
    assert not Path("unpickled").exists() and not Path("stepped").exists()


def test_a_clients_text_stays_plain_in_the_log(serve, dial):
    server = serve()
    socket = dial(server)
    socket.send(msgpack.packb({**HELLO, "env": "x\n2030 forged \x1b[2J%n\u202e"}))
    assert next_header(socket, "refusal")["code"] == "unknown_env"
    (line,) = [line for line in server.log.splitlines() if "forged" in line]
    assert r"x\x0a2030 forged \x1b[2J%n\xe2\x80\xae" in line and "refused" in line


def test_slow_clients_hold_up_no_other(serve, connect):
    stuck = [lambda: Counter(step=lambda: block_until("go"))] * 4
    server = serve("support:Counter", "--env", stuck_env := as_served(stuck))
    deaf = Client(server.endpoint, 4)
    for _ in range(20_000):
        deaf.send("ping", resend=True)
    waiting = connect(server, env=stuck_env)
    waiting.reset()
    waiting.step_async(ZEROS)
    wait_until(Path("blocked").exists)

    envs = connect(server)
    envs.reset()
    assert [envs.step(ZEROS)[0][0, 1] for _ in range(50)] == list(range(1, 51))
    Path("go").touch()
    assert waiting.step_wait()[1].all()
