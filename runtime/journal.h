/* What the learner remembers for each worker's replacement. */
#ifndef RUNTIME_JOURNAL_H
#define RUNTIME_JOURNAL_H

#include "runtime/past.h"

struct worker_link;

/* A point in a journal. Each field counts from the pool's start. */
typedef struct journal_mark {
    uint64_t number;
    uint64_t bytes;
    double seconds;
} journal_mark;

/* What is saved and replayed as one: a Python env, or a native block. */
typedef struct journal_unit {
    vecenv_buffer checkpoint; /* empty while it can be replayed from its construction */
    journal_mark start;
    bool starts_at_reset;
    bool is_forbidden;
    bool has_unkept_calls; /* for that reason */
    loss loss;             /* until its next checkpoint */
} journal_unit;

/* A worker's commands since the oldest checkpoint of its units. */
typedef struct journal {
    vecenv_buffer entries; /* they end at `end` */
    journal_mark oldest;
    journal_mark end;
    journal_unit *units;
    uint32_t unit_count;
    bool is_needed; /* some unit can be replayed */
    bool has_new_orders;
} journal;

/* journal.c */

bool journal_open(const vecenv_pool *pool, struct worker_link *link);
void journal_free(journal *self);

/* Adds the command that was just answered. */
void journal_add(vecenv_pool *pool, struct worker_link *link, vecenv_bytes records,
                 vecenv_bytes notes);

/* For notes that came with no command. */
void journal_take_checkpoints(vecenv_pool *pool, struct worker_link *link, vecenv_bytes notes);
bool journal_is_filling(const vecenv_pool *pool, const journal *self);
uint64_t journal_byte_limit(const vecenv_pool *pool);

/* To be called after a unit's loss was set. */
void journal_trim(journal *self);

/* `last` is a command that was never answered, or NULL. */
void journal_write_past(const vecenv_pool *pool, const struct worker_link *link,
                        const journal_entry *last, vecenv_buffer *out);

/* orders.c: what outlives the checkpoints */

void orders_note_seed(vecenv_pool *pool, uint32_t env, vecenv_bytes seed);
void orders_add(vecenv_pool *pool, uint32_t env, const standing_order *order);

/* Drops the orders that are superseded or past the bounds; or with `no_calls`, every call. */
void orders_tidy(vecenv_pool *pool, uint32_t env, bool no_calls);
void orders_write_env(const vecenv_pool *pool, const struct worker_link *link, uint32_t env,
                      vecenv_buffer *out);

#endif
