"""The benchmark's harness runs, and reports what it measured. No speed is asserted."""

import importlib
import json
import statistics
import subprocess
import sys
from xml.etree import ElementTree

import gymnasium
import numpy as np
import pytest

from support import ROOT, run_make

BENCH = ROOT / "bench"


def run(script, *arguments):
    command = [sys.executable, BENCH / script, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def speeds(contender):
    return [turn["steps"] / turn["seconds"] for turn in contender["rounds"]]


@pytest.fixture
def load(monkeypatch):
    """Imports a module of the benchmark, whose plain names must not outlast the test."""
    monkeypatch.syspath_prepend(BENCH)
    yield importlib.import_module
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(f"{BENCH}/"):
            del sys.modules[name]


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

    (line,) = results["targets"]
    assert line["against"] == "PufferLib" and line["is_met"] is None
    assert "not installed" in line["failure"]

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


@pytest.mark.long
def test_a_run_ends_with_the_targets_of_what_ran(tmp_path):
    bench = run("run.py", "--only", "hopper", "--lean", "--rounds", "3", "--out", "out.json")
    assert bench.returncode == 0, bench.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    ours, physics = results["workloads"][0]["contenders"]
    (line,) = results["targets"]
    assert (line["row"], line["ours"], line["against"]) == (2, "vecenv", "MuJoCo alone")
    ratio = statistics.median(a / b for a, b in zip(speeds(ours), speeds(physics)))
    assert line["ratio"]["median"] == pytest.approx(ratio)
    assert f"{ratio:.2f}x" in bench.stdout.partition("Targets")[2]


def test_a_row_is_judged_by_each_workload_and_by_their_mean(load):
    score, row = load("scoring").score, load("targets").ROWS[0]

    def contender(name, seconds):
        rounds = [{"steps": 100, "seconds": own} for own in seconds]
        return {"name": name, "failure": None, "rounds": rounds}

    workloads = [
        {
            "name": workload.name,
            "contenders": [contender(row.ours, [1, 1, 4]), contender(row.against, [ratio] * 3)],
        }
        for workload, ratio in zip(row.workloads, [0.5, 2, 2, 4, 4])
    ]
    lines = score([row], workloads)
    assert [line["is_met"] for line in lines] == [False, True, True, True, True, True]
    assert lines[-1]["ratio"]["median"] == pytest.approx(2)
    assert lines[-1]["overall_ratio"] == pytest.approx(1)
    assert len(score([row], workloads[1:])) == 4

    workloads[2]["contenders"][1]["failure"] = "it crashed"
    assert score([row], workloads)[-1]["failure"] == f"{row.against}: it crashed"


def test_the_gradient_of_ppo_is_that_of_its_loss(load):
    module, draws = load("ppo_agent"), np.random.default_rng(0)
    agent = module.Agent(5, 3, np.float64)
    observations = draws.normal(size=(64, 5))
    columns = (*agent.act(observations), agent.values(observations), draws.normal(size=64))
    samples = module.Samples(observations, *columns)
    # Far enough that some ratios and some values are clipped.
    agent.weights += draws.normal(0, 0.03, agent.weights.size)
    _, gradient = agent.loss_and_gradient(samples)
    for direction in draws.normal(0, 1e-7, (5, agent.weights.size)):
        before, _ = agent.loss_and_gradient(samples)
        agent.weights += direction
        after, _ = agent.loss_and_gradient(samples)
        assert after - before == pytest.approx(gradient @ direction, rel=1e-3)


@pytest.mark.long
def test_ppo_learns(load, monkeypatch):
    module = load("ppo_learner")
    monkeypatch.setattr(module, "threadpool_limits", lambda *_: None)
    envs = gymnasium.make_vec("InvertedPendulum-v5", 32, "sync")
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(envs)
    envs.reset(seed=0)
    learner, lengths = module.Learner(envs, 32), []
    for _ in range(8):
        assert learner.iterate() == 2048
        lengths.append(np.mean(envs.length_queue))
    assert lengths[-1] > 3 * lengths[0]


def test_the_prediction_adds_the_fitted_serial_cost_to_one_worker(load):
    scaling = load("scaling")
    cost = scaling.fit({(w, e): 5 + 3 * w + 0.5 * e for w, e in scaling.SIZES})
    assert cost == pytest.approx((5, 3, 0.5))
    fits = {
        "learner_seconds": cost,
        "sending_seconds": scaling.Fit(1, 2, 0),
        "last_start_seconds": scaling.Fit(1, 12, 0),
    }
    predicted = scaling.predict(fits, one_worker_seconds=100, cores=11, each=4)
    assert predicted["steps_per_second"] == pytest.approx(44 / (100 + 30 + 20))
    assert predicted["with_late_starts"] == pytest.approx(44 / (150 + 100))
    assert predicted["serial_share"] == pytest.approx(50 / 150)


@pytest.mark.long
def test_scaling_reports_its_pools_and_calls_the_rest_a_prediction(tmp_path):
    options = ["--most-workers", "16", "--rounds", "1", "--out", "out.json"]
    bench = run("scaling.py", "--only", "cartpole", *options)
    assert bench.returncode == 0, bench.stderr
    (result,) = json.loads((tmp_path / "out.json").read_text())["envs"]
    assert max(pool["workers"] for pool in result["pools"]) == 16
    for pool in result["pools"]:
        assert pool["learner_seconds"] > pool["sending_seconds"] > 0
        assert pool["last_start_seconds"] > 0
    assert "256, predicted" in bench.stdout and "not a measurement" in bench.stdout


@pytest.mark.long
def test_growth_measures_each_phase_at_both_sizes():
    bench = run("growth.py", "--only", "attribute_names", "--rounds", "1")
    title, size, *pairs = bench.stdout.splitlines()[2].strip("| ").split(" | ")
    assert "set_attr" in title and size == "300" and len(pairs) == 5
    assert all(float(pair.split(", ")[1]) > 0 for pair in pairs)


def test_growth_tells_a_quadratic_cost_from_a_linear_one_and_from_noise(load):
    usual = {"start": 0.1, "steps": 0.1, "kill": 0.001, "memory": 30}
    large = {"start": 1.2, "steps": 8.1, "kill": 0.1, "memory": 900}
    assert load("growth").too_steep(usual, large) == ["steps", "memory"]
