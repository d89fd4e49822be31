"""The summary, the progress bar and the videos."""

import contextlib
import functools
import math
import os
import pickle
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import vecenv
from support import be_killed, named, once, start_script, wait_until
from support.conformance import case, over_the_network
from support.evaluations import Walk, Watcher, never, plain_loop, policy
from support.versions import needs
from vecenv._learner.evaluation.results import Results


def summary_of(returns, *arguments):
    return Results({"return": own} for own in returns).summary(*arguments)


@pytest.mark.parametrize(
    ("count", "confidence", "t"),
    [(2, 0.95, 12.706), (3, 0.99, 9.925), (11, 0.95, 2.228), (31, 0.9, 1.697), (10**5, 0.95, 1.96)],
)
def test_the_interval_is_students(count, confidence, t):
    returns = np.arange(count) ** 2.0
    summary = summary_of(returns, confidence)
    error = returns.std(ddof=1) / math.sqrt(count)
    distances = (np.array(summary.interval) - returns.mean()) / error
    assert distances == pytest.approx([-t, t], abs=6e-4)


def test_the_summarys_line():
    wanted = "mean return 2 over 3 episodes, 95% confidence interval -0.484138 to 4.48414"
    assert str(summary_of([1, 2, 3])) == wanted
    assert str(summary_of([1.5])) == "mean return 1.5 over 1 episode"
    assert str(summary_of([])) == "no episode has a score"
    with pytest.raises(ValueError, match="between 0 and 1, not 95"):
        summary_of([1], 95)


def test_results_can_be_pickled(make):
    results = vecenv.evaluate(make(Walk), policy, range(3))
    assert pickle.loads(pickle.dumps(results)).summary() == results.summary()


PAUSED = """
    import fcntl, os, support, termios, vecenv
    from support.evaluations import Walk, policy

    def hook(seed, step):
        if seed == 3:
            support.block_until("go")
        if seed == 1:
            raise ValueError("\\x1b]0;title\\a[red]")

    def talking(observations, infos):
        print("to stdout")
        return policy(observations)

    if os.isatty(2):
        fcntl.ioctl(2, termios.TIOCSCTTY, 0)
    vecenv.evaluate(vecenv.AsyncVectorEnv([lambda: Walk(hook)], context="fork"), talking, range(5))
"""


def test_progress_is_shown_on_a_terminal_and_only_there(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    screen, terminal = pty.openpty()
    with start_script(PAUSED, stderr=terminal, start_new_session=True) as learner:
        os.close(terminal)
        shown = b""
        while b"2/5" not in shown or b"mean return" not in shown:
            shown += os.read(screen, 1000)
        Path("go").touch()
        with contextlib.suppress(OSError):
            while more := os.read(screen, 1000):
                shown += more
        assert "to stdout" in learner.communicate()[0] and learner.returncode == 0
    os.close(screen)
    assert b"(1 failed)" in shown and b"[red]" in shown and b"\x1b]0" not in shown
    with start_script(PAUSED, stderr=subprocess.PIPE) as piped:
        assert piped.communicate()[1].splitlines() == [
            r"Episode 1 (seed 1) failed: 'ValueError: \x1b]0;title\x07[red]'"
        ]


# Videos

Filmed = functools.partial(Walk, render_mode="rgb_array")
needs_ffmpeg = needs("imageio_ffmpeg")


def steps_in(path):
    """The step that each frame shows."""
    import imageio_ffmpeg

    frames = imageio_ffmpeg.read_frames(str(path))
    assert next(frames)["size"] == (48, 34)
    return [round((np.median(np.frombuffer(own, np.uint8)) - 20) / 8) for own in frames]


@needs_ffmpeg
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "batch_size": 1}])
def test_a_video_has_each_frame_of_its_episode(make, mode, options):
    envs = make(Filmed, autoreset_mode=mode, **options)
    results = vecenv.evaluate(envs, policy, range(10, 19), "scores", videos=[0, 1, 7])
    assert vecenv.evaluate(envs, never, range(10, 19), "scores", videos=[0, 1, 7]) == results
    for index in (0, 1, 7):
        path = Path(results[index].pop("video"))
        assert path == Path(f"videos/episode-{index}-seed-1{index}.mp4").absolute()
        assert steps_in(path) == list(range(results[index]["length"] + 1))
    assert results == plain_loop(Walk, range(10, 19)) and len(os.listdir("videos")) == 3


@needs_ffmpeg
def test_no_file_is_overwritten_and_no_part_of_a_video_is_left(make):
    def factory():
        return Filmed(lambda seed, step: step == 3 and once("killed", be_killed)())

    envs, episodes = make(factory, 1, replay=False), [{"seed": 0, "options": {"length": 6}}]
    Path("episode-0-seed-0.mp4").write_text("mine")
    with pytest.raises(ZeroDivisionError):
        failing = Watcher(lambda turn: turn == 2 and 1 / 0)
        vecenv.evaluate(envs, failing, episodes, videos=[0], video_dir=".")
    assert not [own for own in psutil.Process().children() if "ffmpeg" in own.name()]
    vecenv.evaluate(envs, policy, episodes, videos=[0], video_dir=".")
    assert sorted(os.listdir()) == ["episode-0-seed-0-2.mp4", "episode-0-seed-0.mp4", "killed"]
    assert Path("episode-0-seed-0.mp4").read_text() == "mine"
    assert steps_in("episode-0-seed-0-2.mp4") == list(range(7))


@needs_ffmpeg
def test_a_learner_that_is_killed_leaves_no_part_of_a_video():
    script = """
        import support, vecenv
        from support.evaluations import Walk, Watcher

        envs = vecenv.AsyncVectorEnv([lambda: Walk(render_mode="rgb_array")], context="fork")
        policy = Watcher(lambda turn: turn == 5 and support.forever())
        vecenv.evaluate(envs, policy, [{"seed": 0, "options": {"length": 9}}], videos=[0])
    """
    with start_script(script) as learner:
        wait_until(Path("blocked").exists)
        children = psutil.Process(learner.pid).children()
        [encoder] = [own for own in children if "ffmpeg" in own.name()]
        name = encoder.name()
        learner.kill()
    wait_until(lambda: not named(name, [encoder]))
    assert os.listdir("videos") == []


@needs_ffmpeg
def test_an_encoder_that_dies_is_an_error_and_leaves_no_file(make):
    def kill_encoder(turn):
        for child in psutil.Process().children():
            if turn == 2 and "ffmpeg" in child.name():
                child.kill()

    episodes = [{"seed": 0, "options": {"length": 9}}]
    with pytest.raises(vecenv.VecEnvError, match="ffmpeg, ended with status -9"):
        vecenv.evaluate(make(Filmed, 1), Watcher(kill_encoder), episodes, videos=[0])
    assert os.listdir("videos") == []


@needs_ffmpeg
@pytest.mark.parametrize(
    ("render", "error", "cause"),
    [(lambda _: 1 / 0, ZeroDivisionError, "zero"), (lambda _: None, ValueError, "uint8 frames")],
)
def test_an_env_that_cannot_render_fails_the_call_and_no_episode(make, render, error, cause):
    envs = make(lambda: type("Blind", (Walk,), {"render": render})(render_mode="rgb_array"))
    with pytest.raises(error, match=cause):
        vecenv.evaluate(envs, policy, range(6), "scores", videos=[0])
    assert vecenv.evaluate(envs, policy, range(6), "scores") == plain_loop(Walk, range(6))


@needs_ffmpeg
def test_an_episode_that_has_its_score_is_not_run_again_for_a_video(make, caplog):
    envs = make(Filmed)
    results = vecenv.evaluate(envs, policy, range(3), "scores")
    assert vecenv.evaluate(envs, never, range(3), "scores", videos=[1]) == results
    assert "Episodes [1] have a score already" in caplog.text


@pytest.mark.parametrize(
    ("factory", "videos", "error", "cause"),
    [
        (Filmed, [0], ImportError, "pip install imageio-ffmpeg"),
        (Walk, [0], ValueError, 'render_mode="rgb_array", not None'),
        (Filmed, [3], ValueError, "only 3 episodes"),
        (Filmed, 2, TypeError, r"such as \[0\]"),
        (Filmed, "folder", TypeError, r"such as \[0\]"),
    ],
)
def test_what_a_video_lacks_is_named_first(make, monkeypatch, factory, videos, error, cause):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(error, match=cause):
        vecenv.evaluate(make(factory, 1), never, range(3), "scores", videos=videos)
    assert os.listdir() == []


test_over_the_network = needs_ffmpeg(
    over_the_network(case(test_a_video_has_each_frame_of_its_episode, mode="SameStep", options={}))
)
