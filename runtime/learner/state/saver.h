/* Asks the workers for their envs' states, and writes those with the learner's own part.
 *
 * A save is no job and no request: it runs while all jobs are done, and leaves their results as
 * they are. So it can be made from within a step, by a signal's handler. */
#ifndef RUNTIME_LEARNER_STATE_SAVER_H
#define RUNTIME_LEARNER_STATE_SAVER_H

#include "runtime/learner/state/parts.h"

typedef struct saver saver;

/* NULL without memory. */
saver *saver_new(const state_parts *parts);
void saver_free(saver *self);

/* `env_ids` is NULL for all. A save that is under way goes on, with these envs too. */
void saver_begin(saver *self, const uint32_t *env_ids, size_t count);

/* Replies that are still to come are ignored. */
void saver_end(saver *self);

/* How many workers it still needs. */
uint32_t saver_pending(const saver *self);

/* Sends to the workers that can take a command. True if anything happened. */
bool saver_serve(saver *self);
void saver_take_reply(saver *self, uint32_t worker, const worker_reply *reply);

/* Its replacement is asked again, unless the save seems to be what kills it. */
void saver_note_death(saver *self, const notice *death, uint64_t fault_id);

/* Once none is pending: the fault over which it gave up, or 0; and if 0, the state. */
uint64_t saver_failure(const saver *self);
vecenv_status saver_write(saver *self, const uint32_t *env_ids, size_t count, vecenv_bytes extra,
                          vecenv_buffer *out);

#endif
