/* Keeps workers on different cores when there is exactly one for each core.
 *
 * With the learner, three spinning processes on two cores look balanced to the kernel whichever
 * two share one. If those are the workers, a step takes twice as long. So a worker that finds
 * itself away from its own core hops back, and is at once free to be moved again.
 */
#ifndef RUNTIME_WORKER_AFFINITY_H
#define RUNTIME_WORKER_AFFINITY_H

#include <stdint.h>

typedef struct affinity {
    int core; /* negative if it has none */
    double next_hop;
} affinity;

affinity affinity_for(uint32_t worker, uint32_t num_workers);
void affinity_restore(affinity *self);

#endif
