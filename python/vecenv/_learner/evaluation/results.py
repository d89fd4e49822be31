"""What an evaluation returns, and its statistics."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

import numpy as np

from vecenv._learner.evaluation.episodes import Episode
from vecenv._learner.evaluation.json_values import readable

# An episode's "outcome" is its result without the seed and the options.
Result = dict[str, Any]


def score(returns: Any, length: int, terminated: bool, info: dict[str, Any]) -> Result:
    total = float(returns.sum())
    outcome = {"return": total, "length": length, "terminated": terminated, "info": readable(info)}
    if returns.ndim:
        outcome["returns"] = returns.tolist()
    # Every NaN from the parser is one object, so this equals the result that a file gives back.
    return dict(json.loads(json.dumps(outcome)))


def failure(error: str) -> Result:
    return {"return": None, "length": None, "terminated": None, "info": {}, "error": error}


def result_of(episode: Episode, outcome: Result) -> Result:
    return {"seed": episode.seed, "options": episode.options, **outcome}


def _t_quantile(confidence: float, degrees: int) -> float:
    """Two-sided, of Student's t. With t = sqrt(degrees) tan(a), the density of the angle a is
    proportional to cos(a) ** (degrees - 1), which is integrated here."""
    angles = np.linspace(0, min(math.pi / 2, 12 / math.sqrt(degrees)), 20_001)
    density = np.cos((angles[:-1] + angles[1:]) / 2) ** (degrees - 1)
    mass = np.concatenate([[0], np.cumsum(density)])
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], mass, angles))


@dataclasses.dataclass(frozen=True)
class Summary:
    """The statistics of an evaluation's returns. `str` gives them in one line.

    Episodes that failed are left out of them. A figure that needs more episodes is NaN.

    Attributes:
        scored: How many episodes have a score.
        failed: The places in `episodes` of those that have none.
        mean: The mean return.
        std: The returns' sample standard deviation.
        interval: The bounds of the mean's confidence interval, from Student's t.
        confidence: That interval's level.
    """

    scored: int
    failed: tuple[int, ...]
    mean: float
    std: float
    interval: tuple[float, float]
    confidence: float

    def __str__(self) -> str:
        text = "no episode has a score"
        if self.scored:
            text = f"mean return {self.mean:.6g} over {self.scored:,} episode"
        if self.scored > 1:
            low, high = self.interval
            text += f"s, {100 * self.confidence:g}% confidence interval {low:.6g} to {high:.6g}"
        if self.failed:
            named = ", ".join(map(str, self.failed[:5])) + ", ..." * (len(self.failed) > 5)
            text += f"; {len(self.failed):,} FAILED and left out (episode {named})"
        return text


class Results(list[Result]):
    """A list with a dict for each episode, in the order of `episodes`.

    | Key | Value |
    |---|---|
    | "seed", "options" | As you gave them |
    | "return", "length" | The sum of the rewards, and the number of steps |
    | "returns" | Only for rewards with a shape: a list with each entry's sum. "return" adds them. |
    | "terminated" | False if the episode was truncated, or reached `max_steps` |
    | "info" | The last step's, as JSON holds it: arrays are lists, and odd objects their repr |
    | "video" | The path of its video, if it was recorded |
    | "error" | Only if it failed: its last error. Return, length and "terminated" are then None. |
    """

    def summary(self, confidence: float = 0.95) -> Summary:
        """The mean return, its confidence interval, and the episodes that failed."""
        if not 0 < confidence < 1:
            raise ValueError(f"`confidence` must be between 0 and 1, not {confidence!r}.")
        returns = np.array([own["return"] for own in self if "error" not in own])
        failed = tuple(index for index, own in enumerate(self) if "error" in own)
        count = len(returns)
        with np.errstate(all="ignore"):
            mean = float(returns.mean()) if count else math.nan
            std = float(returns.std(ddof=1)) if count > 1 else math.nan
        margin = _t_quantile(confidence, count - 1) * std / math.sqrt(count) if count > 1 else std
        return Summary(count, failed, mean, std, (mean - margin, mean + margin), confidence)
