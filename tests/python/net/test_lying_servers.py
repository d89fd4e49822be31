"""Whatever a server says, the learner raises or goes on. It does not crash, hang or unpickle."""

import pickle
from pathlib import Path

import msgpack
import psutil
import pytest

import vecenv
from support import ZEROS, Bomb, assert_same_run
from support.liar import PICKLE, Liar


@pytest.fixture
def liar(serve):
    liar = Liar(serve())
    yield liar
    liar.close()


def each_event(name, change):
    def edit(header, frames):
        for item in header.get("items", ()):
            if item["event"] == name:
                change(item)

    return edit


def pool_on(liar, **options):
    return vecenv.RemoteVectorEnv(liar.endpoint, 4, num_workers=1, **options)


@pytest.mark.parametrize(
    "lie",
    [
        {"event": 7},
        {"event": "died", "generation": 1},
        {"state": "stepped"},
        {"worker": 1},
        {"frames": 5},
        {"parts": [[4, 1, {}]]},
        {"parts": [[0, 1, {"a": PICKLE}]]},
    ],
)
def test_a_false_result_is_an_error(liar, lie):
    envs = pool_on(liar)
    envs.reset()
    liar.edit = each_event("result", lambda item: item.update(lie))
    with pytest.raises(vecenv.VecEnvError, match=r"malformed|cannot read"):
        envs.step(ZEROS)
    envs.close()
    assert not Path("unpickled").exists()


def test_an_errors_pickle_is_not_read(liar):
    error = {"type": "E", "message": "no", "traceback": "", "pickle": pickle.dumps(Bomb())}
    envs = pool_on(liar)
    liar.edit = each_event("result", lambda item: item.update(parts=[[0, 5, error]]))
    with pytest.raises(RuntimeError, match="env 0: no"):
        envs.reset()
    envs.close()
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(
    ("event", "lie", "says"),
    [
        ("started", {"pid": 0}, "malformed"),
        ("ready", {"event": "died", "cause": "recycled"}, "recycled"),
    ],
)
def test_a_false_start_is_an_error(liar, event, lie, says):
    liar.edit = each_event(event, lambda item: item.update(lie))
    with pytest.raises(vecenv.VecEnvError, match=says):
        pool_on(liar)


def test_a_space_of_a_later_release_is_not_taken_for_a_box(liar):
    liar.edit = each_event(
        "ready", lambda item: item["description"]["observation_space"].update(type="Sphere")
    )
    with pytest.raises(vecenv.VecEnvError, match="Sphere"):
        pool_on(liar)


@pytest.mark.parametrize(
    "change",
    [
        lambda description: description.update(metadata=7),
        lambda description: description["observation_space"].pop("low"),
        lambda description: description["observation_space"].update(high="far"),
        lambda description: description["action_space"].update(n=0),
        lambda description: description["action_space"].update(start=None),
    ],
)
def test_a_false_description_is_an_error(liar, change):
    liar.edit = each_event("ready", lambda item: change(item["description"]))
    with pytest.raises(vecenv.VecEnvError, match=r"description|malformed"):
        pool_on(liar)


def test_a_message_that_never_crosses_is_a_loss(liar):
    envs = pool_on(liar, server_timeout=0.5, reconnect_timeout=0.5)
    liar.edit = lambda header, frames: header["type"] == "pong"
    with pytest.raises(vecenv.ServerLostError):
        envs.reset()
    assert "lost each time" in str(envs.faults[0])
    envs.close()


def test_a_pool_that_is_never_closed_does_not_hold_the_learner(liar):
    envs = pool_on(liar)
    (gateway,) = [own for own in psutil.Process().children() if own.name() == "vecenv-gateway"]
    liar.edit = lambda header, frames: header.update(type="pong")
    envs.close(terminate=True)
    assert not gateway.is_running()


def test_what_a_later_release_may_add_is_ignored(liar, closing):
    def add(header, frames):
        header["later"] = [msgpack.ExtType(3, b"\0\0\1")]
        for item in header.get("items", ()):
            if "parts" in item:
                item["parts"] = [[*part, "more"] for part in [[0, 99, "new"], *item["parts"]]]
            if item["event"] == "result":
                item["notes"].append([0, 99, b"new"])
        if "items" in header:
            header["items"].insert(0, {"event": "later", "frames": 2})
            frames[:0] = [b"one", b"two"]

    liar.edit = add
    ours = pool_on(liar)
    assert_same_run(ours, closing(vecenv.make_vec("native/CartPole-v1", 4)), 30)
    ours.close()
