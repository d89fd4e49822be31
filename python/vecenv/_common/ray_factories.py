"""The env of a server under Ray: the learner's pickled factories, in a file that the actor
holds."""

from __future__ import annotations

import functools
import os
import pickle
from pathlib import Path
from typing import Any

from vecenv._common import registrations

VARIABLE = "VECENV_RAY_FACTORIES"
ENV = f"{__name__}:factories"


def _make(pickled: bytes) -> Any:
    return pickle.loads(pickled)()


@functools.cache
def _unpack() -> list[Any]:
    specs, factories = pickle.loads(Path(os.environ[VARIABLE]).read_bytes())
    registrations.adopt(specs)
    return [functools.partial(_make, pickled) for pickled in factories]


def __getattr__(name: str) -> Any:
    """Loads `factories` on first use, so only in a worker: the pickles may import anything."""
    if name != "factories":
        raise AttributeError(name)
    return _unpack()
