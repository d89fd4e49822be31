"""The loop that runs episodes on a pool, with `async_reset`, `send` and `recv`."""

from __future__ import annotations

import traceback
from collections.abc import Iterable, Sequence
from typing import Any, Callable

import numpy as np
from gymnasium.error import NoAsyncCallError, ResetNeeded

from vecenv._common import bridge
from vecenv._common.errors import FaultError, VecEnvError
from vecenv._common.outcomes import any_in_rows
from vecenv._learner.agents.base import has_a_game_in_each_row
from vecenv._learner.evaluation import results
from vecenv._learner.evaluation.episodes import Episode
from vecenv._learner.evaluation.rows import Rows, info_rows, observation_rows
from vecenv._learner.evaluation.schedule import Schedule
from vecenv._learner.evaluation.video import Videos
from vecenv._learner.infos import add_column, info_of
from vecenv._learner.vector_env import AsyncVectorEnv, Infos

Policy = Callable[[Any, Infos], Any]
_FREE = -1


class _Interruption(Exception):
    """An env's exception or a raised fault, and the envs that may have caused it."""

    def __init__(self, error: Exception, env_ids: Sequence[int]) -> None:
        self.error, self.env_ids = error, env_ids


def check_envs(envs: Any) -> None:
    if has_a_game_in_each_row(envs):
        raise TypeError("`evaluate` scores envs of one agent, but these are PettingZoo's games.")
    if not isinstance(envs, AsyncVectorEnv):
        raise TypeError(
            f"`envs` must be vecenv's AsyncVectorEnv or RemoteVectorEnv, not {envs!r}. A vector "
            "wrapper cannot step only some envs, so wrap each env, or do its work in the policy."
        )
    envs._assert_is_running()
    if envs._device and not envs._device.gives_tensors:
        raise ValueError(
            'Rows cannot be taken out of the arrays of device="cuda", as `evaluate` needs. Make '
            "the envs with a torch.device, or with none."
        )


def _describe(error: Exception) -> str:
    """Its type and message, and then its stack in the worker."""
    text = "".join(traceback.format_exception_only(type(error), error))
    return f"{text}{error.__cause__ or ''}".strip()


def _require_setup(fault: FaultError) -> None:
    """A reset brings back an episode, but not what a call had set up before it."""
    for name in fault.lost_state:
        if name.startswith("call(") and name != "call('render')":
            raise VecEnvError(
                f"The replacement for env {fault.env_ids[0]} may lack what {name} did, so its "
                "scores could be wrong. Set envs up in their factories, with `set_attr` or with "
                "the episodes' options. With a results file, a new pool goes on from here."
            ) from fault


class Runner:
    def __init__(
        self,
        envs: AsyncVectorEnv,
        policy: Policy,
        episodes: Sequence[Episode],
        max_steps: int | None,
        videos: Videos,
        report: Callable[[int, results.Result], None],
    ) -> None:
        self._envs, self._pool = envs, envs._pool
        self._policy = policy
        self._episodes = episodes
        self._max_steps = max_steps
        self._videos = videos
        self._report = report
        self._last_raised: FaultError | None = None
        # These have a cell for each env. A length is -1 until the row of the reset has come.
        self._indices = np.full(envs.num_envs, _FREE)
        self._lengths = np.zeros(envs.num_envs, np.int64)
        self._returns = np.zeros(envs.num_envs)
        self._last_fault_before = np.zeros(envs.num_envs, np.int64)
        self._running = 0

    def run(self, indices: Sequence[int]) -> None:
        self._schedule = Schedule(indices, self._envs.num_envs)
        try:
            self._set_evaluating(True)
            for env_ids in self._schedule.rounds():
                self._run_round(env_ids)
        finally:
            self._set_evaluating(False)

    def _set_evaluating(self, is_evaluating: bool) -> None:
        with self._pool.lifetime.lock:
            bridge.set_evaluating(self._pool.handle, is_evaluating)

    def _run_round(self, env_ids: range) -> None:
        while self._schedule.has_next():
            try:
                self._drain()
                self._start(env_ids)
                while self._running:
                    self._take_turn()
            except _Interruption as interruption:
                error, suspects = interruption.error, interruption.env_ids
            else:
                return
            self._abandon_all(error, suspects)

    def _guard(self, call: Callable[..., Any], *args: Any) -> Any:
        """Tells the failures of envs from the caller's mistakes, and from a broken pool."""
        self._pool.failed_env = None
        try:
            return call(*args)
        except Exception as error:
            if self._pool.failed_env is not None:
                raise _Interruption(error, self._suspects_of(self._pool.failed_env)) from None
            # A death among the resets that answer a raised fault is only logged.
            is_logged = isinstance(error, ResetNeeded) and self._envs.faults
            fault = self._envs.faults[-1] if is_logged else error
            # A pool that has lost its servers raises the same fault for ever.
            if not isinstance(fault, FaultError) or not fault.env_ids or fault is self._last_raised:
                raise
            self._last_raised = fault
            raise _Interruption(fault, fault.env_ids) from None

    def _suspects_of(self, failed_env: int) -> list[int]:
        """A native worker has one call for all its envs, and may report an error as its first's."""
        if not self._envs._actions.is_native:
            return [failed_env]
        pids = self._envs.worker_pids
        return [env for env, pid in enumerate(pids) if pid == pids[failed_env]]

    def _drain(self) -> None:
        """Drops the results of whatever an interruption has left under way."""
        if pending := self._pool.pending():
            self._guard(getattr(self._envs, f"{pending}_wait"))
        try:
            while True:
                self._guard(self._envs.recv)
        except NoAsyncCallError:
            pass

    def _start(self, env_ids: Iterable[int]) -> None:
        plain = []
        for env in env_ids:
            if not self._schedule.has_next():
                break
            self._indices[env] = index = self._schedule.take()
            self._lengths[env], self._returns[env] = -1, 0
            self._last_fault_before[env] = self._pool.faults.last_settled_id()
            self._running += 1
            self._videos.begin(env, index)
            seed, options = self._episodes[index]
            if options is None:
                plain.append((env, seed))
            else:
                self._guard(self._envs.async_reset, [seed], options, [env])
        if plain:
            envs, seeds = zip(*plain)
            self._guard(self._envs.async_reset, seeds, None, envs)

    def _take_turn(self) -> None:
        observations, rewards, terminated, truncated, infos = self._guard(self._envs.recv)
        ids = infos["env_id"].astype(np.intp)
        self._lengths[ids] = lengths = self._lengths[ids] + 1
        if rewards.shape[1:] != self._returns.shape[1:]:
            self._adopt_reward_shape(rewards.shape[1:])
        with np.errstate(all="ignore"):
            self._returns[ids] += rewards
        terminated, truncated = any_in_rows(terminated), any_in_rows(truncated)
        is_over = terminated | truncated
        if self._max_steps:
            is_over |= lengths >= self._max_steps
        spoilers = self._spoilers(ids, infos) if "fault" in infos else {}
        for row, fault in spoilers.items():
            is_over[row] = True
            self._spoil(int(ids[row]), fault, fault.env_ids)
        if self._videos.env_ids:
            self._film(ids)
        if is_over.any():
            for row in np.flatnonzero(is_over).tolist():
                if row not in spoilers:
                    self._finish(int(ids[row]), bool(terminated[row]), info_of(infos, row))
            self._start(ids[is_over].tolist())
            rows = np.flatnonzero(~is_over)
            if not len(rows):
                return
            observations = observation_rows(self._envs.single_observation_space, observations, rows)
            infos, ids, lengths = info_rows(infos, rows), ids[rows], lengths[rows]
        add_column(infos, "episode_index", self._indices[ids], ids >= 0)
        add_column(infos, "episode_start", lengths == 0, ids >= 0)
        self._guard(self._envs.send, self._policy(observations, infos), ids.astype(np.int32))

    def _adopt_reward_shape(self, shape: tuple[int, ...]) -> None:
        """It may be unknown until the first step."""
        if self._returns.any():
            raise ValueError(
                f"The rewards' shape changed from {self._returns.shape[1:]} to {shape}."
            )
        self._returns = np.zeros((self._envs.num_envs, *shape))

    def _spoilers(self, ids: Rows, infos: Infos) -> dict[int, FaultError]:
        """The faults that were not exact, by the rows whose episodes they spoil."""
        spoilers, log = {}, self._pool.faults
        for row, told in enumerate(
            infos["fault"] if isinstance(infos["fault"], np.ndarray) else ()
        ):
            if not isinstance(told, FaultError):
                continue
            env = int(ids[row])
            # A row tells only of the latest of its env's faults.
            since = range(self._last_fault_before[env] + 1, log.last_settled_id() + 1)
            for fault in (*map(log.__getitem__, since), told):
                if not fault.exact and env in fault.env_ids:
                    _require_setup(fault)
                    # The row of a reset comes from the replacement, so nothing came before.
                    if self._lengths[env] > 0:
                        spoilers[row] = fault
            self._last_fault_before[env] = since.stop - 1
        return spoilers

    def _film(self, ids: Rows) -> None:
        if filmed := self._videos.env_ids & set(ids.tolist()):
            self._guard(self._pool.finish_sends)
            self._videos.add_frames(self._guard(self._render, filmed))

    def _render(self, env_ids: set[int]) -> dict[int, Any]:
        mask = bytes(env in env_ids for env in range(self._envs.num_envs))
        try:
            self._pool.submit(bridge.Op.CALL, [[[], {}]], "render", mask=mask)
            frames = self._envs.call_wait()
        finally:
            # An exception here says that the env cannot render, and nothing about the episode.
            self._pool.failed_env = None
        return {env: frames[env] for env in env_ids}

    def _release(self, env: int) -> int:
        index, self._indices[env] = int(self._indices[env]), _FREE
        self._running -= 1
        self._videos.discard(env)
        return index

    def _finish(self, env: int, terminated: bool, info: Infos) -> None:
        del info["env_id"]
        if "own_env_id" in info:
            info["env_id"] = info.pop("own_env_id")
        if isinstance(info.get("fault"), FaultError):
            del info["fault"]
        outcome = results.score(self._returns[env], int(self._lengths[env]), terminated, info)
        if env in self._videos.env_ids:
            outcome["video"] = self._videos.finish(env)
        self._report(self._release(env), outcome)

    def _spoil(self, env: int, error: Exception, suspects: Sequence[int]) -> None:
        index = self._release(env)
        if not self._schedule.retries(index, error, suspects):
            self._report(index, results.failure(_describe(error)))

    def _abandon_all(self, error: Exception, suspects: Sequence[int]) -> None:
        """The pool has dropped the results of every env that was at work."""
        if isinstance(error, FaultError):
            _require_setup(error)
        for env in suspects:
            if self._indices[env] != _FREE:
                self._spoil(env, error, suspects)
        others = np.flatnonzero(self._indices != _FREE).tolist()
        self._schedule.put_back([self._release(env) for env in others])
