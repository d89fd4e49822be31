"""The vector env whose workers run under vecenv-server."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any, Literal

from vecenv._common import arguments, bridge
from vecenv._common.errors import VecEnvError
from vecenv._common.plan import learner_entropy
from vecenv._learner import batching, launch
from vecenv._learner.device import Device
from vecenv._learner.pool import Pool, Settings
from vecenv._learner.vector_env import AsyncVectorEnv


def _joined(endpoints: str | Sequence[str]) -> str:
    each = [endpoints] if isinstance(endpoints, str) else list(endpoints)
    if not each or not all(isinstance(own, str) and own and "," not in own for own in each):
        raise ValueError(
            '`endpoints` must be one such as "tcp://127.0.0.1:5555", or a list of them, not '
            f"{endpoints!r}."
        )
    return ",".join(each)


def _path(value: str | os.PathLike[str] | None) -> str | None:
    return None if value is None else os.path.expanduser(value)


class RemoteVectorEnv(AsyncVectorEnv):
    """An `AsyncVectorEnv` whose envs run under one or more `vecenv-server`s.

    Deadlines, `max_restarts` and memory limits are the servers' flags. Arguments that are not
    listed here are as in `AsyncVectorEnv`.

    Args:
        endpoints: Such as "tcp://127.0.0.1:5555", or a list of them.
        num_envs: On all servers together.
        env: One that the servers offer. None takes the first server's first.
        num_workers: On all servers together. "auto" takes what they offer, and None is a process
            for each env.
        key: The file of this client's secret key, from `vecenv-server --keygen`.
        server_key: The file of the servers' public key.
        server_timeout: Seconds of silence after which a server is lost.
        reconnect_timeout: Seconds more in which some server must take its envs.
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
        self._device = Device.named(device, device_buffers)
        self.copy = copy
        self.observation_mode = "same"
        self.autoreset_mode = arguments.AutoresetMode(autoreset_mode)
        self.num_envs = arguments.count("num_envs", num_envs, 1)
        self.batch_size = arguments.batch_size(batch_size, self.num_envs)
        settings = Settings(
            env=env,
            num_envs=self.num_envs,
            num_workers=(
                0
                if num_workers == "auto"
                else arguments.worker_count(num_workers, self.num_envs, None)
            ),
            autoreset=arguments.AUTORESET_MODES.index(self.autoreset_mode),
            on_fault=arguments.fault_mode(on_fault),
            replay=arguments.flag("replay", replay),
            replay_bytes=arguments.size("replay_bytes", replay_bytes),
            replay_seconds=arguments.seconds("replay_seconds", replay_seconds) or math.inf,
            batch_size=self.batch_size,
            servers=_joined(endpoints),
            key_file=_path(key),
            server_key_file=_path(server_key),
            server_timeout=arguments.seconds("server_timeout", server_timeout),
            reconnect_timeout=arguments.seconds("reconnect_timeout", reconnect_timeout),
        )
        pool = Pool(settings, {})
        bridge.set_remote_seed(pool.handle, learner_entropy())
        self._await_start(launch.launch_program(pool, [], {}))

    def _read_traits(self, descriptions: list[Any]) -> tuple[list[dict[str, Any]], bool]:
        is_native = "metadata" not in descriptions[0]
        self.num_workers = bridge.adopt_remote(self._pool.handle, is_native)
        try:
            return [batching.described_traits(descriptions[0])] * self.num_envs, is_native
        except Exception as error:
            raise VecEnvError(f"The server's description cannot be read: {error!r}") from error
