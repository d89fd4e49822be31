/* Reports an operation that has no deadline and takes far too long, without disturbing it. */
#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double stack_patience = 3;

/* A debugger would stop at the signal, and copying the worker takes memory. */
bool ask_gently_for_stack(supervisor *self, seat *place)
{
    memory_facts room = memory_headroom(&self->scope);
    char state = process_state(place->pid);
    pid_t thread = atomic_load(&status_of(self, place)->beat_thread);
    return state != 't' && state != 'T' && !headroom_is_short(&room) &&
           ask_for_stack(place, thread, stall_signal(), stack_patience);
}

static void report(supervisor *self, seat *place)
{
    char stack[STACK_KEPT];
    size_t size = take_stack(self, place, stack);
    tell_learner(self, &place->stall.news, (vecenv_bytes){(const uint8_t *)stack, size});
    place->stall.awaits_stack = false;
}

static void begin_report(supervisor *self, seat *place)
{
    stall *own = &place->stall;
    own->news = place->death;
    record_activity(self, place, &own->news);
    own->news.kind = NOTICE_STALLED;
    own->news.seconds = place->stuck;
    own->news.cpu_share = (process_cpu_seconds(place->pid) - own->cpu_seconds) /
                          later(clock_now() - own->since, 1e-3);
    memory_facts room = memory_headroom(&self->scope);
    own->news.memory = headroom_is_short(&room) ? room : (memory_facts){0};
    own->awaits_stack = ask_gently_for_stack(self, place);
    if (!own->awaits_stack) {
        report(self, place);
    }
}

void watch_stall(supervisor *self, seat *place, bool may_stall)
{
    stall *own = &place->stall;
    if (own->awaits_stack) {
        if (stack_is_complete(self, place)) {
            report(self, place);
        }
        return;
    }
    if (!may_stall || place->stuck == 0 || own->next_report == 0) {
        own->next_report = self->settings.stall_warning;
        own->since = 0;
        return;
    }
    /* CPU use is taken over the second half of the wait. */
    if (own->since == 0 && place->stuck >= own->next_report / 2) {
        own->since = clock_now();
        own->cpu_seconds = process_cpu_seconds(place->pid);
    } else if (place->stuck >= own->next_report) {
        begin_report(self, place);
        own->next_report = 2 * place->stuck;
        own->since = 0;
    }
}
