"""A large result is sent straight from its slot, and stays right while it may be needed."""

import contextlib
import itertools
from pathlib import Path

import msgpack
import pytest

import vecenv
from support import ZEROS, assert_identical, assert_same_run, go_on_alike, kill_worker, wait_until
from support.liar import Liar
from support.small_client import Client

ENV = "native/Synthetic-v0"
OPTIONS = {"obs_size": 1 << 16, "episode_length": 9}
# Of a 1 MiB result. More than ZeroMQ can hand to the kernel while the client does not read.
REPEATS = 300


@pytest.fixture
def server(serve):
    return serve(ENV, *(f"--option={key}={value}" for key, value in OPTIONS.items()))


def started(server):
    client = Client(server.endpoint, 4)
    client.reset([0, 1, 2, 3])
    return client


def step_unacknowledged(client):
    """Returns the observations, and leaves the client as if they had been lost."""
    observations = client.step(ZEROS)[0]
    client.received -= 1
    return observations


def replace_worker(client):
    """Kills the worker, and waits for the next without acknowledging anything."""
    acknowledged = client.received
    client.sent += 1
    client.send("work", seq=client.sent, items=[{"worker": 0, "op": "kill", "cause": "abandoned"}])
    client.received += 1
    generation = client.await_event("ready")[0]["generation"]
    client.received = acknowledged
    return generation


def go_deaf(server):
    """Returns a client for which the server's ZeroMQ holds many repeats of a result."""
    client = started(server)
    client.socket.close()
    client.socket = client.socket.context.socket(client.socket.type)
    client.socket.linger, client.socket.rcvtimeo, client.socket.rcvhwm = 0, 60_000, 1
    client.socket.connect(server.endpoint)
    observations = step_unacknowledged(client)
    for _ in range(REPEATS):
        client.send("ping", resend=True)
    return client, observations


def maps_a_segment(server):
    return "memfd:vecenv" in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_a_result_is_sent_again_unchanged_after_its_worker_was_replaced(server):
    client = started(server)
    first = step_unacknowledged(client)
    replace_worker(client)
    client.send("ping", resend=True)
    assert client.await_event("result")[1][0] == first.tobytes()


def test_a_replacement_may_not_write_over_an_unacknowledged_result(server):
    client = started(server)
    step_unacknowledged(client)
    generation = replace_worker(client)
    client.received, ack = client.received + 1, client.received
    reset = {"worker": 0, "generation": generation, "op": "reset"}
    client.send("work", seq=client.sent + 1, ack=ack, items=[reset])
    header = msgpack.unpackb(client.socket.recv_multipart()[0])
    assert header["type"] == "refusal" and "acknowledged" in header["message"]


def test_a_slot_is_used_again_while_zeromq_holds_repeats_of_its_last_result(server):
    client, first = go_deaf(server)
    client.received += 1
    assert_identical(client.step(ZEROS)[0], first + 1)


def test_results_outlive_their_pool_until_they_are_sent(server):
    client, first = go_deaf(server)
    client.send("close")
    server.await_line("pool 1 is closed")
    assert maps_a_segment(server)
    for _ in range(REPEATS):
        assert client.await_event("result")[1][0] == first.tobytes()
        client.received -= 1
    wait_until(lambda: not maps_a_segment(server))


def test_a_client_that_leaves_frees_the_results_that_it_never_read(server):
    client, _ = go_deaf(server)
    client.send("close")
    server.await_line("pool 1 is closed")
    client.socket.close()
    wait_until(lambda: not maps_a_segment(server))


def test_lost_results_and_kills_change_nothing(server, closing, mode):
    results = itertools.count()
    liar = closing(Liar(server, lambda header, frames: not frames or next(results) % 9 != 8))
    options = {"num_workers": 2, "autoreset_mode": mode}
    calm = closing(vecenv.make_vec(ENV, 4, **options, **OPTIONS))
    ours = vecenv.RemoteVectorEnv(liar.endpoint, 4, **options)
    with contextlib.closing(ours):
        assert_same_run(ours, calm, 10)
        assert kill_worker(ours, 3).exact
        go_on_alike(ours, calm, 10)
    assert next(results) > 20


def test_results_of_over_a_mebibyte_do_not_share_a_message(server, closing):
    counts = []
    liar = closing(Liar(server, lambda header, frames: counts.append(len(frames))))
    with contextlib.closing(vecenv.RemoteVectorEnv(liar.endpoint, 8, num_workers=2)) as envs:
        envs.reset()
        for _ in range(5):
            envs.step([0] * 8)
    assert [count for count in counts if count] == [4] * 12
