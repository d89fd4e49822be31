/* Fills in the learner's counters. The time that a batch spends in our calls is put down first to
 * the work of its average worker, then to the wait for its slowest, and what is left to transport.
 */
#ifndef RUNTIME_LEARNER_TRANSPORT_STEP_TIMING_H
#define RUNTIME_LEARNER_TRANSPORT_STEP_TIMING_H

#include "runtime/learner/transport/reply.h"
#include "runtime/learner/transport/segment.h"

typedef struct step_timing step_timing;

/* NULL without memory. It is freed with free. */
step_timing *timing_new(const pool_context *context, const pool_segment *segment);

/* Around each call that sends or waits. They do nothing while the pool starts or shuts down. */
void timing_enter(step_timing *self);
void timing_leave(step_timing *self, bool has_batch);

/* The time since the last batch was spent on delivering it, and was not the learner's own. */
void timing_extend(step_timing *self);

/* For a reply that ends a command. `step_tasks` is NULL unless that was a step. */
void timing_add_reply(step_timing *self, worker_span span, const uint8_t *step_tasks,
                      command_time spent);

/* The batch under way is held up by a recovery. */
void timing_add_fault(step_timing *self);

#endif
