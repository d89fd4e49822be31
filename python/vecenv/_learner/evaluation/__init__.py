"""Scores a policy on a list of episodes. `runner.py` has the loop."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from vecenv._common import arguments
from vecenv._learner.evaluation.episodes import read_episodes
from vecenv._learner.evaluation.results import Result, Results, result_of
from vecenv._learner.evaluation.results_file import ResultsFile
from vecenv._learner.evaluation.runner import Policy, Runner, check_envs
from vecenv._learner.evaluation.video import Videos
from vecenv._learner.progress import progress_bar
from vecenv._learner.vector_env import AsyncVectorEnv

_log = logging.getLogger("vecenv")


def evaluate(
    envs: AsyncVectorEnv,
    policy: Policy,
    episodes: Iterable[int | Mapping[str, Any]],
    results: str | os.PathLike[str] | None = None,
    max_steps: int | None = None,
    *,
    videos: Iterable[int] = (),
    video_dir: str | os.PathLike[str] = "videos",
    progress: bool = True,
) -> Results:
    """Scores a policy on each of the episodes exactly once. A free env takes the next at once.

    Any env may get any episode, so the envs must be alike, and an episode must follow from its seed
    and options. The autoreset mode and `on_fault` make no difference. Reset the envs before you
    step them again.

    An episode is run again from its seed if its env raises, or if a fault cuts it short or is not
    exact. It fails, and has no score, at its third exception, crash, timeout or OOM, or its tenth
    fault of any kind. Such deaths do not count towards `max_restarts`. Episodes that share a worker
    are run apart before one of them is blamed. An exception or a raised fault also makes the other
    episodes that were under way start again, which is not held against them.

    Args:
        envs: An `AsyncVectorEnv` or a `RemoteVectorEnv`, with no vector wrapper. Its `device` may
            be a `torch.device`, but not "cuda".
        policy: Takes observations and infos, and returns actions, with a row for each env in
            `infos["env_id"]`. `infos["episode_index"]` is the row's place in `episodes`, and
            `infos["episode_start"]` is true after each reset, also when an episode starts again.
        episodes: Seeds, or dicts with "seed" and, if `reset` needs them, "options".
        results: A file of JSON lines, to which each result is appended as it comes. Episodes that
            have a score there are not run again; those that failed are.
        max_steps: Ends an episode after so many steps, with "terminated" false.
        videos: The places in `episodes` of those to record. This needs `render_mode="rgb_array"`
            and the package imageio-ffmpeg.
        video_dir: The folder for the videos. No file in it is overwritten.
        progress: Whether to show a progress bar, if stderr is a terminal.

    Raises:
        ValueError: The file is of other episodes or another `max_steps`, has a newer format, or
            cannot be read. It is left as it was.
        BlockingIOError: Another evaluation is writing to the file.
        VecEnvError: A replacement lacks what an earlier `envs.call` may have set up, or the pool
            cannot go on.
    """
    check_envs(envs)
    if not callable(policy):
        raise TypeError(f"`policy` must be a function of observations and infos, not {policy!r}.")
    if max_steps is not None:
        max_steps = arguments.count("max_steps", max_steps, 1)
    listed = read_episodes(episodes)
    with contextlib.ExitStack() as stack:
        recorder = stack.enter_context(contextlib.closing(Videos(envs, listed, videos, video_dir)))
        file = None
        if results is not None:
            file = stack.enter_context(contextlib.closing(ResultsFile(results, listed, max_steps)))
        outcomes: dict[int, Result] = file.scores() if file else {}
        recorder.warn_of_unrecorded(outcomes)
        left = [index for index in range(len(listed)) if index not in outcomes]
        advance = stack.enter_context(progress_bar(len(outcomes), len(listed), progress))
        total, scored = sum(own["return"] for own in outcomes.values()), len(outcomes)

        def report(index: int, outcome: Result) -> None:
            nonlocal total, scored
            outcomes[index] = outcome
            if file:
                file.append(index, outcome)
            if "error" in outcome:
                first_line = outcome["error"].partition("\n")[0]
                _log.warning(
                    "Episode %d (seed %d) failed: %r", index, listed[index].seed, first_line
                )
            else:
                total, scored = total + outcome["return"], scored + 1
            mean = f"mean return {total / scored:.6g}" if scored else ""
            advance(mean + f" ({len(outcomes) - scored} failed)" * (len(outcomes) > scored))

        Runner(envs, policy, listed, max_steps, recorder, report).run(left)
    return Results(result_of(episode, outcomes[index]) for index, episode in enumerate(listed))
