"""A worker's part in replay, for Python envs. The loop that replays is runtime/replay.c."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any, Callable

from vecenv import _random_streams
from vecenv._baseline import generators_in
from vecenv._checkpoint import Checkpoints

Order = Callable[[Any], Any]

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
        self._adopt(env)
        self.forbids_replay = any(
            not vars(layer).get("vecenv_replay", getattr(type(layer), "vecenv_replay", True))
            for layer in self._checkpoints.layers()
        )
        self.saves_every_reset = any(
            adapter.saves_every_reset for adapter in self._checkpoints.adapters.values()
        )
        self._has_warned = False
        self._is_lost = False
        # What it has been given since it was built
        self._orders: list[Order] = []
        self._waiting: list[Order] = []
        self._checkpoint: list[Any] | None = None

    def _adopt(self, env: Any) -> None:
        self._env = env
        self._checkpoints = Checkpoints(env)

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

    def obey(self, order: Order, may_wait: bool) -> Any:
        """Runs a call or a set_attr of the past. A call that came after a reset may need one."""
        self._orders.append(order)
        try:
            return order(self._env)
        except Exception:
            if may_wait and self._checkpoint is None:
                self._waiting.append(order)
            raise

    def _obey_quietly(self, orders: list[Order]) -> None:
        for order in orders:
            with contextlib.suppress(Exception):
                order(self._env)

    def restore(self, checkpoint: list[Any]) -> None:
        own = self._checkpoints
        self._checkpoint = checkpoint
        lacking = own.lacking_resources(checkpoint)
        if (lacking or self._waiting) and not self.forbids_replay:
            own.warm_up(min(lacking, key=len, default=None))
            self._obey_quietly(self._waiting)
            lacking = set()
        own.restore(checkpoint, without=lacking)

    def start_afresh(self, seed: int) -> None:
        self._is_lost = True
        for index, generator in enumerate(generators_in(self._env)):
            _random_streams.reseed(generator, seed + index + 1)

    def end_replay(self) -> None:
        for owner, adapter in self._checkpoints.adapted():
            adapter.end_replay(owner, self._is_lost)

    def end_trial(self) -> None:
        """The env has been through a reset, so what it was given did it no harm."""
        self._orders, self._waiting, self._checkpoint = [], [], None

    def try_again(self, env: Any) -> None:
        """For an env that could not reset after its restore: a new one gets its wrappers' state."""
        self._adopt(env)
        self._obey_quietly(self._orders)
        if self._checkpoint:
            own = self._checkpoints
            with contextlib.suppress(Exception):
                own.restore(
                    self._checkpoint, own.innermost() | own.lacking_resources(self._checkpoint)
                )
        self._is_lost = True
        self.end_replay()
