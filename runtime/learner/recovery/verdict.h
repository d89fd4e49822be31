/* What a recovery came to, and the sentences that say so and say how the next could be exact. */
#ifndef RUNTIME_LEARNER_RECOVERY_VERDICT_H
#define RUNTIME_LEARNER_RECOVERY_VERDICT_H

#include "runtime/learner/recovery/trust.h"
#include "runtime/learner/transport/context.h"
#include "runtime/protocol/replay_log.h"

/* What one or more deaths in a row have cost. */
typedef struct recovery_verdict {
    replay_source source;
    bool is_inexact;
    uint64_t steps_compared;
    uint32_t lost_count;
    vecenv_buffer truncated; /* env ids */
    trust least_trust;
    name_list missing;
    name_list kept;
    char no_standby[240]; /* why there was none, or "" */

    /* Of the first env that was lost */
    uint32_t first_lost;
    replay_verdict loss;
    char detail[256];
} recovery_verdict;

/* `self` may be NULL for a fault that is not recovered from, or not yet. */
void say_outcome(text *out, const pool_context *context, const recovery_verdict *self,
                 const vecenv_fault *fault);
void say_kept_files(text *out, const recovery_verdict *self);
const char *source_name(replay_source source);

#endif
