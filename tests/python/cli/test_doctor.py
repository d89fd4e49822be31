"""`vecenv doctor ENV`, on envs whose complaints are known."""

import ctypes
import errno
import json
import os
import platform
import re
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import vecenv
from support import TESTS, is_gone, wait_until
from vecenv._cli.doctor import command, examination
from vecenv._cli.doctor import leaks as _leaks
from vecenv._cli.doctor.sizing import MemoryModel, Search, Trial

MIB = 1 << 20
COMPARISONS = ("determinism", "packing", "replay")
DEATHS = ("replay", "standby", "long_run", "recycling")


@pytest.fixture
def examine(capfd, closing, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def examine(env, *flags, code=0):
        name = env if "-v" in env else f"support.patients:{env}"
        assert command.main([name, "--json", "--seconds", "0.5", *flags]) == code
        return json.loads(capfd.readouterr().out)

    return examine


def statuses(report, *names):
    return [report["env"][name]["status"] for name in names]


def is_packed(report):
    return report["recommendation"]["num_envs"] > report["recommendation"]["num_workers"]


def start(*arguments, **options):
    path = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, "-m", "vecenv", "doctor", *arguments],
        env={**os.environ, "PYTHONPATH": path, "COLUMNS": "80"},
        stdout=subprocess.PIPE,
        text=True,
        **options,
    )


@pytest.mark.mostly_long
@pytest.mark.parametrize("env", ["CartPole-v1", "native/CartPole-v1", "MASKED_PAIR"])
def test_a_clean_env_passes(examine, env):
    report = examine(env)
    assert set(statuses(report, "runs", "step", "reset", "memory", *COMPARISONS)) == {"ok"}
    assert report["release"] == vecenv.__version__
    found = report["env"]
    assert 0 < found["step"]["p50_seconds"] <= found["step"]["p99_seconds"]
    assert found["reset"]["mean_seconds"] > 0 and found["memory"]["other_worker_bytes"] > 0
    assert found["replay"]["recovery"] == "replayed" and found["long_run"]["is_exact"]
    # The pair's class has not declared its checkpoints complete.
    assert found["recycling"]["is_exact"] == (env != "MASKED_PAIR")
    assert found["standby"]["obstacle"] is None and report["machine"]["ptrace"]["is_allowed"]
    assert report["recommendation"]["num_envs"] >= report["recommendation"]["num_workers"] >= 1


@pytest.mark.long
def test_a_longer_look_finds_no_leak_and_times_pools(examine, monkeypatch):
    monkeypatch.setattr(examination, "_COSTS_SHARE", 3)
    monkeypatch.setattr(examination, "_SIZING_SHARE", 100)
    report = examine("Clean")
    assert report["env"]["leaks"]["bytes_per_step"] == 0
    assert report["env"]["leaks"]["status"] == "ok"
    chosen = report["recommendation"]
    trial = {name: chosen[name] for name in ("num_envs", "num_workers", "steps_per_second")}
    assert trial in chosen["trials"]


def test_options_reach_envs_that_are_built_elsewhere_and_may_print(examine):
    values = {"a": "3", "b": "0.5", "c": "True", "d": "none", "e": "x=y", "f": '"7"', "g": "1_0"}
    examine("Talkative", *(f"--option={key}={value}" for key, value in values.items()))
    pids, options = zip(*(line.split(" ", 1) for line in Path("builders").read_text().splitlines()))
    assert str(os.getpid()) not in pids
    expected = {"a": 3, "b": 0.5, "c": True, "d": None, "e": "x=y", "f": "7", "g": "1_0"}
    assert set(options) == {str(list(expected.items()))}


def test_a_leak_is_sized_and_stopped(examine, monkeypatch):
    monkeypatch.setattr(_leaks, "_MAX_GROWTH", 32 * MIB)
    monkeypatch.setattr(examination, "_COSTS_SHARE", 60)
    found = examine("Leaking")["env"]
    assert found["leaks"]["status"] == "problem" and "memory_limit" in found["leaks"]["advice"]
    assert found["leaks"]["bytes_per_step"] == pytest.approx(MIB, rel=0.1)
    assert found["runs"]["steps"] < 100 and found["memory"]["packed_env_bytes"] < 4 * MIB


def test_descriptors_that_are_left_open(examine, monkeypatch):
    monkeypatch.setattr(examination, "_COSTS_SHARE", 60)
    leaks = examine("LeavingFilesOpen")["env"]["leaks"]
    assert leaks["status"] == "problem" and "descriptors" in leaks["summary"]
    assert leaks["descriptors_per_step"] == pytest.approx(1 / 51, rel=0.1)


@pytest.mark.parametrize(
    "held, status",
    [
        ([1, 2, 3, 4, 5, 6, 7, 8, 9], "problem"),
        ([1, 5, 9, 9, 9, 9, 9, 9, 9], "ok"),
        ([1, 1, 1, 1, 1, 1, 90, 90, 90], "ok"),
        ([1, 2, 3], "unknown"),
    ],
)
def test_warming_up_and_one_leap_are_no_leak(held, status):
    samples = [_leaks.Sample(i, 100 * (i + 1), own * MIB, 5) for i, own in enumerate(held)]
    assert _leaks.check(samples, 1 << 30).status == status


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "env, recovery, words",
    [
        ("Hiding", "truncated", "gave another observation"),
        ("HidingForAnEpisode", "replayed", "against an undisturbed run"),
    ],
)
def test_hidden_state_is_lost_only_by_recycling(examine, env, recovery, words):
    report = examine(env)
    assert statuses(report, *DEATHS) == ["ok", "ok", "ok", "warning"]
    assert report["env"]["long_run"]["source"] == "standby"
    recycling = report["env"]["recycling"]
    assert recycling["recovery"] == recovery and words in recycling["summary"]
    assert recycling["lost_state"] == [f"{env}.levels"] and "vecenv_save" in recycling["advice"]


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "env, status, advice",
    [
        ("Threaded", "warning", "vecenv_complete = True"),
        ("ThreadedLate", "warning", "vecenv_complete = True"),
        ("ThreadedAndHiding", "problem", "vecenv_complete = True"),
        ("ClaimingTooMuch", "problem", "that is not true"),
        ("ThreadedAndComplete", "ok", ""),
    ],
)
def test_a_long_run_without_a_standby(examine, env, status, advice):
    found = examine(env)["env"]
    assert re.fullmatch(r"it runs \d other threads?", found["standby"].get("obstacle", "")), found
    late = found["long_run"]
    assert (late["status"], late["source"]) == (status, "checkpoint")
    assert advice in (late["advice"] or "")
    assert late["is_exact"] == found["recycling"]["is_exact"] == (status == "ok")
    assert found["replay"]["is_exact"] or env == "ClaimingTooMuch"


def refuse_ptrace():
    """As a container's seccomp profile may."""
    number = {"x86_64": 101, "aarch64": 117}[platform.machine()]
    load_number, skip_unless, give, fail, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    rules = [(load_number, 0, 0, 0), (skip_unless, 0, 1, number)]
    rules += [(give, 0, 0, fail | errno.EPERM), (give, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    prctl, no_new_privileges, set_seccomp, as_filter = ctypes.CDLL(None).prctl, 38, 22, 2
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, as_filter, struct.pack("HP", len(rules), ctypes.addressof(code))) == 0


def test_a_machine_that_refuses_ptrace():
    with start(
        "support.patients:Threaded", "--json", "--seconds=0.5", preexec_fn=refuse_ptrace
    ) as process:
        report = json.loads(process.communicate()[0])
    ptrace, replay = report["machine"]["ptrace"], report["env"]["replay"]
    assert (ptrace["status"], ptrace["is_allowed"]) == ("warning", False)
    assert "ptrace: Operation not permitted" in ptrace["summary"] and "ptrace" in replay["summary"]
    assert replay["recovery"] == "truncated" and "vecenv_replay = True" in replay["advice"]


def test_an_env_that_opts_out_of_replay(examine):
    report = examine("OptingOut")
    assert statuses(report, *COMPARISONS) == ["ok", "ok", "warning"]
    assert statuses(report, *DEATHS) == ["warning", "warning", "warning", "unknown"]


@pytest.mark.mostly_long
@pytest.mark.parametrize(
    "env, words", [("Sharing", "rewards differ"), ("Alone", "one simulator a process")]
)
def test_an_env_that_must_not_be_packed(examine, env, words):
    report = examine(env)
    assert statuses(report, *COMPARISONS) == ["ok", "problem", "ok"]
    assert words in report["env"]["packing"]["summary"]
    assert not is_packed(report)


@pytest.mark.long
def test_packing_is_not_blamed_for_an_erratic_env(examine, monkeypatch):
    # The middle of a part is then the end of an episode.
    monkeypatch.setattr(examination, "_MAX_PART_STEPS", 102)
    monkeypatch.setattr(examination, "_SCRIPTS_SHARE", 50)
    report = examine("Erratic")
    assert statuses(report, *COMPARISONS) == ["warning", "unknown", "problem"]
    assert report["env"]["determinism"]["is_repeatable"] is False
    assert "vecenv_save" not in report["env"]["replay"]["advice"]


@pytest.mark.long
def test_numpys_global_generator_is_named(examine):
    report = examine("DrawingFromNumPy")
    assert statuses(report, *COMPARISONS) == ["warning", "problem", "ok"]
    assert "NumPy's global generator" in report["env"]["determinism"]["summary"]


@pytest.mark.parametrize(
    "how, error",
    [("crash", "WorkerCrashError"), ("hang", "WorkerTimeoutError"), ("raise", "KeyError")],
)
def test_a_failing_env_is_a_finding(examine, how, error):
    timeout = "--timeout=2" if how == "hang" else "--timeout=60"
    report = examine("Failing", f"--option=how={how}", "--option=at=1", timeout)
    runs = report["env"]["runs"]
    assert (runs["status"], runs["error"]) == ("problem", error) and "in at_step (" in runs["stack"]
    assert runs["printed"] == "the last straw"
    assert set(statuses(report, *COMPARISONS)) == {"unknown"} and report["recommendation"] is None


def test_an_env_that_crashes_late_is_checked_short_of_that(examine, monkeypatch):
    monkeypatch.setattr(examination, "_COSTS_SHARE", 60)
    report = examine("Failing", "--option=how=crash", "--option=at=101")
    assert "after 100 steps" in report["env"]["runs"]["summary"]
    assert statuses(report, "runs", "step", *COMPARISONS) == ["problem", "ok", "ok", "ok", "ok"]


def test_envs_that_compete_for_a_lock(examine):
    runs = examine("Exclusive")["env"]["runs"]
    assert runs["error"] == "BlockingIOError" and "a lock" in runs["advice"]
    assert runs["stack"].startswith("in __init__ (support/patients.py:")


def test_a_slow_env_is_told_how_long_it_needs(examine, monkeypatch):
    monkeypatch.setattr(examination, "_OVERTIME", 0)
    report = examine("Slow")
    assert set(statuses(report, *COMPARISONS)) == {"unknown"}
    assert "--seconds" in report["env"]["determinism"]["advice"]
    assert report["recommendation"]["num_workers"] >= 1


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["Missing-v0"], "NameNotFound"),
        (["Missing"], "no attribute 'Missing'"),
        (["native/Missing-v0"], "native/Missing-v0"),
        (["Failing", "--option=how=crash", "--option=at=0"], "SIGSEGV"),
    ],
)
def test_an_env_that_cannot_be_built_fails_the_command(examine, arguments, words):
    report = examine(*arguments, code=1)
    assert words in report["error"] and report["env"] is None and report["machine"]
    assert "contextlib" not in report["error"]


def test_an_action_space_with_no_sample_is_not_blamed_on_the_env(examine):
    report = examine("WithOwnActions")
    assert statuses(report, "runs") == ["unknown"] and "sample" in report["env"]["runs"]["advice"]
    assert report["recommendation"] is None


def test_a_timeout_that_is_meant_as_none(examine):
    assert statuses(examine("Clean", "--timeout=1e9"), "runs", "replay") == ["ok", "ok"]


@pytest.mark.parametrize(
    "arguments, words",
    [
        (["X-v0", "--option", "a"], "KEY=VALUE, not 'a'"),
        (["X-v0", "--option", "a=[1]"], "begins with a bracket"),
        (["--option", "a=1"], "needs an ENV"),
        (["--seconds", "nan"], "positive number of seconds"),
    ],
)
def test_bad_arguments(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert words in capsys.readouterr().err


def test_a_pipe_gets_plain_text_in_80_columns():
    flags = ["--seconds=0.5", "--option=how=raise", "--option=at=1"]
    with start("support.patients:Failing", *flags) as process:
        text = process.communicate()[0]
    assert process.returncode == 0 and text.isascii() and "\x1b" not in text
    assert all(len(line) <= 80 and line == line.rstrip() for line in text.splitlines())
    assert all(words in text for words in ("/dev/shm", "[bold]no", "Recommended"))


def test_an_envs_words_are_made_fit_to_print(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    with start("support.patients:Colourful", "--seconds=0.5") as process:
        text = process.communicate()[0]
    assert process.returncode == 0 and "\x1b" not in text
    assert "ValueError: no door: ?" in text and " WARN: yellow\n" in text


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_reader_that_leaves_gets_no_traceback(flags):
    with start(*flags, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 128 + signal.SIGPIPE)


def test_ctrl_c_ends_a_worker_that_hangs():
    def interruptible():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    flags = ["--option=how=hang", "--option=at=1"]
    with start("support.patients:Failing", *flags, preexec_fn=interruptible) as process:
        worker = int(wait_until(lambda: Path("failing").exists() and Path("failing").read_text()))
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    wait_until(lambda: is_gone(worker))


def quick(shape):
    """A batch costs as much as ten steps."""
    return shape.num_envs / (10 + shape.num_envs / min(shape.num_workers, 8))


def busy(shape):
    return min(shape.num_workers, 8)


def waiting(shape):
    return min(shape.num_workers, 32)


def failing_when_large(shape):
    if shape.num_envs > 32:
        raise OSError("too many open files")
    return quick(shape)


@pytest.mark.parametrize(
    "measure, left, against_packing, expected, words",
    [
        (quick, 99_000, None, (512, 8), "Packing made it"),
        (quick, 2_000, None, (32, 8), "half of the memory"),
        (quick, 1_000, None, (16, 4), "no more workers"),
        (busy, 99_000, None, (8, 8), "1.00 times as fast"),
        (busy, 99_000, "it shares", (8, 8), "since it shares"),
        (waiting, 99_000, None, (32, 32), "More workers than cores"),
        (failing_when_large, 99_000, None, (32, 8), "too many open files"),
    ],
)
def test_the_recommendation(measure, left, against_packing, expected, words):
    footprint = MemoryModel(110 * MIB, 110 * MIB, 3 * MIB, 0)
    found = Search(
        8, left * MIB, footprint, None, against_packing, lambda shape: Trial(measure(shape), None)
    ).recommend()
    assert (found.facts["num_envs"], found.facts["num_workers"]) == expected
    assert words in found.advice


def test_a_recommendation_says_when_nothing_was_timed():
    found = Search(8, 0, MemoryModel(1, 1, 1, 1), None, None, lambda _: "went untimed").recommend()
    assert found.status == "unknown" and "cores and memory alone" in found.advice


def test_what_a_pool_really_held_stops_a_larger_one():
    def measure(shape):
        return Trial(quick(shape), shape.num_envs * 10 * MIB)

    found = Search(8, 1000 * MIB, MemoryModel(MIB, MIB, 0, 0), None, None, measure).recommend()
    assert found.facts["num_envs"] == 32 and "half of the memory" in found.advice
    assert found.facts["memory_bytes"] == pytest.approx(320 * MIB)


def test_one_bad_timing_does_not_end_the_search():
    hiccups = [(32, 8)]

    def measure(shape):
        return Trial(quick(shape) / (10 if shape in hiccups and hiccups.pop() else 1), None)

    found = Search(8, 0, MemoryModel(1, 1, 1, 1), None, None, measure).recommend()
    assert not hiccups and found.facts["num_envs"] == 512
