/* idle_timeout: ends an operation that has no deadline and makes no use of the processor.
 *
 * Any processor time of the env's own thread is a sign of life. Other threads and processes often
 * wake on a timer while the env is deadlocked, so theirs counts only beyond a small allowance.
 */
#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double samples_per_timeout = 50;
/* The allowance: a share of one core, and a rate of I/O, which shows up a slow download. */
static const double background_share = 0.01;
static const double background_bytes_a_second = 16 << 10;

static bool is_stopped(pid_t pid)
{
    char state = process_state(pid);
    return state == 'T' || state == 't';
}

/* A process whose parent has ended is the supervisor's child. Unless it is in another worker's
 * group, it may be what this worker waits for. */
static void add_orphans(supervisor *self, const seat *place, resource_use *total)
{
    for (size_t i = 0; i < pid_count(&self->strays); i++) {
        pid_t pid = pid_at(&self->strays, i);
        const seat *owner = seat_of(self, getpgid(pid));
        if (pid != place->pid && !keeper_holds(self, pid) && (!owner || owner == place)) {
            add_family_use(total, pid, &self->descendants);
        }
    }
}

static idle_sample take_sample(supervisor *self, const seat *place)
{
    const shared_status *status = status_of(self, place);
    idle_sample now = {.is_taken = true, .stack_copies = atomic_load(&status->stack_copies)};
    now.env_thread = thread_cpu_seconds(place->pid, place->pid);
    now.background.cpu_seconds =
        -now.env_thread - thread_cpu_seconds(place->pid, atomic_load(&status->beat_thread));
    add_family_use(&now.background, place->pid, &self->descendants);
    add_orphans(self, place, &now.background);
    return now;
}

/* Each would otherwise be taken for a deadlock. The env may also be waiting for the learner. */
static bool is_suspended(supervisor *self, const seat *place)
{
    bool any = process_is_debugged(place->pid) || is_stopped(place->pid) ||
               is_stopped(self->launch.learner);
    list_descendants(place->pid, &self->descendants);
    for (size_t i = 0; i < pid_count(&self->descendants) && !any; i++) {
        any = is_stopped(pid_at(&self->descendants, i));
    }
    return any;
}

static void start_over(idleness *own)
{
    own->seconds = 0;
    own->background = (resource_use){0};
}

static void sample(supervisor *self, seat *place)
{
    idleness *own = &place->idleness;
    idle_sample before = own->latest;
    idle_sample now = own->latest = take_sample(self, place);
    /* The copy that writes a stack is the worker's child, so its time is among the rest. */
    uint32_t copies = atomic_load(&status_of(self, place)->stack_copies);
    if (copies == before.stack_copies && copies % 2 == 0) {
        /* A total falls when an orphan ends. */
        own->background.cpu_seconds +=
            later(now.background.cpu_seconds - before.background.cpu_seconds, 0);
        own->background.io_bytes += later(now.background.io_bytes - before.background.io_bytes, 0);
    }
    double limit = self->settings.idle_timeout;
    own->seconds += own->since_sample;
    own->since_sample = 0;
    if (!before.is_taken || now.env_thread != before.env_thread ||
        own->background.cpu_seconds > background_share * limit ||
        own->background.io_bytes > background_bytes_a_second * limit || is_suspended(self, place)) {
        start_over(own);
    }
}

/* Only the stack shows a debugger that runs inside Python. pdb and its kin are built on bdb. */
static bool stack_shows_debugger(const supervisor *self, seat *place)
{
    static const char *const files[] = {"/bdb.py\"", "/pydevd.py\""};
    char stack[STACK_KEPT];
    size_t size = take_stack(self, place, stack);
    bool any = false;
    for (size_t i = 0; i < sizeof files / sizeof files[0]; i++) {
        any |= memmem(stack, size, files[i], strlen(files[i])) != NULL;
    }
    return any;
}

void watch_idleness(supervisor *self, seat *place, bool applies, double elapsed)
{
    idleness *own = &place->idleness;
    double limit = self->settings.idle_timeout;
    bool has_asked = own->awaits_stack;
    if (has_asked && !stack_is_complete(self, place)) {
        own->latest.is_taken &= applies && place->stuck > 0;
        return;
    }
    bool is_debugged = has_asked && stack_shows_debugger(self, place);
    own->awaits_stack = false;
    if (is_debugged || !applies || limit == 0 || place->stuck == 0 ||
        atomic_load(&channel_of(self, place)->forbids_replay)) {
        *own = (idleness){0};
        return;
    }
    own->since_sample += elapsed;
    if (own->since_sample < limit / samples_per_timeout && !has_asked) {
        return;
    }
    sample(self, place);
    if (own->seconds < limit || place->stall.awaits_stack) {
        return;
    }
    own->awaits_stack = !has_asked && ask_gently_for_stack(self, place);
    if (!own->awaits_stack) {
        condemn(self, place, CAUSE_IDLE, limit);
    }
}
