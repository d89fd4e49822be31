"""Holds a worker's Python envs. The bridge's driver steps them, and calls here for the rest."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import warnings
from typing import Any, Callable

import numpy as np

from vecenv import _environment, _random_streams, _recovery, _registrations
from vecenv._coerce import coerce, coerce_reward
from vecenv._dialects import OldGymEnv
from vecenv._layout import Layout, name_of
from vecenv._muted_files import MutedFiles, is_monitor_log, is_rewritten
from vecenv._pickling import describe_error, dumps_for_learner, format_error, pack_traits
from vecenv._plan import Plan, Seat
from vecenv._recovery import EnvRecovery, Order
from vecenv._spaces import Description, describe

_NOT_FOR_CALL = ("reset", "step", "close")
_RESULTS = {
    2: "reset must return (observation, info)",
    5: "step must return (observation, reward, terminated, truncated, info)",
}
_TRIAL_RESETS = 2
_FAILED_TRIAL = 255
_exit = os._exit


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def portable(metadata: dict[str, Any], dumps: Callable[[Any], Any]) -> dict[str, Any]:
    kept = {}
    for key, value in metadata.items():
        try:
            dumps(value)
            kept[key] = value
        except Exception as error:
            warnings.warn(f"The vector env lacks metadata[{key!r}]: {error}", stacklevel=1)
    return kept


def _forbids_replay(env: Any) -> bool:
    """Whether it or a layer within it sets `vecenv_replay = False`. No `__getattr__` is run."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        own = getattr(env, "__dict__", {})
        if not own.get("vecenv_replay", getattr(type(env), "vecenv_replay", True)):
            return True
        env = own.get("env")
    return False


class EnvHost:
    """`env` counts from 0 within the worker."""

    is_alone = False  # it reproduces a crash record
    dumps: Callable[[Any], Any] = staticmethod(dumps_for_learner)
    _description_of: Callable[[BaseException], dict[str, Any]] = staticmethod(describe_error)

    def __init__(
        self,
        seat: Seat,
        plan: Plan,
        stack_file: int,
        around_first: Callable[[], Any] = contextlib.nullcontext,
    ) -> None:
        self._seat = seat
        self._plan = plan
        self._stack_file = stack_file
        self._around_first = around_first
        self._envs: list[Any] = []
        self._recoveries: list[EnvRecovery] = []
        self._files = MutedFiles()
        # An env that starts afresh has to begin an episode before it can show one.
        self._cannot_render: set[int] = set()
        # A restored env is on trial until it has been through an episode: this counts the resets
        # to go. The driver reads it, and sets it to _FAILED_TRIAL if a step raises meanwhile.
        self._trials = bytearray(seat.env_count)
        self._identities: set[int] = set()
        self._restart_on: tuple[type[BaseException], ...] = ()
        self._not_a_crash: BaseException | None = None

    def _load(self, item: Any) -> Any:
        return item if self._plan.method == "fork" else pickle.loads(item)

    def _make(self, env: int, follows_another: bool) -> Any:
        with self._files.opening(is_monitor_log) if follows_another else contextlib.nullcontext():
            return self._load(self._plan.factories[self._seat.first_env + env])()

    def build(self, env: int) -> Description:
        plan, seat = self._plan, self._seat
        with self._around_first() if env == 0 else contextlib.nullcontext():
            if env == 0:
                _random_streams.before_factories(plan, seat)
                _registrations.adopt(plan.registrations)
            made = self._make(env, seat.restarts > 0 or self.is_alone)
        self._adopt(made)
        if env == seat.env_count - 1:
            _random_streams.after_factories(plan, seat)
            # Only now, since a factory may change an object that it shares with earlier ones.
            self._recoveries = [EnvRecovery(own) for own in self._envs if plan.replay]
        return self._describe(seat.first_env + env, made)

    def _describe(self, env_in_pool: int, made: Any) -> Description:
        traits = {"observation_space": made.observation_space, "action_space": made.action_space}
        description: Description = {}
        if env_in_pool == 0:
            description = {
                key: describe(space, key == "action_space") for key, space in traits.items()
            }
            traits.update(
                metadata=portable(made.metadata, self.dumps), render_mode=made.render_mode
            )
        return {**description, "python": pack_traits(traits)}

    def _adopt(self, made: Any) -> None:
        if not all(hasattr(made, name) for name in ("reset", "step", "observation_space")):
            raise TypeError(f"A factory must return an env, not {made!r}.")
        identity = id(getattr(made, "unwrapped", made))
        if identity in self._identities:
            raise ValueError(
                "Two factories returned the same env, which a worker cannot step twice. Make a "
                "new env in each, or use num_workers=None."
            )
        self._identities.add(identity)
        self._envs.append(made)

    def _load_restart_on(self) -> tuple[type[BaseException], ...]:
        return () if self.is_alone else self._load(self._plan.restart_on)

    def configure(self, description: Description) -> tuple[Any, ...]:
        self._restart_on = self._load_restart_on()
        self._observation = Layout(description["observation_space"])
        self._action = Layout(description["action_space"])
        return (
            self._envs,
            None if self._observation.is_one_leaf else self._split_observation,
            None if self._action.is_one_leaf else self._join_actions,
            self._trials,
            _random_streams.regions() if self._plan.replay else [],
            [(own.forbids_replay, own.saves_every_reset) for own in self._recoveries]
            or [(_forbids_replay(env), False) for env in self._envs],
        )

    def _name(self, env: int) -> str:
        return f"env {self._plan.first_env + self._seat.first_env + env}"

    def _subject(self, env: int) -> str:
        return f"{self._name(env)}'s observation"

    def _split_observation(self, env: int, observation: Any) -> tuple[list[Any], list[Any]]:
        return self._observation.split(observation, self._subject(env))

    def _join_actions(self, columns: list[Any]) -> list[Any]:
        envs = range(len(self._envs))
        return [self._action.join([column[env] for column in columns]) for env in envs]

    def coerce(self, env: int, index: int, value: Any) -> np.ndarray[Any, Any]:
        leaf = self._observation.leaves[index]
        return coerce(value, leaf.dtype, leaf.shape, name_of(self._subject(env), leaf.path))

    coerce_reward = staticmethod(coerce_reward)

    def unpack(self, result: Any, size: int) -> tuple[Any, ...]:
        is_sequence = isinstance(result, (tuple, list))
        if not is_sequence or len(result) != size:
            found = f"{len(result)} values" if is_sequence else type(result).__name__
            raise ValueError(f"An env's {_RESULTS[size]}, not {found}.")
        return tuple(result)

    def reset(self, env: int, seed: Any, options: Any) -> Any:
        return self._reset(env, seed=seed, options=options)

    def autoreset(self, env: int) -> Any:
        return self._reset(env)

    def _reset(self, env: int, **kwargs: Any) -> Any:
        self._cannot_render.discard(env)
        has_reset = self._trials[env] != _TRIAL_RESETS
        if self._trials[env] == _FAILED_TRIAL:
            # In a replay, the journal has the same error, or there would be no more of it.
            self._trials[env] = 1
            if not _recovery.is_replaying():
                self._trials[env] = _TRIAL_RESETS
                if self._recoveries[env].blames_restore():
                    self._rebuild(env, "raised in a step")
        if not self._trials[env]:
            return self._envs[env].reset(**kwargs)
        try:
            result = self._envs[env].reset(**kwargs)
        except Exception as error:
            if _recovery.is_replaying() or has_reset or isinstance(error, self._restart_on):
                raise
            self._rebuild(env, f"could not reset ({error!r})")
            return self._envs[env].reset(**kwargs)
        self._trials[env] -= 1
        if not self._trials[env]:
            self._recoveries[env].end_trial()
        return result

    def _rebuild(self, env: int, failure: str) -> None:
        """What it was restored to may name a connection, say, that died with its predecessor."""
        warnings.warn(
            f"{self._name(env)} {failure} after its checkpoint was restored. It is "
            "built again, and only its wrappers keep their state. To keep an attribute out of "
            "checkpoints, name it in `vecenv_exclude`.",
            stacklevel=1,
        )
        self._trials[env] = 0
        with contextlib.suppress(Exception):
            self._envs[env].close()
        self._envs[env] = self._make(env, follows_another=True)
        _recovery.set_replaying(True)
        try:
            with self._files.opening(is_rewritten):
                self._recoveries[env].try_again(self._envs[env])
        finally:
            _recovery.set_replaying(False)
        self._files.unmute()

    def _repeat(self, env: int, order: Order) -> None:
        with self._files.opening(is_rewritten):
            self._recoveries[env].obey(order)

    def find(self, env: int, name: str) -> Any:
        """The attribute that a call names. If it is callable, the driver goes on to `call`."""
        try:
            if name in _NOT_FOR_CALL:
                raise ValueError(f"`call` cannot run `{name}`. Use the vector env's own `{name}`.")
            return self._envs[env].get_wrapper_attr(name)
        except (AttributeError, ValueError) as error:
            self._not_a_crash = error
            raise

    def call(self, env: int, name: str, method: Any, arguments: Any) -> Any:
        args, kwargs = arguments or ((), {})

        def order(own: Any) -> None:
            own.get_wrapper_attr(name)(*args, **kwargs)

        if _recovery.is_replaying():
            self._repeat(env, order)
            return None
        if self._trials[env] and name != "render" and not self._recoveries[env].forbids_replay:
            self._recoveries[env].remember(order)
        if name == "render" and env in self._cannot_render:
            self.reset(env, None, None)
            method = self.find(env, name)
        return method(*args, **kwargs)

    def set_attr(self, env: int, name: str, value: Any) -> None:
        def order(own: Any) -> None:
            own.set_wrapper_attr(name, value)

        if _recovery.is_replaying():
            self._repeat(env, order)
            return
        order(self._envs[env])
        if self._trials[env]:
            self._recoveries[env].remember(order)

    def save(self, env: int) -> Any:
        # Packed envs are saved at different times, so no one of them can speak for these.
        is_alone = self._seat.env_count == 1
        return self._recoveries[env].save(_random_streams.save_extras() if is_alone else None)

    def restore(self, env: int, state: Any, only_wrappers: bool) -> None:
        checkpoint, extras = state
        self._trials[env] = _TRIAL_RESETS
        with self._files.opening(is_rewritten):
            self._recoveries[env].restore(checkpoint, only_wrappers)
        if extras:
            _random_streams.restore_extras(extras)

    def start_afresh(self, env: int, seed: int) -> None:
        self._cannot_render.add(env)
        _random_streams.start_afresh(self._plan, self._seat)
        if self._recoveries:
            with self._files.opening(is_rewritten):
                self._recoveries[env].start_afresh(seed)
        # Without autoreset the fault is raised, and the seeds are the evaluation's to give.
        if type(self._envs[env]) is OldGymEnv:
            self._envs[env].reseed(seed)

    def set_replaying(self, is_replaying: bool) -> None:
        _recovery.set_replaying(is_replaying)
        if not is_replaying and self._seat.restarts > 0 and not self.is_alone:
            for env, own in enumerate(self._recoveries):
                own.end_replay()
                if not self._trials[env]:
                    own.end_trial()
            self._files.unmute()

    def close(self, env: int) -> None:
        if env < len(self._envs):
            with contextlib.suppress(SystemExit):
                self._envs[env].close()

    def describe_error(self, error: BaseException) -> dict[str, Any] | None:
        """None if the worker is to die of it."""
        _environment.name_the_gpu(error)
        is_crash = isinstance(error, self._restart_on) and error is not self._not_a_crash
        # In a replay it is either a difference, or a call's failure that no longer matters.
        is_crash &= not _recovery.is_replaying()
        if not (is_crash or isinstance(error, SystemExit)):
            return self._description_of(error)
        os.write(self._stack_file, format_error(error).encode(errors="replace"))
        flush_streams()
        if isinstance(error, SystemExit):
            _exit(error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None))
        return None
