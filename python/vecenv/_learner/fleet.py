"""Servers in Ray actors, each replaced when it is lost."""

from __future__ import annotations

import atexit
import logging
import os
import re
import subprocess
import sys
import threading
from concurrent import futures
from typing import Any, Callable, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from vecenv._common import memfd, ray_factories
from vecenv._common.errors import VecEnvError
from vecenv._learner import server_program

_RETRY_SECONDS = 1
_PLACEMENT_OPTIONS = {
    *("num_cpus", "num_gpus", "memory", "resources"),
    *("accelerator_type", "label_selector", "scheduling_strategy"),
}
# The same for every pool, so that each can load another's saved state. It need not be secret: a
# server lets in only the learner whose factories it runs.
_SEAL = b"vecenv-secret-1 " + b"0" * 40
_logger = logging.getLogger("vecenv")


class ServerSpec(NamedTuple):
    """All that an actor needs to start its server."""

    factories: bytes
    server_key: bytes
    client_key: bytes
    flags: list[str]


def _memory_file(contents: bytes) -> str:
    """A path that goes when this process does, so that a killed actor leaves no key behind."""
    descriptor = memfd.create("vecenv")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(contents)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


class VecenvServer:
    """The actor. Ray does not end its children, so the server watches a pipe from it."""

    def start(self, spec: ServerSpec) -> str:
        address = ray.util.get_node_ip_address()
        cores = int(ray.get_runtime_context().get_assigned_resources().get("CPU", 0))
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
            ray_factories.VARIABLE: _memory_file(spec.factories),
        }
        # Ray sets it for the actor as a whole, and each worker would take that many.
        if environment.get("OMP_NUM_THREADS") == str(max(cores, 1)):
            del environment["OMP_NUM_THREADS"]
        flags = [
            *("--env", ray_factories.ENV, "--no-trial", "--until-eof", "--num-workers", str(cores)),
            *("--bind", f"tcp://[{address}]:*" if ":" in address else f"tcp://{address}:*"),
            *("--key", _memory_file(spec.server_key)),
            *("--clients", _memory_file(spec.client_key)),
            *("--seal", _memory_file(_SEAL)),
        ]
        self._process = subprocess.Popen(
            [*server_program.command(), *flags, *spec.flags],
            env=environment,
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
        )
        log = ""
        for line in self._process.stderr or ():
            if found := re.search(r" ready on (\S+)", line):
                # The pipe must go on being read, or an env that prints would fill it and block.
                threading.Thread(target=self._forward_log, daemon=True).start()
                return found[1]
            log += line
        raise VecEnvError(f"The server on {address} did not start. {log}")

    def _forward_log(self) -> None:
        for line in self._process.stderr or ():
            sys.stderr.write(line)

    def wait_for_exit(self) -> None:
        """The end of its log would not do: a process that an env started may keep that open."""
        self._process.wait()


def usable_nodes() -> list[str]:
    return [own["NodeID"] for own in ray.nodes() if own["Alive"] and own["Resources"].get("CPU")]


class Fleet:
    def __init__(self, spec: ServerSpec, count: int, actor_options: dict[str, Any]) -> None:
        self._actor_class = ray.remote(VecenvServer)
        self._options = {"scheduling_strategy": "SPREAD", **actor_options, "max_restarts": 0}
        self._chooses_nodes = not _PLACEMENT_OPTIONS.intersection(actor_options)
        self._nodes: dict[int, str] = {}
        self._spec = ray.put(spec)
        self._stopped: futures.Future[None] = futures.Future()
        self._lock = threading.RLock()
        self._owner = os.getpid()
        self._actors: dict[int, Any] = {}
        # After Ray's own handler, so that it runs first: a later call would start a new cluster.
        atexit.register(self._stop_replacing)
        self._starts = [self._place(index) for index in range(count)]

    def _place(self, index: int) -> futures.Future[str]:
        options = dict(self._options)
        # Ray may put actors that reserve nothing on one node, even when asked to spread them.
        if self._chooses_nodes and (nodes := usable_nodes()):
            taken = [node for other, node in self._nodes.items() if other != index]
            node = self._nodes[index] = min(nodes, key=taken.count)
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(node, soft=True)
        self._actors[index] = self._actor_class.options(**options).remote()
        started: futures.Future[str] = self._actors[index].start.remote(self._spec).future()
        return started

    def endpoints(self, timeout: float) -> list[str]:
        waiting = futures.wait(self._starts, timeout, futures.FIRST_EXCEPTION).not_done
        endpoints = [start.result() for start in self._starts if start not in waiting]
        if waiting:
            raise VecEnvError(
                f"Ray placed only {len(endpoints)} of {len(self._starts)} servers in {timeout:g} s "
                "(placement_timeout). Check that the cluster has room for `actor_options`."
            )
        return endpoints

    def replace_lost_servers(self, replace: Callable[[str, str], None]) -> None:
        """Calls `replace(gone, "")` for a loss, and later `replace("", added)`."""
        for index, start in enumerate(self._starts):
            arguments = (index, start.result(), replace)
            threading.Thread(
                target=self._supervise, args=arguments, name="vecenv", daemon=True
            ).start()

    def _supervise(self, index: int, endpoint: str, replace: Callable[[str, str], None]) -> None:
        def place_again() -> futures.Future[str]:
            ray.kill(self._actors[index])
            return self._place(index)

        while self._run_to_end(lambda: self._actors[index].wait_for_exit.remote().future()):
            replace(endpoint, "")
            while (start := self._run_to_end(place_again)) and start.exception():
                _logger.warning("Ray could not replace a server: %s", start.exception())
                futures.wait([self._stopped], _RETRY_SECONDS)
            if start:
                endpoint = start.result()
                replace("", endpoint)

    def _run_to_end(self, begin: Callable[[], futures.Future[Any]]) -> futures.Future[Any] | None:
        """Starts a Ray task and waits for it. None once the fleet has been stopped, or Ray has."""
        with self._lock:
            if self._stopped.done() or not ray.is_initialized():
                return None
            task = begin()
        futures.wait([task, self._stopped], return_when=futures.FIRST_COMPLETED)
        return None if self._stopped.done() else task

    def _stop_replacing(self) -> None:
        with self._lock:
            if not self._stopped.done():
                self._stopped.set_result(None)

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        self._stop_replacing()
        atexit.unregister(self._stop_replacing)
        while self._actors and ray.is_initialized():
            ray.kill(self._actors.popitem()[1])
