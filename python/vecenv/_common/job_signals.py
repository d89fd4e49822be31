"""Keeps the `signal` module in step with runtime/os/job_signals.c, which catches these in C.

The module remembers only the handlers that were set through it. If it reported SIG_DFL, an env that
sets a handler for a while and then puts the former one back would make its worker mortal.
"""

from __future__ import annotations

import os
import signal
import threading

from vecenv._common import bridge

_NUMBERS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)


def carry_on(number: int, frame: object) -> None:
    """What `signal.getsignal` reports in a worker."""


def catch() -> None:
    """Once in each interpreter, while the signals are blocked and before any env is imported."""
    for number in _NUMBERS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, carry_on)
    bridge.catch_job_signals()


def restore_defaults_in_forks() -> None:
    forking = threading.local()

    def block() -> None:
        # A new child forgets what Python's handler has caught, such as an early `terminate()`.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _NUMBERS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore_defaults() -> None:
        for number in _NUMBERS:
            if signal.getsignal(number) is carry_on:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)
