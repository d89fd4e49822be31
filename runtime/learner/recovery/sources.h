/* What a worker's journal can offer to its replacement: a standby, a repeat of every command, or
 * checkpoints. `env` counts within the worker, and stands for its whole unit. */
#ifndef RUNTIME_LEARNER_RECOVERY_SOURCES_H
#define RUNTIME_LEARNER_RECOVERY_SOURCES_H

#include "runtime/learner/recovery/journal.h"
#include "runtime/learner/recovery/trust.h"
#include "runtime/os/names.h"
#include "runtime/protocol/replay_log.h"

/* Where a replacement's envs are to come from. */
typedef struct replay_choice {
    replay_source source;
    uint64_t position; /* of a standby */
    bool has_plan;     /* the replacement said its origin, and so understands one */
} replay_choice;

/* Ruling out */

/* What this death shows to be of no use. */
void sources_rule_out(journal *log, const notice *death);
void sources_rule_out_repeat(journal *log);
void sources_rule_out_standby(journal *log);
void sources_drop_checkpoint(journal *log, uint32_t env);

/* The recovery under way is not to replay the env at all. */
void sources_refuse(journal *log, uint32_t env, loss reason);
void sources_refuse_all(journal *log, loss reason);
loss sources_refusal(const journal *log, uint32_t env);

/* Choosing */

bool sources_forbid_replay(const journal *log, uint32_t env);
bool sources_have_checkpoint(const journal *log, uint32_t env);

/* Whether a standby at this position can be brought up to date. */
bool sources_reach(const journal *log, uint64_t position);

/* Why the worker last could not take a standby, or "". */
const char *sources_standby_obstacle(const journal *log);

/* The best but for a standby. The first says whether any env could be replayed from it. */
bool sources_can_rebuild(const journal *log);
replay_source sources_best_rebuild(const journal *log);

/* From now on the factories draw other random numbers than those that built the first envs. */
void sources_renew_entropy(journal *log, uint32_t generation);
bool sources_have_first_entropy(const journal *log);

/* Using */

/* `standings` has one for each env of the worker. `last` is a command that was never answered, or
 * NULL. */
void sources_write_log(const journal *log, replay_choice choice, uint32_t generation,
                       const env_standing *standings, const journal_entry *last,
                       vecenv_buffer *out);

/* A log from the latest checkpoints; or without its history, one that has only sticky calls. */
void sources_write_for_save(const journal *log, bool has_history, vecenv_buffer *out);

/* Why such a log does not replay the env, or LOSS_NONE. */
loss sources_loss(const journal *log, uint32_t env, replay_source source);

/* Adds the calls that such a log does not run again, and whose work may so be missing. */
void sources_name_missing_calls(const journal *log, replay_choice choice, name_list *names);

/* A replacement has come from that source, without the envs that are marked as lost. */
void sources_settle(journal *log, replay_source source, const env_standing *standings);

#endif
