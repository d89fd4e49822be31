"""A client written from docs/reference/protocol.md alone, for envs that observe one array."""

import os

import msgpack
import numpy as np
import zmq

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"]


class Client:
    def __init__(self, endpoint, num_envs):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger, self.socket.rcvtimeo = 0, 60_000
        self.socket.connect(endpoint)
        self.pool, self.sent, self.received = os.urandom(16), 0, 0
        self.send("open", num_envs=num_envs, num_workers=1)
        self.space = self.await_event("ready")[0]["description"]["observation_space"]

    def send(self, kind, *frames, **fields):
        header = {"version": 1, "type": kind, "pool": self.pool, "ack": self.received, **fields}
        self.socket.send_multipart([msgpack.packb(header), *frames])

    def await_event(self, name):
        while True:
            header, *frames = self.socket.recv_multipart()
            header = msgpack.unpackb(header)
            if header["type"] == "refusal":
                raise RuntimeError(f"{header['code']}: {header['message']}")
            if header["type"] == "work" and header["seq"] == self.received + 1:
                self.received += 1
                for item in header["items"]:
                    if item["event"] == name:
                        return item, frames

    def command(self, *frames, **item):
        self.sent += 1
        self.send("work", *frames, seq=self.sent, items=[{"worker": 0, **item}])
        dtypes = [DTYPES[self.space["dtype"]], "f8", "?", "?"]
        observations, *rest = map(np.frombuffer, self.await_event("result")[1], dtypes)
        return observations.reshape(-1, *self.space["shape"]), *rest

    def reset(self, seeds):
        return self.command(op="reset", arguments=seeds)[0]

    def step(self, actions):
        form = {"dtype": DTYPES.index(actions.dtype), "shape": actions.shape}
        return self.command(actions.tobytes(), op="step", actions=[form], autoreset=True)
