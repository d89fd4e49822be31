"""Timeouts, interruptions, closing, and the learner's own death."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium
import numpy as np
import psutil
import pytest
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError

import vecenv
from support import (
    ZEROS,
    Counter,
    block_until,
    counters,
    forever,
    is_gone,
    named,
    once,
    run_script,
    start_script,
    wait_until,
)


def time_out_a_step(envs):
    envs.reset(seed=0)
    envs.step_async(ZEROS)
    with pytest.raises(multiprocessing.TimeoutError):
        envs.step_wait(0.2)
    with pytest.raises(AlreadyPendingCallError):
        envs.step(ZEROS)
    return envs


def test_a_second_wait_gets_the_late_result(make):
    envs = time_out_a_step(make(counters(step=lambda: block_until("go"))))
    Path("go").touch()
    assert envs.step_wait()[0][:, 1].tolist() == [1] * 4
    assert envs.step(ZEROS)[0][:, 1].tolist() == [2] * 4


def test_a_reset_discards_the_late_result(make):
    envs = time_out_a_step(make(counters(step=lambda: block_until("go"))))
    envs.reset_async()
    Path("go").touch()
    assert envs.reset_wait()[0][:, 1].tolist() == [0] * 4
    assert envs.step(ZEROS)[0][:, 1].tolist() == [1] * 4 and envs.faults == []


def test_a_reset_replaces_a_worker_whose_discarded_step_never_ends(make):
    envs = time_out_a_step(make(counters(step=once("stuck", forever))))
    fault = envs.reset()[1]["fault"][2]
    assert type(fault) is vecenv.WorkerTimeoutError and "forever" in fault.stack
    assert envs.step(ZEROS)[0][:, 1].tolist() == [1] * 4


def test_a_masked_reset_does_not_make_up_for_a_discarded_step(make):
    envs = time_out_a_step(make(counters(step=lambda: block_until("go"))))
    Path("go").touch()
    envs.reset(options={"reset_mask": np.array([True, False, True, True])})
    with pytest.raises(gymnasium.error.ResetNeeded, match="env 1"):
        envs.step(ZEROS)


@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.parametrize("container", [np.array, list])
def test_the_wrong_number_of_actions_steps_no_env(make, count, container):
    envs = make(Counter)
    envs.reset()
    with pytest.raises(ValueError, match=f"{count} actions for 4 envs"):
        envs.step(container([0] * count))
    assert envs.step(ZEROS)[0][:, 1].tolist() == [1] * 4


def test_calls_out_of_order(make):
    envs = make(Counter)
    for wait in (envs.reset_wait, envs.step_wait, envs.call_wait):
        with pytest.raises(NoAsyncCallError):
            wait()
    envs.reset_async()
    for start in (envs.reset, envs.render, lambda: envs.step(ZEROS), lambda: envs.set_attr("a", 1)):
        with pytest.raises(AlreadyPendingCallError) as caught:
            start()
        assert caught.value.name == "reset"
    with pytest.raises(NoAsyncCallError):
        envs.step_wait()
    with pytest.warns(UserWarning, match="reset"):
        envs.close()
    for use in (envs.reset, envs.render, envs.step_wait, lambda: envs.step(ZEROS)):
        with pytest.raises(ClosedEnvironmentError):
            use()
    assert envs.closed and envs.worker_pids == [None] * 4


def test_ctrl_c_in_a_step(context):
    source = f"""
        import vecenv
        from pathlib import Path
        from support import ZEROS, block_until, counters
        envs = vecenv.AsyncVectorEnv(counters(step=lambda: block_until("go")), context="{context}")
        envs.reset()
        try:
            envs.step(ZEROS)
        except KeyboardInterrupt:
            Path("go").touch()
        envs.reset()
        print(envs.step(ZEROS)[0][:, 1], envs.faults)
        envs.close()
    """
    with start_script(source, start_new_session=True, stderr=subprocess.PIPE) as learner:
        wait_until(Path("blocked").exists)
        os.killpg(learner.pid, signal.SIGINT)
        assert learner.communicate() == ("[1 1 1 1] []\n", "")


def test_a_killed_learner_leaves_nothing(context):
    shared_before = set(os.listdir("/dev/shm"))
    with start_script(f"""
        import os, subprocess, vecenv
        from pathlib import Path
        from support import ZEROS, counters, forever, wait_until
        def step():
            subprocess.Popen(["sleep", "600"])
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            forever()
        envs = vecenv.AsyncVectorEnv(counters(step=step), context="{context}")
        envs.reset()
        if (holder := os.fork()) == 0:
            wait_until(Path("done").exists)
            os._exit(0)
        print(holder, flush=True)
        envs.step(ZEROS)
    """) as learner:
        holder = int(learner.stdout.readline())
        wait_until(Path("blocked").exists)

        def settled_family():
            """A supervisor, four workers, two children of an env, and the standbys."""
            found = [p for p in psutil.Process(learner.pid).children(True) if p.pid != holder]
            return len(found) - len(named("vecenv-standby", found)) == 7 and [p.pid for p in found]

        family = wait_until(settled_family)
        learner.kill()
        wait_until(lambda: all(map(is_gone, family)), 30)
        assert "memfd:vecenv" not in Path(f"/proc/{holder}/maps").read_text()
        Path("done").touch()
    wait_until(lambda: set(os.listdir("/dev/shm")) <= shared_before)  # other tests use it too


def closers(**hooks_of_env_2):
    def factory(env):
        hooks = hooks_of_env_2 if env == 2 else {}
        return Counter(**{"close": Path(f"closed {env}").touch, **hooks})

    return [lambda env=env: factory(env) for env in range(4)]


def closed_envs():
    return sorted(int(path.name[-1]) for path in Path().glob("closed *"))


@pytest.mark.parametrize("deed", [forever, lambda: signal.raise_signal(signal.SIGSTOP)])
def test_close_is_bounded_and_healthy_envs_are_closed(make, deed):
    envs = time_out_a_step(make(closers(step=deed)))
    with pytest.warns(UserWarning):
        envs.close()
    assert closed_envs() == [0, 1, 3]


def test_an_env_that_is_closing_outlasts_the_grace_of_a_stuck_one(make):
    def close_after_the_stuck_worker_is_killed():
        wait_until(lambda: is_gone(int(Path("pid").read_text())))
        Path("closed 0").touch()

    factories = closers(step=forever)
    factories[0] = lambda: Counter(close=close_after_the_stuck_worker_is_killed)
    envs = time_out_a_step(make(factories))
    Path("pid").write_text(str(envs.worker_pids[2]))
    with pytest.warns(UserWarning):
        envs.close()
    assert closed_envs() == [0, 1, 3]


def test_close_with_a_timeout_or_terminate(make):
    make(closers()).close(terminate=True)
    assert closed_envs() == []
    make(closers(close=forever)).close(timeout=1)
    assert closed_envs() == [0, 1, 3]


def test_an_env_that_raises_in_close_does_not_stop_its_siblings(make):
    make(closers(close=lambda: 1 / 0), num_workers=1).close()
    assert closed_envs() == [0, 1, 3]


def test_a_pool_that_is_dropped_closes_its_envs():
    envs = vecenv.AsyncVectorEnv(closers(), context="fork")
    pids = envs.worker_pids
    del envs
    gc.collect()
    assert closed_envs() == [0, 1, 2, 3] and all(map(is_gone, pids))


def test_a_pool_that_has_raised_a_fault_can_still_be_dropped():
    def use():
        envs = vecenv.AsyncVectorEnv(counters(poke=os.abort), context="fork")
        with contextlib.suppress(vecenv.WorkerCrashError):
            envs.call("poke")
        return envs.worker_pids

    pids = use()
    gc.collect()
    assert all(map(is_gone, pids))


@pytest.mark.parametrize(
    "use",
    [
        lambda envs: envs.step(ZEROS),
        lambda envs: envs.step([0] * 4),
        lambda envs: envs.get_attr("length"),
        lambda envs: envs.set_attr("reward", 1.0),
        lambda envs: envs.reset(),
    ],
)
def test_ctrl_c_at_any_call_loses_no_step_unnoticed_and_reset_works(make, use):
    envs = make(Counter, num_workers=1)

    def interrupt(*_):
        if next(events) == point:
            raise KeyboardInterrupt

    for point in itertools.count():  # noqa: B007
        envs.reset()
        events = itertools.count()
        try:
            sys.setprofile(lambda frame, event, _: event == "call" and interrupt())
            use(envs)
            break
        except KeyboardInterrupt:
            with contextlib.suppress(AlreadyPendingCallError, gymnasium.error.ResetNeeded):
                assert envs.step(ZEROS)[0][0, 1] == 1
        finally:
            sys.setprofile(None)
    assert point > 3


def test_a_reset_does_not_discard_a_step_that_another_thread_awaits(make):
    envs = make(counters(step=lambda: block_until("go")))
    envs.reset()
    with ThreadPoolExecutor() as threads:
        stepping = threads.submit(envs.step, ZEROS)
        wait_until(Path("blocked").exists)
        with pytest.raises(AlreadyPendingCallError):
            envs.reset()
        Path("go").touch()
        assert stepping.result()[1].all()


def test_another_thread_may_close_a_pool_in_a_step(make):
    envs = make(counters(step=forever))
    envs.reset()
    with ThreadPoolExecutor() as threads:
        stepping = threads.submit(envs.step, ZEROS)
        wait_until(Path("blocked").exists)
        with pytest.warns(UserWarning):
            envs.close(terminate=True)
        assert type(stepping.exception()) is ClosedEnvironmentError


def test_in_a_daemonic_process_with_envs_that_have_children(context):
    output = run_script(f"""
        import sys, multiprocessing, vecenv
        from support import counters
        fork = multiprocessing.get_context("fork")
        def have_a_child():
            import multiprocessing
            child = multiprocessing.get_context("fork").Process(target=sys.exit, args=(7,))
            child.start()
            child.join()
            return child.exitcode
        def learn():
            envs = vecenv.AsyncVectorEnv(counters(poke=have_a_child), context="{context}")
            print(envs.call("poke"))
        learner = fork.Process(target=learn, daemon=True)
        learner.start()
        learner.join()
    """)
    assert output == "(None, None, 7, None)\n"


def test_built_in_a_thread_that_then_ends(make, context):
    made = []
    thread = threading.Thread(target=lambda: made.append(make(Counter, context=context)))
    thread.start()
    thread.join()
    wait_until(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
    made[0].reset()
    assert made[0].step(ZEROS)[1].all() and made[0].faults == []


def test_a_forked_child_that_exits_leaves_the_pool_alone():
    output = run_script("""
        import os, sys, gymnasium, vecenv
        from support import ZEROS, counters
        envs = vecenv.AsyncVectorEnv(counters(close=lambda: print("closed")))
        envs.reset()
        if (child := os.fork()) == 0:
            try:
                envs.step(ZEROS)
            except gymnasium.error.ClosedEnvironmentError:
                envs.close()
                sys.exit(6)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(status, envs.step(ZEROS)[0][:, 1], envs.faults, flush=True)
    """)
    assert output == "6 [1 1 1 1] []\nclosed\n"


@pytest.mark.parametrize("first", [0, 1])
def test_two_pools_close_in_either_order(make, first):
    pools = [make(Counter), make(Counter)]
    pids = pools[first].worker_pids
    pools.pop(first).close()
    assert all(map(is_gone, pids))
    worker = psutil.Process(pools[0].worker_pids[0])
    for process in (psutil.Process(), worker, worker.parent()):
        lines = Path(f"/proc/{process.pid}/maps").read_text().splitlines()
        assert len({line.split()[4] for line in lines if "memfd:vecenv " in line}) == 1
    pools[0].reset()
    assert pools[0].step(ZEROS)[1].all()


@pytest.mark.long
def test_512_envs_with_1024_descriptors():
    output = run_script("""
        import numpy as np, resource, vecenv
        from support import Counter
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        envs = vecenv.AsyncVectorEnv([Counter] * 512, context="fork")
        envs.reset()
        print(envs.step(np.zeros(512, int))[1].sum(), len(set(envs.worker_pids)))
    """)
    assert output == "512.0 512\n"


@pytest.mark.long
def test_100_mb_of_observations_with_a_64_mb_dev_shm():
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64m none /dev/shm"
    if subprocess.run([*unshare, mount]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    Path("large.py").write_text(
        "import vecenv\n"
        "envs = vecenv.make_vec('native/Synthetic-v0', 4, obs_size=6_250_000)\n"
        "print(envs.reset()[0].nbytes, envs.step([0] * 4)[1].sum())"
    )
    command = f"{mount} && {shlex.quote(sys.executable)} large.py"
    assert subprocess.check_output([*unshare, command], text=True) == "100000000 4.0\n"


def test_a_batch_that_cannot_fit_fails_at_construction():
    with pytest.raises(vecenv.MemoryBudgetError, match="MiB of shared memory"):
        vecenv.make_vec("native/Synthetic-v0", 100_000, obs_size=2_000_000_000)
