"""Gives Gymnasium's API to PettingZoo's envs, in the form that _common/agents.py describes."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from vecenv._common.agents import AGENTS, STATUS, blank, places_of
from vecenv._common.coerce import coerce
from vecenv._common.outcomes import SHAPED
from vecenv._worker.checkpoint.attributes import layers_of

_FLOAT = np.dtype(np.float64)
_RESET_FIRST = "Call `reset` before the first `step`."


def _require_observation(agent: Any, observation: Any) -> None:
    if observation is None:
        raise ValueError(f"The env gave no observation for its live agent {agent!r}.")


class AgentAdapter:
    api: str

    def __init__(self, env: Any) -> None:
        self.env = env
        agents = list(getattr(env, "possible_agents", ()))
        keys = [str(agent) for agent in agents]
        if not keys or len(set(keys)) < len(keys):
            raise ValueError(
                "A PettingZoo env must list each agent that can appear in `possible_agents`, once "
                f"and under a name of its own, but it has {agents}."
            )
        self._keys = dict(zip(agents, keys))
        self._places = places_of(agents)
        self.observation_space = self._each_agents(env.observation_space)
        self.action_space = self._each_agents(env.action_space)
        self.render_mode = getattr(env, "render_mode", None)
        self.metadata = {**getattr(env, "metadata", {}), AGENTS: [self.api, agents]}

    def _each_agents(self, space_of: Any) -> Any:
        return spaces.Dict([(key, space_of(agent)) for agent, key in self._keys.items()])

    @property
    def agent_keys(self) -> list[str]:
        return list(self._keys.values())

    def _place_of(self, agent: Any) -> int:
        if agent not in self._places:
            raise ValueError(f"The agent {agent!r} is not among the env's `possible_agents`.")
        return self._places[agent]

    def _with_blanks(self, observations: Mapping[Any, Any]) -> dict[str, Any]:
        return {
            key: own
            if (own := observations.get(agent)) is not None
            else blank(self.observation_space[key])
            for agent, key in self._keys.items()
        }

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def _owner_of(self, name: str) -> Any:
        """Only some of PettingZoo's wrappers hand on what they lack, and none hands on a write."""
        for layer in layers_of(self.env):
            if inspect.getattr_static(layer, name, self) is not self:
                return layer
        return self.env

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self._owner_of(name), name)

    def set_wrapper_attr(self, name: str, value: Any) -> None:
        setattr(self._owner_of(name), name, value)

    def close(self) -> None:
        self.env.close()


class ParallelAdapter(AgentAdapter):
    api = "parallel"
    vecenv_complete = True
    _alive: list[Any] | None = None

    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, dict[Any, Any]]:
        result = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise ValueError("A parallel env's reset must return (observations, infos).")
        return self._observe(list(self.env.agents), *result)

    def _observe(
        self, alive: list[Any], observations: Any, infos: Any, first: Any = ()
    ) -> tuple[Any, dict[Any, Any]]:
        self._alive = alive
        status = np.zeros(len(self._places), bool)
        for agent in alive:
            status[self._place_of(agent)] = True
            _require_observation(agent, observations.get(agent))
        info = dict(first)
        info[STATUS] = status
        for key, own in infos.items():
            if type(own) is not dict or own:
                info[key] = own
        return self._with_blanks(observations), info

    def _flags(self, flags: Mapping[Any, Any]) -> Any:
        column = np.zeros(len(self._places), bool)
        for agent, flag in flags.items():
            if flag:
                column[self._place_of(agent)] = True
        return column

    def _rewards(self, rewards: Mapping[Any, Any]) -> Any:
        first = next(iter(rewards.values()))
        shape = () if isinstance(first, (float, int)) or np.size(first) == 1 else np.shape(first)
        column = np.zeros((len(self._places), *shape))
        for agent, reward in rewards.items():
            if shape or not isinstance(reward, (float, int)):
                reward = coerce(reward, _FLOAT, shape, f"the reward of {agent!r}")
            column[self._place_of(agent)] = reward
        return column

    def step(self, actions: Mapping[str, Any]) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        if self._alive is None:
            raise gymnasium.error.ResetNeeded(_RESET_FIRST)
        if not self._alive:
            return self._with_blanks({}), 0.0, True, False, {}
        keys = self._keys
        result = self.env.step({agent: actions[keys[agent]] for agent in self._alive})
        observations, rewards, terminations, truncations, infos = result
        terminated, truncated = self._flags(terminations), self._flags(truncations)
        shaped = {"terminated": terminated, "truncated": truncated}
        if rewards:
            shaped["reward"] = self._rewards(rewards)
        # Not every env drops an agent in the step that ends it.
        alive = [
            agent
            for agent in self.env.agents
            if not (terminations.get(agent) or truncations.get(agent))
        ]
        observation, info = self._observe(alive, observations, infos, {SHAPED: shaped})
        total = float(shaped["reward"].sum()) if rewards else 0.0
        is_cut = not alive and bool(truncated.any())
        return observation, total, not alive and not is_cut, is_cut, info


def shared_space(each: spaces.Dict) -> Any:
    """The space of every agent, or None if they differ."""
    first, *others = each.spaces.values()
    return first if all(own == first for own in others) else None


class AECAdapter(AgentAdapter):
    """A row is what `last()` gives. An agent that is done still has one, with its last reward."""

    api = "AEC"
    vecenv_complete = True
    _is_over: bool | None = None

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        observation, action = shared_space(self.observation_space), shared_space(self.action_space)
        self._shares_observations, self._shares_actions = (
            observation is not None,
            action is not None,
        )
        self.observation_space = self.observation_space if observation is None else observation
        self.action_space = self.action_space if action is None else action
        self.metadata[AGENTS] += [self._shares_observations, self._shares_actions]

    def reset(self, seed: Any = None, options: Any = None) -> tuple[Any, dict[Any, Any]]:
        self._is_over = False
        self.env.reset(seed=seed, options=options)
        observation, *_, info = self._take_turn(may_end=False)
        del info[SHAPED]
        return observation, info

    def _as_row(self, agent: Any, observation: Any) -> Any:
        if not self._shares_observations:
            return self._with_blanks({agent: observation})
        return blank(self.observation_space) if observation is None else observation

    def _take_turn(self, may_end: bool) -> tuple[Any, Any, bool, bool, dict[Any, Any]]:
        env = self.env
        agent = env.agent_selection
        place = self._place_of(agent)
        observation, reward, terminated, truncated, own = env.last()
        flags = np.zeros((2, len(self._places)), bool)
        flags[:, place] = terminated, truncated
        is_alive = not (terminated or truncated)
        if is_alive:
            _require_observation(agent, observation)
        elif may_end and len(env.agents) == 1:
            # No row would follow this agent's empty move.
            env.step(None)
            self._is_over = not env.agents
        status = np.array([place, is_alive, not self._is_over])
        info = {SHAPED: {"terminated": flags[0], "truncated": flags[1]}, STATUS: status, **own}
        ends = (bool(terminated), not terminated) if self._is_over else (False, False)
        return self._as_row(agent, observation), reward, *ends, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[Any, Any]]:
        env = self.env
        if self._is_over is None:
            raise gymnasium.error.ResetNeeded(_RESET_FIRST)
        if not self._is_over:
            agent = env.agent_selection
            if env.terminations[agent] or env.truncations[agent]:
                action = None
            elif not self._shares_actions:
                action = action[self._keys[agent]]
            env.step(action)
            self._is_over = not env.agents
        if self._is_over:
            return self._as_row(None, None), 0.0, True, False, {}
        return self._take_turn(may_end=True)


def adapted(made: Any) -> Any:
    """In PettingZoo's envs alone, the spaces are functions of an agent."""
    if not callable(getattr(made, "observation_space", None)):
        return made
    return (AECAdapter if hasattr(type(made), "last") else ParallelAdapter)(made)


def require_same_agents(env: int, made: Any, first_envs: list[str]) -> None:
    own = made.agent_keys if isinstance(made, AgentAdapter) else []
    for agent in sorted(set(own).symmetric_difference(first_envs)):
        has, lacks = (env, 0) if agent in own else (0, env)
        raise ValueError(
            f"Env {has} has the agent {agent!r}, but env {lacks} does not. All envs must have the "
            "same `possible_agents`."
        )
