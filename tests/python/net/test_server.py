"""vecenv-server as its operator sees it: flags, keys, limits and its end."""

import os
import stat
import subprocess
from pathlib import Path

import psutil
import pytest
import zmq

import vecenv
from support import (
    ROOT,
    ZEROS,
    Counter,
    assert_identical,
    forever,
    is_gone,
    start_script,
    wait_until,
)
from support.manual import expanded
from support.servers import NATIVE, as_served, run_server
from support.small_client import Client
from vecenv._learner import server_program


def test_help_and_version():
    assert run_server("--version").stdout == f"vecenv-server {vecenv.__version__}, protocol 1\n"
    manual = expanded("commands.md")
    flags = [word for word in run_server("--help").stdout.split() if word.startswith("--")]
    assert len(flags) > 20 and [flag for flag in flags if flag not in manual] == []


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--bind", "tcp://0.0.0.0:*"], "--key and --clients"),
        (["--bind", "tcp://*:*"], "--insecure"),
        (["--bind", "ipc://socket"], "such as tcp://"),
        (["--bind", "tcp://127.0.0.1:99999"], "a port up to 65535"),
        (["--bind", "tcp://127.0.0.1:-1"], "a port up to 65535"),
        (["--bind", "tcp://127.0.0.1:55x5"], "a port up to 65535"),
        (["--metrics", "65536"], "--metrics takes a port"),
        (["--key", "server.key"], "go together"),
        (["--key", "absent.key", "--clients", "absent.pub"], "cannot read the key file absent.key"),
        (["--max-envs", "1.5"], "--max-envs takes N"),
        (["--memory-limit", "much"], "--memory-limit takes SIZE"),
        (["--colour"], "--colour is not a flag"),
        (["--max-e", "1"], "--max-e is not a flag"),
        (["--option", "size=[1,2]"], "begins with a bracket"),
        (["--env", "native/Absent-v0"], "native/Absent-v0"),
        (["--env", "Absent-v0"], "NameNotFound"),
        (["--env", "json:absent"], "has no attribute 'absent'"),
        (["--env", "CartPole-v1", "--python", "/bin/false"], "--python"),
    ],
)
def test_a_bad_command_line_is_named(flags, says, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.getcwd())
    ended = run_server("--env", NATIVE, "--bind", "tcp://127.0.0.1:*", *flags)
    assert ended.returncode != 0 and says in ended.stderr and "ready" not in ended.stderr


def test_a_port_in_use_is_named(serve):
    assert "cannot bind" in run_server("--env", NATIVE, "--bind", serve().endpoint).stderr


def test_a_native_env_needs_no_python(serve, connect):
    server = serve(NATIVE, "--python", "/absent")
    connect(server).reset()
    tree = psutil.Process(server.process.pid)
    for process in [tree, *tree.children(recursive=True)]:
        assert Path(process.exe()).name in ("vecenv-server", "vecenv-worker")
        assert not any("libpython" in mapped.path for mapped in process.memory_maps())


def test_a_plug_in_with_options(serve, connect, closing):
    source = ROOT / "examples/corridor.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, f"-I{ROOT}/include", "-oc.so"], check=True)
    remote = connect(serve("./c.so", "--option", "length=7"))
    local = closing(vecenv.make_vec("./c.so", 4, length=7))
    assert remote.observation_space == local.observation_space
    assert_identical(remote.reset(seed=1), local.reset(seed=1))


def test_clients_choose_among_the_operators_envs(serve, connect):
    server = serve(NATIVE, "--env", "Pendulum-v1")
    assert connect(server, env="Pendulum-v1").single_observation_space.shape == (3,)
    with pytest.raises(vecenv.VecEnvError, match=r"does not offer.*Pendulum-v1"):
        connect(server, env="Acrobot-v1")


@pytest.mark.parametrize("allowed", ["length", "*"])
def test_only_allowed_names_are_reached(serve, connect, allowed):
    envs = connect(serve("support:Counter", "--allow-call", allowed, "--allow-set", "reward"))
    envs.reset()
    envs.set_attr("reward", 2.0)
    assert envs.get_attr("length") == (100,) * 4
    for name in ["_run_hook", "__class__", *([] if allowed == "*" else ["poke", "reward"])]:
        with pytest.raises(AttributeError, match="--allow-call"):
            envs.call(name)
    with pytest.raises(AttributeError, match="--allow-set"):
        envs.set_attr("length", 1)
    assert envs.step(ZEROS)[1].tolist() == [2] * 4


def test_room_is_limited_and_given_back(serve, connect):
    server = serve(NATIVE, "--max-envs", 10, "--max-clients", 2)
    first = connect(server, 8)
    with pytest.raises(vecenv.VecEnvError, match="room for 2 more envs, not 3"):
        connect(server, 3)
    connect(server, 1)
    with pytest.raises(vecenv.VecEnvError, match="--max-clients 2"):
        connect(server, 1)
    first.close()
    connect(server, 9).reset()


@pytest.mark.parametrize("says_farewell", [True, False])
def test_a_vanished_clients_workers_are_reclaimed(serve, says_farewell):
    server = serve(NATIVE, "--client-timeout", 600 if says_farewell else 1)
    source = f"""
        import signal, vecenv
        envs = vecenv.RemoteVectorEnv({server.endpoint!r}, 4, num_workers=2)
        print(*envs.worker_pids, flush=True)
        signal.pause()
    """
    with start_script(source) as learner:
        workers = list(map(int, learner.stdout.readline().split()))
        (gateway,) = psutil.Process(learner.pid).children()
        if not says_farewell:
            gateway.kill()
        learner.kill()
    server.await_line("pool 1 is closed")
    assert len(workers) == 4
    wait_until(lambda: all(map(is_gone, [*workers, gateway.pid])))


def test_a_clients_grace_outlasts_neither_it_nor_sigterm(serve):
    stuck = as_served([lambda: Counter(reset=forever)])
    left, stopped = (serve(stuck, "--client-timeout", seconds) for seconds in (2, 600))
    for server in (left, stopped):
        client = Client(server.endpoint, 1)
        client.send("work", seq=1, items=[{"worker": 0, "op": "reset"}])
        wait_until(lambda own=client: own.send("ping") or Path("blocked").exists())
        Path("blocked").unlink()
        client.send("close", grace=1e9)
        server.await_line("its client closed it")
    stopped.process.terminate()
    left.await_line("pool 1 is closed")
    assert stopped.process.wait(60) == 0


def test_sigterm_closes_the_envs_and_leaves_nothing(serve, connect):
    factories = [lambda env=env: Counter(close=Path(f"closed{env}").touch) for env in range(4)]
    server = serve(as_served(factories))
    connect(server).reset()
    tree = psutil.Process(server.process.pid).children(recursive=True)
    server.stop()
    assert len(list(Path().glob("closed?"))) == 4 and all(is_gone(own.pid) for own in tree)
    assert server.log.endswith(" stopped\n")


def test_a_killed_server_leaves_no_worker(serve, connect):
    server = serve("support:Counter")
    connect(server).reset()
    tree = psutil.Process(server.process.pid).children(recursive=True)
    server.kill()
    wait_until(lambda: all(is_gone(own.pid) for own in tree))


def test_until_eof(monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.getcwd())
    flags = ["--env", NATIVE, "--bind", "tcp://127.0.0.1:*", "--until-eof"]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*server_program.command(), *flags], **pipes) as server:
        assert "ready on" in server.stderr.readline()
        assert server.communicate("ignored", timeout=60)[1].endswith(" stopped\n")
    assert server.returncode == 0


# Keys


@pytest.fixture
def keys():
    for name in ("server", "client", "stranger"):
        assert run_server("--keygen", name).returncode == 0
    return ["--key", "server.key", "--clients", "client.pub"]


def test_keygen_keeps_a_secret_private_and_replaces_nothing(keys):
    secret = Path("server.key").read_bytes()
    assert stat.S_IMODE(Path("server.key").stat().st_mode) == 0o600
    assert "File exists" in run_server("--keygen", "server").stderr
    assert Path("server.key").read_bytes() == secret


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ({}, "may need keys"),
        ({"key": "stranger.key", "server_key": "server.pub"}, "not in its --clients file"),
        ({"key": "client.key", "server_key": "stranger.pub"}, "not its public key"),
        ({"key": "client.pub", "server_key": "server.pub"}, "line 1 of client.pub is a public key"),
        ({"key": "client.key"}, "needs both"),
    ],
)
def test_a_wrong_key_is_named(serve, connect, keys, given, says):
    server = serve(NATIVE, *keys)
    with pytest.raises((vecenv.VecEnvError, ValueError), match=says):
        connect(server, **given)
    assert "opened" not in server.log
    connect(server, key="client.key", server_key="server.pub").reset()


def test_a_server_that_comes_back_with_other_clients_is_named_and_not_hammered(
    serve, connect, keys
):
    server = serve(NATIVE, *keys)
    patience = {"server_timeout": 0.5, "reconnect_timeout": 1}
    envs = connect(server, key="client.key", server_key="server.pub", **patience)
    envs.reset()
    server.kill()
    Path("client.pub").write_text(Path("stranger.pub").read_text())
    server.start()
    with pytest.raises(vecenv.ServerLostError, match="not in its --clients file"):
        envs.step(ZEROS)
    assert "refused a client" in server.log and "refusals are many" not in server.log


def test_keys_for_a_server_that_has_none(serve, connect, keys):
    with pytest.raises(vecenv.VecEnvError, match="no --key"):
        connect(serve(), key="client.key", server_key="server.pub")


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: f"\n \t\r\n{text}\n\r\n",
        lambda text: "\ufeff" + text.rstrip(),
        lambda text: f"# Ours\n  {text.rstrip()}  a comment\n",
    ],
)
def test_key_files_survive_editors(serve, connect, keys, edit):
    Path("client.pub").write_text(Path("stranger.pub").read_text() + Path("client.pub").read_text())
    for path in [*Path().glob("*.key"), *Path().glob("*.pub")]:
        path.write_bytes(edit(path.read_text()).encode())
    connect(serve(NATIVE, *keys), key="client.key", server_key="server.pub").reset()


def test_keys_of_the_first_format_open(serve, connect):
    secret = b"0" * 40
    Path("a.key").write_bytes(b"vecenv-secret-1 " + secret)
    Path("a.pub").write_bytes(b"vecenv-public-1 " + zmq.curve_public(secret))
    server = serve(NATIVE, "--key", "a.key", "--clients", "a.pub")
    connect(server, key="a.key", server_key="a.pub").reset()
