/* Deadlines and heartbeats. Time is counted in short capped ticks, because the clock runs on
 * while the whole job is suspended, and that is no worker's fault. */
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double longest_tick = 0.1;
static const double shortest_tick = 0.002;
static const double longest_beat = 1.0;
static const double stack_patience = 0.5;
static const double closing_silence = 3.0;

static double within(double period, double limit, double fraction)
{
    double wanted = limit > 0 ? sooner(period, limit * fraction) : period;
    return wanted > shortest_tick ? wanted : shortest_tick;
}

double beat_period(const supervisor *self)
{
    return within(longest_beat, self->settings.heartbeat_timeout, 0.2);
}

double watch_period(const supervisor *self)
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
        period = within(period, limits[i], 0.1);
    }
    return period;
}

void record_activity(const supervisor *self, const seat *place, notice *news)
{
    const shared_status *status = status_of(self, place);
    news->phase =
        atomic_load(&status->replaying) ? VECENV_PHASE_REPLAY : atomic_load(&status->phase);
    news->env = atomic_load(&status->env);
}

static size_t read_stack(const supervisor *self, const seat *place, size_t from,
                         char text[STACK_KEPT])
{
    off_t start = (off_t)place->death.worker * STACK_STRIDE + (off_t)from;
    ssize_t size =
        from + STACK_KEPT <= STACK_STRIDE ? pread(self->stacks, text, STACK_KEPT, start) : 0;
    return size > 0 ? strnlen(text, (size_t)size) : 0;
}

size_t take_stack(const supervisor *self, seat *place, char text[STACK_KEPT])
{
    size_t start = place->stack_start;
    for (size_t size; (size = read_stack(self, place, place->stack_start, text)) > 0;) {
        place->stack_start += size;
    }
    return read_stack(self, place, start, text);
}

bool ask_for_stack(seat *place, pid_t thread, int signal_number, double patience)
{
    place->stack_size = 0;
    place->stack_due = clock_now() + patience;
    return place->stack_start < STACK_STRIDE / 2 && thread > 0 &&
           syscall(SYS_tgkill, place->pid, thread, signal_number) == 0;
}

bool stack_is_complete(const supervisor *self, seat *place)
{
    char text[STACK_KEPT];
    size_t before = place->stack_size;
    place->stack_size = read_stack(self, place, place->stack_start, text);
    return (before > 0 && place->stack_size == before) || clock_now() >= place->stack_due;
}

static void kill_now(seat *place)
{
    kill(place->pid, SIGKILL);
    place->state = SEAT_KILLED;
}

static void dismiss(supervisor *self, seat *place)
{
    const footprint *own = &place->footprint;
    double growth = place->death.memory.growth;
    bool is_for_headroom = atomic_load(&channel_of(self, place)->ceiling) == own->headroom_ceiling;
    place->death.memory = is_for_headroom ? self->headroom.room : (memory_facts){0};
    place->death.memory.growth = growth;
    place->death.memory.held = footprint_measure(self, place);
    place->state = SEAT_LEAVING;
    place->stuck = 0;
    atomic_store(&channel_of(self, place)->closing, FLAG_IS_SET);
    eventcount_notify(&((segment_header *)self->control.base)->workers,
                      wake_group(place->death.worker));
}

void condemn(supervisor *self, seat *place, death_cause cause, double seconds)
{
    if (place->state != SEAT_RUNNING) {
        return;
    }
    record_activity(self, place, &place->death);
    place->death.cause = cause;
    place->death.seconds = seconds;
    if (cause == CAUSE_RECYCLED) {
        dismiss(self, place);
        return;
    }
    if (self->closing ||
        (cause != CAUSE_DEADLINE && cause != CAUSE_ABANDONED && cause != CAUSE_IDLE)) {
        kill_now(place);
        return;
    }
    atomic_store(&channel_of(self, place)->condemned, FLAG_IS_SET);
    ask_for_stack(place, place->pid, vecenv_stack_signal(), stack_patience);
    place->state = SEAT_CONDEMNED;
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
    /* One timeout says nothing of how long a healthy step or reset may take under another. */
    bool may_borrow = is_saving || phase == VECENV_PHASE_CALL || phase == VECENV_PHASE_START;
    if (own == 0 && may_borrow && atomic_load(&status->replaying)) {
        return later(settings->start_timeout,
                     later(settings->reset_timeout, settings->step_timeout));
    }
    return own;
}

/* Work that the caller asked for may finish, unless it is overdue. Nobody needs the end of a start
 * or of a replay. */
static double closing_deadline(const supervisor *self, const seat *place, uint32_t phase,
                               double deadline)
{
    if (phase == VECENV_PHASE_CLOSE) {
        return self->close_grace;
    }
    if (self->is_overdue || phase == VECENV_PHASE_START || phase == VECENV_PHASE_IDLE ||
        atomic_load(&status_of(self, place)->replaying)) {
        return self->busy_grace;
    }
    double left = deadline > 0 ? deadline - place->stuck_before_closing : NEVER;
    return sooner(later(left, self->busy_grace), self->close_grace);
}

/* A debugger or a slow disk silences a healthy worker, and a new one has yet to start beating. */
static bool silence_is_excused(const seat *place)
{
    char state = process_state(place->pid);
    return state == 't' || state == 'D' || (place->beat == 0 && state != 'T');
}

void watch_seat(supervisor *self, seat *place, double elapsed)
{
    place->stuck += place->state == SEAT_LEAVING ? elapsed : 0;
    if ((place->state == SEAT_CONDEMNED && stack_is_complete(self, place)) ||
        (place->state == SEAT_LEAVING && place->stuck >= self->close_grace)) {
        kill_now(place);
    } else if (place->state == SEAT_LEAVING) {
        watch_stall(self, place, !self->closing);
    }
    if (place->state != SEAT_RUNNING) {
        return;
    }
    const shared_status *status = status_of(self, place);
    /* Pairs with port_enter. */
    uint32_t phase = atomic_load_explicit(&status->phase, memory_order_acquire);
    uint32_t activity = atomic_load_explicit(&status->activity, memory_order_relaxed);
    uint32_t beat = atomic_load_explicit(&status->beat, memory_order_relaxed);
    place->stuck = activity == place->activity ? place->stuck + elapsed : 0;
    place->stuck_before_closing = activity == place->activity ? place->stuck_before_closing : 0;
    place->silent = beat == place->beat ? place->silent + elapsed : 0;
    place->activity = activity;
    place->beat = beat;
    channel_of(self, place)->seat.stuck = place->stuck;
    footprint_publish(self, place);

    double deadline = deadline_of(self, status, phase);
    deadline = self->closing ? closing_deadline(self, place, phase, deadline) : deadline;
    double longest_silence = self->closing ? closing_silence : self->settings.heartbeat_timeout;
    if (deadline > 0 && place->stuck >= deadline) {
        bool is_stopped = process_state(place->pid) == 'T';
        condemn(self, place, is_stopped ? CAUSE_SILENT : CAUSE_DEADLINE, deadline);
    } else if (longest_silence > 0 && place->silent >= longest_silence) {
        if (silence_is_excused(place)) {
            place->silent = 0;
        } else {
            condemn(self, place, CAUSE_SILENT, longest_silence);
        }
    } else {
        bool is_unbounded = deadline == 0 && phase != VECENV_PHASE_IDLE && !self->closing;
        watch_idleness(self, place, is_unbounded, elapsed);
        /* Only one request for the stack can be open. */
        if (place->state == SEAT_RUNNING && !place->idleness.awaits_stack) {
            watch_stall(self, place, is_unbounded);
        }
    }
}
