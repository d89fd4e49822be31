/* A pool's recent faults, and the one that the caller is about to be given as an error. */
#ifndef RUNTIME_LEARNER_RECOVERY_FAULTS_H
#define RUNTIME_LEARNER_RECOVERY_FAULTS_H

#include "runtime/learner/batch/result.h"
#include "runtime/learner/recovery/verdict.h"
#include "runtime/learner/transport/link.h"

typedef struct fault_log fault_log;

/* NULL without memory. */
fault_log *faults_new(pool_context *context, result_builder *result);
void faults_free(fault_log *self);

/* The id of the newest, or 0. */
uint64_t faults_count(const fault_log *self);

/* NULL once newer ones have pushed it out. */
const vecenv_fault *faults_get(fault_log *self, uint64_t id);

/* Returns the new fault's id, or 0 without memory. `start_error` is as in say_death. */
uint64_t faults_add(fault_log *self, const worker_link *link, const job *work, const notice *death,
                    vecenv_bytes stack, vecenv_bytes start_error);

/* The start of its message: what happened, without what came of it. */
text faults_facts(fault_log *self, uint64_t id);

/* The same crash has happened again. It takes over the path of the record, which may be NULL. */
void faults_add_record(fault_log *self, uint64_t id, char *path, const text *sentence);

/* Gives a pending fault of this worker its outcome. */
void faults_settle(fault_log *self, uint64_t id, uint32_t worker, const recovery_verdict *verdict);

/* Raising */

/* The request under way, or else the next, is to fail with this fault, unless it has one already.
 */
void faults_fail_request(fault_log *self, uint64_t id);
bool faults_are_due(const fault_log *self);
void faults_forgive(fault_log *self);

/* The first fails with the fault that is due. */
vecenv_status faults_raise_due(fault_log *self);
vecenv_status faults_raise(fault_log *self, uint64_t id);

/* True from a raise until the second is called, once the caller has reset and gone on. */
bool faults_await_reset(const fault_log *self);
void faults_end_wait(fault_log *self);

#endif
