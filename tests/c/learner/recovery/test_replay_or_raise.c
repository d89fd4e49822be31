/* With VECENV_FAULT_REPLAY_OR_RAISE, no episode is ever truncated. */
#include "tests/c/support.h"

TestSuite(replay_or_raise, .timeout = TIME_LIMIT);

static model started(vecenv_config config)
{
    config.on_fault = VECENV_FAULT_REPLAY_OR_RAISE;
    model run = model_of(open_pool(config), config.autoreset, 100);
    EXPECT_OK(run.pool, model_reset(&run, 1));
    return run;
}

static void expect_not_replayed(vecenv_pool *pool, const char *why)
{
    const vecenv_fault *fault = vecenv_get_fault(pool, vecenv_get_result(pool)->failed_by);
    cr_assert(fault->recovery == VECENV_RECOVERY_NONE && fault->truncated_count == 0, "%s",
              fault->message);
    EXPECT_TEXT(vecenv_error_message(pool), "not replayed");
    EXPECT_TEXT(vecenv_error_message(pool), why);
}

static void expect_reset_to_mend(model *run)
{
    EXPECT_STATUS(run->pool, model_step(run), VECENV_E_RESET_NEEDED);
    EXPECT_OK(run->pool, model_reset(run, 2));
    run_steps(run, 3);
    cr_assert_eq(run->truncations, 0);
}

static void kill_and_await_verdict(vecenv_pool *pool, uint32_t env)
{
    kill_worker(pool, env, SIGKILL);
    WAIT_UNTIL(last_fault(pool)->recovery != VECENV_RECOVERY_PENDING);
}

Test(replay_or_raise, a_fault_that_is_replayed_fails_nothing)
{
    model run = started(synthetic(4, 2, "failure=segfault fail_env=3 fail_at=2"));
    run_steps(&run, 2);
    cr_assert_eq(vecenv_get_result(run.pool)->fault_ids[3], 1);
    kill_worker(run.pool, 0, SIGKILL);
    EXPECT_OK(run.pool, get_attribute(run.pool, "reward"));
    run_steps(&run, 2);
    cr_assert(run.truncations == 0 && vecenv_fault_count(run.pool) == 2);
    for (uint64_t id = 1; id <= 2; id++) {
        cr_assert_eq(vecenv_get_fault(run.pool, id)->recovery, VECENV_RECOVERY_REPLAYED);
    }
    vecenv_close(run.pool);
}

Test(replay_or_raise, a_crash_that_repeats_is_raised_and_later_faults_are_replayed)
{
    for (int mode = 0; mode < 3; mode++) {
        for (uint32_t workers = 2; workers <= 4; workers += 2) {
            vecenv_config config = synthetic(4, workers, "failure=abort fail_env=1 fail_times=2");
            config.autoreset = (vecenv_autoreset)mode;
            model run = started(config);
            EXPECT_STATUS(run.pool, model_step(&run), VECENV_E_WORKER_CRASH);
            expect_not_replayed(run.pool, "env 1 was given up");
            expect_reset_to_mend(&run);
            kill_worker(run.pool, 1, SIGKILL);
            run_steps(&run, 2);
            cr_assert_eq(last_fault(run.pool)->recovery, VECENV_RECOVERY_REPLAYED);
            vecenv_close(run.pool);
        }
    }
}

Test(replay_or_raise, a_loss_between_requests_fails_the_next_of_any_kind)
{
    for (int kind = 0; kind < 8; kind++) {
        vecenv_config config = synthetic(2, 2, "replay_is=forbidden");
        config.replay = kind < 4;
        model run = started(config);
        run_steps(&run, 2);
        kill_and_await_verdict(run.pool, 1);
        vecenv_status status = kind % 4 == 0   ? model_step(&run)
                               : kind % 4 == 1 ? get_attribute(run.pool, "reward")
                               : kind % 4 == 2 ? set_reward(run.pool, 1)
                                               : model_reset(&run, 2);
        EXPECT_STATUS(run.pool, status, VECENV_E_WORKER_KILLED);
        expect_not_replayed(run.pool, config.replay ? "does not allow replay" : "Reset to go on");
        expect_reset_to_mend(&run);
        vecenv_close(run.pool);
    }
}

/* The loss may have undone a call that set up the next episode. */
Test(replay_or_raise, a_second_loss_fails_even_the_reset_that_answers_the_first)
{
    model run = started(synthetic(2, 2, "replay_is=forbidden"));
    for (uint32_t env = 0; env < 2; env++) {
        kill_and_await_verdict(run.pool, env);
        EXPECT_STATUS(run.pool, model_reset(&run, 2), VECENV_E_WORKER_KILLED);
        cr_assert_eq(vecenv_get_result(run.pool)->failed_by, env + 1);
    }
    expect_reset_to_mend(&run);
    vecenv_close(run.pool);
}

Test(replay_or_raise, a_loss_fails_first_ready_stepping)
{
    vecenv_config config = synthetic(4, 2, "failure=abort fail_env=1 fail_at=3 fail_times=2");
    config.batch_size = 2;
    model run = started(config);
    vecenv_status status = model_async_reset(&run, 1);
    while (status == VECENV_OK) {
        status = model_recv_and_send(&run);
        cr_assert_eq(run.truncations, 0);
    }
    EXPECT_STATUS(run.pool, status, VECENV_E_WORKER_CRASH);
    expect_not_replayed(run.pool, "env 1 was given up");
    EXPECT_OK(run.pool, model_reset(&run, 2));
    run_steps(&run, 3);
    vecenv_close(run.pool);
}
