/* Where a replacement comes from, and what its fault says of that. */
#include <stdio.h>

#include "runtime/learner/pool.h"
#include "runtime/os/proc.h"
#include "tests/c/support.h"

TestSuite(standbys, .timeout = TIME_LIMIT, .fini = remove_scratch);

enum { ENDLESS = 1000000, SMALL_JOURNAL = 32 << 10, LONG_RUN = 2000 };

static void expect_exact(const vecenv_fault *fault, const char *source)
{
    cr_assert(fault->exact && fault->recovery == VECENV_RECOVERY_REPLAYED, "%s", fault->message);
    cr_assert_str_eq(fault->source, source);
    cr_assert_str_empty(fault->lost_state);
    EXPECT_TEXT(fault->message, "; exact.");
}

static void expect_episode_goes_on(model *run)
{
    run_steps(run, 3);
    cr_assert_eq(run->truncations, 0);
    vecenv_close(run->pool);
}

Test(standbys, a_plugin_with_no_save_is_exact_at_any_length_of_episode)
{
    vecenv_config config = worldly("episode_length=%d", ENDLESS);
    config.replay_bytes = SMALL_JOURNAL;
    model run = start_model(config, ENDLESS);
    const int lengths[] = {0, 1, 10, 100, LONG_RUN};
    for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
        run_steps(&run, lengths[i]);
        expect_exact(kill_and_settle(run.pool), "standby");
    }
    expect_episode_goes_on(&run);
}

Test(standbys, without_its_standby_it_is_exact_by_repeating_every_command)
{
    model run = start_model(worldly("episode_length=4"), 4);
    run_steps(&run, 7);
    EXPECT_OK(run.pool, set_reward(run.pool, run.reward = 3));
    run_steps(&run, 5);
    kill_standbys(run.pool);
    expect_exact(kill_and_settle(run.pool), "repeat");
    run_steps(&run, 1);
    expect_exact(kill_and_settle(run.pool), "standby");
    expect_episode_goes_on(&run);
}

Test(standbys, with_neither_a_standby_nor_every_command_it_is_not_exact)
{
    vecenv_config config = worldly("episode_length=%d", ENDLESS);
    config.replay_bytes = SMALL_JOURNAL;
    model run = start_model(config, ENDLESS);
    run_steps(&run, LONG_RUN);
    kill_standbys(run.pool);
    const vecenv_fault *fault = kill_and_settle(run.pool);
    cr_assert(!fault->exact && fault->recovery == VECENV_RECOVERY_TRUNCATED, "%s", fault->message);
    EXPECT_TEXT(fault->message, "There was no standby, since it was gone too");
    EXPECT_TEXT(fault->message, "give the plug-in save and restore");
    run_steps(&run, 3);
    cr_assert_eq(run.truncations, 2);
    vecenv_close(run.pool);
}

Test(standbys, with_save_and_restore_a_checkpoint_is_exact_too)
{
    model run = start_model(synthetic(2, 1, ""), 100);
    run_steps(&run, 5);
    kill_standbys(run.pool);
    expect_exact(kill_and_settle(run.pool), "checkpoint");
    expect_episode_goes_on(&run);
}

static void write_file(const char *path)
{
    /* Files get their times from a clock that lags. */
    struct timespec began;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &began);
    WAIT_UNTIL(
        clock_gettime(CLOCK_REALTIME_COARSE, &now) == 0 &&
        (now.tv_sec > began.tv_sec || (now.tv_sec == began.tv_sec && now.tv_nsec > began.tv_nsec)));
    FILE *file = fopen(path, "w");
    cr_assert(file && fputs("content", file) >= 0 && fclose(file) == 0);
}

Test(standbys, a_file_that_changed_under_the_replay_is_named_as_lost_state)
{
    const char *path = scratch_file("input");
    write_file(path);
    model run = start_model(worldly("input=%s", path), 100);
    const vecenv_fault *fault;
    /* A standby from after the last step has nothing to replay. */
    do {
        run_steps(&run, 1);
        write_file(path);
        fault = kill_and_settle(run.pool);
    } while (fault->steps_compared == 0);
    cr_assert(!fault->exact && fault->recovery == VECENV_RECOVERY_REPLAYED, "%s", fault->message);
    cr_assert_str_eq(fault->source, "standby");
    EXPECT_TEXT(fault->lost_state, path);
    cr_assert_str_eq(strchr(fault->lost_state, '\n'), "\n");
    expect_episode_goes_on(&run);
}

Test(standbys, without_replay_there_is_none_and_nothing_is_exact)
{
    vecenv_config config = synthetic(2, 1, "");
    config.replay = false;
    model run = start_model(config, 100);
    run_steps(&run, 2);
    cr_assert_eq(standby_of(run.pool), 0);
    cr_assert_not(kill_and_settle(run.pool)->exact);
    vecenv_close(run.pool);
}

Test(standbys, the_death_of_one_is_no_fault)
{
    model run = start_model(synthetic(2, 1, ""), 100);
    pid_t worker = pid_of(run.pool, 0);
    kill_standbys(run.pool);
    kill(worker, SIGCONT);
    run_steps(&run, 3);
    cr_assert(vecenv_fault_count(run.pool) == 0 && pid_of(run.pool, 0) == worker);
    vecenv_close(run.pool);
}

/* Stopped, it cannot end by noticing anything. */
static vecenv_pool *pool_with_standby(int signal_number)
{
    vecenv_pool *pool = start_model(synthetic(2, 1, ""), 100).pool;
    pid_t standby = 0;
    WAIT_UNTIL((standby = standby_of(pool)) > 0);
    kill(standby, signal_number);
    return pool;
}

Test(standbys, none_outlives_a_closed_pool_or_a_killed_supervisor)
{
    for (int i = 0; i < 4; i++) {
        int descriptors = begin_leak_check();
        vecenv_pool *pool = pool_with_standby(i % 2 ? SIGSTOP : 0);
        if (i >= 2) {
            pid_t standby = standby_of(pool);
            cr_assert_gt(standby, 0);
            kill(supervisor_pid(pool->supervisor), SIGKILL);
            WAIT_UNTIL(is_gone(standby));
        }
        vecenv_close(pool);
        end_leak_check(descriptors);
    }
}

Test(standbys, none_outlives_a_killed_learner)
{
    for (int i = 0; i < 4; i++) {
        int descriptors = begin_leak_check();
        pid_t learner = fork();
        if (learner == 0) {
            vecenv_pool *pool = pool_with_standby(i % 2 ? SIGSTOP : 0);
            kill(supervisor_pid(pool->supervisor), i >= 2 ? SIGKILL : 0);
            raise(SIGKILL);
        }
        int status;
        cr_assert(waitpid(learner, &status, 0) == learner && WIFSIGNALED(status) &&
                  WTERMSIG(status) == SIGKILL);
        end_leak_check(descriptors);
    }
}
