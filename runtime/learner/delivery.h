/* Copies a pool's results to a GPU: straight from the slot, or else by way of a staging area. */
#ifndef RUNTIME_LEARNER_DELIVERY_H
#define RUNTIME_LEARNER_DELIVERY_H

#include <vecenv/vecenv.h>

typedef struct delivery delivery;

/* Both do nothing for a pool with no device. */

/* Before a slot is written to: waits for the copy that reads it. A failure breaks the pool. */
void delivery_vacate(vecenv_pool *pool, uint32_t slot_index);

/* Before the slots are unmapped. */
void delivery_close(vecenv_pool *pool);

#endif
