/* A pool whose workers stay alive. */
#include <math.h>
#include <stdlib.h>

#include "runtime/learner/pool.h"
#include "tests/c/support.h"

TestSuite(requests, .timeout = TIME_LIMIT);

Test(requests, episodes_follow_each_autoreset_mode_however_they_are_packed)
{
    const int finished[] = {5 * 5, 5 * 6, 5 * 18};
    for (int mode = 0; mode < 3; mode++) {
        for (uint32_t workers = 1; workers <= 5; workers += 2) {
            vecenv_config config = synthetic(5, workers, "episode_length=3");
            config.autoreset = (vecenv_autoreset)mode;
            config.max_concurrency = workers / 2;
            vecenv_pool *pool = open_pool(config);
            model run = model_of(pool, config.autoreset, 3);
            EXPECT_OK(pool, model_reset(&run, 1));
            for (int step = 0; step < 20; step++) {
                EXPECT_OK(pool, model_step(&run));
            }
            cr_assert_eq(run.finished, finished[mode]);
            cr_assert_eq(vecenv_fault_count(pool), 0);
            vecenv_close(pool);
        }
    }
}

Test(requests, env_i_gets_seed_plus_i)
{
    vecenv_pool *pool = open_pool(synthetic(2, 2, ""));
    EXPECT_OK(pool, vecenv_reset(pool, 10));
    float second = observation_of(pool, 1);
    cr_assert_neq(observation_of(pool, 0), second);
    EXPECT_OK(pool, vecenv_reset(pool, 11));
    cr_assert_eq(observation_of(pool, 0), second);
    vecenv_close(pool);
}

Test(requests, a_masked_reset_keeps_the_other_observations)
{
    vecenv_pool *pool = open_pool(synthetic(4, 2, ""));
    model run = model_of(pool, VECENV_AUTORESET_NEXT_STEP, 100);
    EXPECT_OK(pool, model_reset(&run, 1));
    EXPECT_OK(pool, model_step(&run));
    const uint8_t mask[] = {0, 1, 0, 0};
    EXPECT_OK(pool, submit_and_wait(pool, (vecenv_request){.op = VECENV_OP_RESET, .mask = mask}));
    for (uint32_t env = 0; env < 4; env++) {
        cr_assert_eq(observation_of(pool, env) != run.envs[env].observation, mask[env]);
    }
    vecenv_close(pool);
}

Test(requests, commands_and_replies_larger_than_the_rings_go_through)
{
    enum { ENVS = 200000 };
    vecenv_config config = synthetic(ENVS, 2, "obs_size=1 episode_length=1");
    config.autoreset = VECENV_AUTORESET_SAME_STEP;
    vecenv_pool *pool = open_pool(config);
    static int64_t actions[ENVS];
    actions[ENVS - 1] = 1;
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    EXPECT_OK(pool, vecenv_step(pool, actions));
    const vecenv_result *result = vecenv_get_result(pool);
    cr_assert_eq(result->rewards[ENVS - 1], 2);
    cr_assert(result->final_infos[ENVS - 1].size > 0 && result->infos[ENVS - 1].size > 0);
    vecenv_close(pool);
}

Test(requests, an_env_error_leaves_its_worker_alive_and_asks_for_a_reset)
{
    vecenv_pool *pool = open_pool(synthetic(2, 2, "failure=error fail_env=1"));
    model run = model_of(pool, VECENV_AUTORESET_NEXT_STEP, 100);
    EXPECT_OK(pool, model_reset(&run, 1));
    EXPECT_STATUS(pool, model_step(&run), VECENV_E_ENV);
    EXPECT_TEXT(vecenv_error_message(pool), "env 1 raised ValueError");
    EXPECT_STATUS(pool, model_step(&run), VECENV_E_RESET_NEEDED);
    EXPECT_OK(pool, model_reset(&run, 1));
    EXPECT_STATUS(pool, get_attribute(pool, "missing"), VECENV_E_ENV);
    EXPECT_OK(pool, model_step(&run));
    cr_assert_eq(vecenv_fault_count(pool), 0);
    vecenv_close(pool);
}

Test(requests, a_step_before_any_reset_is_an_error)
{
    vecenv_pool *pool = open_pool(synthetic(1, 1, ""));
    EXPECT_STATUS(pool, vecenv_step(pool, &(int64_t){0}), VECENV_E_ENV);
    EXPECT_TEXT(vecenv_error_message(pool), "reset before");
    vecenv_close(pool);
}

Test(requests, a_late_result_can_be_collected_or_discarded)
{
    vecenv_pool *pool = open_pool(synthetic(2, 2, ""));
    model run = model_of(pool, VECENV_AUTORESET_NEXT_STEP, 100);
    EXPECT_STATUS(pool, vecenv_wait(pool, 0), VECENV_E_NO_REQUEST);
    for (int discards = 0; discards < 2; discards++) {
        EXPECT_OK(pool, model_reset(&run, 1));
        pid_t pid = pid_of(pool, 0);
        kill(pid, SIGSTOP);
        EXPECT_OK(pool, submit_step(pool));
        EXPECT_STATUS(pool, vecenv_reset(pool, 1), VECENV_E_BUSY);
        EXPECT_STATUS(pool, vecenv_wait(pool, 0.01), VECENV_PENDING);
        EXPECT_STATUS(pool, submit_step(pool), VECENV_E_BUSY);
        kill(pid, SIGCONT);
        EXPECT_OK(pool, discards ? vecenv_reset(pool, 1) : vecenv_wait(pool, VECENV_FOREVER));
        cr_assert_eq(observation_of(pool, 0), run.envs[0].observation + (discards ? 0.F : 1.F));
    }
    EXPECT_OK(pool, model_step(&run));
    vecenv_close(pool);
}

Test(requests, a_bad_request_sends_nothing)
{
    vecenv_pool *pool = open_pool(synthetic(2, 1, ""));
    model run = model_of(pool, VECENV_AUTORESET_NEXT_STEP, 100);
    EXPECT_OK(pool, model_reset(&run, 1));
    const int64_t numbers[3] = {0};
    vecenv_value three = {
        .type = VECENV_ARRAY, .dtype = VECENV_INT64, .ndim = 1, .shape = {3}, .data = numbers};
    vecenv_value floats = {
        .type = VECENV_ARRAY, .dtype = VECENV_FLOAT64, .ndim = 1, .shape = {2}, .data = numbers};
    vecenv_bytes cut_short = {(const uint8_t *)"\x92\x01", 2};
    const vecenv_request requests[] = {
        {.op = VECENV_OP_NONE},
        {.op = VECENV_OP_STEP},
        {.op = VECENV_OP_STEP, .actions = &three, .action_count = 1},
        {.op = VECENV_OP_STEP, .actions = &floats, .action_count = 1},
        {.op = VECENV_OP_CALL},
        {.op = VECENV_OP_SHUTDOWN, .grace = NAN},
        {.op = VECENV_OP_RESET, .options = cut_short},
        {.op = VECENV_OP_RESET, .arguments = &cut_short, .argument_count = 1},
        {.op = VECENV_OP_RESET, .arguments = &cut_short, .argument_count = 3},
    };
    for (size_t i = 0; i < sizeof requests / sizeof requests[0]; i++) {
        EXPECT_STATUS(pool, submit_and_wait(pool, requests[i]), VECENV_E_INVALID);
    }
    EXPECT_STATUS(pool, vecenv_step(pool, NULL), VECENV_E_INVALID);
    EXPECT_STATUS(pool, vecenv_reset(pool, -2), VECENV_E_INVALID);
    EXPECT_OK(pool, model_step(&run));
    vecenv_close(pool);
}

static void expect_refusal(vecenv_config config, vecenv_status status, const char *reason)
{
    int descriptors = begin_leak_check();
    vecenv_pool *pool;
    EXPECT_STATUS(pool, vecenv_open(&config, &pool), status);
    EXPECT_TEXT(vecenv_error_message(pool), reason);
    EXPECT_STATUS(pool, vecenv_reset(pool, 0), status);
    vecenv_close(pool);
    end_leak_check(descriptors);
}

Test(requests, a_bad_config_is_refused_with_its_cause)
{
    expect_refusal(synthetic(0, 0, ""), VECENV_E_INVALID, "num_envs");
    expect_refusal(synthetic(1, 1, "colour=red"), VECENV_E_ENV, "no option 'colour'");
    expect_refusal(synthetic(1, 1, "failure=melt"), VECENV_E_ENV, "segfault");
    expect_refusal(synthetic(1, 1, "obs_size=1.5"), VECENV_E_ENV, "an integer");
    expect_refusal(synthetic(100000, 1, "obs_size=2000000000"), VECENV_E_MEMORY_BUDGET, "MiB");
    vecenv_config config = synthetic(1, 1, "");
    config.env = "native/Pong-v0";
    expect_refusal(config, VECENV_E_ENV, "native/CartPole-v1");
    config.env = "/no/such/plugin.so";
    expect_refusal(config, VECENV_E_ENV, "cannot load");
    config.env = built("wrong_abi.so");
    expect_refusal(config, VECENV_E_ENV, "plug-in ABI 999");
    config.worker_program = "/no/such/program";
    expect_refusal(config, VECENV_E_SYSTEM, "/no/such/program");
    config.worker_program = "true";
    expect_refusal(config, VECENV_E_SUPERVISOR_LOST, "before the workers had started");
    config.env = NULL;
    expect_refusal(config, VECENV_E_INVALID, "no env");
}

Test(requests, a_config_from_the_first_release_gets_the_default_idle_timeout)
{
    vecenv_config config = synthetic(1, 1, "");
    config.size = offsetof(vecenv_config, idle_timeout);
    config.idle_timeout = -1;
    vecenv_pool *pool;
    EXPECT_OK(pool, vecenv_open(&config, &pool));
    cr_assert_eq(pool->context.config.idle_timeout, 600);
    vecenv_close(pool);
    config.size -= sizeof(double);
    expect_refusal(config, VECENV_E_INVALID, "not one that");
    config.size = sizeof config;
    expect_refusal(config, VECENV_E_INVALID, "timeout");
}

Test(requests, a_config_from_a_newer_header_works_unless_it_uses_what_is_new)
{
    struct {
        vecenv_config known;
        uint64_t newer;
    } config = {synthetic(1, 1, ""), 0};
    config.known.size = sizeof config;
    vecenv_pool *pool;
    EXPECT_OK(pool, vecenv_open(&config.known, &pool));
    vecenv_close(pool);
    config.newer = 1;
    EXPECT_STATUS(pool, vecenv_open(&config.known, &pool), VECENV_E_INVALID);
    vecenv_close(pool);
}
