"""What only a remote pool meets: several servers, their loss, and what may cross the network."""

import os
import pickle
import signal
import socket
import sys
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest

import vecenv
from support import (
    ZEROS,
    Counter,
    Dial,
    Fixed,
    assert_identical,
    assert_same_run,
    block_until,
    counters,
    go_on_alike,
    kill_worker,
    make_from,
    once,
    outgrow_journal,
    start_thread,
    wait_until,
    without_faults,
)
from support.checkpointed import Card
from support.namespaces import run_isolated
from support.servers import NATIVE, as_served, run_server

OPEN = ("--allow-call=*", "--allow-set=*")
QUICK = {"server_timeout": 1.5}


@pytest.mark.parametrize("env", [NATIVE, "CartPole-v1"])
def test_servers_of_any_size_make_one_batch(serve, connect, closing, env):
    servers = [serve(env, "--num-workers", count) for count in (1, 3)]
    ours = connect(servers, 11)
    assert ours.num_workers == 4 and isinstance(ours, gymnasium.vector.AsyncVectorEnv)
    assert f"3 of {env} in 1 worker" in servers[0].log and "in 3 workers" in servers[1].log
    assert assert_same_run(ours, closing(vecenv.make_vec(env, 11)), 100) > 11


# Losses


@pytest.mark.mostly_long
@pytest.mark.parametrize("env", [NATIVE, "HalfCheetah-v5"])
def test_a_server_that_is_killed_and_restarted_loses_nothing(serve, connect, closing, env, mode):
    server = serve(env)
    ours = connect(server, autoreset_mode=mode, num_workers=2)
    theirs = closing(vecenv.make_vec(env, 4, autoreset_mode=mode))
    assert_same_run(ours, theirs, 5)
    for _ in range(2):
        server.kill()
        server.start()
        go_on_alike(ours, theirs, 2 if mode == "Disabled" else 40)
    assert [(type(own), own.recovery) for own in ours.faults] == [
        (vecenv.ServerLostError, "replayed")
    ] * 4


@pytest.mark.mostly_long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP])
def test_a_lost_servers_envs_move_to_another(serve, connect, closing, number):
    servers = [serve("CartPole-v1", *OPEN) for _ in range(2)]
    ours, theirs = connect(servers, **QUICK), closing(vecenv.make_vec("CartPole-v1", 4))
    for envs in (ours, theirs):
        envs.set_attr("gravity", 20.0)
    assert_same_run(ours, theirs, 30)
    servers[1].process.send_signal(number)
    go_on_alike(ours, theirs)
    assert {env for fault in ours.faults for env in fault.env_ids} == {2, 3}
    fault = pickle.loads(pickle.dumps(ours.faults[0]))
    assert servers[1].endpoint in str(fault) and fault.recovery == "replayed"
    assert "pool 2 opened" in servers[0].log


def test_a_loss_in_the_middle_of_a_step(serve, connect, make):
    server = serve(as_served(counters(step3=once("hung", lambda: block_until("never")))))
    ours, theirs = connect(server), make(Counter)
    assert_same_run(ours, theirs, 2)
    ours.step_async(ZEROS)
    wait_until(Path("blocked").exists)
    server.kill()
    server.start()
    without_faults(ours.step_wait(), theirs.step(ZEROS))


@pytest.mark.parametrize("has_changed", [False, True])
def test_a_file_that_a_factory_reads_on_the_new_server(serve, connect, has_changed):
    Path("length").write_text("50")
    server = serve(as_served([lambda: Counter(int(Path("length").read_text()))]))
    envs = connect(server, 1)
    envs.reset(seed=0)
    envs.step([0])
    server.kill()
    if has_changed:
        Path("length").write_text("60")
    server.start()
    fault = envs.step([0])[4]["fault"][0]
    assert fault.exact != has_changed
    assert fault.lost_state == (os.path.abspath("length"),) * has_changed


def test_first_ready_goes_on_while_a_server_is_away(serve, connect):
    servers = [serve("support:Counter", "--max-clients", 1) for _ in range(2)]
    envs = connect(servers, batch_size=1, num_workers=4)
    envs.async_reset(seed=0)
    steps = [0] * 4

    def turn():
        observations, *_, infos = envs.recv()
        (env,) = infos["env_id"]
        assert observations[0, 1] == steps[env] % 101
        steps[env] += 1
        envs.send([0], [env])

    wait_until(lambda: turn() or min(steps) > 3)
    servers[1].kill()
    goal = steps[0] + 20
    wait_until(lambda: turn() or steps[0] > goal)
    servers[1].start()
    goal = steps[3] + 20
    wait_until(lambda: turn() or steps[3] > goal)


def test_with_no_server_left_it_raises(serve, connect):
    server = serve()
    envs = connect(server, reconnect_timeout=0.2, num_workers=2, **QUICK)
    envs.reset()
    server.kill()
    for _ in range(2):
        with pytest.raises(vecenv.ServerLostError, match="reconnect_timeout"):
            envs.step(ZEROS)
    assert not any(fault.recovery or "Restart" in str(fault) for fault in envs.faults)
    assert all("No replacement brought" in str(fault) for fault in envs.faults[:2])


def test_on_fault_raise(serve, connect):
    server = serve()
    envs = connect(server, on_fault="raise")
    first = envs.reset(seed=0)[0]
    server.kill()
    server.start()
    with pytest.raises(vecenv.ServerLostError):
        envs.step(ZEROS)
    assert_identical(envs.reset(seed=0)[0], first)


def test_another_seal_means_a_truncation(serve, connect):
    run_server("--keygen", "other")
    servers = [serve("CartPole-v1"), serve("CartPole-v1", "--seal", "other.key")]
    envs = connect(servers, **QUICK)
    envs.reset(seed=0)
    envs.step(ZEROS)
    servers[0].kill()
    *_, truncated, infos = envs.step(ZEROS)
    assert truncated.tolist() == [True, True, False, False]
    assert "--seal" in str(infos["fault"][0])
    assert not envs.step(ZEROS)[3].any()


def test_a_learner_may_be_quiet_for_longer_than_the_client_timeout(serve, connect):
    server = serve(NATIVE, "--client-timeout", 1)
    quiet, gone = connect(server), connect(server)
    quiet.reset()
    max(psutil.Process().children(), key=lambda child: (child.create_time(), child.pid)).kill()
    server.await_line("pool 2 is closed")
    quiet.step(ZEROS)
    assert not quiet.faults
    with pytest.raises(vecenv.VecEnvError, match="gateway"):
        gone.reset()


@pytest.mark.long
def test_a_cut_link_loses_nothing():
    run_isolated(Path(__file__).with_name("cut_link.py"))


# Starting


def test_no_server_is_an_error_in_the_stated_time():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(vecenv.ServerLostError, match=r"no server answered at .* in 0\.3 s"):
            vecenv.RemoteVectorEnv(f"tcp://127.0.0.1:{silent.getsockname()[1]}", server_timeout=0.3)


def test_a_port_past_65535_does_not_reach_another(serve):
    host, _, port = serve().endpoint.rpartition(":")
    with pytest.raises(ValueError, match="a port up to 65535"):
        vecenv.RemoteVectorEnv(f"{host}:{int(port) + 65536}")


@pytest.mark.parametrize("endpoints", ["", [], "127.0.0.1:5555", "tcp://", [5555], "ipc://a"])
def test_a_bad_endpoint_is_named(endpoints):
    with pytest.raises(ValueError, match="tcp://"):
        vecenv.RemoteVectorEnv(endpoints)


@pytest.mark.parametrize(
    ("other", "says"),
    [
        (["FrozenLake-v1", "--option", "map_name=8x8"], "spaces"),
        (["gymnasium:FrozenLake-v1"], "does not offer"),
        ([NATIVE], "native|does not offer"),
    ],
)
def test_servers_must_agree(serve, connect, other, says):
    with pytest.raises(vecenv.VecEnvError, match=says):
        connect([serve("FrozenLake-v1"), serve(*other)])


# Values


class Peculiar(Exception):
    pass


def raise_peculiar():
    raise Peculiar("of its own")


def test_the_listed_types_cross_and_no_other(serve, connect):
    envs = connect(serve("support:Counter", *OPEN), 1)
    value = [None, True, -(2**63), 0.1, "é", b"\0", (np.float16(1), {1: np.eye(2, dtype="u1")})]
    envs.reset(options={"level": value})
    assert_identical(envs.get_attr("options"), ({"level": value},))
    envs.set_attr("kept", [value])
    assert_identical(envs.get_attr("kept"), (value,))
    for other in ({1}, 2**70, 1j, np.array(["a"]), np.array([None]), print, [{"a": Path()}]):
        with pytest.raises(TypeError, match="cannot cross the network"):
            envs.set_attr("kept", [other])
    with pytest.raises(TypeError, match="Generator cannot cross the network"):
        envs.get_attr("np_random")
    assert envs.step([0])[0][0, 1] == 1 and not envs.faults


def test_an_info_that_cannot_cross_is_an_error(serve, connect):
    envs = connect(serve(as_served([lambda: Fixed(info={"odd": {1}})])), 1)
    with pytest.raises(TypeError, match="set cannot cross the network"):
        envs.reset()


def test_an_unknown_exception_has_its_name_and_traceback(serve, connect):
    envs = connect(serve(as_served(counters(poke=raise_peculiar)), *OPEN))
    with pytest.raises(vecenv.VecEnvError, match=r"(?s)env 2 .*Peculiar: of its own.*in poke"):
        envs.call("poke")


def test_a_request_past_the_servers_limit_is_refused_before_it_is_sent(serve, connect):
    envs = connect(serve("support:Counter", *OPEN, "--max-message", "64KiB"))
    envs.reset()
    with pytest.raises(ValueError, match="--max-message"):
        envs.set_attr("kept", bytes(100_000))
    assert envs.step(ZEROS)[1].all()


class Hoarder(Counter):
    vecenv_complete = True

    def __init__(self):
        super().__init__(start=start_thread)

    def reset(self, **options):
        self.hoard = np.random.default_rng(self.resets).bytes(200_000)
        return super().reset(**options)


def test_a_past_beyond_the_servers_limit_costs_only_the_episodes(serve, connect):
    server = serve(f"{__name__}:Hoarder", "--max-message", "64KiB")
    envs = connect(server, num_workers=2)
    for _ in range(2):
        envs.reset()
        envs.step(ZEROS)
    kill_worker(envs, 0)
    *_, truncated, infos = envs.step(ZEROS)
    assert truncated.tolist() == [True, True, False, False]
    assert "--max-message" in str(infos["fault"][0])
    assert not envs.step(ZEROS)[3].any()


def test_attributes_beyond_the_servers_limit_are_not_silently_lost(serve, connect):
    envs = connect(serve("support:Counter", *OPEN, "--max-message", "64KiB"), 1)
    envs.reset()
    for name in "abcd":
        envs.set_attr(name, [bytes(50_000)])
    os.kill(envs.worker_pids[0], signal.SIGKILL)
    with pytest.raises(vecenv.VecEnvError, match=r"attributes and calls.*--max-message"):
        envs.reset()


def test_an_info_too_deep_for_a_header_is_only_its_envs_error(serve, connect):
    info = []
    for depth in range(70):
        info = [info] if depth < 40 else {"a": info}
    envs = connect(serve(as_served([lambda: Fixed(info=info)]), *OPEN), 1)
    with pytest.raises(ValueError, match="cannot cross the network"):
        envs.reset()
    assert envs.get_attr("render_mode") == (None,)


def test_a_server_that_came_back_with_another_env_gets_another_chance(serve, connect):
    server = serve("FrozenLake-v1")
    envs = connect(server, num_workers=1)
    envs.reset()
    server.kill()
    wrong = serve("FrozenLake-v1", "--option", "map_name=8x8", bind=server.endpoint)
    wrong.await_line("pool 1 is closed")
    wrong.stop()
    server.start()
    assert not envs.step(ZEROS)[3].any()


class Watchful(Counter):
    """Holds what only a pickle can carry, and counts what is unpickled while it is restored."""

    def __init__(self, unpickled):
        super().__init__()
        self.card = None
        sys.addaudithook(
            lambda event, _: event == "pickle.find_class"
            and vecenv.is_replaying()
            and unpickled.add()
        )

    def reset(self, **kwargs):
        self.card = Card(os.path.join)
        return super().reset(**kwargs)


@pytest.mark.parametrize("is_served", [True, False])
def test_only_a_local_worker_unpickles_when_it_restores_a_checkpoint(
    make, serve, connect, is_served
):
    def make_served(factories, **options):
        return connect(serve(as_served(factories), *OPEN), 1, **options)

    unpickled = Dial("unpickled")
    envs = make_from(
        "checkpoint", make_served if is_served else make, lambda: Watchful(unpickled), 1
    )
    envs.reset()
    outgrow_journal(envs)
    envs.reset()
    envs.step([0])
    fault = kill_worker(envs, 0)
    assert (fault.source, fault.recovery) == ("checkpoint", "replayed")
    assert envs.get_attr("resets") == (2,) and (unpickled.get() == 0) == is_served
    assert ("Watchful.card" in fault.lost_state) == is_served
