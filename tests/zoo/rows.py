"""The zoo: each env, and what is expected of it."""

from dataclasses import dataclass
from typing import Callable

import factories
from factories import registered


@dataclass(frozen=True)
class Row:
    name: str
    # Whose virtual environment has its package: light.txt's or heavy.txt's.
    part: str
    factory: Callable
    episode_steps: int = 20
    # Whether every fault must be exact. These runs are short enough to be repeated from their first
    # command, so that holds for an env that cannot be forked, too.
    exact: bool = True
    films: bool = False


ROWS = [
    # Long enough to touch the ground: Box2D's contacts are state that Python cannot see.
    Row("BipedalWalker", "light", registered("BipedalWalker-v3"), 100),
    Row("LunarLander", "light", registered("LunarLander-v3"), 120),
    Row("CarRacing", "light", registered("CarRacing-v3"), 12),
    Row("TextArena", "light", factories.TextGame),
    Row("Push-T", "light", factories.filmed_pusht, films=True),
    Row("dm_control", "heavy", factories.dm_control),
    Row("panda-gym", "heavy", factories.panda),
    Row("Fetch", "heavy", factories.fetch),
    Row("Meta-World", "heavy", factories.meta_world),
    Row("robosuite", "heavy", factories.robosuite, 10),
    Row("ViZDoom", "heavy", registered("vizdoom.gymnasium_wrapper:VizdoomBasic-v1", frame_skip=4)),
    Row("OSMesa", "heavy", factories.rendered_mujoco, 10),
    Row("JAX", "heavy", factories.jax_cartpole),
]
