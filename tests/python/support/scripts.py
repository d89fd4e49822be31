"""Running code in a process of its own."""

import contextlib
import inspect
import multiprocessing
import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
# On PYTHONPATH, it lets another process import the envs of the tests.
TESTS = ROOT / "tests/python"


@contextlib.contextmanager
def start_script(source, **options):
    """Waits for it at the end of the block, or kills it if the block fails."""
    Path("script.py").write_text(textwrap.dedent(source))
    environment = {**os.environ, "PYTHONPATH": str(TESTS)}
    with subprocess.Popen(
        [sys.executable, "script.py"], env=environment, stdout=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise


def run_script(source):
    with start_script(source) as process:
        output = process.communicate(timeout=110)[0]
    assert process.returncode == 0
    return output


def in_a_fork(test):
    """For a test that changes its process for good."""

    def run(*args, **kwargs):
        process = multiprocessing.get_context("fork").Process(target=test, args=args, kwargs=kwargs)
        process.start()
        process.join()
        assert process.exitcode == 0

    run.__signature__ = inspect.signature(test)
    return run


def run_make(*arguments):
    """One at a time, since tests that run side by side build the same files."""
    command = ["flock", ROOT / "Makefile", "make", "-s", "-C", ROOT, *arguments]
    subprocess.check_call(command, env={**os.environ, "MAKEFLAGS": ""})
