/* Sabotages the first point of a run, then the second, and so on until a run meets no sabotage. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/c/support.h"
#include "tests/c/support/saboteur.h"

TestSuite(sweeps, .timeout = 600, .fini = remove_scratch);

enum { STEPS = 6 };

typedef struct trial {
    sabotage_kind kind;
    vecenv_autoreset autoreset;
    uint32_t batch_size;
    bool has_restart; /* the env exits in its second step, so that there is a replacement to hit */
    bool lacks_replay;
    bool lacks_standbys;
    bool writes_log;
} trial;

typedef struct counters {
    int points;
    int survived;    /* runs that went on to their end through an extra fault */
    int in_replays;  /* faults */
    int in_standbys; /* kills */
} counters;

typedef struct outcome {
    uint64_t faults;
    int in_replays;
    bool is_exact;
} outcome;

/* Every kill takes minutes in all, so only `make soak` tries each. One after a restart also waits
 * out a back-off, and a process starts much slower under ASan. */
static int stride_of(const trial *self)
{
    if (self->kind != SABOTAGE_KILL_WORKER) {
        return 1;
    }
#ifdef __SANITIZE_ADDRESS__
    return self->has_restart ? 23 : 17;
#else
    return getenv("EVERY_CASE") ? 1 : self->has_restart ? 7 : 5;
#endif
}

/* Successive commits try different points. */
static int first_point(int stride)
{
    const char *slice = getenv("TEST_SLICE");
    return slice ? (int)(strtoul(slice, NULL, 16) % (unsigned)stride) : 0;
}

/* Only a second death in the same command may cost anything, or a journal with no memory. */
static void judge_faults(vecenv_pool *pool, const model *run, outcome *out)
{
    bool is_excused = false;
    out->is_exact = true;
    for (uint64_t id = 1; id <= out->faults; id++) {
        const vecenv_fault *fault = vecenv_get_fault(pool, id);
        is_excused |= strstr(fault->message, "replay_bytes") ||
                      (out->faults > 1 && strstr(fault->message, "died again"));
        out->in_replays += fault->phase == VECENV_PHASE_REPLAY;
        if (fault->recovery != VECENV_RECOVERY_PENDING) {
            cr_assert(fault->exact || is_excused, "%s", fault->message);
            cr_assert(!fault->exact || (fault->truncated_count == 0 && !*fault->lost_state));
            out->is_exact &= fault->exact;
        }
    }
    cr_assert(!out->is_exact || run->truncations == 0);
}

/* A death may fail the first start, or without replay a call. Anything else must go through. */
static vecenv_status live(vecenv_config config, vecenv_pool **pool, outcome *out)
{
    vecenv_status status = vecenv_open(&config, pool);
    if (status != VECENV_OK) {
        return status;
    }
    model run = model_of(*pool, config.autoreset, 2);
    status = set_reward(*pool, run.reward = 5);
    status = status ? status : model_reset(&run, 1);
    if (config.batch_size > 0) {
        status = status ? status : model_async_reset(&run, 1);
        for (int turn = 0; turn < 8 && status == VECENV_OK; turn++) {
            status = model_recv_and_send(&run);
        }
    }
    for (int step = 0; step < STEPS && config.batch_size == 0 && status == VECENV_OK; step++) {
        status = model_step(&run);
        if (step == 0 && status == VECENV_OK) {
            status = get_attribute(*pool, "reward");
            cr_assert(status != VECENV_OK || value_of(*pool, 1) == 5);
            status = status >= VECENV_E_WORKER_CRASH ? VECENV_OK : status;
        }
    }
    out->faults = vecenv_fault_count(*pool);
    if (config.replay && status == VECENV_OK) {
        judge_faults(*pool, &run, out);
    }
    cr_assert_lt(status, VECENV_E_WORKER_CRASH, "%s", vecenv_error_message(*pool));
    return status;
}

static vecenv_config config_of(const trial *self)
{
    const char *options =
        self->has_restart ? "episode_length=2 failure=exit fail_at=2" : "episode_length=2";
    vecenv_config config = self->writes_log
                               ? worldly("%s log=%s flush=1", options, scratch_file("log"))
                               : synthetic(2, 1, options);
    config.autoreset = self->autoreset;
    config.replay = !self->lacks_replay;
    config.worker_program = built("sabotaged-worker");
    config.batch_size = self->batch_size;
    return config;
}

static counters sweep(trial self)
{
    sabotage *plan = sabotage_share();
    plan->denies_standbys = self.lacks_standbys;
    vecenv_config config = config_of(&self);
    int stride = stride_of(&self);
    for (counters count = {.points = first_point(stride)};; count.points += stride) {
        int descriptors = begin_leak_check();
        long allocations = sabotage_live_allocations();
        plan->countdown = count.points + 1;
        plan->has_killed_standby = false;
        plan->kind = self.kind;
        vecenv_pool *pool;
        outcome end = {0};
        vecenv_status status = live(config, &pool, &end);
        bool is_expected = self.kind != SABOTAGE_KILL_WORKER || status == VECENV_E_WORKER_KILLED;
        cr_assert(status == VECENV_OK ||
                      (plan->countdown <= 0 && is_expected && *vecenv_error_message(pool)),
                  "point %d: status %d: %s", count.points, status, vecenv_error_message(pool));
        vecenv_close(pool);
        plan->kind = SABOTAGE_NONE;
        cr_assert_eq(sabotage_live_allocations(), allocations, "point %d leaked", count.points);
        end_leak_check(descriptors);
        if (self.writes_log && end.is_exact) {
            int rows = count_rows(scratch_file("log"));
            cr_assert_eq(rows, STEPS, "point %d: %d rows", count.points, rows);
        }
        if (plan->countdown > 0) {
            return count;
        }
        count.survived += stride * (status == VECENV_OK && end.faults > self.has_restart);
        count.in_replays += stride * end.in_replays;
        count.in_standbys += stride * plan->has_killed_standby;
    }
}

/* The counts show that the sweep got as far as it is meant to. */
static void expect_kills_survived(trial self)
{
    self.kind = SABOTAGE_KILL_WORKER;
    counters count = sweep(self);
    cr_assert_gt(count.survived, 300, "%d of %d", count.survived, count.points);
    if (self.has_restart && !self.lacks_replay) {
        cr_assert_gt(count.in_replays, 50, "%d of %d", count.in_replays, count.points);
        cr_assert(self.lacks_standbys ? count.in_standbys == 0 : count.in_standbys > 300,
                  "%d of %d", count.in_standbys, count.points);
    }
}

/* A test each, so that their back-offs overlap. */
Test(sweeps, a_worker_and_its_standbys_may_die_anywhere)
{
    expect_kills_survived((trial){.has_restart = true});
}

Test(sweeps, a_worker_and_its_standbys_may_die_anywhere_and_a_log_has_each_row_once)
{
    expect_kills_survived(
        (trial){.autoreset = VECENV_AUTORESET_SAME_STEP, .has_restart = true, .writes_log = true});
}

Test(sweeps, a_worker_and_its_replacement_may_die_anywhere_without_standbys)
{
    expect_kills_survived((trial){.has_restart = true, .lacks_standbys = true});
}

Test(sweeps, a_worker_and_its_replacement_may_die_anywhere_without_replay)
{
    expect_kills_survived((trial){.has_restart = true, .lacks_replay = true});
}

Test(sweeps, a_worker_may_die_anywhere_under_same_step)
{
    expect_kills_survived((trial){.autoreset = VECENV_AUTORESET_SAME_STEP});
    expect_kills_survived((trial){.autoreset = VECENV_AUTORESET_SAME_STEP, .lacks_replay = true});
}

Test(sweeps, a_worker_may_die_anywhere_with_no_autoreset)
{
    expect_kills_survived((trial){.autoreset = VECENV_AUTORESET_DISABLED});
    expect_kills_survived((trial){.autoreset = VECENV_AUTORESET_DISABLED, .lacks_replay = true});
}

Test(sweeps, a_worker_may_die_anywhere_in_first_ready_stepping)
{
    expect_kills_survived((trial){.autoreset = VECENV_AUTORESET_SAME_STEP, .batch_size = 1});
}

Test(sweeps, any_allocation_map_or_spawn_may_fail_in_the_learner)
{
    for (uint32_t batch_size = 0; batch_size < 2; batch_size++) {
        counters count = sweep((trial){.kind = SABOTAGE_LEARNER_RESOURCES,
                                       .autoreset = VECENV_AUTORESET_SAME_STEP,
                                       .batch_size = batch_size,
                                       .has_restart = true});
        cr_assert_gt(count.points, 30);
    }
}

Test(sweeps, any_allocation_map_or_fork_may_fail_in_the_supervisor_or_a_worker)
{
    for (int lacks_standbys = 0; lacks_standbys < 2; lacks_standbys++) {
        counters count = sweep((trial){.kind = SABOTAGE_PROGRAM_RESOURCES,
                                       .autoreset = VECENV_AUTORESET_SAME_STEP,
                                       .has_restart = true,
                                       .lacks_standbys = lacks_standbys});
        /* A standby has most of its memory already. */
        cr_assert_gt(count.survived, lacks_standbys ? 20 : 10, "%d of %d", count.survived,
                     count.points);
    }
}

Test(sweeps, without_memfd_the_segment_comes_from_shm_open)
{
    sabotage_share()->kind = SABOTAGE_NO_MEMFD;
    int descriptors = begin_leak_check();
    vecenv_config config = synthetic(2, 1, "episode_length=2 failure=abort");
    config.worker_program = built("sabotaged-worker");
    vecenv_pool *pool;
    EXPECT_OK(pool, live(config, &pool, &(outcome){0}));
    EXPECT_TEXT(last_fault(pool)->stack, "vecenv_worker_run");
    vecenv_close(pool);
    end_leak_check(descriptors);
}
