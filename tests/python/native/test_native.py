"""Native envs, from Python."""

import ctypes
import subprocess
import sys
from pathlib import Path

import gymnasium
import msgpack
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from support import ROOT, ZEROS, assert_identical


def build_plugin(source):
    plugin = Path(Path(source).stem + ".so")
    subprocess.check_call(["cc", "-shared", "-fPIC", f"-I{ROOT}/include", source, "-o", plugin])
    return plugin


def test_unseeded_envs_differ(closing):
    observations, _ = closing(vecenv.make_vec("native/CartPole-v1", 8)).reset()
    assert len(set(observations[:, 0])) == 8


@pytest.mark.parametrize("name", ["native/CartPole-v1", "native/Synthetic-v0"])
def test_a_snapshot_brings_back_the_same_future(closing, name):
    envs = closing(vecenv.make_vec(name, 4))
    envs.reset()
    snapshots = envs.get_attr("snapshot")
    future = [envs.step(ZEROS) for _ in range(120)]
    envs.reset()
    envs.set_attr("snapshot", snapshots)
    assert_identical([envs.step(ZEROS) for _ in range(120)], future)
    with pytest.raises(ValueError, match="not a snapshot"):
        envs.set_attr("snapshot", b"short")


def test_actions_are_cast_only_when_that_changes_nothing(closing):
    envs = closing(vecenv.make_vec("native/Synthetic-v0", 4))
    envs.reset()
    for actions in ([0, 1, 0, 1], np.array([0, 1, 0, 1], np.int32), np.array([0.0, 1, 0, 1])):
        assert envs.step(actions)[1].tolist() == [1, 2, 1, 2]
    for actions in ([0, 1, 0], [0, 0.5, 0, 0], None):
        with pytest.raises(ValueError, match="actions"):
            envs.step(actions)
    assert envs.step(ZEROS)[4]["step"].tolist() == [4] * 4


def test_errors_have_pythons_types(closing):
    with pytest.raises(TypeError, match="no option 'colour'"):
        vecenv.make_vec("native/CartPole-v1", colour="red")
    with pytest.raises(ImportError, match=r"missing\.so"):
        vecenv.make_vec("missing.so")
    envs = closing(vecenv.make_vec("native/CartPole-v1", 4))
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.step(ZEROS)
    envs.reset()
    with pytest.raises(AttributeError):
        envs.get_attr("gravity")
    with pytest.raises(ValueError, match=r"env 3: .*from 0 to 1, not 2"):
        envs.step([0, 0, 0, 2])


def test_a_plugin_with_named_spaces(closing):
    Path("named.c").write_text("""
        #include <stdlib.h>
        #include <vecenv/plugin.h>
        #define SPACE(...) &(vecenv_space){.size = sizeof(vecenv_space), __VA_ARGS__}
        int64_t process_state(vecenv_host *host) { /* also the name of one of the worker's functions */
            vecenv_value goal;
            host->option(host, "goal", &goal);
            vecenv_bytes items = vecenv_items(&goal);
            return vecenv_read(&items, &goal) && vecenv_read(&items, &goal) ? goal.integer : 0;
        }
        static void *create(vecenv_host *host) {
            host->add_observation(host, SPACE(.name = "z", .dtype = VECENV_UINT8, .ndim = 1, .shape = {2}));
            host->add_observation(host, SPACE(.name = "a", .dtype = VECENV_INT64));
            host->add_action(host, SPACE(.name = "push", .choices = process_state(host)));
            return host;
        }
        static void nothing(void *block) {}
        static void reset(void *block, const vecenv_io *io) {}
        static void step(void *block, const vecenv_io *io) {
            *(int64_t *)io->observations[1] = *(const int64_t *)io->actions[0];
        }
        const vecenv_plugin *vecenv_plugin_entry(void) {
            static vecenv_plugin plugin = {sizeof plugin, VECENV_PLUGIN_ABI, create, nothing, reset, step};
            return &plugin;
        }
    """)  # noqa: E501
    envs = closing(vecenv.make_vec(build_plugin("named.c"), 2, num_workers=2, goal=[3, 9]))
    assert envs.single_action_space["push"].n == 9
    assert list(envs.single_observation_space.items()) == [
        ("z", spaces.Box(0, 255, (2,), np.uint8)),
        ("a", spaces.Box(-(2**63), 2**63 - 1, (), np.int64)),
    ]
    envs.reset()
    assert envs.step({"push": [7, 8]})[0]["a"].tolist() == [7, 8]


def test_a_plugin_for_another_abi_is_refused():
    with pytest.raises(ImportError, match=r"wrong_abi\.so was built for plug-in ABI 999.*rebuild"):
        vecenv.make_vec(build_plugin(ROOT / "tests/c/plugins/wrong_abi.c"))


def test_the_example_plugin_passes_its_checks():
    plugin = build_plugin(ROOT / "examples/corridor.c")
    command = [sys.executable, ROOT / "examples/corridor_check.py", plugin]
    assert subprocess.check_output(command, text=True).count("passed") == 3


class Bytes(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("size", ctypes.c_size_t))


def test_a_description_is_plain_messagepack(closing):
    envs = closing(vecenv.make_vec("native/CartPole-v1"))
    unwrap = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    learner = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(envs._pool.handle, b"vecenv.pool")
    library = ctypes.CDLL(str(Path(vecenv.__file__).with_name("_lib") / "libvecenv.so.0"))
    library.vecenv_description.restype = Bytes
    encoded = library.vecenv_description(ctypes.c_void_p(learner[0]))
    description = msgpack.unpackb(ctypes.string_at(encoded.data, encoded.size))
    assert description["action_space"]["n"] == 2
    high = description["observation_space"]["high"]
    assert (high.code, high.data[:6]) == (2, bytes([11, 1, 4, 0, 0, 0]))
    assert np.frombuffer(high.data[6:])[0] == 4.8
