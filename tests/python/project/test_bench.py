"""The benchmark's harness runs, and reports what it measured. No speed is asserted."""

import json
import statistics
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from support import ROOT, run_make

BENCH = ROOT / "bench"


def run(script, *arguments):
    command = [sys.executable, BENCH / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def speeds(contender):
    return [turn["steps"] / turn["seconds"] for turn in contender["rounds"]]


@pytest.mark.long
def test_table_json_and_chart_hold_what_was_measured(tmp_path):
    run_make("build/release/bare-cartpoles.so")
    options = ["--rounds", "2", "--out", "out.json", "--chart", "out.svg", "--peers", "absent"]
    bench = run("run.py", "--only", "native cartpole x 64", *options)
    assert bench.returncode == 0, bench.stderr

    results = json.loads((tmp_path / "out.json").read_text())
    assert results["format_version"] == 1
    (workload,) = results["workloads"]
    named = {contender["name"]: contender for contender in workload["contenders"]}
    ours, baseline = named["vecenv, native"], named["Gymnasium NumPy"]
    assert len(ours["rounds"]) == len(named["the limit"]["rounds"]) == 2
    assert all(turn["steps"] == 64 * turn["batches"] > 0 for turn in ours["rounds"])
    assert all(turn["cpu_seconds"] > 0 for turn in ours["rounds"])
    assert ours["p99_seconds"] > 0 and ours["alone"]["pss_bytes"] > 0
    ratio = statistics.median(a / b for a, b in zip(speeds(ours), speeds(baseline)))
    assert ours["summary"]["ratio"]["median"] == pytest.approx(ratio)
    assert f"{ratio:.2f}x" in bench.stdout

    assert "not installed" in named["EnvPool"]["failure"]
    assert "EnvPool: not installed" in bench.stdout

    chart = "".join(ElementTree.parse(tmp_path / "out.svg").getroot().itertext())
    label = f"({ratio:.2f}x)" if ratio < 1 else f"({ratio:.1f}x)"
    assert workload["name"] in chart and label in chart
    assert "EnvPool" not in chart
    assert run("chart.py", "out.json", "again.svg").returncode == 0
    assert (tmp_path / "again.svg").read_bytes() == (tmp_path / "out.svg").read_bytes()


def test_a_failure_of_our_own_fails_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("BARE_CARTPOLES", str(tmp_path / "absent.so"))
    options = ["--contenders", "limit", "--rounds", "1", "--out", "out.json"]
    bench = run("run.py", "--only", "native cartpole x 64", *options)
    assert bench.returncode != 0
    assert "the limit failed" in bench.stderr
    assert "out.json" in bench.stdout and ".svg" not in bench.stdout


def test_the_evaluation_is_compared_with_the_usual_loop():
    bench = run("evaluating.py", "--only", "native", "--rounds", "1")
    assert bench.returncode == 0, bench.stderr
    title, *figures = bench.stdout.splitlines()[-1].rsplit(maxsplit=3)
    assert "native/CartPole-v1" in title and all(float(own[:-1]) > 0 for own in figures)
