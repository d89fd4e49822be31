"""Saving and loading through a server."""

import pytest

import vecenv
from support import assert_identical, kill_worker
from support.servers import NATIVE, run_server
from support.states import assert_resumes, play, started

SERVED = {
    "native": NATIVE,
    "known": "support.states:wrapped_cartpole",
    "replayed": "support.states:Walker",
}


@pytest.mark.parametrize("kind", SERVED)
def test_a_state_outlives_its_server_and_a_death_on_the_next(serve, connect, kind, mode):
    first, second = (serve(SERVED[kind]) for _ in range(2))
    saving = started(connect(first, num_workers=1, autoreset_mode=mode))
    loading = connect([first, second], num_workers=4, autoreset_mode=mode)
    assert assert_resumes(saving, loading, 1) == [kind != "replayed"] * 4
    assert kill_worker(loading, 3).recovery == "replayed"
    assert_identical(play(loading, 1), play(saving, 1))
    assert_resumes(loading, saving)


def test_a_state_shows_nothing_of_its_envs_attributes(serve, connect):
    state = started(connect(serve(SERVED["replayed"]))).state_dict()
    assert b"stride" not in state["data"] and b"np_random" not in state["data"]


def test_a_server_with_another_seal_refuses_and_the_pool_is_as_it_was(serve, connect):
    assert run_server("--keygen", "other").returncode == 0
    state = started(connect(serve()), 3).state_dict()
    server = serve(NATIVE, "--seal", "other.key")
    envs, calm = started(connect(server)), started(connect(server))
    with pytest.raises(ValueError, match="another --seal key"):
        envs.load_state_dict(state)
    assert_identical(play(envs, 30), play(calm, 30))


def test_local_and_remote_pools_refuse_each_others_states(serve, connect, closing):
    remote, local = connect(serve()), closing(vecenv.make_vec(NATIVE, 4))
    with pytest.raises(ValueError, match="saved by a local pool"):
        remote.load_state_dict(local.state_dict())
    with pytest.raises(ValueError, match="saved through a server"):
        local.load_state_dict(remote.state_dict())
