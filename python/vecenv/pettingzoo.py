"""Vector envs for PettingZoo's two APIs. They do not import PettingZoo."""

from vecenv._learner.agents.flattened import FlattenedVectorEnv
from vecenv._learner.agents.parallel import ParallelVectorEnv
from vecenv._learner.agents.turns import AECVectorEnv

__all__ = ["AECVectorEnv", "FlattenedVectorEnv", "ParallelVectorEnv"]

for _name in __all__:
    globals()[_name].__module__ = __name__
