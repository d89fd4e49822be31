"""Learns tic-tac-toe by self-play with a table of action values, and then meets a random player.

pip install pettingzoo pygame-ce
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import numpy as np
import pettingzoo  # type: ignore[import-untyped,unused-ignore]

from vecenv.pettingzoo import AECVectorEnv

# A board is seen from the side that is to move, so both sides share the table.
values: dict[bytes, Any] = collections.defaultdict(lambda: np.zeros(9))
random = np.random.default_rng(0)


def choose(board: bytes, legal: Any, exploration: float) -> int:
    scores = random.random(9) if random.random() < exploration else values[board]
    return int(np.where(legal, scores, -np.inf).argmax())


def play(envs: AECVectorEnv, steps: int, explorations: tuple[float, float], rate: float) -> Any:
    """Returns the first player's results."""
    observations, infos = envs.reset(seed=0)
    rewards, results = np.zeros(envs.num_envs), []
    last_moves: dict[tuple[int, int], tuple[bytes, int]] = {}
    for _ in range(steps):
        actions = np.zeros(envs.num_envs, int)
        for env, (agent, is_alive) in enumerate(zip(infos["agent"], infos["alive"])):
            board, legal = (observations[key][env] for key in ("observation", "action_mask"))
            board = board.tobytes()
            # A row's reward answers the same agent's last move.
            if (env, agent) in last_moves:
                before, move = last_moves.pop((env, agent))
                ahead = values[board][legal == 1].max() if is_alive else 0
                values[before][move] += rate * (rewards[env] + ahead - values[before][move])
            if is_alive:
                actions[env] = choose(board, legal, explorations[agent])
                last_moves[env, agent] = board, actions[env]
            elif agent == 0:
                results.append(rewards[env])
        observations, rewards, _, _, infos = envs.step(actions)
    return np.array(results)


def main() -> None:
    factory = functools.partial(pettingzoo.make, "aec", "classic/tictactoe-v3")
    with AECVectorEnv([factory] * 32, num_workers="auto") as envs:
        before = play(envs, 100, (1, 1), rate=0)
        play(envs, 1500, (0.3, 0.3), rate=0.5)
        after = play(envs, 100, (0, 1), rate=0)
    for name, results in (("At random", before), ("After self-play", after)):
        print(f"{name}: won {np.mean(results > 0):.0%} and lost {np.mean(results < 0):.0%}")


if __name__ == "__main__":
    main()
