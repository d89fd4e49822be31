/* The supervisor's state. supervisor.c starts and replaces workers, watch.c finds late and silent
 * ones, and strays.c ends what they leave behind. */
#ifndef RUNTIME_SUPERVISOR_H
#define RUNTIME_SUPERVISOR_H

#include "ipc/mailbox.h"
#include "runtime/protocol.h"
#include "runtime/shared.h"

typedef enum seat_state {
    SEAT_VACANT,    /* a worker is due at `due` */
    SEAT_RUNNING,   /* the states from here to SEAT_KILLED have a process */
    SEAT_CONDEMNED, /* asked for its stack, and to be killed at `due` */
    SEAT_KILLED,
    SEAT_RETIRED,
} seat_state;

typedef struct seat {
    seat_state state;
    pid_t pid;
    uint32_t spawned;
    uint32_t deaths_in_a_row;
    double due;

    /* The last values seen, and for how long each has stood still. */
    uint32_t beat;
    uint32_t activity;
    double silent;
    double stuck;
    size_t stack_size;

    notice death; /* filled in as the facts become known */
} seat;

typedef struct supervisor {
    pool_settings settings;
    const vecenv_supervisor_hooks *hooks;
    mailbox mailbox;
    int segment;
    int stacks;
    int child_events;
    mapping control;
    seat *seats;
    bool rest_may_start;
    bool replacing;
    bool closing;
    double busy_grace;
    double close_grace;
    vecenv_buffer strays; /* pids of adopted processes that may belong to a living worker */
    vecenv_buffer children;
    double next_census;
} supervisor;

static inline bool seat_has_process(const seat *self)
{
    return self->state >= SEAT_RUNNING && self->state <= SEAT_KILLED;
}

static inline shared_channel *channel_of(const supervisor *self, const seat *place)
{
    return channel_at(self->control, (uint32_t)(place - self->seats), self->settings.num_workers);
}

static inline shared_status *status_of(const supervisor *self, const seat *place)
{
    return &channel_of(self, place)->status;
}

static inline seat *seat_of(const supervisor *self, pid_t pid)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        if (seat_has_process(&self->seats[i]) && self->seats[i].pid == pid) {
            return &self->seats[i];
        }
    }
    return NULL;
}

/* watch.c */

/* How often to look at the workers, and how often they beat. */
double watch_period(const supervisor *self);
double beat_period(const supervisor *self);

/* Counts `elapsed` seconds against a seat's limits. */
void watch_seat(supervisor *self, seat *place, double elapsed);
void condemn(supervisor *self, seat *place, death_cause cause, double seconds);

/* Notes what the worker is doing, for the report of its death. */
void record_activity(const supervisor *self, seat *place);
size_t read_stack(const supervisor *self, const seat *place, char text[STACK_KEPT]);

/* strays.c */

void strays_take_census(supervisor *self);
void strays_end_new(supervisor *self);
void strays_end_all(supervisor *self);

#endif
