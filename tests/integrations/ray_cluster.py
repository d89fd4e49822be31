"""RayVectorEnv on a real cluster. Only test_ray.py may run this."""

import functools
import gc
import os
import signal

import gymnasium
import numpy as np
import psutil
import pytest

import vecenv
from support import assert_same_run, assert_twins, is_gone, wait_until
from support.namespaces import assert_isolated
from support.states import assert_resumes, started

assert_isolated()
assert (
    os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
)
ray = pytest.importorskip("ray")
cluster_utils = pytest.importorskip("ray.cluster_utils")

SMALL = {"object_store_memory": 100 << 20}
FACTORIES = [functools.partial(gymnasium.make, "Pendulum-v1", g=5.0 + env) for env in range(6)]


@pytest.fixture(scope="module")
def cluster():
    head = {"num_cpus": 0, "include_dashboard": False, **SMALL}
    cluster = cluster_utils.Cluster(initialize_head=True, connect=True, head_node_args=head)
    for _ in range(2):
        cluster.add_node(num_cpus=2, **SMALL)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def server_of(envs, env):
    parents = psutil.Process(envs.worker_pids[env]).parents()
    return next(own for own in parents if own.name() == "vecenv-server")


def node_of(cluster, server):
    above = {own.pid for own in server.parents()}
    nodes = cluster.worker_nodes
    return next(node for node in nodes if node.all_processes["raylet"][0].process.pid in above)


def test_a_node_is_removed_in_the_middle_of_an_episode(cluster):
    ours, theirs = vecenv.ray.RayVectorEnv(FACTORIES), gymnasium.vector.SyncVectorEnv(FACTORIES)
    assert_same_run(ours, theirs, 50)
    servers = [server_of(ours, env) for env in (0, 5)]
    kept, doomed = (node_of(cluster, own) for own in servers)
    assert kept is not doomed
    cluster.remove_node(doomed, allow_graceful=False)
    wait_until(lambda: is_gone(servers[1].pid))
    assert_twins(ours, theirs, 30)
    assert {(type(own), own.recovery) for own in ours.faults} == {
        (vecenv.ServerLostError, "replayed")
    }
    assert server_of(ours, 0) == servers[0] and server_of(ours, 5) not in servers
    left = [server_of(ours, env) for env in (0, 5)]
    ours.close()
    wait_until(lambda: all(is_gone(own.pid) for own in left))
    cluster.add_node(num_cpus=2, **SMALL)


def test_a_killed_server_or_actor_is_replaced_and_dropping_the_envs_ends_it(cluster):
    ours = vecenv.ray.RayVectorEnv(FACTORIES, 1, actor_options={"num_cpus": 2}, max_restarts=3)
    theirs = gymnasium.vector.SyncVectorEnv(FACTORIES)
    assert ours.num_workers == 2
    assert psutil.Process(ours.worker_pids[0]).environ().get("OMP_NUM_THREADS", "1") == "1"
    assert_same_run(ours, theirs, 10)
    for victim in (lambda server: server, psutil.Process.parent):
        server = server_of(ours, 0)
        victim(server).send_signal(signal.SIGKILL)
        wait_until(functools.partial(is_gone, server.pid))
        assert_twins(ours, theirs, 30)
    assert [own.recovery for own in ours.faults] == ["replayed"] * 4
    server = server_of(ours, 0)
    del ours
    gc.collect()
    wait_until(lambda: is_gone(server.pid) and ray.available_resources().get("CPU") == 4)


def test_local_classes_and_registrations_are_shipped_and_strangers_kept_out(cluster):
    class Tagged(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(9)
        tag = 7

        def reset(self, *, seed=None, options=None):
            return np.int64(self.tag), {}

    gymnasium.register("Tagged-v0", Tagged, disable_env_checker=True)
    envs = vecenv.ray.RayVectorEnv([lambda: gymnasium.make("Tagged-v0")] * 2, 2)
    envs.set_attr("tag", [3, 4])
    assert envs.reset()[0].tolist() == [3, 4]
    (port,) = [own.laddr.port for own in server_of(envs, 0).net_connections() if not own.raddr]
    with pytest.raises(vecenv.VecEnvError, match="may need keys"):
        vecenv.RemoteVectorEnv(f"tcp://127.0.0.1:{port}")
    envs.close()


def test_a_state_loads_into_a_new_pool_with_other_servers(cluster):
    saving, loading = (vecenv.ray.RayVectorEnv(FACTORIES, count) for count in (2, 1))
    assert assert_resumes(started(saving), loading) == [True] * 6
    saving.close()
    loading.close()


def test_envs_may_print_more_than_a_pipe_holds_as_they_start(cluster):
    def loud():
        os.write(2, b"." * 200_000 + b"\n")
        return gymnasium.make("CartPole-v1")

    envs = vecenv.ray.RayVectorEnv([loud], start_timeout=60)
    assert envs.reset()[0].shape == (1, 4)
    envs.close()


def test_a_failed_start_names_its_cause_and_keeps_no_actor(cluster):
    with pytest.raises(ZeroDivisionError):
        vecenv.ray.RayVectorEnv([lambda: 1 / 0], actor_options={"num_cpus": 1})
    with pytest.raises(vecenv.VecEnvError, match="placed only 0 of 1"):
        vecenv.ray.RayVectorEnv(FACTORIES, 1, actor_options={"num_cpus": 3}, placement_timeout=1)
    with pytest.raises(TypeError, match="`context` is not an option"):
        vecenv.ray.RayVectorEnv(FACTORIES, context="fork")
    wait_until(lambda: ray.available_resources().get("CPU") == 4)
