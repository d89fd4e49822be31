"""How a game of several agents crosses the pool, between _worker/agent_adapters.py and
_learner/agents.

One env of the pool is a whole game, which ends when its last agent is gone. Spaces are keyed by
each agent's `str`. Arrays over the agents follow the sorted order of those keys, which is the same
in every env however it lists them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv._common.spaces import LEAF_TYPES

# A key of the metadata: the API's name, and the possible agents.
AGENTS = "vecenv.agents"
# A key of each info. Parallel: whether each agent is alive. AEC: the three numbers of a turn.
STATUS = "vecenv.status"
TURN_AGENT, TURN_IS_ALIVE, TURN_GOES_ON = range(3)


def is_array_space(space: Any) -> bool:
    return isinstance(space, LEAF_TYPES)


def blank(space: Any) -> Any:
    """What stands for an absent agent's observation or action."""
    if isinstance(space, spaces.Dict):
        return {key: blank(part) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(blank, space.spaces))
    return np.zeros(space.shape, space.dtype) if is_array_space(space) else None


def places_of(agents: Sequence[Any]) -> dict[Any, int]:
    """Each agent's place in those arrays, in the order given."""
    places = {agent: place for place, agent in enumerate(sorted(agents, key=str))}
    return {agent: places[agent] for agent in agents}
