"""What a worker holds that a fork of it would lack, or would share with it."""

import collections
import contextlib
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

import gymnasium
import psutil

import vecenv


class Holdings(NamedTuple):
    """Each field counts its items by name."""

    threads: collections.Counter
    children: collections.Counter
    descriptors: collections.Counter
    shared_mappings: collections.Counter


def open_files(pid):
    """Each descriptor's target, and whether it can be written."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(link), bool(link.lstat().st_mode & 0o200)


def shared_mappings(pid):
    """The writable ones."""
    lines = [line.split(maxsplit=5) for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
    return [fields[-1] for fields in lines if re.fullmatch(".w.s", fields[1])]


def _holdings(pid):
    threads = [(task / "comm").read_text().strip() for task in Path(f"/proc/{pid}/task").iterdir()]
    children = [child.name() for child in psutil.Process(pid).children(recursive=True)]
    descriptors = [
        re.sub(r":\[\d+\]", "", target) + (" (writable)" if is_writable else "")
        for target, is_writable in open_files(pid)
    ]
    return Holdings(
        *map(collections.Counter, (threads, children, descriptors, shared_mappings(pid)))
    )


def _in_mid_episode(factory):
    # With replay, a standby could pass for a child of the env's.
    with contextlib.closing(vecenv.AsyncVectorEnv([factory], replay=False)) as envs:
        envs.action_space.seed(0)
        for seed in range(2):
            envs.reset(seed=seed)
            for _ in range(3):
                envs.step(envs.action_space.sample())
        return _holdings(envs.worker_pids[0])


@functools.cache
def holdings_of(factory):
    """Beyond those of CartPole's worker, which are vecenv's own and the main thread."""
    plain = _in_mid_episode(lambda: gymnasium.make("CartPole-v1"))
    return Holdings(*(own - usual for own, usual in zip(_in_mid_episode(factory), plain)))
