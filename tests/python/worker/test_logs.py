"""An env's log records and warnings reach the learner, as they would in one process."""

import logging
import logging.handlers
import multiprocessing
import os
import threading
import warnings
from pathlib import Path

import pytest

from support import (
    ZEROS,
    Counter,
    Levels,
    be_killed,
    counters,
    kill_worker,
    make_from,
    once,
    run,
    run_script,
    segfault,
    standby_of,
    wait_until,
)

log = logging.getLogger("maze")


class MazeWarning(UserWarning):
    pass


def said(caplog):
    return [record.getMessage() for record in caplog.records if record.name.startswith("maze")]


def says(text, level=logging.WARNING):
    return lambda: logging.getLogger("maze.walls").log(level, "%s", text)


def warns(text, category=UserWarning):
    return lambda: warnings.warn(text, category, stacklevel=1)


@pytest.mark.parametrize("num_workers", [None, 2])
def test_each_record_arrives_with_its_call(make, context, caplog, num_workers):
    hooks = {name: says(name) for name in ("start", "reset", "step", "poke", "close")}
    envs = make(counters(3, **hooks), context=context, num_workers=num_workers)
    assert said(caplog) == ["env 3: start"]
    calls = (envs.reset, lambda: envs.step(ZEROS), lambda: envs.call("poke"), envs.close)
    for call, name in zip(calls, list(hooks)[1:]):
        caplog.clear()
        call()
        assert said(caplog) == [f"env 3: {name}"]
        assert (caplog.records[0].env_id, caplog.records[0].filename) == (3, "test_logs.py")


def test_levels_follow_the_learners(make, context, caplog):
    def is_enabled():
        return logging.getLogger("maze.walls").isEnabledFor(logging.DEBUG)

    envs = make(counters(step=says("low", logging.DEBUG), poke=is_enabled), context=context)
    envs.reset()
    envs.step(ZEROS)
    with caplog.at_level(logging.DEBUG, "maze"):
        envs.step(ZEROS)
        logging.disable(logging.INFO)
        try:
            envs.step(ZEROS)
        finally:
            logging.disable(logging.NOTSET)
    envs.step(ZEROS)
    assert said(caplog) == ["env 2: low"]
    assert envs.call("poke")[2] is False


def test_thousands_of_loggers_stop_no_pool(make, caplog, monkeypatch):
    for _ in range(3000):
        trial = logging.Logger(f"trial-{os.urandom(16).hex()}", logging.INFO)
        monkeypatch.setitem(logging.root.manager.loggerDict, trial.name, trial)
    envs = make(counters(poke=says("low", logging.DEBUG)))
    with caplog.at_level(logging.DEBUG, "maze"):
        envs.call("poke")
    assert said(caplog) == ["env 2: low"]


def test_the_learners_filters_and_handlers_run_once_and_in_the_learner(make, context, monkeypatch):
    def allow(record):
        with open("filtered", "a") as file:
            print(os.getpid(), file=file)
        return not record.getMessage().startswith("noise")

    handler = logging.FileHandler("log")
    monkeypatch.setattr(log, "handlers", [handler])
    monkeypatch.setattr(log, "filters", [allow])
    monkeypatch.setattr(log, "propagate", False)
    envs = make(counters(), context=context)
    envs.call_each("run", [(log.warning, text) for text in ("noise", "noise", "news", "noise")])
    handler.close()
    assert Path("log").read_text() == "env 2: news\n"
    assert Path("filtered").read_text().split() == [str(os.getpid())] * 4


def test_what_a_record_carries(make, caplog):
    def complain():
        try:
            {}["key"]
        except KeyError:
            log.exception("100%% %s", threading.Lock, extra={"at": [1], "lock": threading.Lock()})
        log.warning({"event": "wall"})
        log.warning("x" * (3 << 20))

    make(counters(poke=complain)).call("poke")
    first, structured, long = caplog.records
    assert first.getMessage().startswith("env 2: 100% <") and "KeyError: 'key'" in caplog.text
    assert first.at == [1] and "lock object" in first.lock
    assert first.processName == "Worker<AsyncVectorEnv>-2"
    assert structured.msg == {"event": "wall"} and len(long.msg) == len("env 2: ") + (3 << 20)


def test_a_thread_of_a_packed_worker(make, caplog):
    def in_a_thread():
        thread = threading.Thread(target=says("hello"))
        thread.start()
        thread.join()

    make(counters(poke=in_a_thread), num_workers=2).call("poke")
    assert said(caplog) == ["envs 2 to 3: hello"] and caplog.records[0].env_id is None


def test_an_envs_own_set_up_stands_and_doubles_nothing(context):
    Path("chatty.py").write_text(
        "import logging, sys, warnings\n"
        "log = logging.getLogger('chatty')\n"
        "log.addHandler(logging.StreamHandler(sys.stdout))\n"
        "log.setLevel(logging.INFO)\n"
        "log.propagate = False\n"
        "warnings.simplefilter('always', FutureWarning)\n"
    )
    output = run_script(f"""
        import logging, sys, warnings, chatty, vecenv
        from support import Counter
        sys.stderr = sys.stdout
        logging.basicConfig(format="root %(message)s")
        chatty.log.setLevel(logging.DEBUG)
        warnings.simplefilter("ignore", FutureWarning)
        def start():
            import chatty
            sys.stderr = sys.stdout
            own = logging.getLogger("own")
            own.addHandler(logging.FileHandler("own.log"))
            own.setLevel(logging.INFO)
        def poke():
            chatty.log.debug("one")
            logging.getLogger("own").info("two")
            logging.warning("three")
            warnings.warn("four", FutureWarning)
        envs = vecenv.AsyncVectorEnv([lambda: Counter(start=start, poke=poke)], context="{context}")
        envs.call("poke")
    """)
    assert output == "env 0: one\nroot env 0: two\nroot env 0: three\n"
    assert Path("own.log").read_text() == "two\n"


def test_an_env_that_logs_through_a_queue_is_heard_once(make, context, caplog):
    with multiprocessing.get_context("fork").Manager() as manager:
        queue = manager.Queue()

        def start():
            handler = logging.handlers.QueueHandler(queue)
            logging.basicConfig(handlers=[handler], level=logging.DEBUG, force=True)

        envs = make(counters(start=start, poke=says("low", logging.DEBUG)), context=context)
        envs.call("poke")
        envs.close()
        records = [queue.get() for _ in range(queue.qsize())]
    assert [own.levelname for own in records if own.name == "maze.walls"] == ["DEBUG"]
    assert said(caplog) == []


def test_a_librarys_basic_config_keeps_nothing_from_the_learner(make, caplog):
    def start():
        logging.basicConfig(level=logging.INFO, force=True)

    make(counters(start=start, poke=says("news", logging.INFO))).call("poke")
    assert said(caplog) == ["env 2: news"]


def test_a_handler_that_both_processes_set_up_gets_each_record_once(context):
    Path("shipped.py").write_text(
        "import logging\n"
        "class Ship(logging.Handler):\n"
        "    def emit(self, record):\n"
        "        print(record.getMessage().split()[-1], flush=True)\n"
        "log = logging.getLogger('shipped')\n"
        "log.addHandler(Ship())\n"
    )
    output = run_script(f"""
        import shipped, vecenv
        from support import Counter
        poke = lambda: shipped.log.warning("one")
        vecenv.AsyncVectorEnv([lambda: Counter(poke=poke)], context="{context}").call("poke")
    """)
    assert output == "one\n"


def test_an_envs_handler_keeps_what_the_learners_would_drop(make, context, monkeypatch):
    def start():
        logging.getLogger("maze.walls").addHandler(logging.FileHandler("log"))

    def poke():
        says("low")()
        says("high", logging.ERROR)()

    handler = logging.FileHandler("log")
    handler.setLevel(logging.ERROR)
    monkeypatch.setattr(log, "handlers", [handler])
    make(counters(start=start, poke=poke), context=context).call("poke")
    handler.close()
    assert Path("log").read_text() == "low\nenv 2: high\n"


def test_an_envs_handler_is_behind_the_filters_that_it_inherits(make, monkeypatch):
    def label(record):
        record.run = "first"
        return record.msg != "noise"

    def start():
        log.addHandler(logging.FileHandler("log"))
        log.handlers[-1].setFormatter(logging.Formatter("%(run)s %(message)s"))

    monkeypatch.setattr(log, "filters", [label])
    envs = make(lambda: Counter(start=start), 1, context="fork")
    for text in ("noise", "news"):
        envs.call("run", log.warning, text)
    assert Path("log").read_text() == "first news\n"


def test_a_record_brings_no_env_into_the_learner(make, caplog):
    make(counters(poke=lambda: log.warning("lost", extra={"who": [Counter()]}))).call("poke")
    assert isinstance(caplog.records[0].who, str) and "Counter" in caplog.records[0].who


def test_a_replay_says_nothing_again(make, caplog, recwarn, source):
    def effect(total):
        log.warning("step %d", total)
        warnings.warn(f"step {total}", stacklevel=1)

    envs = make_from(source, make, lambda: log.warning("built") or Levels(effect=effect), 1)
    envs.reset(seed=0)
    run(envs, 3)
    fault = kill_worker(envs, 0)
    run(envs, 1)
    assert (fault.recovery, fault.source) == ("replayed", source)
    steps = [f"env 0: step {total}" for total in (1, 2, 3, 4)]
    assert said(caplog) == ["env 0: built", *steps]
    assert [str(own.message) for own in recwarn if own.category is UserWarning] == steps


def test_a_call_that_logs_is_replayed(make, caplog):
    class Tuned(Levels):
        def tune(self):
            log.warning("tuned")
            self.level += 7

    envs = make_from("repeat", make, Tuned, 1)
    envs.reset(seed=0)
    envs.call("tune")
    run(envs, 1)
    assert kill_worker(envs, 0).exact
    assert envs.get_attr("level") == (7,) and said(caplog) == ["env 0: tuned"]


def test_an_env_that_logs_has_a_standby(make, context):
    envs = make(counters(reset=says("reset")), context=context)
    envs.reset()
    assert standby_of(envs, 2)


@pytest.mark.parametrize("death", [segfault, be_killed])
def test_last_words_come_before_the_fault(make, caplog, death):
    envs = make(counters(step=once("died", lambda: says("last words")() or death())))
    envs.reset()
    envs.step(ZEROS)
    wait_until(lambda: envs.faults and len(caplog.records) == 2)
    assert [record.name for record in caplog.records] == ["maze.walls", "vecenv"]


def test_a_record_that_a_death_cut_short_spoils_no_other(make, caplog):
    envs = make(counters(poke=says("whole")))
    os.write(envs._pool.lifetime.reports.descriptor, b"\ngASVJAAAAA")
    envs.call("poke")
    assert said(caplog) == ["env 2: whole"]


def test_records_that_were_read_take_no_memory(make, caplog):
    envs = make(counters(poke=says("x" * (1 << 20))))
    for _ in range(8):
        envs.call("poke")
    file = os.fstat(envs._pool.lifetime.reports.descriptor)
    assert len(said(caplog)) == 8 and file.st_blocks * 512 < 2 << 20 < file.st_size


def test_warnings_obey_the_learners_filters_of_the_moment(make, context):
    envs = make(counters(step=warns("a wall", MazeWarning)), context=context)
    envs.reset()
    for action, count in (("always", 3), ("default", 1), ("ignore", 0)):
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("ignore")
            warnings.filterwarnings(action, "a wall$", MazeWarning)
            run(envs, 3)
        facts = [(w.category, str(w.message), w.message.env_id, w.filename) for w in heard]
        assert facts == [(MazeWarning, "env 2: a wall", 2, __file__)] * count
    with pytest.warns(MazeWarning, match="a wall"):
        envs.step(ZEROS)
    with warnings.catch_warnings(), pytest.raises(MazeWarning, match="a wall"):
        warnings.simplefilter("error", UserWarning)
        envs.step(ZEROS)


def test_an_env_may_catch_its_own_warnings(make, recwarn):
    def catch():
        with warnings.catch_warnings(record=True) as heard:
            warns("private")()
        warnings.filterwarnings("ignore", "silenced")
        return len(heard)

    envs = make(lambda: Counter(poke=catch, step=warns("silenced")), 1)
    envs.reset()
    assert envs.call("poke") == (1,)
    warnings.simplefilter("always")
    run(envs, 1)
    assert not [own for own in recwarn if own.category is UserWarning]
