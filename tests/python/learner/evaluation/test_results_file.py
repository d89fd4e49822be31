"""The file that an evaluation appends to, and resumes from."""

import dataclasses
import enum
import json
import math
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import vecenv
from support import ROOT, Fixed, run_script, start_script, wait_until
from support.evaluations import Walk, Watcher, never, plain_loop, policy

FILE = Path("scores.jsonl")
SEEDS = [4, 5, 6, 7, 7, 9]


@pytest.fixture
def envs(make):
    return make(Walk, 1)


@pytest.fixture
def text(envs):
    """Of a whole evaluation, in the order of its episodes."""
    vecenv.evaluate(envs, policy, SEEDS, FILE)
    return FILE.read_text()


def resume(envs):
    """Returns the episodes that were run. The file must then be whole."""
    watcher = Watcher()
    assert vecenv.evaluate(envs, watcher, SEEDS, FILE) == plain_loop(Walk, SEEDS)
    before = FILE.read_bytes()
    assert vecenv.evaluate(envs, never, iter(SEEDS), str(FILE)) == plain_loop(Walk, SEEDS)
    assert FILE.read_bytes() == before
    return watcher.started


def records():
    return [json.loads(line) for line in FILE.read_text().splitlines()]


def test_each_result_is_there_before_the_next_episode_starts(envs):
    def check(turn):
        assert [own["episode"] for own in records()] == list(range(watcher.started[-1]))

    watcher = Watcher(check)
    results = vecenv.evaluate(envs, watcher, SEEDS, FILE)
    assert [{key: own[key] for key in results[0]} for own in records()] == results


def test_a_file_may_be_cut_around_the_end_of_a_line(envs, text):
    ends = [place for place, character in enumerate(text) if character == "\n"]
    for size in [*range(25), *range(ends[4] - 2, ends[4] + 25), *range(ends[5] - 2, len(text))]:
        FILE.write_text(text[:size])
        assert resume(envs) == [index for index, end in enumerate(ends) if end > size]
        assert FILE.read_text() == text


def test_a_line_may_be_torn_in_any_token(make):
    info = {"a": [-1.5e-9, -math.inf, math.nan, None, True, 'é"\\ 😀,}'], "b": {}}
    envs = make(lambda: Fixed(info=info), 1)
    results = vecenv.evaluate(envs, lambda own, infos: own, [0], FILE, 1)
    whole = FILE.read_bytes()
    for size in range(len(whole)):
        FILE.write_bytes(whole[:size])
        assert vecenv.evaluate(envs, lambda own, infos: own, [0], FILE, 1) == results
        assert FILE.read_bytes() == whole


def each_line(change):
    return lambda text: "".join(change(json.loads(line)) + "\n" for line in text.splitlines())


SAVED = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no_final_newline": str.rstrip,
    "blank_lines": lambda text: "\n" + text.replace("\n", " \n\t\n  "),
    "reversed": lambda text: "".join(reversed(text.splitlines(keepends=True))),
    "pasted_twice": lambda text: text + text,
    "formatted": each_line(lambda record: json.dumps(record, indent=2, sort_keys=True)),
    "annotated": each_line(lambda own: json.dumps({**own, "note": "\u2028é"}, ensure_ascii=False)),
    "floats": lambda text: re.sub(r"(: \d+),", r"\1.0,", text),
    "zeros": lambda text: text + "\0" * 99,
}


@pytest.mark.parametrize("how", SAVED)
def test_a_file_that_an_editor_saved_reads_and_a_deleted_line_is_run_again(envs, text, how):
    lines = text.splitlines(keepends=True)
    FILE.write_bytes(saved := SAVED[how]("".join(lines[:1] + lines[2:4] + lines[5:])).encode())
    assert resume(envs) == [1, 4]
    assert FILE.read_bytes().startswith(saved)


@pytest.mark.parametrize("ending", ["\n", "\r\n\r\n", "\0\0"])
def test_a_torn_line_that_an_editor_has_ended(envs, text, ending):
    FILE.write_bytes(("\ufeff" + text[:-30] + ending).encode())
    assert resume(envs) == [5]
    assert FILE.read_text() == "\ufeff" + text


def on_line_3(old, new):
    def change(text):
        lines = text.splitlines(keepends=True)
        assert old in lines[2]
        return "".join([*lines[:2], lines[2].replace(old, new), *lines[3:]]).encode()

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (on_line_3('_results": 1', '_results": 2'), "Line 3 .* has format 2.* Upgrade"),
        (on_line_3('"seed": 6, "o', '"seed": 8, "o'), 'Line 3 .* has 8 for "seed", and not 6'),
        (on_line_3('"episode": 2', '"episode": 6'), 'Line 3 .* has 6 for "episode"'),
        (on_line_3('"return"', '"score"'), 'Line 3 .* has None for "return"'),
        (on_line_3('2, "seed": 6', '1, "seed": 5'), "Line 3 .* different result for episode 1"),
        (on_line_3('"length":', "length:"), "Line 3 .* is not JSON"),
        (on_line_3("}}}", "}}"), "Line 3 .* is not JSON"),
        (lambda text: (text[:-2] + ",}\n").encode(), "Line 6 .* is not JSON"),
        (lambda text: (text + "my notes").encode(), "Line 7 .* is not JSON"),
        (lambda text: text.encode("utf-16"), "Line 1 .* is not UTF-8"),
        (lambda text: b"seed,return", "Line 1 .* is not JSON"),
        (lambda text: b'{"loss": 0.5}', "Line 1 .* is not a result of"),
        (lambda text: b'{"loss": 0.', "Line 1 .* is not JSON"),
        (lambda text: b"[1]\n", "Line 1 .* is not a result of"),
        (lambda text: bytes(99), "Line 1 .* is not JSON"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_and_untouched(envs, text, change, cause):
    FILE.write_bytes(before := change(text))
    with pytest.raises(ValueError, match=cause):
        vecenv.evaluate(envs, never, SEEDS, FILE)
    assert FILE.read_bytes() == before


@pytest.mark.parametrize(
    ("episodes", "max_steps", "cause"),
    [
        (SEEDS[::-1], None, "another list"),
        (SEEDS[:-1], None, "another list"),
        ([*SEEDS, 10], None, "another list"),
        ([], None, "another list"),
        ([*SEEDS[:-1], {"seed": 9, "options": {"length": 1}}], None, "another list"),
        (SEEDS, 5, "max_steps=None, not 5"),
    ],
)
def test_another_evaluations_file_is_refused_and_untouched(envs, text, episodes, max_steps, cause):
    FILE.write_text(text[:-9])
    with pytest.raises(ValueError, match=cause):
        vecenv.evaluate(envs, never, episodes, FILE, max_steps)
    assert FILE.read_text() == text[:-9]


def test_a_second_writer_is_refused(envs, make):
    def intrude(turn):
        before = FILE.read_bytes()
        with pytest.raises(BlockingIOError, match="Another evaluation is writing"):
            vecenv.evaluate(other, never, SEEDS, FILE)
        assert FILE.read_bytes() == before

    other = make(Walk, 1)
    vecenv.evaluate(envs, Watcher(intrude), SEEDS, FILE)
    assert resume(other) == []


def test_a_fork_of_the_learner_does_not_keep_the_lock(envs, make):
    vecenv.evaluate(envs, Watcher(lambda turn: turn == 1 and make(Walk, 1)), SEEDS, FILE)
    assert resume(envs) == []


@pytest.mark.parametrize("how", ["in_place", "renamed", "deleted"])
def test_a_file_that_is_saved_during_the_evaluation_loses_nothing(envs, how):
    def save(turn):
        if not saves and len(records()) == 3:
            saves.append(FILE.read_text().splitlines()[0])
            if how != "in_place":
                FILE.unlink()
            if how != "deleted":
                FILE.write_text(saves[0])

    saves = []
    vecenv.evaluate(envs, Watcher(save), SEEDS, FILE)
    assert saves and [own["episode"] for own in records()] == list(range(6))


def test_a_failure_is_recorded_and_the_next_call_tries_it_again(make, envs):
    broken = make(lambda: Walk(lambda seed, step: seed == 5 and 1 / 0), 1)
    error = vecenv.evaluate(broken, policy, SEEDS, FILE)[1]["error"]
    assert [(own["error"], own["return"]) for own in records() if "error" in own] == [(error, None)]
    assert resume(envs) == [1]


class Odd:
    def __repr__(self):
        raise RuntimeError


class Level(enum.IntEnum):
    HARD = 2


@pytest.mark.parametrize("reward", [math.nan, math.inf, -0.1])
def test_odd_values_come_back_as_they_were_first_returned(make, reward):
    circle = Odd()
    circle.own = circle
    info = {
        "array": np.float32([[0.5, math.nan]]),
        "flag": np.True_,
        "objects": [object(), circle, b"\xff", 1j, Level.HARD, {2, 1}, Path("a"), (2**70, None)],
        "keys": {3: "\udc80\n", (1, 2): np.longdouble(1.5)},
    }
    envs = make(lambda: Fixed(info=info, reward=reward), 2)
    first = vecenv.evaluate(envs, lambda own, infos: own, [0, 1], "new/scores.jsonl", 2)
    assert vecenv.evaluate(envs, never, [0, 1], "new/scores.jsonl", 2) == first
    assert repr(first[0]["return"]) == repr(2 * reward) == repr(first.summary().mean)
    kept = first[0]["info"]
    assert repr(kept["array"]) == "[[0.5, nan]]" and kept["flag"] is True
    assert kept["keys"] == {"3": "\udc80\n", "[1, 2]": 1.5}
    odd = ["<Odd>", r"b'\xff'", "1j", "<Level.HARD: 2>", [1, 2], "a", [2**70, None]]
    assert kept["objects"][1:] == odd


@dataclasses.dataclass
class Maze:
    walls: np.ndarray


def test_options_are_told_apart_by_their_contents(envs):
    def episodes(wall=0, state=0):
        walls = np.zeros(5000)
        walls[2500] = wall
        parts = {"maze": Maze(walls), "odd": Odd(), "rng": np.random.default_rng(state), "f": len}
        return [{"seed": 0, "options": dict(random.sample(list(parts.items()), len(parts)))}]

    first = vecenv.evaluate(envs, policy, episodes(), FILE)[0]
    again = vecenv.evaluate(envs, never, episodes(), FILE)[0]
    assert isinstance(again["options"]["maze"], Maze) and again["return"] == first["return"]
    for other in (episodes(wall=1), episodes(state=1)):
        with pytest.raises(ValueError, match="another list"):
            vecenv.evaluate(envs, never, other, FILE)


def test_the_sample_of_format_1(envs):
    """Its last line is torn, and episode 2 failed."""
    options = {"length": 2, "goal": {"at": np.float32([0.5, 1])}, "tags": {"b", "a"}}
    episodes = [3, {"seed": 4, "options": options}, 5, 6]
    shutil.copy(ROOT / "tests/records/evaluation-1.jsonl", FILE)
    watcher = Watcher()
    results = vecenv.evaluate(envs, watcher, episodes, FILE, 20)
    assert watcher.started == [2, 3]
    assert results[1].pop("options")["tags"] == options["tags"]
    wanted = plain_loop(Walk, episodes, max_steps=20)
    del wanted[1]["options"]
    assert results == wanted


LEARNER = """
    import support, time, vecenv
    from support.evaluations import Walk, policy

    def slow(observations, infos):
        time.sleep(0.0005)
        if 290 in infos["episode_index"]:
            support.block_until("go")
        return policy(observations)

    envs = vecenv.AsyncVectorEnv([Walk] * 4, num_workers=2, batch_size=3, context="fork")
    episodes = [{"seed": seed, "options": {"tags": {"a", "b", "c"}}} for seed in range(300)]
    print(vecenv.evaluate(envs, slow, episodes, "scores.jsonl").summary())
"""


def test_a_learner_that_is_killed_again_and_again_ends_with_the_same_scores():
    draws = random.Random(os.getpid())
    FILE.touch()
    for _ in range(5):
        size = FILE.stat().st_size + draws.randrange(1, 8000)
        with start_script(LEARNER) as learner:
            wait_until(lambda size=size: FILE.stat().st_size >= size or Path("blocked").exists())
            learner.kill()
    Path("go").touch()
    assert "over 300 episodes" in run_script(LEARNER)
    lines = sorted(records(), key=lambda own: own["episode"])
    keys = ("seed", "return", "length", "terminated", "info")
    for line, wanted in zip(lines, plain_loop(Walk, range(300))):
        assert [line[key] for key in keys] == [wanted[key] for key in keys]
    assert len(lines) == 300
