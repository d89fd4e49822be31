"""A worker's first-use set-up, which the supervisor runs once, before it forks.

Left to the workers, each would fill the same caches and tables in pages of its own: 0.3 MiB for
Gymnasium and NumPy, and 0.5 MiB more for MuJoCo. None of the user's code runs here.
"""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from vecenv._common.pickling import pack_traits
from vecenv._common.plan import Plan
from vecenv._worker import global_generators
from vecenv._worker.acceleration import mujoco_envs, releases
from vecenv._worker.checkpoint.checkpoints import Checkpoints

# Python specializes a function, by writing to it, only after several calls.
_REPEATS = 10


class _StandIn(gymnasium.Env[Any, Any]):
    def __init__(self, **kwargs: Any) -> None:
        bound = np.ones(2, np.float32)
        self.observation_space = gymnasium.spaces.Box(-bound, bound)
        self.action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self.np_random.uniform(size=2).astype(np.float32), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return np.zeros(2, np.float32), float(action in self.action_space), False, False, {}


def warm_up_generators(plan: Plan) -> None:
    if plan.method == "fork":
        global_generators.mark_unseeded()
    if plan.method != "spawn":
        global_generators.regions()


def warm_up_libraries() -> None:
    # It only saves memory, so nothing that goes wrong here may stop the pool.
    with contextlib.suppress(Exception):
        for seed in range(_REPEATS):
            env = gymnasium.make(EnvSpec("StandIn-v0", _StandIn, max_episode_steps=2))
            pack_traits({"spaces": (env.observation_space, env.action_space)})
            checkpoints = Checkpoints(env, pickles=True)
            env.reset(seed=seed)
            env.step(np.int64(0))
            checkpoints.save()
        releases.require_known()
    with contextlib.suppress(Exception):
        if mujoco := sys.modules.get("mujoco"):
            env = _StandIn()
            model = mujoco.MjModel.from_xml_string("<mujoco/>")
            vars(env).update(model=model, data=mujoco.MjData(model))
            Checkpoints(env, pickles=True).save()
            releases.release_of(mujoco)
            mujoco_envs.timer_pointer()
