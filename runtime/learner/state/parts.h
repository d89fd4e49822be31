/* What saving and loading work on, and what they both ask of it. */
#ifndef RUNTIME_LEARNER_STATE_PARTS_H
#define RUNTIME_LEARNER_STATE_PARTS_H

#include "runtime/learner/batch/ready_queue.h"
#include "runtime/learner/recovery/recovery.h"

typedef struct state_parts {
    pool_context *context;
    slot_set *slots;
    link_set *links;
    job_set *jobs;
    result_builder *result;
    episode_table *episodes;
    ready_queue *ready;
    recovery **recoveries;

    /* From the envs' descriptions */
    vecenv_buffer names;
    size_t *name_offsets; /* for each env; NULL if they gave no names */
    uint32_t options;

    bool has_named_missing;
    unsigned told_doubts; /* a bit for each reason that a load has given for being inexact */
} state_parts;

/* An env with no description has the name of the one before. False without memory. */
bool parts_take_descriptions(state_parts *self, const vecenv_bytes *descriptions);
void parts_free(state_parts *self);
const char *parts_name(const state_parts *self, uint32_t env);

/* Fails unless the pool has started, its workers can save, and it has these envs. `env_ids` may be
 * NULL. */
vecenv_status parts_check(const state_parts *self, const uint32_t *env_ids, size_t count);

#endif
