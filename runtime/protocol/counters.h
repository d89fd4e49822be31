/* Counters in the segment, for envs.stats(), `vecenv top` and a server's metrics.
 *
 * Each struct has one writer, and nothing that the runtime does depends on it. A reader takes no
 * lock, so it may see one field a step ahead of another. Times are seconds on the monotonic clock.
 */
#ifndef RUNTIME_PROTOCOL_COUNTERS_H
#define RUNTIME_PROTOCOL_COUNTERS_H

#include "runtime/protocol/messages.h"

/* The histogram of step times has eight buckets for each doubling, from 2^MIN_OCTAVE seconds. */
enum { TIME_BUCKETS = 256, BUCKETS_AN_OCTAVE = 8, MIN_OCTAVE = -23, RECENT_FAULTS = 16 };

typedef enum pool_role { ROLE_LOCAL, ROLE_CLIENT, ROLE_SERVED } pool_role;

/* Written by the learner. */
typedef struct pool_counters {
    double began;   /* the time of its first request */
    double entered; /* when the call in progress began, or 0 */
    double moved_at;
    uint64_t steps;

    /* Seconds spent inside calls; and of those, the parts put down to the envs, to waiting for the
     * slowest worker, and to no cause yet. */
    double inside;
    double env;
    double slowest;
    double unsettled;
    double resets; /* part of `env` and `slowest` */
} pool_counters;

/* Written by the learner. */
typedef struct worker_counters {
    uint64_t steps;
    uint64_t resets; /* that were timed */
    double busy_seconds;
    double step_seconds;
    double reset_seconds;
    double delay_seconds; /* its share of the pool's `slowest` */
    uint64_t step_times[TIME_BUCKETS];
} worker_counters;

/* Written by the supervisor, or in a remote pool by the gateway. */
typedef struct process_counters {
    int32_t pid; /* 0 while the worker has no process */
    uint32_t starts;
    uint32_t is_given_up;
    uint32_t is_retrying; /* the next start follows a failed attempt, so it is not counted */
    double stuck;
    uint64_t inherited;
    double settled_at; /* see memory_use in runtime/supervisor/supervisor.h */
    uint64_t settled_anonymous;
} process_counters;

/* Written by the supervisor or the gateway, whose pid is `writer`. */
typedef struct fault_history {
    int32_t writer;
    uint64_t count;
    struct {
        double at;
        notice death;
    } recent[RECENT_FAULTS];
} fault_history;

#endif
