/* One load of a saved state. It runs as a lock-step request, whose rows come from the state. */
#ifndef RUNTIME_LEARNER_STATE_LOADER_H
#define RUNTIME_LEARNER_STATE_LOADER_H

#include "runtime/learner/state/parts.h"

typedef struct loader loader;

/* Checks the request's state against the pool, and changes nothing there. Rewrites the request as
 * one with a mask and an argument for each env. Free *out whatever it returns. */
vecenv_status loader_new(state_parts *parts, vecenv_request *request, loader **out);
void loader_free(loader *self);

/* What the binding stored. Valid until loader_deliver. */
vecenv_bytes loader_extra(const loader *self);

/* Fills in the job's tasks. False if there is nothing for the worker to do. */
bool loader_plan(const loader *self, const job *work);

/* The worker died with the load in hand. If that seems to be the cause, less is tried next. */
void loader_note_death(loader *self, const job *work, const notice *death, vecenv_bytes stack);

/* The job has been answered, or was not sent. Gives its envs their rows and their episodes. */
void loader_finish_job(loader *self, job *work);

/* Once all jobs are done: makes the result, or fails if an env was lost and that is not allowed. */
vecenv_status loader_deliver(loader *self);

#endif
