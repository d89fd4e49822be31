"""What the classes for other stacks share.

In the workers, `api_adapters` wraps each env, and puts what the other API returned under one key of
its info. The functions here take that out again.
"""

from __future__ import annotations

import copy
import functools
import importlib.metadata
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecenv._common import arguments
from vecenv._common.api_adapters import OWN
from vecenv._common.bridge import Op
from vecenv._common.pickling import unpack_traits
from vecenv._learner import state as saved_state
from vecenv._learner.front import Front
from vecenv._learner.launch import check_factories
from vecenv._learner.pool import interruptible
from vecenv._learner.vector_env import AsyncVectorEnv, Infos, Step

# These change what a step returns, so neither the caller nor `install` may choose them.
_FIXED = {"batch_size": None, "observation_mode": "same"}


def require_release(package: str, release: str) -> None:
    """For a class that relies on its original's private parts, which any release may change."""
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if not f"{found}.".startswith(f"{release}."):
        raise ImportError(
            f"vecenv.{package} needs {package} {release}, and found {found}: "
            f"pip install '{package}=={release}.*'"
        )


class Transition(NamedTuple):
    """What one env's step returned in its own API."""

    info: Any
    reward: Any  # None if the batch's float64 is the same value and type
    reset_info: Any  # None unless it was reset


def own_values(infos: dict[str, Any], count: int) -> Sequence[list[Any] | None]:
    """What each adapter returned under its key, or None if a fault cut the episode short."""
    column: Sequence[list[Any] | None] = infos[OWN].tolist() if OWN in infos else [None] * count
    return column


def with_faults(own_infos: list[Any], infos: dict[str, Any]) -> list[Any]:
    for env in np.flatnonzero(infos.get("_fault", ())).tolist():
        own_infos[env] = {**own_infos[env], "fault": infos["fault"][env]}
    return own_infos


def reset_infos(infos: dict[str, Any], count: int) -> list[Any]:
    return with_faults([own[0] if own else {} for own in own_values(infos, count)], infos)


def transitions(infos: dict[str, Any], count: int) -> list[Transition]:
    """An episode that a fault cut short has an empty info."""
    latest = own_values(infos, count)
    finals = own_values(infos.get("final_info", {}), count)
    was_reset = infos.get("_final_info", np.zeros(count, bool)).tolist()
    found = []
    for own, final, is_new in zip(latest, finals, was_reset):
        info, reward, *_ = *((final if is_new else own) or [{}]), None
        found.append(Transition(info, reward, (own[0] if own else {}) if is_new else None))
    return found


class CompatibilityBase(Front):
    """Another library's vector API, on top of an `AsyncVectorEnv`."""

    # Attributes that a saved state includes: spaces, and sequences with an item for each env.
    _SAVED_SPACES: tuple[str, ...] = ("action_space", "observation_space")
    _SAVED_COLUMNS: tuple[str, ...] = ()

    def _open(
        self,
        adapter: Callable[[Callable[[], Any]], Any],
        env_fns: Iterable[Callable[[], Any]],
        options: dict[str, Any],
        **fixed: Any,
    ) -> None:
        fixed = {**_FIXED, **fixed}
        for name in set(options).intersection(fixed):
            raise TypeError(f"`{name}` is for vecenv.AsyncVectorEnv, not for this class.")
        given = list(env_fns)
        check_factories(given)
        # A factory that is repeated stays one object, which is pickled once.
        by_identity = {id(factory): functools.partial(adapter, factory) for factory in given}
        factories: list[Any] = [by_identity[id(factory)] for factory in given]
        self._envs = AsyncVectorEnv(factories, **options, **fixed)
        # A batched Box is four times the size of a batch, and subclasses have their own spaces.
        del self._envs.observation_space

    def _spaces(self, name: str) -> list[Any]:
        """Each env's space of this name. Equal pickles give one object."""
        load = functools.cache(unpack_traits)
        return [load(packed)[name] for packed in self._envs.call(f"packed:{name}")]

    @interruptible
    def _ask(self, op: Op, name: str, envs: Iterable[int], argument: Any = None) -> list[Any]:
        """Returns an answer for each of `envs`. One that is named twice is asked twice."""
        everyone = range(self._envs.num_envs)
        waiting = dict(enumerate(everyone[env] for env in envs))
        answers: list[Any] = [None] * len(waiting)
        self._pool.finish_sends()
        while waiting:
            places = {env: place for place, env in reversed(waiting.items())}
            mask = bytes(env in places for env in everyone)
            self._pool.submit(op, [argument], name, mask=mask)
            values = self._envs.call_wait()
            for env, place in places.items():
                answers[place] = values[env]
                del waiting[place]
        return answers

    def _is_everyone(self, envs: list[int]) -> bool:
        return envs == list(range(self._envs.num_envs))

    def _step_some(self, envs: list[int], actions: Any) -> Step:
        return self._envs.step(actions, None if self._is_everyone(envs) else envs)

    def _reset_some(self, envs: list[int], seeds: Any, options: Any) -> tuple[Any, Infos]:
        if self._is_everyone(envs):
            return self._envs.reset(seed=seeds, options=options)
        self._envs.async_reset(seeds, options, envs)
        observations, _, _, _, infos = self._envs.recv()
        return observations, infos

    def _saved_spaces(self) -> list[Any]:
        return [getattr(self, name) for name in self._SAVED_SPACES]

    def _ids(self, env_ids: Any) -> list[int]:
        count = self._envs.num_envs
        return list(range(count) if env_ids is None else arguments.env_ids(env_ids, count).tolist())

    def state_dict(self, env_ids: Any = None) -> dict[str, Any]:
        """Saves the envs, as in `vecenv.AsyncVectorEnv`."""
        ids = self._ids(env_ids)
        columns = {name: getattr(self, name) for name in self._SAVED_COLUMNS}
        own = {name: type(each)(each[env] for env in ids) for name, each in columns.items()}
        return self._envs._save(env_ids, self._saved_spaces(), own)

    def load_state_dict(
        self, state: Mapping[str, Any], env_ids: Any = None, strict: bool = True
    ) -> tuple[Any, tuple[dict[str, Any], ...]]:
        """Loads envs, as in `vecenv.AsyncVectorEnv`.

        Returns:
            The latest observations, and an info for each env, which has `"exact"`.
        """
        observations, infos, extra = self._envs._load(state, env_ids, strict, self._saved_spaces())
        for name, saved in saved_state.own_part_of(extra).items():
            column = list(getattr(self, name))
            for env, item in zip(self._ids(env_ids), itertools.cycle(saved)):
                column[env] = copy.deepcopy(item)
            setattr(self, name, type(saved)(column))
        pairs = zip(reset_infos(infos, self._envs.num_envs), infos["exact"].tolist())
        each = tuple({**(info or {}), "exact": is_exact} for info, is_exact in pairs)
        return self._as_own(observations), each

    def _as_own(self, observations: Any) -> Any:
        return observations
