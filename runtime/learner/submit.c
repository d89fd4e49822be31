/* Checks a request, and sets it going. */
#include <math.h>
#include <stdlib.h>

#include "runtime/learner/pool.h"

static const char *op_name(vecenv_op op)
{
    static const char *const names[] = {"start",    "reset", "step", "call", "set_attr",
                                        "shutdown", "start", "send", "reset"};
    return names[op];
}

static bool is_first_ready(vecenv_op op)
{
    return op == VECENV_OP_SEND || op == VECENV_OP_ASYNC_RESET;
}

static bool is_reset(vecenv_op op)
{
    return op == VECENV_OP_RESET || op == VECENV_OP_ASYNC_RESET;
}

static vecenv_status check_actions(vecenv_pool *pool, const vecenv_request *request)
{
    if (request->action_count == 0 &&
        (request->env_count == 0 || (!pool->is_native && request->argument_count > 0))) {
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
        if (column->shape[0] != request->env_count) {
            return pool_fail(pool, VECENV_E_INVALID, "got %u actions for %zu envs",
                             column->shape[0], request->env_count);
        }
        if (pool->is_native &&
            (column->dtype != leaf->dtype || array_row_size(column) != leaf->row_size)) {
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
    if (request->mask && (is_first_ready(request->op) || request->op == VECENV_OP_STEP)) {
        return pool_fail(pool, VECENV_E_INVALID,
                         "a step takes no mask; a send and an async reset take env_ids");
    }
    if (request->env_ids && !is_first_ready(request->op)) {
        return pool_fail(pool, VECENV_E_INVALID, "only a send and an async reset take env_ids");
    }
    if ((count > 1 && count != request->env_count) || (count > 0 && !request->arguments)) {
        return pool_fail(pool, VECENV_E_INVALID, "got %zu values for %zu envs",
                         request->arguments ? count : 0, request->env_count);
    }
    for (size_t i = 0; i < count; i++) {
        if (!is_value_or_empty(request->arguments[i])) {
            return pool_fail(pool, VECENV_E_INVALID, "argument %zu is not one encoded value", i);
        }
    }
    if (!is_value_or_empty(request->options)) {
        return pool_fail(pool, VECENV_E_INVALID, "the options are not one encoded value");
    }
    if (request->op == VECENV_OP_STEP || request->op == VECENV_OP_SEND) {
        return check_actions(pool, request);
    }
    if (request->action_count > 0) {
        return pool_fail(pool, VECENV_E_INVALID, "only a step takes actions");
    }
    if (!is_reset(request->op) && !request->name) {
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

/* A reset that leaves some envs alone must not cost them their results. */
static bool discards_flow(const vecenv_request *request)
{
    return is_reset(request->op) && !request->mask && !request->env_ids;
}

static vecenv_status check_flow(vecenv_pool *pool, const vecenv_request *request)
{
    vecenv_status status =
        discards_flow(request) && !pool->failed_by ? VECENV_OK : flow_take_failure(pool);
    if (status == VECENV_OK && pool->flow.out > 0 && !discards_flow(request) &&
        (request->op == VECENV_OP_STEP || request->op == VECENV_OP_RESET)) {
        return pool_fail(pool, VECENV_E_BUSY,
                         "cannot %s while recv has yet to return %u of the envs",
                         op_name(request->op), pool->flow.out);
    }
    return status;
}

static bool may_begin(const vecenv_pool *pool, const vecenv_request *request)
{
    if (pool->op == VECENV_OP_SEND) {
        return is_first_ready(request->op) || discards_flow(request);
    }
    return vecenv_pending(pool) == VECENV_OP_NONE ||
           (pool->abandoned && (request->op == VECENV_OP_RESET || discards_flow(request)));
}

static vecenv_status check_state(vecenv_pool *pool, const vecenv_request *request)
{
    vecenv_status status = check_flow(pool, request);
    if (status != VECENV_OK) {
        return status;
    }
    if (vecenv_pending(pool) == VECENV_OP_NONE && request->op == VECENV_OP_CALL &&
        !pool->failed_by) {
        pool->failed_by = fault_blocking_call(pool, request->mask);
    }
    if (pool->op == VECENV_OP_NONE && pool->failed_by && may_begin(pool, request)) {
        return fault_raise(pool, pool->failed_by);
    }
    if (!may_begin(pool, request)) {
        return pool_fail(pool, VECENV_E_BUSY, "cannot %s while a %s is under way",
                         op_name(request->op), op_name(vecenv_pending(pool)));
    }
    const uint8_t *unseen = request->op == VECENV_OP_STEP
                                ? memchr(pool->states, ENV_UNSEEN, pool->config.num_envs)
                                : NULL;
    return unseen ? pool_needs_reset(pool, (uint32_t)(unseen - pool->states)) : VECENV_OK;
}

static vecenv_status begin_for_all(vecenv_pool *pool, const vecenv_request *request)
{
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        worker_link *link = &pool->links[i];
        buffer_clear(&link->command);
        command_encode(pool, link, request, NULL, &link->command);
        if (link->command.failed) {
            return command_too_large(pool);
        }
    }
    memset(pool->selected, 1, pool->config.num_envs);
    for (uint32_t env = 0; request->mask && env < pool->config.num_envs; env++) {
        pool->selected[env] = request->mask[env] != 0;
    }
    bool has_seeds = request->op == VECENV_OP_RESET && request->argument_count > 0;
    for (uint32_t env = 0; has_seeds && env < pool->config.num_envs; env++) {
        if (pool->selected[env]) {
            orders_note_seed(pool, env, request->arguments[request->argument_count > 1 ? env : 0]);
        }
    }
    dispatch_begin(pool, request->op);
    return VECENV_OK;
}

static vecenv_status begin(vecenv_pool *pool, const vecenv_request *request)
{
    if (pool->is_put_back) {
        vecenv_forfeit(pool);
    }
    pool->finished = VECENV_OP_NONE;
    if (pool->flow.out > 0 && discards_flow(request)) {
        flow_discard(pool);
    } else if (pool->op != VECENV_OP_NONE && pool->op != VECENV_OP_SEND) {
        dispatch_discard(pool);
    }
    return (is_first_ready(request->op) ? flow_send : begin_for_all)(pool, request);
}

static vecenv_status shut_down(vecenv_pool *pool, double grace)
{
    if (isnan(grace)) {
        return pool_fail(pool, VECENV_E_INVALID, "the grace must be a number of seconds");
    }
    shutdown_begin(pool, grace);
    pool_break(pool, pool_fail(pool, VECENV_E_CLOSED, "the pool is closed"));
    return VECENV_OK;
}

vecenv_status vecenv_submit(vecenv_pool *pool, const vecenv_request *request)
{
    vecenv_request known;
    if (!request || !copy_sized(&known, sizeof known, sizeof known, request) ||
        known.op < VECENV_OP_RESET || known.op == VECENV_OP_START ||
        known.op > VECENV_OP_ASYNC_RESET) {
        return pool_fail(pool, VECENV_E_INVALID,
                         "the request's size or op is not one that libvecenv %s knows",
                         VECENV_VERSION);
    }
    if (known.op == VECENV_OP_SHUTDOWN && pool_is_ours(pool)) {
        return shut_down(pool, known.grace);
    }
    known.env_count = known.env_ids ? known.env_count : pool->config.num_envs;
    vecenv_status status = pool_check_usable(pool);
    if (status == VECENV_OK) {
        status = check_arguments(pool, &known);
    }
    if (status == VECENV_OK && pool->is_remote) {
        status = remote_check_request(pool, &known);
    }
    if (status == VECENV_OK) {
        status = check_state(pool, &known);
    }
    if (status == VECENV_OK) {
        tally_enter(pool);
        status = begin(pool, &known);
        tally_leave(pool, false);
    }
    return status;
}

static vecenv_status submit_reset(vecenv_pool *pool, vecenv_op op, int64_t seed)
{
    vecenv_request request = {.size = sizeof request, .op = op};
    uint32_t count = pool->config.num_envs;
    if (seed == VECENV_NO_SEED || pool->broken) {
        return vecenv_submit(pool, &request);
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
    vecenv_status status = seeds ? vecenv_submit(pool, &request)
                                 : pool_fail(pool, VECENV_E_NO_MEMORY, "no memory for the seeds");
    free(seeds);
    vecenv_buffer_free(&encoded);
    return status;
}

static vecenv_status submit_step(vecenv_pool *pool, vecenv_op op, const void *actions,
                                 const uint32_t *env_ids, size_t env_count)
{
    vecenv_value column = {.type = VECENV_ARRAY, .data = actions, .shape = {(uint32_t)env_count}};
    const vecenv_leaf *leaf = vecenv_action_leaf(pool, 0);
    if (leaf) {
        column.dtype = leaf->dtype;
        column.ndim = leaf->ndim + 1;
        memcpy(column.shape + 1, leaf->shape, leaf->ndim * sizeof leaf->shape[0]);
    }
    vecenv_request request = {.size = sizeof request,
                              .op = op,
                              .actions = &column,
                              .action_count = 1,
                              .env_ids = env_ids,
                              .env_count = env_count};
    return vecenv_submit(pool, &request);
}

static vecenv_status then_wait(vecenv_pool *pool, vecenv_status submitted)
{
    return submitted == VECENV_OK ? vecenv_wait(pool, VECENV_FOREVER) : submitted;
}

vecenv_status vecenv_reset(vecenv_pool *pool, int64_t seed)
{
    return then_wait(pool, submit_reset(pool, VECENV_OP_RESET, seed));
}

vecenv_status vecenv_step(vecenv_pool *pool, const void *actions)
{
    return then_wait(pool, submit_step(pool, VECENV_OP_STEP, actions, NULL, pool->config.num_envs));
}

vecenv_status vecenv_async_reset(vecenv_pool *pool, int64_t seed)
{
    return submit_reset(pool, VECENV_OP_ASYNC_RESET, seed);
}

vecenv_status vecenv_send(vecenv_pool *pool, const void *actions, const uint32_t *env_ids,
                          size_t env_count)
{
    if (env_count == 0) {
        return pool_check_usable(pool);
    }
    return submit_step(pool, VECENV_OP_SEND, actions, env_ids, env_count);
}
