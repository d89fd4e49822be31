"""The drop-in for Tianshou's SubprocVectorEnv."""

from __future__ import annotations

import math
import multiprocessing
import time
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import numpy as np

from vecenv._common import arguments
from vecenv._common.api_adapters import SharedTianshouEnv, TianshouEnv
from vecenv._common.bridge import Op
from vecenv._learner import compatibility
from vecenv._learner.install import installed

try:
    from tianshou.env import venvs
except ModuleNotFoundError as error:
    raise ImportError(
        f"vecenv.tianshou needs Tianshou 2: pip install tianshou ({error})"
    ) from error

__all__ = ["ShmemVectorEnv", "SubprocVectorEnv"]

# An env's observation, and what its adapter put in the info.
Row = tuple[Any, Any]
Step = tuple[Any, Any, Any, Any, Any]


def _stacked(values: Any) -> Any:
    try:
        return np.asarray(values)
    except ValueError:
        return np.fromiter(values, object, len(values))


class SubprocVectorEnv(compatibility.CompatibilityBase, venvs.SubprocVectorEnv):  # type: ignore[misc,unused-ignore]
    """Steps envs in worker processes, and replaces any worker that dies.

    It is a subclass of Tianshou's, and is tested step for step against that of Tianshou 2.1. It
    refuses `copy`, `autoreset_mode`, `observation_mode`, `batch_size` and `device`.

    **After a fault**, an episode that cannot be replayed ends with its last good observation, a
    reward of 0, `truncated`, and `"fault_truncated": True` in the info. A collector counts it as an
    episode. Nothing else in the results shows a fault, so that a replay buffer holds only numbers;
    see `faults`.

    **It differs from the original** in these ways:

    - An env's exception is raised in the learner. The envs that were stepping then need a reset.
    - Stepping an env that is stepping, or a wrong number of actions, is a `ValueError`. So is an
      asynchronous `step(None)` when no env is stepping.
    - `get_env_attr`, `set_env_attr`, `seed` and `state_dict` first wait for envs that are stepping.
      Their results stay for the next `step`, which lists envs in the order of their ids.
    - With `share_memory`, an observation that does not fit its integer dtype is a `ValueError`.
    - The main module never runs again, so it needs no guard.
    - There are no `workers`.

    Args:
        env_fns: A function for each env, which makes it.
        wait_num: A `step` returns once this many envs are ready.
        timeout: Or after these seconds, once any is.
        share_memory: Cast observations to their space, and pass them in shared memory. It is the
            faster way for images. Otherwise they arrive as the env made them.
        context: As in `vecenv.AsyncVectorEnv`.
        **options: Those of `vecenv.AsyncVectorEnv`, such as `num_workers`.
    """

    _SAVED_SPACES = ()
    _SAVED_COLUMNS = ("_arrived",)

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        share_memory: bool = False,
        context: str | None = None,
        **options: Any,
    ) -> None:
        self._env_fns = env_fns
        self.env_num = len(env_fns)
        self.wait_num = arguments.count("wait_num", wait_num, 1) if wait_num else self.env_num
        if self.wait_num > self.env_num:
            raise ValueError(f"`wait_num` is {wait_num}, but there are only {self.env_num} envs.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"`timeout` must be a positive number of seconds, not {timeout!r}.")
        self.timeout = timeout
        self.is_async = self.wait_num < self.env_num or timeout is not None
        self._at_work: set[int] = set()
        # For each env, the result of a step that `step` has yet to return.
        self._arrived: list[Row | None] = [None] * self.env_num
        self._last_reward: Any = 0.0
        self._open(
            SharedTianshouEnv if share_memory else TianshouEnv,
            env_fns,
            options,
            copy=True,
            context=context or installed.get("context"),
            autoreset_mode="Disabled",
            batch_size=1 if self.is_async else None,
            device=None,
        )

    @property
    def is_closed(self) -> bool:
        """Whether `close` was called."""
        return bool(self._envs.closed)

    @property
    def waiting_id(self) -> list[int]:
        """The envs whose step has yet to be returned."""
        return [env for env, row in enumerate(self._arrived) if row or env in self._at_work]

    @property
    def ready_id(self) -> list[int]:
        """The others."""
        return sorted(set(range(self.env_num)).difference(self.waiting_id))

    def _ready(self, ids: Any) -> list[int]:
        self._envs._assert_is_running()
        envs = self._ids([ids] if np.isscalar(ids) else ids)
        if self.is_async and (busy := set(envs).intersection(self.waiting_id)):
            raise ValueError(f"Env {min(busy)} is still stepping: `step` has yet to return it.")
        return envs

    def _each(self, observations: Any) -> Any:
        """Tianshou has a dict for each env, where the pool has a dict of batches."""
        layout = self._envs._observations.layout
        if layout.is_one_leaf or not layout.leaves:
            return observations
        columns, objects = layout.split(observations, "observations")
        rows = range(len(columns[0]))
        return [layout.join([c[i] for c in columns], [o[i] for o in objects]) for i in rows]

    def _as_own(self, observations: Any) -> Any:
        return _stacked(self._each(observations))

    def _receive(self, timeout: float | None = None) -> bool:
        """Takes the result of one env, if one is ready in time."""
        try:
            observations, _, _, _, infos = self._envs.recv(timeout)
        except multiprocessing.TimeoutError:
            return False
        except Exception:
            self._at_work, self._arrived = set(), [None] * self.env_num
            raise
        env = int(infos["env_id"][0])
        self._arrived[env] = self._each(observations)[0], compatibility.own_values(infos, 1)[0]
        self._at_work.discard(env)
        return True

    def _take(self, envs: list[int]) -> tuple[Any, ...]:
        """Their observations, and what their adapters returned."""
        rows: list[Any] = [self._arrived[env] for env in envs]
        for env in envs:
            self._arrived[env] = None
        return tuple(zip(*rows))

    def _reset(self, envs: list[int], seeds: Any, keywords: Any) -> tuple[Any, ...]:
        if not self.is_async:
            observations, infos = self._reset_some(envs, seeds, keywords)
            return self._each(observations), compatibility.own_values(infos, len(envs))
        self._envs.async_reset(seeds, keywords, envs)
        self._at_work.update(envs)
        while not self._at_work.isdisjoint(envs):
            self._receive()
        return self._take(envs)

    def reset(self, env_id: Any = None, **kwargs: Any) -> tuple[Any, Any]:
        """Resets the envs in `env_id`, or all, each with the same keywords."""
        envs = self._ready(env_id)
        seed = kwargs.pop("seed", None)
        observations, own = self._reset(envs, None if seed is None else [seed] * len(envs), kwargs)
        if isinstance(observations[0], tuple):
            raise TypeError("Tianshou cannot take a tuple as an observation. Use a dict or array.")
        return _stacked(observations), np.array([info for (info,) in own])

    def _first_ready(self) -> list[int]:
        if not self.waiting_id:
            raise ValueError("No env is stepping, so `step` needs actions.")
        deadline = time.monotonic() + (self.timeout or math.inf)
        count = self.env_num - self._arrived.count(None)
        while self._at_work:
            left = max(0.0, deadline - time.monotonic()) if count else None
            # Once there are enough, it still takes all that are ready.
            if not self._receive(left if count < self.wait_num else 0):
                break
            count += 1
        return [env for env, row in enumerate(self._arrived) if row]

    def step(self, action: Any, id: Any = None) -> Step:
        """Steps the envs in `id`, or all. Each info names its env under `"env_id"`.

        With `wait_num` or `timeout`, it returns those that are ready, and `action` may be None.
        """
        if not self.is_async:
            if action is None:
                raise ValueError("`action` may be None only with `wait_num` or `timeout`.")
            envs = self._ready(id)
            observations, _, _, _, infos = self._step_some(envs, action)
            own = compatibility.own_values(infos, len(envs))
            return self._results(envs, self._each(observations), own)
        if action is not None and (envs := self._ready(id)):
            self._envs.send(action, envs)
            self._at_work.update(envs)
        envs = self._first_ready()
        return self._results(envs, *self._take(envs))

    def _results(self, envs: list[int], observations: Any, own: Any) -> Step:
        if None in own:
            # Rewards may be vectors, as in PettingZoo.
            nothing = np.zeros_like(next((row[1] for row in own if row), self._last_reward))
            own = [row or [{"fault_truncated": True}, nothing, False, True] for row in own]
        infos, rewards, terminated, truncated = zip(*own)
        self._last_reward = rewards[0]
        for env, info in zip(envs, infos):
            info["env_id"] = env
        flags = np.array(terminated), np.array(truncated)
        return _stacked(observations), np.array(rewards), *flags, np.array(infos)

    def seed(self, seed: Any = None) -> list[Any]:
        """Calls each env's `seed`. One that has none is reset with the seed instead."""
        envs = self._ready(None)
        seed = int(seed) if isinstance(seed, np.integer) else seed
        seeds = arguments.seeds(seed, envs) or [None] * len(envs)
        has_method = self._envs.call("has:seed")
        answers = self._envs.call_each("seed:", [(own,) for own in seeds])
        if others := [env for env in envs if not has_method[env]]:
            self._reset(others, [seeds[env] for env in others], None)
        return [answer if has else None for answer, has in zip(answers, has_method)]

    def get_env_attr(self, key: str, id: Any = None) -> list[Any]:
        """The attribute of each env's outermost wrapper, or None where it has none."""
        return [value for (value,) in self._ask(Op.CALL, f"read:{key}", self._ready(id))]

    def set_env_attr(self, key: str, value: Any, id: Any = None) -> None:
        """Sets an attribute of each unwrapped env. A worker's replacement is given it too."""
        self._ask(Op.SET_ATTR, key, self._ready(id), value)

    def render(self, **kwargs: Any) -> list[Any]:
        """What each env's `render` returns."""
        return self._ask(Op.CALL, "render", self._ready(None), [[], kwargs])

    def _finish_steps(self) -> None:
        while self._at_work:
            self._receive()

    def state_dict(self, env_ids: Any = None) -> dict[str, Any]:
        """Saves the envs, as in `vecenv.AsyncVectorEnv`, with results that `step` still owes."""
        self._finish_steps()
        return super().state_dict(env_ids)

    def load_state_dict(
        self, state: Mapping[str, Any], env_ids: Any = None, strict: bool = True
    ) -> tuple[Any, tuple[dict[str, Any], ...]]:
        """Loads envs, as in `vecenv.AsyncVectorEnv`.

        Returns:
            The latest observations, and an info for each env, which has `"exact"`.
        """
        self._finish_steps()
        return super().load_state_dict(state, env_ids, strict)

    def close(self) -> None:
        """Closes the envs and ends the workers."""
        self._envs.close()


class ShmemVectorEnv(SubprocVectorEnv, venvs.ShmemVectorEnv):  # type: ignore[misc,unused-ignore]
    """`SubprocVectorEnv` with `share_memory=True`."""

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(env_fns, wait_num, timeout, share_memory=True, **options)
