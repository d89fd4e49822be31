#include "runtime/learner/remote.h"

#include "runtime/learner/dispatch.h"
#include "runtime/learner/recovery/events.h"

vecenv_status remote_check_request(vecenv_pool *pool, const vecenv_request *request)
{
    enum { DEEPEST = 56, ROOM_FOR_A_COLUMN = 128, ROOM_FOR_THE_REST = 4096 };
    size_t for_one = 2;
    bool is_plain = request->options.size == 0 || is_plain_value(request->options, DEEPEST);
    for (size_t i = 0; i < request->argument_count; i++) {
        vecenv_bytes own = request->arguments[i];
        is_plain &= own.size == 0 || is_plain_value(own, DEEPEST);
        for_one = own.size + 2 > for_one ? own.size + 2 : for_one;
    }
    for (size_t i = 0; i < request->action_count; i++) {
        for_one += array_row_size(&request->actions[i]);
    }
    if (!is_plain) {
        return fail(&pool->context, VECENV_E_INVALID,
                    "a pickle, or a value nested over %d deep, cannot cross the network", DEEPEST);
    }
    size_t size = request->options.size + (request->name ? strlen(request->name) : 0) +
                  (pool->has_workers ? span_of(&pool->context, 0).env_count : 0) * for_one +
                  request->action_count * ROOM_FOR_A_COLUMN + ROOM_FOR_THE_REST;
    if (pool->has_workers && size > pool->context.longest_message) {
        return fail(&pool->context, VECENV_E_INVALID,
                    "a worker's share of the request takes %zu bytes, but its server's "
                    "--max-message is %llu",
                    size, (unsigned long long)pool->context.longest_message);
    }
    return VECENV_OK;
}

/* The settings are for the words of faults, and for the learner's patience. */
static void adopt_size(vecenv_pool *pool, const remote_size *size)
{
    vecenv_config *config = &pool->context.config;
    pool->context.is_native = size->is_native;
    pool->context.longest_message = size->longest_message;
    config->num_workers = size->settings.num_workers;
    config->max_restarts = size->settings.max_restarts;
    config->reset_timeout = size->settings.reset_timeout;
    config->step_timeout = size->settings.step_timeout;
    config->memory_limit = size->settings.memory_limit;
    /* A worker's replay log must fit in one message, beside its checkpoints. */
    if (config->replay_bytes / config->num_workers > size->longest_message / 2) {
        config->replay_bytes = size->longest_message / 2 * config->num_workers;
    }
    if (pool_add_workers(pool) == VECENV_OK) {
        link_tell_supervisor(links_at(pool->links, 0),
                             (notice){.kind = NOTICE_SHARED, .env = (int32_t)pool->remote_seed});
        dispatch_begin(pool, VECENV_OP_START);
    }
}

bool remote_await_workers(vecenv_pool *pool, double until)
{
    pool_context *context = &pool->context;
    mailbox *inbox = supervisor_mailbox(pool->supervisor);
    notice news;
    vecenv_bytes tail;
    for (mailbox_exchange(inbox); !mailbox_take(inbox, &news, sizeof news, &tail);
         mailbox_exchange(inbox)) {
        if (inbox->peer_gone || mailbox_out_of_memory(inbox)) {
            break_pool(context, fail(context, VECENV_E_SUPERVISOR_LOST,
                                     "the gateway (pid %d) ended before a server had answered",
                                     (int)supervisor_pid(pool->supervisor)));
            return true;
        }
        double left = until < 0 ? 1 : until - clock_now();
        if (left <= 0) {
            return false;
        }
        mailbox_wait(inbox, -1, left);
    }
    if (news.kind == NOTICE_SIZED) {
        remote_size size;
        memcpy(&size, tail.data, sizeof size);
        adopt_size(pool, &size);
    } else {
        event_refused(context, &news, tail);
    }
    return true;
}

void vecenv_set_remote_seed(vecenv_pool *pool, uint32_t seed)
{
    pool->remote_seed = seed;
}

void vecenv_replace_server(vecenv_pool *pool, const char *gone, const char *added)
{
    vecenv_buffer names = {0};
    write_name(&names, gone);
    write_name(&names, added);
    if (pool->context.is_remote && pool->has_workers && is_owner(&pool->context) && !names.failed) {
        notice news = {.kind = NOTICE_REPLACE_SERVER};
        mailbox_post(supervisor_mailbox(pool->supervisor), &news, sizeof news,
                     buffer_bytes(&names));
    }
    vecenv_buffer_free(&names);
}
