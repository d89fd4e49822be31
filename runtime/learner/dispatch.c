#include "runtime/learner/dispatch.h"

#include <sched.h>

#include "runtime/learner/recovery/events.h"
#include "runtime/learner/recovery/replacement.h"

/* Every sleep is this short, so that a dead supervisor or a lost wake-up cannot hang the caller. */
static const double longest_sleep = 0.1;
static const double discard_patience = 10;
static const double longest_streaming = 0.01;
static const double streaming_patience = 0.001;

#define ALL_ENVS UINT32_MAX

static uint32_t worker_count(const vecenv_pool *pool)
{
    return pool->context.config.num_workers;
}

static uint32_t busy_count(const vecenv_pool *pool)
{
    return links_count(pool->links, LINK_BUSY) + links_count(pool->links, LINK_DISCARDED);
}

static void finish_job(vecenv_pool *pool, uint32_t worker)
{
    job *work = jobs_at(pool->jobs, worker);
    if (job_op(work) == VECENV_OP_LOAD) {
        loader_finish_job(pool->loader, work);
    }
    recovery_note_answer(pool->recoveries[worker]);
    if (moves_envs(job_op(work))) {
        episodes_advance(pool->episodes, work);
    }
    recovery_end_job(pool->recoveries[worker]);
    if (pool->context.op == VECENV_OP_SEND) {
        ready_queue_add(pool->ready, work);
    }
}

/* Sending */

static bool is_rationed(const vecenv_pool *pool)
{
    vecenv_op op = pool->context.op;
    return pool->context.config.max_concurrency > 0 && (moves_envs(op) || op == VECENV_OP_SEND);
}

static void send_command(vecenv_pool *pool, uint32_t worker)
{
    job *work = jobs_at(pool->jobs, worker);
    vecenv_buffer *command = job_command(work);
    command_head head;
    memcpy(&head, command->data, sizeof head);
    head.slot = job_slot(work);
    journal_ask(recovery_journal(pool->recoveries[worker]), &head);
    memcpy(command->data, &head, sizeof head);
    link_send(links_at(pool->links, worker), job_command_kind(work), command);
}

static bool plan(const vecenv_pool *pool, const job *work)
{
    return job_op(work) == VECENV_OP_LOAD ? loader_plan(pool->loader, work)
                                          : episodes_plan(pool->episodes, work);
}

/* Sends a worker its command if it can take one. True if anything happened. */
static bool serve(vecenv_pool *pool, uint32_t worker)
{
    job *work = jobs_at(pool->jobs, worker);
    if (job_state_of(work) == JOB_NONE) {
        return false;
    }
    /* In these states its process may still write to a slot. */
    link_state state = link_state_of(links_at(pool->links, worker));
    if (state == LINK_BUSY || state == LINK_DISCARDED || state == LINK_KILLING ||
        recovery_is_awaited(pool->recoveries[worker]) || pool->context.op == VECENV_OP_START) {
        return false;
    }
    if (job_slot(work) == NO_SLOT) {
        worker_span span = job_span(work);
        job_set_slot(work, slots_claim(pool->slots, span.first_env, span.end_env,
                                       jobs_selected(pool->jobs)));
    }
    if (job_state_of(work) == JOB_UNPLANNED && !plan(pool, work)) {
        finish_job(pool, worker);
        return true;
    }
    job_set_state(work, JOB_PLANNED);
    if (state != LINK_IDLE ||
        (is_rationed(pool) && busy_count(pool) >= pool->context.config.max_concurrency)) {
        return false;
    }
    send_command(pool, worker);
    pool->next_turn = worker + 1;
    return true;
}

/* In turn, so that under max_concurrency none starves. */
static bool serve_all(vecenv_pool *pool)
{
    bool moved = saver_serve(pool->saver);
    uint32_t count = worker_count(pool);
    for (uint32_t left = count, i = pool->next_turn; left > 0 && !pool->context.broken;
         left--, i++) {
        i = i < count ? i : 0;
        moved |= serve(pool, i);
    }
    links_flush(pool->links);
    return moved;
}

void dispatch_begin(vecenv_pool *pool, vecenv_op op)
{
    result_clear(pool->result);
    pool->context.op = op;
    pool->is_abandoned = false;
    pool->next_turn = 0;
    uint32_t slot_index =
        moves_envs(op) ? slots_claim(pool->slots, 0, pool->context.config.num_envs, NULL) : 0;
    for (uint32_t i = 0; i < worker_count(pool); i++) {
        job *work = jobs_at(pool->jobs, i);
        buffer_clear(job_records(work));
        job_start(work, op, slot_index);
    }
    serve_all(pool);
}

/* Receiving */

static void take_start_reply(vecenv_pool *pool, uint32_t worker, const worker_reply *reply)
{
    journal_add_step_records(recovery_journal(pool->recoveries[worker]), reply->step_records);
    link_move_records(links_at(pool->links, worker), reply,
                      job_records(jobs_at(pool->jobs, worker)));
    if (reply->error.size > 0) {
        break_pool(&pool->context, result_collect(pool->result));
    }
    recovery_end_job(pool->recoveries[worker]);
}

/* Even a discarded command has moved the envs, so the journal must have it. */
static void take_reply(vecenv_pool *pool, uint32_t worker, const worker_reply *reply,
                       bool is_wanted)
{
    worker_link *link = links_at(pool->links, worker);
    job *work = jobs_at(pool->jobs, worker);
    if (is_wanted && link_sent(link) == COMMAND_STEP) {
        slots_prefetch(pool->slots, job_slot(work), job_span(work).first_env,
                       job_span(work).env_count);
    }
    if (reply->kind != REPLY_STEPPED) {
        vecenv_bytes command =
            is_wanted ? buffer_bytes(job_command(work)) : job_command_set_aside(work);
        const uint8_t *tasks =
            link_sent(link) == COMMAND_STEP ? command.data + sizeof(command_head) : NULL;
        timing_add_reply(pool->timing, job_span(work), tasks, reply->spent);
        journal_add(recovery_journal(pool->recoveries[worker]), link_sent(link), command, reply);
    }
    if (is_wanted) {
        link_move_records(link, reply, job_records(work));
        if (reply->kind == REPLY_DONE) {
            finish_job(pool, worker);
        } else if (reply->kind == REPLY_STEPPED) {
            job_set_state(work, JOB_STEPPED);
        } else {
            episodes_pause(pool->episodes, work);
        }
    }
    if (reply->kind == REPLY_RETIRING) {
        link_kill(link, CAUSE_RECYCLED, 0);
    }
}

/* True if anything moved. */
static bool receive(vecenv_pool *pool, uint32_t worker)
{
    worker_link *link = links_at(pool->links, worker);
    link_state before = link_state_of(link);
    worker_reply reply;
    link_event event = link_poll(link, &reply);
    if (event != LINK_ANSWERED) {
        return event == LINK_MOVED;
    }
    bool is_command = before == LINK_BUSY || before == LINK_DISCARDED;
    if (is_command && link_sent(link) == COMMAND_SAVE) {
        saver_take_reply(pool->saver, worker, &reply);
    } else if (is_command) {
        take_reply(pool, worker, &reply, before == LINK_BUSY);
    } else if (pool->context.op == VECENV_OP_START) {
        take_start_reply(pool, worker, &reply);
    } else {
        replacement_take_reply(pool->recoveries[worker], &reply);
    }
    return true;
}

static bool advance(vecenv_pool *pool)
{
    bool moved = false;
    for (uint32_t i = 0; i < worker_count(pool) && !pool->context.broken; i++) {
        moved |= receive(pool, i);
    }
    return serve_all(pool) || moved;
}

void dispatch_push(vecenv_pool *pool, const uint32_t *workers, size_t count)
{
    if (is_rationed(pool)) {
        advance(pool);
        return;
    }
    for (size_t i = 0; i < count && !pool->context.broken; i++) {
        receive(pool, workers[i]);
        serve(pool, workers[i]);
    }
    links_flush(pool->links);
}

/* Discarding */

void dispatch_forfeit(vecenv_pool *pool)
{
    result_drop_faults(pool->result);
    episodes_forfeit_selected(pool->episodes);
}

void dispatch_discard(vecenv_pool *pool)
{
    if (moves_envs(pool->context.op)) {
        dispatch_forfeit(pool);
    }
    for (uint32_t i = 0; i < worker_count(pool); i++) {
        if (link_state_of(links_at(pool->links, i)) == LINK_BUSY) {
            link_discard(links_at(pool->links, i));
            job_set_aside(jobs_at(pool->jobs, i));
        }
        recovery_end_job(pool->recoveries[i]);
    }
    if (pool->context.config.on_fault == VECENV_FAULT_RESTART) {
        faults_forgive(pool->faults);
    }
    pool->context.op = VECENV_OP_NONE;
}

void dispatch_discard_ready(vecenv_pool *pool)
{
    ready_queue_discard(pool->ready);
    dispatch_discard(pool);
}

/* The supervisor's notices */

static void take_death(vecenv_pool *pool, uint32_t worker, const notice *death, vecenv_bytes stack)
{
    /* A reply that it finished before it died still counts. */
    while (receive(pool, worker)) {
    }
    const worker_link *link = links_at(pool->links, worker);
    if (link_state_of(link) == LINK_BUSY && link_sent(link) == COMMAND_LOAD) {
        loader_note_death(pool->loader, jobs_at(pool->jobs, worker), death, stack);
    }
    uint64_t faults_before = faults_count(pool->faults);
    recovery_begin(pool->recoveries[worker], death, stack);
    if (faults_count(pool->faults) != faults_before) {
        timing_add_fault(pool->timing);
    }
    saver_note_death(pool->saver, death, faults_count(pool->faults));
}

static void take_notice(vecenv_pool *pool, const notice *news, vecenv_bytes tail)
{
    pool_context *context = &pool->context;
    uint32_t worker = news->worker < worker_count(pool) ? news->worker : 0;
    if (news->kind == NOTICE_SPAWNED) {
        recovery_note_spawn(pool->recoveries[worker], news);
        link_admit(links_at(pool->links, worker), news, tail);
    } else if (news->kind == NOTICE_DIED) {
        take_death(pool, worker, news, tail);
    } else {
        event_from_notice(context, pool->links, pool->jobs, news, tail, &pool->next_start_warning);
    }
}

void dispatch_notices(vecenv_pool *pool, bool always)
{
    pool_context *context = &pool->context;
    if (!pool->has_workers || context->op == VECENV_OP_SHUTDOWN ||
        !(always || supervisor_has_news(pool->supervisor))) {
        return;
    }
    supervisor_fetch_notices(pool->supervisor);
    mailbox *inbox = supervisor_mailbox(pool->supervisor);
    notice news;
    vecenv_bytes tail;
    while (mailbox_take(inbox, &news, sizeof news, &tail)) {
        take_notice(pool, &news, tail);
    }
    links_flush(pool->links);
    if (mailbox_out_of_memory(inbox)) {
        break_out_of_memory(context);
    } else if (inbox->peer_gone && !context->broken) {
        break_pool(context,
                   fail(context, VECENV_E_SUPERVISOR_LOST,
                        "the %s (pid %d) %s, and no worker outlives it. Close "
                        "this pool and make a new one.",
                        context->is_remote ? "gateway" : "supervisor",
                        (int)supervisor_pid(pool->supervisor),
                        context->op == VECENV_OP_START ? "ended before the workers had started"
                                                       : "was killed or failed"));
    }
}

vecenv_status dispatch_check_usable(vecenv_pool *pool)
{
    if (!is_owner(&pool->context)) {
        return fail(&pool->context, VECENV_E_CLOSED,
                    "the pool belongs to process %d; a forked child cannot use it",
                    (int)pool->context.owner);
    }
    dispatch_notices(pool, false);
    return fail_if_broken(&pool->context);
}

/* Waiting */

/* A discarded command gets what its deadlines allow and some more, since those show how slow a
 * healthy env may be. */
static void kill_overdue_workers(vecenv_pool *pool)
{
    const vecenv_config *config = &pool->context.config;
    for (uint32_t i = 0; links_count(pool->links, LINK_DISCARDED) > 0 && i < worker_count(pool);
         i++) {
        worker_link *link = links_at(pool->links, i);
        double patience = discard_patience + link_span(link).env_count *
                                                 (config->step_timeout + config->reset_timeout);
        if (link_state_of(link) == LINK_DISCARDED &&
            clock_now() - link_discarded_at(link) >= patience) {
            link_kill(link, CAUSE_ABANDONED, patience);
        }
    }
}

/* Looks for all that could go wrong without waking the learner. */
static void look_around(vecenv_pool *pool)
{
    dispatch_notices(pool, true);
    kill_overdue_workers(pool);
    links_repair_if_due(pool->links);
}

bool dispatch_has_failed(const vecenv_pool *pool)
{
    vecenv_op op = pool->context.op;
    return (op == VECENV_OP_SEND || (op == VECENV_OP_NONE && ready_queue_out(pool->ready) > 0)) &&
           (ready_queue_failed_job(pool->ready) || faults_are_due(pool->faults));
}

/* The fewest that could bring the wanted envs; or 1 if a reply may leave the learner more to do. */
static uint32_t replies_to_await(const vecenv_pool *pool, uint32_t wanted)
{
    uint32_t pending = jobs_pending(pool->jobs);
    bool only_collects =
        links_count(pool->links, LINK_BUSY) == pending && links_talking(pool->links) == pending;
    for (uint32_t i = 0; only_collects && i < worker_count(pool); i++) {
        only_collects = !job_has_queued(jobs_at(pool->jobs, i));
    }
    if (!only_collects) {
        return 1;
    }
    uint32_t most_in_one = job_span(jobs_at(pool->jobs, 0)).env_count;
    uint32_t needed = (wanted - ready_queue_ready(pool->ready) - 1) / most_in_one + 1;
    return needed < pending ? needed : pending;
}

static void sleep_for(vecenv_pool *pool, uint32_t wanted, double seconds)
{
    eventcount *wakeup = &pool_segment_header(pool->segment)->learner_wakeup;
    uint32_t ticket = eventcount_prepare(wakeup);
    links_expect_replies(pool->links, replies_to_await(pool, wanted));
    if (advance(pool) || supervisor_has_news(pool->supervisor)) {
        return;
    }
    double began = clock_now();
    const mailbox *outbox = supervisor_mailbox(pool->supervisor);
    bool is_posting = mailbox_has_backlog(outbox);
    if (is_posting) {
        mailbox_wait(outbox, -1, seconds);
    } else {
        eventcount_wait(wakeup, ticket, WAKE_ALL, began + seconds);
    }
    if (clock_now() - began >= seconds) {
        look_around(pool);
    } else {
        dispatch_notices(pool, is_posting);
    }
}

static bool collect(vecenv_pool *pool, uint32_t wanted, double until)
{
    for (;;) {
        dispatch_notices(pool, false);
        bool moved = advance(pool);
        if (pool->context.broken || jobs_pending(pool->jobs) + saver_pending(pool->saver) == 0 ||
            (pool->context.op == VECENV_OP_SEND &&
             (ready_queue_ready(pool->ready) >= wanted || dispatch_has_failed(pool)))) {
            links_end_spin(pool->links);
            return true;
        }
        double left = until < 0 ? longest_sleep : until - clock_now();
        if (left <= 0) {
            look_around(pool);
            return false;
        }
        if (!moved && !links_spin(pool->links)) {
            sleep_for(pool, wanted, sooner(left, longest_sleep));
        }
    }
}

bool dispatch_collect(vecenv_pool *pool, double until)
{
    return collect(pool, ALL_ENVS, until);
}

/* A message that is longer than its ring moves only while the learner is here. With quick envs to
 * fill each batch, it would move by one ring for each of the caller's turns. */
static void finish_long_messages(vecenv_pool *pool)
{
    double until = clock_now() + longest_streaming;
    for (double now, moved_at = clock_now();
         (now = clock_now()) < sooner(until, moved_at + streaming_patience);) {
        links_forget_streaming(pool->links);
        advance(pool);
        if (pool->context.broken || !links_are_mid_message(pool->links)) {
            return;
        }
        if (links_are_streaming(pool->links)) {
            moved_at = now;
        } else {
            sched_yield();
        }
    }
}

bool dispatch_collect_ready(vecenv_pool *pool, uint32_t wanted, double until)
{
    /* While other envs keep the caller busy, no sleep runs out. */
    if (links_repair_if_due(pool->links)) {
        look_around(pool);
    }
    bool is_done = collect(pool, wanted, until);
    if (is_done && links_are_streaming(pool->links)) {
        finish_long_messages(pool);
    }
    return is_done;
}

/* Between requests */

uint64_t vecenv_fault_count(vecenv_pool *pool)
{
    const pool_context *context = &pool->context;
    if (is_owner(context)) {
        dispatch_notices(pool, false);
    }
    /* Lets replacements get on with their start, though the caller waits for nothing. */
    if (is_owner(context) && pool->has_workers && !context->broken &&
        context->op != VECENV_OP_START) {
        for (uint32_t i = 0; i < worker_count(pool); i++) {
            const worker_link *link = links_at(pool->links, i);
            while (
                (link_state_of(link) == LINK_GREETING || link_state_of(link) == LINK_CONFIGURING) &&
                receive(pool, i)) {
            }
        }
        links_flush(pool->links);
    }
    return pool->faults ? faults_count(pool->faults) : 0;
}

void vecenv_worker_pids(vecenv_pool *pool, int32_t *pid_of_env)
{
    memset(pid_of_env, 0, pool->context.config.num_envs * sizeof *pid_of_env);
    if (!pool->has_workers || !is_owner(&pool->context) || pool->context.op == VECENV_OP_SHUTDOWN) {
        return;
    }
    /* Longer than any back-off; it runs out only if the supervisor is stopped. */
    double until = clock_now() + 5;
    const mailbox *inbox = supervisor_mailbox(pool->supervisor);
    for (dispatch_notices(pool, true);
         links_count(pool->links, LINK_DOWN) > 0 && !pool->context.broken && clock_now() < until;
         dispatch_notices(pool, true)) {
        mailbox_wait(inbox, -1, longest_sleep);
    }
    for (uint32_t i = 0; !inbox->peer_gone && i < worker_count(pool); i++) {
        const worker_link *link = links_at(pool->links, i);
        for (uint32_t env = link_span(link).first_env; env < link_span(link).end_env; env++) {
            pid_of_env[env] = link_pid(link);
        }
    }
}
