"""The env of a server that Ray placed: the factories that its actor holds in a file."""

from __future__ import annotations

import functools
import os
import pickle
from pathlib import Path
from typing import Any

from vecenv._common import registrations as _registrations

VARIABLE = "VECENV_SHIPMENT"
ENV = f"{__name__}:factories"


def _make(pickled: bytes) -> Any:
    return pickle.loads(pickled)()


@functools.cache
def _unpack() -> list[Any]:
    registrations, factories = pickle.loads(Path(os.environ[VARIABLE]).read_bytes())
    _registrations.adopt(registrations)
    return [functools.partial(_make, pickled) for pickled in factories]


def __getattr__(name: str) -> Any:
    """Only a worker asks, since the pickles may import anything."""
    if name != "factories":
        raise AttributeError(name)
    return _unpack()
