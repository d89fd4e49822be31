"""Waiting for a pool's processes, finding them and killing them."""

import contextlib
import os
import time

import psutil


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.005)
    return outcome


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_worker(envs, env, number=9):
    """Returns the fault, once it is settled. `envs.faults` alone waits only so long for that."""
    before = len(envs.faults)
    os.kill(envs.worker_pids[env], number)
    fault = wait_until(lambda: envs.faults[before:])[0]
    wait_until(lambda: envs.faults and " Restarting." not in str(fault))
    return fault


def named(name, processes):
    """Those of the processes that have the name and are still alive."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.name() == name and not is_gone(process.pid))
    return found


def standbys_of(envs, env=0):
    """Those that the supervisor holds for that env's worker."""
    worker = psutil.Process(envs.worker_pids[env])
    index = " ".join(worker.cmdline()).split()[1]
    found = []
    for child in worker.parent().children():
        try:
            title = " ".join(child.cmdline()).split()[:2]
            if title == ["vecenv-standby", index] and os.getpgid(child.pid) == child.pid:
                found.append(child.pid)
        except (psutil.Error, ProcessLookupError):
            pass
    return found


def standby_of(envs, env=0):
    return wait_until(lambda: len(found := standbys_of(envs, env)) == 1 and found[0])


def kill_with_standby(envs, env=0):
    standby = standby_of(envs, env)
    os.kill(standby, 9)
    wait_until(lambda: is_gone(standby))
    return kill_worker(envs, env)
