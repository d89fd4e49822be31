/* The supervisor's side of standbys: it holds each worker's latest, and only in spare memory. */
#include <signal.h>

#include "ipc/clock.h"
#include "runtime/os/proc.h"
#include "runtime/supervisor/supervisor.h"

static const double share_of_free_memory = 0.1;
/* So that one which only just fits is not made and ended by turns. */
static const double margin_to_return = 1.25;
static const double shortest_look = 0.05;
static const double longest_look = 2;
/* Weighing takes at most one part in so many of the time. */
static const double weighing_rarity = 200;

/* What a fork of an interpreter comes to hold, before any was weighed. */
enum { USUAL_SIZE = 4 << 20 };

void keeper_drop(supervisor *self, seat *place)
{
    kept_standby *own = &place->standby;
    if (own->pid > 0) {
        kill(own->pid, SIGKILL);
        buffer_append(&self->keeper.dying, &own->pid, sizeof own->pid);
        own->pid = 0;
        if (seat_has_process(place)) {
            oom_rank(place->pid, OOM_FIRST);
        }
    }
}

void keeper_adopt(supervisor *self, pid_t worker, pid_t pid)
{
    seat *place = seat_of(self, worker);
    /* Until now it was in its worker's group, and would have ended with that. This also fails for
     * a process that is no child of the supervisor's. */
    if (!place || (pid != 0 && (getpgid(pid) != worker || pid == worker || setpgid(pid, pid)))) {
        return;
    }
    keeper_drop(self, place);
    place->standby.pid = pid;
    if (self->closing) {
        keeper_drop(self, place);
    } else if (pid > 0) {
        oom_rank(pid, OOM_FIRST);
        oom_rank(worker, OOM_SECOND);
        place->standby.anonymous = memory_anonymous(pid);
        self->keeper.next_look = sooner(self->keeper.next_look, self->keeper.earliest_look);
    }
}

pid_t keeper_wake(seat *place)
{
    pid_t pid = place->standby.pid;
    union sigval generation = {.sival_int = (int)place->death.generation};
    place->standby.pid = 0;
    if (pid > 0 && (sigqueue(pid, standby_signal(), generation) != 0 || kill(pid, SIGCONT) != 0)) {
        kill(pid, SIGKILL);
    }
    return pid;
}

static seat *seat_of_standby(const supervisor *self, pid_t pid)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        if (self->seats[i].standby.pid == pid) {
            return &self->seats[i];
        }
    }
    return NULL;
}

bool keeper_holds(const supervisor *self, pid_t pid)
{
    return seat_of_standby(self, pid) || has_pid(&self->keeper.dying, pid);
}

bool keeper_take_death(supervisor *self, pid_t pid)
{
    seat *place = seat_of_standby(self, pid);
    if (place) {
        oom_excuse(self);
        keeper_drop(self, place);
    }
    vecenv_buffer *dying = &self->keeper.dying;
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
        budget -= later((double)self->seats[i].standby.anonymous, USUAL_SIZE);
    }
    return budget >= 0;
}

static void weigh_all(supervisor *self)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        kept_standby *own = &self->seats[i].standby;
        if (own->pid > 0) {
            /* A new one holds nothing yet, but will as its forerunner did. */
            uint64_t held = memory_held(own->pid, UINT64_MAX);
            own->held = held > own->held ? held : own->held - (own->held - held) / 16;
        }
    }
}

static void share_out(supervisor *self, double budget, bool all_fit)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        seat *place = &self->seats[i];
        _Atomic uint32_t *lacks_room = &channel_of(self, place)->lacks_standby_room;
        double need = place->standby.held ? (double)place->standby.held : USUAL_SIZE;
        bool fits = all_fit || need * (place->standby.was_refused ? margin_to_return : 1) <= budget;
        budget -= fits ? need : 0;
        place->standby.was_refused = !fits;
        if (atomic_load(lacks_room) != !fits) {
            atomic_store(lacks_room, !fits);
        }
        if (!fits) {
            keeper_drop(self, place);
        }
    }
}

double keeper_watch(supervisor *self)
{
    keeper *own = &self->keeper;
    double began = clock_now();
    if (!self->launch.has_standbys || self->closing) {
        return NEVER;
    }
    if (began >= own->next_look) {
        memory_facts room = memory_headroom(&self->scope);
        double budget = share_of_free_memory * (double)room.left;
        bool all_fit = room.total == 0 || all_surely_fit(self, budget);
        if (!all_fit && began >= own->next_weighing) {
            weigh_all(self);
            double duration = usual_duration(&own->weighing_duration, clock_now() - began);
            own->next_weighing = began + duration * weighing_rarity;
        }
        share_out(self, budget, all_fit);
        own->earliest_look = began + shortest_look;
        own->next_look = began + headroom_rest(&room, shortest_look, longest_look);
    }
    return own->next_look - clock_now();
}
