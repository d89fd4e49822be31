/* What the learner, the supervisor and the workers say to each other. All are of one build. */
#ifndef RUNTIME_PROTOCOL_MESSAGES_H
#define RUNTIME_PROTOCOL_MESSAGES_H

#include "runtime/protocol/embed.h"
#include <signal.h>

#include "ipc/buffer.h"
#include "runtime/os/memory.h"

/* Learner and worker, through the rings.
 *
 * A worker's first message, its greeting, is a REPLY_DONE with its envs' descriptions. Then it
 * answers each command with one REPLY_DONE. A reply's body is a run of records: the envs' parts
 * (vecenv_part), and then the step records (step_record_kind).
 */
enum message_kind {
    /* Values: the pool's description, its env count, whether the learner keeps a journal, the
     * number of slots, and the replay log (see replay_log.h). */
    COMMAND_CONFIGURE,
    /* These begin with a command_head and an env_task byte for each env. Values: a name, the
     * options, the action columns, and an argument for each env if has_arguments.
     * Crash records hold these numbers, and those of env_task. */
    COMMAND_RESET = 1,
    COMMAND_STEP = 2,
    COMMAND_CALL = 3,
    COMMAND_SET_ATTR = 4,
    /* Each argument is what a RECORD_STATE held. An env's value is its verdict: a map of "exact",
     * of the names that are "missing", of why it is "lost" if it is, and of its "sticky" calls. */
    COMMAND_LOAD = 5,
    /* The options are a replay log, as a binary. Each env gives a RECORD_STATE, and as its value
     * whether that is enough to go on from. It changes nothing, so no journal holds it. */
    COMMAND_SAVE = 6,
    /* Same-step autoreset: the steps are done and the resets are about to begin. It lets a
     * finished episode outlive a death in its reset. */
    REPLY_STEPPED,
    REPLY_DONE,
    /* In place of REPLY_DONE, from a worker that holds too much memory: the steps are done, the
     * envs that are due a reset are saved, and their resets are left to a replacement. */
    REPLY_RETIRING,
};

static inline bool is_step_or_reset(enum message_kind kind)
{
    return kind == COMMAND_RESET || kind == COMMAND_STEP;
}

/* Calls of this method are assumed to change nothing, so they are not replayed. */
#define RENDER_METHOD "render"

/* What a worker reports for the learner's journal and step timing; on the wire, "notes". A unit is
 * what is saved and replayed as one: a Python env, or all the native envs of a worker. */
enum step_record_kind {
    RECORD_OUTCOME = VECENV_PART_COUNT, /* a double of seconds spent, and each unit's digest */
    RECORD_DRAWS,                       /* how the shared generators moved; see generators.h */
    RECORD_METHOD,                      /* this env's call ran a method */
    RECORD_SAVED_AT_RESET,              /* a unit's checkpoint, from before its reset or load */
    RECORD_SAVED_AT_END,                /* a unit's checkpoint, from after the command */
    RECORD_FORBIDDEN,                   /* this unit must never be replayed */
    RECORD_VERDICT,                     /* a unit's replay_verdict */
    RECORD_RESETS,   /* timed_resets; left out where they are too quick to be worth timing */
    RECORD_ORIGIN,   /* in a replacement's greeting: its `origin` */
    RECORD_STANDBY,  /* a standby_report, followed by the reason if there is no standby */
    RECORD_COMPLETE, /* the checkpoint before this holds all of its unit's state */
    RECORD_WROTE,    /* this env's call wrote to something, and is not to be run again */
    RECORD_MISSING,  /* the name of some state that this unit came back without */
    RECORD_KEPT,     /* the path of a file's old content, which a factory would have destroyed */
    RECORD_STATE,    /* an env's whole state; see runtime/worker/env_state.h */
    RECORD_END,
};

/* Where a replacement's envs come from. A worker's position is the number of commands that it and
 * its predecessors have answered. */
typedef struct origin {
    uint64_t kind;
    uint64_t position; /* of a standby */
} origin;

enum origin_kind {
    ORIGIN_BUILT,   /* its factories have run, with the first worker's random numbers */
    ORIGIN_UNBUILT, /* it waits for the replay plan to say which random numbers they get */
    ORIGIN_STANDBY,
};

typedef struct standby_report {
    uint64_t position;  /* of a new standby, or NO_STANDBY */
    uint64_t has_grown; /* the worker holds much more memory than it began with */
} standby_report;

#define NO_STANDBY UINT64_MAX

typedef struct timed_resets {
    double seconds;
    uint64_t count;
} timed_resets;

/* Digests of one unit's outputs in one command. */
typedef struct unit_digest {
    uint32_t outcome; /* rewards, flags and final observations */
    uint32_t observation;
} unit_digest;

/* Why a unit is not replayed. */
typedef enum loss {
    LOSS_NONE,
    /* Found by the replacement */
    LOSS_OBSERVATION,
    LOSS_OUTCOME,
    LOSS_RAISED,
    LOSS_FOREIGN, /* its server could not unseal the checkpoints */
    LOSS_UNGUARDED,
    LOSS_STALE_INPUT, /* a factory read a file that has changed since the first command */
    /* Known to the learner */
    LOSS_UNWANTED, /* replay is off, or faults are raised */
    LOSS_FORBIDDEN,
    LOSS_BYTES,
    LOSS_SECONDS,
    LOSS_DIED_AGAIN,
    LOSS_DIED_IN_REPLAY,
    LOSS_EARLIER,
    LOSS_UNSENDABLE,
    LOSS_UNSAFE, /* the guard stopped its replay */
    LOSS_BAD_RESTORE,
} loss;

/* Text that explains it may follow. */
typedef struct replay_verdict {
    uint64_t steps; /* that matched */
    uint64_t loss;
} replay_verdict;

/* What an env does in a command. The learner decides it, so a replacement need not know which
 * episodes have ended. */
enum env_task {
    TASK_SKIP,
    TASK_RUN,    /* step, call or set */
    TASK_RESET,  /* and clear the reward and the flags */
    TASK_REOPEN, /* reset, but leave the reward and the flags of the episode that ended */
    /* In a load or a save: as TASK_RUN, but without the episode under way. */
    TASK_WITHOUT_EPISODE = TASK_RESET,
};

typedef struct command_head {
    uint32_t slot;
    uint32_t action_count;
    uint8_t has_arguments;
    uint8_t reset_finished;
    uint8_t wants_checkpoints; /* the journal since the checkpoints is filling up */
    uint8_t wants_standby;     /* likewise, since the standby */
} command_head;

typedef struct record_head {
    uint32_t env; /* within the worker */
    uint32_t part;
    uint64_t size;
} record_head;

typedef struct record {
    uint32_t env;
    uint32_t part;
    vecenv_bytes value;
} record;

/* Takes the next record off `in`. Only its size is checked. */
static inline bool record_take(vecenv_bytes *in, record *next)
{
    record_head head;
    const uint8_t *start = bytes_take(in, sizeof head);
    if (!start) {
        return false;
    }
    memcpy(&head, start, sizeof head);
    *next = (record){head.env, head.part, {bytes_take(in, head.size), head.size}};
    return next->value.data != NULL;
}

/* Returns the mark that record_end needs once the value is written. */
static inline size_t record_begin(vecenv_buffer *out, uint32_t env, uint32_t part)
{
    size_t mark = out->size;
    buffer_append(out, &(record_head){.env = env, .part = part}, sizeof(record_head));
    return mark;
}

static inline void record_end(vecenv_buffer *out, size_t mark)
{
    if (!out->failed) {
        uint64_t size = out->size - mark - sizeof(record_head);
        memcpy(out->data + mark + offsetof(record_head, size), &size, sizeof size);
    }
}

static inline void record_append(vecenv_buffer *out, uint32_t env, uint32_t part,
                                 vecenv_bytes value)
{
    buffer_append(out, &(record_head){env, part, value.size}, sizeof(record_head));
    buffer_append(out, value.data, value.size);
}

/* Learner and supervisor, through a socket that no worker can reach. The first message is the
 * config (see config.h), and all others are notices. */

typedef enum notice_kind {
    /* To the supervisor */
    NOTICE_STARTED,  /* from now on, replace workers that die */
    NOTICE_HEALTHY,  /* this worker has made progress: reset its count of deaths in a row */
    NOTICE_KILL,     /* for `cause` */
    NOTICE_SHUTDOWN, /* with a grace of `seconds`: 0 for the defaults, negative for none */
    /* To a gateway, which stands in for the supervisor and the workers */
    NOTICE_SHARED,         /* the segment has its channels; `env` is the seed */
    NOTICE_REPLACE_SERVER, /* its tail is two names */
    /* From a gateway */
    NOTICE_SIZED,   /* its tail is a remote_size */
    NOTICE_REFUSED, /* with the status `exit_code`; its tail is the message */
    /* To the learner */
    NOTICE_SPAWNED,    /* its tail is the server's endpoint, if there is one */
    NOTICE_DIED,       /* its tail is the stack */
    NOTICE_STALLED,    /* for `seconds`; its tail is the stack */
    NOTICE_MEMORY_LOW, /* `env` is the worker that grows most, or NO_ENV if workers do not */
    NOTICE_NO_ROOM,    /* each env takes memory.held, and `env` of them are built */
} notice_kind;

typedef enum death_cause {
    CAUSE_OWN, /* not the runtime's doing: see signal and exit_code */
    CAUSE_DEADLINE,
    CAUSE_ABANDONED, /* still busy with a request that a reset discarded */
    CAUSE_SILENT,
    CAUSE_CORRUPT,
    CAUSE_RAISED,    /* an exception that the user counts as a crash */
    CAUSE_BAD_START, /* a replacement could not build or restore its envs */
    CAUSE_NO_FORK,   /* exit_code is the errno */
    CAUSE_KERNEL_OOM,
    CAUSE_MEMORY_LIMIT,
    CAUSE_RECYCLED,    /* it asked to be replaced, and closed its envs */
    CAUSE_SERVER_LOST, /* the tail says how, in place of a stack */
    CAUSE_IDLE,        /* it used no processor time for idle_timeout */
    CAUSE_BAD_RESTORE, /* an env raised soon after it was given a checkpoint that lacks something */
    /* These two end an attempt at recovery, and are no faults. */
    CAUSE_UNFIT,         /* the replacement's origin cannot give the state that is needed */
    CAUSE_UNSAFE_REPLAY, /* the guard killed it; the tail says what the env did */
} death_cause;

static inline bool is_failed_attempt(uint32_t cause)
{
    return cause == CAUSE_UNFIT || cause == CAUSE_UNSAFE_REPLAY;
}

/* The settings and limits that the servers impose on a remote pool. */
typedef struct remote_size {
    vecenv_config settings; /* num_workers, and the options that a server's hello gives */
    uint64_t longest_message;
    uint64_t is_native;
} remote_size;

typedef struct notice {
    uint32_t kind;
    uint32_t worker;
    uint32_t generation; /* how many processes this worker has had before */
    int32_t pid;
    uint32_t cause;
    int32_t signal;
    int32_t exit_code;
    uint32_t phase;
    int32_t env;
    uint32_t gave_up;
    uint64_t rss_bytes;
    double seconds;
    double cpu_share;
    memory_facts memory;
    uint64_t is_overdue; /* in a shutdown: the caller no longer waits for the pending request */
} notice;

/* Workers share one sparse file for their stacks, so the supervisor needs no descriptor each. */
enum { STACK_STRIDE = 16 << 20, STACK_KEPT = 32 << 10 };

/* Asks a worker's heartbeat thread for the stack, without interrupting the env. */
static inline int stall_signal(void)
{
    return SIGRTMAX - 4;
}

/* From a worker to the supervisor, with the pid of its new standby or 0. From the supervisor to a
 * standby, with the generation that it is to be. */
static inline int standby_signal(void)
{
    return SIGRTMAX - 5;
}

/* A worker's own exit codes, from sysexits.h. */
enum { EXIT_NOT_STARTED = 69, EXIT_NO_RESOURCES = 71, EXIT_CORRUPT = 76 };

#endif
