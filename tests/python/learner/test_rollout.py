"""Rollout, on the host and on a double of a GPU."""

import ctypes
import gc
import json
import mmap
import os
import pickle
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from support import ROOT, ZEROS, Counter, Fixed, assert_identical, kill_worker
from support.cuda_double import cuda_fixture, fetch, finish, queue_read, take, upload  # noqa: F401
from vecenv._learner import storage

BOOKKEEPING = ("rollout.json", "rollout.progress.npy")


@pytest.fixture
def synthetic(closing):
    def make(**options):
        options = {"num_workers": 2, "episode_length": 3, **options}
        return closing(vecenv.make_vec("native/Synthetic-v0", 4, **options))

    return make


class Ticker(gymnasium.Env):
    """The stored sample depends on it, so it must not change."""

    observation_space, action_space = spaces.Discrete(9), spaces.Discrete(2)

    def __init__(self, length):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        return self.steps, self.steps, self.steps == self.length, False, {}


def fill(rollout, seed=0):
    rollout.reset(seed=seed)
    while not rollout.is_full:
        rollout.step(np.arange(4) % 2)
    return rollout


def test_it_holds_what_the_envs_gave_and_skips_the_steps_that_were_none(make, mode):
    envs, twin = (
        make([lambda n=n: Counter(n) for n in (1, 2, 3, 99)], autoreset_mode=mode) for _ in "ab"
    )
    rollout = vecenv.Rollout(envs, 5, extras={"value": np.float32, "pair": (np.int8, (2,))})
    assert_identical(rollout.reset(seed=0), (latest := twin.reset(seed=0)))
    ended = np.zeros(4, bool)
    for _ in range(2):
        for step in range(5):
            assert_identical(rollout.observations[step], latest[0])
            actions = envs.action_space.sample()
            extras = {"value": actions / 2} if step else {"pair": [[1, 2]] * 4}
            assert_identical(rollout.step(actions, **extras), (latest := twin.step(actions)))
            stored = rollout.observations[step + 1], rollout.rewards[step], rollout.terminated[step]
            assert_identical((*stored, rollout.truncated[step]), latest[:4])
            assert_identical(rollout.actions[step], actions)
            assert (rollout.extras["value"][step] == extras.get("value", 0)).all()
            assert (rollout.extras["pair"][step] == extras.get("pair", 0)).all()
            assert_identical(rollout.skip[step], ended & (mode != "SameStep"))
            assert len(rollout) == step + 1 and rollout.skip[step + 1 :].all()
            ended = latest[2]
        with pytest.raises(IndexError, match="clear"):
            rollout.step(ZEROS)
        rollout.clear()
        assert rollout.skip.all() and not list(rollout.minibatches())


def test_a_reset_begins_an_episode_that_is_not_skipped(make, mode):
    rollout = vecenv.Rollout(
        make([lambda n=n: Counter(n) for n in (1, 1, 9, 9)], autoreset_mode=mode), 2
    )
    rollout.reset(seed=0)
    rollout.step(ZEROS)
    observations, _ = rollout.reset(options={"reset_mask": np.array([True, False, True, False])})
    rollout.step(ZEROS)
    assert_identical(rollout.observations[1], observations)
    assert rollout.truncated[0].tolist() == [False, False, True, False]
    assert rollout.skip[1].tolist() == [False, mode != "SameStep", False, False]


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("wrapper", [lambda envs: envs, gymnasium.wrappers.vector.DictInfoToList])
def test_a_faults_truncation_is_skipped(synthetic, mode, replay, wrapper):
    envs = synthetic(episode_length=99, autoreset_mode=mode, replay=replay)
    rollout = vecenv.Rollout(wrapper(envs), 4)
    rollout.reset(seed=0)
    for step in range(4):
        if step == 1:
            kill_worker(envs, 3)
        rollout.step(ZEROS)
    lost = {"NextStep": [0, 1, 1, 0], "SameStep": [0, 1, 0, 0], "Disabled": [0, 1, 1, 1]}[mode]
    assert rollout.skip.T.tolist() == [[0] * 4] * 2 + [[0] * 4 if replay else lost] * 2


def test_minibatches_hold_each_transition_once(synthetic):
    rollout = fill(vecenv.Rollout(synthetic(), 10, minibatch_size=5, extras={"place": np.int32}))
    rollout.extras["place"][:] = np.arange(40).reshape(10, 4)
    batches = list(rollout.minibatches(seed=1))
    assert [len(batch["rewards"]) for batch in batches] == [5] * 6 + [2]
    places = np.concatenate([batch["place"] for batch in batches]).tolist()
    assert places != sorted(places) == np.flatnonzero(~rollout.skip).tolist()
    for batch in batches:
        where = divmod(batch.pop("place"), 4)
        assert_identical(batch, {name: getattr(rollout, name)[where] for name in batch})
        assert len(batch) == 5
    assert next(rollout.minibatches(seed=1))["place"].tolist() == places[:5]


@pytest.mark.parametrize("directory", [None, "kept"])
def test_with_a_device_it_is_pinned_and_its_minibatches_are_there(cuda, synthetic, directory):
    expected = fill(vecenv.Rollout(synthetic(), 10, minibatch_size=3))
    envs = synthetic(device="cuda:1")
    actions = upload(np.arange(4) % 2, 1)
    pinned, objects = cuda.double_pinned_bytes(), cuda.double_live_objects()
    rollout = vecenv.Rollout(envs, 10, minibatch_size=3, directory=directory)
    is_pinned = cuda.double_pinned_bytes() - pinned > rollout.observations.nbytes
    assert is_pinned == (directory is None)
    rollout.reset(seed=0)
    while not rollout.is_full:
        rollout.step(actions)

    reads = [
        {name: queue_read(take(array), None) for name, array in batch.items()}
        for batch in rollout.minibatches(0)
    ]
    finish(None)
    assert_identical(reads, list(expected.minibatches(0)))
    with pytest.raises(vecenv.DeviceError, match="earlier minibatches"):
        list(rollout.minibatches())
    kept, stored = next(rollout.minibatches(0)), rollout.observations[1:]
    del rollout
    gc.collect()
    assert_identical((fetch(kept), stored), (reads[0], expected.observations[1:]))
    del kept, stored
    envs.step(ZEROS)
    assert cuda.double_live_objects() == objects and cuda.double_contexts() == 0b10

    cuda.double_set_memory(4096)
    with pytest.raises(vecenv.DeviceError, match="too little memory"):
        vecenv.Rollout(envs, 10, directory=directory and "other")
    assert not list(Path().glob("other/*"))


def test_nested_spaces_in_files(make):
    space = spaces.Dict({"a/b": spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (0,))])})
    envs = make(lambda: Fixed(space, {"a/b": (7, np.zeros(0))}, action_space=space))
    rollout = vecenv.Rollout(envs, 2, directory="run")
    rollout.reset()
    rollout.step(actions := envs.action_space.sample())
    assert_identical(np.load("run/actions.a%2Fb.0.npy")[0], actions["a/b"][0])
    assert np.load("run/skip.npy").tolist() == [[False] * 4, [True] * 4]
    assert next(rollout.minibatches())["observations"]["a/b"][0].tolist() == [7] * 4

    index = json.loads(Path("run/rollout.json").read_text())
    assert index["format"] == 1 and {*index["files"], *BOOKKEEPING} == set(os.listdir("run"))
    assert index["files"]["actions.a%2Fb.0.npy"] == ["actions", "a/b", 0]

    os.remove("run/rollout.json")
    os.remove("run/observations.a%2Fb.0.npy")
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    with pytest.raises(FileExistsError, match="overwrites no file"):
        vecenv.Rollout(envs, 2, directory="run")
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def open_the_sample(make, directory, **options):
    space = spaces.Dict({"a.b": spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (2,))])})

    def nest(env):
        return gymnasium.wrappers.TransformObservation(
            env, lambda _: {"a.b": (env.steps, np.float32([env.steps, 0.5]))}, space
        )

    envs = make([lambda n=n: nest(Ticker(n)) for n in (1, 9)])
    return vecenv.Rollout(envs, 4, extras={"value": np.float32}, directory=directory, **options)


def record_the_sample(make, directory):
    rollout = open_the_sample(make, directory)
    rollout.reset(seed=0)
    for step in range(3):
        rollout.step(np.array([step % 2, 1]), value=[step, -step])


def open_stored(folder):
    index = json.loads((folder / "rollout.json").read_text())
    assert index["format"] == 1
    return {tuple(path): np.load(folder / name) for name, path in index["files"].items()}


def test_a_stored_rollout_of_format_1_opens_and_is_what_we_write(make):
    stored = open_stored(ROOT / "tests/records/rollout-1")
    counts = np.array([[0, 0], [1, 1], [0, 2], [1, 3], [0, 0]])
    expected = {
        ("observations", "a.b", 0): counts,
        ("observations", "a.b", 1): np.float32(np.dstack([counts, [[0.5] * 2] * 4 + [[0] * 2]])),
        ("actions",): np.array([[0, 1], [1, 1], [0, 1], [0, 0]]),
        ("rewards",): np.float64([[1, 1], [0, 2], [1, 3], [0, 0]]),
        ("terminated",): np.bool_([[1, 0], [0, 0], [1, 0], [0, 0]]),
        ("truncated",): np.zeros((4, 2), bool),
        ("value",): np.float32([[0, 0], [1, -1], [2, -2], [0, 0]]),
        ("skip",): np.bool_([[0, 0], [1, 0], [0, 0], [1, 1]]),
    }
    assert_identical(stored, expected)
    record_the_sample(make, "run")
    assert_identical(open_stored(Path("run")), expected)
    assert {*os.listdir("run")} == {*os.listdir(ROOT / "tests/records/rollout-1"), *BOOKKEEPING}


@pytest.mark.parametrize("sample", ["rollout-1", "rollout-1-with-progress"])
def test_a_stored_rollout_is_resumed_whole(make, sample):
    stored = open_stored(shutil.copytree(ROOT / "tests/records" / sample, Path("run")))
    rollout = open_the_sample(make, "run", resume=True)
    assert len(rollout) == 3 and len(list(rollout.minibatches())) == 3
    assert_identical(open_stored(Path("run")), stored)
    rollout.reset()
    rollout.step(np.array([1, 1]))
    assert rollout.rewards.tolist() == [[1, 1], [0, 2], [1, 3], [1, 1]]
    assert rollout.truncated[2].tolist() == [False, True]


@pytest.mark.parametrize("directory", [None, "run"])
def test_a_stored_state_loads(make, directory):
    shutil.copytree(ROOT / "tests/records/rollout-1-with-progress", "run")
    states = pickle.loads((ROOT / "tests/records/rollout-states-1.pickle").read_bytes())
    rollout = open_the_sample(make, directory, resume=bool(directory))
    rollout.load_state_dict(states["on disk" if directory else "in memory"])
    assert len(rollout) == 2 and rollout.skip.T.tolist() == [[0, 1, 1, 1], [0, 0, 1, 1]]
    assert rollout.observations["a.b"][0][:3].tolist() == [[0, 0], [1, 1], [0, 2]]
    assert rollout.extras["value"][:2].tolist() == [[0, 0], [1, -1]]


def test_minibatches_from_before_a_clear_are_refused(synthetic):
    rollout = fill(vecenv.Rollout(synthetic(), 3))
    begun, untouched = rollout.minibatches(), rollout.minibatches()
    next(begun)
    rollout.clear()
    for stale in (begun, untouched):
        with pytest.raises(RuntimeError, match="cleared"):
            next(stale)


def test_what_will_not_fit_is_refused_at_once(synthetic):
    envs = synthetic(obs_size=1 << 20)
    with pytest.raises(vecenv.MemoryBudgetError, match=r"1,000,000 steps .* 15.3 TiB of memory"):
        vecenv.Rollout(envs, 10**6)
    with pytest.raises(vecenv.MemoryBudgetError, match=r"152.6 TiB (in run|of memory)"):
        vecenv.Rollout(envs, 10**7, directory="run")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(vecenv.MemoryBudgetError, match="could not be reserved"):
            vecenv.Rollout(envs, 1, directory="run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not os.listdir("run")


def test_the_room_is_taken_when_it_is_made(synthetic):
    envs = synthetic(obs_size=1 << 18)
    observations = vecenv.Rollout(envs, 15).observations
    first_page = observations.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE
    resident = np.zeros(observations.nbytes // mmap.PAGESIZE, np.uint8)
    span = ctypes.c_void_p(first_page), ctypes.c_size_t(len(resident) * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mincore(*span, ctypes.c_void_p(resident.ctypes.data)) == 0
    assert (resident & 1).all()
    vecenv.Rollout(envs, 1, directory="run")
    assert os.stat("run/observations.npy").st_blocks * 512 >= 8 << 20


def test_another_librarys_vector_env(make):
    theirs = gymnasium.vector.SyncVectorEnv([lambda: Counter(2)] * 4)
    theirs._device = "its own"
    if hasattr(theirs, "autoreset_mode"):
        theirs.metadata = {"autoreset_mode": "SameStep"}  # as left by another of Gymnasium 1.1's
    pair = (fill(vecenv.Rollout(envs, 7)) for envs in (theirs, make(lambda: Counter(2))))
    assert_identical(*(list(rollout.minibatches(0)) for rollout in pair))


@pytest.mark.parametrize("env_ids", [None, [2]])
@pytest.mark.parametrize("copy", [True, False])
def test_a_step_behind_its_back_is_noticed(synthetic, copy, env_ids):
    envs = synthetic(copy=copy)
    rollout = vecenv.Rollout(envs, 3)
    rollout.reset()
    envs.step(ZEROS[: len(env_ids or ZEROS)], env_ids)
    with pytest.raises(gymnasium.error.ResetNeeded, match="only through the rollout"):
        rollout.step(ZEROS)


def test_misuse_is_refused_and_loses_nothing(make):
    envs = make(Counter)
    rollout = vecenv.Rollout(envs, 3, extras={"value": float})
    with pytest.raises(gymnasium.error.ResetNeeded):
        rollout.step(ZEROS)
    rollout.reset()
    with pytest.raises(TypeError, match="'vaule'"):
        rollout.step(ZEROS, vaule=ZEROS)
    with pytest.raises(ValueError, match="value has shape"):
        rollout.step(ZEROS, value=[1])
    with pytest.raises(ValueError, match=r"actions holds 0\.5"):
        rollout.step(ZEROS + 0.5)
    envs.call("poke")
    assert rollout.step(ZEROS)[0][:, 1].tolist() == [1] * 4 and len(rollout) == 1

    for options in ({"steps": 0}, {"minibatch_size": 0}, {"extras": {"skip": bool}}):
        with pytest.raises(ValueError, match=next(iter(options))):
            vecenv.Rollout(envs, **{"steps": 1, **options})
    for extras in ({"name": str}, {"name": None}, {"name": (3,)}, ["ab"]):
        with pytest.raises(TypeError, match="extras"):
            vecenv.Rollout(envs, 1, extras=extras)
    with pytest.raises(TypeError, match="no fixed size"):
        vecenv.Rollout(make(lambda: Fixed(spaces.Text(3), "a")), 1)


def test_the_long_evaluation_runs_in_flat_memory():
    command = [sys.executable, ROOT / "examples/evaluation.py", "8000"]
    lines = subprocess.check_output(command, text=True).splitlines()
    # Kept, the observations of the last 7,000 steps alone would take 27 MiB.
    assert len(lines) == 16 and int(lines[-1].split()[-2]) - int(lines[1].split()[-2]) <= 4
    assert float(lines[-1].split("mean return")[1].split()[0]) > 400


def test_a_directory_on_a_tmpfs_counts_as_memory():
    assert storage.is_in_memory(Path("/dev/shm")) and not storage.is_in_memory(Path("/proc"))
