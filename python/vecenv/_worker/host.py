"""Holds a worker's Python envs. The bridge's driver steps them, and calls here for the rest."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import pickle
import threading
import warnings
from os import _exit  # the real one, since `describe_error` writes the stack itself
from typing import Any, Callable

import numpy as np

from vecenv._common import bridge, outcomes, registrations
from vecenv._common.api_adapters import OldGymEnv, require_env
from vecenv._common.coerce import coerce
from vecenv._common.layout import Layout, name_of
from vecenv._common.pickling import describe_error, dumps_for_learner, format_error, pack_traits
from vecenv._common.plan import Plan, WorkerSpec
from vecenv._common.processes import flush_streams
from vecenv._common.spaces import Description, describe
from vecenv._worker import acceleration, agent_adapters, global_generators, numpy_entropy
from vecenv._worker.bare_factories import is_bare
from vecenv._worker.checkpoint import shared_work
from vecenv._worker.checkpoint.attributes import layers_of
from vecenv._worker.checkpoint.checkpoints import Checkpoints
from vecenv._worker.gpu_errors import name_the_gpu

_NOT_FOR_CALL = ("reset", "step", "close")
_RESULTS = {
    2: "reset must return (observation, info)",
    5: "step must return (observation, reward, terminated, truncated, info)",
}
_is_replaying = False


def is_replaying() -> bool:
    """Returns True inside an env while it repeats the calls that a dead worker had made.

    An env can then leave out what it must not do twice, such as reporting to a service.
    """
    return _is_replaying


def _replay_choice(env: Any) -> bool | None:
    """The `vecenv_replay` of an env and its wrappers, where False wins; None if none has one."""
    choices = [
        getattr(own, "__dict__", {}).get("vecenv_replay", getattr(type(own), "vecenv_replay", None))
        for own in layers_of(env)
    ]
    choices = [choice for choice in choices if choice is not None]
    return all(choices) if choices else None


def _name_of(env: Any) -> str:
    """Such as "TimeLimit<CartPoleEnv<CartPole-v1>>". A saved state fits only an env of its name."""
    layers = layers_of(env)
    names = [type(layer).__name__ for layer in layers]
    spec_id = getattr(getattr(layers[-1], "__dict__", {}).get("spec"), "id", None)
    names += [spec_id] if type(spec_id) is str else []
    return "<".join(names) + ">" * (len(names) - 1)


class EnvHost:
    """The bridge's driver calls its public methods. `env` counts from 0 within the worker."""

    is_reproducing = False  # under `vecenv replay`
    shares_process = False  # with the learner
    takes_pickles = True
    _generators: Any = global_generators
    dumps: Callable[[Any], Any] = staticmethod(dumps_for_learner)
    _description_of: Callable[[BaseException], dict[str, Any]] = staticmethod(describe_error)

    def __init__(
        self,
        spec: WorkerSpec,
        plan: Plan,
        stack_file: int,
        around_first: Callable[[], Any] = contextlib.nullcontext,
    ) -> None:
        self._spec = spec
        self._plan = plan
        self._stack_file = stack_file
        self._around_first = around_first
        self._envs: list[Any] = []
        self._checkpoints: list[Checkpoints] = []
        self._shared_answers: shared_work.Answers = {}
        self._has_warned = self._is_watching = False
        # The envs whose episode was lost. They must be reset before they can render.
        self._lost: set[int] = set()
        self._replayed: set[int] = set()  # the envs that the replay under way has restored or set
        self._identities: set[int] = set()
        self._restart_on: tuple[type[BaseException], ...] = ()
        self._not_a_crash: BaseException | None = None

    def _load(self, item: Any) -> Any:
        return item if self._plan.method == "fork" else pickle.loads(item)

    def build(self, env: int, entropy: int) -> Description:
        plan, spec = self._plan, self._spec
        with self._around_first() if env == 0 else contextlib.nullcontext():
            if env == 0:
                self._generators.before_factories(plan, spec, entropy)
                registrations.adopt(plan.registrations)
            self._factory = self._load(plan.factories[spec.first_env + env])
            made = agent_adapters.adapted(self._factory())
        self._adopt(require_env(made))
        if env == spec.env_count - 1:
            self._generators.after_factories(plan, spec, entropy)
            # Only now, since a factory may change an object that it shares with earlier ones.
            with shared_work.remembering({}):
                self._checkpoints = [
                    Checkpoints(own, self.takes_pickles, watches=False) for own in self._envs
                ]
            is_builtin = all(own.is_builtin for own in self._checkpoints)
            if self.shares_process or not is_builtin or threading.active_count() > 1:
                self.watch(is_late=False)
            if plan.accelerate:
                acceleration.install(layer for own in self._envs for layer in layers_of(own))
        description = {**self._describe(spec.first_env + env, made), "name": _name_of(made)}
        if isinstance(made, agent_adapters.AgentAdapter):
            description["agents"] = made.agent_keys
        return description

    def watch(self, is_late: bool = True) -> None:
        """Before the user's code may run."""
        if not self._is_watching:
            self._is_watching = True
            for own in self._checkpoints:
                own.watch(is_late)

    def _describe(self, env_in_pool: int, made: Any) -> Description:
        traits = {"observation_space": made.observation_space, "action_space": made.action_space}
        description: Description = {}
        if env_in_pool == 0:
            description = {
                key: describe(space, key == "action_space") for key, space in traits.items()
            }
            traits.update(metadata=self._portable_metadata(made), render_mode=made.render_mode)
            traits.update(self._reward_traits(made))
        return {**description, "python": pack_traits(traits)}

    def _reward_traits(self, made: Any) -> dict[str, Any]:
        return outcomes.reward_traits(layers_of(made))

    def _portable_metadata(self, made: Any) -> dict[str, Any]:
        kept = {}
        for key, value in (made.metadata or {}).items():
            try:
                self.dumps(value)
                kept[key] = value
            except Exception as error:
                warnings.warn(f"The vector env lacks metadata[{key!r}]: {error}", stacklevel=1)
        return kept

    def _adopt(self, made: Any) -> None:
        identity = id(getattr(made, "unwrapped", made))
        if identity in self._identities:
            raise ValueError(
                "Two factories returned the same env, which a worker cannot step twice. Make a "
                "new env in each, or use num_workers=None."
            )
        self._identities.add(identity)
        self._envs.append(made)

    def _load_restart_on(self) -> tuple[type[BaseException], ...]:
        return () if self.is_reproducing else self._load(self._plan.restart_on)

    def configure(self, description: Description) -> tuple[Any, ...]:
        for env, made in enumerate(self._envs, self._plan.first_env + self._spec.first_env):
            agent_adapters.require_same_agents(env, made, description.get("agents", []))
        self._restart_on = self._load_restart_on()
        self._observation = Layout(description["observation_space"])
        self._action = Layout(description["action_space"])
        is_builtin = all(own.is_builtin for own in self._checkpoints)
        # Describing the envs and checking acceleration free a megabyte, which glibc would keep.
        bridge.trim_heap()
        return (
            self._envs,
            None if self._observation.is_one_leaf else self._split_observation,
            None if self._action.is_one_leaf else self._join_actions,
            self._generators.regions(),
            [self._replay_settings(env) for env in range(len(self._envs))],
            acceleration.way_finder(self._envs) if is_builtin and self._plan.accelerate else None,
        )

    def _replay_settings(self, env: int) -> tuple[bool | None, bool, bool, bool]:
        """Whether it may be replayed (None if it does not say), whether to save it at every reset,
        whether it is built in, and whether its factory and a checkpoint surely bring it back."""
        choice = _replay_choice(self._envs[env])
        own = self._checkpoints[env]
        # The built-in envs do nothing outside their process.
        may_replay = True if choice is None and own.is_builtin else choice
        is_wanted = self._plan.replay and own.is_builtin and len(self._envs) == 1
        is_known = is_wanted and is_bare(self._factory, self._envs[0])
        return may_replay, own.saves_every_reset, own.is_builtin, is_known

    def _subject(self, env: int) -> str:
        return f"env {self._plan.first_env + self._spec.first_env + env}'s observation"

    def _split_observation(self, env: int, observation: Any) -> tuple[list[Any], list[Any]]:
        return self._observation.split(observation, self._subject(env))

    def _join_actions(self, columns: list[Any]) -> list[Any]:
        envs = range(len(self._envs))
        return [self._action.join([column[env] for column in columns]) for env in envs]

    def coerce(self, env: int, index: int, value: Any) -> np.ndarray[Any, Any]:
        leaf = self._observation.leaves[index]
        return coerce(value, leaf.dtype, leaf.shape, name_of(self._subject(env), leaf.path))

    with_plain_outcome = staticmethod(outcomes.with_plain_outcome)

    def has_torch_moved(self) -> bool:
        return bool(self._generators.has_torch_moved())

    def unpack(self, result: Any, size: int) -> tuple[Any, ...]:
        is_sequence = isinstance(result, (tuple, list))
        if not is_sequence or len(result) != size:
            found = f"{len(result)} values" if is_sequence else type(result).__name__
            raise ValueError(f"An env's {_RESULTS[size]}, not {found}.")
        return tuple(result)

    def reset(self, env: int, seed: Any, options: Any) -> Any:
        self._lost.discard(env)
        return self._envs[env].reset(seed=seed, options=options)

    def find(self, env: int, name: str) -> Any:
        """The attribute that a call names. If it is callable, the driver goes on to `call`."""
        try:
            if name in _NOT_FOR_CALL:
                raise ValueError(f"`call` cannot run `{name}`. Use the vector env's own `{name}`.")
            is_game = isinstance(self._envs[env], agent_adapters.AgentAdapter)
            if env in self._lost and (name == "render" or (name == "state" and is_game)):
                self.reset(env, None, None)
            return self._envs[env].get_wrapper_attr(name)
        except (AttributeError, ValueError) as error:
            self._not_a_crash = error
            raise

    def call(self, env: int, method: Any, arguments: Any) -> Any:
        args, kwargs = arguments or ((), {})
        value = method(*args, **kwargs)
        return None if _is_replaying else value

    def set_attr(self, env: int, name: str, value: Any) -> None:
        if not _is_replaying:
            self._envs[env].set_wrapper_attr(name, value)
            return
        self._replayed.add(env)
        self._checkpoints[env].begin_restore()
        # It may need a simulator that the env has yet to build.
        with contextlib.suppress(Exception):
            self._envs[env].set_wrapper_attr(name, value)

    def save(
        self, env: int, is_mid_episode: bool, only_if_enough: bool, follows_save: bool
    ) -> tuple[list[Any], bool] | None:
        """The state, and whether it is complete."""
        own = self._checkpoints[env]
        if not follows_save:
            self._shared_answers.clear()
        try:
            with shared_work.remembering(self._shared_answers):
                saved = own.save_mid_episode(only_if_enough) if is_mid_episode else own.save()
        except Exception as error:
            if not self._has_warned:
                warnings.warn(f"vecenv could not take a checkpoint: {error!r}", stacklevel=1)
            self._has_warned = True
            return None
        if not saved:
            return None
        # A worker's envs are saved at different times, so global state is saved only if it has one.
        is_alone = self._spec.env_count == 1
        has_extras = is_alone and not (own.is_builtin and saved[1])
        extras = self._generators.save_extras() if has_extras else None
        needs_torch = not own.is_builtin and self._generators.has_torch_moved()
        return [saved[0], extras, needs_torch], saved[1] and (is_alone or not needs_torch)

    def restore(
        self, env: int, state: Any, only_wrappers: bool, may_warm_up: bool
    ) -> tuple[list[bytes], bool]:
        """Returns the names of what is missing, and whether the env is known to have all else."""
        # Older states lack the last.
        checkpoint, extras, needs_torch = (*(state or (None, None)), False)[:3]
        own = self._checkpoints[env]
        self._replayed.add(env)
        self._lost.discard(env)
        missing = own.restore(checkpoint, only_wrappers, may_warm_up)
        is_complete = own.is_complete(checkpoint)
        is_alone = self._spec.env_count == 1
        has_torch = extras and is_alone and self._generators.restore_extras(extras, needs_torch)
        needs_torch |= not own.is_builtin and self._generators.has_torch_moved()
        if needs_torch and not has_torch:
            missing, is_complete = [*missing, "torch.default_generator"], False
        return [name.encode(errors="replace") for name in missing], is_complete

    def resume(self, restarts: int) -> None:
        self._spec = self._spec._replace(restarts=restarts)
        numpy_entropy.install()

    def reseed(self, env: int, seed: int, is_lost: bool) -> None:
        self._checkpoints[env].reseed(seed, only_unrestored=not is_lost)
        if is_lost:
            self._lost.add(env)
            self._replayed.add(env)
            # Not an EvaluatedOldGymEnv: its fault is raised, and the caller chooses the next seed.
            if type(self._envs[env]) is OldGymEnv:
                self._envs[env].reseed(seed)

    def reseed_shared(self, stream: int) -> None:
        self._generators.reseed(self._plan, self._spec, stream)

    def flush_files(self) -> None:
        for own in gc.get_objects():
            if issubclass(type(own), (io.BufferedIOBase, io.TextIOBase)):
                with contextlib.suppress(Exception):
                    own.flush()
        flush_streams()

    def set_replaying(self, is_replaying: bool) -> None:
        global _is_replaying
        _is_replaying = is_replaying
        while not is_replaying and self._replayed and not self.is_reproducing:
            env = self._replayed.pop()
            self._checkpoints[env].end_replay(is_lost=env in self._lost)

    def close(self, env: int) -> None:
        if env < len(self._envs):
            with contextlib.suppress(SystemExit):
                self._envs[env].close()

    def describe_error(self, error: BaseException) -> dict[str, Any] | None:
        """Describes it for the learner, or returns None if it counts as the worker's crash."""
        name_the_gpu(error)
        is_crash = isinstance(error, self._restart_on) and error is not self._not_a_crash
        # During a replay, C deals with an error: as a mismatch, or as a call that may fail.
        is_crash &= not _is_replaying
        if not (is_crash or isinstance(error, SystemExit)):
            return self._description_of(error)
        os.write(self._stack_file, format_error(error).encode(errors="replace"))
        flush_streams()
        if isinstance(error, SystemExit):
            _exit(error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None))
        return None
