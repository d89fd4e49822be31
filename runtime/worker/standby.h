/* A standby is a paused fork of a worker, taken between two commands. It has all of the envs'
 * state, wherever that is kept. The supervisor holds it, and wakes it if the worker dies.
 *
 * standby.c decides when to take one, standby_fork.c makes it, and standby_resources.c deals with
 * what a fork does not copy.
 */
#ifndef RUNTIME_WORKER_STANDBY_H
#define RUNTIME_WORKER_STANDBY_H

#include <time.h>

#include "runtime/os/resources.h"
#include "runtime/os/text.h"
#include "runtime/protocol/replay_log.h"

enum { CALL_BUDGETS = 64 };

typedef struct standby {
    bool is_current;     /* the last attempt at one succeeded */
    bool is_catching_up; /* this process's envs are behind those of its predecessor */
    bool is_needed;      /* checkpoints have ceased to be enough */
    bool is_due;         /* as soon as the reply is out */
    bool has_children;
    uint64_t position;
    struct timespec taken_at; /* on the clock of files' times */
    uint64_t first_anonymous;
    bool has_grown;   /* as the learner last heard */
    uint64_t written; /* bytes, when last looked */
    uint64_t written_at_fork;

    /* Pacing, in seconds */
    double last_duration;
    double cost; /* of taking one */
    double due;  /* the work after which the next is taken */
    double build_seconds;
    double writes_due;
    double calls_due[CALL_BUDGETS]; /* by the digest of the method's name */
    double work;                    /* since the last */

    /* The command in hand */
    bool is_call;
    bool is_render;
    uint32_t call_budget;

    /* In one that was taken after a call, but whose worker died before it could answer. */
    vecenv_buffer unsent_reply;
    uint32_t unsent_digest;

    vecenv_buffer files; /* see standby_resources.c */
    bool writes_files;
    uint64_t checked_size; /* the address space, when its mappings were last found fit */
} standby;

/* standby.c. Those that can fork return true in the standby, once it has become the worker. */

void standby_before_command(vecenv_worker *worker, const journal_entry *entry);
void standby_after_command(vecenv_worker *worker, double seconds);
bool standby_before_reply(vecenv_worker *worker, vecenv_bytes body);
bool standby_after_reply(vecenv_worker *worker);

/* True if the command is one that was done already, whose reply is now the worker's. */
bool standby_take_reply(vecenv_worker *worker, vecenv_bytes body);

/* The replay is over, at this position. */
void standby_catch_up(vecenv_worker *worker, uint64_t end, bool has_matched);

/* The envs have changed in a way that no journal holds, so the standby is of no more use. */
void standby_disown(vecenv_worker *worker);

/* standby_fork.c */

typedef enum fork_outcome { FORK_FAILED, FORK_DONE, FORK_WOKEN } fork_outcome;
fork_outcome standby_fork(vecenv_worker *worker);

/* 0 for none. */
bool standby_tell_supervisor(pid_t pid);

/* standby_resources.c */

/* Says why not, as in "it has 3 threads". Also lists the files whose offsets a fork shares. */
bool standby_is_safe(vecenv_worker *worker, text *obstacle);
void standby_note_offsets(vecenv_worker *worker);
void standby_rewind_files(const vecenv_worker *worker);
void standby_settle_files(const vecenv_worker *worker, uint64_t end, bool has_matched);

/* Some env did not catch up. Ends the process if that could spoil a file that it has open. */
void standby_check_stale(vecenv_worker *worker);

#endif
