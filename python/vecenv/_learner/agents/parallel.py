"""Games in which all agents act at once."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import Space

from vecenv._common.agents import STATUS
from vecenv._learner.agents.actions import batch_for_each
from vecenv._learner.agents.base import AgentVectorEnv
from vecenv._learner.agents.flattened import FlattenedVectorEnv
from vecenv._learner.infos import add_column
from vecenv._learner.vector_env import Infos, Step


class ParallelVectorEnv(AgentVectorEnv):
    """Steps envs that have PettingZoo's parallel API.

    Actions, observations, rewards and flags are dicts, with a batch of `num_envs` for each of
    `possible_agents`. Where an agent is absent, its action is ignored and its results are zeros.
    The step that ends an agent still has its last observation and reward. An env is reset when all
    of its agents are gone.

    | Key of the infos | Value |
    |---|---|
    | `"alive"` | For each agent, the envs in which it acts at the next step |
    | `"episode_end"` | After a step, the envs whose game it ended |
    | an agent | That agent's own infos, batched |
    | `"fault"`, `"fault_truncated"` | By env. A fault truncates every agent that was alive. |
    | `"final_obs"` | With same-step autoreset: for each env that ended, a dict by agent |
    | `"final_info"` | With same-step autoreset: for each agent, its last infos, batched |

    Args:
        env_fns: Factories, or a `RemoteVectorEnv` whose servers run such envs.
        **options: Those of `vecenv.AsyncVectorEnv`.

    Attributes:
        possible_agents: As env 0 lists them. All envs must have the same, with the same spaces.
    """

    _API = "parallel"

    def _set_up(self, *details: Any) -> None:
        self._status = np.zeros((self.num_envs, len(self._places)), bool)
        self._envs._outcomes.shapes.setdefault("reward", (len(self._places),))
        self._action_spaces = {agent: self.single_action_space(agent) for agent in self._places}

    def observation_space(self, agent: Any) -> Space[Any]:
        """That of the agent's batch."""
        return self._space_of(agent, self._envs.observation_space)

    def action_space(self, agent: Any) -> Space[Any]:
        """That of the agent's batch."""
        return self._space_of(agent, self._envs.action_space)

    def single_observation_space(self, agent: Any) -> Space[Any]:
        """The agent's, in one env."""
        return self._space_of(agent, self._envs.single_observation_space)

    def single_action_space(self, agent: Any) -> Space[Any]:
        """The agent's, in one env."""
        return self._space_of(agent, self._envs.single_action_space)

    def flattened(self) -> FlattenedVectorEnv:
        """These envs as a Gymnasium vector env with a row for each agent of each, for one policy.

        Raises:
            ValueError: The agents' spaces differ.
        """
        return FlattenedVectorEnv(self)

    def _split(self, rows: Any) -> dict[Any, Any]:
        columns = rows.swapaxes(0, 1).copy()
        return {agent: columns[place] for agent, place in self._places.items()}

    def _checked(self, actions: Any, envs: Any) -> Any:
        return batch_for_each(self._action_spaces, actions, self._split(self._status[envs]), envs)

    def _status_of_cut(self, before: Any) -> Any:
        return np.zeros_like(before)

    def _outcomes(self, step: Step, before: Any) -> tuple[Any, Any, Any]:
        _, rewards, terminated, truncated, infos = step
        # The pool's flags for a row that no env wrote hold for all agents, the absent too.
        has_status = infos.get(f"_{STATUS}", np.zeros(len(before), bool))
        is_unwritten = ~has_status | infos.get("fault_truncated", False)
        if is_unwritten.any():
            terminated[is_unwritten] = False
            truncated[is_unwritten] &= before[is_unwritten]
        has_ended = ~infos[STATUS].any(axis=1) if STATUS in infos else ~has_status
        if "_final_obs" in infos:
            has_ended = infos["_final_obs"].copy()
            self._present_finals(infos)
        add_column(infos, "episode_end", has_ended, np.ones(len(before), bool))
        return self._split(rewards), self._split(terminated), self._split(truncated)

    def _present_finals(self, infos: Infos) -> None:
        for key in (STATUS, f"_{STATUS}"):
            infos["final_info"].pop(key, None)
        for row in np.flatnonzero(infos["_final_obs"]).tolist():
            infos["final_obs"][row] = self._by_agent(infos["final_obs"][row])

    def _present(self, observations: Any, infos: Infos, status: Any) -> Any:
        add_column(infos, "alive", self._split(status), np.ones(len(status), bool))
        for agent in self._places:
            if agent not in infos:
                infos[agent], infos[f"_{agent}"] = {}, np.zeros(len(status), bool)
        return self._by_agent(observations)
