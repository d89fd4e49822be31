"""The class for LeRobot, against the real one, and under its evaluation script."""

import json
import os
import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from lerobot import sim
from lerobot.envs.configs import PushtEnvConfig
from lerobot.sim.integrations import gym as integration
from stacks import RUN, python, write

import vecenv
from support import assert_identical, kill_worker
from vecenv.lerobot import LocalVectorEnv

SETTINGS = sim.SimSettings(**PushtEnvConfig(episode_length=12).sim_settings())


class Reach(gymnasium.Env):
    """Its episodes end at different times, and each has its own instruction."""

    observation_space = gymnasium.spaces.Dict(agent_pos=gymnasium.spaces.Box(-99, 99, (2,)))
    action_space = gymnasium.spaces.Box(0, 1, (2,))
    _max_episode_steps = 12

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(3, 20))
        self.task_description = f"take {self.left} steps"
        return {"agent_pos": self.np_random.random(2)}, {}

    def step(self, action):
        self.left -= 1
        assert self.left >= 0 or getattr(self, "is_batched", False)
        info = {"is_success": self.left == 0, "metrics": {"left": self.left}}
        return {"agent_pos": action + self.np_random.random(2)}, 0.1, self.left == 0, False, info


def batch_of_reaches():
    def make():
        env = Reach()
        env.is_batched = True
        env.step = lambda action, step=env.step: (*step(action)[:2], False, False, {})
        return env

    return gymnasium.vector.SyncVectorEnv([make] * 3, autoreset_mode="Disabled")


@pytest.fixture
def opened(closing, monkeypatch):
    def opened(simulator, kind=LocalVectorEnv, **options):
        settings = SETTINGS
        if simulator != "pusht":
            settings = sim.SimSettings(**{**vars(SETTINGS), "features": None})
            tasks = {"reach": {0: [Reach] * 3 if simulator == "reach" else batch_of_reaches}}
            name = "env_fns" if simulator == "reach" else "vector_env_fns"
            monkeypatch.setattr(integration, name, lambda **_: tasks, raising=False)
        if kind is LocalVectorEnv:
            options = {"use_async_envs": True, "context": "fork", **options}
        return closing(kind(settings, 3, **options))

    return opened


def play(envs, steps):
    actions = np.random.default_rng(0).uniform(100, 400, (steps, 3, 2))
    return [(envs.step(own), envs.call("task_description")) for own in actions]


@pytest.mark.parametrize("simulator", ["pusht", "reach", "batched"])
def test_it_gives_the_originals_results_through_a_kill(opened, simulator):
    ours, theirs = opened(simulator), opened(simulator, sim.LocalVectorEnv)
    assert ours.descriptor == theirs.descriptor
    for seed in (5, [7, None, 9]):
        assert_identical(ours.reset(seed=seed), theirs.reset(seed=seed))
        assert ours.call("_max_episode_steps") == theirs.call("_max_episode_steps")
        assert_identical(play(ours, 5), play(theirs, 5))
        assert kill_worker(ours, 0).exact
        assert_identical(play(ours, 9), play(theirs, 9))


def test_an_episode_that_is_lost_is_never_scored(opened):
    envs = opened("reach", replay=False)
    envs.reset(seed=0)
    play(envs, 1)
    kill_worker(envs, 1)
    with pytest.raises(vecenv.WorkerKilledError):
        play(envs, 1)
    envs.reset(seed=0)
    assert play(envs, 12)[-1][0][4]["is_success"].any()


def test_saving_stats_and_top(opened):
    envs, other = opened("reach"), opened("reach", num_workers=1)
    envs.reset(seed=1)
    [*_, (last, _)] = play(envs, 5)
    observations, _ = other.load_state_dict(pickle.loads(pickle.dumps(envs.state_dict())))
    assert_identical(observations, last[0])
    assert_identical(play(other, 9), play(envs, 9))
    assert envs.stats().steps > 9
    pools = json.loads(python("-m", "vecenv", "top", "--once", "--json", str(os.getpid()))[0])
    assert sorted(len(own["workers"]) for own in pools) == [1, 3]


def test_without_async_envs_it_has_no_workers(opened):
    envs = opened("reach", use_async_envs=False)
    envs.reset(seed=0)
    assert type(envs._envs[0]) is Reach and envs.faults == []
    with pytest.raises(RuntimeError, match="use_async_envs=True"):
        envs.stats()


def test_its_evaluation_script_gives_the_same_scores_through_a_kill(in_a_scratch_folder):
    write(
        "policy.py",
        """
        import torch
        from lerobot.configs import FeatureType, PolicyFeature
        from lerobot.policies.act.configuration_act import ACTConfig
        from lerobot.policies.act.modeling_act import ACTPolicy
        from lerobot.policies.factory import make_pre_post_processors

        torch.manual_seed(0)
        inputs = {
            "observation.state": PolicyFeature(FeatureType.STATE, (2,)),
            "observation.image": PolicyFeature(FeatureType.VISUAL, (3, 96, 96)),
        }
        outputs = {"action": PolicyFeature(FeatureType.ACTION, (2,))}
        config = ACTConfig(
            input_features=inputs, output_features=outputs, device="cpu", chunk_size=4,
            n_action_steps=4, dim_model=16, dim_feedforward=16, n_encoder_layers=1, use_vae=False,
            pretrained_backbone_weights=None, push_to_hub=False,
        )
        stats = {
            name: {"mean": torch.full(own.shape, 256.0), "std": torch.full(own.shape, 100.0)}
            for name, own in {**inputs, **outputs}.items()
        }
        stats["observation.image"] = {"mean": torch.zeros(3, 1, 1), "std": torch.ones(3, 1, 1)}
        for part in (ACTPolicy(config), *make_pre_post_processors(config, dataset_stats=stats)):
            part.save_pretrained("policy")
        """,
    )
    # LeRobot imports each installed package with such a name. This one kills a worker once.
    Path("lerobot_env_kill-1.dist-info").mkdir()
    write("lerobot_env_kill-1.dist-info/METADATA", "Name: lerobot_env_kill\nVersion: 1")
    write(
        "lerobot_env_kill.py",
        """
        import os
        from lerobot.sim import LocalVectorEnv

        def step(self, actions, step=LocalVectorEnv.step):
            if "KILL" in os.environ and self._elapsed_steps[0] == 9:
                os.kill(self.worker_pids[0], 9)
            return step(self, actions)

        LocalVectorEnv.step = step
        """,
    )
    python("policy.py")
    command = (
        "-m lerobot.scripts.lerobot_eval --policy.path=policy --env.type=pusht "
        "--env.episode_length=20 --eval.n_episodes=4 "
        "--eval.batch_size=2 --eval.use_async_envs=true"
    )
    _, errors = python(*RUN, *command.split(), "--output_dir=ours", KILL="1")
    assert errors.count("was killed by SIGKILL") >= 2 and "nothing was switched" not in errors
    python(*command.split(), "--output_dir=theirs")
    ours, theirs = (
        json.loads(Path(folder, "eval_info.json").read_text())["per_task"][0]["metrics"]
        for folder in ("ours", "theirs")
    )
    assert len(ours["sum_rewards"]) == 4 and any(ours["sum_rewards"])
    assert ours["sum_rewards"] == theirs["sum_rewards"]
