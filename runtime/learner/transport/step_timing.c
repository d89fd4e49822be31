#include "runtime/learner/transport/step_timing.h"

#include <stdlib.h>

/* A worker may have written anything. */
static const double longest_command = 1e7;
/* After a quicker batch, one more look at the clock would cost more than it tells. */
static const double least_worth_extending = 50e-6;

typedef struct batch_time {
    double overlap; /* that the caller spent elsewhere meanwhile */
    double sum;
    uint32_t replies;
    uint32_t slowest_worker;
    command_time longest;
    bool has_fault;
} batch_time;

struct step_timing {
    const pool_context *context;
    const pool_segment *segment;
    double left_at;
    double last_inside;
    batch_time batch; /* the one under way */
};

step_timing *timing_new(const pool_context *context, const pool_segment *segment)
{
    step_timing *self = calloc(1, sizeof *self);
    if (self) {
        self->context = context;
        self->segment = segment;
    }
    return self;
}

static pool_counters *counters_of(const step_timing *self)
{
    segment_header *header = pool_segment_header(self->segment);
    return header && is_owner(self->context) ? &header->counters : NULL;
}

static double within(double value, double most)
{
    return value > 0 ? sooner(value, most) : 0;
}

void timing_enter(step_timing *self)
{
    const pool_context *context = self->context;
    pool_counters *counters = counters_of(self);
    if (!counters || counters->entered > 0 || context->op == VECENV_OP_START || context->broken) {
        return;
    }
    counters->entered = clock_now();
    if (counters->began == 0) {
        counters->began = counters->moved_at = counters->entered;
    }
    self->batch.overlap += context->op != VECENV_OP_NONE ? counters->entered - self->left_at : 0;
}

static void end_batch(step_timing *self, pool_counters *counters)
{
    const vecenv_config *config = &self->context->config;
    const batch_time *batch = &self->batch;
    double inside = counters->unsettled;
    /* Nobody waits for the slowest then, and much of any env's work was done before this call. */
    bool is_first_ready = config->batch_size > 0 && config->batch_size < config->num_envs;
    double overlap = is_first_ready ? 0 : batch->overlap;
    /* A recovery is one worker holding up the rest. */
    double longest = batch->has_fault ? inside : within(batch->longest.seconds - overlap, inside);
    double average = is_first_ready || batch->replies == 0
                         ? longest
                         : within(batch->sum / batch->replies - overlap, longest);
    counters->env += average;
    counters->slowest += longest - average;
    counters->unsettled = 0;
    if (batch->longest.resets.seconds > 0) {
        counters->resets += longest * batch->longest.resets.seconds / batch->longest.seconds;
    }
    if (longest > average) {
        pool_segment_channel(self->segment, batch->slowest_worker)->counters.delay_seconds +=
            longest - average;
    }
    counters->moved_at = batch->replies > 0 ? self->left_at : counters->moved_at;
    self->last_inside = inside;
    self->batch = (batch_time){0};
}

void timing_leave(step_timing *self, bool has_batch)
{
    pool_counters *counters = counters_of(self);
    if (!counters || !(counters->entered > 0)) {
        return;
    }
    self->left_at = clock_now();
    double spent = self->left_at - counters->entered;
    counters->entered = 0;
    counters->inside += spent;
    counters->unsettled += spent;
    if (has_batch) {
        end_batch(self, counters);
    }
}

void timing_extend(step_timing *self)
{
    pool_counters *counters = self->last_inside > least_worth_extending ? counters_of(self) : NULL;
    if (counters) {
        double now = clock_now();
        counters->inside += now - self->left_at;
        self->left_at = now;
    }
}

void timing_add_fault(step_timing *self)
{
    self->batch.has_fault = true;
}

/* A double's exponent and its first three bits. */
static size_t bucket_of(double seconds)
{
    enum { BIAS = 1023, DROPPED_BITS = 49 };
    int64_t bits;
    memcpy(&bits, &seconds, sizeof bits);
    int64_t index = (bits >> DROPPED_BITS) - (int64_t)(BIAS + MIN_OCTAVE) * BUCKETS_AN_OCTAVE;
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

void timing_add_reply(step_timing *self, worker_span span, const uint8_t *step_tasks,
                      command_time spent)
{
    batch_time *batch = &self->batch;
    worker_counters *counters = &pool_segment_channel(self->segment, span.worker)->counters;
    spent.seconds = within(spent.seconds, longest_command);
    spent.resets.seconds = within(spent.resets.seconds, spent.seconds);
    counters->busy_seconds += spent.seconds;
    counters->reset_seconds += spent.resets.seconds;
    counters->resets += spent.resets.count;
    batch->sum += spent.seconds;
    batch->replies++;
    if (spent.seconds > batch->longest.seconds) {
        batch->longest = spent;
        batch->slowest_worker = span.worker;
    }
    if (!step_tasks) {
        return;
    }
    uint64_t steps = count_tasks(step_tasks, span.env_count);
    counters->steps += steps;
    pool_segment_header(self->segment)->counters.steps += steps;
    if (memchr(step_tasks, TASK_RUN, span.env_count)) {
        counters->step_seconds += spent.seconds - spent.resets.seconds;
        counters->step_times[bucket_of(spent.seconds - spent.resets.seconds)]++;
    }
}
