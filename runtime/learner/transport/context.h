/* What every module of a pool shares: its settings, the kind of request that is under way, and the
 * error for the caller. */
#ifndef RUNTIME_LEARNER_TRANSPORT_CONTEXT_H
#define RUNTIME_LEARNER_TRANSPORT_CONTEXT_H

#include <sys/types.h>

#include "runtime/os/proc.h"
#include "runtime/os/text.h"
#include "runtime/protocol/segment_layout.h"

enum { MESSAGE_SIZE = TEXT_SIZE + 256 };

typedef struct pool_context {
    /* Set as the pool is made; for a remote pool, in part when its servers first answer. */
    vecenv_config config;
    bool is_native;
    bool is_remote;
    uint64_t longest_message; /* that a remote pool's servers take */
    pid_t owner;

    /* Written only by the files at the top of runtime/learner, or by a server. */
    vecenv_op op;
    bool is_evaluating; /* see vecenv_set_evaluating */

    /* Written only by the functions below. */
    vecenv_status broken;       /* once set, every request fails with it */
    vecenv_status first_broken; /* the same, but a later close does not replace it */
    char message[MESSAGE_SIZE];
    char broken_message[MESSAGE_SIZE];
} pool_context;

/* A worker's envs are `first_env` up to, but not including, `end_env`. */
typedef struct worker_span {
    uint32_t worker;
    uint32_t first_env;
    uint32_t end_env;
    uint32_t env_count;
} worker_span;

worker_span span_of(const pool_context *context, uint32_t worker);

/* A unit is what is saved and replayed as one: a Python env, or all of a worker's native envs. */
static inline uint32_t units_in(const pool_context *context, worker_span span)
{
    return context->is_native ? 1 : span.env_count;
}

/* False in a forked child. */
static inline bool is_owner(const pool_context *context)
{
    return context->owner == own_pid();
}

static inline bool resets_in_same_step(const pool_context *context)
{
    return context->config.autoreset == VECENV_AUTORESET_SAME_STEP && !context->is_evaluating;
}

static inline bool moves_envs(vecenv_op op)
{
    return op == VECENV_OP_RESET || op == VECENV_OP_STEP || op == VECENV_OP_LOAD;
}

/* Whether it makes what its envs were doing of no account. */
static inline bool restarts_envs(vecenv_op op)
{
    return op == VECENV_OP_RESET || op == VECENV_OP_ASYNC_RESET || op == VECENV_OP_LOAD;
}

/* Sets the message, and returns the status. */
__attribute__((format(printf, 3, 4))) vecenv_status fail(pool_context *context,
                                                         vecenv_status status, const char *format,
                                                         ...);

vecenv_status fail_no_such_env(pool_context *context, uint32_t env);

/* After a `fail`: the pool can now only be closed. Returns the status. */
vecenv_status break_pool(pool_context *context, vecenv_status status);
vecenv_status break_out_of_memory(pool_context *context);

/* Fails again as the pool did when it broke, or returns VECENV_OK if it has not. */
vecenv_status fail_if_broken(pool_context *context);

#endif
