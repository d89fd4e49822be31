/* Drives a save to its end. A load is a request, and goes through submit.c. */
#include "runtime/learner/dispatch.h"
#include "runtime/learner/first_ready.h"

/* A step or a reset that is done gets its result, which stays for the caller's own wait. Otherwise
 * the latest rows would be those from before it. */
static vecenv_status settle_request(vecenv_pool *pool)
{
    vecenv_op op = pool->context.op;
    if (op == VECENV_OP_NONE || op == VECENV_OP_SEND) {
        vecenv_status status = first_ready_take_failure(pool);
        return status == VECENV_OK && faults_are_due(pool->faults) ? faults_raise_due(pool->faults)
                                                                   : status;
    }
    if (faults_are_due(pool->faults) || op == VECENV_OP_LOAD ||
        (moves_envs(op) && jobs_have_error(pool->jobs))) {
        return fail(&pool->context, VECENV_E_BUSY,
                    "cannot save until the outcome of the request under way has been taken");
    }
    vecenv_status status = moves_envs(op) ? vecenv_wait(pool, 0) : VECENV_OK;
    pool->is_put_back |= moves_envs(op) && status == VECENV_OK;
    return status;
}

static vecenv_status collect(vecenv_pool *pool, double until)
{
    if (!dispatch_collect(pool, until)) {
        return fail(&pool->context, VECENV_PENDING, "the save is still under way");
    }
    return pool->context.broken ? fail_if_broken(&pool->context) : settle_request(pool);
}

vecenv_status vecenv_try_save(vecenv_pool *pool, const uint32_t *env_ids, size_t env_count,
                              vecenv_bytes extra, double timeout, vecenv_buffer *out)
{
    double until = deadline_after(timeout);
    env_count = env_ids ? env_count : pool->context.config.num_envs;
    vecenv_status status = dispatch_check_usable(pool);
    if (status == VECENV_OK) {
        status = parts_check(&pool->state_parts, env_ids, env_count);
    }
    if (status != VECENV_OK) {
        return status;
    }
    status = collect(pool, until);
    if (status == VECENV_OK) {
        saver_begin(pool->saver, env_ids, env_count);
        status = collect(pool, until);
    }
    if (status == VECENV_OK) {
        uint64_t fault_id = saver_failure(pool->saver);
        status = fault_id ? faults_raise(pool->faults, fault_id)
                          : saver_write(pool->saver, env_ids, env_count, extra, out);
    }
    if (status != VECENV_PENDING) {
        saver_end(pool->saver);
    }
    return status;
}

vecenv_status vecenv_save(vecenv_pool *pool, const uint32_t *env_ids, size_t env_count,
                          vecenv_buffer *out)
{
    return vecenv_try_save(pool, env_ids, env_count, (vecenv_bytes){0}, VECENV_FOREVER, out);
}
