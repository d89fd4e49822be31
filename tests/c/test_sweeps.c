/* Sabotages the first point of a run, then the second, and so on until a run meets no sabotage. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/c/saboteur.h"
#include "tests/c/support.h"

TestSuite(sweeps, .timeout = 600);

/* Every kill takes minutes in all, so only `make soak` tries each. A process starts much slower
 * under ASan. */
static int kill_stride(void)
{
#ifdef __SANITIZE_ADDRESS__
    return 13;
#else
    return getenv("EVERY_CASE") ? 1 : 3;
#endif
}

/* A death may fail the first start, or without replay a call. Anything else must go through. */
static vecenv_status live(vecenv_config config, vecenv_pool **pool, uint64_t *faults)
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
    for (int step = 0; step < 6 && config.batch_size == 0 && status == VECENV_OK; step++) {
        status = model_step(&run);
        if (step == 0 && status == VECENV_OK) {
            status = get_attribute(*pool, "reward");
            cr_assert(status != VECENV_OK || value_of(*pool, 1) == 5);
            status = status >= VECENV_E_WORKER_CRASH ? VECENV_OK : status;
        }
    }
    *faults = vecenv_fault_count(*pool);
    /* Only a second death in the same command may cost an episode, or a journal with no memory. */
    bool is_excused = false;
    for (uint64_t id = 1; config.replay && status == VECENV_OK && id <= *faults; id++) {
        const vecenv_fault *fault = vecenv_get_fault(*pool, id);
        is_excused |= strstr(fault->message, "replay_bytes") != NULL;
        cr_assert(fault->recovery != VECENV_RECOVERY_TRUNCATED || is_excused ||
                      (*faults > 1 && strstr(fault->message, "died again")),
                  "%s", fault->message);
    }
    cr_assert(!config.replay || *faults > 1 || is_excused || run.truncations == 0);
    cr_assert_lt(status, VECENV_E_WORKER_CRASH, "%s", vecenv_error_message(*pool));
    return status;
}

typedef struct tally {
    int points;
    int survived; /* runs that went on to their end through an extra fault */
} tally;

static tally sweep(sabotage_kind kind, vecenv_autoreset mode, bool with_restart, bool replay,
                   uint32_t batch_size)
{
    sabotage *plan = sabotage_share();
    vecenv_config config = synthetic(
        2, 1, with_restart ? "episode_length=2 failure=exit fail_at=2" : "episode_length=2");
    config.autoreset = mode;
    config.replay = replay;
    config.worker_program = built("sabotaged-worker");
    config.batch_size = batch_size;
    int stride = kind == SABOTAGE_KILL_WORKER ? kill_stride() : 1;
    for (tally count = {0};; count.points += stride) {
        int descriptors = begin_leak_check();
        long allocations = sabotage_live_allocations();
        plan->countdown = count.points + 1;
        plan->kind = kind;
        vecenv_pool *pool;
        uint64_t faults = 0;
        vecenv_status status = live(config, &pool, &faults);
        bool is_expected = kind != SABOTAGE_KILL_WORKER || status == VECENV_E_WORKER_KILLED;
        cr_assert(status == VECENV_OK ||
                      (plan->countdown <= 0 && is_expected && *vecenv_error_message(pool)),
                  "point %d: status %d: %s", count.points, status, vecenv_error_message(pool));
        vecenv_close(pool);
        plan->kind = SABOTAGE_NONE;
        cr_assert_eq(sabotage_live_allocations(), allocations, "point %d leaked", count.points);
        end_leak_check(descriptors);
        if (plan->countdown > 0) {
            return count;
        }
        count.survived += stride * (status == VECENV_OK && faults > with_restart);
    }
}

static void expect_kills_survived(vecenv_autoreset mode, bool with_restart, bool replay)
{
    tally count = sweep(SABOTAGE_KILL_WORKER, mode, with_restart, replay, 0);
    cr_assert_gt(count.survived, 300, "%d of %d", count.survived, count.points);
}

/* Two tests, so that their back-offs overlap. */
Test(sweeps, a_worker_and_its_replacement_may_die_anywhere_with_replay)
{
    expect_kills_survived(VECENV_AUTORESET_NEXT_STEP, true, true);
}

Test(sweeps, a_worker_and_its_replacement_may_die_anywhere_without_replay)
{
    expect_kills_survived(VECENV_AUTORESET_NEXT_STEP, true, false);
}

Test(sweeps, a_worker_may_die_anywhere_under_same_step)
{
    expect_kills_survived(VECENV_AUTORESET_SAME_STEP, false, true);
    expect_kills_survived(VECENV_AUTORESET_SAME_STEP, false, false);
}

Test(sweeps, a_worker_may_die_anywhere_with_no_autoreset)
{
    expect_kills_survived(VECENV_AUTORESET_DISABLED, false, true);
    expect_kills_survived(VECENV_AUTORESET_DISABLED, false, false);
}

Test(sweeps, a_worker_may_die_anywhere_in_first_ready_stepping)
{
    tally count = sweep(SABOTAGE_KILL_WORKER, VECENV_AUTORESET_SAME_STEP, false, true, 1);
    cr_assert_gt(count.survived, 300, "%d of %d", count.survived, count.points);
}

Test(sweeps, any_allocation_map_or_spawn_may_fail_in_the_learner)
{
    for (uint32_t batch_size = 0; batch_size < 2; batch_size++) {
        tally count =
            sweep(SABOTAGE_LEARNER_RESOURCES, VECENV_AUTORESET_SAME_STEP, true, true, batch_size);
        cr_assert_gt(count.points, 30);
    }
}

Test(sweeps, any_allocation_map_or_fork_may_fail_in_the_supervisor_or_a_worker)
{
    tally count = sweep(SABOTAGE_PROGRAM_RESOURCES, VECENV_AUTORESET_SAME_STEP, true, true, 0);
    cr_assert_gt(count.survived, 20, "%d of %d", count.survived, count.points);
}

Test(sweeps, without_memfd_the_segment_comes_from_shm_open)
{
    sabotage_share()->kind = SABOTAGE_NO_MEMFD;
    int descriptors = begin_leak_check();
    vecenv_config config = synthetic(2, 1, "episode_length=2 failure=abort");
    config.worker_program = built("sabotaged-worker");
    vecenv_pool *pool;
    uint64_t faults = 0;
    EXPECT_OK(pool, live(config, &pool, &faults));
    EXPECT_TEXT(last_fault(pool)->stack, "vecenv_worker_run");
    vecenv_close(pool);
    end_leak_check(descriptors);
}
