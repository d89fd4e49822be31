/* memory_limit: has a worker retire as it nears the limit, and kills it past the limit. */
#include "ipc/clock.h"
#include "runtime/supervisor/supervisor.h"

static const double shortest_look = 0.05;
/* Checking the limit takes at most one part in so many of the time. */
static const double look_rarity = 100;
static const double nearly_all = 0.9;

static void enforce_limit(supervisor *self, worker_entry *worker)
{
    memory_use *own = &worker->memory;
    uint64_t limit = self->settings.memory_limit;
    memory_use_sample(self, worker);
    uint64_t held = memory_estimate(own->measured, own->anonymous);
    uint64_t drift =
        held > own->measured.held ? held - own->measured.held : own->measured.held - held;
    if (held > limit || drift > limit / 16 || memory_is_due(&own->measured, &self->descendants)) {
        held = memory_use_measure(self, worker);
    }
    worker->death.memory.held = held;
    if (held > limit) {
        end_worker(self, worker, CAUSE_MEMORY_LIMIT, 0);
        return;
    }
    /* Recycling a worker that needs nearly its limit from the start would gain nothing. */
    own->first_held = own->first_held || own->settled_at == 0 ? own->first_held : held;
    double near = own->first_held
                      ? later(nearly_all * (double)limit, (double)(own->first_held + limit) / 2)
                      : (double)limit;
    own->limit_ceiling = memory_use_ceiling(own, near - (double)held);
    memory_use_publish_ceiling(self, worker);
}

double memory_limit_enforce(supervisor *self)
{
    double began = clock_now();
    if (!self->settings.memory_limit || self->closing) {
        return NEVER;
    }
    if (began >= self->next_limit_look) {
        double looking = 0;
        for (uint32_t i = 0; i < self->settings.num_workers; i++) {
            worker_entry *worker = &self->workers[i];
            double planned = worker->memory.measured.due;
            double start = clock_now();
            if (worker->state == WORKER_RUNNING) {
                enforce_limit(self, worker);
            }
            looking += worker->memory.measured.due == planned ? clock_now() - start : 0;
        }
        looking = usual_duration(&self->limit_look_duration, looking);
        self->next_limit_look =
            clock_now() + later(shortest_look, sooner(looking * look_rarity, 1));
    }
    return self->next_limit_look - clock_now();
}
