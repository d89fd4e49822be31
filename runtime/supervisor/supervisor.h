/* The state of the supervisor process, and the functions of its files.
 *
 *   loop.c            the main loop: starts, reaps and replaces workers
 *   hang_*.c          detect workers that are late, silent or deadlocked
 *   memory_*.c, oom.c watch the memory of the workers and of the machine
 *   *_children.c      end the processes that workers leave behind
 */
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

typedef enum worker_state {
    WORKER_ABSENT,        /* a new process is to be started at `due` */
    WORKER_RUNNING,       /* the states from here to WORKER_KILLED have a process */
    WORKER_DUMPING_STACK, /* asked for its stack, and to be killed once it is written */
    WORKER_RECYCLING,     /* closing its envs, to be replaced */
    WORKER_KILLED,
    WORKER_GIVEN_UP,
} worker_state;

/* A worker's memory, in bytes. Anonymous memory is cheap to read. What it really holds is slow to
 * measure, and between measurements is assumed to change as the anonymous memory does. */
typedef struct memory_use {
    uint64_t inherited; /* anonymous, from the fork */
    uint64_t worker_anonymous;
    uint64_t anonymous; /* with its descendants, like all below */
    memory_measurement measured;

    /* The baseline for its growth: the first sample after its first step */
    double settled_at;
    uint64_t settled_anonymous;
    uint64_t usual_anonymous; /* that of its first process, which had replayed no leak */
    uint64_t first_held;
    uint64_t marks[2]; /* see move_marks in memory_headroom.c */

    uint64_t limit_ceiling; /* each is 0 if there is none */
    uint64_t headroom_ceiling;
} memory_use;

typedef struct stall {
    double next_report; /* in seconds of being stuck */
    double since;
    double cpu_seconds; /* at the time `since` */
    bool awaits_stack;
    notice news;
} stall;

typedef struct worker_standby {
    pid_t pid; /* or 0 */
    uint64_t anonymous;
    uint64_t held; /* by this worker's recent standbys, or 0 if none was measured */
    bool was_refused;
    bool is_oom_victim;
} worker_standby;

typedef struct standby_set {
    vecenv_buffer dying; /* pids of standbys that have yet to be reaped */
    double next_look;
    double earliest_look;
    double next_measurement;
    double measurement_duration;
} standby_set;

/* Totals since the worker began. */
typedef struct idle_sample {
    bool is_taken;
    uint32_t stack_copies;
    double env_thread;       /* seconds of processor time */
    resource_use background; /* of descendants, and other threads than the heartbeat */
} idle_sample;

typedef struct idleness {
    idle_sample latest;
    double since_sample;
    double seconds;          /* with no sign of work */
    resource_use background; /* used within those seconds */
    bool awaits_stack;
} idleness;

typedef struct worker_entry {
    worker_state state;
    pid_t pid;
    uint32_t spawned;
    uint32_t deaths_in_a_row;
    double due;

    /* The last heartbeat and activity seen, and the seconds for which each has not changed. */
    uint32_t beat;
    uint32_t activity;
    double silent;
    double stuck;
    size_t stack_start; /* in its part of the stack file; what is before has been reported */
    size_t stack_size;
    double stack_due;

    stall stall;
    memory_use memory;
    worker_standby standby;
    bool was_woken; /* its process was a standby */
    bool is_oom_victim;
    notice death; /* filled in as the facts become known */

    idleness idleness;
    double stuck_before_closing; /* seconds, in the operation that it is still in */
    bool awaits_lingering;       /* old children may hold a port that it needs */
} worker_entry;

enum { TREND_COUNT = 3, TREND_POINTS = 4 };

typedef struct trend {
    double times[TREND_POINTS];
    double lefts[TREND_POINTS];
    size_t count;
} trend;

typedef struct headroom {
    memory_facts room;
    double last_look;
    double next_look;
    double look_duration;
    double rate; /* bytes a second, of late */
    trend trends[TREND_COUNT];
    uint64_t marks[2];
    double mark_times[2];
    uint32_t marks_passed; /* since they were set afresh */
    bool has_marks;
    bool has_warned;
} headroom;

typedef struct oom_evidence {
    oom_counts counts;
    bool was_stalling;  /* the machine was short of pages between the last two counts */
    uint64_t unclaimed; /* kills not yet matched with a worker, until `expiry` */
    double expiry;
    double next_count;
} oom_evidence;

/* What the first worker has shown of its envs' need for memory. */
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

typedef struct lingering_children {
    vecenv_buffer pids;
    double waited;       /* since the latest orderly exit, or since SIGTERM */
    bool are_terminated; /* they were sent SIGTERM */
    bool are_computing;
    double sampled_at; /* in seconds waited */
    double cpu_seconds;
} lingering_children;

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
    worker_entry *workers;
    bool rest_may_start;
    bool replacing; /* the pool has started, so workers that die are replaced */
    bool closing;
    double busy_grace;     /* seconds for work that nobody waits for, once closing */
    double close_grace;    /* seconds for an env's close */
    vecenv_buffer daemons; /* pids of adopted processes that may belong to a living worker */
    vecenv_buffer children;
    double next_scan;
    double scan_duration;

    memory_scope scope;
    vecenv_buffer descendants;
    double next_limit_look;
    double limit_look_duration;
    headroom headroom;
    oom_evidence oom;
    admission admission;
    standby_set standbys;

    bool is_overdue; /* the learner closed the pool without waiting for its pending request */
    lingering_children lingering;
} supervisor;

static inline bool worker_has_process(const worker_entry *self)
{
    return self->state >= WORKER_RUNNING && self->state <= WORKER_KILLED;
}

static inline shared_channel *channel_of(const supervisor *self, const worker_entry *worker)
{
    return channel_at(self->control, (uint32_t)(worker - self->workers),
                      self->settings.num_workers);
}

static inline shared_status *status_of(const supervisor *self, const worker_entry *worker)
{
    return &channel_of(self, worker)->status;
}

static inline worker_entry *worker_with_pid(const supervisor *self, pid_t pid)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        if (worker_has_process(&self->workers[i]) && self->workers[i].pid == pid) {
            return &self->workers[i];
        }
    }
    return NULL;
}

static inline bool any_worker_has_process(const supervisor *self)
{
    for (uint32_t i = 0; i < self->settings.num_workers; i++) {
        if (worker_has_process(&self->workers[i])) {
            return true;
        }
    }
    return false;
}

static inline segment_header *header_of(const supervisor *self)
{
    return (segment_header *)self->control.base;
}

static inline bool lingering_remain(const supervisor *self)
{
    return pid_count(&self->lingering.pids) > 0;
}

/* The bytes that are to be left when a worker retires. */
static inline double reserve_of(const memory_facts *room)
{
    uint64_t most = (uint64_t)2 << 30;
    uint64_t tenth = room->total / 10;
    return (double)(tenth < most ? tenth : most);
}

static inline bool headroom_is_short(const memory_facts *room)
{
    return (double)room->left < reserve_of(room);
}

/* notices.c */

void tell_learner(supervisor *self, const notice *news, vecenv_bytes tail);

/* memory_use.c */

void memory_use_begin(supervisor *self, worker_entry *worker);

/* The first reads anonymous memory, which is cheap. The second returns what the worker holds. */
void memory_use_sample(supervisor *self, worker_entry *worker);
uint64_t memory_use_measure(supervisor *self, worker_entry *worker);

/* Puts in the counters what a stats reader needs to measure the worker. */
void memory_use_publish(supervisor *self, worker_entry *worker);

/* A ceiling is the anonymous memory before which a worker should retire. This one leaves it `room`
 * bytes to grow. */
uint64_t memory_use_ceiling(const memory_use *own, double room);
void memory_use_publish_ceiling(const supervisor *self, const worker_entry *worker);

/* memory_headroom.c */

/* Returns the seconds until it should be called again. */
double headroom_watch(supervisor *self);

/* The seconds that the free memory is sure to last, clamped to the bounds. */
double headroom_check_period(const memory_facts *room, double shortest, double longest);

/* memory_admission.c */

/* True once the remaining workers may start. */
bool admission_opens(supervisor *self);

/* stacks.c */

/* Both are false if there will be no answer. The second does not interrupt the env. */
bool ask_for_stack(worker_entry *worker, pid_t thread, int signal_number, double timeout);
bool ask_for_stack_from_fork(supervisor *self, worker_entry *worker);

/* True once the stack has stopped growing, or the wait for it has timed out. */
bool stack_is_complete(const supervisor *self, worker_entry *worker);
size_t take_stack(const supervisor *self, worker_entry *worker, char text[STACK_KEPT]);
void erase_stacks(const supervisor *self, const worker_entry *worker);

/* end_worker.c */

/* `seconds` is the limit that it ran past, if any. */
void end_worker(supervisor *self, worker_entry *worker, death_cause cause, double seconds);
void kill_now(worker_entry *worker);

/* Fills in the phase and the env that the worker is in. */
void record_activity(const supervisor *self, const worker_entry *worker, notice *news);

/* memory_limit.c */

/* Returns the seconds until it should be called again. */
double memory_limit_enforce(supervisor *self);

/* hang_warnings.c, hang_idle.c and hang_timeouts.c */

void hang_warn(supervisor *self, worker_entry *worker, bool may_stall);
void hang_check_idle(supervisor *self, worker_entry *worker, bool applies, double elapsed);

/* Counts `elapsed` seconds against the worker's timeouts, and ends it if one has run out. */
void hang_check(supervisor *self, worker_entry *worker, double elapsed);

/* Seconds between two calls of hang_check, and between two heartbeats. */
double hang_check_period(const supervisor *self);
double beat_period(const supervisor *self);

/* oom.c */

/* Values of oom_score_adj. The kernel is to kill a standby before its worker, and any worker before
 * the learner. */
enum { OOM_FIRST = 1000, OOM_SECOND = 900 };
void oom_set_score(pid_t pid, int rank);

/* OOM_SECOND, unless the learner has been given a higher value, as by Ray or Kubernetes. */
int oom_second_rank(const supervisor *self);

/* Whether the kernel, once `room` is used up, would end this worker and leave the learner alone. */
bool oom_would_take(const supervisor *self, const worker_entry *worker, const memory_facts *room);

/* A standby has died, which accounts for one OOM kill if the kernel has just counted any. */
void oom_discount_standby(supervisor *self, worker_standby *standby);
void oom_watch(supervisor *self);

/* After a SIGKILL that the supervisor did not send: sets the cause, if it was the kernel's. */
void oom_examine(supervisor *self, worker_entry *worker);

/* standbys.c */

/* A worker has announced its new standby, or with a `pid` of 0 has dropped its last. */
void standbys_adopt(supervisor *self, pid_t worker_pid, pid_t pid);
void standbys_drop(supervisor *self, worker_entry *worker);

/* Returns the pid of the standby, which is now the worker's process; or 0. */
pid_t standbys_wake(worker_entry *worker);
bool standbys_include(const supervisor *self, pid_t pid);

/* For a child that is about to be reaped. True if it was a standby. */
bool standbys_take_death(supervisor *self, pid_t pid);

/* Kills the standbys that do not fit. Returns the seconds until it should be called again. */
double standbys_check_memory(supervisor *self);

/* adopted_children.c */

/* Updates `daemons`, if that is due. */
void adopted_scan(supervisor *self);

/* After a worker's death: kills the children that have been adopted since the last scan. */
void adopted_kill_new(supervisor *self);
void kill_all_children(supervisor *self);

/* False for a worker, a standby, and a process in a living worker's group. */
bool adopted_may_be_killed(const supervisor *self, pid_t pid);

/* lingering_children.c */

/* Whether the children of a worker that has ended get time to finish. */
bool exit_is_orderly(const supervisor *self, const worker_entry *worker, bool has_exited);

/* After a worker that is being recycled has closed its envs, exited and been reaped. */
void lingering_adopt(supervisor *self, worker_entry *worker);

/* True once a pool that is closing has neither workers nor their children to wait for. */
bool lingering_tick(supervisor *self, double elapsed);

#endif
