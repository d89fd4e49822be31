"""Sizes, times and counts, in words."""

from __future__ import annotations


def size(amount: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if amount >= 1024**power:
            return f"{amount / 1024**power:,.1f} {unit}"
    return f"{amount:.0f} bytes"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    amount = seconds * scale
    return f"{amount:.{0 if amount >= 10 else 1}f} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
