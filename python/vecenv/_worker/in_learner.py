"""The worker of `num_workers=0`, which runs in whichever of the learner's threads waits for it."""

from __future__ import annotations

import contextlib
import itertools
import threading
from typing import Any

from vecenv._common import bridge
from vecenv._common.pickling import error_texts
from vecenv._common.plan import Plan, WorkerSpec
from vecenv._worker import global_generators
from vecenv._worker.host import EnvHost, is_replaying

# The envs of one pool at a time have the global generators.
_turn = threading.RLock()


class _Host(EnvHost):
    """Leaves the process as it is, and keeps the envs' exceptions with their frames."""

    shares_process = True

    def __init__(self, plan: Plan, generators: global_generators.InLearner) -> None:
        super().__init__(WorkerSpec(-1, -1, 0, 1, 0, len(plan.factories), 0, 0, 0, 0), plan, -1)
        self._generators = generators
        self._numbers = itertools.count()
        self.errors: dict[int, BaseException] = {}
        self.interruption: BaseException | None = None  # that has failed no request

    def forget_envs(self) -> None:
        """A closed vector env may be kept for long, and must not keep their memory."""
        self._envs, self._checkpoints = [], []

    def flush_files(self) -> None:
        """That is for the guard."""

    def save(self, env: int, is_mid_episode: bool, only_if_enough: bool, follows_save: bool) -> Any:
        try:
            return super().save(env, is_mid_episode, only_if_enough, follows_save)
        except BaseException as error:
            self.interruption = error
            return None

    def describe_error(self, error: BaseException) -> dict[str, Any]:
        number = next(self._numbers)
        if not is_replaying():
            self.errors[number] = error
        elif not isinstance(error, Exception):
            self.interruption = error
        return {**error_texts(error), "number": number}


class OwnWorker:
    def __init__(self, plan: Plan) -> None:
        with _turn:
            self._generators = global_generators.InLearner()
        self._host: Any = _Host(plan, self._generators)
        self._handle: Any = None
        self._is_serving = False
        self._closes_envs: bool | None = None  # once it is to end

    def launch(self, pool_handle: Any) -> int:
        host = self._host
        outcome = bridge.launch_in_learner(
            pool_handle, host, host.dumps, self._generators.regions()
        )
        if isinstance(outcome, int):
            return outcome
        self._handle = outcome
        return bridge.Status.OK

    def serve(self) -> None:
        """Runs the command that is waiting, if there is one."""
        with _turn:
            if self._is_serving:
                raise RuntimeError(
                    "With num_workers=0 the envs run in this thread, so neither an env nor a "
                    "signal's handler that interrupts one can wait for them. Set a flag in the "
                    "handler."
                )
            if self._handle is None:
                return
            host = self._host
            try:
                self._is_serving = True
                self._generators.exchange_spare()
                bridge.serve(self._handle)
            finally:
                self._is_serving = False
                self._generators.exchange_spare()
                if self._closes_envs is not None:
                    self.end(self._closes_envs)
            interruption, host.interruption = host.interruption, None
        if interruption:
            raise interruption

    def take_error(self, env: int, description: dict[str, Any]) -> BaseException:
        """The env's exception itself; but Ctrl-C or an exit, if one came in any env."""
        errors, self._host.errors = self._host.errors, {}
        for error in errors.values():
            if not isinstance(error, Exception):
                return error  # type: ignore[no-any-return]
        found: BaseException = errors.get(description["number"]) or RuntimeError(
            f"env {env} raised:\n{description['traceback']}"
        )
        with contextlib.suppress(AttributeError, TypeError):
            found.__notes__ = [*getattr(found, "__notes__", ()), f"Raised in env {env}."]
        return found

    def end(self, closes_envs: bool) -> None:
        """If an env is in the middle of a call, it happens once that has returned."""
        with _turn:
            self._closes_envs = closes_envs
            if not self._is_serving and self._handle is not None:
                handle, self._handle = self._handle, None
                bridge.end_own_worker(handle, closes_envs)
                self._host.forget_envs()
