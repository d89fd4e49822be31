"""The table of targets: work that people train on, and what vecenv is held against in each."""

from __future__ import annotations

from dataclasses import dataclass, replace

from workloads import (
    ASYNC,
    BARE_ZEROMQ,
    EACH,
    LIMIT,
    NATIVE,
    PACKED,
    REMOTE,
    SMALL_FRAMES,
    Contender,
    Settings,
    Task,
    Workload,
    given,
    native_cartpoles,
    over_loopback,
    python_envs,
    thread_settings,
    worker_counts,
)


@dataclass(frozen=True)
class Row:
    number: int
    workloads: tuple[Workload, ...]
    ours: str  # a contender's name, as is the next
    against: str
    target: float | None = None  # of each workload's ratio
    target_of_mean: float | None = None  # of their geometric mean


BY_ID = Contender("vecenv", "vecenv.by_id")
PHYSICS = Contender("MuJoCo alone", "limit.physics")
PONG = "ale_py:ALE/Pong-v5"


def unaccelerated(contender: Contender) -> Contender:
    return replace(given(contender, accelerate=False), name="vecenv, accelerate=False")


def envpool(task: Task) -> Contender:
    note = "It has its own version of each env, in threads of the learner's process."
    settings = thread_settings(task.num_envs)
    return Contender("EnvPool", "envpool.threads", settings, "envpool", task, note)


def mujoco(name: str) -> Workload:
    task = Task(f"{name}-v5", 32)
    contenders = (ASYNC, BY_ID, unaccelerated(BY_ID), envpool(task), PHYSICS)
    return Workload(f"{task.env} x {task.num_envs}", "mujoco", task, contenders, is_weighed=False)


def preprocessed_pong() -> Workload:
    task = Task(PONG, 8, {"frameskip": 1}, wrappers="atari")
    ale = Contender(
        "AtariVectorEnv",
        "ale_py.threads",
        thread_settings(task.num_envs),
        task=Task("pong", task.num_envs),
        note="It preprocesses in C++, in threads of the learner's process.",
    )
    same_game = {"repeat_action_probability": 0.25, "use_fire_reset": False}
    peer = envpool(Task("Pong-v5", task.num_envs, same_game))
    contenders = (ASYNC, PACKED, unaccelerated(PACKED), ale, peer, LIMIT)
    name = f"Preprocessed Pong x {task.num_envs}"
    return Workload(name, "atari", task, contenders, is_weighed=False)


def wrapped_cheetahs() -> Workload:
    task = Task("HalfCheetah-v5", 16, wrappers="continuous_control")
    workload = python_envs("Wrapped HalfCheetah", task, with_peers=True)
    contenders = list(workload.contenders)
    contenders.insert(contenders.index(PACKED) + 1, unaccelerated(PACKED))
    return replace(workload, contenders=tuple(contenders))


def ppo() -> Workload:
    task = Task("HalfCheetah-v5", 32, trains=True)
    name = f"PPO on {task.num_envs} HalfCheetahs"
    return Workload(name, "training", task, (ASYNC, BY_ID, envpool(task)), is_weighed=False)


def other_stack(name: str, theirs: str, settings: tuple[Settings, ...]) -> Workload:
    """Both sides take the same envs, and give the same results through the stack's own API."""
    driver = name.lower()
    packed = ({"through_vecenv": True, "num_workers": "auto"},)
    contenders = (
        Contender(f"{name} {theirs}", f"{driver}.parallel", settings, "torch"),
        Contender(PACKED.name, f"{driver}.parallel", packed, "torch"),
        Contender(EACH.name, f"{driver}.parallel", ({"through_vecenv": True},), "torch"),
    )
    task = Task("HalfCheetah-v5", 16)
    return Workload(f"{name}: HalfCheetah x 16", "stacks", task, contenders, is_weighed=False)


MUJOCO = tuple(map(mujoco, ("HalfCheetah", "Hopper", "Walker2d", "Ant", "Humanoid")))
ATARI = (preprocessed_pong(),)
PYTHON = (
    python_envs("CartPole", Task("CartPole-v1", 64), with_peers=True),
    wrapped_cheetahs(),
    python_envs("Pong", Task(PONG, 8), with_peers=True),
)
FRAMES = (over_loopback("4x84x84 frames", SMALL_FRAMES.task, 16 * 4 * 84 * 84),)
TIANSHOU = other_stack("Tianshou", "SubprocVectorEnv", ({}, {"share_memory": True}))
TORCHRL = other_stack(
    "TorchRL", "ParallelEnv", tuple({"num_workers": own} for own in (*worker_counts(16)[:2], 16))
)
ROWS = (
    Row(1, MUJOCO, BY_ID.name, "EnvPool", 1.0, target_of_mean=1.25),
    Row(2, MUJOCO, BY_ID.name, PHYSICS.name, target_of_mean=0.8),
    Row(3, ATARI, PACKED.name, "AtariVectorEnv", 1.0),
    Row(3, ATARI, PACKED.name, "EnvPool"),
    Row(4, PYTHON, PACKED.name, LIMIT.name, 0.85),
    Row(5, (native_cartpoles(64),), NATIVE.name, "PufferLib", 1.1),
    Row(6, FRAMES, REMOTE.name, BARE_ZEROMQ.name, 0.8),
    Row(7, (ppo(),), BY_ID.name, "EnvPool"),
    Row(7, (ppo(),), BY_ID.name, ASYNC.name),
    *(Row(8, (own,), PACKED.name, own.contenders[0].name, 3.0) for own in (TIANSHOU, TORCHRL)),
)
TABLE = tuple({each.name: each for row in ROWS for each in row.workloads}.values())
