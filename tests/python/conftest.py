import ctypes
import re
import resource
import signal

import psutil
import pytest
from hypothesis import HealthCheck, settings

import vecenv
from support import SOURCES, is_gone, matrices
from support.servers import NATIVE, Server

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

# A shell ignores it in a background job, and so would each script that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

# After one failed allocation glibc moves a thread to another arena, whose top it cannot trim. What
# a forked worker seems to allocate would then depend on the tests that ran before.
M_ARENA_MAX = -8
ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)

# They last as long as Python. From 3.14 on, Gymnasium's own class starts the second.
DAEMONS = re.compile(r"multiprocessing\.(resource_tracker|forkserver)")


def pytest_report_header():
    return f"cases of the large matrices: {matrices.CHOICE}"


@pytest.hookimpl(tryfirst=True)  # before -m looks at the marks
def pytest_collection_modifyitems(config, items):
    left_out = matrices.left_out_of(items)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
    matrices.mark_long_cases(items)


@pytest.fixture
def closing():
    """Closes what it is given when the test ends, and checks that no process is left."""
    before = set(psutil.Process().children(recursive=True))
    pools = []
    yield lambda envs: pools.append(envs) or envs
    processes = set(psutil.Process().children(recursive=True)) - before
    for envs in pools:
        envs.close()
    left = [p for p in processes if not is_gone(p.pid) and not DAEMONS.search(str(p.cmdline()))]
    assert not left


@pytest.fixture
def make(closing):
    """Makes a pool of four envs from one factory, or from a list of them."""

    def make(factory, num_envs=4, **options):
        factories = factory if isinstance(factory, list) else [factory] * num_envs
        return closing(vecenv.AsyncVectorEnv(factories, **{"context": "fork", **options}))

    return make


@pytest.fixture
def serve(closing):
    """Starts a server, which must end cleanly when the test does."""
    started = []

    def serve(env=NATIVE, *flags, **options):
        started.append(Server(env, *flags, **options))
        return started[-1]

    yield serve
    for server in started:
        server.stop()


@pytest.fixture
def connect(serve):
    """Makes a pool on one server or a list of them, and closes it before they stop."""
    pools = []

    def connect(servers, num_envs=4, **options):
        each = servers if isinstance(servers, list) else [servers]
        pools.append(vecenv.RemoteVectorEnv([own.endpoint for own in each], num_envs, **options))
        return pools[-1]

    yield connect
    for envs in pools:
        envs.close()


@pytest.fixture(params=["fork", "forkserver", pytest.param("spawn", marks=pytest.mark.long)])
def context(request):
    return request.param


@pytest.fixture(params=["NextStep", "SameStep", "Disabled"])
def mode(request):
    return request.param


@pytest.fixture(params=SOURCES)
def source(request):
    return request.param


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
