/* Checks a request, and encodes each worker's share of it. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "runtime/pool.h"

static const char *op_name(vecenv_op op)
{
    static const char *const names[] = {"start", "reset", "step", "call", "set_attr", "shutdown"};
    return names[(unsigned)op <= VECENV_OP_SHUTDOWN ? op : 0];
}

static size_t row_bytes(const vecenv_value *column)
{
    size_t size = vecenv_dtype_size(column->dtype);
    for (uint32_t axis = 1; axis < column->ndim; axis++) {
        size *= column->shape[axis];
    }
    return size;
}

static vecenv_status check_actions(vecenv_pool *pool, const vecenv_request *request)
{
    if (request->mask) {
        return pool_fail(pool, VECENV_E_INVALID, "a step takes no mask");
    }
    if (!pool->is_native && request->action_count == 0 && request->argument_count > 0) {
        return VECENV_OK;
    }
    if (request->action_count != pool->action.leaf_count || pool->action.object_count > 0 ||
        (request->action_count > 0 && !request->actions) || request->argument_count > 0) {
        return pool_fail(pool, VECENV_E_INVALID, "a step needs %zu action columns, but got %zu",
                         pool->action.leaf_count, request->actions ? request->action_count : 0);
    }
    for (size_t i = 0; i < request->action_count; i++) {
        const vecenv_value *column = &request->actions[i];
        const vecenv_leaf *leaf = &pool->action.leaves[i];
        if (column->type != VECENV_ARRAY || !column->data || column->ndim == 0 ||
            column->ndim > VECENV_MAX_DIMS || vecenv_dtype_size(column->dtype) == 0) {
            return pool_fail(pool, VECENV_E_INVALID, "action column %zu is not an array", i);
        }
        if (column->shape[0] != pool->config.num_envs) {
            return pool_fail(pool, VECENV_E_INVALID, "got %u actions for %u envs", column->shape[0],
                             pool->config.num_envs);
        }
        if (pool->is_native &&
            (column->dtype != leaf->dtype || row_bytes(column) != leaf->row_size)) {
            return pool_fail(pool, VECENV_E_INVALID,
                             "action column %zu does not have its leaf's dtype and shape", i);
        }
    }
    return VECENV_OK;
}

static bool is_value_or_empty(vecenv_bytes bytes)
{
    return bytes.size == 0 || is_one_value(bytes);
}

static vecenv_status check_arguments(vecenv_pool *pool, const vecenv_request *request)
{
    size_t count = request->argument_count;
    if ((count > 1 && count != pool->config.num_envs) || (count > 0 && !request->arguments)) {
        return pool_fail(pool, VECENV_E_INVALID, "got %zu values for %u envs",
                         request->arguments ? count : 0, pool->config.num_envs);
    }
    for (size_t i = 0; i < count; i++) {
        if (!is_value_or_empty(request->arguments[i])) {
            return pool_fail(pool, VECENV_E_INVALID, "argument %zu is not one encoded value", i);
        }
    }
    if (!is_value_or_empty(request->options)) {
        return pool_fail(pool, VECENV_E_INVALID, "the options are not one encoded value");
    }
    if (request->op == VECENV_OP_STEP) {
        return check_actions(pool, request);
    }
    if (request->action_count > 0) {
        return pool_fail(pool, VECENV_E_INVALID, "only a step takes actions");
    }
    if (request->op != VECENV_OP_RESET && !request->name) {
        return pool_fail(pool, VECENV_E_INVALID, "%s needs a name", op_name(request->op));
    }
    return VECENV_OK;
}

static uint64_t fault_blocking_call(vecenv_pool *pool, const uint8_t *mask)
{
    uint64_t first = 0;
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        uint64_t fault = recovery_blocks_call(pool, &pool->links[i], mask);
        first = first ? first : fault;
    }
    return first;
}

static vecenv_status check_state(vecenv_pool *pool, const vecenv_request *request)
{
    if (pool->op == VECENV_OP_NONE && request->op == VECENV_OP_CALL && !pool->failed_by) {
        pool->failed_by = fault_blocking_call(pool, request->mask);
    }
    if (pool->op == VECENV_OP_NONE && pool->failed_by) {
        return fault_raise(pool, pool->failed_by);
    }
    if (pool->op != VECENV_OP_NONE && !(pool->abandoned && request->op == VECENV_OP_RESET)) {
        return pool_fail(pool, VECENV_E_BUSY, "cannot %s while a %s is under way",
                         op_name(request->op), op_name(pool->op));
    }
    const uint8_t *unseen = request->op == VECENV_OP_STEP
                                ? memchr(pool->states, ENV_UNSEEN, pool->config.num_envs)
                                : NULL;
    if (unseen) {
        return pool_fail(pool, VECENV_E_RESET_NEEDED,
                         "env %td needs a reset before it steps again: a request failed or was "
                         "discarded, and its results were never delivered",
                         unseen - pool->states);
    }
    return VECENV_OK;
}

static bool encode(vecenv_pool *pool, worker_link *link, const vecenv_request *request)
{
    bool is_step = request->op == VECENV_OP_STEP;
    command_head head = {
        .slot = target_slot(pool),
        .action_count = (uint32_t)request->action_count,
        .has_arguments = request->argument_count > 0 || request->op >= VECENV_OP_CALL,
        .reset_finished = is_step && pool->config.autoreset == VECENV_AUTORESET_SAME_STEP,
        .wants_checkpoints = journal_is_filling(pool, &link->journal),
    };
    vecenv_buffer *out = &link->command;
    buffer_clear(out);
    buffer_append(out, &head, sizeof head);
    buffer_extend(out, link->env_count);
    write_name(out, request->name ? request->name : "");
    write_encoded(out, request->options);
    for (size_t i = 0; i < request->action_count; i++) {
        vecenv_value rows = request->actions[i];
        rows.data = (const uint8_t *)rows.data + link->first_env * row_bytes(&rows);
        rows.shape[0] = link->env_count;
        vecenv_write(out, &rows);
    }
    for (uint32_t i = 0; head.has_arguments && i < link->env_count; i++) {
        uint32_t env = link->first_env + i;
        if (request->argument_count > 0 && (!request->mask || request->mask[env])) {
            write_encoded(out, request->arguments[request->argument_count > 1 ? env : 0]);
        } else {
            write_none(out);
        }
    }
    return !out->failed;
}

static vecenv_status begin(vecenv_pool *pool, const vecenv_request *request)
{
    if (pool->op != VECENV_OP_NONE) {
        dispatch_discard(pool);
    }
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        if (!encode(pool, &pool->links[i], request)) {
            return pool_fail(pool, VECENV_E_NO_MEMORY,
                             "the request was not sent: it does not fit in memory, or holds an "
                             "array of 4 GiB or more");
        }
    }
    memset(pool->selected, 1, pool->config.num_envs);
    for (uint32_t env = 0; request->mask && env < pool->config.num_envs; env++) {
        pool->selected[env] = request->mask[env] != 0;
    }
    if (request->op == VECENV_OP_RESET) {
        orders_note_seeds(pool, request);
    }
    dispatch_begin(pool, request->op);
    return VECENV_OK;
}

vecenv_status vecenv_submit(vecenv_pool *pool, const vecenv_request *request)
{
    vecenv_request known;
    if (!request || !copy_sized(&known, sizeof known, request) || known.op < VECENV_OP_RESET ||
        known.op > VECENV_OP_SHUTDOWN) {
        return pool_fail(pool, VECENV_E_INVALID,
                         "the request's size or op is not one that libvecenv %s knows",
                         VECENV_VERSION);
    }
    if (pool->owner != getpid()) {
        return pool_fail(pool, VECENV_E_CLOSED,
                         "the pool belongs to process %d; a forked child cannot use it",
                         (int)pool->owner);
    }
    if (known.op == VECENV_OP_SHUTDOWN) {
        if (isnan(known.grace)) {
            return pool_fail(pool, VECENV_E_INVALID, "the grace must be a number of seconds");
        }
        shutdown_begin(pool, known.grace);
        pool_break(pool, pool_fail(pool, VECENV_E_CLOSED, "the pool is closed"));
        return VECENV_OK;
    }
    dispatch_notices(pool, false);
    if (pool->broken) {
        return pool_fail(pool, pool->broken, "%s", pool->broken_message);
    }
    vecenv_status status = check_arguments(pool, &known);
    if (status == VECENV_OK) {
        status = check_state(pool, &known);
    }
    return status == VECENV_OK ? begin(pool, &known) : status;
}

static vecenv_status submit_and_wait(vecenv_pool *pool, const vecenv_request *request)
{
    vecenv_status status = vecenv_submit(pool, request);
    return status == VECENV_OK ? vecenv_wait(pool, VECENV_FOREVER) : status;
}

vecenv_status vecenv_reset(vecenv_pool *pool, int64_t seed)
{
    vecenv_request request = {.size = sizeof request, .op = VECENV_OP_RESET};
    uint32_t count = pool->config.num_envs;
    if (seed == VECENV_NO_SEED || pool->broken) {
        return submit_and_wait(pool, &request);
    }
    if (seed < 0 || seed > INT64_MAX - count) {
        return pool_fail(pool, VECENV_E_INVALID, "the seeds must be from 0 to 2^63 - 1");
    }
    vecenv_buffer encoded = {0};
    for (uint32_t env = 0; env < count; env++) {
        write_integer(&encoded, seed + env);
    }
    vecenv_bytes *seeds = encoded.failed || count == 0 ? NULL : calloc(count, sizeof *seeds);
    vecenv_bytes rest = buffer_bytes(&encoded);
    for (uint32_t env = 0; seeds && env < count; env++) {
        vecenv_take(&rest, &seeds[env]);
    }
    request.arguments = seeds;
    request.argument_count = count;
    vecenv_status status = seeds ? submit_and_wait(pool, &request)
                                 : pool_fail(pool, VECENV_E_NO_MEMORY, "no memory for the seeds");
    free(seeds);
    vecenv_buffer_free(&encoded);
    return status;
}

vecenv_status vecenv_step(vecenv_pool *pool, const void *actions)
{
    vecenv_value column = {.type = VECENV_ARRAY, .data = actions, .shape = {pool->config.num_envs}};
    const vecenv_leaf *leaf = vecenv_action_leaf(pool, 0);
    if (leaf) {
        column.dtype = leaf->dtype;
        column.ndim = leaf->ndim + 1;
        memcpy(column.shape + 1, leaf->shape, leaf->ndim * sizeof leaf->shape[0]);
    }
    vecenv_request request = {
        .size = sizeof request, .op = VECENV_OP_STEP, .actions = &column, .action_count = 1};
    return submit_and_wait(pool, &request);
}
