"""What a newcomer runs: `make install` and the examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vecenv
from support import ROOT, run_make, run_script


def shell(command, **variables):
    environment = {**os.environ, **variables}
    return subprocess.check_output(command, shell=True, text=True, env=environment)


@pytest.mark.long
def test_the_demo():
    output = shell(f"'{sys.executable}' '{ROOT}/examples/demo.py'")
    assert "300 of 300 batches" in output
    assert "WorkerKilledError" in output and len(re.findall(r"\dx\n", output)) == 3


@pytest.mark.parametrize(
    ("pretence", "message"),
    [
        ("sys.platform = 'darwin'", "needs CPython on Linux"),
        ("sys.implementation.name = 'pypy'", "needs CPython on Linux"),
        ("sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1", "not support free-threaded"),
    ],
)
def test_an_import_that_cannot_work_is_refused(pretence, message):
    output = run_script(f"""
        import numpy, sys, sysconfig
        {pretence}
        try:
            import vecenv
        except ImportError as error:
            print(error)
        assert "libvecenv" not in open("/proc/self/maps").read()
    """)
    assert message in output


@pytest.mark.timeout(600)
def test_make_install_serves_the_c_examples_and_gives_the_server(closing):
    prefix = Path("prefix").resolve()
    run_make("install", f"PREFIX={prefix}")
    variables = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    assert shell("pkg-config --modversion vecenv", **variables).strip() == vecenv.__version__
    flags = shell("pkg-config --cflags --libs vecenv", **variables).strip()

    output = shell(f"cc '{ROOT}/examples/learner.c' {flags} -o learner && ./learner")
    assert "was killed by SIGKILL" in output and int(output.split()[-1]) > 120_000

    shell(f"cc -shared -fPIC '{ROOT}/examples/corridor.c' -I'{prefix}/include' -o corridor.so")
    envs = closing(vecenv.make_vec("corridor.so", 2, length=2))
    envs.reset()
    assert [envs.step([1, 0])[1].tolist() for _ in range(2)] == [[0, 0], [1, 0]]

    server = prefix / "bin/vecenv-server"
    script = ROOT / "tests/packaging/remote_use.py"
    assert str(server) in shell(
        f"'{sys.executable}' '{script}' '{server}' --python '{sys.executable}'"
    )
    assert (prefix / "bin/vecenv-gateway").exists()

    needed = re.findall(r"NEEDED\s+(\S+)", shell(f"objdump -p '{prefix}/lib/libvecenv.so'"))
    assert all(re.match(r"(lib(c|dl|rt|pthread)\.so|ld-linux)", name) for name in needed)
    run_make("uninstall", f"PREFIX={prefix}")
    assert all(path.is_dir() for path in prefix.rglob("*"))
