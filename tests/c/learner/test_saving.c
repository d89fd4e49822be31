#include "tests/c/support.h"

TestSuite(saving, .timeout = TIME_LIMIT);

static vecenv_buffer saved(vecenv_pool *pool)
{
    vecenv_buffer state = {0};
    EXPECT_OK(pool, vecenv_save(pool, NULL, 0, &state));
    return state;
}

Test(saving, a_pool_that_is_packed_otherwise_goes_on_from_any_step_and_through_a_kill)
{
    for (uint32_t kind = 0; kind < 3 * 6; kind++) {
        vecenv_config config = synthetic(6, 2, "episode_length=5");
        config.autoreset = (vecenv_autoreset)(kind % 3);
        model run = start_model(config, 5);
        run_steps(&run, (int)(kind / 3));
        vecenv_buffer state = saved(run.pool);
        vecenv_close(run.pool);
        config.num_workers = 3;
        run.pool = open_pool(config);
        EXPECT_OK(run.pool, vecenv_load(run.pool, buffer_bytes(&state), NULL, 0));
        for (uint32_t env = 0; env < 6; env++) {
            cr_assert(vecenv_get_result(run.pool)->exact[env]);
            cr_assert_eq(observation_of(run.pool, env), run.envs[env].observation);
        }
        kill_worker(run.pool, 0, SIGKILL);
        run_steps(&run, 12);
        cr_assert_eq(run.truncations, 0);
        vecenv_close(run.pool);
        vecenv_buffer_free(&state);
    }
}

Test(saving, a_step_that_is_under_way_is_in_the_state_and_keeps_its_result)
{
    vecenv_pool *pool = open_pool(synthetic(4, 2, "episode_length=50"));
    EXPECT_OK(pool, vecenv_reset(pool, 1));
    float before = observation_of(pool, 3);
    EXPECT_OK(pool, submit_step(pool));
    vecenv_buffer state = saved(pool);
    cr_assert_eq(vecenv_pending(pool), VECENV_OP_STEP);
    EXPECT_OK(pool, vecenv_wait(pool, 0));
    float after = observation_of(pool, 3);
    cr_assert_neq(after, before);
    EXPECT_OK(pool, vecenv_reset(pool, 2));
    EXPECT_OK(pool, vecenv_load(pool, buffer_bytes(&state), NULL, 0));
    cr_assert_eq(observation_of(pool, 3), after);
    vecenv_close(pool);
    vecenv_buffer_free(&state);
}

Test(saving, a_state_that_is_cut_anywhere_changes_nothing)
{
    model run = start_model(synthetic(2, 1, "episode_length=5"), 5);
    vecenv_buffer state = saved(run.pool);
    for (size_t size = 0; size < state.size; size++) {
        EXPECT_STATUS(run.pool, vecenv_load(run.pool, (vecenv_bytes){state.data, size}, NULL, 0),
                      VECENV_E_INVALID);
        run_steps(&run, 1);
    }
    vecenv_close(run.pool);
    vecenv_buffer_free(&state);
}

Test(saving, a_plugin_that_cannot_save_loads_only_as_a_truncation, .fini = remove_scratch)
{
    vecenv_pool *pool = open_pool(worldly("episode_length=50"));
    EXPECT_OK(pool, vecenv_reset(pool, 1));
    vecenv_buffer state = saved(pool);
    EXPECT_STATUS(pool, vecenv_load(pool, buffer_bytes(&state), NULL, 0), VECENV_E_RESTORE);
    EXPECT_OK(pool, submit_and_wait(pool, (vecenv_request){.op = VECENV_OP_LOAD,
                                                           .state = buffer_bytes(&state),
                                                           .allows_loss = true}));
    cr_assert_not(vecenv_get_result(pool)->exact[0]);
    for (int step = 0; step < 3; step++) {
        EXPECT_OK(pool, vecenv_step(pool, (int64_t[2]){0}));
        cr_assert_eq(vecenv_get_result(pool)->truncated[0], step == 0);
    }
    vecenv_close(pool);
    vecenv_buffer_free(&state);
}
