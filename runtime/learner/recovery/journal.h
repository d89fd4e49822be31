/* What the learner remembers for each worker's replacement. */
#ifndef RUNTIME_LEARNER_RECOVERY_JOURNAL_H
#define RUNTIME_LEARNER_RECOVERY_JOURNAL_H

#include "runtime/os/names.h"
#include "runtime/protocol/replay_log.h"

struct worker_link;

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

/* A worker's commands, from the oldest point that a replacement might start at. */
typedef struct journal {
    vecenv_buffer entries; /* they end at `end` */
    journal_mark oldest;
    journal_mark end;
    journal_unit *units;
    uint32_t unit_count;

    bool is_whole;    /* the factories and all of the entries lead to the envs as they are */
    uint32_t entropy; /* see replay_plan */
    bool has_standby;
    journal_mark standby;
    bool has_checkpoints; /* that some unit can be replayed from */
    journal_mark oldest_checkpoint;

    bool has_grown;      /* as the worker last reported, like the next */
    char obstacle[200];  /* to a standby, or "" */
    vecenv_buffer calls; /* the methods that were called; see journal.c */
} journal;

/* journal.c */

bool journal_open(const vecenv_pool *pool, struct worker_link *link);
void journal_free(journal *self);

/* Adds the command that was just answered. */
void journal_add(vecenv_pool *pool, struct worker_link *link, vecenv_bytes records,
                 vecenv_bytes step_records);

/* For notes that came with no command. */
void journal_take_notes(journal *self, vecenv_bytes step_records);

/* Asks in a command for what would let the journal drop its oldest entries. */
void journal_ask(const vecenv_pool *pool, const journal *self, command_head *head);
uint64_t journal_byte_limit(const vecenv_pool *pool);

/* Drops the entries that no replacement could use. */
void journal_trim(journal *self);

/* Whether a standby at this position can be brought to the end. */
bool journal_reaches(const journal *self, uint64_t position);

/* Where a replacement's envs are to come from. */
typedef struct replay_choice {
    replay_source source;
    uint64_t position; /* of a standby */
    bool has_plan;     /* the replacement said its origin, and so understands one */
} replay_choice;

static inline loss journal_loss(const journal_unit *unit, replay_source source)
{
    return unit->refusal || source <= SOURCE_REPEAT ? unit->refusal : unit->loss;
}

/* `last` is a command that was never answered, or NULL. */
void journal_write_past(const vecenv_pool *pool, const struct worker_link *link,
                        replay_choice choice, const journal_entry *last, vecenv_buffer *out);

/* Adds the calls that such a past does not run again, and whose work may so be missing. */
void journal_name_missing_calls(const journal *self, replay_choice choice, name_list *names);

/* orders.c: what outlives the checkpoints */

void orders_note_seed(vecenv_pool *pool, uint32_t env, vecenv_bytes seed);

/* `checkpoint` is the number of the first command after the env's. */
void orders_add(vecenv_pool *pool, uint32_t env, const sticky_call *order, uint64_t checkpoint);

/* Leaves out the orders of commands before `first`. */
void orders_write_env(const vecenv_pool *pool, const struct worker_link *link, uint32_t env,
                      uint64_t first, vecenv_buffer *out);

#endif
