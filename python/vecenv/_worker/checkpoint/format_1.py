"""Reads the checkpoints in crash records of format 1. Each is a list of:

1. A pickle of the changes: (path, whether to fill the object in place, value). The factory's
   objects appear in it as persistent ids, which are their paths.
2. The paths of attributes that were deleted.
3. The paths of changes that were left out, each with whether it is a resource that the env built.
4. A pickle of what hooks and adapters saved: (path, whether it is the factory's object, state).
"""

from __future__ import annotations

import io
import pickle
from typing import Any, Callable


def is_pickled(checkpoint: Any) -> bool:
    return type(checkpoint[0]) is bytes


def read(checkpoint: Any, object_at: Callable[[Any], Any]) -> tuple[Any, Any, Any]:
    """The changes, the deleted paths and the hooks' states."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, path: Any) -> Any:
            return object_at(path)

    changes, deleted, _, hooks = checkpoint[:4]
    return Unpickler(io.BytesIO(changes)).load(), deleted, pickle.loads(hooks) if hooks else ()
