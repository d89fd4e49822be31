/* The learner's counting. A batch's time in our calls goes first to the work of its average worker,
 * then to the wait for its slowest, and what is left to transport. */
#ifndef RUNTIME_LEARNER_TRANSPORT_STEP_TIMING_H
#define RUNTIME_LEARNER_TRANSPORT_STEP_TIMING_H

#include "runtime/protocol/messages.h"

/* What a worker says of one command. */
typedef struct effort {
    double seconds;
    timed_resets resets;
} effort;

/* The batch under way. */
typedef struct tally {
    double left_at;
    double overlap; /* that the caller spent elsewhere meanwhile */
    double last_inside;
    double sum;
    uint32_t replies;
    uint32_t slowest;
    effort most;
    uint64_t faults_before;
} tally;

struct worker_link;

/* Around each call that sends or waits. They do nothing while the pool starts or shuts down. */
void tally_enter(vecenv_pool *pool);
void tally_leave(vecenv_pool *pool, bool has_batch);

/* For a reply that ends the link's command. */
void tally_reply(vecenv_pool *pool, const struct worker_link *link, effort spent);

#endif
