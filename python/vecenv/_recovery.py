"""A worker's part in replay, for Python envs. The loop that replays is runtime/replay.c."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable

from vecenv import _random_streams
from vecenv._checkpoint import Checkpoints, Restoration, generators_in
from vecenv._dialects import EvaluatedOldGymEnv

Order = Callable[[Any], Any]

_MOST_ORDERS = 4096
_is_replaying = False


def is_replaying() -> bool:
    """Whether the caller is an env that is repeating what its dead predecessor had done.

    An env can then leave out what must not happen twice, such as writing to a log.
    """
    return _is_replaying


def set_replaying(value: bool) -> None:
    global _is_replaying
    _is_replaying = value


class EnvRecovery:
    """Saves and restores one env."""

    def __init__(self, env: Any) -> None:
        self._checkpoints = Checkpoints(env)
        self.forbids_replay = self._checkpoints.forbids_replay
        self.saves_every_reset = isinstance(env, EvaluatedOldGymEnv) or any(
            adapter.saves_every_reset for adapter in self._checkpoints.adapters.values()
        )
        self._has_warned = False
        self._is_lost = self._has_failed = False
        self._restoration: Restoration | None = None
        # What it has been given since it was built
        self._orders: list[Order] = []
        self._waiting: list[Order] = []
        self._checkpoint: list[Any] | None = None

    def save(self, extras: Any) -> list[Any] | None:
        try:
            return [self._checkpoints.save(), extras]
        except Exception as error:
            if not self._has_warned:
                message = (
                    f"vecenv could not take a checkpoint, so a replay will be longer: {error!r}"
                )
                warnings.warn(message, stacklevel=1)
            self._has_warned = True
            return None

    def _begin_restoring(self) -> Restoration:
        self._restoration = self._restoration or Restoration(self._checkpoints)
        return self._restoration

    def remember(self, order: Order) -> None:
        if len(self._orders) < _MOST_ORDERS:
            self._orders.append(order)

    def blames_restore(self) -> bool:
        """Notes that a step raised. After a whole restore, one error may be a bad action."""
        is_partial = bool(self._checkpoint and self._checkpoint[2])
        is_suspect, self._has_failed = self._is_lost or is_partial or self._has_failed, True
        return is_suspect

    def obey(self, order: Order) -> None:
        """Runs a call or a set_attr of the past. One that came after a reset may need one."""
        if self._checkpoint is None:
            self._begin_restoring()
        self.remember(order)
        try:
            order(self._checkpoints.env)
        except Exception:
            if self._checkpoint is None:
                self._waiting.append(order)

    def _obey_quietly(self, orders: list[Order]) -> None:
        for order in orders:
            with contextlib.suppress(Exception):
                order(self._checkpoints.env)

    def restore(self, checkpoint: list[Any], only_wrappers: bool) -> None:
        own = self._begin_restoring()
        self._checkpoint, self._restoration = checkpoint, None
        without = own.lacking_resources(checkpoint)
        if (without or self._waiting) and not self.forbids_replay:
            own.warm_up(None if only_wrappers else checkpoint)
            self._obey_quietly(self._waiting)
            without = without if only_wrappers else set()
        self._waiting = []
        own.restore(checkpoint, without | {own.innermost()} if only_wrappers else without)

    def start_afresh(self, seed: int) -> None:
        self._is_lost = True
        if self._waiting and not self.forbids_replay:
            self._begin_restoring().warm_up(None)
            self._obey_quietly(self._waiting)
        for index, generator in enumerate(generators_in(self._checkpoints.env)):
            _random_streams.reseed(generator, seed + index + 1)

    def end_replay(self) -> None:
        own = self._checkpoints
        self._restoration, self._waiting = None, []
        for *_, owner, adapter in (
            own.adapted(own.baseline.changes(own.env)) if own.adapters else ()
        ):
            # A wrapper's files are not worth the run.
            with contextlib.suppress(Exception):
                adapter.end_replay(owner, self._is_lost)

    def end_trial(self) -> None:
        """The env has been through an episode, so what it was given did it no harm."""
        self._orders, self._checkpoint = [], None

    def try_again(self, env: Any) -> None:
        """For an env that raised after its restore: a new one gets its wrappers' state."""
        orders, checkpoint = self._orders, self._checkpoint
        self._checkpoints = Checkpoints(env)
        self.end_trial()
        for order in orders:
            self.obey(order)
        if checkpoint:
            with contextlib.suppress(Exception):
                self.restore(checkpoint, only_wrappers=True)
        self._is_lost = True
        self.end_replay()
