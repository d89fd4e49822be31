"""The drop-in for Gymnasium's AsyncVectorEnv."""

from __future__ import annotations

import contextlib
import os
import types
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Callable, Literal, Optional, Union

import gymnasium
import numpy as np
from gymnasium import error as gym_error
from gymnasium.vector.async_vector_env import AsyncState
from gymnasium.vector.utils import batch_space

from vecenv._common import arguments, bridge
from vecenv._common.bridge import Op
from vecenv._common.errors import FaultError
from vecenv._common.options import OPTIONS, Settings, check_options, documents_options
from vecenv._common.outcomes import OutcomeShapes
from vecenv._learner import batching, launch
from vecenv._learner import state as saved_state
from vecenv._learner.device import Device
from vecenv._learner.dlpack import to_host
from vecenv._learner.infos import add_env_ids, add_faults
from vecenv._learner.pool import Pool, blame_ulimit, interruptible
from vecenv._learner.stats import Stats, stats_from

Infos = dict[str, Any]
Options = Union[Infos, Sequence[Optional[Infos]], None]
Step = tuple[Any, Any, Any, Any, Infos]


@documents_options
class AsyncVectorEnv(gymnasium.vector.AsyncVectorEnv):  # type: ignore[type-arg,unused-ignore]
    """Steps envs in worker processes, and replaces any worker that dies.

    It takes Gymnasium's arguments and gives its results.

    With `copy=True`, an observation array of 128 KiB or more is a zero-copy view of shared memory.
    It is yours like any other array: it never changes while you hold it, you may write to it, and
    it outlives `close`. Three such batches can be held at once, and further ones are copied. A
    write costs a page fault, so the next 256 batches are copied after one, or after a fork. Views
    need room for five batches in place of two, and are not used if that is over a quarter of free
    memory. `copy=False` copies each batch to one fixed address, so it is slower for these.

    Sizes and counts have [limits](limits.md). Pools that share a machine under `pin_workers` need
    different affinity masks.

    On a terminal, a start that takes over 2 s shows a line of progress on stderr.
    """

    if hasattr(gymnasium.vector.AsyncVectorEnv, "__class_getitem__"):
        __class_getitem__ = classmethod(types.GenericAlias)  # type: ignore[var-annotated]

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        shared_memory: bool = True,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: Any = "same",
        autoreset_mode: Any = "NextStep",
        max_concurrency: int | None = None,
        *,
        num_workers: int | Literal["auto"] | None = None,
        batch_size: int | None = None,
        pin_workers: bool = False,
        on_fault: Literal["restart", "raise", "replay_or_raise"] = "restart",
        replay: bool = True,
        replay_bytes: int | str = "256MiB",
        replay_seconds: float = 300,
        crash_dir: str | os.PathLike[str] | None = None,
        restart_on: type[BaseException] | Sequence[type[BaseException]] = (),
        max_restarts: int = 5,
        step_timeout: float | None = None,
        reset_timeout: float | None = None,
        start_timeout: float | None = None,
        idle_timeout: float | None = 600,
        heartbeat_timeout: float | None = 60,
        stall_warning: float | None = 30,
        memory_limit: int | str | None = None,
        memory_check: bool = True,
        accelerate: bool = True,
        worker_env: launch.WorkerEnv = None,
        gpus: Sequence[int] | None = None,
        device: Any = None,
        device_buffers: int = 4,
    ) -> None:
        settings = check_options(locals())
        if worker is not None:
            raise ValueError(
                "`worker` is tied to Gymnasium's pipes, which vecenv does not use. Use "
                "`autoreset_mode` to change resets, a wrapper to change steps, or `worker_env`."
            )
        arguments.check_observation_mode(observation_mode)
        self.env_fns = env_fns
        self.shared_memory = shared_memory
        self.context = context
        self.daemon = daemon
        self.worker = worker
        self.observation_mode = observation_mode
        self.max_concurrency = max_concurrency
        settings["num_envs"] = arguments.count("len(env_fns)", len(env_fns), 1)
        settings["env"] = env_fns.name if isinstance(env_fns, launch.NativeEnvs) else None
        if settings["num_workers"] == "auto":
            settings["num_workers"] = bridge.auto_workers((settings["env"], settings["num_envs"]))
        self._adopt_settings(settings, copy)
        self.num_workers: int = settings["num_workers"]
        self._await_start(launch.launch(settings, env_fns, type(self).__name__, daemon))

    def _adopt_settings(self, settings: Settings, copy: bool) -> None:
        """For local and remote pools. Also resolves `batch_size` and `num_workers` in place."""
        self.copy = copy
        self._goes_on_after_faults = OPTIONS["on_fault"].choices[settings["on_fault"]] == "restart"
        self.num_envs = num_envs = settings["num_envs"]
        mode = OPTIONS["autoreset_mode"].choices[settings["autoreset_mode"]]
        self.autoreset_mode = arguments.AutoresetMode(mode)
        self.batch_size: int = settings["batch_size"] or num_envs
        if self.batch_size > num_envs:
            raise ValueError(
                f"`batch_size` is {self.batch_size}, but there are only {num_envs} envs."
            )
        settings["batch_size"] = self.batch_size
        workers = num_envs if settings["num_workers"] is None else settings["num_workers"]
        # With 0, a remote pool takes the workers that its servers offer.
        settings["num_workers"] = 0 if workers == "auto" else min(workers, num_envs)
        self._device = Device.named(settings["device"], settings["device_buffers"])

    def _await_start(self, pool: Pool) -> None:
        self._pool = pool
        # Also runs at exit, so that envs get their close() even if nobody calls ours.
        self._finalizer = weakref.finalize(self, self._pool.lifetime.close)
        try:
            if self.copy and not (self._device and self._device.is_gpu):
                bridge.want_views(self._pool.handle)
            self._adopt_spaces(self._pool.wait_for_start())
            if self._device:
                self._device.attach(self._pool)
            self._pool.update_faults()
        except BaseException as error:
            self._pool.lifetime.close(0.0 if isinstance(error, Exception) else -1.0)
            blame_ulimit(error)
            raise

    def _read_traits(self, descriptions: list[Any]) -> tuple[list[dict[str, Any]], bool]:
        """Each env's spaces, metadata and render mode, and whether the envs are native."""
        return batching.read_traits(descriptions), isinstance(self.env_fns, launch.NativeEnvs)

    def _adopt_spaces(self, descriptions: list[Any]) -> None:
        traits, is_native = self._read_traits(descriptions)
        self.metadata = {**traits[0]["metadata"], "autoreset_mode": self.autoreset_mode}
        self.render_mode = traits[0]["render_mode"]
        if traits[0].get("reward_space") is not None:
            self.reward_space = traits[0]["reward_space"]
        self._outcomes = OutcomeShapes(traits[0].get("reward_shape", ()))
        self.observation_space, self.single_observation_space = batching.observation_spaces_of(
            traits, self.observation_mode
        )
        self.single_action_space = batching.action_space_of(traits)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

        self._actions = batching.Actions(
            descriptions[0]["action_space"], self.action_space, is_native
        )
        self._observations = batching.Observations(
            descriptions[0]["observation_space"], self.single_observation_space, self.num_envs
        )
        # The fast paths of `step`. They exclude a device here, so as not to test for one there.
        self._takes_one_column = self._actions.layout.is_one_leaf and not self._device
        self._gives_one_column = self._observations.layout.is_one_leaf and not self._device
        columns = self._observations.zero_columns()
        self.observations = self._observations.assemble(columns, None)
        if not self.copy:
            bridge.set_targets(self._pool.handle, columns)

    @property
    def worker_pids(self) -> list[int | None]:
        """The pid of each env's worker; None for one that is gone for good.

        It waits for a replacement that is about to start.
        """
        return self._pool.worker_pids()

    @property
    def faults(self) -> list[FaultError]:
        """The latest faults, oldest first. At least 1,000 are kept.

        Between calls, it waits up to 2 s for a replay to finish.
        """
        self._pool.await_recoveries()
        return self._pool.faults.latest()

    def stats(self, since: Stats | None = None) -> Stats:
        """Where the time and the memory go: since the first reset, or since an earlier result.

        Another thread may call it while a step is under way.
        """
        counters = self._pool.counters()
        if counters is None:
            raise gym_error.ClosedEnvironmentError("This vector env is closed, or is the parent's.")
        return stats_from(counters, since)

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override,unused-ignore]
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc,unused-ignore]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override,misc,unused-ignore]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def _state(self) -> AsyncState:  # type: ignore[override,misc,unused-ignore]
        return AsyncState(self._pool.pending() or "default")

    @interruptible
    def reset(self, *, seed: Any = None, options: Options = None) -> tuple[Any, Infos]:
        """Resets the envs: all, or those in `options["reset_mask"]`.

        `options` may also be a list, with a dict or None for each env.
        """
        self.reset_async(seed=seed, options=options)
        return self.reset_wait()

    def reset_async(self, seed: Any = None, options: Options = None) -> None:
        """Starts a reset. It discards a call whose wait timed out or was interrupted."""
        self._assert_is_running()
        self._require_room()
        seeds, options, mask = arguments.reset(seed, options, range(self.num_envs))
        self._pool.submit(Op.RESET, seeds, options=options, mask=mask)

    @interruptible
    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Infos]:
        """Waits for the reset. After a timeout it is still pending."""
        observations, _, _, _, infos = self._deliver(self._wait_for("reset", timeout))
        return observations, infos

    def step(self, actions: Any, env_ids: Any = None) -> Step:
        """Steps every env. Given `env_ids`, it is `send` and then `recv`."""
        if env_ids is not None:
            self._require_room()
            self.send(actions, env_ids)
            return self.recv()
        # `interruptible`, written out to spare each step a call.
        before = self._pool.submissions[0]
        try:
            if type(self).step_async is _step_async and type(self).step_wait is _step_wait:
                batch = self._pool.step((actions,)) if self._takes_one_column else None
                if batch is None:
                    if self._device:
                        self._require_room()
                        actions = to_host(actions)
                    if (columns := self._actions.columns(actions, self.num_envs)) is not None:
                        batch = self._pool.step(columns)
                if batch is not None:
                    return self._deliver(batch)
            self.step_async(actions)
            return self.step_wait()
        except BaseException as error:
            self._pool.abandon(unless_still=before)
            blame_ulimit(error)
            raise

    def step_async(self, actions: Any) -> None:
        """Starts a step."""
        self._assert_is_running()
        if self._device:
            self._require_room()
            actions = to_host(actions)
        columns = self._actions.columns(actions, self.num_envs)
        if columns is None or not self._pool.submit_step(columns):
            self._pool.submit(Op.STEP, self._actions.rows(actions, self.num_envs))

    @interruptible
    def step_wait(self, timeout: float | None = None) -> Step:
        """Waits for the step. After a timeout it is still pending."""
        return self._deliver(self._wait_for("step", timeout))

    def async_reset(self, seed: Any = None, options: Options = None, env_ids: Any = None) -> None:
        """Starts a reset whose results come from `recv`: of all envs, or of those in `env_ids`.

        With an int for a seed, env i gets `seed + i`. A list of seeds or of options has one for
        each env that is reset.

        The rows that it gives have a reward of 0 and no flag set.
        """
        self._assert_is_running()
        if isinstance(options, Mapping) and "reset_mask" in options:
            raise ValueError("`async_reset` takes `env_ids` in place of a `reset_mask`.")
        if self._device:
            env_ids = to_host(env_ids)
        ids = None if env_ids is None else arguments.env_ids(env_ids, self.num_envs)
        envs = range(self.num_envs) if ids is None else ids.tolist()
        seeds, options, _ = arguments.reset(seed, options, envs)
        packed_ids = None if ids is None else ids.tobytes()
        self._pool.submit(Op.ASYNC_RESET, seeds, options=options, env_ids=packed_ids)

    def send(self, actions: Any, env_ids: Any = None) -> None:
        """Starts a step of the envs in `env_ids`, or of all, with an action for each in that order.

        Raises:
            ValueError: An id is unknown or repeated, or `recv` has yet to return its env. Nothing
                is sent.
        """
        self._assert_is_running()
        if self._device:
            actions, env_ids = to_host(actions), to_host(env_ids)
        ids = None if env_ids is None else arguments.env_ids(env_ids, self.num_envs)
        count, packed_ids = (self.num_envs, None) if ids is None else (len(ids), ids.tobytes())
        columns = self._actions.columns(actions, count)
        if columns is None or not self._pool.send(columns, packed_ids):
            self._pool.submit(Op.SEND, self._actions.rows(actions, count), env_ids=packed_ids)

    def recv(self, timeout: float | None = None) -> Step:
        """Returns the first `batch_size` envs that are ready, named by `infos["env_id"]`.

        If fewer were sent, it waits for those. With no `batch_size` it waits for all that were
        sent, and keeps their order. A timeout or Ctrl-C loses nothing. After an env's exception,
        all envs that had yet to be returned need a reset.

        The ids are `int32`, and an env's own info of that name becomes `"own_env_id"`. The arrays
        are always new, whatever `copy` says. A fault comes with each of its envs' next rows.

        Until all envs that were sent have been returned:

        - `call`, `get_attr`, `set_attr` and `render` first wait for them, and keep their results.
        - `call_async`, a `step` with no ids and a masked `reset` raise `AlreadyPendingCallError`.
        - A reset of all envs discards their results.

        A packed worker starts on envs that were sent while it was busy only during a later `send`
        or `recv`, and is busiest when `batch_size` is a multiple of its number of envs. With no
        standby, an env that is left in mid-episode while its siblings work for `replay_seconds` is
        truncated if their worker dies.
        """
        self._assert_is_running()
        if self._device:
            self._require_room()
        before = self._pool.submissions[0]
        try:
            return self._deliver(self._pool.recv(timeout))
        except BaseException:
            self._pool.abandon(unless_still=before)
            raise

    def _require_room(self) -> None:
        """Before the envs move, so that a batch is never lost for want of a buffer."""
        if self._device:
            with self._pool.lifetime.lock:
                self._device.require_room(self._pool.handle, "observations")

    def _deliver(self, batch: tuple[Any, ...]) -> Step:
        columns, rewards, terminated, truncated, ids, faults, has_events, infos, objects = batch
        if infos or self._outcomes.shapes:
            rewards, terminated, truncated = self._outcomes.restore(
                (rewards, terminated, truncated), infos, ids
            )
        if self._gives_one_column:
            observations = columns[0]
        else:
            if self._device:
                columns = self._device.wrap(columns, self._observations.layout.leaves, len(rewards))
            observations = self._observations.assemble(columns, objects)
        if ids is None:
            self.observations = observations
        else:
            add_env_ids(infos, ids)
        if has_events or faults:
            self._pool.update_faults()
        if faults:
            add_faults(infos, self._pool.faults, *faults)
        return observations, rewards, terminated, truncated, infos

    @interruptible
    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Calls a method of every env, or reads an attribute, once any that were sent are done."""
        self._pool.finish_sends()
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Starts a call. No env that was sent may still be at work."""
        self._pool.finish_sends(timeout=0)
        self._pool.submit(Op.CALL, [[list(args), kwargs]], name)

    @interruptible
    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Waits for the call. After a timeout it is still pending."""
        values = self._wait_for("call", timeout)
        self._pool.update_faults()
        return tuple(values)

    @interruptible
    def call_each(
        self,
        name: str,
        args_list: Sequence[Sequence[Any]] | None = None,
        kwargs_list: Sequence[Mapping[str, Any]] | None = None,
    ) -> tuple[Any, ...]:
        """Like `call`, but env i gets `*args_list[i]` and `**kwargs_list[i]`."""
        each = arguments.call_arguments(args_list, kwargs_list, self.num_envs)
        self._pool.finish_sends()
        self._pool.submit(Op.CALL, each, name)
        return self.call_wait()

    def render(self) -> tuple[Any, ...]:
        """Each env's frame. One whose episode a fault has cut short shows a new episode."""
        forgiven: set[tuple[int, ...]] = set()
        while True:
            try:
                return self.call("render")
            except FaultError as fault:
                # Unlike other calls, it is safe to ask the replacement, unless that dies too.
                if not self._goes_on_after_faults or fault.env_ids in forgiven:
                    raise
                forgiven.add(fault.env_ids)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Each env's attribute."""
        return self.call(name)

    @interruptible
    def set_attr(self, name: str, values: Any) -> None:
        """Sets an attribute, from a list or tuple with a value for each env, or one for all.

        A worker's replacement is given the same values.
        """
        self._assert_is_running()
        if isinstance(values, (list, tuple)):
            each = arguments.one_for_each("values", values, self.num_envs)
        else:
            each = [values]
        self._pool.finish_sends()
        self._pool.submit(Op.SET_ATTR, each, name)
        self.call_wait()

    def state_dict(self, env_ids: Any = None) -> dict[str, Any]:
        """Saves all envs with their wrappers, or those in `env_ids`, and disturbs nothing.

        The dict holds plain values and bytes. A step that is under way is waited for and included,
        and its result stays for its caller, so a signal's handler may call this.
        """
        return self._save(env_ids, self._spaces())

    def _save(self, env_ids: Any, spaces: Sequence[Any], own: Any = None) -> dict[str, Any]:
        self._assert_is_running()
        if env_ids is None:
            data = self._pool.save(None, saved_state.write_extra(spaces, own))
            return saved_state.as_dict(data, self.num_envs)
        ids = arguments.env_ids(env_ids, self.num_envs)
        data = self._pool.save(ids.tobytes(), saved_state.write_extra((), own))
        return saved_state.as_dict(data, len(ids))

    def load_state_dict(
        self, state: Mapping[str, Any], env_ids: Any = None, strict: bool = True
    ) -> tuple[Any, Infos]:
        """Loads a state's envs into all envs, or in order into those of `env_ids`. A state of one
        env goes into each of them. Loading can run code, so load only what you trust.

        Returns:
            Every env's latest observation and info. `infos["exact"]` tells whether each env is
            known to have all of its state, and is True for those that were left alone.

        Raises:
            ValueError: The state is damaged, newer, or of other envs. Nothing is changed.
            RestoreError: An episode cannot be brought back. Without `strict`, its next step reports
                a truncation.
        """
        return self._load(state, env_ids, strict, self._spaces())[:2]

    @interruptible
    def _load(
        self, state: Mapping[str, Any], env_ids: Any, strict: bool, spaces: Sequence[Any]
    ) -> tuple[Any, Infos, bytes]:
        self._assert_is_running()
        self._require_room()
        ids = None if env_ids is None else arguments.env_ids(env_ids, self.num_envs).tobytes()
        extra = self._pool.submit_load(ids, saved_state.data_of(state), bool(strict))
        columns, rewards, *rest = self._pool.wait()
        # The saved rewards were delivered long ago, and their shapes may be gone.
        observations, _, _, _, infos = self._deliver((columns, np.zeros_like(rewards), *rest))
        infos["_exact"] = np.ones(self.num_envs, bool)
        if ids is None:
            saved_state.restore_generators(spaces, extra)
        return observations, infos, extra

    def _spaces(self) -> list[gymnasium.Space[Any]]:
        single = [self.single_action_space, self.single_observation_space]
        return [self.action_space, self.observation_space, *single]

    def _wait_for(self, name: str, timeout: float | None) -> Any:
        self._assert_is_running()
        if self._pool.pending() != name:
            raise gym_error.NoAsyncCallError(
                f"There is no `{name}` to wait for. Call `{name}_async` first.", name
            )
        return self._pool.wait(timeout)

    def _assert_is_running(self) -> None:
        if self.closed:
            raise gym_error.ClosedEnvironmentError("This vector env is closed.")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Closes the envs and ends the workers.

        Args:
            timeout: Seconds for a busy env to finish, and for each env to close. By default they
                get 60 each, but a busy env gets 3 if a wait for it timed out or was interrupted.
            terminate: Kill the workers without closing the envs.
        """
        grace = arguments.closing_grace(timeout, terminate)
        with contextlib.ExitStack() as whatever_happens:
            whatever_happens.callback(self._finalizer.detach)
            whatever_happens.callback(self._pool.lifetime.close, grace)
            if timeout is None and not terminate:
                # A replacement closes its envs only once it has caught up.
                self._pool.await_recoveries()
            self._pool.update_faults()
            self._pool.faults.log_the_rest()
            pending = self._pool.pending()
            if pending:
                warnings.warn(f"Closing while a `{pending}` is still pending.", stacklevel=3)

    def __del__(self) -> None:
        """Replaces Gymnasium's; the finalizer does the closing."""

    def __reduce__(self) -> Any:
        raise TypeError("A vector env holds processes, so it cannot be pickled or copied.")


# A subclass that overrides either half expects `step` to go through it.
_step_async = AsyncVectorEnv.step_async
_step_wait = AsyncVectorEnv.step_wait
