"""What only crash records of format 1 need. Their checkpoints are read by the module of this name
in _worker/checkpoint."""

from __future__ import annotations

import contextlib
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from vecenv import _stored_names
from vecenv._worker.host import EnvHost, is_replaying


def _array(data: bytes, dtype: str, shape: tuple[int, ...]) -> Any:
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _view(base: Any, dtype: Any, shape: Any, offset: int, strides: Any, is_writeable: bool) -> Any:
    view = np.ndarray(shape, dtype, base, offset, strides)
    view.flags.writeable = is_writeable
    return view


def _generator(state: dict[str, Any], sequence: dict[str, Any]) -> Any:
    bits: Any = np.random.PCG64(np.random.SeedSequence(**sequence))
    bits.state = state
    return np.random.Generator(bits)


def provide_old_modules() -> None:
    """Makes importable every private name that the pickles in such a record can hold."""
    adapters = ("OldGymEnv", "EvaluatedOldGymEnv", "StableBaselinesEnv")
    modules: dict[str, Any] = {
        "vecenv._dialects": SimpleNamespace(**{n: getattr(_stored_names, n) for n in adapters}),
        "vecenv._make": SimpleNamespace(_make_one=_stored_names.make_one),
        "vecenv._pickling": SimpleNamespace(
            _original=_stored_names.find_original, _array=_array, _view=_view, _generator=_generator
        ),
    }
    sys.modules.update(modules)


class CallsFirstHost(EnvHost):
    """Such a record runs the calls that preceded a checkpoint before it restores the checkpoint."""

    _restored: frozenset[int] = frozenset()

    def restore(self, env: int, state: Any, only_wrappers: bool, may_warm_up: bool) -> Any:
        self._restored |= {env}
        return super().restore(env, state, only_wrappers, may_warm_up)

    def call(self, env: int, method: Any, arguments: Any) -> Any:
        if env not in self._restored and is_replaying():
            self._checkpoints[env].begin_restore()
            with contextlib.suppress(Exception):
                return super().call(env, method, arguments)
            # It may need a simulator that the first reset builds.
            self._envs[env].unwrapped.reset()
        return super().call(env, method, arguments)
