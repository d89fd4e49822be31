"""Tests of a local pool, run again with its envs spread over two servers."""

import functools
import inspect

import pytest
from gymnasium import spaces

import test_data as data
import test_env_errors as env_errors
import test_first_ready as first_ready
import test_replay as replay
import test_same_results as same_results
import test_truncation as truncation
import test_worker_faults as worker_faults
import vecenv
from servers import as_served
from support import segfault
from vecenv._learner import server_program
from versions import REFERENCE_MODES

CLIENTS_OPTIONS = inspect.signature(vecenv.RemoteVectorEnv).parameters
EVERY_SPACE = spaces.Dict(
    z=spaces.Tuple([spaces.Text(8), spaces.MultiBinary(3), spaces.MultiDiscrete([2, 5])]),
    a=spaces.OneOf([spaces.Discrete(3, start=1), spaces.Box(0, 1, (2,))]),
    m=spaces.Sequence(spaces.Box(-1, 1, (2,), "float16"), stack=True),
    seed=0,
)


@pytest.fixture
def make(serve, connect):
    def make(factory, num_envs=4, context=None, num_workers=None, **options):
        factories = factory if isinstance(factory, list) else [factory] * num_envs
        for_server = {name: options.pop(name) for name in set(options) - set(CLIENTS_OPTIONS)}
        flags = ["--allow-call=*", "--allow-set=*", *server_program.flags_for(for_server)]
        env = as_served(factories)
        servers = [serve(env, *flags) for _ in range(2)]
        return connect(servers, len(factories), num_workers=num_workers, **options)

    return make


def case(test, **arguments):
    words = [value for value in arguments.values() if isinstance(value, str)]
    return pytest.param(test, arguments, id="-".join([test.__name__, *words]))


CASES = [
    *(
        case(same_results.test_trajectories, env_id=env_id, mode=mode, num_workers=2)
        for env_id, mode in zip(
            ["HalfCheetah-v5", "Blackjack-v1", "FrozenLake-v1"], REFERENCE_MODES
        )
    ),
    case(same_results.test_vector_wrappers),
    case(data.test_any_space_is_as_in_sync, space=EVERY_SPACE, value=EVERY_SPACE.sample()),
    case(data.test_a_wrong_observation_is_an_error, says="is None", value=None),
    case(data.test_infos_with_other_keys_and_dict_types),
    case(data.test_an_env_may_keep_its_actions),
    case(data.test_copy, copy=False),
    case(
        env_errors.test_an_exception_arrives_and_the_worker_lives_on, method="step", num_workers=2
    ),
    case(env_errors.test_a_call_may_probe_for_an_attribute),
    case(data.test_a_final_observation_is_not_spoilt_by_the_reset),
    case(first_ready.test_a_slow_step_reset_or_restart_holds_up_no_other_env, hook="step"),
    case(first_ready.test_evaluation_steps_only_the_unfinished_envs, num_workers=2),
    case(first_ready.test_an_envs_exception_is_raised_and_a_reset_goes_on),
    case(
        first_ready.test_without_replay_a_death_truncates_with_the_last_good_observation,
        mode="SameStep",
    ),
    *(
        case(
            replay.test_kills_in_every_phase_change_nothing,
            name=name,
            mode=mode,
            num_workers=None,
            source=source,
        )
        for name, mode, source in [
            ("normalized HalfCheetah", "SameStep", "checkpoint"),
            ("Curriculum", "NextStep", "standby"),
            ("Curriculum", "SameStep", "repeat"),
        ]
    ),
    case(replay.test_an_env_that_nobody_seeded, context=None, num_workers=None, source="repeat"),
    case(truncation.test_one_pixel_of_one_frame_is_a_difference),
    case(truncation.test_a_finished_episode_outlives_a_death_in_its_reset_and_a_failed_replay),
    case(truncation.test_a_call_that_kills_twice_raises),
    case(
        worker_faults.test_death_in_a_step,
        number=11,
        code=None,
        context=None,
        kind=vecenv.WorkerCrashError,
        deed=segfault,
    ),
    case(worker_faults.test_death_while_idle, mode="Disabled"),
]


@pytest.mark.parametrize(("test", "arguments"), CASES)
def test_over_the_network(request, make, test, arguments):
    if test.__module__ == worker_faults.__name__:
        make = functools.partial(make, replay=False)
    given = {"make": make, **arguments}
    names = inspect.signature(test).parameters
    test(
        **{name: given[name] if name in given else request.getfixturevalue(name) for name in names}
    )
