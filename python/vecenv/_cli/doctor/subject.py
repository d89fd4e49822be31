"""The env under examination: pools of it, and random actions for them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv._cli.doctor import machine
from vecenv._cli.doctor.capture import Capture
from vecenv._cli.doctor.failures import NoActionsError, stack_of
from vecenv._common import named_envs
from vecenv._common.outcomes import any_in_rows
from vecenv._learner.make import make_vec, native_name
from vecenv._learner.vector_env import AsyncVectorEnv, Infos, Step

_CLOSING_SECONDS = 3


class Subject:
    def __init__(
        self, name: str, options: dict[str, Any], timeout: float, capture: Capture
    ) -> None:
        self.name = name
        self.options = options
        self.timeout = timeout
        self._capture = capture
        self.native_name = native_name(name)
        # What is safe to ask of it, once it has been seen to fail or to leak
        self.max_steps = math.inf
        self.max_total_steps = math.inf

    def steps_allowed(self, num_envs: int) -> float:
        return min(self.max_steps, self.max_total_steps / num_envs)

    def _open(self, num_envs: int, **settings: Any) -> AsyncVectorEnv:
        if self.native_name:
            return make_vec(self.name, num_envs, env_kwargs=self.options, **settings)
        make = functools.partial(named_envs.make, self.name, self.options, cycles=True)
        factories = [functools.partial(make, env) for env in range(num_envs)]
        return AsyncVectorEnv(factories, context="fork", **settings)

    @contextlib.contextmanager
    def pool(
        self, num_envs: int, num_workers: int, on_fault: str = "raise", **settings: Any
    ) -> Iterator[AsyncVectorEnv]:
        self._capture.clear()
        envs = self._open(
            num_envs,
            num_workers=num_workers,
            on_fault=on_fault,
            start_timeout=self.timeout,
            reset_timeout=self.timeout,
            step_timeout=self.timeout,
            heartbeat_timeout=self.timeout,
            # So that no leak, however sudden, takes the machine down.
            memory_limit=int(machine.inspect().memory_left * 0.9 / num_workers) or None,
            **settings,
        )
        grace = 0
        try:
            yield envs
            grace = _CLOSING_SECONDS
        finally:
            envs.close(timeout=grace)

    def evidence(self, error: Exception) -> dict[str, str | None]:
        """For a failure of the latest pool."""
        printed = self._capture.last_lines()
        return {"error": type(error).__name__, "stack": stack_of(error), "printed": printed}


class RandomAgent:
    """Takes random actions, the same in every pool of a size, within any `action_mask` info."""

    def __init__(self, envs: AsyncVectorEnv, batches: int) -> None:
        """It samples `batches` actions and cycles through them, since sampling is slow."""
        self.envs = envs
        envs.action_space.seed(0)
        try:
            self._batches = itertools.cycle([envs.action_space.sample() for _ in range(batches)])
        except NotImplementedError as error:
            raise NoActionsError("Not stepped: its action space cannot be sampled.") from error
        self._random = np.random.default_rng(0)
        self._is_discrete = isinstance(envs.single_action_space, spaces.Discrete)
        self._infos: Infos = {}

    def reset(self, seed: int | None = None) -> Any:
        observations, self._infos = self.envs.reset(seed=seed)
        return observations

    def _within_masks(self, actions: Any) -> Any:
        space: Any = self.envs.single_action_space
        actions = actions.copy()
        for env, mask in enumerate(self._infos["action_mask"]):
            if np.shape(mask) == (space.n,) and not mask[actions[env] - space.start]:
                legal = np.flatnonzero(mask)
                if legal.size:
                    actions[env] = space.start + legal[self._random.integers(legal.size)]
        return actions

    def step(self) -> Step:
        actions = next(self._batches)
        if self._is_discrete and "action_mask" in self._infos:
            actions = self._within_masks(actions)
        observations, rewards, terminated, truncated, self._infos = self.envs.step(actions)
        return observations, rewards, any_in_rows(terminated), any_in_rows(truncated), self._infos
