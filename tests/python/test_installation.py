"""What a newcomer runs: the installs, the examples and the docs' code."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vecenv
from support import ROOT, run_script

DOCS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{index}")
    for page in DOCS
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


def shell(command, **variables):
    environment = {**os.environ, "MAKEFLAGS": "", **variables}
    return subprocess.check_output(command, shell=True, text=True, env=environment)


@pytest.mark.parametrize("code", EXAMPLES)
def test_the_docs_python_runs(code):
    run_script(code)


def test_the_demo():
    output = shell(f"'{sys.executable}' '{ROOT}/examples/demo.py'")
    assert "300 of 300 batches" in output
    assert "WorkerKilledError" in output and len(re.findall(r"\dx\n", output)) == 3


@pytest.mark.timeout(600)
def test_pip_install_gives_a_whole_package():
    shell(f"'{sys.executable}' -m pip install --quiet --no-deps --target site '{ROOT}'")
    Path("use.py").write_text(
        "import psutil, vecenv\n"
        "vecenv.make_vec('CartPole-v1', context='spawn').reset()\n"
        "envs = vecenv.make_vec('native/CartPole-v1')\n"
        "print(vecenv.__file__, psutil.Process(envs.worker_pids[0]).exe(), sep='\\n')\n"
        "print(vecenv.get_include())"
    )
    site = Path("site").resolve()
    paths = shell(f"'{sys.executable}' use.py", PYTHONPATH=str(site)).splitlines()
    assert [site in Path(path).parents for path in paths] == [True] * 3
    shell(f"cc -shared -fPIC '{ROOT}/examples/corridor.c' -I'{paths[2]}' -o corridor.so")


@pytest.mark.timeout(600)
def test_make_install_serves_the_c_examples(closing):
    prefix = Path("prefix").resolve()
    shell(f"make -s -C '{ROOT}' install PREFIX='{prefix}'")
    variables = {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    assert shell("pkg-config --modversion vecenv", **variables).strip() == vecenv.__version__
    flags = shell("pkg-config --cflags --libs vecenv", **variables).strip()

    output = shell(f"cc '{ROOT}/examples/learner.c' {flags} -o learner && ./learner")
    assert "was killed by SIGKILL" in output and int(output.split()[-1]) > 120_000

    shell(f"cc -shared -fPIC '{ROOT}/examples/corridor.c' -I'{prefix}/include' -o corridor.so")
    envs = closing(vecenv.make_vec("corridor.so", 2, length=2))
    envs.reset()
    assert [envs.step([1, 0])[1].tolist() for _ in range(2)] == [[0, 0], [1, 0]]

    needed = re.findall(r"NEEDED\s+(\S+)", shell(f"objdump -p '{prefix}/lib/libvecenv.so'"))
    assert all(re.match(r"(lib(c|dl|rt|pthread)\.so|ld-linux)", name) for name in needed)
    shell(f"make -s -C '{ROOT}' uninstall PREFIX='{prefix}'")
    assert all(path.is_dir() for path in prefix.rglob("*"))
