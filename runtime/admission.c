/* Holds the other workers back until the first shows that they will fit in memory. */
#include "ipc/clock.h"
#include "runtime/supervisor.h"

/* A first worker that has stopped growing may be waiting for the others. */
static const double longest_stillness = 1;
enum { NOTABLE_GROWTH = 1 << 20, LEAST_EVIDENCE = 4 << 20 };

static uint32_t envs_built(const supervisor *self, uint32_t env_count)
{
    const shared_status *status = status_of(self, &self->seats[0]);
    if (atomic_load(&status->phase) != VECENV_PHASE_START) {
        return env_count;
    }
    uint32_t env = (uint32_t)atomic_load(&status->env);
    return env < env_count ? env : 0;
}

static bool has_stopped_growing(admission *gate, uint64_t anonymous)
{
    if (gate->grew_at == 0 || anonymous > gate->anonymous + NOTABLE_GROWTH) {
        gate->anonymous = anonymous;
        gate->grew_at = clock_now();
    }
    return clock_now() - gate->grew_at > longest_stillness;
}

static void refuse(supervisor *self, memory_facts room, uint32_t built, uint64_t each)
{
    room.held = each;
    notice news = {.kind = NOTICE_NO_ROOM, .env = (int32_t)built, .memory = room};
    tell_learner(self, &news, (vecenv_bytes){0});
    self->admission.has_refused = true;
}

static bool rest_will_fit(supervisor *self)
{
    admission *gate = &self->admission;
    seat *first = &self->seats[0];
    uint32_t num_envs = self->settings.num_envs;
    uint32_t env_count = first_env_of(1, self->settings.num_workers, num_envs);
    uint32_t built = envs_built(self, env_count);
    footprint_look(self, first);
    if (built == 0 || built == gate->built) {
        return has_stopped_growing(gate, first->footprint.anonymous);
    }
    /* The imports that the supervisor has repeated since are paid for only once. */
    uint64_t now = memory_anonymous(getpid());
    uint64_t shared = now > first->footprint.inherited ? now - first->footprint.inherited : 0;
    uint64_t held = footprint_measure(self, first);
    held -= held < shared ? held : shared;
    memory_facts room = memory_headroom(&self->scope);
    /* Until the first worker is whole, its own cost is spread over too few envs. */
    uint64_t most_each = held / built;
    if (room.total == 0 || most_each * (num_envs - built) <= room.left) {
        return true;
    }
    uint64_t added =
        gate->built && built > gate->first_built && held > gate->first_held + LEAST_EVIDENCE
            ? (held - gate->first_held) / (built - gate->first_built + 1)
            : 0;
    uint64_t least_each = built == env_count ? most_each : added;
    if (least_each * (num_envs - built) > room.left) {
        refuse(self, room, built, least_each);
    } else if (gate->built == 0) {
        gate->first_built = built;
        gate->first_held = held;
    }
    gate->built = built;
    return false;
}

bool admission_opens(supervisor *self)
{
    admission *gate = &self->admission;
    const vecenv_supervisor_hooks *hooks = self->hooks;
    gate->hook_agrees =
        gate->hook_agrees || !hooks->may_start_rest || hooks->may_start_rest(hooks->self);
    if (!gate->hook_agrees || gate->has_refused) {
        return false;
    }
    return !self->settings.memory_check ||
           (self->seats[0].state == SEAT_RUNNING && rest_will_fit(self));
}
