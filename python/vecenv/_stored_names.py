"""The private names that the pickles in crash records hold. Later releases must open those records,
so pickle is told that these live here, wherever their code moves. Never rename or remove one."""

from vecenv._common.api_adapters import EvaluatedOldGymEnv, OldGymEnv, StableBaselinesEnv
from vecenv._common.pickling import find_original
from vecenv._learner.make import make_one

__all__ = ["EvaluatedOldGymEnv", "OldGymEnv", "StableBaselinesEnv", "find_original", "make_one"]

for _name in __all__:
    globals()[_name].__module__ = __name__
