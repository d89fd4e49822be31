/* Starting a pool's processes, and seeing them out. */
#ifndef RUNTIME_LEARNER_LIFECYCLE_H
#define RUNTIME_LEARNER_LIFECYCLE_H

#include "runtime/learner/pool.h"

/* Does not wait. `grace` is as in vecenv_request. */
void shutdown_begin(vecenv_pool *pool, double grace);

/* VECENV_PENDING if the time ran out. */
vecenv_status shutdown_wait(vecenv_pool *pool, double timeout);

#endif
