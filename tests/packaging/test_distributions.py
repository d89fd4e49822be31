"""What `make dist` left in dist/, installed as a user would. `make test-dist` runs this."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.version import Version

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
OLD_SYSTEM = [sys.executable, HERE / "old_system.py", sys.base_prefix]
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
WHAT_THE_SYSTEM_HAS = """
import ctypes, errno, os
libc = ctypes.CDLL(None, use_errno=True)
def show(result):
    print(errno.errorcode[ctypes.get_errno()] if result < 0 else "works")
print(os.confstr("CS_GNU_LIBC_VERSION"))
for memfd_pidfd_clone3_and_close_range in (319, 434, 435, 436):
    show(libc.syscall(memfd_pidfd_clone3_and_close_range, -1, 0, 0))
show(libc.madvise(None, 0, 18))
show(libc.waitid(os.P_ALL, 0, None, os.WEXITED | 0x40000000))
show(libc.open(b"/proc/self/smaps_rollup", 0))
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
def only_a_compiler(tmp_path_factory):
    """Variables under which there is no make, no CUDA, and no header but libc's."""
    folder = tmp_path_factory.mktemp("bin")
    compiler = shlex.split(os.environ["OLD_CC"])
    for name in (compiler[0], "as", "ld", "git"):
        (folder / Path(name).name).symlink_to(shutil.which(name))
    for header in ("zmq.h", "sodium.h"):
        command = [*compiler, "-E", "-include", header, "-xc", os.devnull]
        assert "No such file" in subprocess.run(command, capture_output=True, text=True).stderr
    return {"PATH": str(folder), "CC": shlex.join(compiler)}


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    return folder


@pytest.fixture
def install(venv):
    def install(*source, launcher=(), **variables):
        pip = [venv / "bin/pip", "install", "--quiet", "--no-cache-dir", "--no-compile", *source]
        run(*launcher, *pip, **variables)
        return next(venv.glob("lib/*/site-packages/vecenv"))

    yield install
    run(venv / "bin/pip", "uninstall", "--quiet", "--yes", "vecenv")
    assert not [*venv.glob("lib/*/site-packages/vecenv*"), *venv.glob("bin/vecenv*")]


def assert_works(venv, package, launcher=()):
    """With nothing at all on the PATH."""
    python = [*launcher, venv / "bin/python"]
    Path("example.py").write_text(FIRST_EXAMPLE)
    assert "was killed by SIGKILL" in run(*python, "example.py", PATH="")
    files = run(*python, "-c", FILES_IN_USE, PATH="").splitlines()
    assert [package in Path(file).parents for file in files] == [True] * 4
    version = WHEEL.name.split("-")[1]
    assert run(*launcher, venv / "bin/vecenv", "--version", PATH="") == f"vecenv {version}\n"
    assert (package / "py.typed").exists()
    include = run(*python, "-c", "import vecenv; print(vecenv.get_include())").strip()
    run("cc", "-shared", "-fPIC", ROOT / "examples/corridor.c", "-I", include, "-o", "corridor.so")


def assert_serves(venv, package, launcher=()):
    """With CURVE, and pyzmq's libzmq at both ends. Returns that."""
    command = [*launcher, venv / "bin/python", HERE / "remote_use.py", "vecenv-server"]
    output = run(*command, PATH=str(venv / "bin"))
    programs, libraries = zip(*(map(Path, line.split()) for line in output.splitlines()))
    assert programs == (package / "_lib/vecenv-gateway", package / "_lib/vecenv-server")
    (library,) = set(libraries)
    assert library.parent == package.with_name("pyzmq.libs")
    return library


def test_the_old_system_is_old():
    glibc, *calls = run(*OLD_SYSTEM, sys.executable, "-c", WHAT_THE_SYSTEM_HAS).splitlines()
    assert (glibc, calls) == ("glibc 2.28", ["ENOSYS"] * 4 + ["EINVAL"] * 2 + ["ENOENT"])


def test_the_wheel_works_on_an_old_system_with_no_compiler_or_network(venv, install):
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_28")]
    run(venv / "bin/pip", "download", "--quiet", "--only-binary=:all:", *platforms, WHEEL)
    package = install("--no-index", "--find-links=.", "vecenv", launcher=OLD_SYSTEM, PATH="")
    assert_works(venv, package, OLD_SYSTEM)
    assert_serves(venv, package, OLD_SYSTEM)


def test_the_server_survives_an_upgrade_of_pyzmq(venv, install):
    package = install(WHEEL)
    libraries = set()
    for wanted in (f"pyzmq=={oldest_claimed()['pyzmq']}", "pyzmq"):
        run(venv / "bin/pip", "install", "--quiet", "--no-compile", "--upgrade", wanted)
        libraries.add(assert_serves(venv, package))
    assert len(libraries) == 2


# Unoptimized, to build faster: the wheel is the optimized build of the same sources.
@pytest.mark.parametrize("source", [SDIST, f"git+{ROOT.as_uri()}"], ids=["sdist", "git"])
def test_an_install_from_source_needs_only_a_compiler(venv, install, only_a_compiler, source):
    package = install(source, CFLAGS="-O0", **only_a_compiler)
    assert_works(venv, package)
    assert_serves(venv, package)


def test_the_wheel_is_for_every_python_and_needs_only_glibc():
    assert re.search(rf"-cp39-abi3-\S*manylinux_2_28_{platform.machine()}\.whl$", WHEEL.name)
    zipfile.ZipFile(WHEEL).extractall()
    binaries = [path for path in Path().rglob("*") if path.is_file() and is_elf(path)]
    needed = set(re.findall(r"NEEDED\s+(\S+)", run("objdump", "-p", *binaries)))
    outside = needed - {path.name for path in binaries}
    assert {path.parent for path in binaries} == {Path("vecenv/_lib")}
    assert "libc.so.6" in outside
    assert [
        name for name in outside if not re.match(r"ld-linux|lib(c|dl|m|pthread|rt)\.so", name)
    ] == []


def oldest_claimed():
    with zipfile.ZipFile(WHEEL) as wheel:
        (name,) = (name for name in wheel.namelist() if name.endswith("/METADATA"))
        needs = re.findall(r"(?m)^Requires-Dist: ([^;\n]+)$", wheel.read(name).decode())
    return {name: Version(least) for name, least in (need.split(">=") for need in needs)}


def test_the_oldest_versions_that_are_claimed_are_those_that_are_tested():
    tested = dict(re.findall(r"(?m)^(\S+)==(\S+)", (HERE / "oldest.txt").read_text()))
    claimed = oldest_claimed()
    assert "numpy" in claimed
    assert {name: Version(tested[name]) for name in claimed} == claimed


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
        ("os.environ.update(PATH='', CC='gcc -m64')", "without gcc."),
        ("os.environ.update(CC='false')", "false failed on "),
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
