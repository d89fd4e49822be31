"""Games for several agents, and plain loops that give what a vector env of them must."""

from typing import ClassVar

import numpy as np
import pettingzoo
from gymnasium import spaces
from mpe2 import simple_spread_v4, simple_tag_v4

from support.comparisons import assert_identical


def tag():
    """Its agents' observations differ in size."""
    return simple_tag_v4.parallel_env(max_cycles=7)


def spread():
    return simple_spread_v4.parallel_env(max_cycles=7)


def zombies():
    """Its agents die one by one."""
    return pettingzoo.make("parallel", "butterfly/knights_archers_zombies-v11", spawn_delay=2)


class Relay:
    """Agent i is there from step 2i for three steps. Its ids are not strings, and it lists an agent
    for one step too long."""

    metadata: ClassVar = {"name": "relay"}
    render_mode = None

    def __init__(self, agents=(2, 10, 1)):
        self.possible_agents = list(agents)
        self.steps = 0

    def observation_space(self, agent):
        return spaces.Box(0, 1000, (2,), np.int64)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def _present(self, first, last):
        ranks = enumerate(sorted(self.possible_agents))
        return [agent for rank, agent in ranks if first <= self.time - 2 * rank <= last]

    def _observe(self):
        self.agents = self._present(0, 3)
        observations = {agent: np.array([agent, self.level]) for agent in self.agents}
        infos = {agent: {"action_mask": np.int8([1, 1, self.time % 2])} for agent in self.agents}
        return observations, infos

    def reset(self, seed=None, options=None):
        self.level = seed if seed is not None else getattr(self, "level", 0) + 1
        self.time = 0
        return self._observe()

    def step(self, actions):
        assert sorted(actions) == self._present(0, 2)
        self.time, self.steps = self.time + 1, self.steps + 1
        observations, infos = self._observe()
        rewards = {agent: int(action) + self.level / 8 for agent, action in actions.items()}
        terminations = {agent: agent in self._present(3, 3) for agent in self.agents}
        return observations, rewards, terminations, dict.fromkeys(self.agents, False), infos

    def state(self):
        return {"time": np.array([self.time, self.level])}

    def close(self):
        pass


class Cards(pettingzoo.AECEnv):
    """Three moves that are words, with hands of any size and two objectives."""

    metadata: ClassVar = {"name": "cards"}
    possible_agents = (0, 1)

    def observation_space(self, agent):
        return spaces.Sequence(spaces.Discrete(9), stack=True)

    def action_space(self, agent):
        return spaces.Dict(word=spaces.Text(5), bid=spaces.Discrete(3))

    def observe(self, agent):
        return np.arange(3 - len(self.words) + agent)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.words = [0, 1], 0, []
        self.rewards = {agent: np.zeros(2) for agent in self.agents}
        self._cumulative_rewards = {agent: np.zeros(2) for agent in self.agents}
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in range(2))
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.words.append(action["word"])
        self._cumulative_rewards = {mover: np.zeros(2), 1 - mover: np.array([action["bid"], -3])}
        self.terminations = dict.fromkeys(self.agents, len(self.words) == 3)
        self.agent_selection = 1 - mover


def row_of(batch, row):
    if isinstance(batch, dict):
        return {key: row_of(part, row) for key, part in batch.items() if str(key)[0] != "_"}
    return batch[row]


def assert_row(batch, row, expected):
    """With None, that row must be zeros."""
    if isinstance(batch, dict):
        for key, part in row_of(batch, row).items() if expected is None else expected.items():
            assert_row(batch[key], row, None if expected is None else part)
    elif expected is None:
        assert not np.any(batch[row])
    else:
        assert_identical(np.asarray(batch[row]), np.asarray(expected, batch.dtype))


class PlainLoop:
    """Steps its own copy of each of a ParallelVectorEnv's games, and compares every result."""

    def __init__(self, envs, factory):
        self.envs = envs
        self.games = [factory() for _ in range(envs.num_envs)]
        self.alive = [[] for _ in self.games]
        self.mode = envs.metadata["autoreset_mode"].value
        self.ends = self.early_deaths = 0
        for index, agent in enumerate(envs.possible_agents):
            envs.action_space(agent).seed(index)

    def _reset_game(self, row, seed=None):
        result = self.games[row].reset(seed=seed)
        self.alive[row] = list(self.games[row].agents)
        return result

    def _check(self, row, observations, infos, expected):
        for agent in self.envs.possible_agents:
            assert_row(observations[agent], row, expected[0].get(agent))
            assert_row(infos[agent], row, expected[1].get(agent, {}))
            assert infos["alive"][agent][row] == (agent in self.alive[row])

    def reset(self, seed):
        result = self.envs.reset(seed=seed)
        for row in range(len(self.games)):
            self._check(row, *result, self._reset_game(row, seed + row))

    def _step_game(self, row, actions):
        game = self.games[row]
        if not self.alive[row]:
            observations, infos = self._reset_game(row)
            return observations, {}, {}, {}, infos
        step = game.step({agent: actions[agent][row] for agent in self.alive[row]})
        self.alive[row] = [own for own in game.agents if not (step[2][own] or step[3][own])]
        self.early_deaths += any(step[2].values()) and bool(self.alive[row])
        return step

    def step(self, count=1):
        envs = self.envs
        for _ in range(count):
            actions = {agent: envs.action_space(agent).sample() for agent in envs.possible_agents}
            observations, *outcomes, infos = envs.step(actions)
            for row in range(len(self.games)):
                seen, *expected, told = self._step_game(row, actions)
                for got, own in zip(outcomes, expected):
                    for agent in envs.possible_agents:
                        assert_row(got[agent], row, own.get(agent))
                assert infos["episode_end"][row] == (not self.alive[row])
                if not self.alive[row] and self.mode == "SameStep":
                    for agent in seen:
                        assert np.allclose(infos["final_obs"][row][agent], seen[agent])
                    seen, told = self._reset_game(row)
                self._check(row, observations, infos, (seen, told))
            self.ends += infos["episode_end"].sum()
            assert "vecenv." not in repr(infos)
            if self.mode == "Disabled" and infos["episode_end"].any():
                self._reset_ended(infos["episode_end"])

    def _reset_ended(self, mask):
        result = self.envs.reset(options={"reset_mask": mask})
        for row in np.flatnonzero(mask):
            self._check(row, *result, self._reset_game(row))
        for agent, is_alive in result[1]["alive"].items():
            assert is_alive.tolist() == [agent in own for own in self.alive]
