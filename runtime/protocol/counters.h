/* Counters in the segment, for envs.stats(), `vecenv top` and a server's metrics.
 *
 * Each struct has one writer, and nothing that the runtime does depends on it. A reader takes no
 * lock, so it may see one field a step ahead of another. Times are seconds on the monotonic clock.
 */
#ifndef RUNTIME_PROTOCOL_COUNTERS_H
#define RUNTIME_PROTOCOL_COUNTERS_H

#include "runtime/protocol/messages.h"

/* Eight to an octave, from 2^LEAST_OCTAVE seconds. */
enum { TIME_BUCKETS = 256, BUCKETS_AN_OCTAVE = 8, LEAST_OCTAVE = -23, RECENT_FAULTS = 16 };

typedef enum pool_role { ROLE_LOCAL, ROLE_CLIENT, ROLE_SERVED } pool_role;

/* The learner's. */
typedef struct pool_counters {
    double began;   /* its first request */
    double entered; /* the call that it is in, or 0 */
    double moved_at;
    uint64_t steps;

    /* Seconds in calls; and of those, what is put down to each cause, or to none yet. */
    double inside;
    double env;
    double slowest;
    double unsettled;
    double resets; /* part of `env` and `slowest` */
} pool_counters;

/* The learner's too. */
typedef struct worker_counters {
    uint64_t steps;
    uint64_t resets; /* that were timed */
    double busy_seconds;
    double step_seconds;
    double reset_seconds;
    double delay_seconds; /* its share of the pool's `slowest` */
    uint64_t step_times[TIME_BUCKETS];
} worker_counters;

/* The supervisor's, or the gateway's. */
typedef struct process_counters {
    int32_t pid; /* 0 while it has none */
    uint32_t starts;
    uint32_t is_given_up;
    uint32_t is_retrying; /* the last start was a failed attempt, and the next takes its place */
    double stuck;
    uint64_t inherited;
    double settled_at; /* as in a footprint */
    uint64_t settled_anonymous;
} process_counters;

/* Likewise. */
typedef struct fault_history {
    int32_t writer;
    uint64_t count;
    struct {
        double at;
        notice death;
    } recent[RECENT_FAULTS];
} fault_history;

#endif
