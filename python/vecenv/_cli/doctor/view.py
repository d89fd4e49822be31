"""The report for people: styled on a terminal, and plain in a pipe."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import IO, Callable

from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from vecenv._cli.doctor.findings import Finding, Findings

_WIDEST = 100
_STYLES = {"ok": "green", "warning": "yellow", "problem": "bold red", "unknown": "dim"}
_TITLES = {
    "dev_shm": "/dev/shm",
    "oom_group": "Group OOM",
    "cuda": "CUDA",
    "ptrace": "ptrace",
    "long_run": "Long run",
}
_COMMANDS = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def plain(text: str) -> str:
    """An env's words may hold a terminal's commands, as Gymnasium's coloured warnings do."""
    return _COMMANDS.sub("", text)


def _print(*parts: Text | Padding) -> None:
    console = Console(highlight=False)
    console.width = min(console.width, _WIDEST)
    with console.capture() as capture:
        for part in parts:
            console.print(part)
    # Rich pads each line to the full width.
    lines = capture.get().splitlines()
    print(*(line.rstrip() for line in lines), sep="\n", flush=True)


def _body(finding: Finding) -> Text:
    body = Text(plain(finding.summary))
    if finding.facts.get("stack"):
        body.append(f"\n{finding.facts['stack']}", "dim")
    if finding.facts.get("printed"):
        body.append(f"\nIt last printed:\n{plain(finding.facts['printed'])}", "dim")
    if finding.advice:
        body.append(f"\n-> {finding.advice}", "cyan")
    return body


def show(heading: str, findings: Findings) -> None:
    table = Table.grid(padding=(0, 2))
    table.add_column(width=7)
    table.add_column(width=11, style="bold")
    table.add_column(overflow="fold")
    for name, finding in findings.items():
        status = Text(finding.status, _STYLES[finding.status])
        table.add_row(status, _TITLES.get(name, name.capitalize()), _body(finding))
    _print(Text(heading, "bold"), Padding(table, (0, 0, 1, 2), expand=False))


def show_recommendation(finding: Finding | None) -> None:
    body = Text("None, until the env runs.")
    if finding:
        body = Text.assemble((finding.summary, "bold green"), "\n", plain(finding.advice))
    _print(Text("Recommended", "bold"), Padding(body, (0, 0, 0, 2), expand=False))


@contextlib.contextmanager
def progress(stderr: IO[str]) -> Iterator[Callable[[str], None]]:
    """One line, on a terminal only. It has no thread, since this process forks."""
    console = Console(file=stderr)
    if not console.is_terminal:
        yield lambda _: None
        return
    with Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as line:
        yield lambda doing: line.update(Text(f"{doing}...", "dim"), refresh=True)
