"""The vector env whose workers run under vecenv-server."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, Literal

from vecenv._common import bridge
from vecenv._common.errors import VecEnvError
from vecenv._common.options import check_options, documents_options
from vecenv._common.plan import learner_entropy
from vecenv._learner import batching, launch, libzmq
from vecenv._learner.pool import Pool
from vecenv._learner.vector_env import AsyncVectorEnv


@documents_options
class RemoteVectorEnv(AsyncVectorEnv):
    """An `AsyncVectorEnv` whose envs run under one or more `vecenv-server`s.

    Deadlines, `max_restarts` and memory limits are the servers' flags.

    A refusal, such as for a wrong key or a full server, is a `VecEnvError`, and a name that the
    server does not allow is an `AttributeError`. `worker_pids` are pids on the servers. All envs
    must have the same spaces, and there are no crash records.

    **What crosses the network.** Values may be None, `bool`, 64-bit `int`, `float`, `str` and
    `bytes`; NumPy arrays and scalars of bools, ints and floats up to 64 bits; and lists, tuples and
    dicts of those, within the [limits](limits.md). An `OrderedDict` arrives as a `dict`. Any
    other type is a `TypeError`, or in `metadata` is left out. Spaces may be `Box`, `Discrete`,
    `MultiDiscrete`, `MultiBinary`, `Text`, `Sequence`, `OneOf`, `Tuple` and `Dict`. Python's and
    Gymnasium's exceptions keep their types, and any other becomes a `VecEnvError`.

    **Checkpoints** cross it too, so they are data and not pickles. They hold no function, bound
    method, class, subclass of a container or object with `__slots__`, and nor may what
    `vecenv_save` returns. An env with such state comes back without it, and is not exact.

    **A server is lost** after `server_timeout`, or as soon as it is seen to have stopped or
    restarted. Its envs are replayed on another without a standby, and do not move back. Before
    that, messages are sent again, and none runs twice. A server that answers pings but not a
    command looks like a stuck env, so give it `--step-timeout`, or give `step_wait` a timeout.
    """

    def __init__(
        self,
        endpoints: str | Sequence[str],
        num_envs: int = 1,
        *,
        env: str | None = None,
        num_workers: int | Literal["auto"] | None = "auto",
        key: str | os.PathLike[str] | None = None,
        server_key: str | os.PathLike[str] | None = None,
        server_timeout: float = 10,
        reconnect_timeout: float = 60,
        copy: bool = True,
        autoreset_mode: Any = "NextStep",
        batch_size: int | None = None,
        on_fault: Literal["restart", "raise", "replay_or_raise"] = "restart",
        replay: bool = True,
        replay_bytes: int | str = "256MiB",
        replay_seconds: float = 300,
        device: Any = None,
        device_buffers: int = 4,
    ) -> None:
        settings = check_options(locals())
        self.observation_mode = "same"
        self._adopt_settings(settings, copy)
        gateway = [str(bridge.BUILT / "vecenv-gateway"), "--supervise", libzmq.files()]
        pool = Pool(settings, {})
        bridge.set_remote_seed(pool.handle, learner_entropy())
        self._await_start(launch.launch_program(pool, gateway, {}))

    def _read_traits(self, descriptions: list[Any]) -> tuple[list[dict[str, Any]], bool]:
        is_native = "metadata" not in descriptions[0]
        self.num_workers = bridge.adopt_remote(self._pool.handle, is_native)
        try:
            return [batching.described_traits(descriptions[0])] * self.num_envs, is_native
        except Exception as error:
            raise VecEnvError(f"The server's description cannot be read: {error!r}") from error
