"""Tells a leak from a worker that is only warming up."""

from __future__ import annotations

from typing import NamedTuple

from vecenv._cli.doctor.findings import Finding
from vecenv._common.amounts import counted, duration, size

MIN_SAMPLES = 6
# For each third of the run. Allocators take memory in steps of about this size.
_MIN_GROWTH = 64 << 10
_MAX_GROWTH = 256 << 20


class Sample(NamedTuple):
    """A worker, just after a reset."""

    time: float
    steps: int
    held: int | None
    descriptors: int | None


def max_growth(memory_left: int) -> float:
    """How much an env may leak before it is stopped."""
    return min(_MAX_GROWTH, memory_left / 8 or _MAX_GROWTH)


def _steady_growth(amounts: list[int | None], least: int) -> int | None:
    """0 unless it grew in every interval, since one leap is something being loaded."""
    known = [amount for amount in amounts if amount is not None]
    if len(known) < len(amounts):
        return None
    is_steady = all(later - sooner >= least for sooner, later in zip(known, known[1:]))
    return known[-1] - known[0] if is_steady else 0


def _marks(samples: list[Sample]) -> list[Sample]:
    """Four samples that cut the run in three, leaving out the first quarter as warm-up."""
    warm = sum(sample.steps < samples[-1].steps / 4 for sample in samples)
    window = samples[min(warm, len(samples) - 4) :]
    return [window[third * (len(window) - 1) // 3] for third in range(4)]


def check(samples: list[Sample], memory_left: int) -> Finding:
    facts: dict[str, float | None] = {"bytes_per_step": None, "descriptors_per_step": None}
    if len(samples) < MIN_SAMPLES:
        return Finding("unknown", "It took too few steps to tell.", **facts)
    marks = _marks(samples)
    steps, seconds = marks[-1].steps - marks[0].steps, marks[-1].time - marks[0].time
    window = f"{counted(steps, 'step')} ({duration(seconds)})"
    memory = _steady_growth([mark.held for mark in marks], _MIN_GROWTH)
    descriptors = _steady_growth([mark.descriptors for mark in marks], 1)
    facts["bytes_per_step"] = memory and memory / steps
    facts["descriptors_per_step"] = descriptors and descriptors / steps
    leaks, advice = [], []
    if memory:
        leaks.append(f"Its memory grew steadily, by {size(memory)} in {window}.")
        leaks.append(f"That is {size(memory / steps)} a step")
        lasts = duration(memory_left / (memory / seconds))
        leaks[-1] += f", and one env would use up what is left in {lasts}." if memory_left else "."
        advice.append("Unless it is a cache that fills up, set memory_limit to recycle workers.")
    if descriptors:
        leaks.append(f"It left {descriptors:,} more descriptors open in {window}.")
        advice.append("Close the files or sockets that it opens: no limit is high enough.")
    if leaks:
        return Finding("problem", " ".join(leaks), " ".join(advice), **facts)
    if memory is None:
        return Finding("unknown", "The worker's memory cannot be read.", **facts)
    return Finding("ok", f"No steady growth in {window}.", **facts)
