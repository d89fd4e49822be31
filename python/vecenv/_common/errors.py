"""The error classes."""

from __future__ import annotations


class VecEnvError(Exception):
    """The base of vecenv's own errors, all of which can be pickled.

    It is raised itself if the supervisor was killed, if a server refused, or if an env's exception
    could not be pickled or cross the network.
    """


class FaultError(VecEnvError):
    """The base of `WorkerError` and `ServerLostError`, which holds their attributes."""

    env_ids: tuple[int, ...] = ()
    pid: int | None = None
    signal: int | None = None
    exit_code: int | None = None
    phase: str | None = None
    rss_bytes: int | None = None
    stack: str | None = None
    recovery: str | None = None
    truncated_env_ids: tuple[int, ...] = ()
    steps_compared: int = 0
    record: str | None = None
    exact: bool = False
    lost_state: tuple[str, ...] = ()
    source: str | None = None

    def __init__(self, message: str = "", **attributes: object) -> None:
        super().__init__(message)
        vars(self).update(attributes)

    def __str__(self) -> str:
        message = super().__str__()
        return f"{message}\n{self.stack}" if self.stack else message


class WorkerError(FaultError):
    """A worker process died, or had to be killed.

    It is set in `infos["fault"]` for each of the worker's envs, with the mask `infos["_fault"]`.
    Gymnasium's array conversions pass it on as it is. An autoreset has the phase "reset".
    `rss_bytes` includes shared pages. The stack is Python's, or C's for a native env, and there is
    none for a worker that was killed or frozen.

    Attributes:
        env_ids: The envs that it held.
        pid: Its process id.
        signal: The signal that ended it, or None.
        exit_code: The code that it exited with, or None.
        phase: What it was doing: "start", "idle", "reset", "step", "call" or "replay".
        rss_bytes: Its peak resident memory.
        stack: Its stack at the crash or the deadline, or None.
        recovery: "replayed" if every env was brought back, "truncated" if any had to start afresh.
            None if the fault was raised or the pool gave up on its replay, and until that is over.
        exact: Whether the run goes on as if the worker had lived.
        lost_state: The names of what is known to be missing, such as "TimeLimit.env._task".
        source: Where the envs came from: "standby", "repeat", "checkpoint" or None.
        truncated_env_ids: The envs whose episodes it cut short.
        steps_compared: How many steps the replay matched, summed over the envs.
        record: The path of its crash record, or None.
    """


class WorkerCrashError(WorkerError):
    """The worker crashed, as with a segfault; or it exited, or raised a type in `restart_on`.

    It is also raised for corrupted shared memory, and for an exception in the first episode after a
    restore from an incomplete checkpoint.
    """


class WorkerKilledError(WorkerError):
    """Another process killed the worker, such as with SIGKILL.

    There was no evidence of an OOM kill.
    """


class WorkerOOMError(WorkerError):
    """The kernel killed the worker for lack of memory, or it passed `memory_limit`.

    It also reports a worker that was recycled, and not exactly brought back.
    """


class WorkerTimeoutError(WorkerError):
    """The worker was killed for passing a deadline, such as `step_timeout`.

    It also reports a deadlock, after `idle_timeout`.
    """


class WorkerFrozenError(WorkerError):
    """The worker was killed because it had no heartbeat for `heartbeat_timeout`."""


class RestartLimitError(VecEnvError):
    """A worker died more than `max_restarts` times in a row. Its cause is the last fault.

    The vector env can then only be closed.
    """


class RestoreError(VecEnvError):
    """An env of a saved state cannot be brought back. `strict=False` truncates its episode."""


class MemoryBudgetError(VecEnvError):
    """The envs, or their batch, will not fit in memory."""


class ServerLostError(FaultError):
    """A server is gone, or could not be reached.

    It has the attributes of `WorkerError`: there is one for each worker that the server held.
    """


class DeviceError(VecEnvError):
    """CUDA or a GPU cannot do what was asked, or every device buffer is held."""
