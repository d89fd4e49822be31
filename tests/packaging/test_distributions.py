"""What `make dist` left in dist/, installed as a user would. `make test-dist` runs this."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
(WHEEL,) = ROOT.glob("dist/vecenv-*.whl")
(SDIST,) = ROOT.glob("dist/vecenv-*.tar.gz")
FIRST_EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
FILES_IN_USE = """
import os, vecenv
vecenv.make_vec("CartPole-v1", context="spawn").reset()
envs = vecenv.make_vec("native/CartPole-v1")
print(vecenv.__file__, os.readlink(f"/proc/{envs.worker_pids[0]}/exe"), sep="\\n")
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libvecenv" in line}, sep="\\n")
"""

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def _outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*command, **variables):
    """Inherits only what pip may need to reach its index."""
    ours = re.compile(r"CUDA|NVIDIA|LD_|PYTHON|MAKE|MFLAGS|WERROR|C_INCLUDE_PATH|CPATH")
    inherited = {name: value for name, value in os.environ.items() if not ours.match(name)}
    return subprocess.check_output(command, text=True, env={**inherited, **variables})


@pytest.fixture(scope="module")
def path_without_cuda(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bin")
    programs = {path.name: path for part in os.get_exec_path({}) for path in Path(part).iterdir()}
    for name, path in programs.items():
        if not re.match("nv|cuda|ptxas", name):
            (folder / name).symlink_to(path)
    return str(folder)


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder


@pytest.fixture
def install(venv, path_without_cuda):
    def install(source, **variables):
        pip = [venv / "bin/pip", "install", "--quiet", "--no-cache-dir", "--no-compile", source]
        run(*pip, **{"PATH": path_without_cuda, **variables})
        return next(venv.glob("lib/*/site-packages/vecenv"))

    yield install
    run(venv / "bin/pip", "uninstall", "--quiet", "--yes", "vecenv")
    assert not [*venv.glob("lib/*/site-packages/vecenv*"), *venv.glob("bin/vecenv*")]


def assert_works(venv, package):
    """With nothing at all on the PATH."""
    Path("example.py").write_text(FIRST_EXAMPLE)
    assert "was killed by SIGKILL" in run(venv / "bin/python", "example.py", PATH="")
    files = run(venv / "bin/python", "-c", FILES_IN_USE, PATH="").splitlines()
    assert [package in Path(file).parents for file in files] == [True] * 4
    version = WHEEL.name.split("-")[1]
    assert run(venv / "bin/vecenv", "--version", PATH="") == f"vecenv {version}\n"
    assert (package / "py.typed").exists()
    include = run(venv / "bin/python", "-c", "import vecenv; print(vecenv.get_include())").strip()
    run("cc", "-shared", "-fPIC", ROOT / "examples/corridor.c", "-I", include, "-o", "corridor.so")


def assert_serves(venv, package):
    """Returns the folders that the gateway and the server took libzmq from."""
    script = Path(__file__).with_name("remote_use.py")
    output = run(venv / "bin/python", script, "vecenv-server", PATH=str(venv / "bin"))
    programs, libraries = zip(*(map(Path, line.split()) for line in output.splitlines()))
    assert programs == (package / "_lib/vecenv-gateway", package / "_lib/vecenv-server")
    return {library.parent for library in libraries}


def test_the_wheel_needs_no_compiler_and_no_libzmq(venv, install):
    package = install(WHEEL, PATH="")
    assert_works(venv, package)
    assert assert_serves(venv, package) == {package.with_name("vecenv.libs")}


# Unoptimized, to build faster: the wheel is the optimized build of the same sources.
@pytest.mark.parametrize("source", [SDIST, f"git+{ROOT.as_uri()}"], ids=["sdist", "git"])
def test_an_install_from_source(venv, install, source):
    package = install(source, CFLAGS="-O0")
    assert_works(venv, package)
    assert_serves(venv, package)


def test_without_libzmq_local_pools_work_and_the_rest_says_what_it_needs(venv, install):
    Path("zmq.h").write_text("#error as if it were absent\n")
    assert_works(venv, install(SDIST, CFLAGS="-O0", CPPFLAGS=f"-I{Path.cwd()}"))
    client = "import socket, vecenv\nmute = socket.create_server(('127.0.0.1', 0))\n"
    client += "vecenv.RemoteVectorEnv('tcp://%s:%d' % mute.getsockname(), reconnect_timeout=1)"
    for command in ([venv / "bin/vecenv-server", "--help"], [venv / "bin/python", "-c", client]):
        attempt = subprocess.run(command, env={"PATH": ""}, capture_output=True, text=True)
        assert attempt.returncode == 1
        assert "Install libzmq3-dev and libsodium-dev" in attempt.stderr


def test_the_wheel_is_for_every_python_and_needs_only_the_base_system():
    assert re.search(rf"-cp39-abi3-manylinux\S+_{platform.machine()}\.whl$", WHEEL.name)
    zipfile.ZipFile(WHEEL).extractall()
    binaries = [path for path in Path().rglob("*") if path.is_file() and is_elf(path)]
    needed = set(re.findall(r"NEEDED\s+(\S+)", run("objdump", "-p", *binaries)))
    outside = needed - {path.name for path in binaries}
    base = r"ld-linux|lib(c|dl|m|pthread|rt|resolv|gcc_s|stdc\+\+)\.so"
    assert "libc.so.6" in outside
    assert [name for name in outside if not re.match(base, name)] == []


def test_each_bundled_library_comes_with_its_terms():
    zipfile.ZipFile(WHEEL).extractall()
    (folder,) = Path().glob("*.dist-info/licenses/bundled")
    packages = dict(re.findall(r"(?m)^(\S+): (\S+), from", (folder / "README").read_text()))
    assert set(packages) == set(os.listdir("vecenv.libs"))
    assert all((folder / package / "copyright").exists() for package in packages.values())
    assert "libzmq5" in packages.values()


def is_elf(path):
    return path.read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("pretence", "message"),
    [
        ("sys.platform = 'darwin'", "only on Linux, not on darwin"),
        ("platform.machine = lambda: 's390x'", "not a 64-bit Python on s390x"),
        ("sys.maxsize = 2**31 - 1", "not a 32-bit Python"),
        ("sys.implementation.name = 'pypy'", "needs CPython, not pypy"),
        ("sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1", "not support free-threaded"),
        ("os.environ.update(PATH='', CC='gcc -m64')", "without gcc and make"),
        ("sysconfig.get_path = lambda name: 'absent'", "without Python's headers"),
    ],
)
def test_a_build_that_cannot_work_is_refused(pretence, message):
    shutil.unpack_archive(SDIST)
    (source,) = Path().iterdir()
    script = "import os, platform, sys, sysconfig, hatchling.build, hatchling.builders.wheel\n"
    script += f"{pretence}\nhatchling.build.build_wheel('out')"
    build = subprocess.run(
        [sys.executable, "-c", script], cwd=source, capture_output=True, text=True
    )
    assert build.returncode == 1 and not list(source.glob("out/*"))
    assert message in build.stderr and "Traceback" not in build.stderr
