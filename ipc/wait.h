/* Waiting across processes: a short adaptive spin, and then a futex. */
#ifndef IPC_WAIT_H
#define IPC_WAIT_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* A shared word that sleepers wait on. To sleep without missing a notification: call
 * eventcount_prepare, tell the peer that you are about to sleep, call eventcount_fence, look for
 * work once more, and then call eventcount_wait. */
typedef _Atomic uint32_t eventcount;

#define WAKE_ALL UINT32_MAX

static inline uint32_t eventcount_prepare(eventcount *self)
{
    return atomic_load_explicit(self, memory_order_acquire);
}

/* Pairs with the peer's: either the sleeper sees the work, or the notifier sees the sleeper. */
static inline void eventcount_fence(void)
{
    atomic_thread_fence(memory_order_seq_cst);
}

/* Sleeps until a notification for one of `groups`, a signal, or the clock_now() time `until` (0:
 * never). */
void eventcount_wait(eventcount *self, uint32_t ticket, uint32_t groups, double until);

/* One system call wakes every sleeper of the given groups. */
void eventcount_notify(eventcount *self, uint32_t groups);

typedef struct spin_style {
    uint8_t yields;   /* more processes than cores: give the core away instead of holding it */
    uint8_t is_brief; /* spinning would use up a CPU quota that the work needs */
} spin_style;

typedef struct spinner {
    bool yields;
    bool shares_core; /* with a process that it waits for, which holding the core would stall */
    double longest;
    double budget; /* seconds to spin in this wait */
    double began;  /* 0 between waits */
} spinner;

spinner spinner_for(spin_style style);

/* Returns the caller's core, and stores it only if it changed, to spare the readers' cache line. */
int32_t publish_core(_Atomic int32_t *core);

/* Spins once. False when it is time to sleep. */
bool spinner_spin(spinner *self);

/* Ends a wait. Its length decides how long the next one spins. */
void spinner_done(spinner *self);

#endif
