"""A learner and a server in two network namespaces. test_remote.py runs this inside the first."""

import subprocess
from pathlib import Path

import psutil
import pytest

import vecenv
from support import (
    ZEROS,
    Counter,
    assert_same_run,
    block_until,
    counters,
    go_on_alike,
    wait_until,
    without_faults,
)
from support.namespaces import assert_isolated
from support.servers import as_served, run_server

assert_isolated()
KEYS = {"key": "client.key", "server_key": "server.pub"}


def ip(command, *launcher):
    subprocess.run([*launcher, "ip", *command.split()], check=True)


@pytest.fixture
def serve_afar(serve):
    holder = ["unshare", "--net", "sh", "-c", "echo && exec cat"]
    with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as far:
        far.stdout.readline()
        enter = ["nsenter", f"--net=/proc/{far.pid}/ns/net"]
        ip(f"link add near type veth peer name far netns {far.pid}")
        for device, address, launcher in (("near", "192.0.2.1", []), ("far", "192.0.2.2", enter)):
            ip(f"address add {address}/24 dev {device}", *launcher)
            ip(f"link set {device} up", *launcher)
        for name in ("server", "client"):
            run_server("--keygen", name)
        keys = ["--key", "server.key", "--clients", "client.pub"]
        yield lambda env: serve(env, *keys, bind="tcp://192.0.2.2:*", launcher=enter)
        ip("link delete near")
        far.kill()


def is_connected():
    return any(own.status == psutil.CONN_ESTABLISHED for own in psutil.net_connections("tcp"))


@pytest.mark.parametrize("loses", ["the command", "the reply"])
def test_a_cut_that_outlasts_the_connection_is_no_fault(serve_afar, connect, make, loses):
    hooks = {"step4": lambda: block_until("cut")} if loses == "the reply" else {}
    server = serve_afar(as_served(counters(**hooks)))
    ours, theirs = connect(server, server_timeout=100, **KEYS), make(Counter)
    assert_same_run(ours, theirs, 3)
    if loses == "the command":
        ip("link set near down")
    ours.step_async(ZEROS)
    if loses == "the reply":
        wait_until(Path("blocked").exists)
        ip("link set near down")
        Path("cut").touch()
    assert is_connected()
    wait_until(lambda: not is_connected())
    ip("link set near up")
    without_faults(ours.step_wait(), theirs.step(ZEROS))
    go_on_alike(ours, theirs)
    assert not ours.faults and server.log.count("opened") == 1


def test_a_longer_cut_is_a_loss_that_is_replayed(serve_afar, connect, make):
    server = serve_afar("support:Counter")
    ours, theirs = connect(server, server_timeout=2, num_workers=1, **KEYS), make(Counter)
    assert_same_run(ours, theirs, 3)
    before = ours.worker_pids
    ip("link set near down")
    wait_until(lambda: ours.worker_pids != before)
    ip("link set near up")
    go_on_alike(ours, theirs)
    assert [(type(own), own.recovery) for own in ours.faults] == [
        (vecenv.ServerLostError, "replayed")
    ]
    server.await_line("pool 1 is closed")
