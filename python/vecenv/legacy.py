"""The drop-in for gym 0.21's AsyncVectorEnv, and for diffusion_policy's copy of it."""

from __future__ import annotations

import collections
import contextlib
import importlib
import importlib.util
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable

import gymnasium
import numpy as np

from vecenv._common import arguments, bridge
from vecenv._common.api_adapters import EvaluatedOldGymEnv, OldGymEnv
from vecenv._common.bridge import Op
from vecenv._learner import compatibility
from vecenv._learner.install import installed
from vecenv._learner.pool import interruptible

__all__ = ["AsyncVectorEnv"]

# A folder that happens to be called gym has no origin.
_HAS_GYM = bool(getattr(importlib.util.find_spec("gym"), "origin", None))
_gym: Any = importlib.import_module("gym") if _HAS_GYM else None
_Base: Any = importlib.import_module("gym.vector").VectorEnv if _gym else object

Step = tuple[Any, "np.ndarray[Any, Any]", "np.ndarray[Any, Any]", tuple[Any, ...]]


@contextlib.contextmanager
def _as_gym_errors() -> Iterator[None]:
    errors = gymnasium.error
    try:
        yield
    except (errors.AlreadyPendingCallError, errors.NoAsyncCallError) as error:
        if not _gym:
            raise
        raise getattr(_gym.error, type(error).__name__)(str(error), error.name) from None
    except errors.ClosedEnvironmentError as error:
        if not _gym:
            raise
        raise _gym.error.ClosedEnvironmentError(str(error)) from None


def _with_ordered_dicts(batch: Any, layout: Any) -> Any:
    parts = getattr(layout, "spaces", None)
    if isinstance(parts, Mapping):
        pairs = ((key, _with_ordered_dicts(batch[key], part)) for key, part in parts.items())
        return collections.OrderedDict(pairs)
    return batch if parts is None else tuple(map(_with_ordered_dicts, batch, parts))


class AsyncVectorEnv(compatibility.CompatibilityBase, _Base):  # type: ignore[misc]
    """Steps envs with gym 0.21's API in worker processes, and replaces any worker that dies.

    It takes the arguments of diffusion_policy's class. `dummy_env_fn` is never called, since no
    env is built in the learner.

    Where gym is installed, it is a `gym.vector.VectorEnv` and raises gym's errors. It needs only
    Gymnasium. It refuses `autoreset_mode`, `observation_mode` and `batch_size`. Calls use `getattr`
    and `setattr` on the outermost wrapper, and return tuples.

    **After a fault**, the step's info has `"fault"`. Without `autoreset`, "restart" means
    "replay_or_raise". With it, an episode that cannot be replayed ends with a reward of 0 and
    `"TimeLimit.truncated"`, and the replacement's `seed` is called with a new number. An encoder
    with threads rules out new standbys, so a replay starts from the last one before it. A replay
    compares rewards rounded to 24 bits (a multiple of 2^-24 below 1, `float32` above), because some
    envs' last bits differ between instances. The rewards that you get are not rounded, and
    observations must match in every bit.

    **It differs from the original** in these ways:

    - The spaces come from a worker, or by keyword. A space as the second argument is a `TypeError`.
    - `shared_memory` and `daemon` have no effect, and `worker=` is a `ValueError`.
    - An observation that does not fit its integer dtype or its shape is a `ValueError`, unless only
      axes of length 1 differ. Actions are not cast.
    - Rewards are always `float64`, and rewards and dones have one axis.
    - The wrong number of actions, seeds or `call_each` arguments is a `ValueError`, and so is an
      env with Gymnasium's API.
    - `call("seed")` works.
    - After a step or a fault that raised, `step` raises `ResetNeeded` until you reset.
    - The main module never runs again. Workers are given the envs that it registered with gym.
    - There are no `processes`, `parent_pipes` or `error_queue`.

    Args:
        autoreset: Reset an env in the step that ends its episode, as gym's own class does. By
            default it goes on being stepped, and a fault that cannot be replayed is raised.
        **options: Those of `vecenv.AsyncVectorEnv`, such as `num_workers`.
    """

    is_vector_env = True
    viewer = None
    _SAVED_SPACES = ("action_space", "observation_space", "single_observation_space")

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        dummy_env_fn: Callable[[], Any] | None = None,
        observation_space: Any = None,
        action_space: Any = None,
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        *,
        autoreset: bool = False,
        **options: Any,
    ) -> None:
        if isinstance(dummy_env_fn, (gymnasium.Space, *([_gym.Space] if _gym else []))):
            raise TypeError("The second argument is `dummy_env_fn`. Give the spaces by keyword.")
        if worker is not None:
            raise ValueError(
                "`worker` is tied to gym's pipes, which vecenv does not use. Use `autoreset` to "
                "change resets, a wrapper to change steps, or `worker_env`."
            )
        self.env_fns, self.shared_memory, self.copy = env_fns, shared_memory, copy
        self.autoreset = arguments.flag("autoreset", autoreset)
        if not autoreset and {**installed, **options}.get("on_fault", "restart") == "restart":
            options["on_fault"] = "replay_or_raise"
        self._open(
            OldGymEnv if autoreset else EvaluatedOldGymEnv,
            env_fns,
            options,
            copy=copy,
            context=context or installed.get("context"),
            autoreset_mode="SameStep" if autoreset else "Disabled",
        )
        try:
            self._adopt_spaces(observation_space, action_space)
        except BaseException:
            self._envs.close()
            raise
        # Batching an image space frees several batches' worth, which glibc would keep.
        bridge.trim_heap()

    def _adopt_spaces(self, observation_space: Any, action_space: Any) -> None:
        self.num_envs = self._envs.num_envs
        self.metadata = dict(self._envs.metadata)
        del self.metadata["autoreset_mode"]
        self.metadata.update(self._envs.call("metadata_item:autoreset_mode")[0])
        each = self._spaces("observation_space")
        single = each[0] if observation_space is None else observation_space
        for env, space in {id(own): (env, own) for env, own in enumerate(each)}.values():
            if space is not single and space != single:
                raise RuntimeError(
                    f"Env {env}'s observation space is {space}, not {single}. Observations can be "
                    "batched only if all are equal."
                )
        self.single_observation_space = single
        self.single_action_space = (
            self._spaces("action_space")[0] if action_space is None else action_space
        )
        library = gymnasium if isinstance(single, gymnasium.Space) or not _gym else _gym
        self.observation_space = library.vector.utils.batch_space(single, self.num_envs)
        self.action_space = library.spaces.Tuple((self.single_action_space,) * self.num_envs)

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return bool(self._envs.closed)

    @property
    def observations(self) -> Any:
        """The batch that was last returned."""
        return self._as_own(self._envs.observations)

    def _as_own(self, observations: Any) -> Any:
        return _with_ordered_dicts(observations, self._envs.single_observation_space)

    def seed(self, seeds: Any = None) -> None:
        """Calls each env's `seed`: with None, an int plus its index, or its item of a list."""
        if isinstance(seeds, np.integer):
            seeds = int(seeds)
        each = arguments.seeds(seeds, range(self.num_envs)) or [None] * self.num_envs
        self.call_each("seed", [(seed,) for seed in each])

    @interruptible
    def reset(self) -> Any:
        """Resets every env, and returns the observations."""
        self.reset_async()
        return self.reset_wait()

    def reset_async(self) -> None:
        """Starts a reset."""
        with _as_gym_errors():
            self._envs.reset_async()

    @interruptible
    def reset_wait(self, timeout: float | None = None) -> Any:
        """Waits for the reset. After a timeout it is still pending."""
        with _as_gym_errors():
            self._envs.reset_wait(timeout)
        return self.observations

    @interruptible
    def step(self, actions: Any) -> Step:
        """Returns the observations, the rewards, the dones, and a tuple of each env's info."""
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Starts a step."""
        with _as_gym_errors():
            self._envs.step_async(actions)

    @interruptible
    def step_wait(self, timeout: float | None = None) -> Step:
        """Waits for the step. After a timeout it is still pending."""
        with _as_gym_errors():
            _, _, terminated, truncated, infos = self._envs.step_wait(timeout)
        each = compatibility.transitions(infos, self.num_envs)
        rewards = np.array([0 if own.reward is None else own.reward for own in each], np.float64)
        # Only a fault truncates.
        own_infos = [
            {"TimeLimit.truncated": True} if is_cut else own.info
            for own, is_cut in zip(each, truncated)
        ]
        own_infos = compatibility.with_faults(own_infos, infos)
        return self.observations, rewards, terminated | truncated, tuple(own_infos)

    @interruptible
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every env, or reads an attribute."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, *args: Any, **kwargs: Any) -> None:
        """Starts a call."""
        with _as_gym_errors():
            self._envs.call_async(_escaped(name), *args, **kwargs)

    @interruptible
    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Waits for the call. After a timeout it is still pending."""
        with _as_gym_errors():
            return self._envs.call_wait(timeout)

    @interruptible
    def call_each(
        self,
        name: str,
        args_list: Sequence[Sequence[Any]] | None = None,
        kwargs_list: Sequence[Mapping[str, Any]] | None = None,
        timeout: float | None = None,
    ) -> tuple[Any, ...]:
        """Like `call`, but env i gets `*args_list[i]` and `**kwargs_list[i]`."""
        each = arguments.call_arguments(args_list, kwargs_list, self.num_envs)
        with _as_gym_errors():
            self._pool.submit(Op.CALL, each, _escaped(name))
            return self.call_wait(timeout)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's attribute."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute of each env's outermost wrapper, from a list or tuple or one value."""
        with _as_gym_errors():
            self._envs.set_attr(name, values)

    def render(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """What each env's `render` returns."""
        return self.call("render", *args, **kwargs)

    def close(self, **kwargs: Any) -> None:
        """Closes the envs and ends the workers. That also happens when this object is dropped."""
        if not self.closed:
            self.close_extras(**kwargs)
            self._envs.closed = True

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """As in `vecenv.AsyncVectorEnv`."""
        self._envs.close_extras(timeout, terminate)

    def __del__(self) -> None:
        """Replaces gym's, which would kill the workers without closing the envs."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.num_envs})"


def _escaped(name: str) -> str:
    """The adapter reads what precedes a colon as a verb, so a name with a colon gets one. Others
    stay as they are, since the runtime treats some of them specially, such as "render"."""
    return f"any:{name}" if ":" in name else name
