/* Replays a log: restores its checkpoints, repeats the commands since, and compares their outputs
 * with the logged digests. catch_up.c does so in a replacement, reproduce.c for a crash record, and
 * load.c for a saved state. */
#ifndef RUNTIME_WORKER_REPLAY_H
#define RUNTIME_WORKER_REPLAY_H

#include "runtime/worker/worker.h"

/* After a partial restore, an error counts as a crash for one whole episode: from the first reset
 * to the second. */
enum { TRIAL_RESETS = 2 };

typedef void load_function(vecenv_worker *worker, const command *cmd);

typedef struct logged_unit {
    uint64_t start;
    bool starts_at_reset;
    bool is_wanted;
    vecenv_bytes checkpoint;

    bool is_restored;
    bool is_doubtful; /* it was given a checkpoint that is not known to be complete */
    bool lacks_state; /* and something is known to be missing */
    bool is_running;  /* on a standby it runs on even after a difference, to stay current */
    uint64_t next;    /* the first command that it has not repeated */
    replay_verdict verdict;
} logged_unit;

typedef struct logged_env {
    int64_t first_seed;
    int64_t fresh_seed;
    bool is_lost;
    bool is_distrusted;
    vecenv_bytes sticky_calls; /* those that have yet to be applied */
} logged_env;

typedef struct replay {
    vecenv_worker *worker;
    replay_plan plan;
    struct timespec since;
    logged_unit *units;
    logged_env *envs;
    uint8_t *tasks;
    bool knows_generators;
    bool is_alone; /* it reproduces a crash record */
    /* A replay writes its rows here, since the shared slots hold the last good batch and part of
     * the next. */
    slot scratch;
    uint8_t *scratch_memory;
    load_function *load; /* for the loads among the commands */
    bool failed;         /* a set_attr was refused; its error is in the reply */
    text first_loss;
} replay;

/* Takes the plan, and leaves `replay_log` at its units. */
replay replay_new(vecenv_worker *worker, vecenv_bytes *replay_log, load_function *load);

/* None of its units is to be restored or run, until the caller says so. */
replay replay_without_log(vecenv_worker *worker);
void replay_free(replay *self);

/* Reads the log's units and envs, and leaves `in` at its commands. False if there is nothing to
 * restore or to repeat. */
bool replay_read_log(replay *self, vecenv_bytes *in);

/* For envs that have just been built. */
void replay_give_first_seeds(const replay *self);

/* Tells the supervisor and the driver. */
void replay_announce(vecenv_worker *worker, bool is_replaying);

/* Applies a unit's earlier sticky calls and restores its checkpoint. True if the shared generators
 * were restored from that checkpoint too. */
bool replay_restore_unit(replay *self, uint32_t index);

/* Call this before the commands, so that an object which envs share ends up as the replay leaves
 * it. */
void replay_restore_unwanted(replay *self);

/* Runs one logged command and compares its digests. Leaves its records in the reply. */
void replay_repeat(replay *self, journal_entry *entry);

/* Returns the last command's first error. */
text replay_commands(replay *self, vecenv_bytes commands);

/* Those from the commands numbered `from` up to, but not including, `end`. */
void replay_sticky_calls(replay *self, uint32_t env, uint64_t from, uint64_t end);

/* Both add the unit's verdict to the step records. The second first gives up on its replay. */
void replay_report_verdict(replay *self, uint32_t unit, const char *detail);
void replay_fail_unit(replay *self, uint32_t index, loss reason, const char *why);

#endif
