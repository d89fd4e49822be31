#include "runtime/learner/transport/context.h"

#include <stdarg.h>
#include <stdio.h>

#include "runtime/os/address_space.h"

worker_span span_of(const pool_context *context, uint32_t worker)
{
    const vecenv_config *config = &context->config;
    uint32_t first = first_env_of(worker, config->num_workers, config->num_envs);
    uint32_t end = first_env_of(worker + 1, config->num_workers, config->num_envs);
    return (worker_span){worker, first, end, end - first};
}

vecenv_status fail(pool_context *context, vecenv_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(context->message, sizeof context->message, format, arguments);
    va_end(arguments);
    return status;
}

vecenv_status break_pool(pool_context *context, vecenv_status status)
{
    if (!context->broken || status == VECENV_E_CLOSED) {
        context->first_broken = context->broken ? context->first_broken : status;
        context->broken = status;
        memcpy(context->broken_message, context->message, sizeof context->message);
    }
    return status;
}

vecenv_status break_out_of_memory(pool_context *context)
{
    text cap = {0};
    say_address_space_cap(&cap);
    return break_pool(
        context, fail(context, VECENV_E_NO_MEMORY, "the learner ran out of memory.%s", cap.data));
}

vecenv_status fail_if_broken(pool_context *context)
{
    return context->broken ? fail(context, context->broken, "%s", context->broken_message)
                           : VECENV_OK;
}

vecenv_status fail_no_such_env(pool_context *context, uint32_t env)
{
    return fail(context, VECENV_E_INVALID, "there is no env %d; the ids run from 0 to %u",
                (int32_t)env, context->config.num_envs - 1);
}
