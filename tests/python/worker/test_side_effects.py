"""Videos and monitor logs come through a restart as if there had been none."""

import csv
import importlib.util
import json
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import vecenv
from support import Counter, be_killed, kill_worker, once

pytestmark = pytest.mark.filterwarnings("ignore")


class Film(Counter):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"

    def render(self):
        return np.full((16, 16, 3), (self.state[0] + 40 * self.state[1]) % 256, np.uint8)


def record(make, folder, kill_after=(), forbids=False, **hooks):
    def factory():
        env = Film(3, **hooks)
        env.vecenv_replay = not forbids
        return gymnasium.wrappers.RecordVideo(env, folder, lambda episode: True)

    envs = make(factory, 1)
    envs.reset(seed=0)
    for step in range(14):
        envs.step([0])
        if step in kill_after:
            kill_worker(envs, 0)
    envs.close()
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_videos(make):
    calm = record(make, "calm")
    assert len(set(calm.values())) == 4
    assert record(make, "killed", (2, 5, 12), reset3=once("died", be_killed)) == calm
    truncated = record(make, "truncated", (9,), forbids=True)
    earlier = [f"rl-video-episode-{index}.mp4" for index in (0, 1)]
    assert [truncated[name] for name in earlier] == [calm[name] for name in earlier]


@pytest.fixture
def monitor():
    path = Path(sys.prefix, "peers/stable_baselines3/common/monitor.py")
    spec = importlib.util.spec_from_file_location("sb3_monitor", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Monitor


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("replay", [True, False])
def test_monitor_logs(make, monitor, mode, replay):
    class Growing(Counter):
        def reset(self, **kwargs):
            self.length = self.resets + 2
            return super().reset(**kwargs)

    envs = make(
        lambda: monitor(Growing(reset4=once("died", be_killed)), "log"),
        1,
        autoreset_mode=mode,
        replay=replay,
    )
    envs.reset(seed=0)
    lengths, length, faults = [], 0, 0
    while len(lengths) < 6:
        _, reward, terminated, truncated, _ = envs.step([0])
        length += int(reward[0])
        lengths += [length] * int(terminated[0])
        length *= not (terminated[0] or truncated[0])
        if (len(lengths), length, faults) in ((1, 1, 0), (2, 0, 1)):
            faults += bool(kill_worker(envs, 0))
    envs.close()
    # Without replay, the factory runs again, and what it would have emptied is kept beside it.
    kept = sorted(Path().glob("log*kept-*"))
    assert len(kept) == (0 if replay else 3) and all(own.name in str(envs.faults) for own in kept)
    rows = []
    for path in [*kept, Path("log.monitor.csv")]:
        header, *lines = path.read_text().splitlines()
        rows += csv.DictReader(lines)
        assert faults == 2 and "t_start" in json.loads(header[1:])
    assert [int(row["l"]) for row in rows] == lengths
    if replay:
        times = [float(row["t"]) for row in rows]
        assert times == sorted(times) and lengths == [2, 3, 4, 5, 6, 7]


def test_a_death_under_the_vector_record_video(closing):
    envs = closing(vecenv.AsyncVectorEnv([lambda: Film(3)] * 2))
    if not hasattr(gymnasium.wrappers.vector, "RecordVideo"):
        pytest.skip("this Gymnasium has no vector RecordVideo")
    filmed = gymnasium.wrappers.vector.RecordVideo(envs, "videos", episode_trigger=bool)
    filmed.reset(seed=0)
    for _ in range(9):
        kill_worker(envs, 1)
        assert not filmed.step(np.zeros(2, np.int64))[3].any()
    filmed.close()
    assert list(Path("videos").iterdir())
