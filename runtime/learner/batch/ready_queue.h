/* First-ready stepping. An env is out from its send until it is received. Each worker goes through
 * its own queue of jobs, and finished envs wait in one queue, so that none is passed over. */
#ifndef RUNTIME_LEARNER_BATCH_READY_QUEUE_H
#define RUNTIME_LEARNER_BATCH_READY_QUEUE_H

#include "runtime/learner/batch/episodes.h"

typedef struct ready_queue ready_queue;

/* NULL without memory. */
ready_queue *ready_queue_new(pool_context *context, job_set *jobs, episode_table *episodes,
                             result_builder *result);
void ready_queue_free(ready_queue *self);

/* Checks a request's envs, and queues a job for each of their workers, which it lists. */
vecenv_status ready_queue_send(ready_queue *self, const vecenv_request *request,
                               const uint32_t **workers, size_t *count);

/* Its envs are ready, and the worker's next job starts. */
void ready_queue_add(ready_queue *self, job *finished);

/* While no env is at work. The first makes an env out and ready, or is false without memory. The
 * second gives the env that is so far from the head of the queue. */
bool ready_queue_add_env(ready_queue *self, uint32_t env);
uint32_t ready_queue_at(const ready_queue *self, uint32_t rank);

uint32_t ready_queue_out(const ready_queue *self);
uint32_t ready_queue_ready(const ready_queue *self);

/* How many envs the next recv returns. */
uint32_t ready_queue_batch_size(const ready_queue *self);

/* Makes the result of that many. */
void ready_queue_pop(ready_queue *self, uint32_t count);

/* Returns the envs of the result to the head of the queue. */
void ready_queue_put_back(ready_queue *self, uint32_t count);

/* The first job in which an env raised, or NULL. No more are started after it. */
const job *ready_queue_failed_job(const ready_queue *self);

/* The caller will never see the envs that are out. */
void ready_queue_discard(ready_queue *self);

#endif
