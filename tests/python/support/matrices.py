"""Which cases of a large matrix run. The choice follows the commit, so in time all of them do."""

import collections
import os
import subprocess

from support import ROOT

LARGE = 12
CASES_PER_QUICK_ONE = 13  # a prime, so that the quick ones differ in every parameter


def hash_of_commit():
    command = "git rev-parse --short=7 HEAD 2>/dev/null || echo 0"
    return subprocess.check_output(command, shell=True, cwd=ROOT, text=True).strip()


EVERY_CASE = bool(os.environ.get("EVERY_CASE"))
SLICE = int(os.environ.get("TEST_SLICE") or hash_of_commit(), 16)
CHOICE = "EVERY_CASE=1" if EVERY_CASE else f"TEST_SLICE={SLICE:07x}"


def some_of(cases, count):
    """That many in a row."""
    return cases if EVERY_CASE else cases[SLICE % (len(cases) // count) * count :][:count]


def left_out_of(items):
    """In a large matrix, each case takes one mode or context."""
    matrices = collections.defaultdict(lambda: collections.defaultdict(list))
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        if axis := next((name for name in ("context", "mode") if name in given), None):
            matrices[item.function][given[axis]].append(item)
    left_out = set()
    for matrix in matrices.values():
        if sum(map(len, matrix.values())) >= LARGE and not EVERY_CASE:
            for turn, cases in enumerate(zip(*matrix.values()), SLICE):
                left_out |= set(cases) - {cases[turn % len(cases)]}
    return left_out


def mark_long_cases(items):
    """Of a test that is marked `mostly_long`, a few cases are left for `make test`."""
    tests = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("mostly_long"):
            tests[item.function].append(item)
    for cases in tests.values():
        period = min(len(cases), CASES_PER_QUICK_ONE)
        for turn, item in enumerate(cases, SLICE):
            if turn % period:
                item.add_marker("long")
