/* The state of a worker process, and the functions of its files. A command comes in through port.c
 * to loop.c, and commands.c gives it to the driver. After a death, catch_up.c brings the
 * replacement to its predecessor's state. */
#ifndef RUNTIME_WORKER_WORKER_H
#define RUNTIME_WORKER_WORKER_H

#include <unistd.h>

#include "runtime/protocol/digest.h"
#include "runtime/protocol/replay_log.h"
#include "runtime/protocol/space.h"
#include "runtime/worker/generators.h"
#include "runtime/worker/guard/guard.h"
#include "runtime/worker/port.h"
#include "runtime/worker/standby.h"

enum { SEED_SIZE = 9, NO_PART = -1 };

/* A unit is what is saved and replayed as one: a Python env, or a whole block of native envs. */
typedef struct worker_unit {
    bool has_raised; /* in this command */
    bool is_forbidden;
    bool is_known; /* see vecenv_worker_mark_known */
    bool is_builtin;
    bool is_allowed;
    uint32_t
        resets_on_trial; /* after a partial restore, errors count as crashes until so many resets */
    bool saves_every_reset;
    bool needs_checkpoint;
    double due; /* when its next checkpoint is due */
    double due_after_write;
    uint64_t written;   /* bytes, by the process, at the last one */
    uint64_t anonymous; /* the worker's memory at its last checkpoint */
    size_t saved_size;  /* of its last checkpoint */
} worker_unit;

/* The worker's own anonymous memory. It is read often only while the supervisor has set a
 * ceiling. */
typedef struct memory_history {
    uint64_t anonymous;
    uint64_t last_look;       /* `anonymous`, if it was read under a ceiling; else 0 */
    uint64_t peak_growth;     /* the largest recent growth between two readings */
    uint64_t repeated_growth; /* the largest growth that has occurred twice */
    double next_look;
    double next_poll;
} memory_history;

/* A large row that was digested as it was copied, in this command. */
typedef struct copied_row {
    uint64_t command;
    digest_lanes lanes;
} copied_row;

struct vecenv_worker {
    worker_port port;
    const vecenv_driver *driver;
    uint32_t env_count;
    uint32_t pool_envs;
    vecenv_phase phase;
    uint64_t steps;
    uint64_t received; /* commands of any kind */

    space observation;
    slot slots[MAX_SLOTS];
    const slot *recent_slots[2]; /* the latest first */
    size_t action_capacity;

    /* One of each for every env */
    uint8_t *active;
    uint32_t *resets;
    vecenv_bytes *arguments;
    vecenv_bytes *reset_options;
    /* The seed for its next reset that is given none; or VECENV_NO_SEED. */
    int64_t *pending_seeds;
    uint8_t (*encoded_seeds)[SEED_SIZE];

    vecenv_value *actions;
    vecenv_buffer reply;
    ssize_t open_part;
    bool has_error;

    bool keeps_journal;
    uint32_t unit_count;
    worker_unit *units;
    unit_digest *digests;
    copied_row *copied_rows; /* for each env and leaf; NULL until there is one */
    uint64_t commands;
    vecenv_buffer step_records;
    double began;   /* the time at which this command began */
    bool has_reset; /* in this command */
    bool resets_are_quick;
    double unsaved_work; /* seconds, since the last checkpoint of any unit */
    generators generators;
    uint32_t undrawn; /* the generators' digest before any env drew from them */
    bool follows_draws;
    vecenv_buffer draws;
    vecenv_bytes *logged_draws; /* while it replays a command */
    memory_history memory;

    uint64_t position;
    bool is_built;
    bool ran_method;  /* in this command */
    bool has_written; /* in this command, as far as was checked */
    inheritance inherited;
    standby standby;
    guard guard;
};

typedef struct command {
    enum message_kind kind;
    command_head head;
    const uint8_t *tasks;
    const char *name;
    vecenv_bytes options;
    const slot *out;
} command;

static inline void require(bool condition, int exit_code)
{
    if (!condition) {
        _exit(exit_code);
    }
}

static inline vecenv_bytes take_value(vecenv_bytes *in)
{
    vecenv_bytes value;
    require(vecenv_take(in, &value), EXIT_CORRUPT);
    return value;
}

static inline vecenv_value take_typed(vecenv_bytes *in, vecenv_type type)
{
    vecenv_value value;
    require(read_typed(in, type, &value), EXIT_CORRUPT);
    return value;
}

static inline int64_t take_seed(vecenv_bytes *in)
{
    vecenv_value seed;
    require(vecenv_read(in, &seed), EXIT_CORRUPT);
    return seed.type == VECENV_INTEGER ? seed.integer : VECENV_NO_SEED;
}

static inline uint32_t unit_of(const vecenv_worker *worker, uint32_t env)
{
    return worker->driver->is_block ? 0 : env;
}

/* A unit's envs begin at its own index. */
static inline uint32_t unit_end(const vecenv_worker *worker, uint32_t unit)
{
    return worker->driver->is_block ? worker->env_count : unit + 1;
}

/* A load compares outputs even if there is no journal. */
static inline bool makes_digests(const vecenv_worker *worker)
{
    return worker->keeps_journal || worker->logged_draws;
}

static inline bool envs_share_generators(const vecenv_worker *worker)
{
    return worker->env_count > 1 && worker->generators.count > 0;
}

/* worker.c */

void *worker_allocate(size_t count, size_t size);
void worker_enter_phase(vecenv_worker *worker, vecenv_phase phase);
void worker_adopt_driver(vecenv_worker *worker, const vecenv_driver *driver);

void worker_run_factories(vecenv_worker *worker, uint32_t entropy);

/* Runs the factories unless that has been done, and tells the driver the pool's spaces. */
void worker_build(vecenv_worker *worker, uint32_t entropy, vecenv_bytes description);

/* Ends the process, and tells the supervisor why. */
_Noreturn void worker_exit(vecenv_worker *worker, death_cause cause);

/* A unit's error in the reply, or nothing. */
vecenv_bytes worker_error_of(const vecenv_worker *worker, uint32_t unit);

/* Does nothing in a pool's first process, unless its envs are `live`; see guard_begin. */
void worker_begin_guard(vecenv_worker *worker, bool is_live);

/* Writes out what C's and the driver's file objects have buffered. */
void worker_flush_files(const vecenv_worker *worker);
void worker_clear_reply(vecenv_worker *worker);

/* Drops a part that the driver began and did not end. */
void worker_drop_open_part(vecenv_worker *worker);

/* commands.c */

/* Also fills in the worker's actions and arguments. */
command worker_read_command(vecenv_worker *worker, const journal_entry *entry);

/* A reset or a step has two halves. The first steps envs and leaves those active that are due a
 * reset, if there are any. The second resets them, and returns how many. */
bool worker_step(vecenv_worker *worker, const command *cmd);
size_t worker_reset(vecenv_worker *worker, const command *cmd);
void worker_call(vecenv_worker *worker, const command *cmd);

/* step_records.c */

void step_records_begin(vecenv_worker *worker);

/* Calls worker_reset. */
void step_records_time_resets(vecenv_worker *worker, const command *cmd);

/* Digest the outputs: the first those in each reply, the second those in the slot once the command
 * is over. */
void step_records_digest_records(vecenv_worker *worker);
void step_records_digest_rows(vecenv_worker *worker, const command *cmd);
void step_records_end(vecenv_worker *worker, const command *cmd);
void step_records_add_names(vecenv_worker *worker, enum step_record_kind kind,
                            const name_list *names);

/* checkpoints.c */

void checkpoints_begin(vecenv_worker *worker);

/* Writes an env's seed for its next reset, and what the driver saves. If that is nothing, the
 * caller must write a value in its place. */
vecenv_saved checkpoints_write_env(vecenv_worker *worker, uint32_t env, vecenv_saving when,
                                   vecenv_buffer *out);
void checkpoints_before_resets(vecenv_worker *worker, const command *cmd);
void checkpoints_after_command(vecenv_worker *worker, bool is_wanted);

/* Between a command's steps and its resets. True if the worker is near its memory ceiling, and has
 * saved its envs for a replacement to go on from. */
bool checkpoints_retire(vecenv_worker *worker, bool has_resets);

/* reports.c */

/* Gives the reporter the learner's settings, if they have changed. */
void reports_take_settings(worker_port *port);

/* save.c */

void save_envs(vecenv_worker *worker, const command *cmd);

/* load.c */

/* The second is for a replay that repeats a load. */
void load_envs(vecenv_worker *worker, const command *cmd);
void load_envs_again(vecenv_worker *worker, const command *cmd);

/* catch_up.c */

/* Builds the envs if need be, and brings them to the end of the log. */
void replay_from_log(vecenv_worker *worker, vecenv_bytes description, vecenv_bytes replay_log);

#endif
