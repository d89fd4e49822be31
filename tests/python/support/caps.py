"""Running a test under `ulimit -v` and `ulimit -t`."""

import functools
import resource

import psutil

from support.scripts import in_a_fork

MIB = 1 << 20


def cap_memory(room, kind=resource.RLIMIT_AS):
    """Leaves this process, and those that it starts, so many more bytes to map."""
    own = psutil.Process().memory_info()
    used = own.vms if kind == resource.RLIMIT_AS else own.data
    resource.setrlimit(kind, (used + room, resource.getrlimit(kind)[1]))


def capped(room=256 * MIB, seconds=20):
    """The seconds are of processor time, for each process, so a busy machine does not use them."""

    def decorate(test):
        @functools.wraps(test)
        def run(*args, **kwargs):
            cap_memory(room)
            resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
            test(*args, **kwargs)

        return in_a_fork(run)

    return decorate
