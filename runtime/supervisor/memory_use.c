/* Measures the memory of each worker, together with that of the processes that it started. */
#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

void memory_use_sample(supervisor *self, worker_entry *worker)
{
    memory_use *own = &worker->memory;
    own->worker_anonymous = memory_anonymous(worker->pid);
    own->anonymous =
        own->worker_anonymous + memory_anonymous_of_descendants(worker->pid, &self->descendants);
    double now = clock_now();
    if (own->settled_at > 0 && own->anonymous > own->settled_anonymous) {
        worker->death.memory.growth =
            (double)(own->anonymous - own->settled_anonymous) / (now - own->settled_at);
    } else if (own->settled_at == 0 && atomic_load(&status_of(self, worker)->steps) > 0) {
        own->settled_at = now;
        own->settled_anonymous = own->anonymous;
        own->usual_anonymous = own->usual_anonymous ? own->usual_anonymous : own->anonymous;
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
