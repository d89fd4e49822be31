/* Nothing of a pool outlives it. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "runtime/learner/pool.h"
#include "tests/c/support.h"

TestSuite(lifetime, .timeout = TIME_LIMIT);

Test(lifetime, closing_is_bounded_with_a_stuck_a_stopped_and_a_never_closing_worker)
{
    const char *const options[] = {"failure=hang", "", "failure=hang fail_in=close"};
    for (int i = 0; i < 3; i++) {
        int descriptors = begin_leak_check();
        vecenv_pool *pool = open_pool(synthetic(2, 2, options[i]));
        EXPECT_OK(pool, vecenv_reset(pool, 0));
        kill(pid_of(pool, 0), i == 1 ? SIGSTOP : 0);
        EXPECT_OK(pool, submit_step(pool));
        vecenv_wait(pool, 0.05);
        EXPECT_OK(pool,
                  submit_and_wait(pool, (vecenv_request){.op = VECENV_OP_SHUTDOWN, .grace = 0.2}));
        end_leak_check(descriptors);
        EXPECT_STATUS(pool, vecenv_reset(pool, 0), VECENV_E_CLOSED);
        vecenv_close(pool);
    }
}

Test(lifetime, a_killed_learner_takes_its_busy_workers_along)
{
    int descriptors = begin_leak_check();
    pid_t learner = fork();
    if (learner == 0) {
        vecenv_config config = synthetic(2, 2, "failure=hang");
        vecenv_pool *pool;
        if (vecenv_open(&config, &pool) == VECENV_OK && vecenv_reset(pool, 0) == VECENV_OK &&
            submit_step(pool) == VECENV_OK) {
            raise(SIGKILL);
        }
        _exit(1);
    }
    int status;
    cr_assert(waitpid(learner, &status, 0) == learner && WIFSIGNALED(status));
    end_leak_check(descriptors);
}

Test(lifetime, a_killed_supervisor_is_an_error_and_leaves_no_worker)
{
    int descriptors = begin_leak_check();
    vecenv_pool *pool = open_pool(synthetic(2, 2, "failure=hang"));
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    EXPECT_OK(pool, submit_step(pool));
    kill(supervisor_pid(pool->supervisor), SIGKILL);
    EXPECT_STATUS(pool, vecenv_wait(pool, VECENV_FOREVER), VECENV_E_SUPERVISOR_LOST);
    vecenv_close(pool);
    end_leak_check(descriptors);
}

Test(lifetime, a_caller_that_ignores_sigchld_still_gets_exact_faults)
{
    int descriptors = begin_leak_check();
    signal(SIGCHLD, SIG_IGN);
    vecenv_pool *pool = open_pool(synthetic(1, 1, "failure=exit fail_in=reset"));
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    cr_assert_eq(last_fault(pool)->exit_code, 3);
    vecenv_close(pool);
    end_leak_check(descriptors);
}

Test(lifetime, a_forked_child_can_neither_use_nor_close_the_pool)
{
    vecenv_pool *pool = open_pool(synthetic(1, 1, ""));
    pid_t child = fork();
    if (child == 0) {
        vecenv_status status = vecenv_reset(pool, 0);
        vecenv_close(pool);
        _exit((int)status);
    }
    int status;
    cr_assert_eq(waitpid(child, &status, 0), child);
    cr_assert(WIFEXITED(status) && WEXITSTATUS(status) == VECENV_E_CLOSED);
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    cr_assert_eq(vecenv_fault_count(pool), 0);
    vecenv_close(pool);
}

Test(lifetime, the_library_prints_nothing)
{
    FILE *capture = tmpfile();
    cr_assert(capture);
    int saved[] = {dup(STDOUT_FILENO), dup(STDERR_FILENO)};
    dup2(fileno(capture), STDOUT_FILENO);
    dup2(fileno(capture), STDERR_FILENO);
    vecenv_pool *pool = open_pool(synthetic(1, 1, "failure=segfault fail_in=reset fail_times=-1"));
    vecenv_status status = vecenv_reset(pool, 0);
    vecenv_close(pool);
    fflush(NULL);
    dup2(saved[0], STDOUT_FILENO);
    dup2(saved[1], STDERR_FILENO);
    cr_assert_eq(status, VECENV_E_RESTART_LIMIT);
    cr_assert_eq(lseek(fileno(capture), 0, SEEK_END), 0);
    fclose(capture);
}

#if __GLIBC__ > 2 || __GLIBC_MINOR__ >= 34
Test(lifetime, the_pool_does_not_hold_the_learners_descriptors)
{
    int ends[2];
    char byte;
    cr_assert_eq(pipe2(ends, O_NONBLOCK), 0);
    int high = fcntl(ends[1], F_DUPFD, 50);
    close(ends[1]);
    vecenv_pool *pool = open_pool(synthetic(1, 1, ""));
    close(high);
    cr_assert_eq(read(ends[0], &byte, 1), 0);
    vecenv_close(pool);
}
#endif

Test(lifetime, a_limit_on_file_size_is_an_error_and_not_a_signal)
{
    struct rlimit before;
    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){4096, before.rlim_max});
    vecenv_config config = synthetic(1, 1, "");
    vecenv_pool *pool;
    vecenv_status status = vecenv_open(&config, &pool);
    setrlimit(RLIMIT_FSIZE, &before);
    EXPECT_STATUS(pool, status, VECENV_E_MEMORY_BUDGET);
    vecenv_close(pool);
}
