"""Writes sound messages for the fuzzer to begin with, into the folder that is given."""

import struct
import sys
from pathlib import Path

from msgpack import ExtType, packb

BOX = {"type": "Box", "dtype": "float32", "shape": [2, 3]}
SPACE = {"type": "Dict", "spaces": {"a": BOX, "b": {"type": "Discrete", "n": 2}}}
ORDER = [1, 4, b"reward\0", 2.5]
ENTRY = [2, 2, 0, True, False, b"\1\1", packb(b"\0") + b"\xc0\x01\x02", b"", bytes(16), b""]
PAST = [[[0, False, True, None]] * 2, [[7, None, False, False, [ORDER]]] * 2, [ENTRY]]
SEALED = [[[0, True, True, bytes(60)]] * 2, *PAST[1:]]
# Its source, its end, its entropy and its age.
PLANNED = [[[source, 3, 1, 250_000], *PAST] for source in range(4)]
ORIGIN = [0, 14, struct.pack("<QQ", 2, 3)]
NOTES = [
    [0, 6, struct.pack("<d", 0.001) + bytes(16)],
    [1, 10, packb(bytes(60))],
    [1, 16, b""],
    [0, 12, struct.pack("<QQ", 5, 15) + b"Operation not permitted"],
    [0, 15, struct.pack("<QQ", 0, 1) + b"it has a child process"],
    [0, 17, b""],
    [1, 18, b"TimeLimit.env._task"],
    [0, 19, b"log.txt.kept"],
    [1, 20, bytes(60)],
]
COLUMN = [{"dtype": 4, "shape": [2]}]
MESSAGES = [
    [{"op": "reset", "arguments": [1, None], "options": {"low": -0.5}, "tasks": b"\2\0"}],
    [{"op": "step", "actions": COLUMN, "autoreset": True, "native": True}, bytes(16)],
    [{"op": "step", "arguments": [[1, "two"], ExtType(3, b"\4\0" + bytes(8))]}],
    [{"op": "call", "name": "render", "arguments": [[[], {"k": 1}]] * 2}],
    [{"op": "set_attr", "name": "reward", "arguments": [1.5, b"bytes"]}],
    [{"op": "load", "arguments": [bytes(60), None], "tasks": b"\1\0"}],
    [{"op": "save", "options": packb(PAST), "tasks": b"\1\2"}],
    [{"op": "restore"}, packb(PAST)],
    [{"op": "restore"}, packb(SEALED)],
    *([{"op": "restore"}, packb(past)] for past in PLANNED),
    [{"op": "step", "arguments": [0, 1], "checkpoint": True, "standby": True}],
    [{"event": "ready", "notes": [ORIGIN]}],
    [{"event": "result", "state": "done", "notes": NOTES}],
    [{"event": "ready", "description": {"observation_space": SPACE}}],
    [{"event": "died", "cause": "own", "signal": 9, "stack": b"main", "seconds": 1.0}],
]

for index, (item, *frames) in enumerate(MESSAGES):
    header = packb({"version": 1, "type": "work", "pool": bytes(16), "seq": 1, "items": [item]})
    whole = b"".join(len(frame).to_bytes(2, "big") + frame for frame in [header, *frames])
    Path(sys.argv[1], f"seed{index}").write_bytes(whole)
