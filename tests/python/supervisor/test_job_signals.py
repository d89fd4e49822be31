"""The signals that a scheduler sends to every process of a job."""

import contextlib
import ctypes
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import psutil
import pytest

import vecenv
from support import (
    ZEROS,
    Counter,
    Levels,
    assert_twins,
    block_until,
    counters,
    is_gone,
    kill_worker,
    make_from,
    named,
    run,
    standby_of,
    start_script,
    wait_until,
)

JOB_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


def in_status(pid, field):
    """The job's signals in one of the kernel's sets for that process."""
    bits = int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0], 16)
    return {number for number in JOB_SIGNALS if bits >> (number - 1) & 1}


def signal_all(processes, numbers=JOB_SIGNALS):
    for process in processes:
        for number in numbers:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def signal_worker(envs, env=0):
    """Returns once the worker has taken them."""
    pid = envs.worker_pids[env]
    signal_all([psutil.Process(pid)])
    wait_until(lambda: not in_status(pid, "ShdPnd"))


@contextlib.contextmanager
def storm_on(learner):
    """Signals its descendants without a pause. Gives the names of those that it has reached."""
    names, is_over = set(), threading.Event()

    def rage():
        while not is_over.is_set():
            with contextlib.suppress(psutil.NoSuchProcess):
                family = psutil.Process(learner.pid).children(recursive=True)
                signal_all(family)
                names.update(process.name() for process in family)

    thread = threading.Thread(target=rage)
    thread.start()
    try:
        yield names
    finally:
        is_over.set()
        thread.join()


@pytest.mark.parametrize(
    "kind", ["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.long), "native"]
)
def test_a_storm_changes_nothing_from_the_start_through_replays_to_the_close(kind):
    source = f"""
        import gymnasium, vecenv
        from support import assert_twins, kill_with_standby, kill_worker
        calm = gymnasium.make_vec("CartPole-v1", 2, "sync")
        if "{kind}" == "native":
            envs = vecenv.make_vec("native/CartPole-v1", 2, num_workers=2)
        else:
            envs = vecenv.AsyncVectorEnv(calm.env_fns, context="{kind}")
        envs.reset(seed=0), calm.reset(seed=0)
        for kill in (kill_worker, kill_worker if "{kind}" == "native" else kill_with_standby) * 2:
            assert_twins(envs, calm, 100)
            kill(envs, 0)
        assert_twins(envs, calm, 100)
        print([(int(fault.signal), fault.exact) for fault in envs.faults])
        envs.close()
    """
    with start_script(source) as learner, storm_on(learner) as names:
        assert learner.communicate(timeout=110)[0] == f"{[(9, True)] * 4}\n"
    assert {"vecenv-super", "vecenv-worker"} <= names


@pytest.mark.parametrize("kind", ["fork", "forkserver", "native", "remote"])
def test_a_pool_outlives_them_from_its_first_instruction(kind, serve):
    """The learner signals its children as soon as it can see them."""
    opening = {
        "native": "vecenv.make_vec('native/CartPole-v1', 4)",
        "remote": f"vecenv.RemoteVectorEnv(['{serve().endpoint}'], 4)",
    }.get(kind, f"vecenv.AsyncVectorEnv([Counter] * 4, context='{kind}')")
    source = f"""
        import os, signal, vecenv
        from support import ZEROS, Counter
        from vecenv._common import bridge
        def then_signal(launch):
            def launch_and_signal(*arguments):
                learner, outcome = os.getpid(), launch(*arguments)
                if os.getpid() == learner:
                    [child] = open(f"/proc/self/task/{{learner}}/children").read().split()
                    for number in {list(map(int, JOB_SIGNALS))}:
                        os.kill(int(child), number)
                    print("signalled")
                return outcome
            return launch_and_signal
        bridge.launch_fork = then_signal(bridge.launch_fork)
        bridge.launch_program = then_signal(bridge.launch_program)
        envs = {opening}
        envs.reset()
        print(envs.step(ZEROS)[1].sum(), envs.faults, signal.pthread_sigmask(signal.SIG_BLOCK, []))
    """
    with start_script(source) as learner:
        assert learner.communicate(timeout=110)[0] == "signalled\n4.0 [] set()\n"


def test_a_replay_and_its_tracer_outlive_them(make, source):
    def wait_in_a_replay(step):
        while vecenv.is_replaying() and not os.path.exists("go"):
            time.sleep(0.005)

    envs = make_from(source, make, lambda: Levels(effect=wait_in_a_replay), 1)
    calm = gymnasium.vector.SyncVectorEnv([Levels])
    envs.reset(seed=0), calm.reset(seed=0)
    assert_twins(envs, calm, 3)
    supervisor = psutil.Process(envs.worker_pids[0]).parent()

    def signal_the_replay():
        try:
            wait_until(lambda: named("vecenv-guard", supervisor.children(recursive=True)))
            for _ in range(50):
                signal_all([supervisor, *supervisor.children(recursive=True)])
            Path("signalled").touch()
        finally:
            Path("go").touch()

    thread = threading.Thread(target=signal_the_replay)
    thread.start()
    fault = kill_worker(envs, 0)
    assert_twins(envs, calm, 10)
    thread.join()
    signal_worker(envs)
    assert_twins(envs, calm, 10)
    assert envs.faults == [fault] and fault.recovery == "replayed" and Path("signalled").exists()


ENDINGS = {
    "goes on": ("lambda *_: print(envs.step(ZEROS)[0][:, 1], envs.faults, flush=True)", 0),
    "exits": ("lambda *_: sys.exit(print(envs.step(ZEROS)[0][:, 1], envs.faults) or 3)", 3),
    "has no handler": ("signal.SIG_DFL", -signal.SIGTERM),
    "is killed": ("lambda *_: print(envs.step(ZEROS)[0][:, 1], envs.faults, flush=True)", -9),
}


@pytest.mark.parametrize("to_group", [False, True], ids=["each pid", "the group"])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_learners_handler_can_use_the_pool_and_nothing_is_left(ending, to_group):
    handler, code = ENDINGS[ending]
    source = f"""
        import signal, subprocess, sys, vecenv
        from support import ZEROS, counters, standby_of
        children = []
        def start_a_simulator():
            children.append(subprocess.Popen(["sleep", "600"]))
        signal.signal(signal.SIGTERM, {handler})
        hooks = dict(start=start_a_simulator, close=lambda: children[0].terminate())
        envs = vecenv.AsyncVectorEnv(counters(**hooks), context="fork")
        envs.reset()
        print(standby_of(envs), flush=True)
        sys.stdin.read()
    """
    with start_script(source, stdin=subprocess.PIPE, start_new_session=True) as learner:
        learner.stdout.readline()
        family = psutil.Process(learner.pid).children(recursive=True)
        assert named("vecenv-standby", family) and named("sleep", family)
        if to_group:
            os.killpg(learner.pid, signal.SIGTERM)
        else:
            signal_all([*family, psutil.Process(learner.pid)], [signal.SIGCONT, signal.SIGTERM])
        if ending != "has no handler":
            assert learner.stdout.readline() == "[1 1 1 1] []\n"
        if ending == "is killed":
            learner.kill()
        learner.stdin.close()
        assert learner.wait(60) == code
        wait_until(lambda: all(is_gone(process.pid) for process in family), 30)


def test_a_remote_pool_outlives_them_and_its_server_closes_its_envs_on_sigterm(serve, connect):
    Path("served.py").write_text(
        "from pathlib import Path\nfrom support import Counter\n"
        "def make():\n    return Counter(close=Path('closed').touch)\n"
    )
    server = serve("served:make")
    envs = connect(server)
    envs.reset()
    [gateway] = named("vecenv-gateway", psutil.Process().children())
    family = psutil.Process(server.process.pid).children(recursive=True)
    signal_all([gateway, *family])
    assert run(envs, 5) == 5 and envs.faults == []
    signal_all([*family, psutil.Process(server.process.pid)], [signal.SIGTERM])
    assert server.process.wait(60) == 0 and Path("closed").exists()
    assert all(is_gone(process.pid) for process in family)


def read_in_c():
    os.mkfifo("pipe")
    descriptor = os.open("pipe", os.O_RDWR)
    Path("blocked").touch()
    return ctypes.CDLL(None).read(descriptor, ctypes.create_string_buffer(1), 1) == 1


def sleep_in_python():
    Path("blocked").touch()
    began = time.monotonic()
    time.sleep(0.5)
    return time.monotonic() - began >= 0.5


@pytest.mark.parametrize("call", [read_in_c, sleep_in_python])
def test_a_blocking_call_goes_on(make, call):
    envs = make(Counter, 1)
    worker = psutil.Process(envs.worker_pids[0])
    envs.call_async("run", call)
    wait_until(lambda: Path("blocked").exists() and worker.status() == psutil.STATUS_SLEEPING)
    signal_all([worker])
    wait_until(lambda: not in_status(worker.pid, "ShdPnd"))
    if call is read_in_c:
        Path("pipe").write_text("x")
    assert envs.call_wait() == (True,)


def describe_own_signals():
    sets = [in_status("self", field) for field in ("SigBlk", "SigIgn", "SigCgt")]
    return set().union(*sets), {signal.getsignal(number) for number in JOB_SIGNALS}


def start_children():
    """Returns what differs from the defaults in each kind of child, and how each ends."""
    libc, found, codes = ctypes.PyDLL(None), set(), []
    programs = [subprocess.Popen(["sleep", "600"]).pid]
    programs.append(os.posix_spawnp("sleep", ["sleep", "600"], os.environ))
    if (forked_in_c := libc.fork()) == 0:
        Path("forked").touch()
        libc.sleep(600)
        libc._exit(0)
    wait_until(Path("forked").exists)
    for pid in (*programs, forked_in_c):
        found |= in_status(pid, "SigBlk") | in_status(pid, "SigIgn") | in_status(pid, "SigCgt")
        os.kill(pid, signal.SIGTERM)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return found, codes, pool.apply(describe_own_signals)


def test_a_workers_children_have_the_defaults(make, context):
    envs = make(Counter, 1, context=context)
    expected = (set(), [-signal.SIGTERM] * 3, (set(), {signal.SIG_DFL}))
    assert envs.call("run", start_children) == (expected,)
    signal_worker(envs)
    assert envs.call("run", int) == (0,) and envs.faults == []


def borrow_in_python():
    for number in JOB_SIGNALS:
        signal.signal(number, signal.signal(number, print))


def borrow_in_c():
    set_handler = ctypes.CDLL(None).signal
    set_handler.restype, set_handler.argtypes = ctypes.c_void_p, [ctypes.c_int, ctypes.c_void_p]
    for number in JOB_SIGNALS:
        set_handler(number, set_handler(number, signal.SIG_DFL))


def terminate_new_children():
    codes = set()
    for _ in range(10):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[10])
        child.start()
        child.terminate()
        child.join()
        codes.add(child.exitcode)
    return codes


@pytest.mark.parametrize("borrow", [int, borrow_in_python, borrow_in_c])
def test_an_env_may_borrow_them_and_terminate_a_child_at_once(make, borrow):
    envs = make(lambda: Counter(start=borrow), 1)
    signal_worker(envs)
    assert envs.call("run", terminate_new_children) == ({-signal.SIGTERM},)
    assert envs.faults == []


def test_an_envs_handler_stays_and_the_learners_does_not_run(make):
    def handle():
        signal.signal(signal.SIGUSR1, lambda *_: Path("the env's").touch())

    former = signal.signal(signal.SIGTERM, lambda *_: Path("the learner's").touch())
    with open("the learner's, in C", "w") as file:
        faulthandler.register(signal.SIGUSR2, file)
        try:
            envs = make(lambda: Counter(start=handle), 1)
        finally:
            signal.signal(signal.SIGTERM, former)
            faulthandler.unregister(signal.SIGUSR2)
    envs.reset()
    standby_of(envs)
    assert kill_worker(envs, 0).source == "standby"
    signal_worker(envs)
    assert run(envs, 1) == 1 and len(envs.faults) == 1 and Path("the env's").exists()
    assert not Path("the learner's").exists() and not Path(file.name).read_text()


def test_a_handler_that_an_import_sets_is_in_every_worker(make, monkeypatch):
    Path("handling.py").write_text(
        "import os, signal\n"
        "signal.signal(signal.SIGUSR1, lambda *_: open(f'handled {os.getpid()}', 'w').close())\n"
    )
    monkeypatch.setattr(sys, "path", [os.getcwd(), *sys.path])
    envs = make(lambda: __import__("handling") and Counter())
    for env in range(4):
        signal_worker(envs, env)
    envs.reset()
    assert all(Path(f"handled {pid}").exists() for pid in envs.worker_pids)


def test_pygame_does_not_take_sigterm_for_a_closed_window(make):
    def play():
        import pygame

        pygame.display.init()
        block_until("signalled")
        wants_to_quit = bool(pygame.event.get(pygame.QUIT))
        pygame.quit()
        return wants_to_quit

    envs = make(Counter, 1, worker_env={"SDL_VIDEODRIVER": "dummy"})
    worker = psutil.Process(envs.worker_pids[0])
    envs.call_async("run", play)
    wait_until(Path("blocked").exists)
    signal_all([worker])
    wait_until(lambda: not in_status(worker.pid, "ShdPnd"))
    Path("signalled").touch()
    assert envs.call_wait() == (False,)
    signal_worker(envs)
    assert envs.call("run", int) == (0,) and envs.faults == []


def test_an_env_can_still_terminate_its_own_worker(make):
    envs = make(counters(step=lambda: os.kill(os.getpid(), signal.SIGTERM)), on_fault="raise")
    envs.reset()
    with pytest.raises(vecenv.WorkerKilledError, match="SIGTERM"):
        envs.step(ZEROS)


def test_under_nohup_sighup_stays_ignored(make, closing, context):
    former = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        envs = make(Counter, 1, context=context)
        native = closing(vecenv.make_vec("native/CartPole-v1", 1))
    finally:
        signal.signal(signal.SIGHUP, former)
    assert in_status(native.worker_pids[0], "SigIgn") == {signal.SIGHUP}
    command = ["sh", "-c", "kill -HUP $$"]
    assert envs.call("run", subprocess.call, command) == (0,)
    assert envs.call("run", signal.getsignal, signal.SIGHUP) == (signal.SIG_IGN,)
