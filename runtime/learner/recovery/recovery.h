/* The learner's state for bringing a worker's envs back. recovery.c has the state machine, and
 * verdict.c the words for its outcome. */
#ifndef RUNTIME_LEARNER_RECOVERY_RECOVERY_H
#define RUNTIME_LEARNER_RECOVERY_RECOVERY_H

#include "runtime/learner/recovery/journal.h"
#include "runtime/os/text.h"

/* How far an env is trusted. Each death that it may have caused gives up more, so that an env whose
 * past is what kills it still gets a fresh start within the restart budget. */
typedef enum trust {
    TRUSTED,
    STARVED, /* its worker ran out of memory */
    RETRY,   /* the interrupted command is being tried again */
    LAST_RETRY,
    CUT,     /* its episode is given up */
    SUSPECT, /* it was cut, and has made no progress since */
    SUSPECT_RETRY,
    WRAPPERS_ONLY, /* it is built again, and only its wrappers keep their state */
    STRIPPED,      /* that was done, and it has made no progress since */
    BLANK,         /* it is built again, with no checkpoint */
    TRUST_COUNT,
} trust;

typedef enum trust_event {
    ON_BYSTANDER,   /* a command or a replay was cut short, by another env or from outside */
    ON_INTERRUPTED, /* the worker died in this env's part of a command */
    ON_FAILED,      /* in its replay, or in a command that is not tried again */
    ON_STARVED,
    ON_BAD_RESTORE,
    ON_ANSWERED, /* a command went through */
    ON_PROGRESS, /* it has finished an episode, or a run of steps */
    EVENT_COUNT,
} trust_event;

trust trust_after(trust before, trust_event event);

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

typedef struct recovery {
    bool is_awaited;      /* the replacement has yet to say which envs it brought back */
    bool is_retrying;     /* the request under way was interrupted */
    uint64_t first_fault; /* the first that is still pending, or 0 */
    bool is_recycling;
    notice recycled;
    replay_choice choice;
    recovery_verdict verdict;
} recovery;

/* verdict.c: sentences for a fault's message */

void say_outcome(text *out, const vecenv_pool *pool, const recovery_verdict *self,
                 const vecenv_fault *fault);
void say_kept_files(text *out, const recovery_verdict *self);
const char *source_name(replay_source source);

#endif
