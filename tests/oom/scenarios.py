"""What must happen when memory runs out. Each scenario runs through the C API and through Python.

A scenario sleeps only to set the pace of some growth, or to let time pass that the behaviour is
defined by. A slow machine makes the growth slower, never faster.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import machine
from catalog import scenario
from lab import Lab
from machine import MIB, Cgroup
from steps import (
    PIECE,
    expect_oom_faults,
    expect_plain_kill,
    expect_undisturbed_results,
    leak,
    paced,
    step_for,
    step_until_standbys,
)

import vecenv
from learner import Learner, LearnerError

LIMIT = 64 * MIB
SHORT_EPISODE = 4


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
    leak_until_killed(lab, lab.learner(lab.cgroup(room)), MIB, learner_grows_by=room * 3 // 5)


# A kill by someone else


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


@scenario("v1", apis=("c",))
def steady_leak_is_recycled_under_a_limit_that_a_container_hides(lab: Lab) -> None:
    cgroup = lab.cgroup(parent=lab.cgroup(LIMIT))
    expect_recycling(lab, lab.learner(cgroup, contained=True), LIMIT)


@scenario("v2", apis=("c",))
def steady_leak_is_recycled_before_a_parent_throttles(lab: Lab) -> None:
    parent = lab.cgroup(LIMIT, throttles=True)
    expect_recycling(lab, lab.learner(lab.cgroup(2 * LIMIT, parent=parent)), LIMIT)
    assert parent.peak() < LIMIT


@scenario("v2", apis=("python",), threat="dies_whole")
@scenario("v2", apis=("python",), threat="throttles")
@scenario("v1", apis=("python",), threat="score_from_root")
def leak_in_an_endless_episode_is_killed_before_the_kernel_acts(lab: Lab, threat: str) -> None:
    is_scored = threat == "score_from_root"
    cgroup = lab.cgroup(2 * LIMIT, **({} if is_scored else {threat: True}))
    learner = lab.learner(cgroup, score_from="root" if is_scored else None)
    # The env sets the pace, so that its replay leaks no faster: 4 MiB a second.
    learner.open(**leak(PIECE // 2, episode_length=1 << 20), step_milliseconds=60)
    leaker, bystander = learner.pids()
    learner.grow(2 * LIMIT - cgroup.usage() - 14 * MIB)
    learner.step_until_fault(at_most=200)
    learner.step(2)
    assert learner.faults[0].pid == leaker
    for fault in learner.faults:
        assert fault.kind == "oom"
        assert "killed as memory was about to run out" in fault.message
    assert learner.pids()[1] == bystander
    assert cgroup.peak() < 2 * LIMIT
    assert lab.kills() == 0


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


@scenario("v2", apis=("c",))
def growth_with_pauses_is_warned_of(lab: Lab) -> None:
    """No three looks in a row see it grow."""
    cgroup = lab.cgroup(LIMIT)
    learner = lab.learner(cgroup)
    learner.open()
    learner.grow(LIMIT // 2)
    while cgroup.usage() < 0.85 * LIMIT:
        step_for(learner, 1)
        learner.grow(LIMIT // 9)
    while not learner.events:
        paced(learner.step)
    assert learner.events == ["low"]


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


@scenario("v2")
def small_dev_shm_limits_nothing(lab: Lab) -> None:
    with machine.dev_shm_of(64 << 10):
        learner = lab.learner(lab.cgroup(2 * LIMIT))
        learner.open(obs_size=MIB // 4)
        learner.step(3)
        expect_plain_kill(lab, learner)
        assert not os.listdir("/dev/shm")


# Standbys use only spare memory


@scenario("v2", apis=("python",))
def job_that_fits_with_gymnasium_fits(lab: Lab) -> None:
    def run(cgroup: Cgroup, **options: Any) -> Learner:
        learner = lab.learner(cgroup)
        learner.open(3, world_bytes=LIMIT // 2, episode_length=SHORT_EPISODE, **options)
        learner.step(4 * SHORT_EPISODE)
        learner.close()
        return learner

    unlimited = lab.cgroup()
    theirs = run(unlimited, library="gymnasium")
    # The supervisor and the runtime take about 14 MiB of this. One env's world would not fit in it.
    ours = run(lab.cgroup(unlimited.peak() + 22 * MIB, dies_whole=True))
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
    def holds_a_world(pid: int) -> bool:
        with contextlib.suppress(ProcessLookupError):
            return machine.oom_score_adj(pid) == 1000 and machine.private_memory(pid) >= 2 * MIB
        return False

    cgroup = lab.cgroup(2 * LIMIT)
    learner = lab.learner(cgroup)
    learner.open(episode_length=SHORT_EPISODE, world_bytes=2 * MIB)
    workers, supervisor = learner.pids(), learner.supervisor()
    while not lab.kills():
        step_until_standbys(learner, 2)
        paced(learner.step)
        # As if memory went faster than the supervisor looks.
        with machine.stopped(supervisor):
            # A standby that has just been renewed holds nothing, so the kernel would kill on.
            others = set(machine.children(supervisor)) - set(workers)
            if len(others) == 2 and all(map(holds_a_world, others)):
                for standby in others:
                    machine.let_die_at_once(standby)
                machine.squeeze_until_a_kill(cgroup)
    learner.step(3)
    assert lab.kills() > 0
    assert lab.worker_kills() == 0
    assert learner.pids() == workers
    assert not learner.faults
    # Until then, any kill might be taken for the one that the kernel has counted.
    time.sleep(1)
    expect_plain_kill(lab, learner)


@scenario("v2", apis=("python",))
def no_worker_ranks_below_the_learner(lab: Lab) -> None:
    learner = lab.learner(lab.cgroup(2 * LIMIT), score_from="user")
    learner.open(episode_length=SHORT_EPISODE)
    step_until_standbys(learner, 2, workers_rank=1000)
    for _ in range(8):
        paced(learner.step)
        assert list(map(machine.oom_score_adj, learner.pids())) == [1000, 1000]


@scenario("v2")
def oom_kill_does_not_resume_from_the_standby(lab: Lab) -> None:
    learner = lab.learner(lab.cgroup(LIMIT))
    learner.open(1, memory_check=False, **leak(2 * LIMIT, fail_at=2))
    learner.step()
    supervisor, standbys = learner.supervisor(), []
    machine.wait_until(learner.standbys)
    with contextlib.ExitStack() as pause:
        # Or it would drop the standby as memory ran short, and never face the choice.
        pause.enter_context(machine.stopped(supervisor))

        def wake_supervisor_after_the_kill() -> None:
            machine.wait_until(lab.worker_kills)
            standbys.extend(machine.children_named(supervisor, machine.STANDBY))
            pause.close()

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
        os.sched_setaffinity(0, {0, 1})
        assert count_workers() == 2
        machine.limit_cpu(lab.cgroups, 0.9)
        assert count_workers() == 1

    with machine.second_core():
        assert os.waitpid(machine.start(compare, None), 0)[1] == 0
