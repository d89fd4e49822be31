/* The replay log: all that a replacement needs to reach its predecessor's state. The learner writes
 * it, and runtime/worker/replay.c acts on it. Crash records store it and servers accept it, so a
 * change here needs a new version of both the record and the protocol.
 *
 * It is a list of three lists, whose items are lists of these fields:
 *
 *   units     the number of the first command to repeat; whether the checkpoint was taken within
 *             that command, at the unit's reset; whether to replay it at all; the checkpoint, or
 *             none for a unit that is to stay as it is
 *   envs      a seed for its very first reset, or none; a seed for a fresh start, or none in the
 *             first process; whether it is to start afresh whatever the replay finds; whether to
 *             restore only its wrappers if it is not replayed; its sticky calls
 *   commands  its number; its kind; action_count; has_arguments; reset_finished; the tasks; the
 *             operands; more of them, in which each byte stands for a 64-bit integer; the digests;
 *             the draws
 *
 * For a replacement that has reported its origin, a fourth list comes before these: the integers of
 * a replay_plan.
 *
 * A sticky call is a set_attr that is applied again to every replacement, since a checkpoint may
 * not hold it: the command's number, its kind, the name, and the value. In a crash record of format
 * 1 it may be a method call, with its arguments.
 *
 * A checkpoint is a list: the shared generators' states, and for each env of the unit the seed for
 * its next reset, or none, and what the driver saved.
 */
#ifndef RUNTIME_PROTOCOL_REPLAY_LOG_H
#define RUNTIME_PROTOCOL_REPLAY_LOG_H

#include "runtime/protocol/messages.h"

enum {
    UNIT_FIELDS = 4,
    ENV_FIELDS = 5,
    STICKY_CALL_FIELDS = 4,
    ENTRY_FIELDS = 10,
    PLAN_FIELDS = 4
};

/* Where a replacement's state comes from, the best first. */
typedef enum replay_source {
    SOURCE_STANDBY,
    SOURCE_REPEAT,   /* its factories, and every command since */
    SOURCE_COMPLETE, /* its factories, and checkpoints that hold all of their envs' state */
    SOURCE_PARTIAL,  /* likewise, but they may not */
} replay_source;

typedef struct replay_plan {
    uint64_t source;
    uint64_t end;     /* the position after the last command */
    uint64_t entropy; /* the generation whose random numbers the factories get */
    uint64_t age;     /* of the first command, in microseconds */
} replay_plan;

void plan_write(vecenv_buffer *out, const replay_plan *plan);

/* Takes the list header of a replay log off `in`, and its plan if it has one. */
bool plan_take(vecenv_bytes *in, replay_plan *plan, bool *has_plan);

typedef struct journal_entry {
    uint64_t number;
    enum message_kind kind;
    command_head head; /* its action_count, has_arguments and reset_finished */
    vecenv_bytes tasks;
    vecenv_bytes operands; /* the command's values */
    vecenv_bytes digests;  /* a unit_digest for each unit; nothing if there is none to compare */
    vecenv_bytes draws;
} journal_entry;

typedef struct sticky_call {
    uint64_t number;
    enum message_kind kind;
    const char *name;
    vecenv_bytes value;
} sticky_call;

void entry_write(vecenv_buffer *out, const journal_entry *entry);

/* The entry's operands may point into `room`, which is overwritten by the next call. */
bool entry_take(vecenv_bytes *in, journal_entry *entry, vecenv_buffer *room);

/* Fills in all but the number, the digests and the draws from a command as it is sent. */
bool entry_of_command(enum message_kind kind, vecenv_bytes command, uint32_t env_count,
                      journal_entry *entry);

/* Returns the seed in an env's argument to a reset. Sets `options` only if it has its own. */
vecenv_bytes split_reset_argument(vecenv_bytes argument, vecenv_bytes *options);

/* As an integer, or none for VECENV_NO_SEED. */
void write_seed(vecenv_buffer *out, int64_t seed);

void sticky_call_write(vecenv_buffer *out, const sticky_call *call);
bool sticky_call_take(vecenv_bytes *in, sticky_call *call);

#endif
