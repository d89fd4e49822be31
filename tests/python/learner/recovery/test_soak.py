"""A short run of soak.py."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import SOURCES, TESTS


@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_short_soak():
    command = [sys.executable, Path(__file__).with_name("soak.py"), "--faults", "400"]
    output = subprocess.check_output(command, text=True, env={**os.environ, "PYTHONPATH": TESTS})
    assert int(output.split()[-5]) >= 400 and "truncated" in output
    assert all(f"replayed from {source}" in output for source in SOURCES)
    assert re.search(r"Killed [1-9]\d* standbys, [1-9]\d* replacements .* [1-9]\d* guards", output)
