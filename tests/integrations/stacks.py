"""What the tests of the classes for other stacks share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from support import TESTS

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "disabled"}
RUN = ["-m", "vecenv", "run"]


def python(*words, **variables):
    """What it printed, and its errors."""
    path = os.pathsep.join([str(TESTS), os.getcwd()])
    environment = {**os.environ, **OFFLINE, "PYTHONPATH": path, **variables}
    done = subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout, done.stderr


def write(name, source):
    Path(name).write_text(textwrap.dedent(source))
