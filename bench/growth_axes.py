"""The jobs that growth.py runs at two sizes. Each yields the name of a phase as that ends."""

from __future__ import annotations

import dataclasses
import functools
import os
import signal
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import gymnasium
import numpy as np
import pettingzoo  # type: ignore[import-untyped,unused-ignore]
from gymnasium import spaces

import vecenv
from vecenv.pettingzoo import ParallelVectorEnv

Job = Iterator[str]
ENVS = 8


class Plain(gymnasium.Env[Any, Any]):
    """Does no work of its own, so all that grows is vecenv's."""

    def __init__(self, length: int = 50, **attributes: Any) -> None:
        self.observation_space: spaces.Space[Any] = spaces.Box(-1, 1, (4,))
        self.action_space: spaces.Space[Any] = spaces.Discrete(2)
        self.length, self.info = length, dict[Any, Any]()
        vars(self).update(attributes)
        self.observation_space.seed(0)
        self.observation = self.observation_space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        super().reset(seed=seed)
        self.steps = 0
        return self.observation, self.info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        self.steps += 1
        return self.observation, 1.0, self.steps == self.length, False, self.info

    def measure(self, value: Any) -> int:
        return len(value)


class Hoarder(Plain):
    def __init__(self) -> None:
        super().__init__()
        self.transitions: list[Any] = []

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        result = super().step(action)
        self.transitions.append((result[0].copy(), int(action), float(self.steps)))
        return result


class Crowd(pettingzoo.ParallelEnv):  # type: ignore[misc]
    def __init__(self, count: int) -> None:
        self.metadata: dict[str, Any] = {}
        self.possible_agents = [f"agent{index}" for index in range(count)]
        self._spaces = spaces.Box(-1, 1, (4,)), spaces.Discrete(2)

    def observation_space(self, agent: str) -> Any:
        return self._spaces[0]

    def action_space(self, agent: str) -> Any:
        return self._spaces[1]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.agents, self.steps = list(self.possible_agents), 0
        return self._for_each(np.zeros(4, np.float32)), self._for_each({})

    def step(self, actions: Any) -> tuple[Any, ...]:
        self.steps += 1
        parts = np.zeros(4, np.float32), 1.0, self.steps == 30, False, {"steps": self.steps}
        result = tuple(map(self._for_each, parts))
        self.agents = [] if self.steps == 30 else self.agents
        return result

    def _for_each(self, value: Any) -> dict[str, Any]:
        return dict.fromkeys(self.agents, value)


@dataclasses.dataclass
class Task:
    name: str
    level: int


def pool_of(factories: list[Any], num_workers: int | None = 2) -> Any:
    return vecenv.AsyncVectorEnv(factories, context="fork", num_workers=num_workers)


def life(
    make: Callable[[], Any], steps: int = 200, each_step: Callable[[Any, int], Any] | None = None
) -> Job:
    """Starts a pool, steps it, saves and loads it, and kills a worker."""
    envs = make()
    envs.reset(seed=0)
    yield "start"
    if isinstance(envs, ParallelVectorEnv):
        actions = {agent: envs.action_space(agent).sample() for agent in envs.possible_agents}
    else:
        actions = envs.action_space.sample()
    for step in range(steps):
        envs.step(actions)
        if each_step:
            each_step(envs, step)
    yield "steps"
    os.kill(envs.worker_pids[0], signal.SIGKILL)
    while not envs.faults:
        envs.step(actions)
    envs.step(actions)
    if not envs.faults[0].exact:
        raise SystemExit(f"not exact: {envs.faults[0]}")
    yield "kill"
    envs.load_state_dict(envs.state_dict())
    yield "save"
    envs.close()


def packed_envs(count: int) -> Job:
    return life(lambda: pool_of([lambda: gymnasium.make("CartPole-v1")] * count), 100)


def workers(count: int) -> Job:
    return life(lambda: pool_of([lambda: gymnasium.make("CartPole-v1")] * count, None))


def native_envs(count: int) -> Job:
    return life(lambda: vecenv.make_vec("native/CartPole-v1", count, num_workers=2), 500)


def observation_bytes(size: int) -> Job:
    space = spaces.Box(0, 255, (size,), np.uint8)
    return life(lambda: pool_of([lambda: Plain(observation_space=space)] * ENVS))


def info_keys(count: int) -> Job:
    def make_env(env: int) -> Plain:
        return Plain(info={f"{env % 2}/{key}": 1.0 for key in range(count)})

    return life(lambda: pool_of([functools.partial(make_env, env) for env in range(ENVS)]), 20)


def space_keys(count: int) -> Job:
    def space() -> spaces.Dict:
        return spaces.Dict({f"part{key}": spaces.Box(-1, 1, (2,)) for key in range(count)})

    factories = [lambda: Plain(observation_space=space(), action_space=space())] * ENVS
    return life(lambda: pool_of(factories), 50)


def episode_steps(length: int) -> Job:
    return life(lambda: pool_of([lambda: Plain(length + 100)] * ENVS), length)


def calls(count: int) -> Job:
    argument = bytes(10_000)
    return life(lambda: pool_of([Plain] * ENVS), count, lambda e, _: e.call("measure", argument))


def attribute_names(count: int) -> Job:
    return life(lambda: pool_of([Plain] * ENVS), count, lambda e, at: e.set_attr(f"own{at}", at))


def shared_words(count: int) -> Job:
    words = {f"word{index}": index for index in range(count)}
    return life(lambda: pool_of([lambda: Plain(words=words)] * 64))


def shared_objects(count: int) -> Job:
    tasks = [Task(f"task{index}", index) for index in range(count)]
    return life(lambda: pool_of([lambda: Plain(tasks=tasks)] * 64))


def own_objects(count: int) -> Job:
    factories = [lambda: Plain(tasks=[Task("task", index) for index in range(count)])] * ENVS
    return life(lambda: pool_of(factories))


def kept_transitions(count: int) -> Job:
    return life(lambda: pool_of([Hoarder] * ENVS), count)


def agents(count: int) -> Job:
    factories = [lambda: Crowd(count)] * ENVS
    return life(lambda: ParallelVectorEnv(factories, context="fork", num_workers=2), 50)


def evaluated_episodes(count: int) -> Job:
    envs = pool_of([lambda: Plain(5)] * ENVS)
    yield "start"
    # The second call finds every episode in the file.
    for phase in ("steps", "save"):
        vecenv.evaluate(envs, lambda rows, _: np.zeros(len(rows), int), range(count), "r.jsonl")
        yield phase
    envs.close()


class Axis(NamedTuple):
    title: str
    job: Callable[[int], Job]
    usual: int


AXES = (
    Axis("Envs, packed", packed_envs, 128),
    Axis("Envs, a process each", workers, 8),
    Axis("Envs, native", native_envs, 4096),
    Axis("Bytes in an observation", observation_bytes, 200_000),
    Axis("Keys in an info", info_keys, 1000),
    Axis("Keys in each space", space_keys, 100),
    Axis("Steps in an episode", episode_steps, 3000),
    Axis("Calls of 10 KB", calls, 1000),
    Axis("Names given to `set_attr`", attribute_names, 300),
    Axis("Words in a dict that 64 envs share", shared_words, 10_000),
    Axis("Objects in a list that 64 envs share", shared_objects, 500),
    Axis("Objects in each env", own_objects, 500),
    Axis("Transitions that each env keeps", kept_transitions, 3000),
    Axis("Agents", agents, 100),
    Axis("Episodes in an evaluation", evaluated_episodes, 1000),
)
