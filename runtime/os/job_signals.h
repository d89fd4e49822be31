/* SIGTERM, SIGUSR1, SIGUSR2 and SIGHUP, which a scheduler sends to every process of a job. They are
 * for the learner, whose handler may still need its pool.
 *
 * Each of a pool's processes is born with them blocked. Those that run no env keep them so. A
 * worker catches them and does nothing, since its children would inherit a mask or SIG_IGN through
 * exec, and the env could then not terminate them. */
#ifndef RUNTIME_OS_JOB_SIGNALS_H
#define RUNTIME_OS_JOB_SIGNALS_H

#include <signal.h>

#include "runtime/os/embed.h"

void job_signals_add(sigset_t *set);

/* Changes this thread's mask with SIG_BLOCK, SIG_UNBLOCK or SIG_SETMASK. Returns the former one. */
sigset_t job_signals_mask(int how);

/* Any fork has the default actions back, so one that is to be a worker calls this before it
 * unblocks them. A handler of the env's stays. */
void job_signals_catch_again(void);

#endif
