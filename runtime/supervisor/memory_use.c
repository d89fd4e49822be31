/* Measures the memory of each worker, together with that of the processes that it started. */
#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double shortest_look = 0.05;
/* Checking the limit takes at most one part in so many of the time. */
static const double look_rarity = 100;
static const double nearly_all = 0.9;

void memory_use_sample(supervisor *self, worker_entry *worker)
{
    memory_use *own = &worker->memory;
    list_descendants(worker->pid, &self->descendants);
    own->worker_anonymous = memory_anonymous(worker->pid);
    own->anonymous = own->worker_anonymous + memory_anonymous_of_all(&self->descendants);
    double now = clock_now();
    if (own->settled_at > 0 && own->anonymous > own->settled_anonymous) {
        worker->death.memory.growth =
            (double)(own->anonymous - own->settled_anonymous) / (now - own->settled_at);
    } else if (own->settled_at == 0 && atomic_load(&status_of(self, worker)->steps) > 0) {
        own->settled_at = now;
        own->settled_anonymous = own->anonymous;
        own->marks[0] = own->marks[1] = own->anonymous;
    }
}

uint64_t memory_use_measure(supervisor *self, worker_entry *worker)
{
    memory_use *own = &worker->memory;
    memory_use_sample(self, worker);
    memory_measure(&own->measured, worker->pid, own->inherited, &self->descendants, own->anonymous,
                 self->settings.num_workers);
    return own->measured.held;
}

void memory_use_publish(supervisor *self, worker_entry *worker)
{
    const memory_use *own = &worker->memory;
    if (own->settled_at == 0 && atomic_load(&status_of(self, worker)->steps) > 0) {
        memory_use_sample(self, worker);
    }
    process_counters *counters = &channel_of(self, worker)->process;
    counters->inherited = own->inherited;
    counters->settled_anonymous = own->settled_anonymous;
    counters->settled_at = own->settled_at;
}

uint64_t memory_use_ceiling(const memory_use *own, double room)
{
    return (uint64_t)later((double)own->worker_anonymous + room, 1);
}

void memory_use_publish_ceiling(const supervisor *self, const worker_entry *worker)
{
    uint64_t by_limit = worker->memory.limit_ceiling;
    uint64_t by_headroom = worker->memory.headroom_ceiling;
    atomic_store_explicit(&channel_of(self, worker)->ceiling,
                          by_headroom && (!by_limit || by_headroom < by_limit) ? by_headroom
                                                                               : by_limit,
                          memory_order_relaxed);
}

void memory_use_begin(supervisor *self, worker_entry *worker)
{
    memory_use *own = &worker->memory;
    own->inherited = own->worker_anonymous = own->anonymous = own->measured.anonymous =
        memory_anonymous(getpid());
    if (self->settings.memory_limit) {
        own->limit_ceiling = memory_use_ceiling(own, (double)self->settings.memory_limit);
    }
    memory_use_publish_ceiling(self, worker);
}

static void enforce_limit(supervisor *self, worker_entry *worker)
{
    memory_use *own = &worker->memory;
    uint64_t limit = self->settings.memory_limit;
    memory_use_sample(self, worker);
    uint64_t held = memory_estimate(own->measured, own->anonymous);
    uint64_t drift =
        held > own->measured.held ? held - own->measured.held : own->measured.held - held;
    if (held > limit || drift > limit / 16 || clock_now() >= own->measured.due) {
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
