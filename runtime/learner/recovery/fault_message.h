/* The sentences of a fault's message that give the fact, the evidence, and what to do. */
#ifndef RUNTIME_LEARNER_RECOVERY_FAULT_MESSAGE_H
#define RUNTIME_LEARNER_RECOVERY_FAULT_MESSAGE_H

#include "runtime/learner/batch/jobs.h"
#include "runtime/learner/transport/link.h"

/* "worker 3 (pid 4121, env 3)" and " in step 12, at env 3" */
void say_worker(text *out, const worker_link *link, pid_t pid);
void say_where(text *out, const job *work, const notice *news);

/* "; memory_limit is 2.0 GiB", or what is left of the container. */
void say_pressure(text *out, const pool_context *context, const memory_facts *memory);

/* `start_error` is the error with which a replacement failed to start, or nothing. */
void say_death(text *out, const pool_context *context, const worker_link *link, const job *work,
               const notice *death, vecenv_bytes start_error);
void say_hint(text *out, const notice *death, const vecenv_fault *fault);

vecenv_phase phase_of(const notice *news);

#endif
