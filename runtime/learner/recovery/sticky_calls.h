/* Seeds and set_attr values, which are given again to each replacement, since a checkpoint may not
 * hold what they did. */
#ifndef RUNTIME_LEARNER_RECOVERY_STICKY_CALLS_H
#define RUNTIME_LEARNER_RECOVERY_STICKY_CALLS_H

#include <sys/queue.h>

#include "runtime/protocol/replay_log.h"

/* An env's. */
typedef struct sticky_calls {
    uint64_t seed_basis;
    TAILQ_HEAD(, kept_call) calls; /* oldest first */
    void *by_name;                 /* a tsearch tree of each attribute's latest call */
    size_t size;                   /* of all the calls, in bytes */
} sticky_calls;

void sticky_init(sticky_calls *self, uint64_t seed_basis);

/* It may also be all zeros. */
void sticky_free(sticky_calls *self);

void sticky_set_seed(sticky_calls *self, vecenv_bytes seed);

/* For an env that starts afresh. It follows from the caller's last seed, so that a seeded run with
 * the same faults repeats itself. */
int64_t sticky_fresh_seed(const sticky_calls *self, uint32_t env, uint32_t generation);

/* `checkpoint` is the number of the first command after the env's. False without memory. */
bool sticky_add(sticky_calls *self, const sticky_call *added, uint64_t checkpoint);

/* Writes a list of the calls from command `first` on. */
void sticky_write(const sticky_calls *self, uint64_t first, vecenv_buffer *out);

#endif
