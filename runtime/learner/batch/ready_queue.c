#include <stdlib.h>

#include "runtime/learner/pool.h"

void flow_free(flow *self)
{
    free(self->is_out);
    free(self->row_of);
    free(self->line);
    free(self->batch);
    free(self->links);
    free(self->row_memory);
    slots_free(&self->rows, 1);
    *self = (flow){0};
}

static bool make_tables(vecenv_pool *pool)
{
    flow *self = &pool->flow;
    uint32_t count = pool->config.num_envs;
    *self = (flow){.is_out = calloc(count, 1),
                   .row_of = calloc(count, sizeof *self->row_of),
                   .line = calloc(count, sizeof *self->line),
                   .batch = calloc(count, sizeof *self->batch),
                   .links = calloc(pool->config.num_workers, sizeof *self->links),
                   .row_memory = malloc(slot_size(&pool->observation, count))};
    if (!self->is_out || !self->row_of || !self->line || !self->batch || !self->links ||
        !self->row_memory ||
        !slots_locate(&self->rows, 1, self->row_memory, &pool->observation, count, 0)) {
        flow_free(self);
        return false;
    }
    memset(self->row_of, 0xff, count * sizeof *self->row_of);
    return true;
}

/* A recv then takes all that are out, and so can keep the order in which they were sent. */
static bool waits_for_all(const vecenv_pool *pool)
{
    return pool->config.batch_size == 0 || pool->config.batch_size == pool->config.num_envs;
}

static uint32_t place_in_line(const vecenv_pool *pool, uint32_t rank)
{
    uint32_t place = pool->flow.line_start + rank;
    return place < pool->config.num_envs ? place : place - pool->config.num_envs;
}

static void join_line(vecenv_pool *pool, uint32_t env)
{
    pool->flow.line[place_in_line(pool, pool->flow.line_size++)] = env;
}

static void start_next(vecenv_pool *pool, worker_link *link)
{
    vecenv_op op = link->owes || pool->flow.raiser ? VECENV_OP_NONE : command_dequeue(pool, link);
    if (op != VECENV_OP_NONE) {
        buffer_clear(&link->records);
        dispatch_owe(pool, link, op, NO_SLOT);
    }
}

/* Sending */

static uint32_t env_at(const vecenv_request *request, size_t row)
{
    return request->env_ids ? request->env_ids[row] : (uint32_t)row;
}

static vecenv_status check_env(vecenv_pool *pool, const vecenv_request *request, uint32_t env)
{
    const flow *self = &pool->flow;
    if (env >= pool->config.num_envs) {
        return pool_fail(pool, VECENV_E_INVALID, "there is no env %d; the ids run from 0 to %u",
                         (int32_t)env, pool->config.num_envs - 1);
    }
    if (self->row_of[env] != NO_ROW) {
        return pool_fail(pool, VECENV_E_INVALID, "env %u is named more than once", env);
    }
    if (self->is_out[env]) {
        return pool_fail(pool, VECENV_E_INVALID, "env %u is still busy: recv has yet to return it",
                         env);
    }
    return request->op == VECENV_OP_SEND && pool->states[env] == ENV_UNSEEN
               ? pool_needs_reset(pool, env)
               : VECENV_OK;
}

/* Returns how many links the request is for. */
static size_t list_links(vecenv_pool *pool, const vecenv_request *request)
{
    size_t count = 0;
    worker_link *link = pool->links;
    for (size_t row = 0; row < request->env_count; row++) {
        uint32_t env = env_at(request, row);
        if (env - link->first_env >= link->env_count) {
            link = &pool->links[worker_of(env, pool->config.num_workers, pool->config.num_envs)];
        }
        if (!link->is_listed) {
            link->is_listed = true;
            pool->flow.links[count++] = link->index;
        }
    }
    for (size_t i = 0; i < count; i++) {
        pool->links[pool->flow.links[i]].is_listed = false;
    }
    return count;
}

static bool queue_all(vecenv_pool *pool, const vecenv_request *request, size_t link_count)
{
    const flow *self = &pool->flow;
    for (size_t i = 0; i < link_count; i++) {
        if (!command_queue(pool, &pool->links[self->links[i]], request, self->row_of)) {
            while (i-- > 0) {
                command_take_back(&pool->links[self->links[i]]);
            }
            return false;
        }
    }
    return true;
}

static void hand_over(vecenv_pool *pool, const vecenv_request *request, size_t link_count)
{
    flow *self = &pool->flow;
    bool has_seeds = request->op == VECENV_OP_ASYNC_RESET && request->argument_count > 0;
    for (size_t row = 0; row < request->env_count; row++) {
        uint32_t env = env_at(request, row);
        self->is_out[env] = true;
        if (self->has_records) {
            buffer_clear(&pool->histories[env].records);
        }
        if (waits_for_all(pool)) {
            join_line(pool, env);
        }
        if (has_seeds) {
            orders_note_seed(pool, env, request->arguments[request->argument_count > 1 ? row : 0]);
        }
    }
    self->out += (uint32_t)request->env_count;
    pool->recovering &= request->op != VECENV_OP_SEND;
    pool->op = link_count > 0 ? VECENV_OP_SEND : pool->op;
    for (size_t i = 0; i < link_count; i++) {
        command_merge_queued(&pool->links[self->links[i]]);
        start_next(pool, &pool->links[self->links[i]]);
    }
    dispatch_push(pool, self->links, link_count);
}

vecenv_status flow_send(vecenv_pool *pool, const vecenv_request *request)
{
    pool->abandoned &= pool->op == VECENV_OP_SEND;
    flow *self = &pool->flow;
    if (!self->is_out && !make_tables(pool)) {
        return command_too_large(pool);
    }
    vecenv_status status = VECENV_OK;
    size_t checked = 0;
    while (checked < request->env_count &&
           (status = check_env(pool, request, env_at(request, checked))) == VECENV_OK) {
        self->row_of[env_at(request, checked)] = (uint32_t)checked;
        checked++;
    }
    size_t link_count = status == VECENV_OK ? list_links(pool, request) : 0;
    if (!queue_all(pool, request, link_count)) {
        status = command_too_large(pool);
    }
    while (checked-- > 0) {
        self->row_of[env_at(request, checked)] = NO_ROW;
    }
    if (status == VECENV_OK) {
        hand_over(pool, request, link_count);
        result_clear(pool);
    }
    return status;
}

/* Receiving */

static bool has_error(const worker_link *link)
{
    vecenv_bytes in = buffer_bytes(&link->records);
    bool any = false;
    for (record next; record_take(&in, &next);) {
        any |= next.part == VECENV_PART_ERROR;
    }
    return any;
}

static void keep_record(vecenv_pool *pool, uint32_t env, const record *part)
{
    if (part->part == VECENV_PART_OBJECTS) {
        result_keep_objects(pool, env, part->value);
        return;
    }
    vecenv_buffer *kept = &pool->histories[env].records;
    pool->flow.has_records = true;
    record_append(kept, 0, part->part, part->value);
    if (kept->failed) {
        pool_out_of_memory(pool);
    }
}

void flow_take_results(vecenv_pool *pool, worker_link *link)
{
    flow *self = &pool->flow;
    /* An error cuts a command short, so none of its rows can be trusted. */
    if (self->raiser || has_error(link)) {
        self->raiser = self->raiser ? self->raiser : link;
        return;
    }
    vecenv_bytes in = buffer_bytes(&link->records);
    for (record next; record_take(&in, &next);) {
        if (pool->selected[link->first_env + next.env]) {
            keep_record(pool, link->first_env + next.env, &next);
        }
    }
    for (uint32_t env = link->first_env; env < link_end(link); env++) {
        if (pool->selected[env]) {
            pool->good_slots[env] = (uint8_t)link->slot;
            self->ready++;
            if (!waits_for_all(pool)) {
                join_line(pool, env);
            }
        }
    }
    start_next(pool, link);
}

static bool has_failed(const vecenv_pool *pool)
{
    return (pool->op == VECENV_OP_SEND || (pool->op == VECENV_OP_NONE && pool->flow.out > 0)) &&
           (pool->flow.raiser || pool->failed_by);
}

bool flow_is_satisfied(const vecenv_pool *pool)
{
    return pool->op == VECENV_OP_SEND &&
           (pool->flow.ready >= pool->flow.wanted || has_failed(pool));
}

uint32_t flow_replies_needed(const vecenv_pool *pool)
{
    uint32_t most_in_one = (pool->config.num_envs - 1) / pool->config.num_workers + 1;
    uint32_t replies = (pool->flow.wanted - pool->flow.ready - 1) / most_in_one + 1;
    return replies < pool->owing ? replies : pool->owing;
}

void flow_discard(vecenv_pool *pool)
{
    flow *self = &pool->flow;
    for (uint32_t env = 0; env < pool->config.num_envs && self->out > 0; env++) {
        if (self->is_out[env]) {
            pool->states[env] = ENV_UNSEEN;
            self->is_out[env] = false;
            self->out--;
        }
    }
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        buffer_clear(&pool->links[i].queue);
    }
    self->line_size = self->ready = 0;
    self->raiser = NULL;
    result_drop_faults(pool);
    dispatch_discard(pool);
}

vecenv_status flow_take_failure(vecenv_pool *pool)
{
    if (!has_failed(pool)) {
        return VECENV_OK;
    }
    result_clear(pool);
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        if (&pool->links[i] != pool->flow.raiser) {
            buffer_clear(&pool->links[i].records);
        }
    }
    vecenv_status status =
        pool->failed_by ? fault_raise(pool, pool->failed_by) : result_collect(pool);
    flow_discard(pool);
    return status;
}

vecenv_status flow_wait(vecenv_pool *pool, uint32_t wanted, double timeout)
{
    result_clear(pool);
    pool->finished = VECENV_OP_NONE;
    pool->flow.wanted = wanted;
    tally_enter(pool);
    bool is_done = pool->broken || dispatch_collect(pool, timeout);
    tally_leave(pool, is_done);
    pool->abandoned = !is_done;
    if (pool->broken) {
        pool->op = VECENV_OP_NONE;
        return pool_fail(pool, pool->broken, "%s", pool->broken_message);
    }
    vecenv_status status = flow_take_failure(pool);
    if (status == VECENV_OK && pool->owing == 0) {
        pool->op = VECENV_OP_NONE;
        pool->recovering = false;
    }
    return is_done || status != VECENV_OK
               ? status
               : pool_fail(pool, VECENV_PENDING, "the envs are still at work");
}

vecenv_status vecenv_recv_in_place(vecenv_pool *pool, double timeout)
{
    flow *self = &pool->flow;
    vecenv_status status = pool_check_usable(pool);
    if (status != VECENV_OK) {
        return status;
    }
    if (vecenv_pending(pool) != VECENV_OP_NONE && pool->op != VECENV_OP_SEND) {
        return pool_fail(pool, VECENV_E_BUSY, "cannot recv while another request is under way");
    }
    if (self->out == 0) {
        return pool_fail(pool, VECENV_E_NO_REQUEST,
                         "there is nothing to recv; start with async_reset or send");
    }
    uint32_t count = waits_for_all(pool) || self->out < pool->config.batch_size
                         ? self->out
                         : pool->config.batch_size;
    status = flow_wait(pool, count, timeout);
    if (status != VECENV_OK) {
        return status;
    }
    for (uint32_t row = 0; row < count; row++) {
        self->batch[row] = self->line[place_in_line(pool, row)];
        self->is_out[self->batch[row]] = false;
    }
    self->line_start = place_in_line(pool, count);
    self->line_size -= count;
    self->ready -= count;
    self->out -= count;
    result_of_rows(pool, self->batch, count);
    return VECENV_OK;
}

void flow_put_back(vecenv_pool *pool)
{
    flow *self = &pool->flow;
    const vecenv_result *result = &pool->result;
    uint32_t count = (uint32_t)result->count;
    self->line_start = place_in_line(pool, pool->config.num_envs - count);
    for (uint32_t row = 0; row < count; row++) {
        uint32_t env = self->batch[row];
        self->line[place_in_line(pool, row)] = env;
        self->is_out[env] = true;
        pool->histories[env].told_fault = result->fault_ids ? result->fault_ids[row] : 0;
        pool->faults_to_tell += pool->histories[env].told_fault != 0;
    }
    self->line_size += count;
    self->ready += count;
    self->out += count;
    result_clear(pool);
}

void vecenv_gather(const vecenv_pool *pool, size_t leaf, void *out)
{
    slots_gather(pool, leaf, pool->result.env_ids, pool->result.count, out);
}

vecenv_status vecenv_recv(vecenv_pool *pool, double timeout)
{
    vecenv_status status = vecenv_recv_in_place(pool, timeout);
    void **columns = pool->flow.rows.observations;
    for (size_t leaf = 0; status == VECENV_OK && leaf < pool->observation.leaf_count; leaf++) {
        vecenv_gather(pool, leaf, columns[leaf]);
        pool->result.observations = (const void *const *)columns;
    }
    return status;
}
