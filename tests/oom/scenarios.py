"""What must happen when memory runs out. Each scenario runs through the C API and through Python.

A scenario sleeps only to set the pace of some growth, or to let time pass that the behaviour is
defined by. A slow machine makes the growth slower, never faster.
"""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable, NamedTuple

import machine
from lab import Lab
from machine import MIB, Cgroup

import vecenv
from learner import Learner, LearnerError

# The memory controller cannot leave a hierarchy that has used it, so v1 has a guest of its own.
GUESTS = {"v2": ("none", "v2"), "v1": ("v1",)}
CLOSING_MARKER = "The guest has finished."
LIMIT = 64 * MIB
# Steady growth is at most 16 MiB a second.
PIECE, PACE = MIB // 2, 1 / 32
SHORT_EPISODE = 4


class Case(NamedTuple):
    name: str
    cgroups: str
    api: str
    function: Callable[..., None]
    arguments: dict[str, Any]


_cases: list[Case] = []


def scenario(*cgroup_versions: str, apis: tuple[str, ...] = ("c", "python"), **arguments: Any):
    """Adds a case for each API under each version: "v2", "v1", or "none" for no cgroup at all.

    A slow case that only varies what the supervisor sees runs through C alone.
    """

    def add(function):
        title = "-".join([function.__name__, *map(str, arguments.values())])
        for cgroups in cgroup_versions:
            for api in apis:
                _cases.append(Case(f"{cgroups}/{api}/{title}", cgroups, api, function, arguments))
        return function

    return add


def cases(guest: str, only: str) -> list[Case]:
    return [case for case in _cases if case.cgroups in GUESTS[guest] and re.search(only, case.name)]


def leak(size: int, **options: Any) -> dict[str, Any]:
    """Options for a leak in env 0, which each replacement has too."""
    return {"failure": "leak", "leak_bytes": size, "fail_times": -1, **options}


def paced(action: Callable[[], object]) -> None:
    end = time.monotonic() + PACE
    action()
    time.sleep(max(0, end - time.monotonic()))


def step_for(learner: Learner, seconds: float) -> None:
    for _ in range(round(seconds / PACE)):
        paced(learner.step)


def expect_undisturbed_results(lab: Lab, learner: Learner, episode_length: int) -> None:
    learner.close()
    healthy = lab.learner(None)
    healthy.open(memory_check=False, episode_length=episode_length)
    healthy.step(len(learner.results))
    for step, (got, wanted) in enumerate(zip(learner.results, healthy.results)):
        assert got == wanted, f"step {step} gave {got}, not {wanted}"


def expect_oom_faults(learner: Learner) -> None:
    assert learner.faults
    for fault in learner.faults:
        assert fault.kind == "oom"
        assert "killed by the kernel for lack of memory" in fault.message


def leak_until_killed(
    lab: Lab, learner: Learner, size: int, learner_grows_by: int = 0, **options: Any
) -> None:
    """The episodes are short, so a replacement replays one with little leaked."""
    learner.open(memory_check=False, **leak(size, episode_length=SHORT_EPISODE), **options)
    if learner_grows_by:
        learner.grow(learner_grows_by)
    leaker, _ = learner.pids()
    learner.step_until_fault(at_most=200)
    learner.step(2)
    expect_oom_faults(learner)
    # While the victim has yet to free its memory, the kernel may take its sibling too.
    assert [fault.pid for fault in learner.faults].count(leaker) == 1
    assert [fault.recovery for fault in learner.faults] == ["replayed"] * lab.worker_kills()
    exact = next(fault.exact for fault in learner.faults if fault.pid == leaker)
    assert exact == options.get("complete", True)
    assert not learner.events
    expect_undisturbed_results(lab, learner, SHORT_EPISODE)


# A kill by the kernel


@scenario("v2", "v1", where="in_a_container")
@scenario("v2", "v1", where="on_an_ancestor")
@scenario("v2", "v1", where="on_its_cgroup")
def limit_kills_a_worker(lab: Lab, where: str) -> None:
    cgroup = lab.cgroup(LIMIT)
    if where == "on_an_ancestor":
        cgroup = lab.cgroup(parent=lab.cgroup(parent=cgroup))
    leak_until_killed(lab, lab.learner(cgroup, contained=where == "in_a_container"), 2 * MIB)


@scenario("v2", apis=("python",))
def limit_kills_a_worker_of_a_clean_supervisor(lab: Lab) -> None:
    leak_until_killed(lab, lab.learner(lab.cgroup(2 * LIMIT)), 4 * MIB, context="forkserver")


@scenario("v2", apis=("python",))
def limit_kills_an_env_that_is_not_known_to_be_complete(lab: Lab) -> None:
    """To repeat every command would be exact, but would leak it all again."""
    leak_until_killed(lab, lab.learner(lab.cgroup(2 * LIMIT)), 4 * MIB, complete=0)


@scenario("v2")
def step_that_never_fits_is_truncated(lab: Lab) -> None:
    learner = lab.learner(lab.cgroup(LIMIT))
    learner.open(memory_check=False, **leak(2 * LIMIT, fail_at=5))
    learner.step(5)
    expect_oom_faults(learner)
    assert lab.worker_kills() == 2, "the step is tried twice"
    assert learner.faults[-1].recovery == "truncated"
    learner.step(3)
    truncated = [[env.endswith(",1") for env in result.split()] for result in learner.results]
    assert truncated == [[step == 4, False] for step in range(8)]
    assert lab.worker_kills() == 2


@scenario("v1", apis=("c",))
@scenario("none", "v2")
def machine_runs_out(lab: Lab) -> None:
    leak_until_killed(lab, lab.learner(lab.cgroup()), 8 * MIB)


@scenario("none", "v2", "v1")
def large_learner_is_spared(lab: Lab) -> None:
    room = machine.available_memory() if lab.cgroups == "none" else 2 * LIMIT
    leak_until_killed(lab, lab.learner(lab.cgroup(room)), MIB, learner_grows_by=room * 2 // 3)


# A kill by someone else


def expect_plain_kill(lab: Lab, learner: Learner) -> None:
    victim, _ = learner.pids()
    os.kill(victim, signal.SIGKILL)
    learner.step_until_fault(at_most=len(learner.results) + 100)
    learner.step(2)
    assert [fault[:3] for fault in learner.faults] == [("killed", "replayed", victim)]
    assert learner.faults[0].exact
    assert "killed by the kernel" not in learner.faults[0].message


@scenario("none", "v2", "v1")
def plain_kill(lab: Lab) -> None:
    learner = lab.learner(lab.cgroup(LIMIT))
    learner.open()
    learner.step(3)
    expect_plain_kill(lab, learner)
    assert lab.kills() == 0


@scenario("v2", "v1")
def plain_kill_just_after_a_neighbours_oom(lab: Lab) -> None:
    # The parent's limit is never reached, but under v2 its count takes in the neighbour's kill.
    parent = lab.cgroup(2 * LIMIT)
    learner = lab.learner(lab.cgroup(parent=parent))
    learner.open()
    learner.step(3)
    machine.oom_kill_a_stranger(lab.cgroup(LIMIT // 4, parent=parent))
    expect_plain_kill(lab, learner)


@scenario("v2", apis=("c",), memory="watched")
@scenario("none", "v2", "v1", memory="unwatched")
def plain_kill_a_second_after_an_oom(lab: Lab, memory: str) -> None:
    cgroup = lab.cgroup(LIMIT)
    learner = lab.learner(cgroup)
    learner.open(memory_check=memory == "watched")
    learner.step(3)
    machine.oom_kill_a_stranger(cgroup)
    time.sleep(1)
    expect_plain_kill(lab, learner)


# Acting before the limit


def steps_to_leak(total: int, episode_length: int) -> int:
    """The step after an episode's last is a reset, which leaks nothing."""
    return total // PIECE * (episode_length + 1) // episode_length


def expect_recycling(lab: Lab, learner: Learner, total: int) -> None:
    # A native worker can be recycled at any step, so its episode never ends.
    episode_length = SHORT_EPISODE if lab.api == "python" else 1 << 20
    learner.open(**leak(PIECE, episode_length=episode_length))
    leaker, bystander = learner.pids()
    for _ in range(steps_to_leak(total, episode_length)):
        paced(learner.step)
    assert lab.kills() == 0
    assert not learner.faults
    assert learner.events.count("low") == 1
    assert "recycled" in learner.events
    assert learner.pids()[0] != leaker
    assert learner.pids()[1] == bystander
    expect_undisturbed_results(lab, learner, episode_length)


@scenario("v2")
def steady_leak_is_recycled(lab: Lab) -> None:
    expect_recycling(lab, lab.learner(lab.cgroup(LIMIT, dies_whole=True)), 3 * LIMIT)


@scenario("v2", apis=("python",))
def recycling_that_is_not_exact_is_a_fault(lab: Lab) -> None:
    learner = lab.learner(lab.cgroup(LIMIT, dies_whole=True))
    learner.open(**leak(PIECE, episode_length=SHORT_EPISODE), complete=0)
    leaker, _ = learner.pids()
    while not learner.faults:
        paced(learner.step)
    learner.step(2)
    assert [fault[:4] for fault in learner.faults] == [("oom", "replayed", leaker, False)]
    assert "recycled" not in learner.events
    assert lab.kills() == 0
    expect_undisturbed_results(lab, learner, SHORT_EPISODE)


@scenario("v1", apis=("c",))
def steady_leak_is_recycled_under_an_ancestors_limit(lab: Lab) -> None:
    cgroup = lab.cgroup(parent=lab.cgroup(LIMIT, dies_whole=True))
    expect_recycling(lab, lab.learner(cgroup), LIMIT)


@scenario("none", apis=("c",))
def steady_leak_is_recycled_before_the_machine_runs_out(lab: Lab) -> None:
    with open("/tmp/ballast", "wb") as ballast:
        os.unlink(ballast.name)
        learner = lab.learner(None)
        os.posix_fallocate(ballast.fileno(), 0, machine.available_memory() - 3 * LIMIT // 2)
        expect_recycling(lab, learner, 3 * LIMIT // 2)


@scenario("v2", apis=("c",))
def leak_in_every_worker_is_recycled(lab: Lab) -> None:
    workers = 4
    learner = lab.learner(lab.cgroup(LIMIT, dies_whole=True))
    learner.open(workers, **leak(PIECE // workers, fail_env=-1, episode_length=SHORT_EPISODE))
    for _ in range(steps_to_leak(LIMIT, SHORT_EPISODE)):
        paced(learner.step)
    assert lab.kills() == 0
    assert not learner.faults
    assert learner.events.count("low") == 1
    assert "recycled" in learner.events


@scenario("v2")
def growing_learner_is_only_warned(lab: Lab) -> None:
    cgroup = lab.cgroup(LIMIT, dies_whole=True)
    learner = lab.learner(cgroup)
    learner.open(episode_length=SHORT_EPISODE)
    workers = learner.pids()
    while cgroup.usage() < 0.95 * LIMIT:
        paced(lambda: (learner.grow(PIECE), learner.step()))
    step_for(learner, 1.5)
    assert learner.events == ["low"]
    assert learner.pids() == workers
    assert not learner.faults
    assert lab.kills() == 0


@scenario("v1", apis=("c",))
@scenario("v2")
def page_cache_is_not_a_leak(lab: Lab) -> None:
    cgroup = lab.cgroup(LIMIT, dies_whole=True)
    learner = lab.learner(cgroup)
    learner.open(episode_length=SHORT_EPISODE)
    workers = learner.pids()
    with lab.filler.open("rb", buffering=0) as filler:
        os.posix_fadvise(filler.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

        def read_more(offset: int) -> None:
            # A page that is read again moves to the active list, and can be reclaimed all the same.
            with cgroup.visited():
                for _ in range(3):
                    os.pread(filler.fileno(), MIB, offset)
            learner.step()

        for offset in range(0, LIMIT, MIB):
            paced(lambda offset=offset: read_more(offset))
        step_for(learner, 1)
        assert cgroup.usage() > 0.95 * LIMIT, "the cache did not fill the cgroup"
    assert not learner.events
    assert learner.pids() == workers
    assert not learner.faults


@scenario("none", "v2", "v1")
def envs_that_will_not_fit_are_refused(lab: Lab) -> None:
    learner = lab.learner(lab.cgroup(LIMIT, dies_whole=True))
    try:
        learner.open(num_envs=16, **leak(LIMIT // 2, fail_in="start", fail_env=-1))
    except LearnerError as error:
        assert error.kind == "budget"
    else:
        raise AssertionError("the pool opened")
    assert lab.kills() == 0


@scenario("v2")
def envs_that_fit_are_accepted(lab: Lab) -> None:
    cgroup = lab.cgroup(2 * LIMIT, dies_whole=True)
    learner = lab.learner(cgroup)
    learner.open(num_envs=4, **leak(LIMIT // 4, fail_in="start", fail_env=-1))
    learner.step(3)
    assert cgroup.usage() > LIMIT
    assert not learner.events
    assert not learner.faults
    assert lab.kills() == 0


# Standbys use only spare memory


def step_until_standbys(learner: Learner, count: int) -> None:
    """Also waits for the supervisor to rank them, and their workers."""
    workers = learner.pids()
    ranks = sorted([900] * count + [1000] * len(workers))

    def has_settled() -> bool:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return sorted(map(machine.oom_score_adj, workers + learner.standbys())) == ranks
        return False

    while not has_settled():
        paced(learner.step)


@scenario("v2", apis=("python",))
def job_that_fits_with_gymnasium_fits(lab: Lab) -> None:
    def run(cgroup: Cgroup, **options: Any) -> Learner:
        learner = lab.learner(cgroup)
        learner.open(4, world_bytes=LIMIT // 3, episode_length=SHORT_EPISODE, **options)
        learner.step(4 * SHORT_EPISODE)
        learner.close()
        return learner

    unlimited = lab.cgroup()
    theirs = run(unlimited, library="gymnasium")
    # The supervisor and the runtime take about 11 MiB of this. One env's world would not fit in it.
    ours = run(lab.cgroup(unlimited.peak() + 16 * MIB, dies_whole=True))
    assert ours.results == theirs.results
    assert not ours.faults
    assert lab.kills() == 0


@scenario("v2", "v1", apis=("python",))
def standbys_wait_for_room_and_go_first(lab: Lab) -> None:
    cgroup = lab.cgroup(2 * LIMIT, dies_whole=True)
    learner = lab.learner(cgroup)

    @contextlib.contextmanager
    def leaving_only(room: int) -> Iterator[None]:
        with open("/tmp/ballast", "wb") as ballast:
            os.unlink(ballast.name)
            with cgroup.visited():
                os.posix_fallocate(ballast.fileno(), 0, 2 * LIMIT - cgroup.usage() - room)
            yield

    with leaving_only(LIMIT // 2):
        learner.open(episode_length=SHORT_EPISODE, world_bytes=2 * MIB)
        workers = learner.pids()
        learner.step(3)
        assert not learner.standbys()
    step_until_standbys(learner, 2)
    with leaving_only(8 * MIB):
        step_until_standbys(learner, 0)
    assert learner.pids() == workers
    assert not learner.faults
    assert lab.kills() == 0


@scenario("v2", "v1", apis=("python",))
def kernel_kills_a_standby_first_and_that_is_no_fault(lab: Lab) -> None:
    cgroup = lab.cgroup(2 * LIMIT)
    learner = lab.learner(cgroup)
    learner.open(episode_length=SHORT_EPISODE, world_bytes=2 * MIB)
    workers, supervisor = learner.pids(), learner.supervisor()
    step_until_standbys(learner, 2)
    # As if memory went faster than the supervisor looks.
    machine.stop(supervisor)
    machine.squeeze_until_a_kill(cgroup)
    os.kill(supervisor, signal.SIGCONT)
    learner.step(3)
    assert lab.kills() > 0
    assert lab.worker_kills() == 0
    assert learner.pids() == workers
    assert not learner.faults
    expect_plain_kill(lab, learner)


@scenario("v2")
def oom_kill_does_not_resume_from_the_standby(lab: Lab) -> None:
    learner = lab.learner(lab.cgroup(LIMIT))
    learner.open(1, memory_check=False, **leak(2 * LIMIT, fail_at=2))
    learner.step()
    supervisor = learner.supervisor()
    # Or it would drop the standby as memory ran short, and never face the choice.
    machine.stop(supervisor)
    standbys = []

    def wake_supervisor_after_the_kill() -> None:
        machine.wait_until(lab.worker_kills)
        standbys.extend(machine.children_named(supervisor, machine.STANDBY))
        os.kill(supervisor, signal.SIGCONT)

    learner.step_while(wake_supervisor_after_the_kill)
    assert standbys
    expect_oom_faults(learner)
    for fault in learner.faults:
        assert fault.source != "standby"
        assert fault.pid not in standbys
    assert not any(Path(f"/proc/{pid}").exists() for pid in standbys)


@scenario("v2", "v1", apis=("python",))
def a_cpu_quota_bounds_the_workers(lab: Lab) -> None:
    """Not about memory, but only the guest has cgroups that a test may change."""

    def count_workers() -> int:
        with contextlib.closing(vecenv.make_vec("native/Synthetic-v0", 4)) as envs:
            return envs.num_workers

    def compare() -> None:
        assert count_workers() == 2
        machine.limit_cpu(lab.cgroups, 0.9)
        assert count_workers() == 1

    assert os.waitpid(machine.start(compare, None), 0)[1] == 0
