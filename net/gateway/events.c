/* Turns a server's messages into replies and notices for the learner. The server is not trusted. */
#include "ipc/clock.h"
#include "net/gateway/gateway.h"
#include "net/wire/rows.h"

enum { LONGEST_QUOTE = 1000 };

/* Events of one worker */

/* Turns a list of [env, kind, value] into records. Kinds that a later release adds are left out. */
static bool take_records(proxy *worker, fields *event, const char *name, uint32_t first_kind,
                         uint32_t end_kind)
{
    vecenv_bytes in;
    for (size_t left = field_list(event, name, &in); left > 0; left--) {
        vecenv_value token;
        vecenv_value env;
        vecenv_value kind;
        vecenv_bytes value;
        vecenv_bytes own;
        if (!vecenv_take(&in, &own) || !read_typed(&own, VECENV_LIST, &token) ||
            !read_typed(&own, VECENV_INTEGER, &env) || (uint64_t)env.integer >= worker->env_count ||
            !read_typed(&own, VECENV_INTEGER, &kind) || !vecenv_take(&own, &value)) {
            return false;
        }
        if (kind.integer < first_kind || kind.integer >= end_kind) {
            continue;
        }
        /* Step records travel wrapped in a binary. A sealed checkpoint or state stays wrapped,
         * since the learner stores it as one value. */
        if (kind.integer >= VECENV_PART_COUNT && kind.integer != RECORD_SAVED_AT_RESET &&
            kind.integer != RECORD_SAVED_AT_END && kind.integer != RECORD_STATE) {
            if (!read_typed(&value, VECENV_BINARY, &token)) {
                return false;
            }
            value = (vecenv_bytes){token.data, token.size};
        }
        record_append(&worker->reply, (uint32_t)env.integer, (uint32_t)kind.integer, value);
    }
    return true;
}

static bool is_the_pools_env(gateway *self, vecenv_bytes description)
{
    if (self->description.size == 0) {
        buffer_append(&self->description, description.data, description.size);
    }
    vecenv_bytes first = buffer_bytes(&self->description);
    return have_same_value(first, description, "observation_space") &&
           have_same_value(first, description, "action_space");
}

static bool take_ready(gateway *self, proxy *worker, fields *event)
{
    shard *own = worker->shard;
    vecenv_bytes description = field_value(event, "description");
    if (worker->is_ready) {
        return false;
    }
    if (description.size > 0 && !is_the_pools_env(self, description)) {
        if (!self->has_started) {
            gateway_fail(self, VECENV_E_REFUSED,
                         "the servers' envs differ in their spaces, at %s for one",
                         own->host->endpoint);
        }
        own->host->is_unfit = true;
        host_record_refusal(own->host, "runs an env with other spaces", (vecenv_bytes){0});
        shard_lose(self, own, "runs an env with other spaces");
        return true;
    }
    if (description.size > 0 && worker->index == 0) {
        record_append(&worker->reply, 0, VECENV_PART_VALUE, description);
    }
    worker->is_ready = worker->has_greeting = true;
    proxy_show_phase(worker, VECENV_PHASE_IDLE);
    bool is_good = take_records(worker, event, "parts", VECENV_PART_ERROR, VECENV_PART_ERROR + 1) &&
                   take_records(worker, event, "notes", RECORD_ORIGIN, RECORD_ORIGIN + 1);
    while (is_good && !self->has_failed && proxy_poll(self, worker)) {
    }
    return is_good;
}

static bool take_result(gateway *self, proxy *worker, fields *event, message *given)
{
    static const char *const states[] = {"stepped", "done", "retiring"};
    size_t state = field_choice(event, "state", states, 3);
    bool moves_envs = is_step_or_reset(worker->kind);
    if (!worker->is_busy || event->bad || (REPLY_STEPPED + state != REPLY_DONE && !moves_envs)) {
        return false;
    }
    worker->shard->unfinished += worker->is_unfinished = REPLY_STEPPED + state == REPLY_STEPPED;
    rows own = {&self->observation, &self->slots[worker->slot], worker->first_env,
                buffer_bytes(&worker->tasks)};
    if ((moves_envs && !rows_unpack(&own, given)) ||
        !take_records(worker, event, "parts", 0, VECENV_PART_COUNT) ||
        !take_records(worker, event, "notes", RECORD_OUTCOME, RECORD_END)) {
        return false;
    }
    worker->is_busy = false;
    proxy_show_phase(worker, VECENV_PHASE_IDLE);
    proxy_reply(self, worker, (enum message_kind)(REPLY_STEPPED + state));
    /* Wake the learner now, or it would wait for the other workers before it replaced this one. */
    if (REPLY_STEPPED + state == REPLY_RETIRING) {
        eventcount_notify(&self->header->learner_wakeup, WAKE_ALL);
    }
    return true;
}

typedef enum event_kind { STARTED, READY, RESULT, DIED, STALLED, MEMORY_LOW, UNKNOWN } event_kind;

static bool take_notice(gateway *self, proxy *worker, event_kind kind, fields *event)
{
    static const notice_kind kinds[] = {[STARTED] = NOTICE_SPAWNED,
                                        [DIED] = NOTICE_DIED,
                                        [STALLED] = NOTICE_STALLED,
                                        [MEMORY_LOW] = NOTICE_MEMORY_LOW};
    notice news = {.kind = kinds[kind]};
    vecenv_bytes tail;
    notice_read(event, &news, &tail);
    if (event->bad || (kind == STARTED && (worker->is_alive || news.pid == 0))) {
        return false;
    }
    if (kind == STARTED) {
        const char *endpoint = worker->shard->host->endpoint;
        tail = string_bytes(endpoint);
        worker->is_alive = true;
        proxy_show_phase(worker, VECENV_PHASE_START);
        worker->pid = news.pid;
    } else if (kind == DIED) {
        proxy_mark_dead(worker);
    } else if (kind == MEMORY_LOW && (uint32_t)news.env < worker->shard->worker_count) {
        news.env += (int32_t)worker->shard->first_worker;
    }
    proxy_tell(self, worker, &news, tail);
    return true;
}

static bool take_worker_event(gateway *self, shard *own, fields *event, message *given)
{
    static const char *const names[] = {"started", "ready",   "result",
                                        "died",    "stalled", "memory_low"};
    event_kind kind = (event_kind)field_choice(event, "event", names, UNKNOWN);
    if (kind == UNKNOWN || self->has_failed) {
        return field_span(event, "event", VECENV_STRING).size > 0;
    }
    proxy *worker = &self->proxies[own->first_worker +
                                   field_integer(event, "worker", 0, own->worker_count - 1, -1)];
    uint32_t generation = (uint32_t)field_integer(event, "generation", 0, INT32_MAX, -1);
    /* The learner's rings for an older generation may look fresh, and must not be joined again. */
    if (event->bad || (kind == STARTED && worker->pid && generation <= worker->generation)) {
        return false;
    }
    if (kind == READY || kind == RESULT) {
        return worker->is_alive && generation == worker->generation &&
               (kind == READY ? take_ready(self, worker, event)
                              : take_result(self, worker, event, given));
    }
    if (worker->is_alive && kind == DIED && generation != worker->generation) {
        return false;
    }
    if (!worker->is_alive && kind <= DIED && generation > worker->generation) {
        worker->generation = generation;
    }
    return take_notice(self, worker, kind, event);
}

/* Messages for one shard */

static void take_refusal(gateway *self, shard *own, fields *header)
{
    vecenv_bytes said = field_span(header, "message", VECENV_STRING);
    text how = {0};
    say(&how, "said: %.*s", said.size < LONGEST_QUOTE ? (int)said.size : LONGEST_QUOTE,
        (const char *)said.data);
    /* After any other refusal, another server may do better. */
    bool is_final = !self->has_started || field_is(header, "code", "malformed");
    if (is_final && own->state != SHARD_CLOSING && !field_is(header, "code", "unknown_pool")) {
        gateway_fail(self,
                     field_is(header, "code", "memory") ? VECENV_E_MEMORY_BUDGET : VECENV_E_REFUSED,
                     "the server at %s %s", own->host->endpoint, how.data);
    }
    shard_lose(self, own, how.data);
    /* That server is already closing the envs, which disown_last_pool would cut short. */
    own->last_host = NULL;
}

/* A pong comes after all that was sent before it, so whatever it shows to be missing is lost. */
static void take_pong(gateway *self, shard *own, fields *header)
{
    channel *link = &own->channel;
    bool lacks_ours = link->acknowledged < field_u64(header, "seen");
    bool lacks_its_own = link->received < field_u64(header, "sent");
    if (own->state != SHARD_RUNNING || !(lacks_ours || lacks_its_own)) {
        own->gap_since = 0;
        return;
    }
    /* Pings may get through where a long message never does, so the wait for one message is
     * bounded. */
    uint64_t place = lacks_ours ? link->acknowledged : link->received;
    if (own->gap_since == 0 || place != own->gap_place) {
        own->gap_since = clock_now();
        own->gap_place = place;
    } else if (clock_now() - own->gap_since > self->settings.server_timeout) {
        shard_lose(self, own, "answered pings, but a message was lost each time that it was sent");
        return;
    }
    if (lacks_ours) {
        channel_resend(link);
    }
    if (lacks_its_own) {
        own->wants_resend = true;
        own->next_ping = sooner(own->next_ping, clock_now() + hurried_ping_period / 10);
    }
}

/* An event from a later release may have more frames than are read here. Those are skipped. */
static bool take_event(gateway *self, shard *own, fields *event, message *given)
{
    size_t before = given->frames_left;
    int64_t count = field_integer(event, "frames", -1, (int64_t)before, -1);
    if (event->bad || !take_worker_event(self, own, event, given)) {
        return false;
    }
    while ((int64_t)(before - given->frames_left) < count) {
        message_take_frame(given, &(vecenv_bytes){0});
    }
    return true;
}

static bool take_work(gateway *self, shard *own, message *given)
{
    if (field_u64(&given->header, "seq") != own->channel.received + 1) {
        return true;
    }
    own->channel.received++;
    vecenv_bytes items;
    bool is_good = true;
    for (size_t left = field_list(&given->header, "items", &items);
         is_good && left > 0 && own->state == SHARD_RUNNING; left--) {
        fields event;
        is_good = fields_take(&items, &event) && take_event(self, own, &event, given);
    }
    return is_good && own->unfinished == 0;
}

void shard_take(gateway *self, shard *own, message *given)
{
    fields *header = &given->header;
    if (field_is(header, "type", "refusal")) {
        take_refusal(self, own, header);
        return;
    }
    if (field_is(header, "type", "closed")) {
        shard_lose(self, own, "closed the pool");
        return;
    }
    const host *server = own->host;
    own->state = own->state == SHARD_OPENING ? SHARD_RUNNING : own->state;
    channel_take_ack(&own->channel, field_u64(header, "ack"));
    if (field_is(header, "type", "pong")) {
        take_pong(self, own, header);
    }
    if ((field_is(header, "type", "work") && !take_work(self, own, given)) || header->bad) {
        gateway_fail(self, VECENV_E_REFUSED, "the server at %s sent a malformed message",
                     server->endpoint);
    }
}
