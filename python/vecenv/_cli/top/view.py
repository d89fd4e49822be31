"""What `vecenv top` draws. All of it is rich's Text, which reads no markup."""

from __future__ import annotations

import math
import signal
import statistics
from collections.abc import Sequence
from typing import Any, Callable

from rich.console import Console
from rich.text import Text

from vecenv._cli.top.pools import PoolHistory
from vecenv._learner.stats import Stats, WorkerStats

# A worker's mark is the first of these that fits it, and is also its place in the list.
_MARKS = {
    "X": ("down", "bold red"),
    "!": ("stuck", "bold red"),
    "+": ("starting", "cyan"),
    "F": ("fault", "magenta"),
    "S": ("slow", "yellow"),
    "M": ("growing", "bright_blue"),
    ".": ("fine", "green"),
}
_RANKS = {mark: rank for rank, mark in enumerate(_MARKS)}
_LONG_SECONDS = 5
_FRESH_FAULT_SECONDS = 300
_SLOW_FACTOR = 3
_FAST_GROWTH = 100 << 10

_SHARES = (
    ("learner", "learner_share", "cyan"),
    ("envs", "env_share", "green"),
    ("slowest", "slowest_share", "yellow"),
    ("transport", "transport_share", "magenta"),
)
_ORDERS: dict[str, Callable[[WorkerStats, str], float]] = {
    "notable": lambda own, mark: _RANKS[mark],
    "index": lambda own, mark: 0,
    "step time": lambda own, mark: -(own.step_p99 or 0),
    "memory": lambda own, mark: -(own.private_bytes or 0),
}
_LABEL = 9
_UNKNOWN = "-"
_HEADING = "bold reverse"


def _printable(text: str) -> str:
    """Another process chose it, so it may hold a terminal's commands."""
    return "".join(own if own.isprintable() else ascii(own)[1:-1] for own in text)


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value, power = value / base, power + 1
    return f"{value:.{int(0 < abs(value) < 99.95)}f}{units[power]}"


def _count(value: float | None) -> str:
    return _UNKNOWN if value is None else _scaled(value, 1000, ("", "k", "M", "G"))


def _size(value: float | None) -> str:
    if value is None:
        return _UNKNOWN
    return _scaled(value / 1024, 1024, (" KiB", " MiB", " GiB", " TiB"))


def _trend(growth: float | None) -> str:
    if growth is None:
        return _UNKNOWN
    return "0" if abs(growth) < 1024 else f"{'+' * (growth > 0)}{_size(growth)}"


def _time(value: float | None) -> str:
    return _UNKNOWN if value is None else _scaled(value * 1e6, 1000, (" us", " ms", " s"))


def _age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{seconds:.0f} s"


def _command(pool: PoolHistory) -> str:
    program, *arguments = pool.command or [_UNKNOWN]
    for flag in ("--python", "--libzmq"):  # which `vecenv-server` adds by itself
        if pool.counters.get("role") == "served" and arguments[:1] == [flag]:
            del arguments[:2]
    return _printable(" ".join([program.rpartition("/")[2], *arguments]))


def _marks(pool: PoolHistory) -> list[str]:
    recent = pool.recent_faults()
    faulted = {own["worker"] for own in recent if own["seconds_ago"] < _FRESH_FAULT_SECONDS}
    costs = [(own.step_p50 or 0) / len(own.env_ids) for own in pool.workers]
    usual = statistics.median_low([cost for cost in costs if cost] or [0])

    def mark(index: int, own: WorkerStats) -> str:
        if own.state in ("down", "gone"):
            return "X"
        if own.state in ("start", "replay"):
            return "+"
        patience = max(_LONG_SECONDS, _SLOW_FACTOR * (own.step_p99 or 0))
        if own.state == "stopped" or (own.state != "idle" and (own.state_seconds or 0) > patience):
            return "!"
        if index in faulted:
            return "F"
        # Below a tenth of a millisecond, a cold cache explains as much.
        if costs[index] > _SLOW_FACTOR * usual and (own.step_p50 or 0) > 1e-4:
            return "S"
        return "M" if (own.memory_growth or 0) > _FAST_GROWTH else "."

    return [mark(*pair) for pair in enumerate(pool.workers)]


def _row(widths: Sequence[int], cells: Sequence[Any], style: str = "") -> Text:
    """A negative width aligns to the left."""
    parts = [f"{cell!s:{'<' if w < 0 else '>'}{abs(w)}}" for w, cell in zip(widths, cells)]
    return Text(" ".join(parts), style)


def _labelled(label: str, *parts: str | Text | tuple[str, str]) -> Text:
    return Text.assemble((f"{label:<{_LABEL}}", "bold"), *parts)


def _fault_line(label: str, fault: dict[str, Any]) -> Text:
    if fault["signal"]:
        names = {own.value: own.name for own in signal.Signals}
        end = ", " + names.get(fault["signal"], f"signal {fault['signal']}")
    else:
        end = "" if fault["exit_code"] is None else f", exit code {fault['exit_code']}"
    phase = "while idle" if fault["phase"] == "idle" else f"in {fault['phase']}"
    return _labelled(
        label,
        (fault["error"], "red"),
        f": worker {fault['worker']} {phase}{end}, {_age(fault['seconds_ago'])} ago",
    )


class View:
    """Remembers which pool is shown, and which of its workers."""

    def __init__(self, console: Console, only_pid: int | None = None) -> None:
        self._console = console
        self._only_pid = only_pid
        self._has_blocks = not console.options.ascii_only
        self.pools: list[PoolHistory] = []
        self._chosen: PoolHistory | None = None
        self._order = next(iter(_ORDERS))
        self._first = 0
        self._page = 1

    def _place(self) -> int:
        return self.pools.index(self._chosen) if self._chosen in self.pools else 0

    def switch(self, by: int) -> None:
        if self.pools:
            self._chosen, self._first = self.pools[(self._place() + by) % len(self.pools)], 0

    def scroll(self, rows: int = 0, pages: int = 0) -> None:
        self._first = max(self._first + rows + pages * self._page, 0)

    def reorder(self) -> None:
        names = list(_ORDERS)
        self._order, self._first = names[(names.index(self._order) + 1) % len(names)], 0

    def screen(self) -> Text:
        """Exactly as high as the terminal."""
        height = self._console.height
        keys = "q quit  arrows scroll  tab next pool  s sort"
        if not self.pools:
            lines, keys = [self._nothing()], "q quit"
        else:
            place, most = self._place(), max(height // 8, 1)
            pool = self._chosen = self.pools[place]
            first = max(min(place - most // 2, len(self.pools) - most), 0)
            lines = self._pool_table(self.pools[first : first + most], pool)
            lines += self._summary(pool, most)
            if pool.workers:
                self._page = max(height - len(lines) - 2, 1)
                self._first = min(self._first, max(len(pool.workers) - self._page, 0))
                table = self._worker_table(pool, self._first, self._page)
                lines += table
                last = self._first + len(table) - 1
                keys += f"  | {self._first + 1}-{last} of {len(pool.workers)}, by {self._order}"
        lines += [Text()] * height
        return self._joined([*lines[: height - 1], Text(keys, "dim")], is_padded=True)

    def report(self) -> Text:
        """Every pool and every worker."""
        if not self.pools:
            return self._nothing()
        lines = self._pool_table(self.pools, None)
        for pool in self.pools:
            lines += [Text(), *self._summary(pool, len(pool.recent_faults()) + 8)]
            lines += self._worker_table(pool, 0, len(pool.workers)) if pool.workers else []
        return self._joined(lines)

    def _joined(self, lines: list[Text], is_padded: bool = False) -> Text:
        """Padding covers what was drawn before, without the flicker of clearing."""
        for line in lines:
            line.truncate(
                self._console.width,
                overflow="ellipsis" if self._has_blocks else "crop",
                pad=is_padded or (line.style == _HEADING and self._console.is_terminal),
            )
        return Text("\n", no_wrap=True).join(lines)

    def _nothing(self) -> Text:
        if self._only_pid is None:
            return Text("No pool of this user is running.")
        return Text(f"Process {self._only_pid} is part of no pool of this user.")

    def _wrapped(self, label: str, text: str, style: str = "") -> list[Text]:
        lines = Text(text, style).wrap(self._console, max(self._console.width - _LABEL, 20))
        return [_labelled("" if index else label, line) for index, line in enumerate(lines)]

    def _pool_table(self, pools: list[PoolHistory], chosen: PoolHistory | None) -> list[Text]:
        widths = (8, -6, 5, 7, 7, 9, 6, -10, -1)
        names = "PID KIND ENVS WORKERS STEPS/S MEMORY FAULTS BOTTLENECK COMMAND"
        lines = [_row(widths, names.split(), _HEADING)]
        for pool in pools:
            counted = [pool.counters.get(name, _UNKNOWN) for name in ("role", "num_envs")]
            cells = (
                f"{'>' if pool is chosen else ' '}{pool.learner:>7}",
                *counted,
                len(pool.workers) or _UNKNOWN,
                _count(pool.rate),
                _size(pool.total("private_bytes")),
                pool.counters.get("faults", _UNKNOWN),
                pool.stats.bottleneck if pool.stats else _UNKNOWN,
                _command(pool),
            )
            lines.append(_row(widths, cells, "bold" if pool is chosen else ""))
        return lines

    def _summary(self, pool: PoolHistory, most_rows: int) -> list[Text]:
        env = f"{_printable(pool.env)} in " if pool.env else ""
        place = f"Pool {self.pools.index(pool) + 1} of {len(self.pools)}"
        lines = [Text(f"{place}: {env}{_command(pool)}", _HEADING)]
        if pool.stats is None:
            advice = f"It runs vecenv {_printable(pool.release)}; use that release's `vecenv top`."
            return lines + self._wrapped("Release", advice)
        is_stuck = pool.stats.bottleneck == "stuck"
        lines += [self._rate_line(pool), self._memory_line(pool), self._time_line(pool, pool.stats)]
        lines += self._wrapped("Verdict", pool.stats.verdict, "bold red" if is_stuck else "")
        lines += self._map(_marks(pool), most_rows + 1)
        newest = pool.recent_faults()[::-1][:most_rows]
        return lines + [_fault_line("" if at else "Faults", own) for at, own in enumerate(newest)]

    def _charted(self, label: str, figure: str, values: Sequence[float], least: float) -> Text:
        levels = "▁▂▃▄▅▆▇█" if self._has_blocks else "_.-=+*%#"
        line = _labelled(label, f"{figure:<24} ")
        shown = list(values)[-max(self._console.width - line.cell_len, 1) :]
        span = max(shown, default=least) - least
        heights = [math.ceil((own - least) / span * 7) if span > 0 else 0 for own in shown]
        return line.append("".join(levels[min(max(own, 0), 7)] for own in heights), "cyan")

    def _rate_line(self, pool: PoolHistory) -> Text:
        assert pool.stats
        figure = f"{_count(pool.rate)}, mean {_count(pool.stats.steps_per_second)}"
        return self._charted("Steps/s", figure, pool.rates, 0)

    def _memory_line(self, pool: PoolHistory) -> Text:
        if pool.counters["role"] == "client":
            return _labelled("Memory", ("known only on the servers", "dim"))
        figure = _size(pool.total("private_bytes"))
        if (trend := _trend(pool.total("memory_growth"))) != _UNKNOWN:
            figure += ", steady" if trend == "0" else f", {trend}/s"
        if gpu_bytes := pool.total("gpu_bytes"):
            figure += f", GPU {_size(gpu_bytes)}"
        # The chart spans a tenth of the peak at least, so that noise does not look like a leak.
        least = min(min(pool.memories, default=0), 0.9 * max(pool.memories, default=0))
        return self._charted("Memory", figure, pool.memories, least)

    def _time_line(self, pool: PoolHistory, stats: Stats) -> Text:
        line = _labelled("Time")
        if stats.seconds == 0:
            return line.append(_UNKNOWN)
        for name, field, colour in _SHARES:
            is_client = name == "learner" and pool.counters["role"] == "served"
            line.append(f"{'client' if is_client else name} {getattr(stats, field):.0%}  ", colour)
        which = "the last" if pool.is_windowed else "all"
        return line.append(f"of {which} {_age(stats.seconds)}", "dim")

    def _map(self, marks: list[str], most_rows: int) -> list[Text]:
        """In groups of ten. With too many workers, a mark is the worst of several."""
        across = max((self._console.width - _LABEL + 1) // 11, 1) * 10
        each = math.ceil(len(marks) / (across * most_rows))
        cells = [
            min(marks[first : first + each], key=_RANKS.__getitem__)
            for first in range(0, len(marks), each)
        ]
        legend = _labelled("Workers", f"{each} a mark: " if each > 1 else "")
        for mark, (meaning, style) in _MARKS.items():
            if mark in marks:
                legend.append(mark, style).append(f" {marks.count(mark)} {meaning}  ")
        lines = [legend]
        for first in range(0, len(cells), across):
            lines.append(Text.assemble((f"{first * each:>{_LABEL - 1}}", "dim")))
            for place, mark in enumerate(cells[first : first + across]):
                lines[-1].append("" if place % 10 else " ").append(mark, _MARKS[mark][1])
        return lines

    def _worker_table(self, pool: PoolHistory, first: int, count: int) -> list[Text]:
        marks, key = _marks(pool), _ORDERS[self._order]
        order = sorted(range(len(marks)), key=lambda at: key(pool.workers[at], marks[at]))
        widths = (6, 7, -13, 7, 7, 7, 9, 9, 7, 11, 7, 9)
        names = ["WORKER", "PID", "STATE", "STEPS/S", "P50", "P99", "MEMORY", "TREND/S", "RESTART"]
        columns = len(widths) if self._console.width >= sum(map(abs, widths)) + 11 else len(names)
        lines = [_row(widths[:columns], [*names, "ENVS", "RESET", "GPU"], _HEADING)]
        for index in order[first : first + count]:
            own, mark = pool.workers[index], marks[index]
            held = own.state_seconds or 0
            cells = (
                f"{' ' if mark == '.' else mark}{index:>5}",
                own.pid or _UNKNOWN,
                f"{own.state} {_age(held)}" if held >= 1 else own.state,
                _count(own.steps_per_second),
                *(_time(own.step_p50), _time(own.step_p99)),
                *(_size(own.private_bytes), _trend(own.memory_growth)),
                own.restarts,
                "-".join(map(str, sorted({own.env_ids[0], own.env_ids[-1]}))),
                *(_time(own.reset_mean), _size(own.gpu_bytes)),
            )
            lines.append(_row(widths[:columns], cells, "" if mark == "." else _MARKS[mark][1]))
        return lines
