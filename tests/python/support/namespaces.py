"""Runs tests in a network namespace of their own, from which nothing outside can be reached."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support import TESTS

UNSHARE = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]


def run_isolated(path, **variables):
    if subprocess.run([*UNSHARE, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user may not make a network namespace")
    variables["PATH"] = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    variables["PYTHONPATH"] = str(TESTS)
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", path]
    subprocess.run([*UNSHARE, *inside, *tests], env=os.environ | variables, check=True)


def assert_isolated():
    """A new namespace may also have the kernel's tunnel devices, which are down."""
    assert len(Path("/proc/net/route").read_text().splitlines()) <= 1
    assert not any(name.startswith(("e", "w")) for _, name in socket.if_nameindex())
