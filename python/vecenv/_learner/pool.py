"""A C pool, with statuses turned into exceptions and waits that Ctrl-C can end."""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing
import os
import threading
import time
from typing import Any, Callable, TypeVar, cast

from gymnasium import error as gym_error

from vecenv._common import bridge, errors, wire_values
from vecenv._common.bridge import Op, Status
from vecenv._common.options import Settings, config_fields
from vecenv._common.pickling import dumps_for_worker, rebuild_error
from vecenv._learner.faults import Fault, FaultLog
from vecenv._learner.progress import StartProgress
from vecenv._learner.reports import Reports

_Method = TypeVar("_Method", bound=Callable[..., Any])

# Signal handlers and other threads get their turn between slices of a wait.
_SLICE = 0.05

_PENDING_NAMES: dict[int, str] = {
    Op.RESET: "reset",
    Op.LOAD: "reset",
    Op.STEP: "step",
    Op.CALL: "call",
    Op.SET_ATTR: "call",
}
_PLAIN_ERRORS: dict[int, type[Exception]] = {
    Status.INVALID: ValueError,
    Status.RESET_NEEDED: gym_error.ResetNeeded,
    Status.CLOSED: gym_error.ClosedEnvironmentError,
    Status.NO_MEMORY: MemoryError,
    Status.SYSTEM: OSError,
    Status.MEMORY_BUDGET: errors.MemoryBudgetError,
    Status.SERVER_LOST: errors.ServerLostError,
    Status.DEVICE: errors.DeviceError,
    Status.RESTORE: errors.RestoreError,
}


class _Lifetime:
    """Only what closing needs. A finalizer holds it, so it must not lead back to the vector env,
    as a raised fault does through its traceback."""

    def __init__(self, handle: Any) -> None:
        # Reentrant, because a signal handler may close the pool.
        self.lock = threading.RLock()
        self.is_closing = False
        self.reports: Reports | None = None  # only local Python workers make any
        # For envs that are in the learner. It takes whether to close them.
        self.end_envs: Callable[[bool], None] | None = None
        self._handle = handle
        self._owner = os.getpid()

    def close(self, grace: float = 0.0) -> None:
        """`grace` is as in vecenv_request. An interruption kills the workers at once."""
        if os.getpid() != self._owner or self.is_closing:
            return
        self.is_closing = True
        try:
            self._shut_down(grace)
        except BaseException:
            self._shut_down(-1.0)
            raise
        finally:
            if self.reports:
                self.reports.close()
            if self.end_envs:
                self.end_envs(grace >= 0)

    def replace_server(self, gone: str, added: str) -> None:
        """For a remote pool, from any thread. Either may be ""."""
        with self.lock:
            if not self.is_closing:
                bridge.replace_server(self._handle, gone.encode(), added.encode())

    def _shut_down(self, grace: float) -> None:
        with self.lock:
            bridge.shut_down(self._handle, grace)
            is_pending = True
            while is_pending:
                is_pending = bridge.wait(self._handle, _SLICE) == Status.PENDING
                if self.reports and not (is_pending and grace < 0):
                    self.reports.deliver()


class Pool:
    def __init__(self, settings: Settings, env_options: dict[str, Any], recipe: Any = None) -> None:
        """`recipe` is what a crash record needs in order to build the envs again."""
        # C increments this byte whenever it sends a request or hands over a result. See `abandon`.
        self.submissions = bytearray(1)
        is_remote = "endpoints" in settings
        dumps = wire_values.dumps if is_remote else dumps_for_worker
        self._rebuild_error: Callable[..., BaseException]
        self._rebuild_error = wire_values.rebuild_error if is_remote else rebuild_error
        self.handle, status = bridge.create(
            config_fields(settings), env_options, recipe, dumps, self.submissions
        )
        self.lifetime = _Lifetime(self.handle)
        self._lock = self.lifetime.lock
        self._is_waiting = False
        self.failed_env: int | None = None  # the latest whose exception was raised
        self.faults = FaultLog(settings["num_workers"] or settings["num_envs"])
        self.check(status)

    def check(self, status: int) -> None:
        if status != Status.OK:
            raise self._error_for(status)

    def _error_for(self, status: int) -> BaseException:
        with self._lock:
            op, message, fault_id = bridge.state(self.handle)
            failures = bridge.errors(self.handle) if status == Status.ENV else ()
        self.update_faults()
        for env, failure in enumerate(failures):
            if failure is not None:
                self.failed_env = env
                return self._rebuild_error(env, failure)
        if status == Status.NO_REQUEST:
            return gym_error.NoAsyncCallError(message, "send")
        if status == Status.BUSY and op not in _PENDING_NAMES:
            return gym_error.AlreadyPendingCallError(message, "send")
        if status == Status.BUSY:
            name = _PENDING_NAMES[op]
            return gym_error.AlreadyPendingCallError(
                f"A `{name}` is still pending. Call `{name}_wait` to get its result first.", name
            )
        if status == Status.RESTART_LIMIT:
            error = errors.RestartLimitError(message)
            error.__cause__ = self.faults.to_raise(fault_id)
            return error
        if status >= Status.WORKER_CRASH and fault_id:
            return self.faults.to_raise(fault_id)
        return _PLAIN_ERRORS.get(status, errors.VecEnvError)(message)

    def update_faults(self) -> bool:
        """Fetches new and changed faults from C, and logs them, any events and the envs' reports.
        True if an env was at a breakpoint, and a person has been at its prompt."""
        with self._lock:
            bridge.mark_reports_seen(self.handle)
        has_prompted = bool(self.lifetime.reports and self.lifetime.reports.deliver())
        with self._lock:
            for fields in bridge.faults(self.handle, self.faults.last_settled_id()):
                self.faults.update(Fault(*fields))
            for event in bridge.events(self.handle):
                self.faults.log_event(*event)
        return has_prompted

    def await_recoveries(self) -> None:
        """Drives recent recoveries on. They advance only while the learner calls into C."""
        self.update_faults()
        while self.faults.has_fresh_pending() and self._is_idle():
            time.sleep(0.001)
            self.update_faults()

    def _is_idle(self) -> bool:
        return not self.lifetime.is_closing and self._op() == Op.NONE

    def _op(self) -> int:
        with self._lock:
            return int(bridge.state(self.handle)[0])

    def pending(self) -> str | None:
        """The call that a `..._wait` would finish."""
        return _PENDING_NAMES.get(self._op())

    def worker_pids(self) -> list[int | None]:
        with self._lock:
            pids = bridge.worker_pids(self.handle).tolist()
        self.update_faults()
        return [pid or None for pid in pids]

    def counters(self, with_costs: bool = True) -> Any:
        """None while the pool has no shared memory, and in a forked child."""
        with self._lock:
            return bridge.own_counters(self.handle, with_costs)

    def wait_for_start(self) -> Any:
        with contextlib.closing(StartProgress(lambda: self.counters(False))) as progress:

            def wait(handle: Any, timeout: float) -> Any:
                progress.update()
                return bridge.wait(handle, timeout)

            return self._wait_in_slices(wait, None)

    def submit(
        self,
        op: Op,
        arguments: list[Any],
        name: str | None = None,
        options: Any = None,
        mask: bytes | None = None,
        env_ids: bytes | None = None,
    ) -> None:
        with self._lock:
            self._require_no_wait()
            self.check(bridge.submit(self.handle, (op, mask, name, arguments, options, env_ids)))

    def _require_no_wait(self) -> None:
        """Between the slices of another thread's wait, C would take that wait to have timed out,
        and let a reset discard its request."""
        if self._is_waiting and self.pending():
            self.check(Status.BUSY)

    def save(self, env_ids: bytes | None, extra: bytes) -> bytes:
        def wait(handle: Any, timeout: float) -> Any:
            return bridge.save(handle, env_ids, extra, timeout)

        data: bytes = self._wait_in_slices(wait, None)
        self.update_faults()
        return data

    def submit_load(self, env_ids: bytes | None, data: bytes, strict: bool) -> bytes:
        """Returns the `extra` that the state was saved with."""
        with self._lock:
            self._require_no_wait()
            outcome = bridge.load(self.handle, env_ids, data, strict)
        if isinstance(outcome, int):
            raise self._error_for(outcome)
        return cast(bytes, outcome)

    def finish_sends(self, timeout: float | None = None) -> None:
        """Waits for the envs that are at work, if there are any. Their results stay for `recv`."""
        if self._op() == Op.SEND:
            with contextlib.suppress(multiprocessing.TimeoutError):
                self._wait_in_slices(bridge.wait, timeout)

    def send(self, columns: tuple[Any, ...], env_ids: bytes | None) -> bool:
        """False, with nothing sent, unless every column is a contiguous array of numbers."""
        with self._lock:
            status = bridge.send(self.handle, columns, env_ids)
        if status:
            raise self._error_for(status)
        return status is not None

    def recv(self, timeout: float | None) -> Any:
        return self._wait_in_slices(bridge.recv, timeout)

    def submit_step(self, columns: tuple[Any, ...]) -> bool:
        """False, with nothing sent, unless every column is a contiguous array of numbers."""
        with self._lock:
            status = bridge.step(self.handle, columns, None)
        if status is not None:
            self.check(status)
        return status is not None

    def step(self, columns: tuple[Any, ...]) -> Any:
        """`submit_step` and `wait` in one call to C. None where the former is False."""
        with self._lock:
            outcome = bridge.step(self.handle, columns, _SLICE)
            if type(outcome) is not int:
                return outcome
            self._is_waiting |= outcome == Status.PENDING
        if outcome == Status.PENDING:
            return self.wait()
        raise self._error_for(outcome)

    def wait(self, timeout: float | None = None) -> Any:
        try:
            self._is_waiting = True
            outcome = self._wait_in_slices(bridge.wait, timeout)
            self._is_waiting = False
        except BaseException:
            self.abandon()
            raise
        return outcome

    def _wait_in_slices(self, wait: Callable[[Any, float], Any], timeout: float | None) -> Any:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self.lifetime.is_closing:
            left = max(0.0, deadline - time.monotonic())
            with self._lock:
                outcome = wait(self.handle, min(left, _SLICE))
            if type(outcome) is not int:
                return outcome
            if outcome != Status.PENDING:
                raise self._error_for(outcome)
            if self.update_faults() and timeout is not None:
                deadline = time.monotonic() + timeout
            elif left <= _SLICE:
                raise multiprocessing.TimeoutError(self._timeout_message(timeout))
        raise gym_error.ClosedEnvironmentError("The vector env was closed during this call.")

    def _timeout_message(self, timeout: float | None) -> str:
        name = self.pending()
        if name is None:
            return f"Too few envs were ready in {timeout} s. Call `recv` again for them."
        return (
            f"The `{name}` did not finish in {timeout} s, and is still pending. Call "
            f"`{name}_wait` again for its result, or `reset` to discard it."
        )

    def abandon(self, unless_still: int | None = None) -> None:
        """Keeps the result of an interrupted call, for another wait or for a reset to discard.

        Args:
            unless_still: `submissions[0]` from before the call. If it is unchanged, the call sent
                and took nothing, so a request that is pending is another call's and is left alone.
        """
        if self.submissions[0] != unless_still:
            self._is_waiting = False
            with self._lock:
                bridge.abandon(self.handle)


def blame_ulimit(error: BaseException) -> None:
    """Raises a MemoryError that names the cap on the address space, if that may be the cause."""
    is_unexplained = isinstance(error, MemoryError) and "`ulimit " not in str(error)
    if is_unexplained and (cap := bridge.describe_address_space()):
        raise MemoryError(f"{str(error).rstrip('.') or 'Out of memory'}.{cap}") from error


def interruptible(method: _Method) -> _Method:
    """For a method that waits for `self._pool`: wherever Ctrl-C ends it, no result is lost.

    A context manager would not do, since Ctrl-C can also land in its `__exit__`.
    """

    @functools.wraps(method)
    def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        before = self._pool.submissions[0]
        try:
            return method(self, *args, **kwargs)
        except BaseException as error:
            self._pool.abandon(unless_still=before)
            blame_ulimit(error)
            raise

    return cast(_Method, guarded)
