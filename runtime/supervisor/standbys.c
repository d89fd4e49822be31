/* The supervisor's side of standbys: it holds each worker's latest, and only in spare memory. */
#include <signal.h>

#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double share_of_free_memory = 0.1;
/* So that a standby which only just fits is not made and killed over and over. */
static const double margin_to_return = 1.25;
static const double shortest_look = 0.05;
static const double longest_look = 2;
/* Measuring takes at most one part in so many of the time. */
static const double measuring_rarity = 200;

/* The bytes that a standby is assumed to hold until one has been measured. */
enum { USUAL_SIZE = 4 << 20 };

void standbys_drop(supervisor *self, worker_entry *worker)
{
    worker_standby *own = &worker->standby;
    if (own->pid > 0) {
        kill(own->pid, SIGKILL);
        buffer_append(&self->standbys.dying, &own->pid, sizeof own->pid);
        own->pid = 0;
        if (worker_has_process(worker)) {
            oom_set_score(worker->pid, OOM_FIRST);
        }
    }
}

void standbys_adopt(supervisor *self, pid_t worker_pid, pid_t pid)
{
    worker_entry *worker = worker_with_pid(self, worker_pid);
    /* Until now it was in its worker's group, and would have ended with that. This also fails for
     * a process that is no child of the supervisor's. */
    if (!worker ||
        (pid != 0 && (getpgid(pid) != worker_pid || pid == worker_pid || setpgid(pid, pid)))) {
        return;
    }
    standbys_drop(self, worker);
    worker->standby.pid = pid;
    worker->standby.is_oom_victim = false;
    if (self->closing) {
        standbys_drop(self, worker);
    } else if (pid > 0) {
        oom_set_score(pid, OOM_FIRST);
        oom_set_score(worker_pid, oom_second_rank(self));
        worker->standby.anonymous = memory_anonymous(pid);
        self->standbys.next_look = sooner(self->standbys.next_look, self->standbys.earliest_look);
    }
}

pid_t standbys_wake(worker_entry *worker)
{
    pid_t pid = worker->standby.pid;
    union sigval generation = {.sival_int = (int)worker->death.generation};
    worker->standby.pid = 0;
    if (pid > 0 && (sigqueue(pid, standby_signal(), generation) != 0 || kill(pid, SIGCONT) != 0)) {
        kill(pid, SIGKILL);
    }
    return pid;
}

static worker_entry *worker_with_standby(const supervisor *self, pid_t pid)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        if (self->workers[i].standby.pid == pid) {
            return &self->workers[i];
        }
    }
    return NULL;
}

bool standbys_include(const supervisor *self, pid_t pid)
{
    return worker_with_standby(self, pid) || has_pid(&self->standbys.dying, pid);
}

bool standbys_take_death(supervisor *self, pid_t pid)
{
    worker_entry *worker = worker_with_standby(self, pid);
    if (worker) {
        oom_discount_standby(self, &worker->standby);
        standbys_drop(self, worker);
    }
    vecenv_buffer *dying = &self->standbys.dying;
    for (size_t i = 0; i < pid_count(dying); i++) {
        if (pid_at(dying, i) == pid) {
            dying->size -= sizeof pid;
            memmove(dying->data + i * sizeof pid, dying->data + dying->size, sizeof pid);
            return true;
        }
    }
    return false;
}

/* A standby comes to hold the old copy of each page that its worker changes: at most all. */
static bool all_surely_fit(const supervisor *self, double budget)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        budget -= later((double)self->workers[i].standby.anonymous, USUAL_SIZE);
    }
    return budget >= 0;
}

static void measure_all(supervisor *self)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        worker_standby *own = &self->workers[i].standby;
        if (own->pid > 0) {
            /* A new standby holds nothing yet, but will grow as the last did, so the estimate falls
             * slowly. */
            uint64_t held = memory_held_at_most(own->pid);
            own->held = held > own->held ? held : own->held - (own->held - held) / 16;
        }
    }
}

static void divide_budget(supervisor *self, double budget, bool all_fit)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        worker_entry *worker = &self->workers[i];
        _Atomic uint32_t *lacks_room = &channel_of(self, worker)->lacks_standby_room;
        double need = worker->standby.held ? (double)worker->standby.held : USUAL_SIZE;
        bool fits =
            all_fit || need * (worker->standby.was_refused ? margin_to_return : 1) <= budget;
        budget -= fits ? need : 0;
        worker->standby.was_refused = !fits;
        if (atomic_load(lacks_room) != !fits) {
            atomic_store(lacks_room, !fits);
        }
        if (!fits) {
            standbys_drop(self, worker);
        }
    }
}

double standbys_check_memory(supervisor *self)
{
    standby_set *own = &self->standbys;
    double began = clock_now();
    if (!self->launch.has_standbys || self->closing) {
        return NEVER;
    }
    if (began >= own->next_look) {
        memory_facts room = memory_headroom(&self->scope);
        double budget = share_of_free_memory * (double)room.left;
        bool all_fit = room.total == 0 || all_surely_fit(self, budget);
        if (!all_fit && began >= own->next_measurement) {
            measure_all(self);
            double duration = usual_duration(&own->measurement_duration, clock_now() - began);
            own->next_measurement = began + duration * measuring_rarity;
        }
        divide_budget(self, budget, all_fit);
        own->earliest_look = began + shortest_look;
        own->next_look = began + headroom_check_period(&room, shortest_look, longest_look);
    }
    return own->next_look - clock_now();
}
