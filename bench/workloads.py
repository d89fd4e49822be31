"""What a workload is, and those that each isolate one cost. Real work is in targets.py."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any

CORES = len(os.sched_getaffinity(0))
Settings = dict[str, Any]


@dataclass(frozen=True)
class Task:
    env: str  # a Gymnasium id, or a class in toy_envs
    num_envs: int
    env_kwargs: Settings = field(default_factory=dict)
    reads_batch: bool = False
    trains: bool = False  # PPO chooses the actions, and a batch is one of its iterations
    wrappers: str | None = None  # a function in usual_wrappers


@dataclass(frozen=True)
class Contender:
    name: str
    driver: str  # a module in drivers, and a function in it
    candidates: tuple[Settings, ...] = ({},)  # the fastest in a short trial is kept
    venv: str | None = None  # a peer's folder
    task: Task | None = None  # in place of the workload's
    note: str = ""

    @property
    def library(self) -> str:
        return self.driver.partition(".")[0]


@dataclass(frozen=True)
class Workload:
    name: str
    group: str
    task: Task
    contenders: tuple[Contender, ...]  # the first is the baseline
    most_starts: int = 3  # of a start-up workload, whose rounds are slow
    is_weighed: bool = True  # PSS takes one more start of each contender


def worker_counts(num_envs: int) -> list[int]:
    """Around one a core, since a learner that spins wants a core too. Each divides the envs."""
    divisors = [count for count in range(1, num_envs + 1) if num_envs % count == 0]
    wishes = (max(CORES - 1, 1), CORES, 2 * CORES)
    return sorted({max(count for count in divisors if count <= wish) for wish in wishes})


ASYNC = Contender("Gymnasium Async", "gymnasium.in_processes")
SYNC = Contender("Gymnasium Sync", "gymnasium.in_the_learner")
EACH = Contender("vecenv, a process each", "vecenv.lock_step")
PACKED = Contender("vecenv, packed", "vecenv.lock_step", ({"num_workers": "auto"},))
NATIVE = Contender("vecenv, native", "vecenv.native")
REMOTE = Contender("vecenv, remote", "network.through_a_server")
BARE_ZEROMQ = Contender("bare ZeroMQ", "network.bare_zeromq")
LIMIT = Contender("the limit", "limit.python_envs")
IN_LOCK_STEP = Contender("the limit in lock-step", LIMIT.driver, ({"in_lock_step": True},))


def given(contender: Contender, **settings: Any) -> Contender:
    return replace(contender, candidates=({**contender.candidates[0], **settings},))


def thread_settings(num_envs: int) -> tuple[Settings, ...]:
    """For a pool of threads: a few counts, and one thread pinned to each core."""
    counts = sorted({min(count, num_envs) for count in (CORES, 2 * CORES, 4 * CORES)})
    pinned = {"num_threads": counts[0], "thread_affinity_offset": 0}
    return (*({"num_threads": count} for count in counts), pinned)


def python_peers(num_envs: int) -> tuple[Contender, ...]:
    counts = worker_counts(num_envs)
    return (
        Contender(
            "SB3 SubprocVecEnv",
            "stable_baselines3.subprocesses",
            ({"start_method": "fork"},),
            "torch",
        ),
        Contender(
            "TorchRL ParallelEnv",
            "torchrl.parallel",
            tuple({"num_workers": count} for count in sorted({*counts[:2], num_envs})),
            "torch",
        ),
        Contender(
            "PufferLib",
            "pufferlib.python_envs",
            tuple({"num_workers": count} for count in counts),
            "pufferlib",
            note="It returns its shared buffer, not a copy, and does not batch infos. "
            "Its envs run on NumPy 1.",
        ),
    )


def python_envs(name: str, task: Task, with_peers: bool = False) -> Workload:
    peers = python_peers(task.num_envs) if with_peers else ()
    contenders = (ASYNC, SYNC, EACH, PACKED, *peers, IN_LOCK_STEP, LIMIT)
    return Workload(f"{name} x {task.num_envs}", "python", task, contenders)


def read_in_full(workload: Workload) -> Workload:
    task = replace(workload.task, reads_batch=True)
    contenders = tuple(each for each in workload.contenders if each.library != LIMIT.library)
    return Workload(f"{workload.name}, all read", "python", task, contenders)


def native_cartpoles(num_envs: int) -> Workload:
    counts = worker_counts(num_envs)
    contenders = (
        Contender("Gymnasium NumPy", "gymnasium.in_numpy"),
        NATIVE,
        Contender(
            "EnvPool",
            "envpool.threads",
            tuple({"num_threads": count} for count in counts),
            "envpool",
            note="It runs in threads of the learner's own process.",
        ),
        Contender(
            "PufferLib",
            "pufferlib.c_cartpole",
            tuple({"num_workers": count} for count in (0, *counts[:2])),
            "pufferlib",
            note="A slightly different task. With num_workers=0 it runs in the learner's process.",
        ),
        replace(LIMIT, driver="limit.native_cartpoles"),
    )
    task = Task("CartPole-v1", num_envs)
    return Workload(f"Native CartPole x {num_envs:,}", "native", task, contenders)


def first_ready() -> Workload:
    early = [
        Contender(f"vecenv, batch_size={size}", "vecenv.first_ready", ({"batch_size": size},))
        for size in (8, 4)
    ]
    contenders = (replace(EACH, name="vecenv, lock-step"), *early)
    return Workload(
        "First-ready: stragglers x 16", "first-ready", Task("Straggler", 16), contenders
    )


def scaling() -> Workload:
    base = {"envs": 20, "workers": 2, "observation bytes": 10_000, "info keys": 4}

    def task_of(sizes: dict[str, int]) -> Task:
        env_kwargs = {"shape": (sizes["observation bytes"],), "info_keys": sizes["info keys"]}
        return Task("Frames", sizes["envs"], env_kwargs)

    def case(name: str, sizes: dict[str, int]) -> Contender:
        settings, task = {"num_workers": sizes["workers"]}, task_of(sizes)
        return Contender(f"vecenv, {name}", "vecenv.learner_work", (settings,), task=task)

    first = case("base case", base)
    grown = [case(f"10x the {name}", {**base, name: 10 * size}) for name, size in base.items()]
    title = "Scaling from " + ", ".join(f"{size:,} {name}" for name, size in base.items())
    return Workload(title, "scaling", task_of(base), (first, *grown))


def over_loopback(name: str, task: Task, batch_bytes: int) -> Workload:
    with_keys = replace(given(REMOTE, has_keys=True), name="vecenv, remote with keys")
    contenders = (ASYNC, PACKED, REMOTE, with_keys, given(BARE_ZEROMQ, size=batch_bytes))
    return Workload(f"Over loopback: {name} x {task.num_envs}", "network", task, contenders)


def start_up_by_fork(name: str, env: str) -> Workload:
    contenders = tuple(given(contender, context="fork") for contender in (ASYNC, EACH, PACKED))
    return Workload(f"Start-up by fork: {name} x 64", "start-up", Task(env, 64), contenders)


SMALL_FRAMES = python_envs("4x84x84 frames", Task("Frames", 16, {"shape": (4, 84, 84)}), True)
LARGE_FRAMES = python_envs("480x640x3 frames", Task("Frames", 8, {"shape": (480, 640, 3)}))
DETAILS = (
    SMALL_FRAMES,
    read_in_full(SMALL_FRAMES),
    LARGE_FRAMES,
    read_in_full(LARGE_FRAMES),
    native_cartpoles(4096),
    over_loopback("CartPole", Task("CartPole-v1", 64), 64 * 16),
    over_loopback("HalfCheetah", Task("HalfCheetah-v5", 64), 64 * 17 * 8),
    first_ready(),
    scaling(),
    start_up_by_fork("CartPole", "CartPole-v1"),
    start_up_by_fork("HalfCheetah", "HalfCheetah-v5"),
    Workload(
        "Start-up without fork: CartPole x 64",
        "start-up",
        Task("CartPole-v1", 64),
        (given(ASYNC, context="spawn"), given(EACH, context="forkserver")),
        most_starts=2,
    ),
)
