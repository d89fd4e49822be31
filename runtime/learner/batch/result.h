/* Builds the vecenv_result that the caller sees, from the jobs' records and the slots. */
#ifndef RUNTIME_LEARNER_BATCH_RESULT_H
#define RUNTIME_LEARNER_BATCH_RESULT_H

#include "runtime/learner/batch/jobs.h"

typedef struct result_builder result_builder;

/* It writes to `shown`. NULL without memory. */
result_builder *result_new(pool_context *context, slot_set *slots, job_set *jobs,
                           vecenv_result *shown);
void result_free(result_builder *self);
void result_clear(result_builder *self);

/* Lock-step */

/* Shows all the jobs' records. VECENV_E_ENV if an env reported an error. */
vecenv_status result_collect(result_builder *self);

/* Shows the slot that the jobs wrote to, and makes it the last good one. */
void result_commit_batch(result_builder *self);

/* First-ready */

/* Before any of the others. False without memory. */
bool result_reserve_rows(result_builder *self);

/* Keeps the rows and the records of a finished job's envs, until they are shown or forgotten. */
void result_keep_job(result_builder *self, job *finished);
void result_forget_env(result_builder *self, uint32_t env);

/* The first shows these envs' last good rows, but for the observations, which the second adds. */
void result_show_envs(result_builder *self, const uint32_t *envs, size_t count);
void result_show_observations(result_builder *self);

/* The caller did not get the rows that are shown, and will ask for them again. */
void result_take_back(result_builder *self);

/* Saving and loading. An env's latest parts are those that came with its latest row. */

enum { ROW_PARTS = VECENV_PART_FINAL_INFO + 1 };

/* Copies them out of the jobs of the last lock-step batch, before those are used again. */
void result_keep_latest(result_builder *self);
void result_latest_parts(const result_builder *self, uint32_t env, vecenv_bytes parts[ROW_PARTS]);
void result_set_latest_parts(result_builder *self, uint32_t env,
                             const vecenv_bytes parts[ROW_PARTS]);

/* result_commit_batch, with each env's latest info. */
void result_commit_load(result_builder *self, const uint8_t *exact);

/* Faults */

/* The env's next row is to carry this fault. */
void result_add_fault(result_builder *self, uint32_t env, uint64_t fault_id);

/* The env's next row is to say that its truncation is a fault's. */
void result_add_cut(result_builder *self, uint32_t env);

/* For rows that will never be delivered. */
void result_drop_faults(result_builder *self);
void result_set_failed_by(result_builder *self, uint64_t fault_id);

/* The parts of an env's last good observation that have no fixed size. */
vecenv_bytes result_last_objects(const result_builder *self, uint32_t env);

#endif
