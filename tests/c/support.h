/* Shared by the C tests: pools of the synthetic env, and a model of what they must return. */
#ifndef TESTS_SUPPORT_H
#define TESTS_SUPPORT_H

#include <criterion/criterion.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vecenv/vecenv.h>

#include "ipc/buffer.h"
#include "ipc/clock.h"

enum { MAX_ENVS = 8, TIME_LIMIT = 120 };

#define EXPECT_STATUS(pool, call, wanted)                                                          \
    do {                                                                                           \
        vecenv_status got_ = (call);                                                               \
        cr_assert_eq(got_, wanted, "status %d: %s", got_, vecenv_error_message(pool));             \
    } while (0)
#define EXPECT_OK(pool, call) EXPECT_STATUS(pool, call, VECENV_OK)
#define EXPECT_TEXT(text, part) cr_assert(strstr(text, part), "'%s' is not in '%s'", part, text)

/* Polls, since what the tests wait for happens in other processes. */
#define WAIT_UNTIL(condition)                                                                      \
    for (double end_ = clock_now() + 30; !(condition); clock_sleep(0.001))                         \
    cr_assert(clock_now() < end_, "gave up waiting until %s", #condition)

/* A file that the build made. The result lasts until the next call. */
const char *built(const char *name);

/* `options` is as in "failure=abort fail_at=2". The config lasts until the next call. */
vecenv_config synthetic(uint32_t num_envs, uint32_t num_workers, const char *options);
vecenv_pool *open_pool(vecenv_config config);

/* Two envs of plugins/worldly.c in one worker. The options are formatted. */
__attribute__((format(printf, 1, 2))) vecenv_config worldly(const char *format, ...);

/* A path in a folder of the test's own. The result lasts until the next call. */
const char *scratch_file(const char *name);
void remove_scratch(void);

/* Of worldly's log. -1 unless they are numbered 1, 2, 3 and so on. */
int count_rows(const char *path);

pid_t pid_of(vecenv_pool *pool, uint32_t env);
bool is_gone(pid_t pid);

/* Returns once the pool has recorded the death. */
void kill_worker(vecenv_pool *pool, uint32_t env, int signal_number);
const vecenv_fault *last_fault(vecenv_pool *pool);

/* These three are for a pool of one worker. */

/* Returns the fault once it has its verdict. */
const vecenv_fault *kill_and_settle(vecenv_pool *pool);
/* 0 if there is none. */
pid_t standby_of(vecenv_pool *pool);
/* Leaves the worker stopped, so that it takes no new one. */
void kill_standbys(vecenv_pool *pool);

vecenv_status submit_and_wait(vecenv_pool *pool, vecenv_request request);
vecenv_status submit_step(vecenv_pool *pool);
vecenv_status get_attribute(vecenv_pool *pool, const char *name);
vecenv_status set_reward(vecenv_pool *pool, double reward);
double value_of(const vecenv_pool *pool, uint32_t env);
float observation_of(const vecenv_pool *pool, uint32_t env);

/* Follows each env's episodes, and fails the test on a transition that is neither the env's true
 * one nor a truncation that a fault accounts for. */
typedef struct model {
    vecenv_pool *pool;
    vecenv_autoreset autoreset;
    int64_t episode_length;
    double reward;
    struct {
        float observation;
        int64_t step;
        bool is_done;
        bool is_lost;
        bool is_resetting;
        int turns; /* in which a recv returned it */
    } envs[MAX_ENVS];
    int truncations;
    int finished;
} model;

model model_of(vecenv_pool *pool, vecenv_autoreset autoreset, int64_t episode_length);
/* Opens a pool, and resets it. */
model start_model(vecenv_config config, int64_t episode_length);
vecenv_status model_reset(model *self, int64_t seed);
vecenv_status model_step(model *self);
vecenv_status model_async_reset(model *self, int64_t seed);
vecenv_status model_recv_and_send(model *self);
void run_steps(model *run, int count);

/* Between these two, no descriptor, child process or mapping of a segment may be left behind. */
int begin_leak_check(void);
void end_leak_check(int descriptors);

#endif
