"""An operation with no deadline ends once it has stopped using the processor."""

import contextlib
import os
import pdb
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import pytest

import vecenv
from support import (
    ZEROS,
    Counter,
    be_killed,
    counters,
    forever,
    kill_worker,
    make_from,
    once,
    start_script,
    wait_until,
)
from support.servers import as_served

LIMIT = 0.5
SPIN = "import os\nwhile not os.path.exists('go'): pass"


def deadlock():
    threading.Event().wait()


def deadlock_beside_a_ticking_thread():
    def tick():
        while True:
            time.sleep(0.05)

    threading.Thread(target=tick, daemon=True).start()
    deadlock()


def deadlock_with_a_child():
    subprocess.run(["sleep", "600"])


def assert_idle(fault, phase, function="deadlock"):
    assert type(fault) is vecenv.WorkerTimeoutError and fault.phase == phase
    assert f"idle_timeout ({LIMIT} s)" in str(fault) and function in fault.stack


@pytest.mark.parametrize(
    "deed", [deadlock, deadlock_beside_a_ticking_thread, deadlock_with_a_child]
)
def test_a_deadlocked_step_is_replaced(make, deed):
    envs = make(counters(step=once("stuck", deed)), idle_timeout=LIMIT)
    envs.reset()
    fault = envs.step(ZEROS)[4]["fault"][2]
    assert_idle(fault, "step", deed.__name__)
    assert fault.recovery == "replayed"


def test_the_heartbeat_and_the_stack_of_a_stall_are_no_use(make, caplog):
    def start():
        # Copying this many page tables takes more than the allowance for background work.
        start.ballast = [b"x" * 3000 + bytes(n % 7) for n in range(100_000)]

    factories = [lambda: Counter(start=start, step=deadlock)]
    envs = make(
        factories, idle_timeout=LIMIT, stall_warning=0.05, heartbeat_timeout=1, on_fault="raise"
    )
    envs.reset()
    with pytest.raises(vecenv.WorkerTimeoutError) as caught:
        envs.step([0])
    assert_idle(caught.value, "step")
    assert "in deadlock" in caplog.text


@pytest.mark.parametrize(("hook", "phase"), [("start",) * 2, ("reset",) * 2, ("poke", "call")])
def test_other_phases(make, hook, phase):
    with pytest.raises(vecenv.WorkerTimeoutError) as caught:
        envs = make(counters(**{hook: deadlock}), idle_timeout=LIMIT, on_fault="raise")
        envs.reset()
        envs.call("poke")
    assert_idle(caught.value, phase)


def test_a_deadlock_in_a_replay(make):
    def step():
        if vecenv.is_replaying():
            deadlock()

    envs = make(counters(step=step), idle_timeout=LIMIT)
    envs.reset()
    envs.step(ZEROS)
    kill_worker(envs, 2)
    envs.step(ZEROS)
    assert_idle(envs.faults[1], "replay")


class Saved(Counter):
    def vecenv_save(self):
        self._run_hook("save")
        return self.resets

    def vecenv_restore(self, state):
        self._run_hook("restore")
        self.resets = state


def test_a_deadlock_in_a_checkpoint(make):
    envs = make([lambda: Saved(save=once("stuck", deadlock))], idle_timeout=LIMIT, reset_timeout=99)
    wait_until(lambda: envs.reset() and envs.faults)
    assert_idle(envs.faults[0], "reset", "vecenv_save")


def test_a_restore_gets_the_longest_deadline(make):
    def factory():
        return Saved(
            save=Path("saved").touch, restore=once("stuck", forever), step2=once("x", be_killed)
        )

    envs = make_from("checkpoint", make, [factory], step_timeout=1, reset_timeout=2)
    wait_until(lambda: envs.reset() and Path("saved").exists())
    envs.step([0])
    envs.step([0])
    fault = envs.faults[1]
    assert type(fault) is vecenv.WorkerTimeoutError and fault.phase == "replay"
    assert "(2 s)" in str(fault) and "vecenv_restore" in fault.stack


def test_a_native_env(closing):
    options = {"failure": "hang", "fail_at": 1, "on_fault": "raise", "idle_timeout": LIMIT}
    envs = closing(vecenv.make_vec("native/Synthetic-v0", 1, **options))
    envs.reset()
    with pytest.raises(vecenv.WorkerTimeoutError, match="idle_timeout"):
        for _ in range(3):
            envs.step([0])


def test_behind_a_server(serve, connect):
    server = serve(
        as_served(counters(step=once("stuck", lambda: time.sleep(600)))), "--idle-timeout", LIMIT
    )
    envs = connect(server, num_workers=None)
    envs.reset()
    assert_idle(envs.step(ZEROS)[4]["fault"][2], "step", "step")


def await_release():
    """Uses no processor time until `release`."""
    Path("blocked").touch()
    Path("gate").read_bytes()


def release():
    Path("go").touch()
    with contextlib.suppress(OSError):
        os.close(os.open("gate", os.O_WRONLY | os.O_NONBLOCK))


@pytest.fixture
def outlast_the_limit(make):
    """Returns once two deadlocks in a row have been ended."""
    os.mkfifo("gate")

    def outlast():
        wait_until(Path("blocked").exists)
        for _ in range(2):
            with pytest.raises(vecenv.WorkerTimeoutError):
                make([lambda: Counter(start=deadlock)], idle_timeout=LIMIT)

    return outlast


def wait_for_a_thread():
    threading.Thread(target=exec, args=(SPIN, {})).start()
    await_release()


def wait_for_a_grandchild():
    subprocess.Popen(["sh", "-c", '"$0" -c "$1"; :', sys.executable, SPIN])
    await_release()


def wait_for_a_daemon():
    subprocess.run(["sh", "-c", '"$0" -c "$1" &', sys.executable, SPIN], start_new_session=True)
    await_release()


def wait_for_brief_children():
    subprocess.Popen(["sh", "-c", 'until [ -e go ]; do "$0" -S -c pass; done', sys.executable])
    await_release()


def wait_for_a_stopped_child():
    with subprocess.Popen(["sleep", "600"]) as child:
        child.send_signal(signal.SIGSTOP)
        await_release()
        child.kill()


def poll_slowly():
    Path("blocked").touch()
    while not Path("go").exists():
        time.sleep(LIMIT / 3)


def stop_in_pdb():
    class Keyboard:
        def readline(self):
            await_release()
            return "continue\n"

    pdb.Pdb(stdin=Keyboard(), stdout=sys.stderr, nosigint=True).set_trace()
    return None


def assert_spared(envs, outlast_the_limit):
    envs.reset()
    envs.step_async([0] * envs.num_envs)
    outlast_the_limit()
    release()
    assert envs.step_wait(30)[1].all() and envs.faults == []


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "deed",
    [
        wait_for_a_thread,
        wait_for_a_grandchild,
        wait_for_a_daemon,
        wait_for_brief_children,
        wait_for_a_stopped_child,
        poll_slowly,
        stop_in_pdb,
    ],
)
def test_work_elsewhere_and_a_debugger_are_spared(make, outlast_the_limit, deed):
    # The other three workers wait for the learner all the while.
    assert_spared(make(counters(step=deed), idle_timeout=LIMIT), outlast_the_limit)


@pytest.mark.parametrize(
    "options", [{"idle_timeout": None}, {"idle_timeout": LIMIT, "step_timeout": 100}], ids=str
)
def test_none_or_a_deadline_turns_it_off(make, outlast_the_limit, options):
    assert_spared(make(counters(step=await_release), **options), outlast_the_limit)


@pytest.mark.parametrize("replay", [True, False])
def test_an_env_that_forbids_replay_is_spared(make, outlast_the_limit, replay):
    class Robot(Counter):
        vecenv_replay = False

    factories = [lambda: gymnasium.Wrapper(Robot(step=await_release))]
    assert_spared(make(factories, idle_timeout=LIMIT, replay=replay), outlast_the_limit)


def test_a_worker_whose_learner_is_stopped_is_spared(outlast_the_limit):
    with start_script(f"""
        import os, signal, psutil, vecenv
        from pathlib import Path
        from support import Counter
        def step():
            os.kill(psutil.Process().parent().ppid(), signal.SIGSTOP)
            Path("blocked").touch()
            Path("gate").read_bytes()
        envs = vecenv.AsyncVectorEnv([lambda: Counter(step=step)], idle_timeout={LIMIT})
        envs.reset()
        envs.step([0])
        print(envs.faults)
    """) as learner:
        try:
            outlast_the_limit()
            release()
            learner.send_signal(signal.SIGCONT)
            assert learner.communicate(timeout=30)[0] == "[]\n"
        finally:
            learner.kill()
