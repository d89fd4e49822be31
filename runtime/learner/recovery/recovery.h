/* One worker's way back from a death:
 *
 *   recovery_begin             the death becomes a fault, and each env's trust moves (trust.c)
 *   replacement_take_reply     its greeting: choose a source, and send the log (replacement.c)
 *   replacement_take_reply     its verdicts on the replay
 *   recovery_end_job           the interrupted job is done, and the fault gets its outcome */
#ifndef RUNTIME_LEARNER_RECOVERY_RECOVERY_H
#define RUNTIME_LEARNER_RECOVERY_RECOVERY_H

#include "runtime/learner/batch/episodes.h"
#include "runtime/learner/recovery/crash_record.h"
#include "runtime/learner/recovery/faults.h"
#include "runtime/learner/recovery/journal.h"

/* The parts of the pool that a recovery works on. */
typedef struct recovery_parts {
    pool_context *context;
    const slot_set *slots;
    const uint8_t *selected;
    episode_table *episodes;
    result_builder *result;
    fault_log *faults;
    crash_saver *crash_saver; /* NULL without crash_dir */
    worker_link *link;
    job *job;
} recovery_parts;

typedef struct recovery recovery;

/* `entropy` is the pool's. NULL without memory. */
recovery *recovery_new(recovery_parts parts, uint64_t entropy);
void recovery_free(recovery *self);
journal *recovery_journal(const recovery *self);

/* Both take the supervisor's notice. */
void recovery_begin(recovery *self, const notice *death, vecenv_bytes stack);
void recovery_note_spawn(recovery *self, const notice *spawned);

/* Whether a replacement has yet to say which envs it brought back. */
bool recovery_is_awaited(const recovery *self);

/* The job has been answered. Comes before episodes_advance, and puts any fault in the envs' rows.
 */
void recovery_note_answer(recovery *self);

/* The request needs nothing more of this worker. */
void recovery_end_job(recovery *self);

/* A fresh env's answer to a call would be wrong. So the first call after an env of the mask was
 * lost is made to fail with that fault. */
void recovery_check_call(recovery *self, const uint8_t *mask);

#endif
