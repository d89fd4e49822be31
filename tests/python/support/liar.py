"""A mock server on loopback: it relays to a real one, and lets a test edit what comes back."""

import pickle
import threading

import msgpack
import zmq

from support import Bomb

PICKLE = msgpack.ExtType(4, pickle.dumps(Bomb()))


class Liar:
    """`edit(header, frames)` changes a message in place, and drops it by returning False."""

    def __init__(self, server, edit=None):
        self.edit = edit
        self._context = zmq.Context()
        self._front = self._context.socket(zmq.ROUTER)
        self._back = self._context.socket(zmq.DEALER)
        self._back.connect(server.endpoint)
        self.endpoint = f"tcp://127.0.0.1:{self._front.bind_to_random_port('tcp://127.0.0.1')}"
        self._is_open = True
        self._thread = threading.Thread(target=self._relay, daemon=True)
        self._thread.start()

    def _relay(self):
        while self._is_open:
            ready = zmq.select([self._front, self._back], [], [], 0.02)[0]
            if self._front in ready:
                route, *frames = self._front.recv_multipart()
                self._back.send_multipart(frames)
            if self._back in ready:
                header, *frames = self._back.recv_multipart()
                header = msgpack.unpackb(header, strict_map_key=False)
                if not self.edit or self.edit(header, frames) is not False:
                    self._front.send_multipart([route, msgpack.packb(header), *frames])

    def close(self):
        self._is_open = False
        self._thread.join()
        self._context.destroy(linger=100)
