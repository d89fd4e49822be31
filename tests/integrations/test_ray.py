"""Runs ray_cluster.py where Ray can reach nothing but loopback."""

from pathlib import Path

import pytest

from support.namespaces import run_isolated


@pytest.mark.timeout(900)
def test_on_a_cluster_of_several_nodes(tmp_path):
    # Without these, Ray reports its use, asks cloud providers about the machine, and looks for a
    # route to a public address.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    run_isolated(
        Path(__file__).with_name("ray_cluster.py"),
        HOME=str(tmp_path),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    )
