/* Copies a pool's results to a GPU: straight from the slot, or else by way of a staging area. */
#ifndef RUNTIME_LEARNER_DELIVERY_H
#define RUNTIME_LEARNER_DELIVERY_H

#include "runtime/learner/pool.h"

/* Before the slots are unmapped. It does nothing for a pool with no device. */
void delivery_close(vecenv_pool *pool);

#endif
