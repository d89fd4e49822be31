"""The drop-in for Stable-Baselines3's SubprocVecEnv."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Callable

import gymnasium
import numpy as np

from vecenv._common.api_adapters import StableBaselinesEnv
from vecenv._common.bridge import Op
from vecenv._learner import compatibility
from vecenv._learner.install import installed
from vecenv._learner.pool import interruptible

try:
    from stable_baselines3.common.vec_env.base_vec_env import VecEnv
except ModuleNotFoundError as error:
    raise ImportError(
        f"vecenv.sb3 needs Stable-Baselines3 2.4 or later: pip install stable-baselines3 ({error})"
    ) from error

__all__ = ["SubprocVecEnv"]

Step = tuple[Any, "np.ndarray[Any, Any]", "np.ndarray[Any, Any]", Any]


class SubprocVecEnv(compatibility.CompatibilityBase, VecEnv):  # type: ignore[misc,unused-ignore]
    """Steps envs in worker processes, and replaces any worker that dies.

    It is a `VecEnv`, and is tested step for step against Stable-Baselines3 2.9. It refuses `copy`,
    `autoreset_mode`, `observation_mode` and `batch_size`.

    **After a fault**, the env's next info has `"fault"`, or after a `reset`, its `reset_infos`. An
    episode that cannot be replayed ends with a reward of 0, `"TimeLimit.truncated"`, and the last
    good `"terminal_observation"`. It has no `"episode"` entry, so it does not count in
    `evaluate_policy` or the logged means.

    **It differs from the original** in these ways:

    - Observations, but not `"terminal_observation"`, are cast as by `DummyVecEnv`. One that does
      not fit its integer dtype or its shape is a `ValueError`, unless only axes of length 1 differ.
    - A reward of several numbers is a `ValueError`, and `dones` are always bools.
    - Observation spaces that differ in shape or dtype are a `RuntimeError`. Bounds may differ.
    - Nested `Dict` and `Tuple` spaces are batched at every level. A batch of `Text`, `Sequence`,
      `Graph`, `OneOf` or a custom space is a tuple.
    - A missing name in `get_attr` or `env_method` is an `AttributeError`, and the episodes go on.
    - While a step is under way, `reset` discards it, and `close` warns and waits a bounded time.
    - `env_is_wrapped` compares the modules and names of classes.
    - The main module never runs again, so it needs no guard.
    - There are no `remotes` or `processes`.

    Args:
        env_fns: A function for each env, which makes it.
        start_method: "forkserver" if None, as in Stable-Baselines3; or "fork" or "spawn".
        **options: Those of `vecenv.AsyncVectorEnv`, such as `num_workers`.
    """

    _SAVED_COLUMNS = ("_seeds", "_options", "reset_infos")

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        start_method: str | None = None,
        **options: Any,
    ) -> None:
        context = start_method or options.pop("context", None) or installed.get("context")
        self._open(
            StableBaselinesEnv,
            env_fns,
            options,
            # Stable-Baselines3's algorithms keep a batch through the next step.
            copy=True,
            context=context or "forkserver",
            autoreset_mode="SameStep",
        )
        try:
            spaces = (self._spaces(name)[0] for name in ("observation_space", "action_space"))
            VecEnv.__init__(self, self._envs.num_envs, *spaces)
        except BaseException:
            self._envs.close()
            raise

    @property
    def closed(self) -> bool:
        """Whether `close` was called."""
        return bool(self._envs.closed)

    @property
    def waiting(self) -> bool:
        """Whether a step is under way."""
        return not self.closed and self._pool.pending() == "step"

    @interruptible
    def reset(self) -> Any:
        """Resets every env, with the seeds and options that were set since the last reset."""
        each = [options or None for options in self._options]
        if self.waiting:
            self._pool.abandon()
        observations, infos = self._envs.reset(seed=self._seeds, options=each)
        self.reset_infos: Any = tuple(compatibility.reset_infos(infos, self.num_envs))
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: Any) -> None:
        """Starts a step."""
        self._envs.step_async(actions)

    @interruptible
    def step_wait(self) -> Step:
        """Returns the observations, the rewards, the dones, and each env's info."""
        observations, rewards, terminated, truncated, infos = self._envs.step_wait()
        each = compatibility.transitions(infos, self.num_envs)
        for own, is_cut in zip(each, (truncated & ~terminated).tolist()):
            own.info["TimeLimit.truncated"] = is_cut
        dones = terminated | truncated
        if "final_obs" in infos:
            latest = list(self.reset_infos)
            for env in np.flatnonzero(dones).tolist():
                each[env].info["terminal_observation"] = infos["final_obs"][env]
                latest[env] = each[env].reset_info
            self.reset_infos = tuple(latest)
        if any(own.reward is not None for own in each):
            rewards = _rewards_in_own_dtype(rewards, each)
        own_infos = compatibility.with_faults([own.info for own in each], infos)
        return observations, rewards, dones, tuple(own_infos)

    def close(self) -> None:
        """Closes the envs and ends the workers."""
        self._envs.close()

    def get_images(self) -> Sequence[np.ndarray[Any, Any] | None]:
        """Each env's frame."""
        if self.render_mode != "rgb_array":
            warnings.warn(
                f'There are no images: the render mode is {self.render_mode}, not "rgb_array".',
                stacklevel=2,
            )
            return [None] * self.num_envs
        return self._request(Op.CALL, "render", None)

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has the attribute."""
        return all(self._request(Op.CALL, f"has:{attr_name}", None))

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        """The attribute of each env in `indices`, from any of its wrappers."""
        return [value for (value,) in self._request(Op.CALL, f"read:{attr_name}", indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        """Sets an attribute of the outermost wrapper. A worker's replacement is given it too."""
        self._request(Op.SET_ATTR, attr_name, indices, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Any = None, **method_kwargs: Any
    ) -> list[Any]:
        """Calls a method of each env in `indices`."""
        name = method_name if method_name == "render" else f"method:{method_name}"
        return self._request(Op.CALL, name, indices, [list(method_args), method_kwargs])

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        """Whether each env in `indices` has a wrapper of this class."""
        wanted = (wrapper_class.__module__, wrapper_class.__name__)
        return [wanted in names for names in self._request(Op.CALL, "wrappers:", indices)]

    def _request(self, op: Op, name: str, indices: Any, argument: Any = None) -> list[Any]:
        named = [int(indices)] if isinstance(indices, np.integer) else self._get_indices(indices)
        return self._ask(op, name, named, argument)


def _rewards_in_own_dtype(
    rewards: np.ndarray[Any, Any], each: list[compatibility.Transition]
) -> Any:
    """Keeps the dtype that the envs gave, as SubprocVecEnv does: training results depend on it."""
    pairs = zip(rewards.tolist(), each)
    return np.stack([plain if own.reward is None else own.reward for plain, own in pairs])
