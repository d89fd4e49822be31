/* Drives a request to its end: sends each job's command, takes the replies, and hears of deaths. */
#ifndef RUNTIME_LEARNER_DISPATCH_H
#define RUNTIME_LEARNER_DISPATCH_H

#include "runtime/learner/pool.h"

/* Starts every job, for a lock-step request whose commands are encoded. */
void dispatch_begin(vecenv_pool *pool, vecenv_op op);

/* Gets these workers' jobs going, without waiting. */
void dispatch_push(vecenv_pool *pool, const uint32_t *workers, size_t count);

/* Until no job or save is pending, or the pool breaks. False if the time `until` came first; a
 * negative one never does. */
bool dispatch_collect(vecenv_pool *pool, double until);

/* Likewise, but only until so many envs are ready, or the first-ready jobs have failed. */
bool dispatch_collect_ready(vecenv_pool *pool, uint32_t wanted, double until);

/* An env raised in a first-ready job, or a fault is to be raised for one. */
bool dispatch_has_failed(const vecenv_pool *pool);

/* Nobody wants the results of the jobs under way. The second is for first-ready ones. */
void dispatch_discard(vecenv_pool *pool);
void dispatch_discard_ready(vecenv_pool *pool);

/* The caller will never see the rows of the last lock-step request. */
void dispatch_forfeit(vecenv_pool *pool);

/* Takes in the supervisor's notices, if `always` or if it has signalled any. */
void dispatch_notices(vecenv_pool *pool, bool always);

/* Fails in a forked child, and if the supervisor's latest notices leave the pool broken. */
vecenv_status dispatch_check_usable(vecenv_pool *pool);

static inline double deadline_after(double timeout)
{
    return timeout >= 0 ? clock_now() + timeout : VECENV_FOREVER;
}

#endif
