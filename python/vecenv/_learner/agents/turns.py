"""Games in which agents take turns."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space

from vecenv._common.agents import STATUS, TURN_AGENT, TURN_GOES_ON, TURN_IS_ALIVE
from vecenv._common.arguments import AutoresetMode
from vecenv._learner.agents.actions import batch_for_each, shared_batch
from vecenv._learner.agents.base import AgentVectorEnv
from vecenv._learner.infos import add_column
from vecenv._learner.vector_env import Infos, Step


class AECVectorEnv(AgentVectorEnv):
    """Steps envs that have PettingZoo's AEC API. Each row is the agent that is to move.

    A row holds what the env's `last()` gives: that agent's observation, the reward that it has
    gathered since its own last move, its flags and its info. As in `agent_iter`, an agent that is
    done has one more row, whose action is ignored. The step after the last such row resets the env.

    If all agents have one observation space, the observations are one batch. Otherwise they are a
    dict with a batch for each agent, which has zeros in the other agents' rows. The same goes for
    actions.

    | Key of the infos | Value |
    |---|---|
    | `"agent"` | Each row's agent, as an index into `possible_agents` |
    | `"alive"` | Whether its action will be used |
    | `"episode_end"` | After a step, whether the row is its game's last |
    | `"fault_truncated"` | The game was cut short at this row, and its other agents get none. |

    Args:
        env_fns: Factories, or a `RemoteVectorEnv` whose servers run such envs.
        **options: Those of `vecenv.AsyncVectorEnv`, but for same-step autoreset.

    Attributes:
        possible_agents: As env 0 lists them. All envs must have the same, with the same spaces.
    """

    _API = "AEC"

    def _set_up(self, *details: Any) -> None:
        if self._envs.autoreset_mode == AutoresetMode.SAME_STEP:
            raise ValueError(
                "Same-step autoreset would put one agent's reward in another's row. Use "
                '"NextStep" or "Disabled".'
            )
        self._shares_observations, self._shares_actions = details
        self._status = np.zeros((self.num_envs, 3), np.int64)
        self._indices = np.argsort(list(self._places.values()))
        self._action_spaces = {agent: self.single_action_space(agent) for agent in self._places}

    def observation_space(self, agent: Any) -> Space[Any]:
        """That of a batch of the agent's."""
        return self._space_of(agent, self._envs.observation_space, self._shares_observations)

    def action_space(self, agent: Any) -> Space[Any]:
        """That of a batch of the agent's."""
        return self._space_of(agent, self._envs.action_space, self._shares_actions)

    def single_observation_space(self, agent: Any) -> Space[Any]:
        """The agent's, in one env."""
        return self._space_of(agent, self._envs.single_observation_space, self._shares_observations)

    def single_action_space(self, agent: Any) -> Space[Any]:
        """The agent's, in one env."""
        return self._space_of(agent, self._envs.single_action_space, self._shares_actions)

    def _checked(self, actions: Any, envs: Any) -> Any:
        places = self._status[envs, TURN_AGENT]
        is_alive = self._status[envs, TURN_IS_ALIVE] != 0
        if not self._shares_actions:
            needed = {agent: is_alive & (places == own) for agent, own in self._places.items()}
            return batch_for_each(self._action_spaces, actions, needed, envs)
        return shared_batch(
            self._envs.single_action_space,
            actions,
            is_alive,
            envs,
            lambda row: self.possible_agents[self._indices[places[row]]],
        )

    def _status_of_cut(self, before: Any) -> Any:
        before[:, [TURN_IS_ALIVE, TURN_GOES_ON]] = 0
        return before

    def _outcomes(self, step: Step, before: Any) -> tuple[Any, Any, Any]:
        _, rewards, terminated, truncated, infos = step
        everywhere = np.ones(len(before), bool)
        has_ended = infos[STATUS][:, TURN_GOES_ON] == 0 if STATUS in infos else everywhere.copy()
        add_column(infos, "episode_end", has_ended, everywhere)
        return rewards, terminated.any(axis=1), truncated.any(axis=1)

    def _present(self, observations: Any, infos: Infos, status: Any) -> Any:
        add_column(infos, "agent", self._indices[status[:, TURN_AGENT]], np.ones(len(status), bool))
        add_column(infos, "alive", status[:, TURN_IS_ALIVE] != 0, np.ones(len(status), bool))
        return observations if self._shares_observations else self._by_agent(observations)
