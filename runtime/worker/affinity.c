#include "runtime/worker/affinity.h"

#include <sched.h>

#include "ipc/clock.h"

/* In seconds. If the kernel keeps moving a worker away it has a reason, so do not fight it hard. */
static const double hop_period = 0.02;

affinity affinity_for(uint32_t worker, uint32_t num_workers)
{
    cpu_set_t allowed;
    if (num_workers > 1 && sched_getaffinity(0, sizeof allowed, &allowed) == 0 &&
        CPU_COUNT(&allowed) == (int)num_workers) {
        for (size_t core = 0; core < CPU_SETSIZE; core++) {
            if (CPU_ISSET(core, &allowed) && worker-- == 0) {
                return (affinity){.core = (int)core};
            }
        }
    }
    return (affinity){.core = -1};
}

void affinity_restore(affinity *self)
{
    if (self->core < 0 || sched_getcpu() == self->core || clock_now() < self->next_hop) {
        return;
    }
    self->next_hop = clock_now() + hop_period;
    cpu_set_t allowed;
    cpu_set_t home;
    CPU_ZERO(&home);
    CPU_SET((size_t)self->core, &home);
    /* Read anew, since the env or the user may have changed it. */
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0 &&
        CPU_ISSET((size_t)self->core, &allowed) && sched_setaffinity(0, sizeof home, &home) == 0) {
        sched_setaffinity(0, sizeof allowed, &allowed);
    }
}
