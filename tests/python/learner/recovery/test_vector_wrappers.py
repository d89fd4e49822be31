"""The code around a pool goes on through a fault, and can tell the episodes that it cut."""

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import vector

import vecenv
from support import ZEROS, Counter, kill_worker, segfault


def converted(envs):
    pytest.importorskip("array_api_compat")
    return vector.ArrayConversion(envs, env_xp=np, target_xp=np)


WRAPPERS = {
    "ArrayConversion": converted,
    "converted list": lambda envs: vector.DictInfoToList(converted(envs)),
    "DictInfoToList": vector.DictInfoToList,
    "RecordEpisodeStatistics": vector.RecordEpisodeStatistics,
    "NormalizeObservation": vector.NormalizeObservation,
    "NormalizeReward": vector.NormalizeReward,
    "FlattenObservation": vector.FlattenObservation,
    "ClipAction": vector.ClipAction,
    "ClipReward": lambda envs: vector.ClipReward(envs, -1, 0),
}


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("name", WRAPPERS)
def test_gymnasiums_wrappers_go_on(make, name, replay):
    core = make(lambda: gymnasium.make("Pendulum-v1"), 2, replay=replay)
    envs = WRAPPERS[name](core)
    envs.reset(seed=0)
    envs.step(envs.action_space.sample())
    fault = kill_worker(core, 1)
    *_, truncated, infos = envs.step(envs.action_space.sample())
    assert (infos[1]["fault"] if type(infos) is list else infos["fault"][1]) is fault
    assert truncated.tolist() == [False, not replay]
    assert not envs.step(envs.action_space.sample())[3].any()


def test_the_mask_marks_only_a_faults_truncation(make, mode):
    limits = [2, 100, 100, 100]
    factories = [lambda n=n: gymnasium.wrappers.TimeLimit(Counter(), n) for n in limits]
    envs = make(factories, replay=False, autoreset_mode=mode)
    envs.reset()
    assert "fault_truncated" not in envs.step(ZEROS)[4]
    kill_worker(envs, 2)
    *_, truncated, infos = envs.step(ZEROS)
    assert truncated.tolist() == [True, False, True, False]
    for key in ("fault_truncated", "_fault_truncated"):
        assert infos[key].dtype == bool and infos[key].tolist() == [False, False, True, False]
    if mode == "Disabled":
        envs.reset(options={"reset_mask": truncated})
    assert "fault_truncated" not in envs.step(ZEROS)[4]


def test_the_mask_waits_for_the_cut_and_a_rollout_skips_it(make):
    rollout = vecenv.Rollout(envs := make(Counter, replay=False), 2)
    rollout.reset()
    kill_worker(envs, 2)
    infos = rollout.reset(options={"reset_mask": np.arange(4) == 0})[1]
    assert "fault_truncated" not in infos
    assert rollout.step(ZEROS)[4]["fault_truncated"].tolist() == [False, False, True, False]
    assert rollout.skip[0].tolist() == [False, False, True, False]


def test_the_mask_follows_the_rows_of_recv(make):
    envs = make(Counter, replay=False)
    envs.reset()
    kill_worker(envs, 0)
    infos = envs.step([0, 0], env_ids=[3, 0])[4]
    assert dict(zip(infos["env_id"], infos["fault_truncated"])) == {3: False, 0: True}


def test_a_video_goes_on_through_lost_episodes(make, tmp_path):
    core = make(lambda: gymnasium.make("CartPole-v1", render_mode="rgb_array"), 2, replay=False)
    envs = vector.RecordVideo(core, "videos", step_trigger=lambda step: step == 0, video_length=4)
    envs.reset(seed=0)
    envs.step(ZEROS[:2])
    faults = [kill_worker(core, env) for env in range(2)]
    assert len(core.render()) == 2
    *_, truncated, infos = envs.step(ZEROS[:2])
    assert truncated.all() and infos["fault"].tolist() == faults
    for _ in range(4):
        envs.step(ZEROS[:2])
    assert list(tmp_path.glob("videos/*.mp4"))


@pytest.mark.parametrize(("on_fault", "deaths"), [("restart", 2), ("raise", 1)])
def test_a_render_that_always_crashes_is_raised(make, on_fault, deaths):
    class Crashing(Counter):
        def render(self):
            segfault()

    envs = make(Crashing, 1, replay=False, on_fault=on_fault)
    envs.reset()
    with pytest.raises(vecenv.WorkerCrashError):
        envs.render()
    assert len(envs.faults) == deaths
