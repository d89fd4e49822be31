/* Stands in for each worker on its rings, and turns the learner's commands into items for a server.
 * The learner is trusted. */
#include <stdlib.h>

#include "net/gateway/gateway.h"
#include "runtime/os/proc.h"
#include "runtime/protocol/replay_log.h"

enum { ROOM_FOR_AN_ITEM = 1024, ROOM_FOR_A_FORM = 128 };

/* For each kind of command. */
static const vecenv_phase phases[] = {VECENV_PHASE_REPLAY, VECENV_PHASE_RESET, VECENV_PHASE_STEP,
                                      VECENV_PHASE_CALL,   VECENV_PHASE_CALL,  VECENV_PHASE_REPLAY,
                                      VECENV_PHASE_CALL};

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
    shard *own = self->shards;
    for (uint32_t i = 0; i < workers; i++) {
        own += i == own->first_worker + own->worker_count;
        uint32_t first_env = first_env_of(i, workers, self->settings.num_envs);
        self->proxies[i] = (proxy){.index = i,
                                   .first_env = first_env,
                                   .env_count = env_count_of(i, workers, self->settings.num_envs),
                                   .shard = own,
                                   .channel = channel_at(self->control, i, workers)};
        /* The gateway does not spin, so the learner must notify it of every command. */
        atomic_store(&self->proxies[i].channel->worker_asleep, 1);
        atomic_store(&self->proxies[i].channel->worker_core, -1);
    }
    return true;
}

void proxy_show_phase(const proxy *worker, vecenv_phase phase)
{
    atomic_store_explicit(&worker->channel->status.phase, phase, memory_order_relaxed);
}

/* To the server */

static container begin_item(const gateway *self, const proxy *worker, const char *op, size_t frames,
                            size_t bytes)
{
    channel *link = &worker->shard->channel;
    channel_make_room(link, frames, bytes + frames * ROOM_FOR_A_FORM + ROOM_FOR_AN_ITEM,
                      self->longest_message);
    container item = outgoing_add_item(&link->outgoing);
    map_string(item, "op", op);
    map_integer(item, "worker", worker->index - worker->shard->first_worker);
    map_integer(item, "generation", worker->generation);
    return item;
}

static void add_frame(const proxy *worker, vecenv_bytes bytes)
{
    uint8_t *frame = outgoing_add_frame(&worker->shard->channel.outgoing, bytes.size);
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
    worker->shard->channel.failed |= worker->tasks.failed;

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
        worker->shard->losses = 0;
    }
    if (worker->is_alive && worker->generation == news->generation &&
        worker->shard->state == SHARD_RUNNING) {
        container item =
            begin_item(self, worker, news->kind == NOTICE_KILL ? "kill" : "healthy", 0, 0);
        map_string(item, "cause", cause_name(news->cause));
        map_real(item, "seconds", news->seconds);
    }
}

/* The rings */

/* True if anything moved. */
static bool take_stream_state(gateway *self, const proxy *worker, stream_state state,
                              bool is_sending)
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

void proxy_reply(gateway *self, proxy *worker, enum message_kind kind)
{
    vecenv_buffer *body = &worker->reply;
    take_stream_state(self, worker,
                      body->failed ? STREAM_NO_MEMORY
                                   : stream_send(&worker->stream, kind, buffer_bytes(body)),
                      true);
    buffer_clear(body);
}

bool proxy_poll(gateway *self, proxy *worker)
{
    stream *own = &worker->stream;
    if (!worker->is_admitted) {
        worker->is_admitted =
            channel_join(worker->channel, self->settings.num_workers, worker->generation, own);
        return worker->is_admitted;
    }
    if (worker->has_greeting) {
        worker->has_greeting = false;
        proxy_reply(self, worker, REPLY_DONE);
        return true;
    }
    if (stream_has_backlog(own)) {
        return take_stream_state(self, worker, stream_flush(own), true);
    }
    stream_state state = stream_receive(own);
    if (state == STREAM_DONE) {
        worker->is_busy = true;
        worker->kind = (enum message_kind)own->frame.kind;
        proxy_show_phase(worker, phases[worker->kind]);
        if (worker->kind == COMMAND_CONFIGURE) {
            pass_restore(self, worker, buffer_bytes(&own->message));
        } else {
            pass_command(self, worker, buffer_bytes(&own->message));
        }
    }
    return take_stream_state(self, worker, state, false);
}

void proxies_poll(gateway *self)
{
    for (proxy *worker = self->proxies; worker < self->proxies + self->settings.num_workers;
         worker++) {
        while (worker->is_alive && !self->has_failed && !self->is_closing &&
               proxy_poll(self, worker)) {
        }
    }
    shards_flush(self);
}

void proxy_tell(gateway *self, const proxy *worker, notice *news, vecenv_bytes tail)
{
    news->worker = worker->index;
    news->generation = worker->generation;
    counters_take_notice(self->control, self->settings.num_workers, news);
    gateway_tell(self, news, tail);
}

void proxy_mark_dead(proxy *worker)
{
    worker->is_alive = worker->is_admitted = worker->is_busy = false;
    worker->shard->unfinished -= worker->is_unfinished;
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
    proxy_mark_dead(worker);
    proxy_tell(self, worker, &death, string_bytes(reason));
}
