"""The `vecenv` command. `doctor` and `top` are imported late, since they need rich and psutil."""

from __future__ import annotations

import argparse
import io
import sys

from vecenv._cli import run
from vecenv._cli.replay import command as replay_command
from vecenv._common import bridge


def main() -> int:
    # `run` has a parser of its own, which leaves the script's arguments alone.
    if sys.argv[1:2] == ["run"]:
        run.main(sys.argv[2:])
    if sys.stdout is None:
        sys.exit("vecenv: standard output is closed")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    if sys.argv[1:2] == ["doctor"]:
        from vecenv._cli.doctor import command as doctor_command

        return doctor_command.main(sys.argv[2:])
    parser = argparse.ArgumentParser(prog="vecenv")
    parser.add_argument("--version", action="version", version=f"vecenv {bridge.VERSION}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help=run.SUMMARY)
    commands.add_parser("doctor", help="check this machine, and an env on it")
    replay = commands.add_parser(
        "replay",
        help="reproduce a crash from its record",
        description="Reproduces a crash in this one process, from a record that crash_dir saved. "
        "A record holds pickles or names a plug-in, so it can run any code: use only those that "
        "you trust.",
        epilog="For a crash in native code: gdb -ex run --args python -m vecenv replay FILE",
    )
    replay.add_argument("file", metavar="FILE")
    replay.add_argument("--pdb", action="store_true", help="debug the exception that an env raises")
    top = commands.add_parser("top", help="watch this user's running pools")
    top.add_argument("pid", metavar="PID", type=int, nargs="?", help="a learner, server or worker")
    top.add_argument("--once", action="store_true", help="print every pool and worker, and end")
    top.add_argument("--json", action="store_true", help="likewise, as a list for scripts")
    top.add_argument("--interval", type=float, default=1, help="seconds between readings (1)")
    arguments = parser.parse_args()
    if arguments.command == "top":
        from vecenv._cli.top import command as top_command

        if not 0.05 <= arguments.interval <= 3600:
            top.error("--interval takes from 0.05 to 3600 seconds")
        return top_command.main(arguments.pid, arguments.interval, arguments.once, arguments.json)
    return replay_command.main(arguments.file, arguments.pdb)
