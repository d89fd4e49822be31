/* Holds the other workers back until the first shows that they will fit in memory. */
#include "ipc/clock.h"
#include "runtime/supervisor/supervisor.h"

/* A first worker that has stopped growing may be waiting for the others. */
static const double longest_stillness = 1;
enum { NOTABLE_GROWTH = 1 << 20, LEAST_EVIDENCE = 4 << 20 };

static uint32_t envs_built(const supervisor *self, uint32_t env_count)
{
    const shared_status *status = status_of(self, &self->seats[self->admission.sample]);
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

/* The imports that the supervisor has repeated since the fork are paid for only once. */
static uint64_t held_by(supervisor *self, seat *place)
{
    uint64_t now = memory_anonymous(getpid());
    uint64_t shared = now > place->footprint.inherited ? now - place->footprint.inherited : 0;
    uint64_t held = footprint_measure(self, place);
    return held > shared ? held - shared : 0;
}

/* What each env adds to a worker that is still being built, if that is clear yet. */
static uint64_t added_by_each(const admission *gate, uint32_t built, uint64_t held)
{
    bool is_clear =
        gate->built && built > gate->first_built && held > gate->first_held + LEAST_EVIDENCE;
    return is_clear ? (held - gate->first_held) / (built - gate->first_built + 1) : 0;
}

static bool rest_will_fit(supervisor *self)
{
    admission *gate = &self->admission;
    seat *place = &self->seats[gate->sample];
    uint32_t workers = self->settings.num_workers;
    uint32_t first_env = first_env_of(gate->sample, workers, self->settings.num_envs);
    uint32_t env_count =
        first_env_of(gate->sample + 1, workers, self->settings.num_envs) - first_env;
    uint32_t built = envs_built(self, env_count);
    footprint_look(self, place);
    if (built == 0 || built == gate->built) {
        return has_stopped_growing(gate, place->footprint.anonymous);
    }
    uint64_t held = held_by(self, place);
    uint64_t unbuilt = self->settings.num_envs - first_env - built;
    memory_facts room = memory_headroom(&self->scope);
    /* Until the worker is whole, its own cost is spread over too few envs. */
    if (room.total == 0 || held / built * unbuilt <= room.left) {
        return true;
    }
    bool is_whole = built == env_count;
    /* The first env may be a special one, so a second has its say if there is room for it. */
    if (is_whole && gate->sample == 0 && held + held / 2 < room.left) {
        *gate = (admission){.hook_agrees = true, .sample = 1};
        return false;
    }
    uint64_t least_each = is_whole ? held / built : added_by_each(gate, built, held);
    if (least_each * unbuilt > room.left) {
        refuse(self, room, first_env + built, least_each);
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
           (self->seats[gate->sample].state == SEAT_RUNNING && rest_will_fit(self));
}
