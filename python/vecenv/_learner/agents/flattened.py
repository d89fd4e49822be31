"""A game's agents as the rows of a Gymnasium vector env."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from vecenv._common import arguments
from vecenv._learner.agents.actions import is_batch
from vecenv._learner.dlpack import to_host
from vecenv._learner.infos import add_column, info_of, merge_mixed
from vecenv._learner.vector_env import Infos, Step


def _interleave(space: Any, batches: Sequence[Any]) -> Any:
    """One batch from each agent's."""
    if isinstance(space, spaces.Dict):
        return {key: _interleave(own, [b[key] for b in batches]) for key, own in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_interleave(own, [b[i] for b in batches]) for i, own in enumerate(space))
    if isinstance(batches[0], tuple):
        return tuple(item for row in zip(*batches) for item in row)
    stacked = np.stack(batches, axis=1)
    return stacked.reshape(len(stacked) * len(batches), *stacked.shape[2:])


def _interleave_infos(each: Sequence[Infos], num_envs: int) -> Infos:
    merged: Infos = {}
    count, nowhere = len(each), np.zeros(num_envs, bool)
    for key in dict.fromkeys(key for own in each for key in own if f"_{key}" in own):
        mask = _interleave(None, [own.get(f"_{key}", nowhere) for own in each])
        columns = {agent: own[key] for agent, own in enumerate(each) if key in own}
        first = next(iter(columns.values()))
        if all(type(own) is dict for own in columns.values()):
            merged[key] = _interleave_infos([own.get(key, {}) for own in each], num_envs)
        elif all(_are_alike(own, first) for own in columns.values()):
            filler = np.full_like(first, None if first.dtype == object else 0)
            merged[key] = _interleave(None, [own.get(key, filler) for own in each])
        else:
            rows = np.flatnonzero(mask).tolist()
            cells = [(row, _cell(columns[row % count], row // count)) for row in rows]
            merged[key] = merge_mixed(cells, len(mask))
        merged[f"_{key}"] = mask
    return merged


def _are_alike(one: Any, other: Any) -> bool:
    are_arrays = type(one) is not dict and type(other) is not dict
    return are_arrays and (one.dtype, one.shape) == (other.dtype, other.shape)


def _cell(column: Any, row: int) -> Any:
    return info_of(column, row) if isinstance(column, dict) else column[row]


class FlattenedVectorEnv(gymnasium.vector.VectorEnv):  # type: ignore[type-arg,unused-ignore]
    """Row `env * len(possible_agents) + agent` is that agent of that env.

    Gymnasium expects a reset to follow each episode's end, so all rows of an env end together, with
    its game. Until then an absent agent's row has zeros. An agent that left earlier counts as
    terminated at that end. A `Rollout` records each agent's own flags, and skips absent agents.

    | Key of the infos | Value |
    |---|---|
    | `"alive"` | Whether the agent acts at the next step |
    | `"agent_acted"` | After a step, whether its action was used |
    | `"agent_terminated"`, `"agent_truncated"` | After a step, whether that step ended the agent |

    Seeds and a list of options are for each env, not for each row. A `reset_mask` is for each row,
    and must not part an env's agents.

    Attributes:
        parallel_env: The `ParallelVectorEnv`, for its `state()`, `faults` and `stats()`.
    """

    def __init__(self, envs: Any) -> None:
        if envs._envs._device:
            raise ValueError(
                "`flattened` joins batches on the host, so the envs can have no device."
            )
        self.parallel_env = envs
        self._agents = envs.possible_agents
        self.num_envs = envs.num_envs * len(self._agents)
        self.single_observation_space = self._shared("observation", envs.single_observation_space)
        self.single_action_space = self._shared("action", envs.single_action_space)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata, self.render_mode = envs.metadata, envs.render_mode

    def _shared(self, name: str, space_of: Any) -> Any:
        first, *others = self._agents
        for agent in others:
            if space_of(agent) != space_of(first):
                raise ValueError(
                    f"The agents need one {name} space to share a batch, but {first!r} has "
                    f"{space_of(first)} and {agent!r} has {space_of(agent)}. Pad them in the "
                    "factory, or keep a batch for each agent."
                )
        return copy.deepcopy(space_of(first))

    def _rows(self, each: Mapping[Any, Any], space: Any = None) -> Any:
        return _interleave(space, [each[agent] for agent in self._agents])

    def _agents_part(self, space: Any, batch: Any, index: int) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._agents_part(own, batch[key], index) for key, own in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self._agents_part(own, batch[i], index) for i, own in enumerate(space))
        if not is_batch(batch):
            raise TypeError(f"The actions must be a batch of {self.num_envs}, not {batch!r:.80}.")
        if len(batch) != self.num_envs:
            raise ValueError(f"Got {len(batch)} actions for {self.num_envs} rows.")
        return batch[index :: len(self._agents)]

    def _infos(self, infos: Infos) -> Infos:
        count, num_envs = len(self._agents), self.parallel_env.num_envs
        flat = _interleave_infos([infos.get(agent, {}) for agent in self._agents], num_envs)
        for key, column in infos.items():
            if key in self._agents or f"_{key}" not in infos or key == "episode_end":
                continue
            mask = infos[f"_{key}"].repeat(count)
            if key == "alive":
                rows = self._rows(column)
            elif key == "final_info":
                rows = self._infos(column)
            elif key == "final_obs":
                rows = np.full(self.num_envs, None, object)
                for row in np.flatnonzero(mask).tolist():
                    rows[row] = column[row // count][self._agents[row % count]]
            elif type(column) is dict:
                rows = _interleave_infos([column] * count, num_envs)
            else:
                rows = column.repeat(count, axis=0)
            add_column(flat, key, rows, mask)
        return flat

    def _present(self, observations: Any, infos: Infos) -> tuple[Any, Infos]:
        return self._rows(observations, self.single_observation_space), self._infos(infos)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, Infos]:
        """Resets the envs."""
        if isinstance(options, Mapping) and "reset_mask" in options:
            mask = np.frombuffer(arguments.reset_mask(options["reset_mask"], self.num_envs), bool)
            mask = mask.reshape(-1, len(self._agents))
            for env in np.flatnonzero(mask.any(axis=1) != mask.all(axis=1)).tolist():
                raise ValueError(f"The `reset_mask` has only some of the agents of env {env}.")
            options = {**options, "reset_mask": mask[:, 0].copy()}
        return self._present(*self.parallel_env.reset(seed=seed, options=options))

    def step(self, actions: Any) -> Step:
        """Steps every env."""
        actions, space = to_host(actions), self.single_action_space
        each = {own: self._agents_part(space, actions, i) for i, own in enumerate(self._agents)}
        envs = self.parallel_env
        has_acted = self._rows(envs._split(envs._status))
        observations, rewards, terminations, truncations, infos = envs.step(each)
        has_ended = infos["episode_end"].repeat(len(self._agents))
        observations, infos = self._present(observations, infos)
        terminations, truncations = self._rows(terminations), self._rows(truncations)
        own = {"acted": has_acted, "terminated": terminations, "truncated": truncations}
        for name, flags in own.items():
            add_column(infos, f"agent_{name}", flags, np.ones(self.num_envs, bool))
        truncated = has_ended & (truncations | infos.get("fault_truncated", False))
        terminated = has_ended & (terminations | ~truncated)
        return observations, self._rows(rewards), terminated, truncated, infos

    def state_dict(self) -> dict[str, Any]:
        """Saves the envs."""
        state: dict[str, Any] = self.parallel_env._envs._save(None, self._spaces())
        return state

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> tuple[Any, Infos]:
        """Loads the envs, and returns the latest observations and infos."""
        envs = self.parallel_env
        result = envs._envs._load(state, None, strict, self._spaces())[:2]
        return self._present(*envs._present_reset(result, keeps_others=False))

    def _spaces(self) -> list[Any]:
        return [*self.parallel_env._envs._spaces(), self.action_space, self.single_action_space]

    def render(self) -> Any:
        """For each row, its env's frame."""
        return tuple(frame for frame in self.parallel_env.render() for _ in self._agents)

    def close_extras(self, **options: Any) -> None:
        self.parallel_env.close(**options)

    def __del__(self) -> None:
        """Replaces Gymnasium's, which would close envs that are still in use."""
