"""The command's arguments, output and exit code."""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import signal
import sys
from typing import Any

from vecenv._cli.doctor import cuda, machine, recovery, view
from vecenv._cli.doctor.capture import captured
from vecenv._cli.doctor.costs import NotBuiltError
from vecenv._cli.doctor.examination import Examination
from vecenv._cli.doctor.findings import Findings
from vecenv._cli.doctor.subject import Subject
from vecenv._common import bridge

_WORDS = {"true": True, "false": False, "none": None}


def _option(text: str) -> tuple[str, Any]:
    """Parses KEY=VALUE, by the same rules as vecenv-server's --option."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE, not {text!r}")
    for number in () if "_" in value else (int, float):
        with contextlib.suppress(ValueError):
            return key, number(value)
    # Brackets are reserved, so that lists and maps can be added without changing any meaning.
    if value.startswith(("[", "(", "{")):
        raise argparse.ArgumentTypeError(f'text that begins with a bracket needs "quotes": {text}')
    if len(value) >= 2 and value[0] == value[-1] == '"':
        return key, value[1:-1]
    return key, _WORDS.get(value.lower(), value)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a positive number of seconds, not {text!r}")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="vecenv doctor",
        description="Reports this machine's limits. Given an env, it also times it, looks for "
        "leaks, tests packing, says whether a death will be exact, and recommends num_envs and "
        "num_workers. It steps the env with random actions, and kills its workers.",
    )
    parser.add_argument(
        "env",
        nargs="?",
        metavar="ENV",
        help="a Gymnasium id, module:factory, native/CartPole-v1 or a plug-in's .so",
    )
    parser.add_argument(
        "--option",
        action="append",
        default=[],
        type=_option,
        metavar="KEY=VALUE",
        help="a keyword for the env: a number, true, false, none or text; may be repeated",
    )
    parser.add_argument(
        "--seconds", type=_seconds, default=15.0, help="about how long to take (15)"
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=30.0,
        metavar="SECONDS",
        help="after which a start, a reset or a step has hung (30)",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    if arguments.option and arguments.env is None:
        parser.error("--option needs an ENV")
    return arguments


def _as_data(findings: Findings) -> dict[str, Any]:
    return {name: finding.as_data() for name, finding in findings.items()}


def _examine(arguments: argparse.Namespace) -> Examination:
    # As for `python -m vecenv` and vecenv-server, a module may be in the current folder.
    sys.path.append(os.getcwd())
    with captured() as capture, view.progress(capture.stderr) as announce:
        subject = Subject(arguments.env, dict(arguments.option), arguments.timeout, capture)
        examination = Examination(subject, arguments.seconds, announce)
        examination.run()
    return examination


def _report(arguments: argparse.Namespace) -> int:
    findings = machine.check(machine.inspect())
    with captured():
        findings["ptrace"] = recovery.check_ptrace(arguments.timeout)
    findings["cuda"] = cuda.check(arguments.timeout)
    if not arguments.json:
        view.show("This machine", findings)
    examination = error = None
    try:
        examination = None if arguments.env is None else _examine(arguments)
    except NotBuiltError as refusal:
        error = str(refusal)
        print(f"vecenv doctor: {view.plain(error)}", file=sys.stderr)
    if arguments.json:
        recommendation = examination and examination.recommendation
        report = {
            "release": bridge.VERSION,
            "machine": _as_data(findings),
            "env": examination and _as_data(examination.findings),
            "recommendation": recommendation and recommendation.as_data(),
            "error": error,
        }
        print(json.dumps(report, indent=2), flush=True)
    elif examination:
        view.show(arguments.env, examination.findings)
        view.show_recommendation(examination.recommendation)
    return 1 if error else 0


def main(argv: list[str]) -> int:
    try:
        return _report(_parse(argv))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Or Python would try the pipe once more as it ends, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 128 + signal.SIGPIPE
