/* One env's state, as save.c writes it and load.c reads it. It does not depend on how envs are
 * packed. Users store it, so a change here needs a new version in runtime/learner/state/format.h.
 *
 * It is a list of the fields below. The first three are as in the replay log of a worker that has
 * only this env; see replay_log.h. Its commands are numbered FIRST_COMMAND, and the sticky calls
 * from before them 0. A command with any draws, even just a none, runs on the generators that the
 * draws give; the others run on the generators as the env left them.
 */
#ifndef RUNTIME_WORKER_ENV_STATE_H
#define RUNTIME_WORKER_ENV_STATE_H

#include "runtime/worker/worker.h"

enum { FIRST_COMMAND = 1 };

typedef enum state_kind {
    STATE_DIRECT,   /* the checkpoint is from the moment of the save, and is enough to go on from */
    STATE_REPLAYED, /* it is from before a reset, and any commands since lead to that moment */
    STATE_LOST,     /* the episode cannot be brought back */
} state_kind;

typedef struct env_state {
    vecenv_bytes checkpoint;
    vecenv_bytes sticky_calls;
    vecenv_bytes commands;
    state_kind kind;

    /* The generators that it shared with its siblings; none for an env that does not use them. */
    vecenv_bytes generators;
    bool were_drawn; /* by any env, since the factories */
    uint32_t place;  /* within its worker */
    uint32_t env_count;
} env_state;

void env_state_write(vecenv_buffer *out, const env_state *state);
env_state env_state_read(vecenv_bytes in);

/* The items of an encoded list, whose number goes to `count`. */
vecenv_bytes items_of(vecenv_bytes list, size_t *count);

/* Writes the operands of a command for `count` envs, in which env `to` has what env `from` has in
 * this one, and the others have zeros. */
void operands_move(const journal_entry *entry, uint32_t from, uint32_t to, uint32_t count,
                   vecenv_buffer *out);

#endif
