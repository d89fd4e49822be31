/* A job is one worker's share of a request: the command for it, and the records that come back.
 * It outlives the worker's process, so that a replacement can be sent the same command. */
#ifndef RUNTIME_LEARNER_BATCH_JOBS_H
#define RUNTIME_LEARNER_BATCH_JOBS_H

#include "runtime/learner/transport/slots.h"

#define NO_ROW UINT32_MAX

typedef enum job_state {
    JOB_NONE,      /* the request needs nothing more of this worker */
    JOB_UNPLANNED, /* the command's tasks have yet to be filled in */
    JOB_PLANNED,   /* it can be sent, or has been */
    JOB_STEPPED,   /* REPLY_STEPPED is in, and the resets are under way */
} job_state;

typedef struct job job;
typedef struct job_set job_set;

/* All of a pool's jobs */

/* NULL without memory. */
job_set *jobs_new(pool_context *context);
void jobs_free(job_set *self);
job *jobs_at(job_set *self, uint32_t worker);

/* How many are in another state than JOB_NONE. */
uint32_t jobs_pending(const job_set *self);

/* A byte for each env of the pool: whether its worker's job is for it. */
const uint8_t *jobs_selected(const job_set *self);
void jobs_leave_out(job_set *self, uint32_t env);

/* Whether an env reported one, in any job's records. */
bool jobs_have_error(const job_set *self);

/* Gives each job its command for a lock-step request. */
vecenv_status jobs_encode(job_set *self, const vecenv_request *request);
vecenv_status fail_too_large(pool_context *context);

/* One job */

worker_span job_span(const job *self);
job_state job_state_of(const job *self);
void job_set_state(job *self, job_state state);

/* It is to carry out its command. `slot_index` may be NO_SLOT until job_set_slot. */
void job_start(job *self, vecenv_op op, uint32_t slot_index);
void job_set_slot(job *self, uint32_t slot_index);
vecenv_op job_op(const job *self);
uint32_t job_slot(const job *self);

/* How many steps have been started. */
uint64_t job_steps(const job *self);

/* It begins with a command_head, and then job_tasks: an env_task for each env. */
vecenv_buffer *job_command(job *self);
uint8_t *job_tasks(const job *self);
enum message_kind job_command_kind(const job *self);
vecenv_buffer *job_records(job *self);
bool job_has_error(const job *self);

/* Keeps the command that the worker is busy with for the journal, and makes room for the next. */
void job_set_aside(job *self);
vecenv_bytes job_command_set_aside(const job *self);

/* In first-ready stepping, commands wait in a queue while the worker is busy. */

/* `rows` has each env's row in the request, or NO_ROW. False without memory. What is queued must
 * then be either confirmed or taken back. */
bool job_enqueue(job *self, const vecenv_request *request, const uint32_t *rows);
void job_confirm_queued(job *self);
void job_take_back_queued(job *self);

/* Starts the oldest, if there is one and no job is pending. */
void job_start_queued(job *self);
bool job_has_queued(const job *self);
void job_drop_queued(job *self);

#endif
