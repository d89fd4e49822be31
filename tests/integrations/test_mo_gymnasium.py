"""MO-Gymnasium's asynchronous class, under `vecenv run`."""

import pytest
from stacks import RUN, python, write


@pytest.mark.parametrize("name", ["deep-sea-treasure-v0", "mo-mountaincar-v0"])
def test_an_unedited_script_prints_the_same_through_a_kill(in_a_scratch_folder, name):
    write(
        "train.py",
        f"""
        import os, mo_gymnasium
        from mo_gymnasium.wrappers.vector import MOAsyncVectorEnv, MORecordEpisodeStatistics

        inner = MOAsyncVectorEnv([lambda: mo_gymnasium.make("{name}", max_episode_steps=9)] * 3)
        envs = MORecordEpisodeStatistics(inner)
        envs.reset(seed=0)
        envs.action_space.seed(0)
        print(inner.reward_space)
        for count in range(30):
            *result, infos = envs.step(envs.action_space.sample())
            print(result, infos.get("episode", {{}}).get("dr"))
            if count == 12 and "KILL" in os.environ:
                os.kill(inner.worker_pids[1], 9)
        envs.close()
        """,
    )
    printed, errors = python(*RUN, "train.py", KILL="1")
    assert printed == python("train.py")[0] and "SIGKILL" in errors
