/* Waits for a request, and turns what came back into its result. */
#include "runtime/learner/dispatch.h"
#include "runtime/learner/first_ready.h"
#include "runtime/learner/lifecycle.h"
#include "runtime/learner/recovery/replacement.h"
#include "runtime/learner/remote.h"

/* A start has two rounds: the workers describe their envs, and then they are given the slots. */
static bool collect_start(vecenv_pool *pool, double until)
{
    pool_context *context = &pool->context;
    if (!pool->has_workers && !remote_await_workers(pool, until)) {
        return false;
    }
    if (!context->broken && !dispatch_collect(pool, until)) {
        return false;
    }
    if (context->broken || slots_memory(pool->slots).base) {
        return true;
    }
    result_collect(pool->result);
    const vecenv_bytes *descriptions = pool->shown.values;
    vecenv_status status =
        slots_lay_out(pool->slots, descriptions ? descriptions[0] : (vecenv_bytes){0});
    if (status == VECENV_OK && !parts_take_descriptions(&pool->state_parts, descriptions)) {
        status = break_out_of_memory(context);
    }
    if (status != VECENV_OK) {
        break_pool(context, status);
        return true;
    }
    for (uint32_t i = 0; i < context->config.num_workers; i++) {
        job_start(jobs_at(pool->jobs, i), VECENV_OP_START, 0);
        replacement_configure(pool->recoveries[i]);
    }
    return dispatch_collect(pool, until);
}

static vecenv_status conclude(vecenv_pool *pool)
{
    pool_context *context = &pool->context;
    vecenv_status status = result_collect(pool->result);
    if (faults_are_due(pool->faults)) {
        status = faults_raise_due(pool->faults);
        if (context->config.on_fault != VECENV_FAULT_RESTART && ready_queue_out(pool->ready) > 0) {
            dispatch_discard_ready(pool);
        }
    }
    if (context->op == VECENV_OP_LOAD && status == VECENV_OK) {
        status = loader_deliver(pool->loader);
    } else if (moves_envs(context->op) && status == VECENV_OK) {
        result_commit_batch(pool->result);
    }
    if (restarts_envs(context->op) && status == VECENV_OK) {
        faults_end_wait(pool->faults);
    }
    if (moves_envs(context->op) && status != VECENV_OK) {
        dispatch_forfeit(pool);
    } else if (context->op == VECENV_OP_START) {
        link_tell_supervisor(links_at(pool->links, 0), (notice){.kind = NOTICE_STARTED});
    }
    if (mailbox_out_of_memory(supervisor_mailbox(pool->supervisor))) {
        break_out_of_memory(context);
    }
    return status;
}

static vecenv_status wait_in_lock_step(vecenv_pool *pool, double timeout)
{
    pool_context *context = &pool->context;
    bool is_start = context->op == VECENV_OP_START;
    timing_enter(pool->timing);
    if (!context->broken &&
        !(is_start ? collect_start : dispatch_collect)(pool, deadline_after(timeout))) {
        timing_leave(pool->timing, false);
        pool->is_abandoned = true;
        return fail(context, VECENV_PENDING, "the request is still under way");
    }
    vecenv_status status = context->broken ? context->broken : conclude(pool);
    timing_leave(pool->timing, true);
    if (is_start && context->broken) {
        shutdown_begin(pool, 0);
        shutdown_wait(pool, VECENV_FOREVER);
    } else if (!is_start && status == VECENV_OK && !context->broken) {
        pool->finished = context->op;
    }
    context->op = VECENV_OP_NONE;
    return context->broken ? fail_if_broken(context) : status;
}

vecenv_status vecenv_wait(vecenv_pool *pool, double timeout)
{
    pool_context *context = &pool->context;
    if (!is_owner(context)) {
        return fail(context, VECENV_E_CLOSED, "a forked child cannot use its parent's pool");
    }
    if (pool->is_put_back) {
        pool->is_put_back = false;
        return VECENV_OK;
    }
    switch (context->op) {
    case VECENV_OP_NONE:
        return context->broken ? fail_if_broken(context)
                               : fail(context, VECENV_E_NO_REQUEST, "no request is under way");
    case VECENV_OP_SHUTDOWN:
        return shutdown_wait(pool, timeout);
    case VECENV_OP_SEND:
        return first_ready_wait(pool, UINT32_MAX, timeout);
    default:
        return wait_in_lock_step(pool, timeout);
    }
}

vecenv_status vecenv_open(const vecenv_config *config, vecenv_pool **pool)
{
    vecenv_status status = vecenv_create(config, pool);
    if (status == VECENV_OK && !config->env && !config->servers) {
        pool_context *context = &(*pool)->context;
        status = break_pool(context, fail(context, VECENV_E_INVALID, "the config names no env"));
    }
    if (status == VECENV_OK) {
        status = vecenv_launch_native(*pool, config->worker_program, NULL);
    }
    return status == VECENV_OK ? vecenv_wait(*pool, VECENV_FOREVER) : status;
}

void vecenv_abandon(vecenv_pool *pool)
{
    pool->is_abandoned = true;
    if (pool->shown.env_ids) {
        ready_queue_put_back(pool->ready, (uint32_t)pool->shown.count);
    } else {
        pool->is_put_back = pool->finished != VECENV_OP_NONE;
    }
}

void vecenv_forfeit(vecenv_pool *pool)
{
    if (moves_envs(pool->finished)) {
        dispatch_forfeit(pool);
    }
    pool->finished = VECENV_OP_NONE;
    pool->is_put_back = false;
}
