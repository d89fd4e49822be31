/* What each worker holds, together with what it started, and the memory_limit on that. */
#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double shortest_look = 0.05;
/* Looking takes at most one part in so many of the time. */
static const double look_rarity = 100;
static const double nearly_all = 0.9;

void footprint_look(supervisor *self, seat *place)
{
    footprint *own = &place->footprint;
    list_descendants(place->pid, &self->descendants);
    own->worker_anonymous = memory_anonymous(place->pid);
    own->anonymous = own->worker_anonymous + memory_anonymous_of_all(&self->descendants);
    double now = clock_now();
    if (own->settled_at > 0 && own->anonymous > own->settled_anonymous) {
        place->death.memory.growth =
            (double)(own->anonymous - own->settled_anonymous) / (now - own->settled_at);
    } else if (own->settled_at == 0 && atomic_load(&status_of(self, place)->steps) > 0) {
        own->settled_at = now;
        own->settled_anonymous = own->anonymous;
        own->marks[0] = own->marks[1] = own->anonymous;
    }
}

uint64_t footprint_measure(supervisor *self, seat *place)
{
    footprint *own = &place->footprint;
    footprint_look(self, place);
    memory_weigh(&own->measured, place->pid, own->inherited, &self->descendants, own->anonymous,
                 self->settings.num_workers);
    return own->measured.held;
}

void footprint_publish(supervisor *self, seat *place)
{
    const footprint *own = &place->footprint;
    if (own->settled_at == 0 && atomic_load(&status_of(self, place)->steps) > 0) {
        footprint_look(self, place);
    }
    process_counters *counters = &channel_of(self, place)->seat;
    counters->inherited = own->inherited;
    counters->settled_anonymous = own->settled_anonymous;
    counters->settled_at = own->settled_at;
}

uint64_t footprint_ceiling(const footprint *own, double room)
{
    return (uint64_t)later((double)own->worker_anonymous + room, 1);
}

void footprint_publish_ceiling(const supervisor *self, const seat *place)
{
    uint64_t by_limit = place->footprint.limit_ceiling;
    uint64_t by_headroom = place->footprint.headroom_ceiling;
    atomic_store_explicit(&channel_of(self, place)->ceiling,
                          by_headroom && (!by_limit || by_headroom < by_limit) ? by_headroom
                                                                               : by_limit,
                          memory_order_relaxed);
}

void footprint_begin(supervisor *self, seat *place)
{
    footprint *own = &place->footprint;
    own->inherited = own->worker_anonymous = own->anonymous = own->measured.anonymous =
        memory_anonymous(getpid());
    if (self->settings.memory_limit) {
        own->limit_ceiling = footprint_ceiling(own, (double)self->settings.memory_limit);
    }
    footprint_publish_ceiling(self, place);
}

static void enforce_limit(supervisor *self, seat *place)
{
    footprint *own = &place->footprint;
    uint64_t limit = self->settings.memory_limit;
    footprint_look(self, place);
    uint64_t held = memory_estimate(own->measured, own->anonymous);
    uint64_t drift =
        held > own->measured.held ? held - own->measured.held : own->measured.held - held;
    if (held > limit || drift > limit / 16 || clock_now() >= own->measured.due) {
        held = footprint_measure(self, place);
    }
    place->death.memory.held = held;
    if (held > limit) {
        condemn(self, place, CAUSE_MEMORY_LIMIT, 0);
        return;
    }
    /* Recycling a worker that needs nearly its limit from the start would gain nothing. */
    own->first_held = own->first_held || own->settled_at == 0 ? own->first_held : held;
    double near = own->first_held
                      ? later(nearly_all * (double)limit, (double)(own->first_held + limit) / 2)
                      : (double)limit;
    own->limit_ceiling = footprint_ceiling(own, near - (double)held);
    footprint_publish_ceiling(self, place);
}

double footprints_enforce_limit(supervisor *self)
{
    double began = clock_now();
    if (!self->settings.memory_limit || self->closing) {
        return NEVER;
    }
    if (began >= self->next_limit_look) {
        double looking = 0;
        for (uint32_t i = 0; i < self->settings.num_workers; i++) {
            seat *place = &self->seats[i];
            double planned = place->footprint.measured.due;
            double start = clock_now();
            if (place->state == SEAT_RUNNING) {
                enforce_limit(self, place);
            }
            looking += place->footprint.measured.due == planned ? clock_now() - start : 0;
        }
        looking = usual_duration(&self->limit_look_duration, looking);
        self->next_limit_look =
            clock_now() + later(shortest_look, sooner(looking * look_rarity, 1));
    }
    return self->next_limit_look - clock_now();
}
