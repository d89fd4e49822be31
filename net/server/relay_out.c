/* Tells a client what its workers and their supervisor say. */
#include "net/server/server.h"
#include "net/wire/rows.h"
#include "runtime/learner/recovery/events.h"
#include "runtime/learner/recovery/replacement.h"

static container begin_event_of(session *self, const char *event, uint32_t worker,
                                uint32_t generation)
{
    container item = outgoing_add_item(&self->channel.outgoing);
    map_string(item, "event", event);
    map_integer(item, "worker", worker);
    map_integer(item, "generation", generation);
    return item;
}

static container begin_event(session *self, const char *event, const relayed *worker)
{
    return begin_event_of(self, event, link_span(worker->link).worker,
                          link_generation(worker->link));
}

/* Returns the buffer for the value. */
static vecenv_buffer *add_record(container list, uint32_t env, uint32_t part)
{
    write_header(list_add(list), VECENV_LIST, 3);
    write_integer(list.out, env);
    write_integer(list.out, part);
    return list.out;
}

static void add_error(container parts, uint32_t env, const char *type, const char *reason)
{
    container error = map_begin(add_record(parts, env, VECENV_PART_ERROR));
    map_string(error, "type", type);
    map_string(error, "message", reason);
}

/* A value that no header may hold is its env's error, and not the end of the client's pool. */
static void add_parts(container parts, vecenv_bytes records)
{
    enum { AROUND_A_PART = 5 };
    for (record next; record_take(&records, &next);) {
        if (is_plain_value(next.value, MAX_PLAIN_DEPTH - AROUND_A_PART)) {
            write_encoded(add_record(parts, next.env, next.part), next.value);
        } else {
            add_error(parts, next.env, "ValueError",
                      "a pickle, or a value nested so deep, cannot cross the network");
        }
    }
}

static void add_step_records(session *self, relayed *worker, container item,
                             vecenv_bytes step_records)
{
    container list = list_begin(map_add(item, "notes"));
    uint32_t units = units_in(&self->pool->context, link_span(worker->link));
    for (uint32_t unit = 0; worker->is_foreign && unit < units; unit++) {
        replay_verdict verdict = {.loss = LOSS_FOREIGN};
        write_binary(add_record(list, unit, RECORD_VERDICT),
                     (vecenv_bytes){(const uint8_t *)&verdict, sizeof verdict});
    }
    worker->is_foreign = false;
    for (record next; record_take(&step_records, &next);) {
        vecenv_buffer *out = add_record(list, next.env, next.part);
        if (next.part == RECORD_SAVED_AT_RESET || next.part == RECORD_SAVED_AT_END) {
            seal_write(&self->seal, SEAL_CHECKPOINT, next.value, out);
        } else if (next.part == RECORD_STATE) {
            seal_write(&self->seal, SEAL_STATE, next.value, out);
        } else if (next.part == RECORD_DRAWS) {
            seal_write(&self->seal, SEAL_DRAWS, next.value, out);
        } else {
            write_binary(out, next.value);
        }
    }
}

static container begin_result(session *self, relayed *worker, const char *state)
{
    /* A client sees only whole messages. Past this size, it pays to let it unpack one worker's
     * rows while the next one's are on their way. */
    enum { LONGEST_WORTH_JOINING = 1 << 20 };
    uint64_t longest = self->server->options.max_message;
    channel_make_room(&self->channel, rows_frame_count(slots_observation(self->pool->slots)), 0,
                      longest < LONGEST_WORTH_JOINING ? longest : LONGEST_WORTH_JOINING);
    worker->result_seq = self->channel.sent + 1;
    container item = begin_event(self, "result", worker);
    map_string(item, "state", state);
    return item;
}

void relay_answer_with_error(session *self, relayed *worker, const char *type, const char *reason)
{
    container parts = list_begin(map_add(begin_result(self, worker, "done"), "parts"));
    for (uint32_t env = 0; env < job_span(worker->job).env_count; env++) {
        if (job_tasks(worker->job)[env] != TASK_SKIP) {
            add_error(parts, env, type, reason);
        }
    }
}

/* The job's own records are those of a REPLY_STEPPED, which is sent alone only after a death. */
static void send_result(session *self, relayed *worker, const worker_reply *reply)
{
    const char *state = reply->kind == REPLY_DONE      ? "done"
                        : reply->kind == REPLY_STEPPED ? "stepped"
                                                       : "retiring";
    container item = begin_result(self, worker, state);
    container parts = list_begin(map_add(item, "parts"));
    add_parts(parts, buffer_bytes(job_records(worker->job)));
    add_parts(parts, reply->records);
    add_step_records(self, worker, item, reply->step_records);
    if (is_step_or_reset(link_sent(worker->link))) {
        const slot_set *slots = self->pool->slots;
        worker_span span = job_span(worker->job);
        rows own = {slots_observation(slots),
                    slots_at(slots, job_slot(worker->job)),
                    span.first_env,
                    {job_tasks(worker->job), span.env_count}};
        rows_pack(&own, self->slots, &self->channel.outgoing);
    }
    buffer_clear(job_records(worker->job));
    job_set_state(worker->job, JOB_NONE);
}

/* Starting */

static bool has_space(vecenv_bytes description, const char *name, const space *wanted)
{
    vecenv_bytes own;
    return vecenv_find(description, name, &own) &&
           are_same_bytes(own, buffer_bytes(&wanted->encoded));
}

/* Returns the first env whose spaces are not the pool's, or NO_ENV. */
static int64_t find_misfit(const slot_set *slots, vecenv_bytes records)
{
    for (record next; record_take(&records, &next);) {
        if (next.part == VECENV_PART_VALUE &&
            !(has_space(next.value, "observation_space", slots_observation(slots)) &&
              has_space(next.value, "action_space", slots_action(slots)))) {
            return next.env;
        }
    }
    return NO_ENV;
}

static vecenv_bytes find_part(vecenv_bytes records, uint32_t part, uint32_t *env)
{
    for (record next; record_take(&records, &next);) {
        if (next.part == part) {
            *env = next.env;
            return next.value;
        }
    }
    return (vecenv_bytes){0};
}

static bool is_laid_out(const session *self)
{
    return slots_memory(self->pool->slots).base != NULL;
}

/* The job's records are the greeting, or what came of the server's own restore. */
static void send_ready(session *self, relayed *worker, int64_t misfit)
{
    worker_span span = job_span(worker->job);
    vecenv_bytes records = buffer_bytes(job_records(worker->job));
    container item = begin_event(self, "ready", worker);
    if (span.worker == 0 && is_laid_out(self)) {
        write_encoded(map_add(item, "description"), slots_description(self->pool->slots));
    }
    uint32_t env = 0;
    vecenv_bytes own_origin = find_part(records, RECORD_ORIGIN, &env);
    if (own_origin.size > 0) {
        write_binary(add_record(list_begin(map_add(item, "notes")), 0, RECORD_ORIGIN), own_origin);
    }
    container parts = list_begin(map_add(item, "parts"));
    vecenv_bytes error = find_part(records, VECENV_PART_ERROR, &env);
    if (error.size > 0) {
        text summary = {0};
        say_error(&summary, error);
        log_line("pool %llu: env %u raised %s", (unsigned long long)self->number,
                 span.first_env + env, summary.data);
        write_encoded(add_record(parts, env, VECENV_PART_ERROR), error);
    } else if (misfit != NO_ENV) {
        add_error(parts, (uint32_t)misfit, "RuntimeError",
                  "its spaces are not the first env's, and only equal ones can be batched");
    }
    if ((error.size > 0 || misfit != NO_ENV) && !self->restores) {
        link_kill(worker->link, CAUSE_BAD_START, 0);
    }
    buffer_clear(job_records(worker->job));
}

static void announce(session *self, relayed *worker, bool has_error)
{
    vecenv_pool *pool = self->pool;
    vecenv_buffer *greeting = job_records(worker->job);
    int64_t misfit = has_error ? NO_ENV : find_misfit(pool->slots, buffer_bytes(greeting));
    worker->is_announced = true;
    job_set_state(worker->job, JOB_NONE);
    if (self->restores || has_error || misfit != NO_ENV) {
        send_ready(self, worker, misfit);
    } else {
        buffer_clear(greeting);
        replacement_configure(pool->recoveries[job_span(worker->job).worker]);
    }
    self->unannounced -= pool->context.op == VECENV_OP_START && !has_error;
}

static bool lay_out(session *self, vecenv_bytes records)
{
    vecenv_pool *pool = self->pool;
    vecenv_status status =
        slots_lay_out(pool->slots, find_part(records, VECENV_PART_VALUE, &(uint32_t){0}));
    if (status == VECENV_OK && (rows_frame_count(slots_observation(pool->slots)) >= MAX_FRAMES ||
                                slots_action(pool->slots)->leaf_count >= MAX_FRAMES)) {
        status = fail(&pool->context, VECENV_E_INVALID,
                      "a space has more leaves than a message has frames");
    }
    if (status != VECENV_OK) {
        break_pool(&pool->context, status);
        return false;
    }
    self->slots = loan_new(slots_memory(pool->slots));
    return true;
}

/* No worker is ready until the first has described the spaces. */
static void take_greeting(session *self, relayed *worker, const worker_reply *reply)
{
    buffer_append(job_records(worker->job), reply->records.data, reply->records.size);
    buffer_append(job_records(worker->job), reply->step_records.data, reply->step_records.size);
    if (reply->error.size > 0 || is_laid_out(self)) {
        announce(self, worker, reply->error.size > 0);
    } else if (worker == self->workers && lay_out(self, reply->records)) {
        for (relayed *each = worker; each < worker + vecenv_num_workers(self->pool); each++) {
            if (link_state_of(each->link) == LINK_GREETED && !each->is_announced) {
                announce(self, each, false);
            }
        }
    }
}

/* Running */

/* For the counters, the server is in a call while it has a command out. */
static void time_result(session *self, const relayed *worker, const worker_reply *reply)
{
    step_timing *timing = self->pool->timing;
    enum message_kind sent = link_sent(worker->link);
    if (sent != COMMAND_CONFIGURE) {
        timing_add_reply(timing, job_span(worker->job),
                         sent == COMMAND_STEP ? job_tasks(worker->job) : NULL, reply->spent);
    }
    bool any_busy = links_count(self->pool->links, LINK_BUSY) > 0;
    if (!any_busy || !self->is_lock_step) {
        timing_leave(timing, true);
    }
    if (any_busy) {
        timing_enter(timing);
    }
}

/* True if anything moved. */
static bool receive(session *self, relayed *worker)
{
    link_state before = link_state_of(worker->link);
    vecenv_buffer *records = job_records(worker->job);
    worker_reply reply;
    link_event event = link_poll(worker->link, &reply);
    if (event != LINK_ANSWERED) {
        return event == LINK_MOVED;
    }
    if (before == LINK_GREETING) {
        take_greeting(self, worker, &reply);
    } else if (reply.kind == REPLY_STEPPED) {
        buffer_append(records, reply.records.data, reply.records.size);
        job_set_state(worker->job, JOB_STEPPED);
    } else if (before == LINK_CONFIGURING && !self->restores) {
        buffer_append(records, reply.records.data, reply.records.size);
        send_ready(self, worker, NO_ENV);
    } else {
        send_result(self, worker, &reply);
        time_result(self, worker, &reply);
    }
    self->channel.failed |= records->failed;
    return true;
}

static void take_death(session *self, relayed *worker, const notice *death, vecenv_bytes stack)
{
    vecenv_pool *pool = self->pool;
    /* What it finished before it died still counts. */
    while (receive(self, worker)) {
    }
    if (job_state_of(worker->job) == JOB_STEPPED) {
        send_result(self, worker, &(worker_reply){.kind = REPLY_STEPPED});
    }
    if (!is_failed_attempt(death->cause)) {
        vecenv_bytes none = {0};
        const vecenv_fault *fault = faults_get(
            pool->faults, faults_add(pool->faults, worker->link, worker->job, death, none, none));
        log_line("pool %llu: %s", (unsigned long long)self->number,
                 fault ? fault->message : "a worker died");
        timing_add_fault(pool->timing);
    }
    link_mark_dead(worker->link, death);
    /* Its replacement must not write over a result that may have to be sent again. */
    *worker = (relayed){.link = worker->link, .job = worker->job, .result_seq = worker->result_seq};
    buffer_clear(job_records(worker->job));
    notice_write(begin_event_of(self, "died", link_span(worker->link).worker, death->generation),
                 death, stack);
}

static void take_notice(session *self, const notice *news, vecenv_bytes stack)
{
    vecenv_pool *pool = self->pool;
    relayed *worker = &self->workers[news->worker % vecenv_num_workers(pool)];
    if (news->kind == NOTICE_SPAWNED) {
        link_admit(worker->link, news, (vecenv_bytes){0});
        map_integer(begin_event(self, "started", worker), "pid", news->pid);
    } else if (news->kind == NOTICE_DIED) {
        take_death(self, worker, news, stack);
    } else {
        event_from_notice(&pool->context, pool->links, pool->jobs, news, stack,
                          &pool->next_start_warning);
    }
    if (news->kind == NOTICE_STALLED || news->kind == NOTICE_MEMORY_LOW) {
        const char *event = news->kind == NOTICE_STALLED ? "stalled" : "memory_low";
        notice_write(begin_event(self, event, worker), news, stack);
    }
}

static void read_notices(session *self)
{
    pool_context *context = &self->pool->context;
    supervisor_fetch_notices(self->pool->supervisor);
    mailbox *inbox = supervisor_mailbox(self->pool->supervisor);
    notice news;
    vecenv_bytes tail;
    while (mailbox_take(inbox, &news, sizeof news, &tail)) {
        take_notice(self, &news, tail);
    }
    if (inbox->peer_gone || mailbox_out_of_memory(inbox)) {
        break_pool(context,
                   fail(context, VECENV_E_SUPERVISOR_LOST, "the pool's supervisor has ended"));
    }
}

/* First asks to be woken. In lock-step only the last reply does that, so that a batch goes back as
 * one message; should a worker be slow, the server's next tick sends the others' replies. */
static bool receive_all(session *self)
{
    vecenv_pool *pool = self->pool;
    uint32_t talking = links_talking(pool->links);
    bool is_one_batch = self->is_lock_step && talking == links_count(pool->links, LINK_BUSY);
    links_expect_replies(pool->links, is_one_batch ? talking : 1);
    bool moved = false;
    for (uint32_t i = 0; i < vecenv_num_workers(pool) && !pool->context.broken; i++) {
        moved |= receive(self, &self->workers[i]);
    }
    links_flush(pool->links);
    return moved;
}

static const char *code_of(vecenv_status status)
{
    if (status == VECENV_E_SUPERVISOR_LOST) {
        return "unknown_pool";
    }
    return status == VECENV_E_MEMORY_BUDGET ? "memory" : "no_resources";
}

void relay_poll(session *self, bool reads_notices)
{
    /* A long message must not keep other clients waiting. */
    enum { MAX_ROUNDS = 64 };
    vecenv_pool *pool = self->pool;
    pool_context *context = &pool->context;
    if (self->state != SESSION_RUNNING) {
        return;
    }
    if (reads_notices || supervisor_has_news(pool->supervisor)) {
        read_notices(self);
    }
    links_flush(pool->links);
    int rounds = 0;
    while (receive_all(self) && ++rounds < MAX_ROUNDS) {
    }
    if (rounds == MAX_ROUNDS) {
        eventcount_notify(&pool_segment_header(pool->segment)->learner_wakeup, WAKE_ALL);
    }
    /* A death in a start is final, but not for workers that replace those of a lost server. */
    if (context->op == VECENV_OP_START && (self->unannounced == 0 || self->replaces_lost_server)) {
        context->op = VECENV_OP_NONE;
        link_tell_supervisor(self->workers[0].link, (notice){.kind = NOTICE_STARTED});
    }
    channel_flush(&self->channel);
    if (self->channel.failed) {
        session_refuse(self, "no_resources", "it has run out of memory");
    } else if (context->broken) {
        session_refuse(self, code_of(context->broken), context->broken_message);
    }
}
