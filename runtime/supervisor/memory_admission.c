/* Holds back the start of the other workers until the first shows that they will fit in memory. */
#include "ipc/clock.h"
#include "runtime/supervisor/supervisor.h"

/* A first worker that has stopped growing may be waiting for the others. One that is not asleep is
 * more likely short of a core, or reading from a slow disk. */
static const double longest_pause = 1;
static const double longest_busy_pause = 5;
enum { NOTABLE_GROWTH = 1 << 20, LEAST_EVIDENCE = 4 << 20 };

static uint32_t envs_built(const supervisor *self, uint32_t env_count)
{
    const shared_status *status = status_of(self, &self->workers[self->admission.sample]);
    if (atomic_load(&status->phase) != VECENV_PHASE_START) {
        return env_count;
    }
    uint32_t env = (uint32_t)atomic_load(&status->env);
    return env < env_count ? env : 0;
}

static bool has_stopped_growing(admission *own, const worker_entry *worker)
{
    uint64_t anonymous = worker->memory.anonymous;
    if (own->grew_at == 0 || anonymous > own->anonymous + NOTABLE_GROWTH) {
        own->anonymous = anonymous;
        own->grew_at = clock_now();
    }
    double pause = clock_now() - own->grew_at;
    return pause > longest_busy_pause ||
           (pause > longest_pause && process_state(worker->pid) == 'S');
}

static void refuse(supervisor *self, memory_facts room, uint32_t built, uint64_t each)
{
    room.held = each;
    notice news = {.kind = NOTICE_NO_ROOM, .env = (int32_t)built, .memory = room};
    tell_learner(self, &news, (vecenv_bytes){0});
    self->admission.has_refused = true;
}

/* What the supervisor has imported since this worker's fork will be shared by all later workers, so
 * it does not count towards the cost of each. */
static uint64_t held_by(supervisor *self, worker_entry *worker)
{
    uint64_t now = memory_anonymous(getpid());
    uint64_t shared = now > worker->memory.inherited ? now - worker->memory.inherited : 0;
    uint64_t held = memory_use_measure(self, worker);
    return held > shared ? held - shared : 0;
}

/* What each env adds to a worker that is still being built, if that is clear yet. */
static uint64_t added_by_each(const admission *own, uint32_t built, uint64_t held)
{
    bool is_clear =
        own->built && built > own->first_built && held > own->first_held + LEAST_EVIDENCE;
    return is_clear ? (held - own->first_held) / (built - own->first_built + 1) : 0;
}

static bool rest_will_fit(supervisor *self)
{
    admission *own = &self->admission;
    worker_entry *worker = &self->workers[own->sample];
    uint32_t workers = self->settings.num_workers;
    uint32_t first_env = first_env_of(own->sample, workers, self->settings.num_envs);
    uint32_t env_count = env_count_of(own->sample, workers, self->settings.num_envs);
    uint32_t built = envs_built(self, env_count);
    memory_use_sample(self, worker);
    if (built == 0 || built == own->built) {
        return has_stopped_growing(own, worker);
    }
    uint64_t held = held_by(self, worker);
    uint64_t unbuilt = self->settings.num_envs - first_env - built;
    memory_facts room = memory_headroom(&self->scope);
    /* This overestimates while the worker is half built, so it can admit the rest but not refuse
     * them. */
    if (room.total == 0 || held / built * unbuilt <= room.left) {
        return true;
    }
    bool is_built = built == env_count;
    /* The first worker's envs may be unusually large, so measure a second if there is room for
     * it. */
    if (is_built && own->sample == 0 && held + held / 2 < room.left) {
        *own = (admission){.hook_agrees = true, .sample = 1};
        return false;
    }
    uint64_t least_each = is_built ? held / built : added_by_each(own, built, held);
    if (least_each * unbuilt > room.left) {
        refuse(self, room, first_env + built, least_each);
    } else if (own->built == 0) {
        own->first_built = built;
        own->first_held = held;
    }
    own->built = built;
    return false;
}

bool admission_opens(supervisor *self)
{
    admission *own = &self->admission;
    const vecenv_supervisor_hooks *hooks = self->hooks;
    own->hook_agrees =
        own->hook_agrees || !hooks->may_start_rest || hooks->may_start_rest(hooks->self);
    if (!own->hook_agrees || own->has_refused) {
        return false;
    }
    return !self->settings.memory_check ||
           (self->workers[own->sample].state == WORKER_RUNNING && rest_will_fit(self));
}
