/* Each way that a worker can fail, and what follows without replay. */
#include <stdio.h>
#include <sys/ptrace.h>

#include "runtime/os/proc.h"
#include "tests/c/support.h"

TestSuite(faults, .timeout = TIME_LIMIT);

static vecenv_config unreplayed(uint32_t num_envs, uint32_t num_workers, const char *options)
{
    vecenv_config config = synthetic(num_envs, num_workers, options);
    config.replay = false;
    return config;
}

static const struct {
    const char *name;
    vecenv_status status;
    int signal;
    int exit_code;
    const char *says;
} failures[] = {
    {"segfault", VECENV_E_WORKER_CRASH, SIGSEGV, -1, "crashed with SIGSEGV"},
    {"abort", VECENV_E_WORKER_CRASH, SIGABRT, -1, "crashed with SIGABRT"},
    {"exit", VECENV_E_WORKER_CRASH, 0, 3, "exited with code 3"},
    {"hang", VECENV_E_WORKER_TIMEOUT, SIGKILL, -1, "ran past step_timeout"},
};

static void expect_truncation(size_t kind, vecenv_autoreset mode)
{
    char options[96];
    snprintf(options, sizeof options, "failure=%s fail_env=3 fail_at=2", failures[kind].name);
    vecenv_config config = unreplayed(4, 2, options);
    config.autoreset = mode;
    config.step_timeout = failures[kind].status == VECENV_E_WORKER_TIMEOUT ? 1 : 0;
    vecenv_pool *pool = open_pool(config);
    model run = model_of(pool, mode, 100);
    pid_t pid = pid_of(pool, 3);
    EXPECT_OK(pool, model_reset(&run, 1));
    run_steps(&run, 2);
    const uint64_t ids[] = {0, 0, 1, 1};
    cr_assert_arr_eq(vecenv_get_result(pool)->fault_ids, ids, sizeof ids);
    const vecenv_fault *fault = last_fault(pool);
    cr_assert_eq(fault->status, failures[kind].status, "%s", fault->message);
    cr_assert(fault->signal == failures[kind].signal &&
              fault->exit_code == failures[kind].exit_code);
    cr_assert(fault->pid == pid && fault->first_env == 2 && fault->env_count == 2);
    cr_assert(fault->phase == VECENV_PHASE_STEP && fault->restarted && fault->rss_bytes > 0);
    EXPECT_TEXT(fault->message, failures[kind].says);
    EXPECT_TEXT(fault->message, "in step 2, at env 3");
    if (fault->signal) {
        EXPECT_TEXT(fault->stack, "vecenv_worker_run");
    }
    run_steps(&run, 3);
    cr_assert_eq(run.truncations, 2);
    cr_assert_neq(pid_of(pool, 3), pid);
    EXPECT_OK(pool, model_reset(&run, VECENV_NO_SEED));
    run_steps(&run, 3);
    cr_assert(run.truncations == 2 && vecenv_fault_count(pool) == 1);
    vecenv_close(pool);
}

Test(faults, a_failure_in_a_step_truncates_only_its_workers_episodes)
{
    for (size_t kind = 0; kind < sizeof failures / sizeof failures[0]; kind++) {
        for (int mode = 0; mode < 3; mode++) {
            expect_truncation(kind, (vecenv_autoreset)mode);
        }
    }
}

Test(faults, a_failure_in_a_reset_or_an_autoreset_ends_no_episode)
{
    for (int mode = 0; mode < 2; mode++) {
        for (int at = 1; at <= 2; at++) {
            char options[96];
            snprintf(options, sizeof options,
                     "failure=abort fail_in=reset fail_at=%d episode_length=2", at);
            vecenv_config config = unreplayed(2, 1, options);
            config.autoreset = (vecenv_autoreset)mode;
            vecenv_pool *pool = open_pool(config);
            model run = model_of(pool, config.autoreset, 2);
            EXPECT_OK(pool, model_reset(&run, 1));
            run_steps(&run, 5);
            cr_assert(run.truncations == 0 && run.finished == 4);
            cr_assert_eq(last_fault(pool)->phase, VECENV_PHASE_RESET);
            vecenv_close(pool);
        }
    }
}

Test(faults, a_call_fails_once_and_attributes_hold)
{
    vecenv_pool *pool = open_pool(unreplayed(2, 2, ""));
    model run = model_of(pool, VECENV_AUTORESET_NEXT_STEP, 100);
    EXPECT_OK(pool, set_reward(pool, 3));
    EXPECT_OK(pool, set_reward(pool, run.reward = 7));
    EXPECT_OK(pool, model_reset(&run, 1));
    kill_worker(pool, 1, SIGKILL);
    EXPECT_STATUS(pool, get_attribute(pool, "reward"), VECENV_E_WORKER_KILLED);
    cr_assert_eq(vecenv_get_result(pool)->failed_by, 1);
    EXPECT_OK(pool, get_attribute(pool, "reward"));
    cr_assert_eq(value_of(pool, 1), 7);
    run_steps(&run, 4);
    cr_assert_eq(run.truncations, 1);
    vecenv_close(pool);
}

Test(faults, a_replacement_repeats_no_stream_but_a_seeded_run_repeats_itself)
{
    float starts[2][8];
    for (int run = 0; run < 2; run++) {
        vecenv_pool *pool = open_pool(unreplayed(2, 1, ""));
        for (size_t death = 0; death < 4; death++) {
            EXPECT_OK(pool, vecenv_reset(pool, death ? VECENV_NO_SEED : 5));
            starts[run][2 * death] = observation_of(pool, 0);
            starts[run][2 * death + 1] = observation_of(pool, 1);
            kill_worker(pool, 0, SIGKILL);
        }
        vecenv_close(pool);
    }
    cr_assert_arr_eq(starts[0], starts[1], sizeof starts[0]);
    for (int i = 0; i < 8; i++) {
        for (int j = 0; j < i; j++) {
            cr_assert_neq(starts[0][i], starts[0][j]);
        }
    }
}

Test(faults, raising_restarts_the_worker_and_asks_for_a_reset)
{
    vecenv_config config = unreplayed(2, 2, "failure=segfault");
    config.on_fault = VECENV_FAULT_RAISE;
    vecenv_pool *pool = open_pool(config);
    model run = model_of(pool, config.autoreset, 100);
    EXPECT_OK(pool, model_reset(&run, 1));
    EXPECT_STATUS(pool, model_step(&run), VECENV_E_WORKER_CRASH);
    EXPECT_STATUS(pool, model_step(&run), VECENV_E_RESET_NEEDED);
    EXPECT_OK(pool, model_reset(&run, 1));
    run_steps(&run, 3);
    cr_assert_eq(run.truncations, 0);
    vecenv_close(pool);
}

Test(faults, a_crash_loop_backs_off_and_then_gives_up)
{
    vecenv_config config = unreplayed(2, 2, "failure=abort fail_in=reset fail_times=-1");
    config.max_restarts = 4;
    vecenv_pool *pool = open_pool(config);
    double began = clock_now();
    EXPECT_STATUS(pool, vecenv_reset(pool, 0), VECENV_E_RESTART_LIMIT);
    cr_assert_geq(clock_now() - began, 0.05 + 0.1 + 0.2);
    cr_assert_eq(vecenv_get_result(pool)->failed_by, 5);
    cr_assert_not(last_fault(pool)->restarted);
    EXPECT_STATUS(pool, vecenv_reset(pool, 0), VECENV_E_RESTART_LIMIT);
    vecenv_close(pool);
}

Test(faults, a_finished_episode_or_100_steps_renew_the_budget)
{
    const int64_t lengths[] = {5, 1000, 1000};
    const int steps[] = {7, 102, 101};
    for (int i = 0; i < 3; i++) {
        vecenv_config config = unreplayed(1, 1, i ? "episode_length=1000" : "episode_length=5");
        config.max_restarts = 1;
        vecenv_pool *pool = open_pool(config);
        model run = model_of(pool, config.autoreset, lengths[i]);
        EXPECT_OK(pool, model_reset(&run, 1));
        kill_worker(pool, 0, SIGKILL);
        /* The first two are the truncation and the reset. */
        run_steps(&run, steps[i]);
        kill_worker(pool, 0, SIGKILL);
        EXPECT_STATUS(pool, model_step(&run), i < 2 ? VECENV_OK : VECENV_E_RESTART_LIMIT);
        vecenv_close(pool);
    }
}

Test(faults, a_stopped_worker_is_frozen)
{
    vecenv_config config = unreplayed(2, 2, "");
    config.heartbeat_timeout = 1;
    vecenv_pool *pool = open_pool(config);
    model run = model_of(pool, config.autoreset, 100);
    EXPECT_OK(pool, model_reset(&run, 1));
    pid_t pid = pid_of(pool, 0);
    kill(pid, SIGSTOP);
    WAIT_UNTIL(process_state(pid) == 'T' || is_gone(pid));
    run_steps(&run, 3);
    cr_assert_eq(last_fault(pool)->status, VECENV_E_WORKER_FROZEN);
    cr_assert_eq(run.truncations, 1);
    vecenv_close(pool);
}

Test(faults, a_worker_under_a_debugger_is_spared)
{
    vecenv_config config = unreplayed(2, 2, "");
    config.heartbeat_timeout = 0.5;
    vecenv_pool *pool = open_pool(config);
    pid_t debugged = pid_of(pool, 0);
    if (ptrace(PTRACE_ATTACH, debugged, NULL, NULL) != 0) {
        vecenv_close(pool);
        cr_skip_test("ptrace is not allowed here");
    }
    cr_assert_eq(waitpid(debugged, NULL, __WALL), debugged);
    /* Passing the stop on halts the heartbeat's thread too. */
    ptrace(PTRACE_CONT, debugged, NULL, SIGSTOP);
    cr_assert_eq(waitpid(debugged, NULL, __WALL), debugged);
    /* Two frozen siblings in turn show that the limit has passed. */
    for (int i = 0; i < 2; i++) {
        kill_worker(pool, 1, SIGSTOP);
        cr_assert_eq(last_fault(pool)->worker, 1);
    }
    cr_assert_eq(process_state(debugged), 't');
    ptrace(PTRACE_DETACH, debugged, NULL, NULL);
    kill(debugged, SIGCONT);
    vecenv_close(pool);
}

Test(faults, a_slow_reset_and_a_slow_start_have_deadlines)
{
    vecenv_config config = unreplayed(1, 1, "failure=hang fail_in=reset");
    config.reset_timeout = 1;
    vecenv_pool *pool = open_pool(config);
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    EXPECT_TEXT(last_fault(pool)->message, "ran past reset_timeout (1 s)");
    vecenv_close(pool);

    int descriptors = begin_leak_check();
    config = unreplayed(3, 3, "failure=hang fail_in=start fail_env=2");
    config.start_timeout = 1;
    EXPECT_STATUS(pool, vecenv_open(&config, &pool), VECENV_E_WORKER_TIMEOUT);
    cr_assert(last_fault(pool)->worker == 2 && vecenv_fault_count(pool) == 1);
    end_leak_check(descriptors);
    vecenv_close(pool);
}

Test(faults, a_deadline_is_for_one_env_and_not_for_its_worker)
{
    vecenv_config config = unreplayed(8, 1, "step_cost=0.2");
    config.step_timeout = 1.5;
    vecenv_pool *pool = open_pool(config);
    model run = model_of(pool, config.autoreset, 100);
    EXPECT_OK(pool, model_reset(&run, 1));
    run_steps(&run, 1);
    cr_assert_eq(vecenv_fault_count(pool), 0);
    vecenv_close(pool);
}

Test(faults, a_leak_shows_in_the_faults_memory)
{
    vecenv_pool *pool = open_pool(unreplayed(1, 1, "failure=leak leak_bytes=4194304"));
    model run = model_of(pool, VECENV_AUTORESET_NEXT_STEP, 100);
    EXPECT_OK(pool, model_reset(&run, 1));
    run_steps(&run, 20);
    kill_worker(pool, 0, SIGKILL);
    cr_assert_gt(last_fault(pool)->rss_bytes, 75 << 20);
    vecenv_close(pool);
}

Test(faults, an_episode_that_ends_before_a_crash_in_its_autoreset_is_progress)
{
    vecenv_config config =
        unreplayed(1, 1, "failure=abort fail_in=reset fail_at=2 fail_times=-1 episode_length=2");
    config.autoreset = VECENV_AUTORESET_SAME_STEP;
    config.max_restarts = 2;
    vecenv_pool *pool = open_pool(config);
    model run = model_of(pool, config.autoreset, 2);
    EXPECT_OK(pool, model_reset(&run, 1));
    run_steps(&run, 20);
    cr_assert(run.finished == 10 && vecenv_fault_count(pool) == 10);
    vecenv_close(pool);
}

/* Leaves a request pending, with its wait run out and its worker stopped. */
static pid_t strand(vecenv_pool *pool, vecenv_request request)
{
    pid_t pid = pid_of(pool, 0);
    kill(pid, SIGSTOP);
    WAIT_UNTIL(process_state(pid) == 'T');
    request.size = sizeof request;
    EXPECT_OK(pool, vecenv_submit(pool, &request));
    EXPECT_STATUS(pool, vecenv_wait(pool, 0), VECENV_PENDING);
    return pid;
}

Test(faults, a_discarded_call_does_not_fail_the_reset)
{
    vecenv_pool *pool = open_pool(unreplayed(1, 1, ""));
    strand(pool, (vecenv_request){.op = VECENV_OP_CALL, .name = "reward"});
    kill_worker(pool, 0, SIGKILL);
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    vecenv_close(pool);
}

Test(faults, a_discarded_set_attr_holds_in_a_replacement_too)
{
    vecenv_pool *pool = open_pool(unreplayed(1, 1, ""));
    vecenv_bytes seven = {(const uint8_t *)"\7", 1};
    kill(strand(pool, (vecenv_request){.op = VECENV_OP_SET_ATTR,
                                       .name = "reward",
                                       .arguments = &seven,
                                       .argument_count = 1}),
         SIGCONT);
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    kill_worker(pool, 0, SIGKILL);
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    EXPECT_OK(pool, get_attribute(pool, "reward"));
    cr_assert_eq(value_of(pool, 0), 7);
    vecenv_close(pool);
}

Test(faults, a_stuck_discarded_request_is_given_up_however_the_caller_waits)
{
    vecenv_config config = unreplayed(1, 1, "failure=hang fail_in=reset");
    config.step_timeout = 0.5;
    vecenv_pool *pool = open_pool(config);
    vecenv_request reset = {.size = sizeof reset, .op = VECENV_OP_RESET};
    WAIT_UNTIL(vecenv_submit(pool, &reset) == VECENV_OK && vecenv_wait(pool, 0) != VECENV_E_BUSY &&
               vecenv_fault_count(pool) > 0);
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    cr_assert_eq(last_fault(pool)->status, VECENV_E_WORKER_TIMEOUT);
    vecenv_close(pool);
}
