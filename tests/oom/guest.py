"""Runs the scenarios and prints their verdicts. It is the guest's process 1.

Usage: guest.py GUEST TEXT C_LEARNER FILLER
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import termios
import textwrap
import time
import traceback
from pathlib import Path

import catalog
import machine
import python_learner
import scenarios
from lab import Lab

SECONDS_FOR_A_SCENARIO = 240


def give_up(signal_number, frame):
    raise TimeoutError(f"The scenario took more than {SECONDS_FOR_A_SCENARIO} s.")


def explain(error: Exception) -> str:
    """In one line, with the innermost line of the scenario."""
    frames = traceback.extract_tb(error.__traceback__)
    frame = ([own for own in frames if own.filename == scenarios.__file__] or frames)[-1]
    return f"{error!r} at line {frame.lineno}: {frame.line}"


def run(case: catalog.Case, serve, filler: Path) -> None:
    began = time.monotonic()
    lab = Lab(case.cgroups, case.api, serve, filler)
    verdict, reason, details = "PASS", "", ""
    signal.alarm(SECONDS_FOR_A_SCENARIO)
    try:
        with contextlib.closing(lab):
            case.function(lab, **case.arguments)
    except Exception as error:
        verdict, details = "FAIL", traceback.format_exc() + lab.transcript()
        reason = f" {explain(error)}; {lab.summary()}"
    signal.alarm(0)
    facts = "; ".join([f"{time.monotonic() - began:.1f} s", *lab.peaks()])
    print(f"{verdict} {case.name} ({facts}){reason}")
    print(textwrap.indent(details, "    | "), end="", flush=True)


def main(guest: str, only: str, c_learner: str, filler: str) -> None:
    if os.getpid() != 1 or not Path("/guest/command").exists():
        sys.exit("This exhausts the machine's memory, so it runs only under `make test-oom`.")
    machine.set_oom_score_adj(-1000)
    signal.signal(signal.SIGALRM, give_up)
    # Imports are slow under emulation, so each Python learner is a fork of this process.
    gc.freeze()
    machine.pin_own_pages()
    serve = {"c": lambda: os.execv(c_learner, [c_learner]), "python": python_learner.serve}
    for cgroups in catalog.GUESTS[guest]:
        machine.mount_cgroups(cgroups)
        for case in catalog.cases(guest, only):
            if case.cgroups == cgroups:
                run(case, serve[case.api], Path(filler))
    print(catalog.CLOSING_MARKER, flush=True)
    termios.tcdrain(sys.stdout)
    os.execv("/guest/busybox", ["reboot", "-f"])


if __name__ == "__main__":
    main(*sys.argv[1:])
