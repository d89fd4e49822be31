#include "ipc/clock.h"
#include "runtime/learner/pool.h"

/* A worker may have written anything. */
static const double longest_command = 1e7;
/* After a quicker batch, one more look at the clock would cost more than it tells. */
static const double least_worth_extending = 50e-6;

static pool_counters *board_of(vecenv_pool *pool)
{
    return pool->header && pool_is_ours(pool) ? &pool->header->counters : NULL;
}

static double within(double value, double most)
{
    return value > 0 ? sooner(value, most) : 0;
}

void tally_enter(vecenv_pool *pool)
{
    pool_counters *counters = board_of(pool);
    if (!counters || counters->entered > 0 || pool->op == VECENV_OP_START || pool->broken) {
        return;
    }
    counters->entered = clock_now();
    if (counters->began == 0) {
        counters->began = counters->moved_at = counters->entered;
    }
    pool->timing.overlap +=
        pool->op != VECENV_OP_NONE ? counters->entered - pool->timing.left_at : 0;
}

static void settle(vecenv_pool *pool, pool_counters *counters)
{
    tally *own = &pool->timing;
    double inside = counters->unsettled;
    /* Nobody waits for the slowest then, and much of any env's work was done before this call. */
    bool is_first_ready =
        pool->config.batch_size > 0 && pool->config.batch_size < pool->config.num_envs;
    double overlap = is_first_ready ? 0 : own->overlap;
    /* A recovery is one worker holding up the rest. */
    double longest = pool->fault_count != own->faults_before
                         ? inside
                         : within(own->most.seconds - overlap, inside);
    double average = is_first_ready || own->replies == 0
                         ? longest
                         : within(own->sum / own->replies - overlap, longest);
    counters->env += average;
    counters->slowest += longest - average;
    counters->unsettled = 0;
    if (own->most.resets.seconds > 0) {
        counters->resets += longest * own->most.resets.seconds / own->most.seconds;
    }
    if (longest > average) {
        pool->links[own->slowest].channel->counters.delay_seconds += longest - average;
    }
    counters->moved_at = own->replies > 0 ? own->left_at : counters->moved_at;
    *own =
        (tally){.left_at = own->left_at, .last_inside = inside, .faults_before = pool->fault_count};
}

void tally_leave(vecenv_pool *pool, bool has_batch)
{
    pool_counters *counters = board_of(pool);
    if (!counters || !(counters->entered > 0)) {
        return;
    }
    pool->timing.left_at = clock_now();
    double spent = pool->timing.left_at - counters->entered;
    counters->entered = 0;
    counters->inside += spent;
    counters->unsettled += spent;
    if (has_batch) {
        settle(pool, counters);
    }
}

void vecenv_mark_delivered(vecenv_pool *pool)
{
    pool_counters *counters =
        pool->timing.last_inside > least_worth_extending ? board_of(pool) : NULL;
    if (counters) {
        double now = clock_now();
        counters->inside += now - pool->timing.left_at;
        pool->timing.left_at = now;
    }
}

/* A double's exponent and its first three bits. */
static size_t bucket_of(double seconds)
{
    enum { BIAS = 1023, DROPPED_BITS = 49 };
    int64_t bits;
    memcpy(&bits, &seconds, sizeof bits);
    int64_t index = (bits >> DROPPED_BITS) - (int64_t)(BIAS + LEAST_OCTAVE) * BUCKETS_AN_OCTAVE;
    return index < 0 ? 0 : index < TIME_BUCKETS ? (size_t)index : TIME_BUCKETS - 1;
}

static uint64_t count_tasks(const uint8_t *tasks, uint32_t env_count)
{
    uint64_t count = env_count;
    if (memchr(tasks, TASK_SKIP, env_count)) {
        for (uint32_t env = 0; env < env_count; env++) {
            count -= tasks[env] == TASK_SKIP;
        }
    }
    return count;
}

void tally_reply(vecenv_pool *pool, const worker_link *link, effort spent)
{
    tally *own = &pool->timing;
    worker_counters *counters = &link->channel->counters;
    spent.seconds = within(spent.seconds, longest_command);
    spent.resets.seconds = within(spent.resets.seconds, spent.seconds);
    counters->busy_seconds += spent.seconds;
    counters->reset_seconds += spent.resets.seconds;
    counters->resets += spent.resets.count;
    own->sum += spent.seconds;
    own->replies++;
    if (spent.seconds > own->most.seconds) {
        own->most = spent;
        own->slowest = link->index;
    }
    if (link->sent != COMMAND_STEP) {
        return;
    }
    const uint8_t *tasks = link_command(link).data + sizeof(command_head);
    uint64_t steps = count_tasks(tasks, link->env_count);
    counters->steps += steps;
    pool->header->counters.steps += steps;
    if (memchr(tasks, TASK_RUN, link->env_count)) {
        counters->step_seconds += spent.seconds - spent.resets.seconds;
        counters->step_times[bucket_of(spent.seconds - spent.resets.seconds)]++;
    }
}
