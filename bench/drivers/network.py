"""vecenv through a server on loopback, and bare ZeroMQ carrying the same bytes."""

from __future__ import annotations

import multiprocessing
import os
import re
import subprocess
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import zmq

import vecenv
from stepping import Runner, Stepper, vector_stepper
from vecenv._learner.server_program import command
from workloads import Task


def through_a_server(task: Task, has_keys: bool = False) -> Runner:
    Path("served.py").write_text(f"from toy_envs import Task, factory\nmake = factory({task!r})\n")
    flags = ["--env", "served:make", "--bind", "tcp://127.0.0.1:*", "--until-eof"]
    keys: dict[str, Any] = {}
    if has_keys:
        subprocess.run([*command(), "--keygen", "both"], check=True)
        flags += ["--key", "both.key", "--clients", "both.pub"]
        keys = {"key": "both.key", "server_key": "both.pub"}
    variables = {"PYTHONPATH": str(Path(__file__).parents[1]), "XDG_STATE_HOME": os.getcwd()}
    log = Path("server.log")
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command(), *flags], stdin=subprocess.PIPE, stderr=file, env=os.environ | variables
        )
    while not (ready := re.search(r"ready on (\S+) ", log.read_text())):
        if server.poll() is not None:
            raise RuntimeError(log.read_text())
        time.sleep(0.01)
    envs = vecenv.RemoteVectorEnv(ready[1], task.num_envs, **keys)
    envs.reset(seed=0)
    stepper = vector_stepper(envs, task)

    def close() -> None:
        envs.close()
        server.communicate()

    return Stepper(stepper.step, stepper.draw_actions, close)


def _answer(size: int, pipe: Connection) -> None:
    batch = os.urandom(size)
    socket = zmq.Context().socket(zmq.ROUTER)
    pipe.send(socket.bind_to_random_port("tcp://127.0.0.1"))
    while True:
        route, _ = socket.recv_multipart()
        socket.send_multipart([route, batch], copy=False)


def bare_zeromq(task: Task, size: int) -> Runner:
    """A request, and a batch's observations in reply: no env, and no copy outside the kernel."""
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=_answer, args=(size, theirs))
    server.start()
    socket = zmq.Context().socket(zmq.DEALER)
    socket.connect(f"tcp://127.0.0.1:{ours.recv()}")

    def step(request: bytes) -> int:
        socket.send(request)
        socket.recv(copy=False)
        return task.num_envs

    return Stepper(step, lambda: [bytes(8 * task.num_envs)], server.kill)
