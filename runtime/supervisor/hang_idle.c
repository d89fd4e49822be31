/* Detects deadlocks for idle_timeout: ends an operation that has no deadline and makes no use of
 * the processor.
 *
 * Any processor time of the env's own thread is a sign of life. Other threads and processes often
 * wake on a timer while the env is deadlocked, so theirs counts only beyond a small allowance.
 * Where /proc is emulated, an env that polls may show none, so no worker is ended there.
 */
#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double samples_per_timeout = 50;
/* The allowance: a share of one core, and a rate of I/O, which shows up a slow download. */
static const double background_share = 0.01;
static const double background_bytes_a_second = 16 << 10;

/* A process whose parent has ended is the supervisor's child. Unless it is in another worker's
 * group, it may be what this worker waits for. */
static void add_orphans(supervisor *self, const worker_entry *worker, resource_use *total)
{
    for (size_t i = 0; i < pid_count(&self->daemons); i++) {
        pid_t pid = pid_at(&self->daemons, i);
        const worker_entry *owner = worker_with_pid(self, getpgid(pid));
        if (pid != worker->pid && !standbys_include(self, pid) && (!owner || owner == worker)) {
            add_family_use(total, pid, &self->descendants);
        }
    }
}

static idle_sample take_sample(supervisor *self, const worker_entry *worker)
{
    const shared_status *status = status_of(self, worker);
    idle_sample now = {.is_taken = true, .stack_copies = atomic_load(&status->stack_copies)};
    now.env_thread = thread_cpu_seconds(worker->pid, worker->pid);
    now.background.cpu_seconds =
        -now.env_thread - thread_cpu_seconds(worker->pid, atomic_load(&status->beat_thread));
    add_family_use(&now.background, worker->pid, &self->descendants);
    add_orphans(self, worker, &now.background);
    return now;
}

/* A worker that is stopped or debugged, or waits for a child or a learner that is, would otherwise
 * be taken for deadlocked. */
static bool is_suspended(supervisor *self, const worker_entry *worker)
{
    bool any = process_is_debugged(worker->pid) || process_is_stopped(worker->pid) ||
               process_is_stopped(self->launch.learner);
    list_descendants(worker->pid, &self->descendants);
    for (size_t i = 0; i < pid_count(&self->descendants) && !any; i++) {
        any = process_is_stopped(pid_at(&self->descendants, i));
    }
    return any;
}

static void start_over(idleness *own)
{
    own->seconds = 0;
    own->background = (resource_use){0};
}

static void sample(supervisor *self, worker_entry *worker)
{
    idleness *own = &worker->idleness;
    idle_sample before = own->latest;
    idle_sample now = own->latest = take_sample(self, worker);
    /* The fork that writes a stack is the worker's child, so skip any interval in which one ran. */
    uint32_t copies = atomic_load(&status_of(self, worker)->stack_copies);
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
        own->background.io_bytes > background_bytes_a_second * limit ||
        is_suspended(self, worker)) {
        start_over(own);
    }
}

/* Only the stack shows a debugger that runs inside Python. pdb and its kin are built on bdb. */
static bool stack_shows_debugger(const supervisor *self, worker_entry *worker)
{
    static const char *const files[] = {"/bdb.py\"", "/pydevd.py\""};
    char stack[STACK_KEPT];
    size_t size = take_stack(self, worker, stack);
    bool any = false;
    for (size_t i = 0; i < sizeof files / sizeof files[0]; i++) {
        any |= memmem(stack, size, files[i], strlen(files[i])) != NULL;
    }
    return any;
}

void hang_check_idle(supervisor *self, worker_entry *worker, bool applies, double elapsed)
{
    idleness *own = &worker->idleness;
    double limit = self->settings.idle_timeout;
    bool has_asked = own->awaits_stack;
    if (has_asked && !stack_is_complete(self, worker)) {
        own->latest.is_taken &= applies && worker->stuck > 0;
        return;
    }
    bool is_debugged = has_asked && stack_shows_debugger(self, worker);
    own->awaits_stack = false;
    if (is_debugged || !applies || limit == 0 || worker->stuck == 0 || proc_is_emulated() ||
        atomic_load(&channel_of(self, worker)->forbids_replay)) {
        *own = (idleness){0};
        return;
    }
    own->since_sample += elapsed;
    if (own->since_sample < limit / samples_per_timeout && !has_asked) {
        return;
    }
    sample(self, worker);
    if (own->seconds < limit || worker->stall.awaits_stack) {
        return;
    }
    own->awaits_stack = !has_asked && ask_for_stack_from_fork(self, worker);
    if (!own->awaits_stack) {
        end_worker(self, worker, CAUSE_IDLE, limit);
    }
}
