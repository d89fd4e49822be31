"""Each env, with its workers killed, against an undisturbed twin."""

import functools
import signal

import pytest

import runs
from holdings import holdings_of
from report import holdings_cells
from rows import ROWS

# Without a standby, each kill imports and builds the env again, which takes JAX a long time.
pytestmark = pytest.mark.timeout(600)


def case(row, *more, suffix=""):
    return pytest.param(row, *more, id=row.name + suffix, marks=getattr(pytest.mark, row.part))


ALONE = [case(row) for row in ROWS]
LAYOUTS = [
    case(row, is_packed, suffix="-packed" if is_packed else "")
    for row in ROWS
    for is_packed in (False, True)
]


@functools.cache
def twin_of(row, seed, is_packed):
    return runs.play(row, seed, is_packed, kills={})


def frame_counts(run):
    return {name: frames and len(frames) for name, frames in run.videos.items()}


@pytest.mark.parametrize("row", ALONE)
def test_undisturbed_twins_agree(row, seed):
    """Otherwise the comparison below would blame recovery for the env's own noise."""
    twin = twin_of(row, seed, False)
    difference = runs.first_difference(runs.play(row, seed, False, kills={}), twin)
    assert not difference
    assert not twin.faults
    episodes = sum(terminated | truncated for _, _, terminated, truncated in twin.steps[1:])
    assert min(episodes) >= runs.EPISODES_WITH_KILLS + runs.EPISODES_AFTER
    assert len(twin.videos) == (sum(episodes) if row.films else 0)
    assert all(twin.videos.values())


@pytest.mark.parametrize(("row", "is_packed"), LAYOUTS)
def test_killed_workers_go_on_as_their_twins(row, is_packed, seed, tabulate):
    holdings, twin = holdings_of(row.factory), twin_of(row, seed, is_packed)
    run = runs.play(row, seed, is_packed, runs.random_kills(row, seed))
    difference = runs.first_difference(run, twin)
    exact = [fault for fault in run.faults if getattr(fault, "exact", False)]
    tabulate("What a worker holds, beyond CartPole's", holdings_cells(row.name, holdings))
    cells = {
        "Env": row.name + (", packed" if is_packed else ""),
        "Threads": 1 + holdings.threads.total(),
        "Children": holdings.children.total(),
        "Kills": len(run.faults),
        "Exact": len(exact),
        "Truncated": sum(fault.recovery == "truncated" for fault in run.faults),
        "Data": f"differ: {difference}" if difference else "equal",
    }
    tabulate("Kills", cells)

    assert [fault.signal for fault in run.faults] == [signal.SIGKILL] * runs.KILLS
    phases = {fault.phase for fault in run.faults}
    assert "idle" in phases and phases & {"step", "reset"}
    is_exact = len(exact) == runs.KILLS
    assert not (is_exact and difference), f"Every fault is exact, but the {difference} differ."
    assert not any(fault.lost_state or fault.truncated_env_ids for fault in exact)
    assert is_exact == row.exact, "\n".join(map(str, run.faults))
    assert is_exact or holdings.threads or holdings.children, "This worker can be forked."
    assert frame_counts(run) == frame_counts(twin)
