"""A fast drop-in for Gymnasium's AsyncVectorEnv, whose workers may die without ending the run."""

import typing as _typing

from vecenv import _stored_names  # noqa: F401
from vecenv._common.bridge import VERSION as _VERSION
from vecenv._common.bridge import get_include
from vecenv._common.errors import (
    DeviceError,
    MemoryBudgetError,
    RestartLimitError,
    RestoreError,
    ServerLostError,
    VecEnvError,
    WorkerCrashError,
    WorkerError,
    WorkerFrozenError,
    WorkerKilledError,
    WorkerOOMError,
    WorkerTimeoutError,
)
from vecenv._learner.evaluation import evaluate
from vecenv._learner.install import install
from vecenv._learner.make import make_vec
from vecenv._learner.remote import RemoteVectorEnv
from vecenv._learner.rollout import Rollout
from vecenv._learner.vector_env import AsyncVectorEnv
from vecenv._worker.host import is_replaying

__version__: str = _VERSION

__all__ = [
    "AsyncVectorEnv",
    "DeviceError",
    "MemoryBudgetError",
    "RemoteVectorEnv",
    "RestartLimitError",
    "RestoreError",
    "Rollout",
    "ServerLostError",
    "VecEnvError",
    "WorkerCrashError",
    "WorkerError",
    "WorkerFrozenError",
    "WorkerKilledError",
    "WorkerOOMError",
    "WorkerTimeoutError",
    "evaluate",
    "get_include",
    "install",
    "is_replaying",
    "make_vec",
]

# So that tracebacks and stored pickles use the public names, which will not move.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name

if _typing.TYPE_CHECKING:
    from vecenv import legacy as legacy
    from vecenv import lerobot as lerobot
    from vecenv import pettingzoo as pettingzoo
    from vecenv import ray as ray
    from vecenv import sb3 as sb3
    from vecenv import tianshou as tianshou
    from vecenv import torchrl as torchrl
else:

    def __getattr__(name: str) -> object:
        """These import heavy packages, so they wait until they are asked for."""
        if name not in ("legacy", "lerobot", "pettingzoo", "ray", "sb3", "tianshou", "torchrl"):
            raise AttributeError(f"module 'vecenv' has no attribute {name!r}")
        return __import__(f"vecenv.{name}", fromlist=["_"])
