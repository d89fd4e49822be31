/* A worker's commands and checkpoints, from the oldest point at which a replacement might start.
 * They are in the learner's own memory, out of a dying worker's reach. sources.h reads them. */
#ifndef RUNTIME_LEARNER_RECOVERY_JOURNAL_H
#define RUNTIME_LEARNER_RECOVERY_JOURNAL_H

#include "runtime/learner/transport/context.h"
#include "runtime/learner/transport/reply.h"

typedef struct journal journal;

/* `entropy` is the pool's. NULL without memory. */
journal *journal_new(pool_context *context, worker_span span, uint64_t entropy);
void journal_free(journal *self);

/* Adds a command that was just answered. */
void journal_add(journal *self, enum message_kind kind, vecenv_bytes command,
                 const worker_reply *reply);

/* For step records that came with no command. */
void journal_add_step_records(journal *self, vecenv_bytes step_records);

/* `env` counts within the pool. */
void journal_add_seed(journal *self, uint32_t env, vecenv_bytes seed);

/* Asks in a command for what would let the journal drop its oldest entries. */
void journal_ask(const journal *self, command_head *head);

#endif
