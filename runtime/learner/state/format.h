/* The format of a saved state. Within its envelope (runtime/protocol/envelope.h) it is a map of:
 *
 *   observation_space, action_space   as in vecenv_description
 *   autoreset                         a vecenv_autoreset
 *   options                           the digest of a native env's options, or 0
 *   extra                             a binary that the binding stores and reads
 *   envs                              a list, with a list of a saved_env's fields for each
 */
#ifndef RUNTIME_LEARNER_STATE_FORMAT_H
#define RUNTIME_LEARNER_STATE_FORMAT_H

#include "runtime/learner/batch/episodes.h"

enum { STATE_VERSION = 1, NOT_OUT = -1 };

typedef struct saved_env {
    const char *name; /* of the env and its wrappers */
    episode_state episode;
    bool lacks_call; /* its commands leave out a call that wrote to something */
    bool is_lost;
    int64_t rank;     /* its place among the envs that recv had yet to return, or NOT_OUT */
    vecenv_bytes row; /* its latest row of each column of a slot */
    vecenv_bytes parts[ROW_PARTS];
    vecenv_bytes state; /* see runtime/worker/env_state.h; or that, sealed by a server */
} saved_env;

typedef struct saved_pool {
    vecenv_bytes description; /* a map that has the two spaces */
    vecenv_autoreset autoreset;
    uint32_t options;
    vecenv_bytes extra;
    size_t env_count;
    vecenv_bytes envs;
} saved_pool;

/* The first writes all but `envs`, and returns the mark that the third needs. */
size_t format_begin(vecenv_buffer *out, const saved_pool *pool);
void format_add_env(vecenv_buffer *out, const saved_env *env);
void format_end(vecenv_buffer *out, size_t mark);

/* What they fill in points into the bytes. The first adds to `problem` why it fails. */
bool format_open(vecenv_bytes in, saved_pool *pool, text *problem);
bool format_take_env(vecenv_bytes *envs, saved_env *env);

#endif
