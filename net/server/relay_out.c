/* Tells a client what its workers and their supervisor say. */
#include "net/server/server.h"
#include "net/wire/rows.h"

static container begin_event(session *self, const char *event, uint32_t worker, uint32_t generation)
{
    container item = parcel_add_item(&self->channel.parcel);
    map_string(item, "event", event);
    map_integer(item, "worker", worker);
    map_integer(item, "generation", generation);
    return item;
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
        if (is_plain_value(next.value, DEEPEST_PLAIN - AROUND_A_PART)) {
            write_encoded(add_record(parts, next.env, next.part), next.value);
        } else {
            add_error(parts, next.env, "ValueError",
                      "a pickle, or a value nested so deep, cannot cross the network");
        }
    }
}

static void add_step_records(session *self, const worker_link *link, container item,
                             vecenv_bytes step_records)
{
    container list = list_begin(map_add(item, "notes"));
    bool *is_foreign = &self->workers[link->index].is_foreign;
    for (uint32_t unit = 0; *is_foreign && unit < link->journal.unit_count; unit++) {
        replay_verdict verdict = {.loss = LOSS_FOREIGN};
        write_binary(add_record(list, unit, RECORD_VERDICT),
                     (vecenv_bytes){(const uint8_t *)&verdict, sizeof verdict});
    }
    *is_foreign = false;
    for (record note; record_take(&step_records, &note);) {
        vecenv_buffer *out = add_record(list, note.env, note.part);
        if (note.part == RECORD_SAVED_AT_RESET || note.part == RECORD_SAVED_AT_END) {
            seal_write(&self->seal, SEAL_CHECKPOINT, note.value, out);
        } else if (note.part == RECORD_DRAWS) {
            seal_write(&self->seal, SEAL_DRAWS, note.value, out);
        } else {
            write_binary(out, note.value);
        }
    }
}

static container begin_result(session *self, const worker_link *link, const char *state)
{
    channel_make_room(&self->channel, rows_frame_count(&self->pool->observation), 0,
                      self->server->options.max_message);
    self->workers[link->index].result_seq = self->channel.sent + 1;
    container item = begin_event(self, "result", link->index, link->generation);
    map_string(item, "state", state);
    return item;
}

void relay_answer_with_error(session *self, worker_link *link, const char *type, const char *reason)
{
    container parts = list_begin(map_add(begin_result(self, link, "done"), "parts"));
    for (uint32_t env = 0; env < link->env_count; env++) {
        if (link_tasks(link)[env] != TASK_SKIP) {
            add_error(parts, env, type, reason);
        }
    }
}

/* The link's own records are those of a REPLY_STEPPED, which is sent alone only after a death. */
static void send_result(session *self, worker_link *link, const link_reply *answer)
{
    const char *state = answer->kind == REPLY_DONE      ? "done"
                        : answer->kind == REPLY_STEPPED ? "stepped"
                                                        : "retiring";
    container item = begin_result(self, link, state);
    container parts = list_begin(map_add(item, "parts"));
    add_parts(parts, buffer_bytes(&link->records));
    add_parts(parts, answer->records);
    add_step_records(self, link, item, answer->step_records);
    if (link->sent == COMMAND_RESET || link->sent == COMMAND_STEP) {
        rows own = {&self->pool->observation,
                    &self->pool->slots[link->slot],
                    link->first_env,
                    {link_tasks(link), link->env_count}};
        rows_pack(&own, &self->channel.parcel);
    }
    buffer_clear(&link->records);
    link->stepped = false;
}

/* Starting */

static bool has_space(vecenv_bytes description, const char *name, const space *wanted)
{
    vecenv_bytes own;
    return vecenv_find(description, name, &own) && own.size == wanted->encoded.size &&
           memcmp(own.data, wanted->encoded.data, own.size) == 0;
}

/* Returns the first env whose spaces are not the pool's, or NO_ENV. */
static int64_t find_misfit(const vecenv_pool *pool, vecenv_bytes records)
{
    for (record next; record_take(&records, &next);) {
        if (next.part == VECENV_PART_VALUE &&
            !(has_space(next.value, "observation_space", &pool->observation) &&
              has_space(next.value, "action_space", &pool->action))) {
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

/* The link's records are its greeting, or what came of the server's own restore. */
static void send_ready(session *self, worker_link *link, int64_t misfit)
{
    vecenv_pool *pool = self->pool;
    container item = begin_event(self, "ready", link->index, link->generation);
    if (link->index == 0 && pool->data.base) {
        write_encoded(map_add(item, "description"), buffer_bytes(&pool->description));
    }
    uint32_t env = 0;
    vecenv_bytes own_origin = find_part(buffer_bytes(&link->records), RECORD_ORIGIN, &env);
    if (own_origin.size > 0) {
        write_binary(add_record(list_begin(map_add(item, "notes")), 0, RECORD_ORIGIN), own_origin);
    }
    container parts = list_begin(map_add(item, "parts"));
    vecenv_bytes error = find_part(buffer_bytes(&link->records), VECENV_PART_ERROR, &env);
    if (error.size > 0) {
        text summary = {0};
        say_error(&summary, error);
        log_line("pool %llu: env %u raised %s", (unsigned long long)self->number,
                 link->first_env + env, summary.data);
        write_encoded(add_record(parts, env, VECENV_PART_ERROR), error);
    } else if (misfit != NO_ENV) {
        add_error(parts, (uint32_t)misfit, "RuntimeError",
                  "its spaces are not the first env's, and only equal ones can be batched");
    }
    if ((error.size > 0 || misfit != NO_ENV) && !self->restores) {
        link_kill(pool, link, CAUSE_BAD_START, 0);
    }
    buffer_clear(&link->records);
}

static void announce(session *self, worker_link *link, bool has_error)
{
    vecenv_pool *pool = self->pool;
    int64_t misfit = has_error ? NO_ENV : find_misfit(pool, buffer_bytes(&link->records));
    self->workers[link->index].is_announced = true;
    if (self->restores || has_error || misfit != NO_ENV) {
        send_ready(self, link, misfit);
    } else {
        buffer_clear(&link->records);
        link_configure(pool, link, (vecenv_bytes){0});
    }
    self->unannounced -= pool->op == VECENV_OP_START && !has_error;
}

static bool lay_out(session *self, vecenv_bytes records)
{
    vecenv_pool *pool = self->pool;
    vecenv_status status =
        pool_lay_out(pool, find_part(records, VECENV_PART_VALUE, &(uint32_t){0}));
    if (status == VECENV_OK && (rows_frame_count(&pool->observation) >= MAX_FRAMES ||
                                pool->action.leaf_count >= MAX_FRAMES)) {
        status =
            pool_fail(pool, VECENV_E_INVALID, "a space has more leaves than a message has frames");
    }
    if (status != VECENV_OK) {
        pool_break(pool, status);
    }
    return status == VECENV_OK;
}

/* No worker is ready until the first has described the spaces. */
static void take_greeting(session *self, worker_link *link, const link_reply *answer)
{
    vecenv_pool *pool = self->pool;
    link_set_state(pool, link, LINK_GREETED);
    buffer_append(&link->records, answer->records.data, answer->records.size);
    buffer_append(&link->records, answer->step_records.data, answer->step_records.size);
    if (answer->error.size > 0 || pool->data.base) {
        announce(self, link, answer->error.size > 0);
    } else if (link->index == 0 && lay_out(self, answer->records)) {
        for (uint32_t i = 0; i < pool->config.num_workers; i++) {
            if (pool->links[i].state == LINK_GREETED && !self->workers[i].is_announced) {
                announce(self, &pool->links[i], false);
            }
        }
    }
}

/* Running */

/* For the tally, the server is in a call while it has a command out. */
static void note_result(session *self)
{
    if (self->pool->busy == 0 || !self->is_lock_step) {
        tally_leave(self->pool, true);
    }
    if (self->pool->busy > 0) {
        tally_enter(self->pool);
    }
}

static bool pump(session *self, worker_link *link)
{
    vecenv_pool *pool = self->pool;
    link_reply answer;
    link_event event = link_exchange(pool, link, &answer);
    if (event != LINK_ANSWERED) {
        return event != LINK_QUIET;
    }
    if (link->state == LINK_GREETING) {
        take_greeting(self, link, &answer);
    } else if (answer.kind == REPLY_STEPPED) {
        buffer_append(&link->records, answer.records.data, answer.records.size);
        link->stepped = true;
        link_wake_later(pool, link);
    } else if (link->state == LINK_CONFIGURING && !self->restores) {
        link_set_state(pool, link, LINK_IDLE);
        buffer_append(&link->records, answer.records.data, answer.records.size);
        send_ready(self, link, NO_ENV);
    } else {
        link_set_state(pool, link, LINK_IDLE);
        send_result(self, link, &answer);
        note_result(self);
    }
    self->channel.failed |= link->records.failed;
    return true;
}

static void take_death(session *self, worker_link *link, const notice *death, vecenv_bytes stack)
{
    vecenv_pool *pool = self->pool;
    /* What it finished before it died still counts. */
    while (pump(self, link)) {
    }
    if (link->stepped) {
        send_result(self, link, &(link_reply){.kind = REPLY_STEPPED});
    }
    if (!is_failed_attempt(death->cause)) {
        const vecenv_fault *fault =
            vecenv_get_fault(pool, fault_record(pool, link, death, (vecenv_bytes){0}));
        log_line("pool %llu: %s", (unsigned long long)self->number,
                 fault ? fault->message : "a worker died");
    }
    link_set_state(pool, link, death->gave_up ? LINK_GONE : LINK_DOWN);
    link->pid = 0;
    self->workers[link->index] = (relayed){0};
    buffer_clear(&link->records);
    notice_write(begin_event(self, "died", link->index, death->generation), death, stack);
}

static void take_notice(session *self, const notice *news, vecenv_bytes stack)
{
    vecenv_pool *pool = self->pool;
    worker_link *link = &pool->links[news->worker % pool->config.num_workers];
    if (news->kind == NOTICE_SPAWNED) {
        link_admit(pool, link, news->generation, news->pid);
        map_integer(begin_event(self, "started", link->index, link->generation), "pid", news->pid);
    } else if (news->kind == NOTICE_DIED) {
        take_death(self, link, news, stack);
    } else {
        event_from_notice(pool, link, news, stack);
    }
    if (news->kind == NOTICE_STALLED || news->kind == NOTICE_MEMORY_LOW) {
        const char *event = news->kind == NOTICE_STALLED ? "stalled" : "memory_low";
        notice_write(begin_event(self, event, link->index, link->generation), news, stack);
    }
}

static void read_notices(session *self, bool always)
{
    vecenv_pool *pool = self->pool;
    if (!pool_has_notices(pool) && !always) {
        return;
    }
    mailbox_exchange(&pool->mailbox);
    notice news;
    vecenv_bytes tail;
    while (mailbox_take(&pool->mailbox, &news, sizeof news, &tail)) {
        take_notice(self, &news, tail);
    }
    if (pool->mailbox.peer_gone || mailbox_out_of_memory(&pool->mailbox)) {
        pool_break(pool,
                   pool_fail(pool, VECENV_E_SUPERVISOR_LOST, "the pool's supervisor has ended"));
    }
}

/* True if anything moved. */
static bool pump_all(session *self)
{
    vecenv_pool *pool = self->pool;
    bool moved = false;
    for (uint32_t i = 0; i < pool->config.num_workers && !pool->broken; i++) {
        moved |= pump(self, &pool->links[i]);
    }
    link_wake_workers(pool);
    return moved;
}

/* In lock-step only the last reply rings, so that a batch goes back as one message. Should a worker
 * be slow, the server's next tick sends the others' replies. */
static void arm(session *self)
{
    vecenv_pool *pool = self->pool;
    uint32_t talking = 0;
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        talking += pool->links[i].owes = link_is_talking(&pool->links[i]);
    }
    link_await_replies(pool, self->is_lock_step && talking == pool->busy ? talking : 1);
}

static const char *code_of(vecenv_status status)
{
    if (status == VECENV_E_SUPERVISOR_LOST) {
        return "unknown_pool";
    }
    return status == VECENV_E_MEMORY_BUDGET ? "memory" : "no_resources";
}

void relay_tend(session *self, bool reads_notices)
{
    /* A long message must not keep other clients waiting. */
    enum { MAX_ROUNDS = 64 };
    vecenv_pool *pool = self->pool;
    if (self->state != SESSION_RUNNING) {
        return;
    }
    read_notices(self, reads_notices);
    link_wake_workers(pool);
    int rounds = 0;
    do {
        arm(self);
    } while (pump_all(self) && ++rounds < MAX_ROUNDS);
    if (rounds == MAX_ROUNDS) {
        eventcount_notify(&pool->header->learner_wakeup, WAKE_ALL);
    }
    /* Workers that replace a lost server's are replaced from the first. */
    if (pool->op == VECENV_OP_START && (self->unannounced == 0 || pool->first_generation > 0)) {
        pool->op = VECENV_OP_NONE;
        link_tell_supervisor(pool, &pool->links[0], (notice){.kind = NOTICE_STARTED});
    }
    channel_flush(&self->channel);
    if (self->channel.failed) {
        session_refuse(self, "no_resources", "it has run out of memory");
    } else if (pool->broken) {
        session_refuse(self, code_of(pool->broken), pool->broken_message);
    }
}
