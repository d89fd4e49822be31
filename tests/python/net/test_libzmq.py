"""Where the server and the gateway get libzmq, and what they say if they cannot use it."""

import subprocess
from pathlib import Path

import psutil
import pytest
import zmq

from support import ROOT, run_script
from support.servers import NATIVE, run_server
from vecenv._learner import libzmq

# Every function is there, and says that it is of release 4.2.5.
OLD_RELEASE = """
#include "net/wire/abi.h"
#define PRESENT(result, name, ...) \\
    void name(int *major, int *minor, int *patch) { *major = 4, *minor = 2, *patch = 5; }
LIBZMQ_FUNCTIONS(PRESENT)
#ifdef WITH_SODIUM
LIBSODIUM_FUNCTIONS(PRESENT)
#endif
"""


def libzmq_of(process):
    return {part.path for part in process.memory_maps() if "/libzmq" in part.path}


def test_both_ends_use_pyzmqs(serve, connect):
    server = serve(NATIVE)
    connect(server).reset()
    (gateway,) = [own for own in psutil.Process().children() if own.name() == "vecenv-gateway"]
    assert zmq.has("curve")
    pyzmqs = libzmq_of(psutil.Process())
    assert libzmq_of(gateway) == libzmq_of(psutil.Process(server.process.pid)) == pyzmqs != set()


def test_a_local_pool_does_not_load_it():
    run_script("""
        import vecenv
        vecenv.make_vec("CartPole-v1").reset()
        assert "libzmq" not in open("/proc/self/maps").read()
    """)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (None, "cannot open shared object file"),
        ("-UWITH_SODIUM", "has no sodium_init"),
        ("-DWITH_SODIUM", "is of release 4.2.5"),
    ],
)
def test_both_ends_say_why_one_is_unfit(build, cause, serve, connect, monkeypatch):
    server = serve(NATIVE)
    library = str(Path("libzmq.so").resolve())
    if build:
        command = ["cc", "-shared", "-fPIC", build, f"-I{ROOT}", "-xc", "-", "-o", library]
        subprocess.run(command, input=OLD_RELEASE, text=True, check=True)
    for flags in (["--env", NATIVE], ["--keygen", "name"]):
        attempt = run_server(*flags, "--libzmq", library)
        assert attempt.returncode == 1 and cause in attempt.stderr and library in attempt.stderr
    assert not list(Path().glob("name.*"))

    monkeypatch.setattr(libzmq, "files", lambda: library)
    with pytest.raises(OSError, match=f"{cause}.*needs libzmq 4.3"):
        connect(server)
