#include "runtime/learner/transport/link.h"

#include <stdlib.h>

static const double repair_period = 0.5;

struct worker_link {
    link_set *set;
    worker_span span;
    shared_channel *channel;
    link_state state;
    uint32_t generation;
    pid_t pid;
    vecenv_buffer server;
    stream stream;
    enum message_kind sent;
    double discarded_at;
    worker_link *next_to_wake; /* NULL unless it is in the set's list */
};

struct link_set {
    pool_context *context;
    segment_header *header;
    supervisor_process *supervisor;
    uint32_t counts[LINK_STATE_COUNT];
    worker_link *to_wake; /* a list, whose last points to itself */
    spinner spinner;
    bool has_streamed;
    double next_repair;
    uint32_t size;
    worker_link links[];
};

/* What a whole reply leads to. In the other states, none is expected. */
static const link_state after_reply[LINK_STATE_COUNT] = {
    [LINK_GREETING] = LINK_GREETED,
    [LINK_CONFIGURING] = LINK_IDLE,
    [LINK_BUSY] = LINK_IDLE,
    [LINK_DISCARDED] = LINK_IDLE,
};

static bool is_talking(link_state state)
{
    return after_reply[state] != LINK_DOWN;
}

/* The only place where a state changes:
 *
 *   DOWN        -> GREETING       link_admit
 *   GREETED     -> CONFIGURING    link_configure
 *   IDLE        -> BUSY           link_send
 *   BUSY        -> DISCARDED      link_discard
 *   as after_reply says           link_poll
 *   any         -> KILLING        link_kill
 *   any         -> DOWN or GONE   link_mark_dead
 */
static void set_state(worker_link *self, link_state state)
{
    self->set->counts[self->state]--;
    self->set->counts[state]++;
    self->state = state;
}

/* The set */

link_set *links_new(pool_context *context, const pool_segment *segment,
                    supervisor_process *supervisor)
{
    uint32_t size = context->config.num_workers;
    link_set *self = calloc(1, sizeof *self + size * sizeof(worker_link));
    if (!self) {
        return NULL;
    }
    self->context = context;
    self->header = pool_segment_header(segment);
    self->supervisor = supervisor;
    self->spinner = spinner_for(self->header->spin);
    self->size = self->counts[LINK_DOWN] = size;
    for (uint32_t i = 0; i < size; i++) {
        self->links[i] = (worker_link){
            .set = self, .span = span_of(context, i), .channel = pool_segment_channel(segment, i)};
    }
    return self;
}

void links_free(link_set *self)
{
    for (uint32_t i = 0; self && i < self->size; i++) {
        stream_free(&self->links[i].stream);
        vecenv_buffer_free(&self->links[i].server);
    }
    free(self);
}

worker_link *links_at(link_set *self, uint32_t worker)
{
    return &self->links[worker];
}

uint32_t links_count(const link_set *self, link_state state)
{
    return self->counts[state];
}

uint32_t links_talking(const link_set *self)
{
    uint32_t count = 0;
    for (link_state state = 0; state < LINK_STATE_COUNT; state++) {
        count += is_talking(state) ? self->counts[state] : 0;
    }
    return count;
}

static void wake_later(worker_link *self)
{
    if (!self->next_to_wake) {
        self->next_to_wake = self->set->to_wake ? self->set->to_wake : self;
        self->set->to_wake = self;
    }
}

/* One fence for all, so that the writes to many workers' cache lines overlap. */
void links_flush(link_set *self)
{
    if (!self->to_wake) {
        return;
    }
    eventcount_fence();
    uint32_t groups = 0;
    int32_t core = publish_core(&self->header->learner_core);
    self->spinner.shares_core = false;
    for (worker_link *link; (link = self->to_wake);) {
        self->to_wake = link->next_to_wake == link ? NULL : link->next_to_wake;
        link->next_to_wake = NULL;
        self->spinner.shares_core |=
            atomic_load_explicit(&link->channel->worker_core, memory_order_relaxed) == core;
        if (atomic_load_explicit(&link->channel->worker_asleep, memory_order_relaxed)) {
            groups |= wake_group(link->span.worker);
        }
    }
    if (groups) {
        eventcount_notify(&self->header->workers, groups);
    }
}

bool links_spin(link_set *self)
{
    return spinner_spin(&self->spinner);
}

void links_end_spin(link_set *self)
{
    spinner_done(&self->spinner);
}

void links_expect_replies(link_set *self, uint32_t count)
{
    atomic_store(&self->header->awaited, (int32_t)count);
    for (const worker_link *link = self->links; link < self->links + self->size; link++) {
        if (is_talking(link->state)) {
            atomic_store_explicit(&link->channel->learner_asleep, 1, memory_order_release);
        }
    }
    eventcount_fence();
}

bool links_repair_if_due(link_set *self)
{
    double now = clock_now();
    if (now < self->next_repair) {
        return false;
    }
    self->next_repair = now + repair_period;
    uint32_t groups = 0;
    for (worker_link *link = self->links; link < self->links + self->size; link++) {
        if (is_talking(link->state)) {
            stream_republish(&link->stream);
            atomic_store(&link->channel->admitted, link->generation + 1);
            groups |= wake_group(link->span.worker);
        }
    }
    if (groups) {
        eventcount_notify(&self->header->workers, groups);
    }
    return true;
}

bool links_are_streaming(const link_set *self)
{
    return self->has_streamed;
}

void links_forget_streaming(link_set *self)
{
    self->has_streamed = false;
}

bool links_are_mid_message(const link_set *self)
{
    for (const worker_link *link = self->links; link < self->links + self->size; link++) {
        if (is_talking(link->state) && stream_is_mid_message(&link->stream)) {
            return true;
        }
    }
    return false;
}

/* A link's process */

worker_span link_span(const worker_link *self)
{
    return self->span;
}

link_state link_state_of(const worker_link *self)
{
    return self->state;
}

pid_t link_pid(const worker_link *self)
{
    return self->pid;
}

uint32_t link_generation(const worker_link *self)
{
    return self->generation;
}

vecenv_bytes link_server(const worker_link *self)
{
    return buffer_bytes(&self->server);
}

enum message_kind link_sent(const worker_link *self)
{
    return self->sent;
}

void link_admit(worker_link *self, const notice *spawned, vecenv_bytes server)
{
    /* The last process is reaped, and the new one keeps off the rings until it is admitted. */
    shared_channel *channel = self->channel;
    size_t capacity = ring_capacity(self->set->size);
    memset(&channel->commands, 0, sizeof channel->commands);
    memset(&channel->replies, 0, sizeof channel->replies);
    stream_open(&self->stream, ring_writer(&channel->commands, command_bytes(channel), capacity),
                ring_reader(&channel->replies, reply_bytes(channel, capacity), capacity),
                spawned->generation);
    self->generation = spawned->generation;
    self->pid = spawned->pid;
    buffer_clear(&self->server);
    buffer_append(&self->server, server.data, server.size);
    set_state(self, LINK_GREETING);
    atomic_store_explicit(&channel->admitted, self->generation + 1, memory_order_release);
    wake_later(self);
}

void link_mark_dead(worker_link *self, const notice *death)
{
    set_state(self, death->gave_up ? LINK_GONE : LINK_DOWN);
    self->pid = 0;
}

void link_tell_supervisor(const worker_link *self, notice news)
{
    news.worker = self->span.worker;
    news.generation = self->generation;
    mailbox_post(supervisor_mailbox(self->set->supervisor), &news, sizeof news, (vecenv_bytes){0});
}

void link_kill(worker_link *self, death_cause cause, double seconds)
{
    set_state(self, LINK_KILLING);
    link_tell_supervisor(self, (notice){.kind = NOTICE_KILL, .cause = cause, .seconds = seconds});
}

/* Sending */

/* Kills the worker if not. */
static bool is_sound(worker_link *self, stream_state state)
{
    if (state == STREAM_NO_MEMORY) {
        break_out_of_memory(self->set->context);
    }
    if (state == STREAM_CORRUPT || state == STREAM_NO_MEMORY) {
        link_kill(self, CAUSE_CORRUPT, 0);
        return false;
    }
    return true;
}

void link_send(worker_link *self, enum message_kind kind, const vecenv_buffer *command)
{
    self->sent = kind;
    set_state(self, kind == COMMAND_CONFIGURE ? LINK_CONFIGURING : LINK_BUSY);
    is_sound(self, command->failed ? STREAM_NO_MEMORY
                                   : stream_send(&self->stream, kind, buffer_bytes(command)));
    wake_later(self);
}

void link_configure(worker_link *self, const slot_set *slots, const vecenv_buffer *replay_log)
{
    const vecenv_config *config = &self->set->context->config;
    vecenv_buffer command = {.failed = replay_log->failed};
    write_encoded(&command, slots_description(slots));
    write_integer(&command, config->num_envs);
    write_boolean(&command, config->replay);
    write_integer(&command, slots_count(slots));
    buffer_append(&command, replay_log->data, replay_log->size);
    link_send(self, COMMAND_CONFIGURE, &command);
    vecenv_buffer_free(&command);
}

void link_discard(worker_link *self)
{
    set_state(self, LINK_DISCARDED);
    self->discarded_at = clock_now();
}

double link_discarded_at(const worker_link *self)
{
    double now = clock_now();
    return now - unpaused(&self->channel->status, now - self->discarded_at);
}

/* Receiving */

static bool take_reply(worker_link *self, worker_reply *reply)
{
    uint32_t kind = self->stream.frame.kind;
    bool may_be_partial = self->state >= LINK_BUSY && self->sent <= COMMAND_STEP;
    bool is_expected =
        kind == REPLY_DONE || (may_be_partial && (kind == REPLY_STEPPED || kind == REPLY_RETIRING));
    if (!is_expected || !reply_read(buffer_bytes(&self->stream.message), self->span.env_count,
                                    units_in(self->set->context, self->span), reply)) {
        return false;
    }
    reply->kind = (enum message_kind)kind;
    if (kind == REPLY_STEPPED) {
        /* It may be waiting for room for the rest. */
        wake_later(self);
    } else {
        set_state(self, after_reply[self->state]);
    }
    return true;
}

link_event link_poll(worker_link *self, worker_reply *reply)
{
    if (!is_talking(self->state)) {
        return LINK_QUIET;
    }
    bool is_sending = stream_has_backlog(&self->stream);
    stream_state state = is_sending ? stream_flush(&self->stream) : stream_receive(&self->stream);
    if (state == STREAM_WAITING) {
        return LINK_QUIET;
    }
    if (state == STREAM_DONE && !is_sending) {
        if (take_reply(self, reply)) {
            return LINK_ANSWERED;
        }
        state = STREAM_CORRUPT;
    }
    if (is_sound(self, state)) {
        /* The rest of a long message is about to follow, so it is worth spinning afresh. */
        links_end_spin(self->set);
        self->set->has_streamed = true;
        wake_later(self);
    }
    return LINK_MOVED;
}

void link_move_records(worker_link *self, const worker_reply *reply, vecenv_buffer *out)
{
    vecenv_buffer *message = &self->stream.message;
    message->size = reply->records.size;
    if (out->size == 0) {
        vecenv_buffer empty = *out;
        *out = *message;
        *message = empty;
    } else {
        buffer_append(out, message->data, message->size);
    }
    if (out->failed) {
        break_out_of_memory(self->set->context);
    }
}
