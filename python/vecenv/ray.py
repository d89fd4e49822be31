"""Envs on a Ray cluster. Ray places the servers, and steps go over vecenv's own transport."""

from __future__ import annotations

import inspect
import pickle
import subprocess
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable

import gymnasium

from vecenv._common import arguments, registrations
from vecenv._learner import launch, server_program
from vecenv._learner.remote import RemoteVectorEnv

try:
    from vecenv._learner import fleet as _fleet
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('vecenv.ray needs Ray: pip install ".[ray]"') from error

__all__ = ["RayVectorEnv"]

_OURS_TO_GIVE = {"endpoints", "num_envs", "env", "key", "server_key"}
_CLIENTS_OPTIONS = set(inspect.signature(RemoteVectorEnv).parameters) - _OURS_TO_GIVE


class RayVectorEnv(RemoteVectorEnv):
    """A `RemoteVectorEnv` on servers that Ray places, and replaces when their nodes die.

    Args:
        env_fns: As in `AsyncVectorEnv`. Ray ships them, so they must pickle.
        num_servers: None for one on each node that has CPUs.
        actor_options: For Ray's `.options()`. With `num_cpus`, a server has that many workers.
        placement_timeout: Seconds for Ray to start the first servers.
        reconnect_timeout: Seconds for it to notice that a node is gone, and replace its server.
        **options: Those of `RemoteVectorEnv`, and of `AsyncVectorEnv` those that a server has.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], gymnasium.Env[Any, Any]]],
        num_servers: int | None = None,
        *,
        actor_options: Mapping[str, Any] | None = None,
        placement_timeout: float = 300,
        reconnect_timeout: float = 300,
        **options: Any,
    ) -> None:
        num_envs = arguments.count("len(env_fns)", len(env_fns), 1)
        launch.check_factories(env_fns)
        for_client = {name: options.pop(name) for name in _CLIENTS_OPTIONS.intersection(options)}
        # One pool a server, so that a lost server's envs wait for its replacement.
        flags = ["--allow-call=*", "--allow-set=*", "--max-clients=1", f"--max-envs={num_envs}"]
        flags += server_program.flags_for(options)
        patience = arguments.seconds("placement_timeout", placement_timeout) or 1e9
        count = max(len(_fleet.usable_nodes()), 1) if num_servers is None else num_servers
        count = min(arguments.count("num_servers", count, 1), num_envs)
        shipment = pickle.dumps((registrations.pickled(), launch.pickled_factories(env_fns)))
        with tempfile.TemporaryDirectory() as scratch:
            keys = Path(scratch)
            for name in ("server", "client"):
                command = [*server_program.command(), "--keygen", str(keys / name)]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            secret, public = (keys / "server.key").read_bytes(), (keys / "client.pub").read_bytes()
            cargo = _fleet.Cargo(shipment, secret, public, flags)
            fleet = _fleet.Fleet(cargo, count, dict(actor_options or {}))
            self._stop_fleet = weakref.finalize(self, fleet.stop)
            try:
                super().__init__(
                    fleet.endpoints(patience),
                    num_envs,
                    key=keys / "client.key",
                    server_key=keys / "server.pub",
                    reconnect_timeout=reconnect_timeout,
                    **for_client,
                )
            except BaseException:
                self._stop_fleet()
                raise
        self.env_fns = env_fns
        fleet.keep_up(self._pool.lifetime.replace_server)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Also ends the actors."""
        try:
            super().close_extras(timeout, terminate)
        finally:
            if self._pool.lifetime.is_closing:
                self._stop_fleet()
