/* Drives a request to its end: sends commands, collects replies, and hears of deaths. */
#include <sched.h>

#include "ipc/clock.h"
#include "runtime/learner/pool.h"

/* Every sleep is this short, so that a dead supervisor or a lost wake-up cannot hang the caller. */
static const double longest_sleep = 0.1;
static const double nudge_period = 0.5;
static const double discard_patience = 10;
static const double longest_streaming = 0.01;
static const double streaming_patience = 0.001;

static bool moves_envs(vecenv_op op)
{
    return op == VECENV_OP_RESET || op == VECENV_OP_STEP;
}

void dispatch_release(vecenv_pool *pool, worker_link *link)
{
    pool->owing -= link->owes;
    link->owes = link->recovery.is_retrying = false;
    recovery_conclude(pool, link);
}

static void settle(vecenv_pool *pool, worker_link *link)
{
    if (moves_envs(link->op)) {
        episodes_settle(pool, link);
    } else {
        episodes_note_call(pool, link);
    }
    dispatch_release(pool, link);
    if (pool->op == VECENV_OP_SEND) {
        flow_take_results(pool, link);
    }
}

static bool is_rationed(const vecenv_pool *pool)
{
    return pool->config.max_concurrency > 0 && (moves_envs(pool->op) || pool->op == VECENV_OP_SEND);
}

/* Sends a link its command if it can take one. True if anything happened. */
static bool serve(vecenv_pool *pool, worker_link *link)
{
    if (!link->owes || link->state == LINK_BUSY || link->state == LINK_DOOMED ||
        link->recovery.is_awaited || pool->op == VECENV_OP_START) {
        return false;
    }
    if (link->slot == NO_SLOT) {
        link->slot = slots_claim_for_link(pool, link);
    }
    if (!link->planned && !episodes_plan(pool, link)) {
        settle(pool, link);
        return true;
    }
    link->planned = true;
    if (link->state != LINK_IDLE ||
        (is_rationed(pool) && pool->busy >= pool->config.max_concurrency)) {
        return false;
    }
    link_send_command(pool, link);
    pool->next_turn = link->index + 1;
    return true;
}

static bool pump(vecenv_pool *pool, worker_link *link)
{
    link_event event = link_pump(pool, link);
    if (event == LINK_ANSWERED) {
        settle(pool, link);
    }
    return event != LINK_QUIET;
}

/* In turn, so that under max_concurrency none starves. */
static bool serve_all(vecenv_pool *pool)
{
    bool moved = false;
    uint32_t count = pool->config.num_workers;
    for (uint32_t left = count, i = pool->next_turn; left > 0 && !pool->broken; left--, i++) {
        i = i < count ? i : 0;
        moved |= serve(pool, &pool->links[i]);
    }
    link_wake_workers(pool);
    return moved;
}

static bool advance(vecenv_pool *pool)
{
    bool moved = false;
    for (uint32_t i = 0; i < pool->config.num_workers && !pool->broken; i++) {
        moved |= pump(pool, &pool->links[i]);
    }
    return serve_all(pool) || moved;
}

void dispatch_push(vecenv_pool *pool, const uint32_t *links, size_t count)
{
    if (is_rationed(pool)) {
        advance(pool);
        return;
    }
    for (size_t i = 0; i < count && !pool->broken; i++) {
        pump(pool, &pool->links[links[i]]);
        serve(pool, &pool->links[links[i]]);
    }
    link_wake_workers(pool);
}

void dispatch_owe(vecenv_pool *pool, worker_link *link, vecenv_op op, uint32_t slot_index)
{
    pool->owing += !link->owes;
    link->owes = true;
    link->planned = false;
    link->op = op;
    link->slot = slot_index;
    link->steps += op == VECENV_OP_STEP;
}

void dispatch_begin(vecenv_pool *pool, vecenv_op op)
{
    result_clear(pool);
    pool->op = op;
    pool->abandoned = false;
    pool->next_nudge = 0;
    pool->next_turn = 0;
    uint32_t slot_index = moves_envs(op) ? slots_claim_for_all(pool) : 0;
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        buffer_clear(&pool->links[i].records);
        dispatch_owe(pool, &pool->links[i], op, slot_index);
    }
    serve_all(pool);
}

static void make_stale(worker_link *link)
{
    vecenv_buffer spare = link->stale_command;
    link->stale = true;
    link->stale_since = clock_now();
    link->stale_command = link->command;
    link->command = spare;
}

void dispatch_discard(vecenv_pool *pool)
{
    if (moves_envs(pool->op)) {
        episodes_forfeit(pool);
    }
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        worker_link *link = &pool->links[i];
        if (link->state == LINK_BUSY && !link->stale) {
            make_stale(link);
        }
        link->stepped = false;
        dispatch_release(pool, link);
    }
    if (pool->config.on_fault == VECENV_FAULT_RESTART) {
        pool->failed_by = 0;
    }
    pool->op = VECENV_OP_NONE;
}

void vecenv_abandon(vecenv_pool *pool)
{
    pool->abandoned = true;
    if (pool->result.env_ids) {
        flow_put_back(pool);
    } else {
        pool->is_put_back = pool->finished != VECENV_OP_NONE;
    }
}

void vecenv_forfeit(vecenv_pool *pool)
{
    if (moves_envs(pool->finished)) {
        episodes_forfeit(pool);
    }
    pool->finished = VECENV_OP_NONE;
    pool->is_put_back = false;
}

static void take_notice(vecenv_pool *pool, const notice *news, vecenv_bytes tail)
{
    worker_link *link = &pool->links[news->worker % pool->config.num_workers];
    if (news->kind == NOTICE_SPAWNED) {
        buffer_clear(&link->server);
        buffer_append(&link->server, tail.data, tail.size);
        link_admit(pool, link, news->generation, news->pid);
    } else if (news->kind == NOTICE_REFUSED) {
        remote_take_refusal(pool, news, tail);
    } else if (news->kind == NOTICE_DIED) {
        /* A reply that it finished before it died still counts. */
        while (pump(pool, link)) {
        }
        recovery_begin(pool, link, news, tail);
    } else {
        event_from_notice(pool, link, news, tail);
    }
}

void dispatch_notices(vecenv_pool *pool, bool always)
{
    if (!pool->header || pool->op == VECENV_OP_SHUTDOWN) {
        return;
    }
    if (!pool_has_notices(pool) && !always) {
        return;
    }
    mailbox_exchange(&pool->mailbox);
    notice news;
    vecenv_bytes tail;
    while (mailbox_take(&pool->mailbox, &news, sizeof news, &tail)) {
        take_notice(pool, &news, tail);
    }
    link_wake_workers(pool);
    if (mailbox_out_of_memory(&pool->mailbox)) {
        pool_out_of_memory(pool);
    } else if (pool->mailbox.peer_gone && !pool->broken) {
        pool_break(pool,
                   pool_fail(pool, VECENV_E_SUPERVISOR_LOST,
                             "the %s (pid %d) %s, and no worker outlives it. Close "
                             "this pool and make a new one.",
                             pool->is_remote ? "gateway" : "supervisor", (int)pool->supervisor,
                             pool->op == VECENV_OP_START ? "ended before the workers had started"
                                                         : "was killed or failed"));
    }
}

/* Beyond whatever its deadlines allow, since those show how slow a healthy env may be. */
static double patience_with(const vecenv_pool *pool, const worker_link *link)
{
    return discard_patience +
           link->env_count * (pool->config.step_timeout + pool->config.reset_timeout);
}

static void tend_stalled_links(vecenv_pool *pool)
{
    double now = clock_now();
    bool is_due = pool->next_nudge > 0 && now >= pool->next_nudge;
    if (is_due || pool->next_nudge == 0) {
        pool->next_nudge = now + nudge_period;
    }
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        worker_link *link = &pool->links[i];
        if (link->state == LINK_BUSY && link->stale &&
            now - link->stale_since >= patience_with(pool, link)) {
            link_kill(pool, link, CAUSE_ABANDONED, patience_with(pool, link));
        } else if (link->owes && is_due) {
            link_nudge(pool, link);
        }
    }
}

/* Asks to be woken by the last reply that it needs, or by the first if one may leave it more to do.
 */
static void arm(vecenv_pool *pool)
{
    bool only_collecting = pool->busy == pool->owing;
    for (uint32_t i = 0; only_collecting && i < pool->config.num_workers; i++) {
        only_collecting = !pool->links[i].stale && pool->links[i].queue.size == 0;
    }
    uint32_t replies = pool->op == VECENV_OP_SEND ? flow_replies_needed(pool) : pool->owing;
    link_await_replies(pool, only_collecting ? replies : 1);
}

static void sleep_for(vecenv_pool *pool, double seconds)
{
    uint32_t ticket = eventcount_prepare(&pool->header->learner_wakeup);
    arm(pool);
    if (advance(pool) || atomic_load(&pool->header->notices) != pool->notices_seen) {
        return;
    }
    double began = clock_now();
    bool is_posting = mailbox_has_backlog(&pool->mailbox);
    if (is_posting) {
        mailbox_wait(&pool->mailbox, -1, seconds);
    } else {
        eventcount_wait(&pool->header->learner_wakeup, ticket, WAKE_ALL, began + seconds);
    }
    bool ran_out = clock_now() - began >= seconds;
    dispatch_notices(pool, is_posting || ran_out);
    if (ran_out) {
        tend_stalled_links(pool);
    }
}

/* False if the time ran out first. */
static bool collect(vecenv_pool *pool, double until)
{
    for (;;) {
        dispatch_notices(pool, false);
        bool moved = advance(pool);
        if (pool->broken || pool->owing == 0 || flow_is_satisfied(pool)) {
            spinner_done(&pool->spinner);
            return true;
        }
        double left = until < 0 ? longest_sleep : until - clock_now();
        if (left <= 0) {
            dispatch_notices(pool, true);
            tend_stalled_links(pool);
            return false;
        }
        if (!moved && !spinner_spin(&pool->spinner)) {
            sleep_for(pool, sooner(left, longest_sleep));
        }
    }
}

static double deadline_after(double timeout)
{
    return timeout >= 0 ? clock_now() + timeout : VECENV_FOREVER;
}

static bool is_mid_message(const vecenv_pool *pool)
{
    bool any = false;
    for (uint32_t i = 0; i < pool->config.num_workers && !any; i++) {
        any = link_is_talking(&pool->links[i]) && stream_is_mid_message(&pool->links[i].stream);
    }
    return any;
}

/* A message that is longer than its ring moves only while the learner is here. With quick envs to
 * fill each batch, it would move by one ring for each of the caller's turns. */
static void finish_long_messages(vecenv_pool *pool)
{
    double until = clock_now() + longest_streaming;
    for (double now, moved_at = clock_now();
         (now = clock_now()) < sooner(until, moved_at + streaming_patience);) {
        pool->has_streamed = false;
        advance(pool);
        if (pool->broken || !is_mid_message(pool)) {
            return;
        }
        if (pool->has_streamed) {
            moved_at = now;
        } else {
            sched_yield();
        }
    }
}

bool dispatch_collect(vecenv_pool *pool, double timeout)
{
    /* While other envs keep the caller busy, no sleep runs out. */
    if (clock_now() >= pool->next_nudge) {
        dispatch_notices(pool, true);
        tend_stalled_links(pool);
    }
    bool is_done = collect(pool, deadline_after(timeout));
    if (is_done && pool->has_streamed) {
        finish_long_messages(pool);
    }
    return is_done;
}

/* The first start has two rounds: the envs are described, and then the slots are shared out. */
static void begin_configuring(vecenv_pool *pool)
{
    result_collect(pool);
    const vecenv_bytes *values = pool->result.values;
    vecenv_status status = pool_lay_out(pool, values ? values[0] : (vecenv_bytes){0});
    if (status != VECENV_OK) {
        pool_break(pool, status);
        return;
    }
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        dispatch_owe(pool, &pool->links[i], VECENV_OP_START, 0);
        link_configure(pool, &pool->links[i], (vecenv_bytes){0});
    }
}

static vecenv_status conclude(vecenv_pool *pool)
{
    vecenv_status status = result_collect(pool);
    if (pool->failed_by) {
        status = fault_raise(pool, pool->failed_by);
        if (pool->config.on_fault != VECENV_FAULT_RESTART && pool->flow.out > 0) {
            flow_discard(pool);
        }
    }
    pool->recovering &= !(pool->op == VECENV_OP_RESET && status == VECENV_OK);
    if (moves_envs(pool->op)) {
        (status == VECENV_OK ? result_commit_batch : episodes_forfeit)(pool);
    } else if (pool->op == VECENV_OP_START) {
        link_tell_supervisor(pool, &pool->links[0], (notice){.kind = NOTICE_STARTED});
    }
    if (mailbox_out_of_memory(&pool->mailbox)) {
        pool_out_of_memory(pool);
    }
    return status;
}

vecenv_status vecenv_wait(vecenv_pool *pool, double timeout)
{
    if (!pool_is_ours(pool)) {
        return pool_fail(pool, VECENV_E_CLOSED, "a forked child cannot use its parent's pool");
    }
    if (pool->op == VECENV_OP_SHUTDOWN) {
        return shutdown_wait(pool, timeout);
    }
    if (pool->is_put_back) {
        pool->is_put_back = false;
        return VECENV_OK;
    }
    if (pool->op == VECENV_OP_NONE && !pool->broken) {
        return pool_fail(pool, VECENV_E_NO_REQUEST, "no request is under way");
    }
    if (pool->op == VECENV_OP_SEND) {
        return flow_wait(pool, UINT32_MAX, timeout);
    }
    tally_enter(pool);
    double until = deadline_after(timeout);
    bool finished = pool->broken || pool->header || remote_await_size(pool, timeout);
    finished = finished && (pool->broken || collect(pool, until));
    if (finished && !pool->broken && pool->op == VECENV_OP_START && !pool->data.base) {
        begin_configuring(pool);
        finished = collect(pool, until);
    }
    if (!finished) {
        tally_leave(pool, false);
        pool->abandoned = true;
        return pool_fail(pool, VECENV_PENDING, "the request is still under way");
    }
    vecenv_status status = pool->broken ? pool->broken : conclude(pool);
    tally_leave(pool, true);
    if (pool->broken && pool->op == VECENV_OP_START) {
        shutdown_begin(pool, 0);
        shutdown_wait(pool, VECENV_FOREVER);
    }
    if (status == VECENV_OK && !pool->broken && pool->op != VECENV_OP_START) {
        pool->finished = pool->op;
    }
    pool->op = VECENV_OP_NONE;
    return pool->broken ? pool_fail(pool, pool->broken, "%s", pool->broken_message) : status;
}

static bool awaits_replacement(const vecenv_pool *pool)
{
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        if (pool->links[i].state == LINK_DOWN) {
            return !pool->broken;
        }
    }
    return false;
}

void vecenv_worker_pids(vecenv_pool *pool, int32_t *pid_of_env)
{
    /* Longer than any back-off; it runs out only if the supervisor is stopped. */
    double until = clock_now() + 5;
    bool is_usable = pool->header && pool_is_ours(pool) && pool->op != VECENV_OP_SHUTDOWN;
    while (is_usable) {
        dispatch_notices(pool, true);
        if (!awaits_replacement(pool) || clock_now() > until) {
            break;
        }
        mailbox_wait(&pool->mailbox, -1, longest_sleep);
    }
    is_usable &= !pool->mailbox.peer_gone;
    memset(pid_of_env, 0, pool->config.num_envs * sizeof *pid_of_env);
    for (uint32_t i = 0; is_usable && i < pool->config.num_workers; i++) {
        for (uint32_t env = 0; env < pool->links[i].env_count; env++) {
            pid_of_env[pool->links[i].first_env + env] = pool->links[i].pid;
        }
    }
}
