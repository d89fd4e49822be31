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
from vecenv._common.options import check_options, documents_options
from vecenv._learner import launch, server_program
from vecenv._learner.remote import RemoteVectorEnv

try:
    from vecenv._learner.fleet import Fleet, ServerSpec, usable_nodes
except ModuleNotFoundError as error:
    raise ModuleNotFoundError('vecenv.ray needs Ray: pip install ".[ray]"') from error

__all__ = ["RayVectorEnv"]

_SET_HERE = {"endpoints", "num_envs", "env", "key", "server_key"}
_CLIENT_OPTIONS = set(inspect.signature(RemoteVectorEnv).parameters) - _SET_HERE


@documents_options
class RayVectorEnv(RemoteVectorEnv):
    """A `RemoteVectorEnv` on servers that Ray places, and replaces when their nodes die.

    `env_fns` is as in `AsyncVectorEnv`; Ray ships the factories, so they must pickle. `**options`
    are those of `RemoteVectorEnv`, and those of `AsyncVectorEnv` that a server has flags for.
    `reconnect_timeout` must cover Ray's noticing that a node is gone, and replacing its server.

    Servers are spread over the nodes, unless `actor_options` says where they fit. Without
    `num_cpus`, a server reserves no CPU and uses all of its node's cores; with it, the cluster
    needs room for a replacement. Workers see the GPUs that `num_gpus` gives. Each pool makes its
    own keys, and all of its envs' public names may be called and set.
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
        settings = check_options(locals())
        num_envs = arguments.count("len(env_fns)", len(env_fns), 1)
        launch.check_factories(env_fns)
        for_client = {name: options.pop(name) for name in _CLIENT_OPTIONS.intersection(options)}
        # One pool a server, so that a lost server's envs wait for its replacement.
        flags = ["--allow-call=*", "--allow-set=*", "--max-clients=1", f"--max-envs={num_envs}"]
        flags += server_program.flags_for(options)
        count = min(settings["num_servers"] or max(len(usable_nodes()), 1), num_envs)
        factories = pickle.dumps((registrations.pickled(), launch.pickled_factories(env_fns)))
        with tempfile.TemporaryDirectory() as scratch:
            keys = Path(scratch)
            for name in ("server", "client"):
                command = [*server_program.command(), "--keygen", str(keys / name)]
                subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            secret, public = (keys / "server.key").read_bytes(), (keys / "client.pub").read_bytes()
            spec = ServerSpec(factories, secret, public, flags)
            fleet = Fleet(spec, count, dict(actor_options or {}))
            self._stop_fleet = weakref.finalize(self, fleet.stop)
            try:
                super().__init__(
                    fleet.endpoints(settings["placement_timeout"] or 1e9),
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
        fleet.replace_lost_servers(self._pool.lifetime.replace_server)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """Also ends the actors."""
        try:
            super().close_extras(timeout, terminate)
        finally:
            if self._pool.lifetime.is_closing:
                self._stop_fleet()
