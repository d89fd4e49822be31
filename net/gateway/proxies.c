/* Plays each worker: turns the learner's commands into items, and a server's events into replies
 * and notices. The learner is trusted, and the server is not. */
#include <stdlib.h>

#include "net/gateway/gateway.h"
#include "net/wire/rows.h"
#include "runtime/os/proc.h"
#include "runtime/protocol/replay_log.h"

enum { ROOM_FOR_AN_ITEM = 1024, ROOM_FOR_A_FORM = 128 };

/* For each kind of command. */
static const vecenv_phase phases[] = {VECENV_PHASE_REPLAY, VECENV_PHASE_RESET, VECENV_PHASE_STEP,
                                      VECENV_PHASE_CALL, VECENV_PHASE_CALL};

bool proxies_make(gateway *self)
{
    uint32_t workers = self->settings.num_workers;
    if (segment_map(self->segment, 0, channel_offset(workers, workers), &self->control) == 0) {
        self->proxies = calloc(workers, sizeof *self->proxies);
    }
    if (!self->proxies) {
        return false;
    }
    self->header = (segment_header *)self->control.base;
    self->header->faults.writer = own_pid();
    share *own = self->shares;
    for (uint32_t i = 0; i < workers; i++) {
        own += i == own->first_worker + own->worker_count;
        uint32_t first_env = first_env_of(i, workers, self->settings.num_envs);
        self->proxies[i] =
            (proxy){.index = i,
                    .first_env = first_env,
                    .env_count = first_env_of(i + 1, workers, self->settings.num_envs) - first_env,
                    .share = own,
                    .channel = channel_at(self->control, i, workers)};
        /* The gateway does not spin, so every command must ring. */
        atomic_store(&self->proxies[i].channel->worker_asleep, 1);
        atomic_store(&self->proxies[i].channel->worker_core, -1);
    }
    return true;
}

static void show_phase(const proxy *worker, vecenv_phase phase)
{
    atomic_store_explicit(&worker->channel->status.phase, phase, memory_order_relaxed);
}

/* To the server */

static container begin_item(const gateway *self, const proxy *worker, const char *op, size_t frames,
                            size_t bytes)
{
    channel *link = &worker->share->channel;
    channel_make_room(link, frames, bytes + frames * ROOM_FOR_A_FORM + ROOM_FOR_AN_ITEM,
                      self->longest_message);
    container item = parcel_add_item(&link->parcel);
    map_string(item, "op", op);
    map_integer(item, "worker", worker->index - worker->share->first_worker);
    map_integer(item, "generation", worker->generation);
    return item;
}

static void add_frame(const proxy *worker, vecenv_bytes bytes)
{
    uint8_t *frame = parcel_add_frame(&worker->share->channel.parcel, bytes.size);
    if (frame) {
        memcpy(frame, bytes.data, bytes.size);
    }
}

static bool map_slots(gateway *self, vecenv_bytes description, size_t count)
{
    const vecenv_config *own = &self->settings;
    self->slot_count = count;
    return space_parse(&self->observation, description, "observation_space") == VECENV_OK &&
           segment_map(self->segment, channel_offset(own->num_workers, own->num_workers),
                       count * slot_size(&self->observation, own->num_envs), &self->data) == 0 &&
           slots_locate(self->slots, count, self->data.base, &self->observation, own->num_envs, 0);
}

static void pass_restore(gateway *self, const proxy *worker, vecenv_bytes in)
{
    vecenv_bytes description;
    vecenv_value value;
    vecenv_take(&in, &description);
    for (int field = 0; field < 3; field++) {
        vecenv_read(&in, &value);
    }
    if (self->slot_count == 0 && !map_slots(self, description, (size_t)value.integer)) {
        gateway_fail(self, VECENV_E_NO_MEMORY, "the gateway could not map the batch");
    }
    if (in.size + ROOM_FOR_AN_ITEM > self->longest_message) {
        gateway_fail(self, VECENV_E_REFUSED,
                     "the seeds, attributes and calls that worker %u must start with take %zu "
                     "bytes, but its server's --max-message is %llu. Raise that, or num_workers.",
                     worker->index, in.size, (unsigned long long)self->longest_message);
        return;
    }
    begin_item(self, worker, command_names[COMMAND_CONFIGURE], 1, in.size);
    add_frame(worker, in);
}

static void pass_command(const gateway *self, proxy *worker, vecenv_bytes body)
{
    journal_entry entry;
    entry_of_command(worker->kind, body, worker->env_count, &entry);
    worker->slot = entry.head.slot;
    buffer_clear(&worker->tasks);
    buffer_append(&worker->tasks, entry.tasks.data, entry.tasks.size);
    worker->share->channel.failed |= worker->tasks.failed;

    container item =
        begin_item(self, worker, command_names[worker->kind], entry.head.action_count, body.size);
    vecenv_bytes in = entry.operands;
    vecenv_bytes options = {0};
    map_span(item, "tasks", VECENV_BINARY, entry.tasks);
    map_string(item, "name", read_name(&in));
    vecenv_take(&in, &options);
    write_encoded(map_add(item, "options"), options);
    map_flag(item, "autoreset", entry.head.reset_finished);
    map_flag(item, "checkpoint", entry.head.wants_checkpoints);
    if (entry.head.wants_standby) {
        map_flag(item, "standby", true);
    }
    container forms = list_begin(map_add(item, "actions"));
    vecenv_value column;
    for (uint32_t i = 0; i < entry.head.action_count && vecenv_read(&in, &column); i++) {
        container form = map_begin(list_add(forms));
        map_integer(form, "dtype", column.dtype);
        write_header(map_add(form, "shape"), VECENV_LIST, column.ndim);
        for (uint32_t axis = 0; axis < column.ndim; axis++) {
            write_integer(form.out, column.shape[axis]);
        }
        add_frame(worker, (vecenv_bytes){column.data, column.size});
    }
    if (entry.head.has_arguments) {
        write_header(map_add(item, "arguments"), VECENV_LIST, worker->env_count);
        buffer_append(item.out, in.data, in.size);
    }
}

void proxy_pass_notice(gateway *self, const notice *news)
{
    const proxy *worker = &self->proxies[news->worker];
    if (news->kind == NOTICE_HEALTHY) {
        worker->share->losses = 0;
    }
    if (worker->is_alive && worker->generation == news->generation &&
        worker->share->state == SHARE_RUNNING) {
        container item =
            begin_item(self, worker, news->kind == NOTICE_KILL ? "kill" : "healthy", 0, 0);
        map_string(item, "cause", cause_name(news->cause));
        map_real(item, "seconds", news->seconds);
    }
}

/* The rings */

/* True if anything moved. */
static bool note_movement(gateway *self, const proxy *worker, stream_state state, bool is_sending)
{
    if (state == STREAM_CORRUPT || state == STREAM_NO_MEMORY) {
        gateway_fail(self, VECENV_E_SYSTEM,
                     "the gateway ran out of memory, or its rings were overwritten");
        return false;
    }
    if (state == STREAM_MOVED || (state == STREAM_DONE && is_sending)) {
        wake_learner(self->header, worker->channel, state == STREAM_MOVED);
    }
    return state != STREAM_WAITING;
}

static void reply(gateway *self, proxy *worker, enum message_kind kind)
{
    vecenv_buffer *body = &worker->reply;
    note_movement(self, worker,
                  body->failed ? STREAM_NO_MEMORY
                               : stream_send(&worker->stream, kind, buffer_bytes(body)),
                  true);
    buffer_clear(body);
}

static bool tend(gateway *self, proxy *worker)
{
    stream *own = &worker->stream;
    if (!worker->is_admitted) {
        worker->is_admitted =
            channel_join(worker->channel, self->settings.num_workers, worker->generation, own);
        return worker->is_admitted;
    }
    if (worker->has_greeting) {
        worker->has_greeting = false;
        reply(self, worker, REPLY_DONE);
        return true;
    }
    if (stream_has_backlog(own)) {
        return note_movement(self, worker, stream_flush(own), true);
    }
    stream_state state = stream_receive(own);
    if (state == STREAM_DONE) {
        worker->is_busy = true;
        worker->kind = (enum message_kind)own->frame.kind;
        show_phase(worker, phases[worker->kind]);
        if (worker->kind == COMMAND_CONFIGURE) {
            pass_restore(self, worker, buffer_bytes(&own->message));
        } else {
            pass_command(self, worker, buffer_bytes(&own->message));
        }
    }
    return note_movement(self, worker, state, false);
}

void proxies_tend(gateway *self)
{
    for (proxy *worker = self->proxies; worker < self->proxies + self->settings.num_workers;
         worker++) {
        while (worker->is_alive && !self->has_failed && !self->is_closing && tend(self, worker)) {
        }
    }
    shares_flush(self);
}

/* From the server */

/* Turns a list of [env, kind, value] into records. What a later release adds is left out. */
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
        /* A sealed checkpoint stays the one value that the journal takes it for. */
        if (kind.integer >= VECENV_PART_COUNT && kind.integer != RECORD_SAVED_AT_RESET &&
            kind.integer != RECORD_SAVED_AT_END) {
            if (!read_typed(&value, VECENV_BINARY, &token)) {
                return false;
            }
            value = (vecenv_bytes){token.data, token.size};
        }
        record_append(&worker->reply, (uint32_t)env.integer, (uint32_t)kind.integer, value);
    }
    return true;
}

static bool have_same(vecenv_bytes one, vecenv_bytes other, const char *name)
{
    return vecenv_find(one, name, &one) && vecenv_find(other, name, &other) &&
           one.size == other.size && memcmp(one.data, other.data, one.size) == 0;
}

static bool is_the_pools_env(gateway *self, vecenv_bytes description)
{
    if (self->description.size == 0) {
        buffer_append(&self->description, description.data, description.size);
    }
    vecenv_bytes first = buffer_bytes(&self->description);
    return have_same(first, description, "observation_space") &&
           have_same(first, description, "action_space");
}

static bool take_ready(gateway *self, proxy *worker, fields *event)
{
    share *own = worker->share;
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
        host_note_objection(own->host, "runs an env with other spaces", (vecenv_bytes){0});
        share_lose(self, own, "runs an env with other spaces");
        return true;
    }
    if (description.size > 0 && worker->index == 0) {
        record_append(&worker->reply, 0, VECENV_PART_VALUE, description);
    }
    worker->is_ready = worker->has_greeting = true;
    show_phase(worker, VECENV_PHASE_IDLE);
    bool is_good = take_records(worker, event, "parts", VECENV_PART_ERROR, VECENV_PART_ERROR + 1) &&
                   take_records(worker, event, "notes", RECORD_ORIGIN, RECORD_ORIGIN + 1);
    while (is_good && !self->has_failed && tend(self, worker)) {
    }
    return is_good;
}

static bool take_result(gateway *self, proxy *worker, fields *event, message *given)
{
    static const char *const states[] = {"stepped", "done", "retiring"};
    size_t state = field_choice(event, "state", states, 3);
    bool moves_envs = worker->kind == COMMAND_RESET || worker->kind == COMMAND_STEP;
    if (!worker->is_busy || event->bad || (REPLY_STEPPED + state != REPLY_DONE && !moves_envs)) {
        return false;
    }
    worker->share->unfinished += worker->is_unfinished = REPLY_STEPPED + state == REPLY_STEPPED;
    rows own = {&self->observation, &self->slots[worker->slot], worker->first_env,
                buffer_bytes(&worker->tasks)};
    if ((moves_envs && !rows_unpack(&own, given)) ||
        !take_records(worker, event, "parts", 0, VECENV_PART_COUNT) ||
        !take_records(worker, event, "notes", RECORD_OUTCOME, RECORD_END)) {
        return false;
    }
    worker->is_busy = false;
    show_phase(worker, VECENV_PHASE_IDLE);
    reply(self, worker, (enum message_kind)(REPLY_STEPPED + state));
    /* Else it would wait for the other workers' replies before it had this one replaced. */
    if (REPLY_STEPPED + state == REPLY_RETIRING) {
        eventcount_notify(&self->header->learner_wakeup, WAKE_ALL);
    }
    return true;
}

static void tell_of(gateway *self, const proxy *worker, notice *news, vecenv_bytes tail)
{
    news->worker = worker->index;
    news->generation = worker->generation;
    counters_take_notice(self->control, self->settings.num_workers, news);
    gateway_tell(self, news, tail);
}

static void bury(proxy *worker)
{
    worker->is_alive = worker->is_admitted = worker->is_busy = false;
    worker->share->unfinished -= worker->is_unfinished;
    worker->is_ready = worker->has_greeting = worker->is_unfinished = false;
    buffer_clear(&worker->reply);
}

void proxy_lose(gateway *self, proxy *worker, const char *reason, bool gives_up)
{
    notice death = {.kind = NOTICE_DIED,
                    .pid = worker->pid,
                    .cause = CAUSE_SERVER_LOST,
                    .exit_code = -1,
                    .phase = worker->is_busy ? phases[worker->kind] : VECENV_PHASE_IDLE,
                    .env = NO_ENV,
                    .gave_up = gives_up};
    bury(worker);
    tell_of(self, worker, &death, (vecenv_bytes){(const uint8_t *)reason, strlen(reason)});
}

typedef enum event_kind { STARTED, READY, RESULT, DIED, STALLED, MEMORY_LOW, UNKNOWN } event_kind;

static bool take_news(gateway *self, proxy *worker, event_kind kind, fields *event)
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
        const char *endpoint = worker->share->host->endpoint;
        tail = (vecenv_bytes){(const uint8_t *)endpoint, strlen(endpoint)};
        worker->is_alive = true;
        show_phase(worker, VECENV_PHASE_START);
        worker->pid = news.pid;
    } else if (kind == DIED) {
        bury(worker);
    } else if (kind == MEMORY_LOW && (uint32_t)news.env < worker->share->worker_count) {
        news.env += (int32_t)worker->share->first_worker;
    }
    tell_of(self, worker, &news, tail);
    return true;
}

bool proxy_take_event(gateway *self, share *own, fields *event, message *given)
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
    return take_news(self, worker, kind, event);
}
