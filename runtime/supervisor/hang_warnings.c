/* stall_warning: reports an operation that has no deadline and takes far too long, without
 * disturbing it. */
#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static void report(supervisor *self, worker_entry *worker)
{
    char stack[STACK_KEPT];
    size_t size = take_stack(self, worker, stack);
    tell_learner(self, &worker->stall.news, (vecenv_bytes){(const uint8_t *)stack, size});
    worker->stall.awaits_stack = false;
}

static void begin_report(supervisor *self, worker_entry *worker)
{
    stall *own = &worker->stall;
    own->news = worker->death;
    record_activity(self, worker, &own->news);
    own->news.kind = NOTICE_STALLED;
    own->news.seconds = worker->stuck;
    own->news.cpu_share = (process_cpu_seconds(worker->pid) - own->cpu_seconds) /
                          later(clock_now() - own->since, 1e-3);
    memory_facts room = memory_headroom(&self->scope);
    own->news.memory = headroom_is_short(&room) ? room : (memory_facts){0};
    own->awaits_stack = ask_for_stack_from_fork(self, worker);
    if (!own->awaits_stack) {
        report(self, worker);
    }
}

void hang_warn(supervisor *self, worker_entry *worker, bool may_stall)
{
    stall *own = &worker->stall;
    if (own->awaits_stack) {
        if (stack_is_complete(self, worker)) {
            report(self, worker);
        }
        return;
    }
    if (!may_stall || worker->stuck == 0 || own->next_report == 0) {
        own->next_report = self->settings.stall_warning;
        own->since = 0;
        return;
    }
    /* CPU use is taken over the second half of the wait. */
    if (own->since == 0 && worker->stuck >= own->next_report / 2) {
        own->since = clock_now();
        own->cpu_seconds = process_cpu_seconds(worker->pid);
    } else if (worker->stuck >= own->next_report) {
        begin_report(self, worker);
        own->next_report = 2 * worker->stuck;
        own->since = 0;
    }
}
