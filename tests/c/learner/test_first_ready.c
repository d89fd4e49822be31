#include "tests/c/support.h"

TestSuite(first_ready, .timeout = TIME_LIMIT);

static const int64_t zeros[MAX_ENVS];

static model start(vecenv_config config, uint32_t batch_size)
{
    config.batch_size = batch_size;
    model run = model_of(open_pool(config), config.autoreset, 5);
    EXPECT_OK(run.pool, model_async_reset(&run, 1));
    return run;
}

static void run_until_each_has_had(model *run, int turns)
{
    for (uint32_t env = 0; env < vecenv_num_envs(run->pool); env++) {
        while (run->envs[env].turns < turns) {
            EXPECT_OK(run->pool, model_recv_and_send(run));
        }
    }
}

Test(first_ready, every_transition_is_right_however_the_envs_are_packed_and_batched)
{
    for (uint32_t kind = 0; kind < 3 * 3 * 4; kind++) {
        vecenv_config config = synthetic(7, 1 + kind % 3 * 2, "episode_length=5");
        config.autoreset = (vecenv_autoreset)(kind / 3 % 3);
        config.max_concurrency = kind % 2;
        model run = start(config, kind / 9 * 2);
        run_until_each_has_had(&run, 20);
        cr_assert(run.finished >= 7 * 3 && run.truncations == 0);
        vecenv_close(run.pool);
    }
}

Test(first_ready, a_kill_is_replayed_or_else_truncates_only_its_own_envs)
{
    for (int kind = 0; kind < 4; kind++) {
        vecenv_config config = synthetic(6, 2, "episode_length=5");
        config.autoreset = (vecenv_autoreset)(kind / 2);
        config.replay = kind % 2;
        model run = start(config, 2);
        for (int kills = 1; kills <= 4; kills++) {
            run_until_each_has_had(&run, run.envs[0].turns + 8 + kills);
            kill_worker(run.pool, 0, SIGKILL);
        }
        run_until_each_has_had(&run, run.envs[0].turns + 8);
        cr_assert(config.replay ? run.truncations == 0
                                : run.truncations > 0 && run.truncations <= 12);
        vecenv_close(run.pool);
    }
}

Test(first_ready, a_stuck_env_holds_up_no_other_and_a_recv_that_runs_out_loses_nothing)
{
    model run = start(synthetic(3, 3, "episode_length=5 failure=hang fail_env=1"), 1);
    while (run.envs[0].turns < 50 || run.envs[2].turns < 50 || run.envs[1].turns < 1) {
        EXPECT_OK(run.pool, model_recv_and_send(&run));
    }
    cr_assert_eq(run.envs[1].turns, 1);
    EXPECT_OK(run.pool, vecenv_recv(run.pool, VECENV_FOREVER));
    EXPECT_OK(run.pool, vecenv_recv(run.pool, VECENV_FOREVER));
    EXPECT_STATUS(run.pool, vecenv_recv(run.pool, 0.01), VECENV_PENDING);
    kill_worker(run.pool, 1, SIGKILL);
    EXPECT_OK(run.pool, model_recv_and_send(&run));
    cr_assert(run.envs[1].turns == 2 && run.truncations == 0);
    vecenv_close(run.pool);
}

Test(first_ready, bad_ids_are_refused_and_nothing_is_sent)
{
    vecenv_pool *pool = open_pool(synthetic(4, 2, ""));
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    EXPECT_STATUS(pool, vecenv_recv(pool, 0), VECENV_E_NO_REQUEST);
    EXPECT_OK(pool, vecenv_send(pool, zeros, (uint32_t[]){3}, 1));
    const char *causes[] = {"more than once", NULL, NULL, "still busy", "no env 4"};
    for (uint32_t env = 0; env < 5; env++) {
        if (causes[env]) {
            EXPECT_STATUS(pool, vecenv_send(pool, zeros, (uint32_t[]){0, env}, 2),
                          VECENV_E_INVALID);
            EXPECT_TEXT(vecenv_error_message(pool), causes[env]);
        }
    }
    EXPECT_STATUS(pool, vecenv_send(pool, zeros, NULL, 3), VECENV_E_INVALID);
    EXPECT_TEXT(vecenv_error_message(pool), "3 actions for 4 envs");
    EXPECT_OK(pool, vecenv_send(pool, NULL, NULL, 0));
    EXPECT_STATUS(pool, vecenv_step(pool, zeros), VECENV_E_BUSY);
    EXPECT_OK(pool, vecenv_send(pool, zeros, (uint32_t[]){2, 0}, 2));
    EXPECT_OK(pool, vecenv_recv(pool, VECENV_FOREVER));
    const vecenv_result *result = vecenv_get_result(pool);
    cr_assert_eq(result->count, 3);
    cr_assert_arr_eq(result->env_ids, ((uint32_t[]){3, 2, 0}), 3 * sizeof(uint32_t));
    EXPECT_OK(pool, vecenv_step(pool, zeros));
    cr_assert(result->count == 4 && !result->env_ids);
    vecenv_close(pool);
}

Test(first_ready, a_call_waits_its_turn_and_the_results_stay)
{
    model run = start(synthetic(4, 2, "episode_length=5"), 1);
    run_until_each_has_had(&run, 3);
    EXPECT_STATUS(run.pool, get_attribute(run.pool, "reward"), VECENV_E_BUSY);
    EXPECT_OK(run.pool, vecenv_wait(run.pool, VECENV_FOREVER));
    EXPECT_OK(run.pool, get_attribute(run.pool, "reward"));
    cr_assert(value_of(run.pool, 3) == 1);
    run_until_each_has_had(&run, 9);
    vecenv_close(run.pool);
}

Test(first_ready, after_an_error_or_a_raised_fault_a_reset_starts_over)
{
    for (int raises = 0; raises < 2; raises++) {
        vecenv_config config = synthetic(4, 2,
                                         raises ? "episode_length=5 failure=exit fail_at=3"
                                                : "episode_length=5 failure=error fail_at=3");
        config.on_fault = (vecenv_on_fault)raises;
        model run = start(config, 1);
        vecenv_status status;
        while ((status = model_recv_and_send(&run)) == VECENV_OK) {
        }
        cr_assert_eq(status, raises ? VECENV_E_WORKER_CRASH : VECENV_E_ENV);
        EXPECT_STATUS(run.pool, vecenv_send(run.pool, zeros, (uint32_t[]){0}, 1),
                      VECENV_E_RESET_NEEDED);
        EXPECT_OK(run.pool, model_async_reset(&run, 2));
        run_until_each_has_had(&run, run.envs[0].turns + 20);
        vecenv_close(run.pool);
    }
}

Test(first_ready, a_batch_size_above_the_env_count_is_refused)
{
    vecenv_config config = synthetic(2, 1, "");
    config.batch_size = 3;
    vecenv_pool *pool;
    EXPECT_STATUS(pool, vecenv_open(&config, &pool), VECENV_E_INVALID);
    EXPECT_TEXT(vecenv_error_message(pool), "batch_size");
    vecenv_close(pool);
}
