"""Sizes, times and counts, in words."""

from __future__ import annotations


def size(amount: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if amount >= 1024**power:
            return f"{amount / 1024**power:,.1f} {unit}"
    return f"{amount:.0f} bytes"


def duration(seconds: float) -> str:
    units = ((3600, "hours"), (60, "min"), (1, "s"), (1e-3, "ms"))
    length, unit = next((own for own in units if seconds >= own[0]), (1e-6, "us"))
    amount = seconds / length
    return f"{amount:,.{0 if amount >= 10 else 1}f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
