/* The supervisor's state. supervisor.c starts and replaces workers, watch.c and idle.c find late,
 * silent and deadlocked ones, and strays.c and leftovers.c end what they leave behind. The rest
 * watch their memory. */
#ifndef RUNTIME_SUPERVISOR_SUPERVISOR_H
#define RUNTIME_SUPERVISOR_SUPERVISOR_H

#include <unistd.h>

#include "ipc/mailbox.h"
#include "runtime/os/memory.h"
#include "runtime/os/proc.h"
#include "runtime/protocol/config.h"
#include "runtime/protocol/segment_layout.h"
#include "runtime/supervisor/embed.h"

#define NEVER 1e9 /* seconds */

typedef enum seat_state {
    SEAT_VACANT,    /* a worker is due at `due` */
    SEAT_RUNNING,   /* the states from here to SEAT_KILLED have a process */
    SEAT_CONDEMNED, /* asked for its stack, and to be killed once that is in */
    SEAT_LEAVING,   /* closing its envs, to be recycled */
    SEAT_KILLED,
    SEAT_RETIRED,
} seat_state;

/* In bytes. Anonymous memory is cheap to look at; what is really held is dear to measure, and in
 * between is taken to move with it. */
typedef struct footprint {
    uint64_t inherited;
    uint64_t worker_anonymous;
    uint64_t anonymous; /* with its descendants, like all below */
    weighing measured;

    /* From the first look after its first step */
    double settled_at;
    uint64_t settled_anonymous;
    uint64_t first_held;
    uint64_t marks[2];

    uint64_t limit_ceiling; /* each is 0 if there is none */
    uint64_t headroom_ceiling;
} footprint;

typedef struct stall {
    double next_report; /* in seconds of being stuck */
    double since;
    double cpu_seconds; /* at that time */
    bool awaits_stack;
    notice news;
} stall;

typedef struct kept_standby {
    pid_t pid; /* or 0 */
    uint64_t anonymous;
    uint64_t held; /* by this seat's standbys of late, or 0 if none was weighed */
    bool was_refused;
} kept_standby;

typedef struct keeper {
    vecenv_buffer dying; /* pids of standbys that have yet to be reaped */
    double next_look;
    double earliest_look;
    double next_weighing;
    double weighing_duration;
} keeper;

/* Totals since the worker began. */
typedef struct idle_sample {
    bool is_taken;
    uint32_t stack_copies;
    double env_thread; /* seconds of processor time */
    resource_use
        background; /* of its other threads, but for the heartbeat, and of its descendants */
} idle_sample;

typedef struct idleness {
    idle_sample latest;
    double since_sample;
    double seconds;          /* with no sign of work */
    resource_use background; /* within those */
    bool awaits_stack;
} idleness;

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
    size_t stack_start; /* earlier ones have been reported */
    size_t stack_size;
    double stack_due;

    stall stall;
    footprint footprint;
    kept_standby standby;
    bool was_woken;
    bool is_oom_victim;
    notice death; /* filled in as the facts become known */

    idleness idleness;
    double stuck_before_closing; /* in the operation that it is still in */
    bool awaits_leftovers;       /* they may hold a port or a file that its replacement needs */
} seat;

enum { TREND_COUNT = 3, TREND_POINTS = 4 };

typedef struct trend {
    double times[TREND_POINTS];
    double lefts[TREND_POINTS];
    size_t count;
} trend;

typedef struct headroom {
    memory_facts room;
    double next_look;
    double look_duration;
    trend trends[TREND_COUNT];
    uint64_t marks[2];
    bool has_marks;
    bool has_warned;
} headroom;

typedef struct oom_evidence {
    oom_counts counts;
    bool was_stalling; /* between the last two counts */
    uint64_t unclaimed;
    double expiry;
    double next_count;
} oom_evidence;

/* What the first worker has shown so far. */
typedef struct admission {
    bool hook_agrees;
    bool has_refused;
    uint32_t sample; /* the worker that is being watched */
    uint32_t built;
    uint32_t first_built;
    uint64_t first_held;
    uint64_t anonymous;
    double grew_at;
} admission;

typedef struct leftovers {
    vecenv_buffer pids;
    double waited;       /* since the latest orderly exit, or since SIGTERM */
    bool are_terminated; /* they were sent SIGTERM */
    bool are_computing;
    double sampled_at; /* in seconds waited */
    double cpu_seconds;
} leftovers;

typedef struct supervisor {
    launch_header launch;
    vecenv_config settings;
    vecenv_buffer settings_storage; /* never freed, since workers read the env's options from it */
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
    double census_duration;

    memory_scope scope;
    vecenv_buffer descendants;
    double next_limit_look;
    double limit_look_duration;
    headroom headroom;
    oom_evidence oom;
    admission admission;
    keeper keeper;

    bool is_overdue; /* the learner had given up on the work in hand when it closed the pool */
    leftovers leftovers;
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

static inline bool any_seat_has_process(const supervisor *self)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        if (seat_has_process(&self->seats[i])) {
            return true;
        }
    }
    return false;
}

/* supervisor.c */

void tell_learner(supervisor *self, const notice *news, vecenv_bytes tail);

/* watch.c */

/* How often to look at the workers, and how often they beat. */
double watch_period(const supervisor *self);
double beat_period(const supervisor *self);

/* Counts `elapsed` seconds against a seat's limits. */
void watch_seat(supervisor *self, seat *place, double elapsed);
void condemn(supervisor *self, seat *place, death_cause cause, double seconds);

/* Notes what the worker is doing. */
void record_activity(const supervisor *self, const seat *place, notice *news);

/* A worker answers by writing its stack, which is complete once it has stopped growing. */
bool ask_for_stack(seat *place, pid_t thread, int signal_number, double patience);
bool stack_is_complete(const supervisor *self, seat *place);
size_t take_stack(const supervisor *self, seat *place, char text[STACK_KEPT]);

/* stalls.c */

void watch_stall(supervisor *self, seat *place, bool may_stall);

/* ask_for_stack, in a way that the env cannot notice. False if there will be no answer. */
bool ask_gently_for_stack(supervisor *self, seat *place);

/* idle.c */

void watch_idleness(supervisor *self, seat *place, bool applies, double elapsed);

/* footprints.c. Here and below, a double is the seconds until there is more to do. */

void footprint_begin(supervisor *self, seat *place);
void footprint_look(supervisor *self, seat *place);
uint64_t footprint_measure(supervisor *self, seat *place);

/* Puts on the board what a reader needs to weigh the worker. */
void footprint_publish(supervisor *self, seat *place);

/* The ceiling that leaves the worker `room` bytes to grow. */
uint64_t footprint_ceiling(const footprint *own, double room);
void footprint_publish_ceiling(const supervisor *self, const seat *place);
double footprints_enforce_limit(supervisor *self);

/* headroom.c */

double headroom_watch(supervisor *self);
bool headroom_is_short(const memory_facts *room);

/* How long what is left is sure to last, within bounds. */
double headroom_rest(const memory_facts *room, double shortest, double longest);

/* oom.c */

/* Values of oom_score_adj. The kernel is to kill a standby before its worker, and any worker before
 * the learner. */
enum { OOM_FIRST = 1000, OOM_SECOND = 900 };
void oom_rank(pid_t pid, int rank);

/* A standby has died, so a kill that the kernel has just counted may have been that. */
void oom_excuse(supervisor *self);
void oom_watch(supervisor *self);

/* After a SIGKILL that was not the supervisor's. */
void oom_examine(supervisor *self, seat *place);

/* standby_keeper.c */

/* A worker has announced its new standby, or with 0 disowned its last. */
void keeper_adopt(supervisor *self, pid_t worker, pid_t pid);
void keeper_drop(supervisor *self, seat *place);

/* Returns the pid of the standby, which is now the seat's worker; or 0. */
pid_t keeper_wake(seat *place);
bool keeper_holds(const supervisor *self, pid_t pid);

/* For a child that is about to be reaped. True if it was a standby. */
bool keeper_take_death(supervisor *self, pid_t pid);
double keeper_watch(supervisor *self);

/* admission.c */

bool admission_opens(supervisor *self);

/* strays.c */

void strays_take_census(supervisor *self);
void strays_end_new(supervisor *self);
void strays_end_all(supervisor *self);

/* Whether a child of the supervisor is some env's, and not known to be a living worker's. */
bool strays_may_end(const supervisor *self, pid_t pid);

/* leftovers.c */

/* Whether a worker that has ended did so in an orderly way. If not, its group is killed at once. */
bool leftovers_get_time(const supervisor *self, const seat *place, bool has_exited);

/* After a worker that is being recycled has closed its envs, exited and been reaped. */
void leftovers_adopt(supervisor *self, seat *place);
bool leftovers_remain(const supervisor *self);

/* True once a pool that is closing has neither workers nor leftovers to wait for. */
bool leftovers_tend(supervisor *self, double elapsed);

#endif
