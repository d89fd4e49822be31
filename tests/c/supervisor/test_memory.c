/* memory_limit and stalls. Real OOM kills are in tests/oom. */
#include <stdio.h>

#include "runtime/os/proc.h"
#include "tests/c/support.h"

TestSuite(memory, .timeout = TIME_LIMIT);

typedef struct heard {
    int counts[3];
    char message[2048];
} heard;

static void hear(void *context, const vecenv_event *event)
{
    heard *events = context;
    events->counts[event->kind]++;
    snprintf(events->message, sizeof events->message, "%s", event->message);
}

static vecenv_pool *open_heard(vecenv_config config, heard *events)
{
    config.on_event = hear;
    config.event_context = events;
    return open_pool(config);
}

Test(memory, a_leak_is_recycled_and_nothing_is_lost)
{
    for (int mode = 0; mode < 3; mode++) {
        heard events = {0};
        vecenv_config config =
            synthetic(3, 1, "failure=leak fail_times=-1 episode_length=7 step_cost=0.001");
        config.autoreset = (vecenv_autoreset)mode;
        config.memory_limit = 128 << 20;
        config.max_restarts = 0;
        model run = model_of(open_heard(config, &events), config.autoreset, 7);
        EXPECT_OK(run.pool, model_reset(&run, 1));
        run_steps(&run, 500);
        cr_assert(run.truncations == 0 && vecenv_fault_count(run.pool) == 0);
        cr_assert_geq(events.counts[VECENV_EVENT_RECYCLED], 3);
        EXPECT_TEXT(events.message, "memory_limit is 128.0 MiB");
        vecenv_close(run.pool);
    }
}

Test(memory, a_worker_volunteers_and_a_plain_kill_is_no_oom)
{
    vecenv_config config = synthetic(1, 1, "");
    config.replay = false; /* A worker's score drops once it has a standby. */
    vecenv_pool *pool = open_pool(config);
    char score[16];
    read_text(score, sizeof score, "/proc/%d/oom_score_adj", (int)pid_of(pool, 0));
    cr_assert_str_eq(score, "1000\n");
    kill_worker(pool, 0, SIGKILL);
    cr_assert_eq(last_fault(pool)->status, VECENV_E_WORKER_KILLED);
    vecenv_close(pool);
}

Test(memory, a_stall_is_reported_again_and_again_and_nothing_is_killed)
{
    heard events = {0};
    vecenv_config config = synthetic(2, 1, "step_cost=1000");
    config.stall_warning = 0.2;
    vecenv_pool *pool = open_heard(config, &events);
    EXPECT_OK(pool, vecenv_reset(pool, 0));
    EXPECT_OK(pool, submit_step(pool));
    WAIT_UNTIL(vecenv_wait(pool, 0) == VECENV_PENDING && events.counts[VECENV_EVENT_STALL] >= 3 &&
               strstr(events.message, "in step 1, at env 0"));
    cr_assert_eq(vecenv_fault_count(pool), 0);
    submit_and_wait(pool, (vecenv_request){.op = VECENV_OP_SHUTDOWN, .grace = -1});
    vecenv_close(pool);
}
