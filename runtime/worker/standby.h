/* A standby is a paused fork of a worker, taken between two commands. It has all of the envs'
 * state, wherever that is kept. The supervisor holds it, and wakes it if the worker dies.
 *
 * standby_policy.c decides when to take one, standby_fork.c makes it, and standby_resources.c deals
 * with what a fork does not copy.
 */
#ifndef RUNTIME_WORKER_STANDBY_H
#define RUNTIME_WORKER_STANDBY_H

#include <time.h>

#include "runtime/os/resources.h"
#include "runtime/os/text.h"
#include "runtime/protocol/replay_log.h"

enum { CALL_BUDGETS = 64 };

/* A leaky bucket. It counts forks and not their seconds, so that one fork which was preempted
 * cannot use up a whole burst. */
typedef struct fork_budget {
    double spent;
    double counted_at;
} fork_budget;

typedef struct standby {
    bool is_current;     /* the last attempt to take one succeeded */
    bool is_catching_up; /* this process's envs are behind those of its predecessor */
    bool is_needed;      /* checkpoints alone are no longer enough */
    bool is_due;         /* take one as soon as the reply is sent */
    bool has_children;
    uint64_t position;
    struct timespec taken_at; /* on the clock that stamps files */
    uint64_t first_anonymous;
    bool has_grown;   /* as the learner last heard */
    uint64_t written; /* bytes that this process had written, at the last check */
    uint64_t written_at_fork;

    /* Pacing, in seconds */
    double last_duration;
    double cost; /* of taking one */
    double due;  /* the work after which the next is taken */
    double build_seconds;
    fork_budget write_forks;
    fork_budget call_forks[CALL_BUDGETS]; /* by the digest of the method's name */
    double work;                          /* seconds of the envs' work since the last was taken */

    /* About the current command */
    bool is_call;
    bool is_render;
    uint32_t call_budget;

    /* In a standby that was taken after a call: that call's reply, in case the worker died before
     * it could send it. */
    vecenv_buffer unsent_reply;
    uint32_t unsent_digest;

    vecenv_buffer files; /* see standby_resources.c */
    bool writes_files;
    uint64_t checked_size; /* of the address space, when its mappings last passed the check */
} standby;

/* standby_policy.c. Those that can fork return true in the standby, once it has become the
 * worker. */

void standby_before_command(vecenv_worker *worker, const journal_entry *entry);
void standby_after_command(vecenv_worker *worker, double seconds);
bool standby_before_reply(vecenv_worker *worker, vecenv_bytes body);
bool standby_after_reply(vecenv_worker *worker);

/* True if this command ran before the fork. Its saved reply is then put in the worker's reply. */
bool standby_take_reply(vecenv_worker *worker, vecenv_bytes body);

/* Called when the replay has ended, at position `end`. */
void standby_catch_up(vecenv_worker *worker, uint64_t end, bool has_matched);

/* Has the standby killed, because the envs have changed in a way that it could not replay. */
void standby_drop(vecenv_worker *worker);

/* standby_fork.c */

typedef enum fork_outcome { FORK_FAILED, FORK_DONE, FORK_WOKEN } fork_outcome;
fork_outcome standby_fork(vecenv_worker *worker);

/* `pid` is the new standby, or 0 to drop the last. */
bool standby_tell_supervisor(pid_t pid);

/* standby_resources.c */

/* False, with a reason such as "it has 3 threads", if a fork would not be a faithful copy. Also
 * lists the files whose offsets a fork shares. */
bool standby_is_safe(vecenv_worker *worker, text *obstacle);
void standby_record_offsets(vecenv_worker *worker);
void standby_rewind_files(const vecenv_worker *worker);
void standby_settle_files(const vecenv_worker *worker, uint64_t end, bool has_matched);

/* Called if some env's replay differed. Ends the process if that could spoil a file that it has
 * open. */
void standby_check_stale(vecenv_worker *worker);

#endif
