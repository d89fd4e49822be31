/* Checks a request, and sets it going. */
#include <math.h>
#include <stdlib.h>

#include "runtime/learner/dispatch.h"
#include "runtime/learner/first_ready.h"
#include "runtime/learner/lifecycle.h"
#include "runtime/learner/remote.h"
#include "runtime/protocol/replay_log.h"

static const char *op_name(vecenv_op op)
{
    static const char *const names[] = {"start",    "reset", "step", "call",  "set_attr",
                                        "shutdown", "start", "send", "reset", "load"};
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
    const space *action = slots_action(pool->slots);
    if (request->action_count == 0 &&
        (request->env_count == 0 || (!pool->context.is_native && request->argument_count > 0))) {
        return VECENV_OK;
    }
    if (request->action_count != action->leaf_count || action->object_count > 0 ||
        (request->action_count > 0 && !request->actions) || request->argument_count > 0) {
        return fail(&pool->context, VECENV_E_INVALID,
                    "a step needs %zu action columns, but got %zu", action->leaf_count,
                    request->actions ? request->action_count : 0);
    }
    for (size_t i = 0; i < request->action_count; i++) {
        const vecenv_value *column = &request->actions[i];
        const vecenv_leaf *leaf = &action->leaves[i];
        if (column->type != VECENV_ARRAY || !column->data || column->ndim == 0 ||
            column->ndim > VECENV_MAX_DIMS || vecenv_dtype_size(column->dtype) == 0) {
            return fail(&pool->context, VECENV_E_INVALID, "action column %zu is not an array", i);
        }
        if (column->shape[0] != request->env_count) {
            return fail(&pool->context, VECENV_E_INVALID, "got %u actions for %zu envs",
                        column->shape[0], request->env_count);
        }
        if (pool->context.is_native &&
            (column->dtype != leaf->dtype || array_row_size(column) != leaf->row_size)) {
            return fail(&pool->context, VECENV_E_INVALID,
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
        return fail(&pool->context, VECENV_E_INVALID,
                    "a step takes no mask; a send and an async reset take env_ids");
    }
    if (request->env_ids && !is_first_ready(request->op)) {
        return fail(&pool->context, VECENV_E_INVALID,
                    "only a send, an async reset and a load take env_ids");
    }
    if ((count > 1 && count != request->env_count) || (count > 0 && !request->arguments)) {
        return fail(&pool->context, VECENV_E_INVALID, "got %zu values for %zu envs",
                    request->arguments ? count : 0, request->env_count);
    }
    for (size_t i = 0; i < count; i++) {
        if (!is_value_or_empty(request->arguments[i])) {
            return fail(&pool->context, VECENV_E_INVALID, "argument %zu is not one encoded value",
                        i);
        }
    }
    if (!is_value_or_empty(request->options)) {
        return fail(&pool->context, VECENV_E_INVALID, "the options are not one encoded value");
    }
    if (request->op == VECENV_OP_STEP || request->op == VECENV_OP_SEND) {
        return check_actions(pool, request);
    }
    if (request->action_count > 0) {
        return fail(&pool->context, VECENV_E_INVALID, "only a step takes actions");
    }
    if (!restarts_envs(request->op) && !request->name) {
        return fail(&pool->context, VECENV_E_INVALID, "%s needs a name", op_name(request->op));
    }
    return VECENV_OK;
}

/* A reset that leaves some envs alone must not cost them their results. */
static bool resets_all(const vecenv_request *request)
{
    return restarts_envs(request->op) && !request->mask && !request->env_ids;
}

static vecenv_status check_envs_out(vecenv_pool *pool, const vecenv_request *request)
{
    vecenv_status status = resets_all(request) && !faults_are_due(pool->faults)
                               ? VECENV_OK
                               : first_ready_take_failure(pool);
    uint32_t out = ready_queue_out(pool->ready);
    if (status == VECENV_OK && out > 0 && !resets_all(request) && moves_envs(request->op)) {
        return fail(&pool->context, VECENV_E_BUSY,
                    "cannot %s while recv has yet to return %u of the envs", op_name(request->op),
                    out);
    }
    return status;
}

static bool may_begin(const vecenv_pool *pool, const vecenv_request *request)
{
    if (pool->context.op == VECENV_OP_SEND) {
        return is_first_ready(request->op) || resets_all(request);
    }
    return vecenv_pending(pool) == VECENV_OP_NONE ||
           (pool->is_abandoned && pool->context.op != VECENV_OP_START &&
            (request->op == VECENV_OP_RESET || resets_all(request)));
}

static vecenv_status check_state(vecenv_pool *pool, const vecenv_request *request)
{
    const vecenv_config *config = &pool->context.config;
    vecenv_status status = pool->has_workers ? check_envs_out(pool, request) : VECENV_OK;
    if (status != VECENV_OK) {
        return status;
    }
    if (!may_begin(pool, request)) {
        return fail(&pool->context, VECENV_E_BUSY, "cannot %s while a %s is under way",
                    op_name(request->op), op_name(vecenv_pending(pool)));
    }
    if (request->op == VECENV_OP_CALL && !faults_are_due(pool->faults)) {
        for (uint32_t i = 0; i < config->num_workers; i++) {
            recovery_check_call(pool->recoveries[i], request->mask);
        }
    }
    if (pool->context.op == VECENV_OP_NONE && faults_are_due(pool->faults)) {
        return faults_raise_due(pool->faults);
    }
    return request->op == VECENV_OP_STEP
               ? episodes_check_steppable(pool->episodes, 0, config->num_envs)
               : VECENV_OK;
}

static void keep_seeds(vecenv_pool *pool, const vecenv_request *request)
{
    const vecenv_config *config = &pool->context.config;
    for (size_t row = 0; row < request->env_count; row++) {
        uint32_t env = request->env_ids ? request->env_ids[row] : (uint32_t)row;
        if (!request->mask || request->mask[env]) {
            const recovery *own =
                pool->recoveries[worker_of(env, config->num_workers, config->num_envs)];
            vecenv_bytes argument = request->arguments[request->argument_count > 1 ? row : 0];
            journal_add_seed(recovery_journal(own), env,
                             split_reset_argument(argument, &(vecenv_bytes){0}));
        }
    }
}

/* Takes over `*load` if it succeeds. */
static vecenv_status begin(vecenv_pool *pool, const vecenv_request *request, loader **load)
{
    saver_end(pool->saver);
    if (request->op != VECENV_OP_STEP && !resets_all(request)) {
        result_keep_latest(pool->result);
    }
    if (pool->is_put_back) {
        vecenv_forfeit(pool);
    }
    pool->finished = VECENV_OP_NONE;
    if (ready_queue_out(pool->ready) > 0 && resets_all(request)) {
        dispatch_discard_ready(pool);
    } else if (pool->context.op != VECENV_OP_NONE && pool->context.op != VECENV_OP_SEND) {
        dispatch_discard(pool);
    }
    vecenv_status status = is_first_ready(request->op) ? first_ready_send(pool, request)
                                                       : jobs_encode(pool->jobs, request);
    if (status == VECENV_OK && is_reset(request->op) && request->argument_count > 0) {
        keep_seeds(pool, request);
    }
    if (status == VECENV_OK && *load) {
        loader_free(pool->loader);
        pool->loader = *load;
        *load = NULL;
    }
    if (status == VECENV_OK && !is_first_ready(request->op)) {
        dispatch_begin(pool, request->op);
    }
    return status;
}

static vecenv_status shut_down(vecenv_pool *pool, double grace)
{
    if (isnan(grace)) {
        return fail(&pool->context, VECENV_E_INVALID, "the grace must be a number of seconds");
    }
    shutdown_begin(pool, grace);
    break_pool(&pool->context, fail(&pool->context, VECENV_E_CLOSED, "the pool is closed"));
    return VECENV_OK;
}

static vecenv_status prepare_load(vecenv_pool *pool, vecenv_request *request, loader **load)
{
    if (request->mask) {
        return fail(&pool->context, VECENV_E_INVALID, "a load takes env_ids, and no mask");
    }
    vecenv_status status = parts_check(&pool->state_parts, request->env_ids, request->env_count);
    return status == VECENV_OK ? loader_new(&pool->state_parts, request, load) : status;
}

vecenv_status vecenv_submit(vecenv_pool *pool, const vecenv_request *request)
{
    vecenv_request known = {0};
    if (!request || !copy_sized(&known, sizeof known, offsetof(vecenv_request, state), request) ||
        known.op < VECENV_OP_RESET || known.op == VECENV_OP_START || known.op > VECENV_OP_LOAD) {
        return fail(&pool->context, VECENV_E_INVALID,
                    "the request's size or op is not one that libvecenv %s knows", VECENV_VERSION);
    }
    if (known.op == VECENV_OP_SHUTDOWN && is_owner(&pool->context)) {
        return shut_down(pool, known.grace);
    }
    known.env_count = known.env_ids ? known.env_count : pool->context.config.num_envs;
    vecenv_status status = dispatch_check_usable(pool);
    loader *load = NULL;
    if (status == VECENV_OK && known.op == VECENV_OP_LOAD) {
        status = prepare_load(pool, &known, &load);
    }
    if (status == VECENV_OK) {
        status = check_arguments(pool, &known);
    }
    if (status == VECENV_OK && pool->context.is_remote) {
        status = remote_check_request(pool, &known);
    }
    if (status == VECENV_OK) {
        status = check_state(pool, &known);
    }
    if (status == VECENV_OK) {
        timing_enter(pool->timing);
        status = begin(pool, &known, &load);
        timing_leave(pool->timing, false);
    }
    loader_free(load);
    return status;
}

static vecenv_status submit_reset(vecenv_pool *pool, vecenv_op op, int64_t seed)
{
    vecenv_request request = {.size = sizeof request, .op = op};
    uint32_t count = pool->context.config.num_envs;
    if (seed == VECENV_NO_SEED || pool->context.broken) {
        return vecenv_submit(pool, &request);
    }
    if (seed < 0 || seed > INT64_MAX - count) {
        return fail(&pool->context, VECENV_E_INVALID, "the seeds must be from 0 to 2^63 - 1");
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
    vecenv_status status =
        seeds ? vecenv_submit(pool, &request)
              : fail(&pool->context, VECENV_E_NO_MEMORY, "no memory for the seeds");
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
    return then_wait(
        pool, submit_step(pool, VECENV_OP_STEP, actions, NULL, pool->context.config.num_envs));
}

vecenv_status vecenv_load(vecenv_pool *pool, vecenv_bytes state, const uint32_t *env_ids,
                          size_t env_count)
{
    vecenv_request request = {.size = sizeof request,
                              .op = VECENV_OP_LOAD,
                              .env_ids = env_ids,
                              .env_count = env_count,
                              .state = state};
    return then_wait(pool, vecenv_submit(pool, &request));
}

vecenv_status vecenv_async_reset(vecenv_pool *pool, int64_t seed)
{
    return submit_reset(pool, VECENV_OP_ASYNC_RESET, seed);
}

vecenv_status vecenv_send(vecenv_pool *pool, const void *actions, const uint32_t *env_ids,
                          size_t env_count)
{
    if (env_count == 0) {
        return dispatch_check_usable(pool);
    }
    return submit_step(pool, VECENV_OP_SEND, actions, env_ids, env_count);
}
