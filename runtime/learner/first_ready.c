#include "runtime/learner/first_ready.h"

#include "runtime/learner/dispatch.h"

vecenv_status first_ready_send(vecenv_pool *pool, const vecenv_request *request)
{
    const uint32_t *workers;
    size_t count;
    pool->is_abandoned &= pool->context.op == VECENV_OP_SEND;
    vecenv_status status = ready_queue_send(pool->ready, request, &workers, &count);
    if (status != VECENV_OK) {
        return status;
    }
    if (request->op == VECENV_OP_SEND) {
        faults_end_wait(pool->faults);
    }
    pool->context.op = count > 0 ? VECENV_OP_SEND : pool->context.op;
    dispatch_push(pool, workers, count);
    result_clear(pool->result);
    return VECENV_OK;
}

vecenv_status first_ready_take_failure(vecenv_pool *pool)
{
    if (!dispatch_has_failed(pool)) {
        return VECENV_OK;
    }
    result_clear(pool->result);
    for (uint32_t i = 0; i < pool->context.config.num_workers; i++) {
        job *work = jobs_at(pool->jobs, i);
        if (work != ready_queue_failed_job(pool->ready)) {
            buffer_clear(job_records(work));
        }
    }
    vecenv_status status = faults_are_due(pool->faults) ? faults_raise_due(pool->faults)
                                                        : result_collect(pool->result);
    dispatch_discard_ready(pool);
    return status;
}

vecenv_status first_ready_wait(vecenv_pool *pool, uint32_t wanted, double timeout)
{
    pool_context *context = &pool->context;
    result_clear(pool->result);
    pool->finished = VECENV_OP_NONE;
    timing_enter(pool->timing);
    bool is_done = context->broken || dispatch_collect_ready(pool, wanted, deadline_after(timeout));
    timing_leave(pool->timing, is_done);
    pool->is_abandoned = !is_done;
    if (context->broken) {
        context->op = VECENV_OP_NONE;
        return fail_if_broken(context);
    }
    vecenv_status status = first_ready_take_failure(pool);
    if (status == VECENV_OK && jobs_pending(pool->jobs) == 0) {
        context->op = VECENV_OP_NONE;
        faults_end_wait(pool->faults);
    }
    return is_done || status != VECENV_OK
               ? status
               : fail(context, VECENV_PENDING, "the envs are still at work");
}

vecenv_status vecenv_recv_in_place(vecenv_pool *pool, double timeout)
{
    vecenv_status status = dispatch_check_usable(pool);
    if (status != VECENV_OK) {
        return status;
    }
    if (vecenv_pending(pool) != VECENV_OP_NONE && pool->context.op != VECENV_OP_SEND) {
        return fail(&pool->context, VECENV_E_BUSY,
                    "cannot recv while another request is under way");
    }
    uint32_t count = ready_queue_batch_size(pool->ready);
    if (count == 0) {
        return fail(&pool->context, VECENV_E_NO_REQUEST,
                    "there is nothing to recv; start with async_reset or send");
    }
    status = first_ready_wait(pool, count, timeout);
    if (status == VECENV_OK) {
        ready_queue_pop(pool->ready, count);
    }
    return status;
}

vecenv_status vecenv_recv(vecenv_pool *pool, double timeout)
{
    vecenv_status status = vecenv_recv_in_place(pool, timeout);
    if (status == VECENV_OK) {
        result_show_observations(pool->result);
    }
    return status;
}
