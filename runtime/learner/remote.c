/* The learner's few dealings with servers. To the rest of the pool, vecenv-gateway looks like a
 * supervisor and its workers. */
#include "ipc/clock.h"
#include "runtime/learner/pool.h"

enum { ROOM_FOR_THE_REST = 4096 };

vecenv_status remote_check_request(vecenv_pool *pool, const vecenv_request *request)
{
    enum { DEEPEST = 56, ROOM_FOR_A_COLUMN = 128 };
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
        return pool_fail(pool, VECENV_E_INVALID,
                         "a pickle, or a value nested over %d deep, cannot cross the network",
                         DEEPEST);
    }
    size_t size = request->options.size + (request->name ? strlen(request->name) : 0) +
                  (pool->links ? pool->links[0].env_count : 0) * for_one +
                  request->action_count * ROOM_FOR_A_COLUMN + ROOM_FOR_THE_REST;
    if (pool->links && size > pool->longest_message) {
        return pool_fail(pool, VECENV_E_INVALID,
                         "a worker's share of the request takes %zu bytes, but its server's "
                         "--max-message is %llu",
                         size, (unsigned long long)pool->longest_message);
    }
    return VECENV_OK;
}

bool remote_can_send_past(const vecenv_pool *pool, const worker_link *link)
{
    vecenv_buffer replay_log = {0};
    journal_write_past(pool, link, link->recovery.choice, NULL, &replay_log);
    bool fits = !replay_log.failed && replay_log.size + ROOM_FOR_THE_REST <= pool->longest_message;
    vecenv_buffer_free(&replay_log);
    return fits;
}

void remote_take_refusal(vecenv_pool *pool, const notice *news, vecenv_bytes message)
{
    pool_break(pool, pool_fail(pool, (vecenv_status)news->exit_code, "%.*s", (int)message.size,
                               (const char *)message.data));
}

/* The settings are for the words of faults, and for the learner's patience. */
static void adopt_size(vecenv_pool *pool, const remote_size *size)
{
    vecenv_config *config = &pool->config;
    pool->is_native = size->is_native;
    pool->longest_message = size->longest_message;
    config->num_workers = size->settings.num_workers;
    config->max_restarts = size->settings.max_restarts;
    config->reset_timeout = size->settings.reset_timeout;
    config->step_timeout = size->settings.step_timeout;
    config->memory_limit = size->settings.memory_limit;
    /* A worker's past must fit in one message, beside its checkpoints. */
    if (config->replay_bytes / config->num_workers > size->longest_message / 2) {
        config->replay_bytes = size->longest_message / 2 * config->num_workers;
    }
    vecenv_status status = pool_make_links(pool);
    if (status != VECENV_OK) {
        pool_break(pool, status);
        return;
    }
    link_tell_supervisor(pool, &pool->links[0],
                         (notice){.kind = NOTICE_SHARED, .env = (int32_t)pool->remote_seed});
    dispatch_begin(pool, VECENV_OP_START);
}

bool remote_await_size(vecenv_pool *pool, double timeout)
{
    double began = clock_now();
    notice news;
    vecenv_bytes tail;
    for (mailbox_exchange(&pool->mailbox); !mailbox_take(&pool->mailbox, &news, sizeof news, &tail);
         mailbox_exchange(&pool->mailbox)) {
        if (pool->mailbox.peer_gone || mailbox_out_of_memory(&pool->mailbox)) {
            pool_break(pool, pool_fail(pool, VECENV_E_SUPERVISOR_LOST,
                                       "the gateway (pid %d) ended before a server had answered",
                                       (int)pool->supervisor));
            return true;
        }
        double left = timeout < 0 ? 1 : timeout - (clock_now() - began);
        if (left <= 0) {
            return false;
        }
        mailbox_wait(&pool->mailbox, -1, left);
    }
    if (news.kind == NOTICE_SIZED) {
        remote_size size;
        memcpy(&size, tail.data, sizeof size);
        adopt_size(pool, &size);
    } else {
        remote_take_refusal(pool, &news, tail);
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
    if (pool->is_remote && pool->header && pool_is_ours(pool) && !names.failed) {
        notice news = {.kind = NOTICE_REPLACE_SERVER};
        mailbox_post(&pool->mailbox, &news, sizeof news, buffer_bytes(&names));
    }
    vecenv_buffer_free(&names);
}
