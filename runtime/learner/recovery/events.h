/* Tells the caller's on_event of what falls short of a fault. */
#ifndef RUNTIME_LEARNER_RECOVERY_EVENTS_H
#define RUNTIME_LEARNER_RECOVERY_EVENTS_H

#include "runtime/learner/batch/jobs.h"
#include "runtime/learner/recovery/verdict.h"
#include "runtime/learner/transport/link.h"

/* For the supervisor's notices of stalls and of memory. One that the envs will not fit breaks the
 * pool. `next_start_warning` is the caller's to keep, and starts at 0. */
void event_from_notice(pool_context *context, link_set *links, job_set *jobs, const notice *news,
                       vecenv_bytes stack, double *next_start_warning);

/* By a remote pool's servers. It breaks the pool. */
void event_refused(pool_context *context, const notice *news, vecenv_bytes reason);
void event_recycled(const pool_context *context, const worker_link *link, const notice *death,
                    const recovery_verdict *verdict);
void event_files_kept(const pool_context *context, const worker_link *link,
                      const recovery_verdict *verdict);

void event_emit(const pool_context *context, vecenv_event_kind kind, const text *message);

#endif
