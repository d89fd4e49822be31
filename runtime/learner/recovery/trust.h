/* The state machine that decides how much an env gives up with each death of its worker. */
#ifndef RUNTIME_LEARNER_RECOVERY_TRUST_H
#define RUNTIME_LEARNER_RECOVERY_TRUST_H

#include <stdbool.h>
#include <stdint.h>

/* How far an env is trusted. Each death that it may have caused gives up more, so that an env whose
 * history is what kills it still gets a fresh start within the restart budget. */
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

static inline bool needs_rebuilding(trust state)
{
    return state == WRAPPERS_ONLY || state == BLANK;
}

/* What the deaths of its worker have done to an env. */
typedef struct env_standing {
    uint8_t trust;
    bool is_lost;       /* it was not brought back, and the caller has yet to hear so */
    uint32_t new_steps; /* since the last death */
    uint64_t untold_fault;
} env_standing;

#endif
