/* The inside of a journal, for journal.c, which records, and sources.c, which reads. */
#ifndef RUNTIME_LEARNER_RECOVERY_JOURNAL_PRIVATE_H
#define RUNTIME_LEARNER_RECOVERY_JOURNAL_PRIVATE_H

#include "runtime/learner/recovery/sticky_calls.h"
#include "runtime/learner/transport/context.h"

/* A point in a journal. Each field but `at` counts from the pool's start. */
typedef struct journal_mark {
    uint64_t number;
    uint64_t bytes;
    double seconds;
    double at; /* on the learner's clock */
} journal_mark;

/* What is saved and replayed as one: a Python env, or a native block. */
typedef struct journal_unit {
    vecenv_buffer checkpoint; /* empty while it can be replayed from its construction */
    journal_mark start;
    bool starts_at_reset;
    bool is_complete;
    bool is_forbidden;
    loss loss;    /* why it cannot be replayed from that checkpoint */
    loss refusal; /* why the recovery under way does not replay it at all */
} journal_unit;

typedef struct called_method {
    char name[64];
    uint64_t first;        /* the number of its first call */
    uint64_t after_unkept; /* the position after its last call that was left out, or 0 */
} called_method;

struct journal {
    pool_context *context;
    worker_span span;
    uint64_t pool_entropy;
    sticky_calls *envs;

    vecenv_buffer entries; /* they end at `end` */
    journal_mark oldest;
    journal_mark end;
    journal_unit *units;
    uint32_t unit_count;
    size_t state_size; /* the bytes of all checkpoints and sticky calls */

    bool is_whole;    /* the factories and all of the entries lead to the envs as they are */
    uint32_t entropy; /* see replay_plan */
    bool has_standby;
    journal_mark standby;
    bool has_checkpoints; /* that some unit can be replayed from */
    journal_mark oldest_checkpoint;

    bool has_grown;      /* as the worker last reported, like the next */
    char obstacle[200];  /* to a standby, or "" */
    vecenv_buffer calls; /* a called_method for each */
};

static inline journal_unit *unit_of(const struct journal *self, uint32_t own_env)
{
    return &self->units[self->unit_count > 1 ? own_env : 0];
}

static inline journal_mark older(journal_mark one, journal_mark other)
{
    return other.number < one.number ? other : one;
}

static inline vecenv_bytes entries_from(const struct journal *self, journal_mark start)
{
    size_t size = self->end.bytes - start.bytes;
    return (vecenv_bytes){size ? self->entries.data + self->entries.size - size : NULL, size};
}

void journal_set_checkpoint(struct journal *self, journal_unit *unit, vecenv_bytes checkpoint);

/* Drops the entries that no replacement could use. */
void journal_trim(struct journal *self);

#endif
