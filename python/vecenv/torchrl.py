"""The drop-in for TorchRL's ParallelEnv."""

from __future__ import annotations

import functools
import io
import multiprocessing
import multiprocessing.sharedctypes
import multiprocessing.synchronize
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import cloudpickle

from vecenv._common.bridge import Op
from vecenv._common.errors import FaultError
from vecenv._learner.compatibility import require_release
from vecenv._learner.install import KEYWORDS, installed
from vecenv._learner.stats import Stats

require_release("torchrl", "0.15")

import torch  # noqa: E402
from tensordict import LazyStackedTensorDict  # noqa: E402
from torchrl.envs import EnvBase, EnvCreator, batched_envs  # noqa: E402

from vecenv._learner.torchrl_workers import Channel, Workers  # noqa: E402

__all__ = ["ParallelEnv"]

# The original has arguments of these names, which mean something else.
_NOT_OPTIONS = {"num_workers", "device", "daemon", "shared_memory", "context"}
_SHARED = (multiprocessing.synchronize.SemLock, multiprocessing.sharedctypes.SynchronizedBase)


class _SharingFinder(cloudpickle.Pickler):  # type: ignore[misc]
    """Looks through a factory for memory that it shares, of which a pickle would hold a copy."""

    has_found = False

    def persistent_id(self, value: Any) -> Any:
        is_shared = isinstance(value, _SHARED) or (torch.is_tensor(value) and value.is_shared())
        self.has_found |= is_shared
        return 0 if is_shared or torch.is_tensor(value) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EnvCreator):
            # Its metadata is in shared memory too, but no env reads that.
            parts = value.create_env_fn.fn, value._transform_state_dict, value._mp_values
            return tuple, ([*parts, value.create_env_kwargs],)
        return super().reducer_override(value)


def _needs_fork(factories: list[Any]) -> bool:
    finder = _SharingFinder(io.BytesIO())
    finder.dump(factories)
    return finder.has_found


def _make(factory: Any, keywords: dict[str, Any]) -> Any:
    return factory if isinstance(factory, EnvBase) else factory(**keywords)


class ParallelEnv(batched_envs.ParallelEnv):  # type: ignore[misc,unused-ignore]
    """Steps envs in worker processes, and replaces any worker that dies.

    It is a subclass of TorchRL's, and is tested step for step against that of TorchRL 0.15. It
    refuses `copy`, `autoreset_mode`, `observation_mode` and `batch_size`.

    A `GymEnv` or `GymWrapper` with no transform, frame skip or info reader, whose observation is a
    `Box` and whose action is a `Box` or `Discrete`, is stepped without tensordicts. So transforms
    are much faster around this class than inside its envs. `accelerate=False` turns that off.

    **After a fault**, an episode that cannot be replayed ends with its last good observation,
    rewards of 0, and every done flag set but `"terminated"`, which TorchRL may set too if the env
    has no `"truncated"`. A checkpoint holds the Gymnasium env
    or the base env's plain attributes, its generators, and the transforms' buffers. It lacks
    the envs of a nested `SerialEnv`, which come back exactly only from a standby.

    **It differs from the original** in these ways:

    - An env's exception is raised in the learner, and a missing attribute is an `AttributeError`.
    - Workers come from a fork server, unless a start method is given here or to `multiprocessing`.
      If a factory holds shared tensors or a lock, as an `EnvCreator` of a `VecNorm` does, they are
      always forks of the learner.
    - `use_buffers` is False for envs with non-tensor entries or different shapes, and with
      `metadata_from_workers`.
    - The learner keeps its number of threads, unless `num_threads` is given.
    - Tensors must have a dtype that NumPy has, which `bfloat16` is not.
    - `env[i] = snapshot` is not supported. Use `state_dict(episodes=True)`.

    Args:
        num_workers: The number of envs, as in the original.
        create_env_fn: As in the original.
        num_processes: What `vecenv.AsyncVectorEnv` calls `num_workers`.
        **options: The original's keywords, and the other options of `vecenv.AsyncVectorEnv`.
    """

    _use_buffers: bool | None
    _vecenv: Any  # its `Workers`, while it is open

    def __init__(
        self,
        num_workers: int,
        create_env_fn: Any,
        *,
        num_processes: int | str | None = None,
        **options: Any,
    ) -> None:
        ours = {name: options.pop(name) for name in (KEYWORDS.keys() - _NOT_OPTIONS) & {*options}}
        if num_processes is not None:
            ours["num_workers"] = num_processes
        # Directly, since the original sends each attribute that it lacks to its workers.
        self.__dict__.update(_options=ours, _vecenv=None)
        super().__init__(num_workers, create_env_fn, **options)

    def _create_td(self) -> None:
        # Only this process reads the buffers.
        self._share_memory = self._memmap = False
        super()._create_td()
        if self._use_buffers and (
            self.share_individual_td
            or self._non_tensor_keys
            or any(
                isinstance(own, LazyStackedTensorDict) for own in self._env_tensordict.values(True)
            )
        ):
            self._use_buffers = False

    def _factories(self) -> list[Any]:
        """One object for envs that are made alike, so that it is pickled once."""
        plain = {id(own): functools.partial(_make, own, {}) for own in self.create_env_fn}
        return [
            functools.partial(_make, own, keywords) if keywords else plain[id(own)]
            for own, keywords in zip(self.create_env_fn, self.create_env_kwargs)
        ]

    def _start_workers(self) -> None:
        if self._metadata_from_workers:
            self._use_buffers = False
        if self.num_threads is not None:
            torch.set_num_threads(self.num_threads)
        factories = self._factories()
        context = (
            self._mp_start_method
            or installed.get("context")
            or multiprocessing.get_start_method(allow_none=True)
            or "forkserver"
        )
        if context != "fork" and _needs_fork(factories):
            context = "fork"
        accelerate = {**installed, **self._options}.get("accelerate", True)
        workers = Workers(self, factories, self._options, accelerate, copy=True, context=context)
        try:
            if self._metadata_from_workers:
                self._set_worker_metadata([own for (own,) in workers._envs.call("specs:")])
            workers.adopt_specs(self)
        except BaseException:
            workers._envs.close()
            raise
        self._vecenv = workers
        self.parent_channels = [Channel(workers, env) for env in range(self.num_workers)]
        # The original's processes and its CUDA event.
        self._workers, self.event = (), None
        self.is_closed = False
        self.set_spec_lock_()

    def _wait_for_workers(self, workers_range: Any) -> None:
        self._vecenv.run_commands()

    def _shutdown_workers(self) -> None:
        workers, self._vecenv, self.parent_channels = self._vecenv, None, []
        workers._envs.close()

    @batched_envs._check_start  # type: ignore[misc,unused-ignore]
    def _started(self) -> Workers:
        workers: Workers = self._vecenv
        return workers

    def __getitem__(self, item: Any) -> Any:
        self._started()
        indices = batched_envs._normalize_batched_env_index(item, self.num_workers)
        view = self._make_batched_view(indices)
        view.parent_channels = [self.parent_channels[index] for index in indices]
        return view

    def __setitem__(self, item: Any, source: Any) -> None:
        raise NotImplementedError("Save and load envs with `state_dict(episodes=True)`.")

    @property
    def worker_pids(self) -> list[int | None]:
        """The pid of each env's worker; None for one that is gone for good."""
        pids = self._started().worker_pids
        return [pids[env] for env in self._worker_indices]

    @property
    def faults(self) -> list[FaultError]:
        """The latest faults, oldest first."""
        faults: list[FaultError] = self._started().faults
        return faults

    def stats(self, since: Stats | None = None) -> Stats:
        """Where the time and the memory go."""
        stats: Stats = self._started().stats(since)
        return stats

    def state_dict(self, *, episodes: bool = False) -> OrderedDict[str, Any]:
        """Each env's own `state_dict`, as in the original.

        Args:
            episodes: Save the envs themselves instead, as `vecenv.AsyncVectorEnv` does.
        """
        workers, envs = self._started(), self._worker_indices
        if episodes:
            return OrderedDict(vecenv=workers.state_dict(envs))
        each = workers._ask(Op.CALL, "state:", envs)
        return OrderedDict((f"worker{index}", own) for index, own in enumerate(each))

    def load_state_dict(self, state_dict: Mapping[str, Any], **kwargs: Any) -> Any:
        """Loads what `state_dict` returned, or one env's own state into all.

        Returns:
            For episodes, the tensordict that the next step starts from.
        """
        workers, envs = self._started(), self._worker_indices
        if "vecenv" not in state_dict:
            for index, env in enumerate(envs):
                own = state_dict[f"worker{index}"] if "worker0" in state_dict else state_dict
                workers._ask(Op.SET_ATTR, "state_dict", [env], own)
            return None
        each = workers.load_episodes(state_dict["vecenv"], envs)
        for env, own in zip(envs, each):
            self._last_worker_outputs[env] = own.clone()
        latest = LazyStackedTensorDict.maybe_dense_stack(each)
        latest = latest.exclude(*self.reward_keys, *self.reset_keys, *self.action_keys)
        return latest if self.device is None else latest.to(self.device)
