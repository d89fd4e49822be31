"""No cost grows faster than the job. These count work and bytes; bench/growth.py takes times."""

import ctypes
import mmap
import os
import signal
import zlib

import numpy as np
import pytest

from support import Counter, Fixed, kill_worker, run, threaded
from support.caps import MIB, capped
from support.checkpointed import Declared, Holder
from vecenv._common import bridge
from vecenv._worker.checkpoint import fingerprint, writer


class Key(str):
    comparisons = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        Key.comparisons += 1
        return str.__eq__(self, other)


def with_own_keys(make, count, kind):
    """The last env has the first one's keys, backwards."""
    keys = [[kind(f"{env}/{key}") for key in range(count)] for env in range(2)]
    infos = [dict.fromkeys(own, env) for env, own in enumerate([*keys, keys[0][::-1]])]
    envs = make([lambda info=info: Fixed(info=info) for info in infos], num_workers=1)
    Key.comparisons = 0
    infos = envs.reset()[1]
    envs.close()
    assert len(infos) == 4 * count
    assert infos["0/7"].tolist() == [0, 0, 2] and infos["_1/7"].tolist() == [False, True, False]


def test_an_info_key_is_not_compared_with_all_the_others(make):
    with_own_keys(make, 300, Key)
    assert Key.comparisons < 2 * 300


@capped(room=512 * MIB, seconds=10)
def test_infos_with_very_many_keys(make):
    with_own_keys(make, 80_000, str)


@capped(seconds=10)
def test_set_attr_with_very_many_names(make):
    envs = make(threaded(Declared), 1, replay_bytes=3000)
    for number in range(30_000):
        envs.set_attr(f"name{number}", number)
    envs.set_attr("name7", "latest")
    envs.reset()
    assert kill_worker(envs, 0).source == "checkpoint"
    assert envs.get_attr("name7") + envs.get_attr("name29999") == ("latest", 29_999)
    envs.close()


# What envs hold


@pytest.fixture
def looked_at(monkeypatch):
    """How many bytes a worker has taken digests of. It is shared with those forked later."""
    total = np.frombuffer(mmap.mmap(-1, 8), np.int64)

    def counting(function):
        def counted(*args):
            total[0] += max(memoryview(own).nbytes for own in args if not is_other(own))
            return function(*args)

        return counted

    def is_other(argument):
        return isinstance(argument, (int, fingerprint._Hash))

    monkeypatch.setattr(fingerprint._Hash, "write", counting(fingerprint._Hash.write))
    monkeypatch.setattr(zlib, "crc32", counting(zlib.crc32))
    return total


WORDS = [f"word{number}" for number in range(20_000)]
SHARED = {
    "dict": lambda: dict(zip(WORDS, range(len(WORDS)))),
    "nested": lambda: {"words": list(WORDS)},
    "set": lambda: set(WORDS),
    "tuple": lambda: tuple(WORDS),
    "text": lambda: " ".join(WORDS),
    "array": lambda: np.arange(50_000),
}


@pytest.mark.parametrize("kind", SHARED)
def test_what_packed_envs_share_is_looked_at_once_for_all(make, looked_at, kind):
    shared, amounts = SHARED[kind](), []
    for num_envs in (1, 16):
        looked_at[0] = 0
        envs = make(lambda: Declared(shared=shared), num_envs, num_workers=1, accelerate=False)
        envs.reset()
        envs.state_dict()
        amounts.append(int(looked_at[0]))
    assert amounts[0] > 100_000 and amounts[1] < 1.5 * amounts[0]


class Scribbler(Holder):
    vecenv_complete = vecenv_mid_episode = True

    def step(self, action):
        self.words["word7"] += 1
        return super().step(action)


class ScribblesInHook(Scribbler):
    vecenv_complete = vecenv_mid_episode = True

    def vecenv_save(self):
        self.words["word7"] += 1

    def vecenv_restore(self, state):
        pass


@pytest.mark.parametrize(("kind", "steps"), [(Scribbler, 1), (ScribblesInHook, 0)])
def test_a_change_to_a_shared_value_is_still_seen(make, kind, steps):
    words = SHARED["dict"]()
    envs = make(lambda: kind(words=words), 2, num_workers=1, replay=False)
    envs.reset()
    if steps:
        envs.state_dict()
        run(envs, steps)
    # Each env of this one has a process, and so a dict, of its own.
    both = make(lambda: kind(words=words), 2)
    both.load_state_dict(envs.state_dict())
    assert both.get_attr("words")[1]["word7"] > 7


def test_a_change_between_two_saves_is_seen(make):
    words, first = SHARED["dict"](), SHARED["dict"]()
    envs = make(lambda: Scribbler(words=words), 2, num_workers=0)
    envs.reset()
    envs.state_dict()
    words["word7"] = -1
    loaded = make(lambda: Scribbler(words=first), 2)
    loaded.load_state_dict(envs.state_dict())
    assert [own["word7"] for own in loaded.get_attr("words")] == [-1, -1]


class Hoarder(Holder):
    def step(self, action):
        self.transitions += [(np.zeros(4), action, 1.0) for _ in range(5)]
        # Memory that grows, as a larger transition would make it, and is in no checkpoint.
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        ctypes.memset(libc.malloc(MIB // 64), 1, MIB // 64)
        return super().step(action)


def test_a_growing_list_is_not_saved_again_for_each_mib(make, monkeypatch):
    arrays = np.frombuffer(mmap.mmap(-1, 8), np.int64)
    write_array = writer.Writer._write_array

    def counted(*args):
        arrays[0] += 1
        return write_array(*args)

    monkeypatch.setattr(writer.Writer, "_write_array", counted)
    # With a limit, a worker reads its memory at every reset, and not by the clock.
    envs = make(lambda: Hoarder(transitions=[], length=20), 1, memory_limit="8GiB")
    envs.reset()
    kept = 5 * run(envs, 3000)
    assert 0 < arrays[0] < 5 * kept


# What the learner holds


def allocated():
    """The bytes of this process's own memory that are in use."""
    bridge.trim_heap()
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))


class Heavy(Counter):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.memory = self.np_random.bytes(MIB)
        return self.state, {}


@pytest.mark.parametrize("factory", [Heavy, threaded(Heavy)], ids=["standby", "none"])
def test_the_learner_keeps_within_replay_bytes_and_frees_all_at_close(make, factory):
    before, held = allocated(), []
    envs = make(factory, 8, num_workers=1, replay_bytes="32MiB")
    envs.reset()
    envs.set_attr("weights", bytes(MIB // 4))
    for turn in range(400):
        envs.call("run", len, bytes(MIB // 32))
        if turn in (50, 150, 170, 300):
            envs.reset()
            # The reply that brought the checkpoints is freed within a few steps.
            run(envs, 3)
        held.append(allocated() - before)
    assert 16 * MIB < max(held) < 34 * MIB
    envs.close()
    assert allocated() - before < 2 * MIB


def close_on_signal():
    os.kill(os.getpid(), signal.SIGUSR1)
    return "loaded"


class Signalling:
    def __reduce__(self):
        return close_on_signal, ()


def test_a_handler_may_close_the_pool_while_its_result_is_read(make):
    envs = make(lambda: Fixed(info={"first": Signalling(), "text": "x" * MIB}), 1)
    former = signal.signal(signal.SIGUSR1, lambda *_: envs.close())
    try:
        infos = envs.reset()[1]
    finally:
        signal.signal(signal.SIGUSR1, former)
    assert envs.closed and infos["text"][0] == "x" * MIB
