/* The inside of a recovery, for recovery.c, which judges deaths, and replacement.c, which talks to
 * the process that comes next. */
#ifndef RUNTIME_LEARNER_RECOVERY_RECOVERY_PRIVATE_H
#define RUNTIME_LEARNER_RECOVERY_RECOVERY_PRIVATE_H

#include "runtime/learner/recovery/recovery.h"
#include "runtime/learner/recovery/sources.h"

typedef enum recovery_phase {
    PHASE_SETTLED,
    PHASE_REPLACING,
    PHASE_RECYCLING, /* replacing a worker that retired, which is no fault if nothing is lost */
} recovery_phase;

struct recovery {
    recovery_parts parts;
    worker_span span;
    journal *log;
    recovery_phase phase;

    uint64_t first_fault; /* the first that has no outcome yet, or 0 */
    uint64_t last_fault;
    uint64_t raised_fault; /* the last that a request has failed with */
    bool is_retrying;      /* the job under way was interrupted */
    bool is_excused;       /* its latest death was in an evaluated episode */
    /* By the guard. That fails no request, or such a state could never be loaded. */
    bool was_load_stopped;
    notice recycled;
    vecenv_buffer start_error;
    replay_choice choice;
    recovery_verdict verdict;

    uint32_t steps_to_health; /* until the supervisor may forget the earlier deaths; 0: it has */
    bool has_marked_env;      /* one that is lost, distrusted or has a fault to tell */
    env_standing envs[];
};

static inline bool raises_faults(const recovery *self)
{
    return self->parts.context->config.on_fault == VECENV_FAULT_RAISE;
}

/* The episodes of the unit that begins with this env of the worker are over. */
void recovery_lose_unit(recovery *self, uint32_t unit, replay_verdict why, vecenv_bytes detail);

/* It is now known which envs are back. */
void recovery_decide(recovery *self);

#endif
