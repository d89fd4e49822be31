"""`device`, `gpus` and Rollout with remote pools and the other fronts, on the double of CUDA."""

import os
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import vecenv
import vecenv.legacy
from support import ZEROS, Counter, assert_identical, assert_same_run, cuda_double
from support.cuda_double import cuda_fixture, fetch, upload  # noqa: F401
from support.servers import NATIVE, run_server
from vecenv._learner.server_program import flags_for


def test_a_remote_pool_delivers_to_the_device(cuda, serve, connect, closing):
    ours = connect(serve(), device="cuda:1")
    theirs = closing(vecenv.make_vec(NATIVE, 4))
    assert assert_same_run(ours, theirs, 40, lambda a, b: assert_identical(fetch(a), b)) > 0
    observations = ours.step(upload(ZEROS[:2], 1), [3, 0])[0]
    assert_identical(observations.numpy(), theirs.step(ZEROS[:2], [3, 0])[0])
    assert cuda.double_contexts() == 0b10


def test_a_rollout_skips_what_a_lost_server_truncated(cuda, serve, connect):
    servers = [serve(), serve()]
    options = {"num_workers": 2, "replay": False, "server_timeout": 1, "device": "cuda:1"}
    envs = connect(servers, **options)
    rollout = vecenv.Rollout(envs, 4, minibatch_size=16)
    rollout.reset(seed=0)
    rollout.step(ZEROS)
    servers[1].kill()
    while not rollout.is_full:
        rollout.step(ZEROS)
    (fault,) = envs.faults
    assert isinstance(fault, vecenv.ServerLostError) and len(fault.env_ids) == 2
    assert rollout.skip.T.tolist() == [[0, *[env in fault.env_ids] * 2, 0] for env in range(4)]
    assert next(rollout.minibatches())["observations"].numpy().shape == (12, 4)


@pytest.mark.parametrize(("gpus", "masks"), [([3, 1], ("3", "1", "3")), ((), ("",) * 3)])
def test_a_server_places_its_workers(serve, connect, monkeypatch, gpus, masks):
    Path("gpu_env.py").write_text(
        "import os, support\n"
        "class Env(support.Counter):\n"
        "    mask = os.getenv('CUDA_VISIBLE_DEVICES')\n"
    )
    monkeypatch.setenv("LD_LIBRARY_PATH", str(cuda_double.build()))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    server = serve("gpu_env:Env", *flags_for({"gpus": gpus}), "--allow-call", "mask")
    envs = connect(server, 3, num_workers=3)
    assert envs.get_attr("mask") == masks


@pytest.mark.parametrize(("gpus", "words"), [("-1", "--gpus takes"), ("1", "for Python envs")])
def test_a_server_refuses_gpus_that_it_cannot_honour(gpus, words):
    outcome = run_server("--env", NATIVE, "--gpus", gpus)
    assert outcome.returncode == os.EX_USAGE and words in outcome.stderr


class OldCounter(Counter):
    def reset(self):
        return super().reset(seed=0)[0]

    def step(self, action):
        observation, reward, terminated, _, info = super().step(action)
        return observation, reward, terminated, info


def test_the_old_gym_front(cuda, closing):
    ours, theirs = (
        closing(vecenv.legacy.AsyncVectorEnv([OldCounter] * 4, context="fork", device=device))
        for device in ("cuda:1", None)
    )
    assert_identical(ours.reset().numpy(), theirs.reset())
    for _ in range(6):
        assert_identical(fetch(ours.step(upload(ZEROS, 1))[:3]), theirs.step(ZEROS)[:3])


def test_a_wrapper_that_computes_on_the_host_says_what_is_wrong(cuda, make):
    with pytest.raises(TypeError, match="is on cuda:1"):
        envs = make(Counter, device="cuda:1")
        gymnasium.wrappers.vector.TransformObservation(envs, np.tanh).reset()
