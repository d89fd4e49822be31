/* Ends a worker: at once, after it has written its stack, or after it has closed its envs. */
#include <signal.h>

#include "runtime/supervisor/supervisor.h"

static const double stack_timeout = 0.5;

void record_activity(const supervisor *self, const worker_entry *worker, notice *news)
{
    const shared_status *status = status_of(self, worker);
    news->phase = current_phase(status);
    news->env = atomic_load(&status->env);
}

void kill_now(worker_entry *worker)
{
    kill(worker->pid, SIGKILL);
    worker->state = WORKER_KILLED;
}

static void begin_recycling(supervisor *self, worker_entry *worker)
{
    const memory_use *own = &worker->memory;
    double growth = worker->death.memory.growth;
    bool is_for_headroom = atomic_load(&channel_of(self, worker)->ceiling) == own->headroom_ceiling;
    worker->death.memory = is_for_headroom ? self->headroom.room : (memory_facts){0};
    worker->death.memory.growth = growth;
    worker->death.memory.held = memory_use_measure(self, worker);
    worker->state = WORKER_RECYCLING;
    worker->stuck = 0;
    atomic_store(&channel_of(self, worker)->closing, FLAG_IS_SET);
    eventcount_notify(&header_of(self)->workers, wake_group(worker->death.worker));
}

void end_worker(supervisor *self, worker_entry *worker, death_cause cause, double seconds)
{
    if (worker->state != WORKER_RUNNING) {
        return;
    }
    record_activity(self, worker, &worker->death);
    worker->death.cause = cause;
    worker->death.seconds = seconds;
    if (cause == CAUSE_RECYCLED) {
        begin_recycling(self, worker);
        return;
    }
    if (self->closing ||
        (cause != CAUSE_DEADLINE && cause != CAUSE_ABANDONED && cause != CAUSE_IDLE)) {
        kill_now(worker);
        return;
    }
    atomic_store(&channel_of(self, worker)->kill_pending, FLAG_IS_SET);
    ask_for_stack(worker, worker->pid, vecenv_stack_signal(), stack_timeout);
    worker->state = WORKER_DUMPING_STACK;
}
