/* send and recv, for submit.c and wait.c. */
#ifndef RUNTIME_LEARNER_FIRST_READY_H
#define RUNTIME_LEARNER_FIRST_READY_H

#include "runtime/learner/pool.h"

/* Checks the request's envs, and gets their jobs going. */
vecenv_status first_ready_send(vecenv_pool *pool, const vecenv_request *request);

/* Until `wanted` envs are ready, or none is at work. */
vecenv_status first_ready_wait(vecenv_pool *pool, uint32_t wanted, double timeout);

/* If an env has raised, or a fault is to be raised: discards all that are out, and fails. */
vecenv_status first_ready_take_failure(vecenv_pool *pool);

#endif
