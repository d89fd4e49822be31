/* Detects hangs: an operation that runs past its timeout, and a worker whose heartbeat stops.
 * Operations with no timeout are passed on to hang_idle.c and hang_warnings.c.
 *
 * Time is counted in short capped ticks, because the clock runs on while the whole job is
 * suspended, and that is no worker's fault.
 */

#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double longest_tick = 0.1;
static const double shortest_tick = 0.002;
static const double longest_beat = 1.0;
static const double closing_silence = 3.0;

static double shorten_for(double period, double limit, double fraction)
{
    double wanted = limit > 0 ? sooner(period, limit * fraction) : period;
    return wanted > shortest_tick ? wanted : shortest_tick;
}

double beat_period(const supervisor *self)
{
    return shorten_for(longest_beat, self->settings.heartbeat_timeout, 0.2);
}

double hang_check_period(const supervisor *self)
{
    const vecenv_config *settings = &self->settings;
    const double limits[] = {settings->start_timeout,
                             settings->reset_timeout,
                             settings->step_timeout,
                             settings->heartbeat_timeout,
                             settings->stall_warning,
                             settings->idle_timeout,
                             self->closing ? self->busy_grace : 0};
    double period = longest_tick;
    for (size_t i = 0; i < sizeof limits / sizeof limits[0]; i++) {
        period = shorten_for(period, limits[i], 0.1);
    }
    return period;
}

static double timeout_for(const supervisor *self, uint32_t phase)
{
    switch (phase) {
    case VECENV_PHASE_START:
        return self->settings.start_timeout;
    case VECENV_PHASE_RESET:
        return self->settings.reset_timeout;
    case VECENV_PHASE_STEP:
        return self->settings.step_timeout;
    default:
        return 0;
    }
}

static double deadline_of(const supervisor *self, const shared_status *status, uint32_t phase)
{
    const vecenv_config *settings = &self->settings;
    bool is_saving = atomic_load(&status->saving);
    double own = is_saving ? 0 : timeout_for(self, phase);
    /* A replay must not hang in an operation that has no timeout of its own, so those get the
     * longest one. Steps and resets do not: one's timeout says nothing of how long the other
     * takes. */
    bool may_borrow = is_saving || phase == VECENV_PHASE_CALL || phase == VECENV_PHASE_START;
    if (own == 0 && may_borrow && atomic_load(&status->replaying)) {
        return later(settings->start_timeout,
                     later(settings->reset_timeout, settings->step_timeout));
    }
    return own;
}

/* The deadline while the pool closes. A pending request may finish, unless the caller has stopped
 * waiting for it. A start or a replay need not. */
static double closing_deadline(const supervisor *self, const worker_entry *worker, uint32_t phase,
                               double deadline)
{
    if (phase == VECENV_PHASE_CLOSE) {
        return self->close_grace;
    }
    if (self->is_overdue || phase == VECENV_PHASE_START || phase == VECENV_PHASE_IDLE ||
        atomic_load(&status_of(self, worker)->replaying)) {
        return self->busy_grace;
    }
    double left = deadline > 0 ? deadline - worker->stuck_before_closing : NEVER;
    return sooner(later(left, self->busy_grace), self->close_grace);
}

/* A debugger or a slow disk silences a healthy worker, and a new one has yet to start beating. */
static bool silence_is_excused(const worker_entry *worker)
{
    char state = process_state(worker->pid);
    if (state == 't' && !process_is_debugged(worker->pid)) {
        /* Under its guard, a worker that a signal has stopped shows as traced. */
        char guard = process_state(process_tracer(worker->pid));
        return guard == 'R' || guard == 'D';
    }
    return state == 't' || state == 'D' || (worker->beat == 0 && state != 'T');
}

void hang_check(supervisor *self, worker_entry *worker, double elapsed)
{
    const shared_status *status = status_of(self, worker);
    if (worker->state == WORKER_RECYCLING) {
        worker->stuck = unpaused(status, worker->stuck + elapsed);
    }
    if ((worker->state == WORKER_DUMPING_STACK && stack_is_complete(self, worker)) ||
        (worker->state == WORKER_RECYCLING && worker->stuck >= self->close_grace)) {
        kill_now(worker);
    } else if (worker->state == WORKER_RECYCLING) {
        hang_warn(self, worker, !self->closing);
    }
    if (worker->state != WORKER_RUNNING) {
        return;
    }
    /* Pairs with port_enter. */
    uint32_t phase = atomic_load_explicit(&status->phase, memory_order_acquire);
    uint32_t activity = atomic_load_explicit(&status->activity, memory_order_relaxed);
    uint32_t beat = atomic_load_explicit(&status->beat, memory_order_relaxed);
    worker->stuck = activity == worker->activity ? unpaused(status, worker->stuck + elapsed) : 0;
    worker->stuck_before_closing = activity == worker->activity ? worker->stuck_before_closing : 0;
    worker->silent = beat == worker->beat ? worker->silent + elapsed : 0;
    worker->activity = activity;
    worker->beat = beat;
    channel_of(self, worker)->process.stuck = worker->stuck;
    memory_use_publish(self, worker);

    double deadline = deadline_of(self, status, phase);
    deadline = self->closing ? closing_deadline(self, worker, phase, deadline) : deadline;
    double longest_silence = self->closing ? closing_silence : self->settings.heartbeat_timeout;
    if (deadline > 0 && worker->stuck >= deadline) {
        bool is_stopped = process_state(worker->pid) == 'T';
        end_worker(self, worker, is_stopped ? CAUSE_SILENT : CAUSE_DEADLINE, deadline);
    } else if (longest_silence > 0 && worker->silent >= longest_silence) {
        if (silence_is_excused(worker)) {
            worker->silent = 0;
        } else {
            end_worker(self, worker, CAUSE_SILENT, longest_silence);
        }
    } else {
        bool is_unbounded = deadline == 0 && phase != VECENV_PHASE_IDLE && !self->closing;
        hang_check_idle(self, worker, is_unbounded, elapsed);
        /* Only one request for the stack can be pending at a time. */
        if (worker->state == WORKER_RUNNING && !worker->idleness.awaits_stack) {
            hang_warn(self, worker, is_unbounded);
        }
    }
}
