"""What a worker inherits, and what it does not."""

import multiprocessing
import os
import signal
import subprocess
import sys
import textwrap
import threading
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl

from support import ZEROS, Counter, counters, kill_worker, run_script, wait_until
from vecenv._common import bridge

NOTEBOOK = """
    import enum, gymnasium, sys, vecenv
    print("main ran")
    sys.path.append("extra")
    class Colour(enum.Enum):
        RED = 1
    class Trouble(Exception):
        pass
    class Mine(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(9)
        def reset(self, *, seed=None, options=None):
            import on_the_extra_path
            return on_the_extra_path.NUMBER, {{"colour": Colour.RED}}
        def check(self, colour):
            if colour is Colour.RED:
                raise Trouble
    gymnasium.register("ByClass-v0", Mine)
    gymnasium.register("ByName-v0", "__main__:Mine")
    factories = [Mine, lambda: gymnasium.make("ByClass-v0"), lambda: gymnasium.make("ByName-v0")]
    envs = vecenv.AsyncVectorEnv(factories, context="{}")
    observations, infos = envs.reset()
    try:
        envs.call("check", Colour.RED)
    except Trouble:
        print(observations, infos["colour"][0] is Colour.RED)
"""


@pytest.mark.mostly_long
@pytest.mark.parametrize("has_file", [True, False])
def test_a_script_with_no_main_guard_or_no_file(context, has_file):
    Path("extra").mkdir()
    Path("extra/on_the_extra_path.py").write_text("NUMBER = 7")
    source = textwrap.dedent(NOTEBOOK.format(context))
    output = (
        run_script(source)
        if has_file
        else subprocess.check_output([sys.executable, "-"], input=source, text=True)
    )
    assert output == "main ran\n[7 7 7] True\n"


def test_no_env_is_built_in_the_learner_or_twice(make, context):
    def start():
        with open("pids", "a") as file:
            print(os.getpid(), file=file)

    envs = make(lambda: Counter(start=start), context=context)
    assert sorted(map(int, Path("pids").read_text().split())) == sorted(envs.worker_pids)


def draws(envs):
    return envs.call("run", lambda: np.random.random())


def test_each_worker_has_its_own_numpy_stream(make, context):
    def factory():
        np.random.random(1000)
        return Counter()

    np.random.seed(1)
    first, second = (draws(make(factory, context=context)) for _ in range(2))
    assert len(set(first)) == 4 and first == second
    assert np.random.random() == np.random.RandomState(1).random()
    assert not set(draws(make(factory, context=context))) & set(first)


def test_a_factorys_own_seed_stands(make, context):
    def factory():
        np.random.seed(1)
        return Counter()

    np.random.seed(1)
    assert draws(make(factory, context=context)) == (np.random.RandomState(1).random(),) * 4


def test_worker_env(make, context, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "3")
    monkeypatch.setenv("DROPPED", "yes")

    def variables(index):
        return {"RANK": index, "DROPPED": None} if index == 0 else {"OTHER": "x"}

    def read():
        names = ("RANK", "DROPPED", "OTHER", "OMPI_COMM_WORLD_RANK")
        return subprocess.getoutput("echo " + ",".join(f"${name}" for name in names))

    envs = make(Counter, context=context, num_workers=2, worker_env=variables)
    kill_worker(envs, 3)
    envs.reset()
    assert envs.call("run", read) == ("0,,,",) * 2 + (",yes,x,",) * 2
    assert "RANK" not in os.environ and "OMPI_COMM_WORLD_RANK" in os.environ
    envs = make(Counter, context=context, worker_env={"RANK": "all"})
    assert envs.call("run", os.getenv, "RANK") == ("all",) * 4


def blas_threads():
    return {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}


def test_workers_get_one_thread_unless_the_user_chose(make, context, monkeypatch):
    for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    before = blas_threads()
    assert make(Counter, 1, context=context).call("run", blas_threads) == ({1},)
    assert blas_threads() == before
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    envs = make(Counter, 1, context=context)
    assert envs.call("run", os.getenv, "OPENBLAS_NUM_THREADS") == (None,)
    assert envs.call("run", os.getenv, "OMP_NUM_THREADS") == ("2",)


@pytest.mark.mostly_long
@pytest.mark.parametrize("context", ["fork", "forkserver"])
@pytest.mark.parametrize(
    "obstacle", [None, "thread", "port", "generator", "variable", "worker_env"]
)
def test_imports_are_shared_unless_that_is_unsafe(make, monkeypatch, context, obstacle):
    source = "import os, threading, time\nprint(end='.', file=open('imports', 'a'), flush=True)\n"
    source += "os.environ['SET_BY_THE_MODULE'] = '1'\n"
    source += {
        "thread": "threading.Thread(target=time.sleep, args=(600,), daemon=True).start()",
        "port": "import socket; listener = socket.socket()",
        "generator": "import numpy\nclass Env: rng = numpy.random.default_rng()",
    }.get(obstacle, "")
    Path("heavy.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())

    def factory():
        if obstacle == "variable":
            os.environ["BACKEND"] = "egl"
        __import__("heavy")
        return Counter()

    variables = (lambda index: {"INDEX": index}) if obstacle == "worker_env" else None
    make(factory, 6, context=context, worker_env=variables)
    assert os.path.getsize("imports") == (6 if obstacle else 2) and "heavy" not in sys.modules


def test_the_learners_signal_handlers_do_not_run_in_workers(make):
    previous = signal.signal(signal.SIGALRM, lambda *_: Path("handled").touch())
    try:
        envs = make(Counter)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert kill_worker(envs, 0, signal.SIGALRM).signal == signal.SIGALRM
    assert not Path("handled").exists()


def test_a_queue_that_is_in_use_works_in_forked_workers(make):
    queue = multiprocessing.get_context("fork").Queue()
    queue.put("learner")
    make(counters(close=lambda: queue.put("worker"))).close()
    assert {queue.get(timeout=30), queue.get(timeout=30)} == {"learner", "worker"}


def test_a_factory_that_holds_a_queue_needs_fork(make):
    queue = multiprocessing.get_context("spawn").Queue()
    with pytest.raises(TypeError, match="fork"):
        make(counters(start=lambda: queue.put(1)), context="spawn")


def test_metadata_that_cannot_be_pickled_is_left_out(make):
    def factory():
        env = Counter()
        env.metadata = {"lock": threading.Lock(), "render_fps": 5}
        return env

    assert list(make(factory).metadata) == ["render_fps", "autoreset_mode"]


def test_a_factory_may_hold_an_event(make, context):
    event = multiprocessing.get_context(context).Event()
    make(counters(start=lambda: event.set()), context=context)
    assert event.is_set()


def test_an_envs_threads_run_while_its_worker_is_idle(make):
    def answer():
        wait_until(Path("question").exists)
        Path("answer").touch()

    make(counters(poke=lambda: threading.Thread(target=answer).start())).call("poke")
    Path("question").touch()
    wait_until(Path("answer").exists)


def test_output_appears_once(context):
    output = run_script(f"""
        import vecenv
        from support import counters
        print("before")
        vecenv.AsyncVectorEnv(counters(start=lambda: print("env")), context="{context}").close()
    """)
    assert sorted(output.split()) == ["before", "env"]


@pytest.mark.parametrize("limit", [1, 2])
def test_max_concurrency(make, limit):
    def step():
        mine = Path(f"running {os.getpid()}")
        mine.touch()
        wait_until(lambda: len(list(Path().glob("running *"))) >= limit or Path("met").exists())
        Path("met").touch()
        os.sched_yield()
        assert len(list(Path().glob("running *"))) <= limit
        mine.unlink()

    envs = make(lambda: Counter(step=step), max_concurrency=limit)
    envs.reset()
    for count in range(1, 30):
        assert envs.step(ZEROS)[0][:, 1].tolist() == [count] * 4


@pytest.mark.parametrize("num_workers", [1, 4])
def test_pinned_workers_and_their_replacements_share_out_the_inherited_cores(make, num_workers):
    allowed = sorted(os.sched_getaffinity(0))
    envs = make(Counter, num_workers=num_workers, pin_workers=True)
    kill_worker(envs, 3)
    shares = min(num_workers, len(allowed))
    wanted = [set(allowed[env * num_workers // 4 % shares :: shares]) for env in range(4)]
    assert list(envs.call("run", os.sched_getaffinity, 0)) == wanted
    assert os.sched_getaffinity(0) == set(allowed)


def test_a_narrow_affinity_bounds_auto_and_pinning(make):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(allowed)})
    try:
        packed, pinned = make(Counter, num_workers="auto"), make(Counter, pin_workers=True)
    finally:
        os.sched_setaffinity(0, allowed)
    assert packed.num_workers == 1
    assert pinned.call("run", os.sched_getaffinity, 0) == ({max(allowed)},) * 4


def test_the_ranks_of_a_job_share_the_cores(make, monkeypatch):
    def count(ranks):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
        return bridge.auto_workers((None, 10_000))

    alone = count("1")
    assert [count(text) for text in ("", "none", "0", "-2")] == [alone] * 4
    assert alone == 1 or count("2") < alone
    assert count("10000") == make(Counter, num_workers="auto").num_workers == 1


def test_the_commands_libraries_stay_out_of_the_learner_and_its_workers():
    script = """
        import sys, gymnasium, vecenv

        def factory():
            env = gymnasium.make("CartPole-v1")
            env.loaded = lambda: sorted({"psutil", "rich"} & set(sys.modules))
            return env

        envs = vecenv.AsyncVectorEnv([factory], context="forkserver")
        print(factory().loaded(), *envs.call("loaded"))
    """
    assert run_script(script).strip() == "[] []"
