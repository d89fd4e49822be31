#include "runtime/learner/batch/ready_queue.h"

#include <stdlib.h>

struct ready_queue {
    pool_context *context;
    job_set *jobs;
    episode_table *episodes;
    result_builder *result;

    /* A cell for each env. They are made at the first send. */
    uint8_t *is_out;
    uint32_t *row_of; /* in the request that is being sent; otherwise NO_ROW */
    uint32_t *ring;
    uint32_t *batch; /* the envs of the result */

    /* A cell for each worker */
    uint32_t *workers; /* that the request is for */
    bool *is_listed;   /* among those */

    uint32_t ring_start;
    uint32_t ring_size;
    uint32_t out;
    uint32_t ready;
    const job *failed_job;
};

ready_queue *ready_queue_new(pool_context *context, job_set *jobs, episode_table *episodes,
                             result_builder *result)
{
    ready_queue *self = calloc(1, sizeof *self);
    if (self) {
        *self =
            (ready_queue){.context = context, .jobs = jobs, .episodes = episodes, .result = result};
    }
    return self;
}

static void free_tables(ready_queue *self)
{
    free(self->is_out);
    free(self->row_of);
    free(self->ring);
    free(self->batch);
    free(self->workers);
    free(self->is_listed);
    *self = (ready_queue){.context = self->context,
                          .jobs = self->jobs,
                          .episodes = self->episodes,
                          .result = self->result};
}

void ready_queue_free(ready_queue *self)
{
    if (self) {
        free_tables(self);
    }
    free(self);
}

static bool make_tables(ready_queue *self)
{
    const vecenv_config *config = &self->context->config;
    self->is_out = calloc(config->num_envs, 1);
    self->row_of = calloc(config->num_envs, sizeof *self->row_of);
    self->ring = calloc(config->num_envs, sizeof *self->ring);
    self->batch = calloc(config->num_envs, sizeof *self->batch);
    self->workers = calloc(config->num_workers, sizeof *self->workers);
    self->is_listed = calloc(config->num_workers, sizeof *self->is_listed);
    if (!self->is_out || !self->row_of || !self->ring || !self->batch || !self->workers ||
        !self->is_listed || !result_reserve_rows(self->result)) {
        free_tables(self);
        return false;
    }
    memset(self->row_of, 0xff, config->num_envs * sizeof *self->row_of);
    return true;
}

/* A recv then takes all that are out, and so can keep the order in which they were sent. */
static bool waits_for_all(const ready_queue *self)
{
    const vecenv_config *config = &self->context->config;
    return config->batch_size == 0 || config->batch_size == config->num_envs;
}

static uint32_t place_in_ring(const ready_queue *self, uint32_t rank)
{
    uint32_t capacity = self->context->config.num_envs;
    uint32_t place = self->ring_start + rank;
    return place < capacity ? place : place - capacity;
}

static void push(ready_queue *self, uint32_t env)
{
    self->ring[place_in_ring(self, self->ring_size++)] = env;
}

/* Sending */

static uint32_t env_at(const vecenv_request *request, size_t row)
{
    return request->env_ids ? request->env_ids[row] : (uint32_t)row;
}

static vecenv_status check_env(const ready_queue *self, const vecenv_request *request, uint32_t env)
{
    pool_context *context = self->context;
    if (env >= context->config.num_envs) {
        return fail_no_such_env(context, env);
    }
    if (self->row_of[env] != NO_ROW) {
        return fail(context, VECENV_E_INVALID, "env %u is named more than once", env);
    }
    if (self->is_out[env]) {
        return fail(context, VECENV_E_INVALID, "env %u is still busy: recv has yet to return it",
                    env);
    }
    return request->op == VECENV_OP_SEND ? episodes_check_steppable(self->episodes, env, 1)
                                         : VECENV_OK;
}

static size_t list_workers(ready_queue *self, const vecenv_request *request)
{
    const vecenv_config *config = &self->context->config;
    size_t count = 0;
    worker_span span = {0};
    for (size_t row = 0; row < request->env_count; row++) {
        uint32_t env = env_at(request, row);
        if (env - span.first_env >= span.env_count) {
            span = job_span(
                jobs_at(self->jobs, worker_of(env, config->num_workers, config->num_envs)));
        }
        if (!self->is_listed[span.worker]) {
            self->is_listed[span.worker] = true;
            self->workers[count++] = span.worker;
        }
    }
    for (size_t i = 0; i < count; i++) {
        self->is_listed[self->workers[i]] = false;
    }
    return count;
}

/* All or none. */
static bool enqueue(const ready_queue *self, const vecenv_request *request, size_t worker_count)
{
    for (size_t i = 0; i < worker_count; i++) {
        if (!job_enqueue(jobs_at(self->jobs, self->workers[i]), request, self->row_of)) {
            while (i-- > 0) {
                job_take_back_queued(jobs_at(self->jobs, self->workers[i]));
            }
            return false;
        }
    }
    return true;
}

static void mark_out(ready_queue *self, const vecenv_request *request)
{
    for (size_t row = 0; row < request->env_count; row++) {
        uint32_t env = env_at(request, row);
        self->is_out[env] = true;
        result_forget_env(self->result, env);
        if (waits_for_all(self)) {
            push(self, env);
        }
    }
    self->out += (uint32_t)request->env_count;
}

vecenv_status ready_queue_send(ready_queue *self, const vecenv_request *request,
                               const uint32_t **workers, size_t *count)
{
    if (!self->is_out && !make_tables(self)) {
        return fail_too_large(self->context);
    }
    vecenv_status status = VECENV_OK;
    size_t checked = 0;
    while (checked < request->env_count &&
           (status = check_env(self, request, env_at(request, checked))) == VECENV_OK) {
        self->row_of[env_at(request, checked)] = (uint32_t)checked;
        checked++;
    }
    *workers = self->workers;
    *count = status == VECENV_OK ? list_workers(self, request) : 0;
    if (!enqueue(self, request, *count)) {
        status = fail_too_large(self->context);
    }
    while (checked-- > 0) {
        self->row_of[env_at(request, checked)] = NO_ROW;
    }
    if (status != VECENV_OK) {
        return status;
    }
    mark_out(self, request);
    for (size_t i = 0; i < *count; i++) {
        job *own = jobs_at(self->jobs, self->workers[i]);
        job_confirm_queued(own);
        job_start_queued(own);
    }
    return VECENV_OK;
}

/* Receiving */

void ready_queue_add(ready_queue *self, job *finished)
{
    /* An error cuts a command short, so none of its rows can be trusted. */
    if (self->failed_job || job_has_error(finished)) {
        self->failed_job = self->failed_job ? self->failed_job : finished;
        return;
    }
    result_keep_job(self->result, finished);
    worker_span span = job_span(finished);
    const uint8_t *selected = jobs_selected(self->jobs);
    for (uint32_t env = span.first_env; env < span.end_env; env++) {
        self->ready += selected[env];
        if (selected[env] && !waits_for_all(self)) {
            push(self, env);
        }
    }
    job_start_queued(finished);
}

bool ready_queue_add_env(ready_queue *self, uint32_t env)
{
    if (!self->is_out && !make_tables(self)) {
        return false;
    }
    self->is_out[env] = true;
    self->out++;
    self->ready++;
    push(self, env);
    return true;
}

uint32_t ready_queue_at(const ready_queue *self, uint32_t rank)
{
    return self->ring[place_in_ring(self, rank)];
}

uint32_t ready_queue_out(const ready_queue *self)
{
    return self->out;
}

uint32_t ready_queue_ready(const ready_queue *self)
{
    return self->ready;
}

const job *ready_queue_failed_job(const ready_queue *self)
{
    return self->failed_job;
}

uint32_t ready_queue_batch_size(const ready_queue *self)
{
    uint32_t wanted = self->context->config.batch_size;
    return waits_for_all(self) || self->out < wanted ? self->out : wanted;
}

void ready_queue_pop(ready_queue *self, uint32_t count)
{
    for (uint32_t row = 0; row < count; row++) {
        self->batch[row] = self->ring[place_in_ring(self, row)];
        self->is_out[self->batch[row]] = false;
    }
    self->ring_start = place_in_ring(self, count);
    self->ring_size -= count;
    self->ready -= count;
    self->out -= count;
    result_show_envs(self->result, self->batch, count);
}

void ready_queue_put_back(ready_queue *self, uint32_t count)
{
    self->ring_start = place_in_ring(self, self->context->config.num_envs - count);
    for (uint32_t row = 0; row < count; row++) {
        self->ring[place_in_ring(self, row)] = self->batch[row];
        self->is_out[self->batch[row]] = true;
    }
    self->ring_size += count;
    self->ready += count;
    self->out += count;
    result_take_back(self->result);
}

void ready_queue_discard(ready_queue *self)
{
    const vecenv_config *config = &self->context->config;
    for (uint32_t env = 0; env < config->num_envs && self->out > 0; env++) {
        if (self->is_out[env]) {
            episodes_forfeit_env(self->episodes, env);
            self->is_out[env] = false;
            self->out--;
        }
    }
    for (uint32_t i = 0; i < config->num_workers; i++) {
        job_drop_queued(jobs_at(self->jobs, i));
    }
    self->ring_size = self->ready = 0;
    self->failed_job = NULL;
    result_drop_faults(self->result);
}
