"""envs.stats(), the server's metrics, process titles, and the line that shows a slow start."""

import os
import pty
import signal
import socket
import subprocess
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import vecenv
from support import (
    ROOT,
    ZEROS,
    Counter,
    block_until,
    counters,
    kill_worker,
    run_script,
    standby_of,
    start_script,
    threaded,
    wait_until,
)
from support.servers import NATIVE, as_served, run_server
from vecenv._learner import bottleneck as _verdict
from vecenv._learner import stats as _stats


def nap(seconds):
    return lambda: time.sleep(seconds)


def stats_of(envs, steps, between=lambda: None):
    envs.reset(seed=0)
    before = envs.stats()
    for _ in range(steps):
        envs.step(np.zeros(envs.num_envs, np.int64))
        between()
    stats = envs.stats(since=before)
    shares = [value for name, value in stats.scalars().items() if name.endswith("_share")]
    assert len(shares) == 4 and sum(shares) == pytest.approx(1)
    assert stats.steps == steps * envs.num_envs
    return stats


def test_a_slow_learner(make):
    stats = stats_of(make(Counter), 6, nap(0.1))
    assert stats.bottleneck == "learner" and "step_async" in stats.verdict


def test_work_that_the_learner_overlaps_is_not_the_bottleneck(make):
    envs = make(lambda: Counter(step=nap(0.05)), 2)
    envs.reset()
    for _ in range(5):
        envs.step_async([0, 0])
        time.sleep(0.1)
        envs.step_wait()
    assert envs.stats().bottleneck == "learner"


@pytest.mark.parametrize("replay", [True, False])
def test_a_straggler(make, replay):
    stats = stats_of(make(counters(step=nap(0.1)), replay=replay), 6)
    assert stats.bottleneck == "straggler" and "worker 2 (env 2)" in stats.verdict
    assert stats.workers[2].step_p50 > 0.094 > stats.workers[0].step_p50


def test_slow_resets(make, mode):
    envs = make(lambda: Counter(3, reset=nap(0.1)), num_workers=2, autoreset_mode=mode)
    envs.reset()
    for _ in range(8):
        if envs.step(ZEROS)[2].all() and mode == "Disabled":
            envs.reset()
    stats = envs.stats()
    assert stats.bottleneck == "resets" and "batch_size" in stats.verdict
    assert stats.workers[0].reset_mean >= 0.1 > stats.workers[0].step_p99


@pytest.mark.parametrize(("num_workers", "advice"), [(1, "raise num_workers"), (None, "more envs")])
def test_envs_that_wait_are_not_said_to_work(make, num_workers, advice):
    envs = make(lambda: Counter(step=nap(0.02)), 16 if num_workers else 1, num_workers=num_workers)
    envs.reset()
    before = envs.stats()

    def verdict():
        """Asked again and again, since a busy machine may be the bottleneck for a while."""
        nonlocal before
        for _ in range(1 if num_workers else 10):
            envs.step(np.zeros(envs.num_envs, np.int64))
        before = envs.stats(since=before)
        return before.bottleneck == "envs" and before.verdict

    assert advice in wait_until(lambda: "waiting for a timer" in (text := verdict() or "") and text)


@pytest.fixture
def one_core():
    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(everywhere)])
    yield
    os.sched_setaffinity(0, everywhere)


def test_too_many_workers(closing, one_core):
    stats = stats_of(closing(vecenv.make_vec(NATIVE, 48, num_workers=48)), 500)
    assert stats.bottleneck == "workers" and "48 workers" in stats.verdict


def verdict_with(envs, **changes):
    return _stats.stats_from({**envs._pool.counters(), **changes})


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="the kernel does not tell")
def test_cores_that_another_program_uses(make, one_core):
    envs = make(lambda: Counter(step=lambda: sum(range(500_000))), 1)
    with subprocess.Popen(["sh", "-c", "while :; do :; done"]) as hog:
        try:
            stats = stats_of(envs, 30)
        finally:
            hog.kill()
    assert stats.bottleneck == "cores" and "other programs" in stats.verdict
    queued = envs._pool.counters()["workers"][0]["queued_seconds"]
    assert verdict_with(envs, learner_cpu_seconds=queued).bottleneck != "cores"


@pytest.mark.parametrize(
    ("learning", "stepping", "bottleneck", "words"),
    [
        (8, 2, "learner", "speed it up"),
        (8, 20, "envs", "own work"),
        (100, 2, "learner", "has not stepped for 100 s"),
        (100, 500, "idle", "for 100 s"),
    ],
)
def test_the_verdict_right_after_a_long_update(make, learning, stepping, bottleneck, words):
    envs = make(Counter, 1)
    stats_of(envs, 1)
    times = {"seconds": learning + stepping, "learner_seconds": learning, "env_seconds": stepping}
    counters = {**envs._pool.counters(), **times, "quiet_seconds": learning, "steps": 2048}
    stats = _stats.stats_from(counters)
    assert stats.bottleneck == bottleneck and words in stats.verdict
    counters["workers"][0].update(state="step", state_seconds=0.0)
    assert _stats.stats_from(counters).bottleneck in ("learner", "envs")


@pytest.mark.parametrize(("step", "bottleneck"), [(50e-6, "workers"), (2e-3, "envs")])
def test_short_steps_on_crowded_cores_should_be_packed(make, step, bottleneck):
    envs = make(Counter)
    stats_of(envs, 1)
    workers = [{**own, "busy_seconds": step} for own in envs._pool.counters()["workers"]]
    others = ("learner", "slowest", "transport", "reset", "quiet")
    times = {f"{name}_seconds": 0 for name in others} | {"env_seconds": 4 * step}
    stats = verdict_with(envs, workers=workers, cores=1, seconds=4 * step, **times)
    assert stats.bottleneck == bottleneck


def test_a_first_ready_learner_is_not_told_to_become_one(make):
    envs = make(Counter, batch_size=2)
    envs.async_reset()
    for _ in range(5):
        envs.send([0, 0], envs.recv()[4]["env_id"])
        time.sleep(0.05)
    assert envs.stats().verdict.endswith("speed it up, or raise batch_size.")


def test_a_stuck_env_is_named_while_the_others_go_on(make, monkeypatch):
    monkeypatch.setattr(_verdict, "_STUCK_SECONDS", 0.2)
    envs = make(counters(step=lambda: block_until("go")), batch_size=1)
    envs.async_reset()

    def is_named():
        envs.send([0], envs.recv()[4]["env_id"])
        return envs.stats().verdict.startswith("Worker 2 (env 2) has been in a step")

    assert wait_until(is_named, 20)
    Path("go").touch()


def test_a_stopped_worker_is_not_blamed_on_the_learner(make, monkeypatch):
    monkeypatch.setattr(_verdict, "_STUCK_SECONDS", 0.2)
    envs = make(Counter)
    stats_of(envs, 3)
    pid = envs.worker_pids[1]
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: envs.stats().verdict.startswith("Worker 1 (env 1) is stopped"), 20)
        assert [own.state for own in envs.stats().workers] == ["idle", "stopped", "idle", "idle"]
    finally:
        os.kill(pid, signal.SIGCONT)


def test_slow_envs(make):
    stats = stats_of(make(lambda: Counter(step=nap(0.05)), 2, num_workers=1), 5)
    assert stats.bottleneck == "envs" and stats.slowest_share == 0


def test_a_long_step_among_thousands_of_quick_ones_is_counted(closing):
    envs = closing(
        vecenv.make_vec(
            "native/Synthetic-v0",
            1,
            failure="hang",
            fail_at=5000,
            episode_length=10**6,
            step_timeout=0.5,
        )
    )
    stats = stats_of(envs, 6000)
    assert stats.faults == 1 and (stats.env_share + stats.slowest_share) * stats.seconds > 0.45


def test_first_ready_counts_what_was_stepped(make):
    envs = make(counters(step=lambda: block_until("go")), batch_size=1)
    envs.async_reset()
    sent = 0
    while sent < 30 or not Path("blocked").exists():
        envs.send([0], envs.recv()[4]["env_id"])
        sent += 1
    Path("go").touch()
    for _ in range(4):
        envs.recv()
    stats = envs.stats()
    assert stats.steps == sent and stats.slowest_share == 0
    assert stats.workers[2].steps_per_second * stats.seconds == pytest.approx(1)


def test_another_thread_sees_a_stuck_step(make, monkeypatch):
    envs = make(counters(step=lambda: block_until("go")))
    assert envs.stats().verdict == "Nothing has been stepped yet."
    envs.reset()
    stepping = threading.Thread(target=envs.step, args=[ZEROS])
    stepping.start()
    wait_until(lambda: envs.stats().workers[2].state_seconds > 0.3 and Path("blocked").exists())
    wait_until(lambda: envs.stats().steps == 3)
    before = envs.stats()
    monkeypatch.setattr(_verdict, "_STUCK_SECONDS", 1000)
    early = envs.stats(since=before)
    monkeypatch.setattr(_verdict, "_STUCK_SECONDS", 0.3)
    stats = envs.stats(since=before)
    Path("go").touch()
    stepping.join()
    assert [own.state for own in stats.workers] == ["idle", "idle", "step", "idle"]
    assert early.bottleneck == "unknown"
    assert stats.bottleneck == "stuck" and "Worker 2 (env 2) has been in a step" in stats.verdict


def test_a_leak_into_the_learners_free_heap_shows(make):
    # Small enough to come from the heap, where every other one leaves a hole.
    pieces = [b"x" * (100_000 + index) for index in range(1000)]
    del pieces[::2]
    kept = []
    envs = make(counters(step=lambda: kept.extend(b"y" * (90_000 + i) for i in range(400))))
    envs.reset()
    leaker = psutil.Process(envs.worker_pids[2])
    before, resident = envs.stats().workers[2].private_bytes, leaker.memory_info().rss
    envs.step(ZEROS)
    assert leaker.memory_info().rss - resident > 30 << 20
    assert envs.stats().workers[2].private_bytes - before > 30 << 20


def test_a_leak_into_a_heap_that_cannot_be_trimmed_shows_at_the_next_weighing():
    run_script("""
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np, vecenv
        from support import ZEROS, counters, wait_until

        def learn():
            # The first raises glibc's thresholds, so the second stays atop this thread's arena.
            for size in (30 << 20, 25 << 20):
                np.ones(size, np.uint8)
            kept = []
            leak = lambda: kept.append(np.ones(20 << 20, np.uint8))
            envs = vecenv.AsyncVectorEnv(counters(step=leak), context="fork")
            envs.reset()
            envs.stats()
            before = envs.stats()
            envs.step(ZEROS)
            stats = envs.stats(since=before)
            assert stats.workers[2].memory_growth * stats.seconds < 5 << 20
            wait_until(lambda: envs.stats().workers[2].private_bytes > 20 << 20)

        ThreadPoolExecutor().submit(learn).result()
    """)


def test_standbys_and_failed_attempts_are_not_counted(make):
    def greet():
        with socket.socket(type=socket.SOCK_DGRAM) as caller:
            caller.sendto(b"hello", address)

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        address = listener.getsockname()
        envs = make([Counter, threaded(lambda: Counter(step=greet))])
        envs.reset()
        envs.step([0, 0])
        psutil.Process(standby_of(envs, 0)).kill()
        # The guard ends the first replacement before it can greet again.
        assert "was stopped in its replay" in str(kill_worker(envs, 1))
    stats = envs.stats()
    assert [own.pid for own in stats.workers] == list(envs.worker_pids)
    assert [own.restarts for own in stats.workers] == [0, 1] and stats.faults == 1


def test_memory_its_trend_and_restarts(make):
    kept = []
    envs = make(counters(step=lambda: kept.append(np.ones(1 << 20))))
    stats = stats_of(envs, 8)
    leaker, other = stats.workers[2], stats.workers[0]
    assert 60 << 20 < leaker.private_bytes - other.private_bytes < 80 << 20
    assert leaker.memory_growth * stats.seconds > 60 << 20 > other.memory_growth * stats.seconds
    wait_until(lambda: envs.step(ZEROS) and (envs.stats().workers[2].memory_growth or 0) > 0)
    kill_worker(envs, 1)
    stats = envs.stats()
    assert [own.restarts for own in stats.workers] == [0, 1, 0, 0] and stats.faults == 1
    assert [own.pid for own in stats.workers] == envs.worker_pids


def test_scalars_leave_out_what_is_unknown(make):
    stats = stats_of(make(Counter), 3)
    scalars = stats.scalars(per_worker=True)
    assert all(type(value) is float for value in scalars.values())
    assert scalars["vecenv/private_bytes"] == sum(own.private_bytes for own in stats.workers)
    assert scalars["vecenv/worker3/step_p99"] == stats.workers[3].step_p99
    assert stats.workers[0].gpu_bytes is None and not any("gpu" in name for name in scalars)
    assert stats.verdict in str(stats)


def test_misuse(make):
    envs, other = make(Counter), make(Counter)
    for since in (other.stats(), 5):
        with pytest.raises(ValueError, match="these same envs"):
            envs.stats(since)
    envs.close()
    with pytest.raises(gymnasium.error.ClosedEnvironmentError):
        envs.stats()


def test_gpu_memory_is_what_nvml_can_tell(monkeypatch):
    source = ROOT / "tests/c/doubles/nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", "libnvidia-ml.so.1"], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", os.getcwd())
    output = run_script("""
        import pathlib, support, vecenv
        envs = vecenv.AsyncVectorEnv([support.Counter] * 4, context="fork")
        envs.call_each("run", [[lambda: setattr(support, "held", open("nvidiactl", "w"))]] * 3
                       + [[int]])
        both, unknown, _, closed = envs.worker_pids
        pathlib.Path("nvml").write_text(
            f"0 C {both} 100\\n0 G {both} 100\\n1 G {both} 20\\n"
            f"0 C {unknown} -1\\n0 C {closed} 7\\n"
        )
        print([own.gpu_bytes for own in envs.stats().workers])
    """)
    assert output == "[120, None, None, None]\n"


# Servers


def scrape(url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    families = text_string_to_metric_families(opener.open(url, timeout=60).read().decode())
    return [sample for family in families for sample in family.samples]


def test_a_client_and_its_servers_metrics_agree(serve, connect):
    server = serve(as_served(counters(step=nap(0.1))), "--metrics", "0")
    url, port = server.await_line(r"metrics at (http://127.0.0.1:(\d+)/metrics)").groups()
    assert [(own.name, own.value) for own in scrape(url)] == [("vecenv_pools", 0)]
    envs = connect(server, num_workers=4)
    stats = stats_of(envs, 5)
    assert stats.bottleneck == "straggler" and "worker 2" in stats.verdict
    assert stats.workers[2].private_bytes is None and stats.workers[2].state == "idle"
    kill_worker(envs, 0)

    silent = [socket.create_connection(("127.0.0.1", int(port))) for _ in range(40)]
    samples = scrape(url)
    for connection in silent:
        connection.close()

    def values(name, **labels):
        found = [own for own in samples if own.name == f"vecenv_{name}"]
        return [own.value for own in found if labels.items() <= own.labels.items()]

    assert values("pool_steps_total", pool="1") == [20]
    assert values("worker_restarts_total") == [1, 0, 0, 0]
    assert values("pool_slowest_seconds_total")[0] > 0.3
    assert values("worker_step_seconds_bucket", le="0.03125", worker="2") == [0]
    assert values("worker_step_seconds_count") == [5] * 4
    assert min(values("worker_private_bytes")) > 0 and values("worker_gpu_bytes") == []
    with pytest.raises(urllib.error.HTTPError, match="404"):
        scrape(f"{url}more")


def test_no_counter_falls_when_a_long_wait_ends(serve, connect):
    """Prometheus would take that for a restart, and show a spike."""
    server = serve(as_served(counters(step=lambda: block_until("go"))), "--metrics", "0")
    url = server.await_line(r"metrics at (\S+)")[1]
    envs = connect(server, num_workers=4)

    def read():
        return {own.name: own.value for own in scrape(url) if own.name.startswith("vecenv_pool_")}

    envs.reset()
    envs.step_async(ZEROS)
    wait_until(lambda: read()["vecenv_pool_waiting_seconds"] > 0.3)
    during = read()
    Path("go").touch()
    envs.step_wait()
    after = read()
    assert after["vecenv_pool_waiting_seconds"] == 0
    assert [name for name in after if "_total" in name and after[name] < during[name] - 1e-6] == []


@pytest.mark.parametrize("address", ["70000", "somewhere:80", "127.0.0.1:", "[:1"])
def test_a_bad_metrics_address_is_named(address, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.getcwd())
    ended = run_server("--env", NATIVE, "--bind", "tcp://127.0.0.1:*", "--metrics", address)
    assert ended.returncode == 1 and "--metrics takes a port" in ended.stderr


# What a person sees


def test_titles(make, closing, context):
    for envs in (
        make(Counter, 3, num_workers=2, context=context),
        closing(vecenv.make_vec(NATIVE, 3, num_workers=2)),
    ):
        workers = [psutil.Process(pid) for pid in envs.worker_pids[1:]]
        titles = [" ".join(own.cmdline()) for own in [*workers, workers[0].parent()]]
        assert titles == [
            f"vecenv-worker 0 of pid {os.getpid()}, envs 0 to 1",
            f"vecenv-worker 1 of pid {os.getpid()}, env 2",
            f"vecenv-super of pid {os.getpid()}",
        ]
        assert workers[0].name() == "vecenv-worker" and "PATH" in workers[0].environ()


SLOW_START = """
    import fcntl, os, support, termios, vecenv
    if os.isatty(2):
        fcntl.ioctl(2, termios.TIOCSCTTY, 0)
    vecenv.AsyncVectorEnv(support.counters(3, start=lambda: support.block_until("go"))).close()
"""


def test_a_slow_start_is_shown_on_a_terminal_and_only_there(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with start_script(SLOW_START, stderr=subprocess.PIPE) as piped:
        wait_until(Path("blocked").exists)
        screen, terminal = pty.openpty()
        with start_script(SLOW_START, stderr=terminal, start_new_session=True):
            os.close(terminal)
            shown = b""
            while b"vecenv: 3 of 4 envs are built" not in shown:
                shown += os.read(screen, 1000)
            Path("go").touch()
            while not shown.endswith(b"\r\x1b[K"):
                shown += os.read(screen, 1000)
        os.close(screen)
        assert piped.communicate()[1] == ""
