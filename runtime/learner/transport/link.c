/* The learner's end of one worker's rings. Nothing that comes out of them is trusted. */
#include "runtime/learner/pool.h"

void link_set_state(vecenv_pool *pool, worker_link *link, link_state state)
{
    pool->busy += (uint32_t)(state == LINK_BUSY) - (uint32_t)(link->state == LINK_BUSY);
    link->state = state;
}

void link_tell_supervisor(vecenv_pool *pool, const worker_link *link, notice news)
{
    news.worker = link->index;
    news.generation = link->generation;
    mailbox_post(&pool->mailbox, &news, sizeof news, (vecenv_bytes){0});
}

void link_kill(vecenv_pool *pool, worker_link *link, death_cause cause, double seconds)
{
    link_set_state(pool, link, LINK_DOOMED);
    link_tell_supervisor(pool, link,
                         (notice){.kind = NOTICE_KILL, .cause = cause, .seconds = seconds});
}

void link_wake_later(vecenv_pool *pool, worker_link *link)
{
    if (!link->is_to_wake) {
        link->is_to_wake = true;
        link->next_to_wake = pool->to_wake;
        pool->to_wake = link;
    }
}

/* One fence for all, so that the writes to many workers' cache lines overlap. */
void link_wake_workers(vecenv_pool *pool)
{
    if (!pool->to_wake) {
        return;
    }
    eventcount_fence();
    uint32_t groups = 0;
    int32_t core = publish_core(&pool->header->learner_core);
    pool->spinner.shares_core = false;
    for (worker_link *link; (link = pool->to_wake); pool->to_wake = link->next_to_wake) {
        link->is_to_wake = false;
        pool->spinner.shares_core |=
            atomic_load_explicit(&link->channel->worker_core, memory_order_relaxed) == core;
        if (atomic_load_explicit(&link->channel->worker_asleep, memory_order_relaxed)) {
            groups |= wake_group(link->index);
        }
    }
    if (groups) {
        eventcount_notify(&pool->header->workers, groups);
    }
}

void link_admit(vecenv_pool *pool, worker_link *link, uint32_t generation, pid_t pid)
{
    /* The last process is reaped, and the new one keeps off the rings until it is admitted. */
    shared_channel *channel = link->channel;
    size_t capacity = ring_capacity(pool->config.num_workers);
    memset(&channel->commands, 0, sizeof channel->commands);
    memset(&channel->replies, 0, sizeof channel->replies);
    stream_open(&link->stream, ring_writer(&channel->commands, command_bytes(channel), capacity),
                ring_reader(&channel->replies, reply_bytes(channel, capacity), capacity),
                generation);
    link->generation = generation;
    link->pid = pid;
    if (!link->recovery.is_recycling) {
        link->proved = generation == 0;
        link->new_steps = 0;
    }
    link_set_state(pool, link, LINK_GREETING);
    atomic_store_explicit(&channel->admitted, generation + 1, memory_order_release);
    link_wake_later(pool, link);
}

static bool is_sound(vecenv_pool *pool, worker_link *link, stream_state state)
{
    if (state == STREAM_NO_MEMORY) {
        pool_out_of_memory(pool);
    }
    if (state == STREAM_CORRUPT || state == STREAM_NO_MEMORY) {
        link_kill(pool, link, CAUSE_CORRUPT, 0);
        return false;
    }
    return true;
}

static void send(vecenv_pool *pool, worker_link *link, enum message_kind kind,
                 const vecenv_buffer *body)
{
    link->sent = kind;
    link_set_state(pool, link, kind == COMMAND_CONFIGURE ? LINK_CONFIGURING : LINK_BUSY);
    is_sound(pool, link,
             body->failed ? STREAM_NO_MEMORY
                          : stream_send(&link->stream, kind, buffer_bytes(body)));
    link_wake_later(pool, link);
}

void link_configure(vecenv_pool *pool, worker_link *link, vecenv_bytes replay_log)
{
    vecenv_buffer body = {0};
    write_encoded(&body, buffer_bytes(&pool->description));
    write_integer(&body, pool->config.num_envs);
    write_boolean(&body, pool->config.replay);
    write_integer(&body, pool->slot_count);
    if (replay_log.size > 0) {
        buffer_append(&body, replay_log.data, replay_log.size);
    } else {
        journal_write_past(pool, link, link->recovery.choice, NULL, &body);
    }
    send(pool, link, COMMAND_CONFIGURE, &body);
    vecenv_buffer_free(&body);
}

void link_send_command(vecenv_pool *pool, worker_link *link)
{
    static const enum message_kind kinds[] = {[VECENV_OP_RESET] = COMMAND_RESET,
                                              [VECENV_OP_STEP] = COMMAND_STEP,
                                              [VECENV_OP_CALL] = COMMAND_CALL,
                                              [VECENV_OP_SET_ATTR] = COMMAND_SET_ATTR};
    memcpy(link->command.data + offsetof(command_head, slot), &link->slot, sizeof link->slot);
    send(pool, link, kinds[link->op], &link->command);
}

static bool is_sound_note(const worker_link *link, const record *note)
{
    size_t units = link->journal.unit_count;
    switch (note->part) {
    case RECORD_OUTCOME:
        return note->value.size == sizeof(double) ||
               note->value.size == sizeof(double) + units * sizeof(unit_digest);
    case RECORD_DRAWS:
    case RECORD_METHOD:
    case RECORD_COMPLETE:
    case RECORD_WROTE:
    case RECORD_MISSING:
    case RECORD_KEPT:
        return true;
    case RECORD_ORIGIN:
        return note->value.size >= sizeof(origin);
    case RECORD_STANDBY:
        return note->value.size >= sizeof(standby_report);
    case RECORD_SAVED_AT_RESET:
    case RECORD_SAVED_AT_END:
        return note->env < units && is_one_value(note->value);
    case RECORD_FORBIDDEN:
        return note->env < units;
    case RECORD_VERDICT:
        return note->env < units && note->value.size >= sizeof(replay_verdict);
    case RECORD_RESETS:
        return note->value.size == sizeof(timed_resets);
    default:
        return false;
    }
}

static bool read_reply(const worker_link *link, link_reply *out)
{
    uint32_t kind = link->stream.frame.kind;
    bool may_be_partial = link->state == LINK_BUSY && link->sent <= COMMAND_STEP;
    if (kind != REPLY_DONE &&
        !((kind == REPLY_STEPPED || kind == REPLY_RETIRING) && may_be_partial)) {
        return false;
    }
    vecenv_bytes in = buffer_bytes(&link->stream.message);
    *out =
        (link_reply){.kind = (enum message_kind)kind, .records = {in.data, 0}, .step_records = in};
    for (bool has_note = false; in.size > 0;) {
        record next;
        if (!record_take(&in, &next) || next.env >= link->env_count) {
            return false;
        }
        has_note |= next.part >= VECENV_PART_COUNT;
        if (has_note ? !is_sound_note(link, &next) : !is_one_value(next.value)) {
            return false;
        }
        if (next.part == RECORD_OUTCOME) {
            memcpy(&out->spent.seconds, next.value.data, sizeof out->spent.seconds);
        } else if (next.part == RECORD_RESETS) {
            memcpy(&out->spent.resets, next.value.data, sizeof out->spent.resets);
        } else if (!has_note) {
            out->records.size += out->step_records.size - in.size;
            out->step_records = in;
        }
        if (next.part == VECENV_PART_ERROR && out->error.size == 0) {
            out->error = next.value;
        }
    }
    return true;
}

static void keep_records(vecenv_pool *pool, worker_link *link, const link_reply *answer)
{
    vecenv_buffer *message = &link->stream.message;
    message->size = answer->records.size;
    if (link->records.size == 0) {
        vecenv_buffer empty = link->records;
        link->records = *message;
        *message = empty;
    } else {
        buffer_append(&link->records, message->data, message->size);
    }
    if (link->records.failed) {
        pool_out_of_memory(pool);
    }
}

static link_event take_start_reply(vecenv_pool *pool, worker_link *link, const link_reply *answer)
{
    bool is_greeting = link->state == LINK_GREETING;
    link_set_state(pool, link, is_greeting ? LINK_GREETED : LINK_IDLE);
    if (pool->op == VECENV_OP_START) {
        journal_take_notes(&link->journal, answer->step_records);
        keep_records(pool, link, answer);
        if (answer->error.size > 0) {
            pool_break(pool, result_collect(pool));
        }
        return LINK_ANSWERED;
    }
    if (answer->error.size > 0) {
        buffer_append(&link->start_error, answer->error.data, answer->error.size);
        link_kill(pool, link, CAUSE_BAD_START, 0);
    } else if (is_greeting) {
        recovery_take_greeting(pool, link, answer->step_records);
    } else if (recovery_take_verdicts(pool, link, answer->step_records)) {
        journal_take_notes(&link->journal, answer->step_records);
    }
    return LINK_MOVED;
}

static link_event take_reply(vecenv_pool *pool, worker_link *link, const link_reply *answer)
{
    if (link->state != LINK_BUSY) {
        return take_start_reply(pool, link, answer);
    }
    enum message_kind kind = answer->kind;
    bool wanted = !link->stale;
    if (kind != REPLY_STEPPED) {
        journal_add(pool, link, answer->records, answer->step_records);
    }
    if (wanted) {
        keep_records(pool, link, answer);
    }
    if (kind == REPLY_STEPPED) {
        link->stepped = wanted;
        link_wake_later(pool, link);
        return LINK_MOVED;
    }
    link->stale = link->stepped = false;
    if (kind == REPLY_RETIRING) {
        if (wanted) {
            episodes_pause(pool, link);
        }
        link_kill(pool, link, CAUSE_RECYCLED, 0);
        return LINK_MOVED;
    }
    link_set_state(pool, link, LINK_IDLE);
    return wanted ? LINK_ANSWERED : LINK_MOVED;
}

link_event link_exchange(vecenv_pool *pool, worker_link *link, link_reply *answer)
{
    if (!link_is_talking(link)) {
        return LINK_QUIET;
    }
    bool is_sending = stream_has_backlog(&link->stream);
    stream_state state = is_sending ? stream_flush(&link->stream) : stream_receive(&link->stream);
    if (state == STREAM_WAITING) {
        return LINK_QUIET;
    }
    if (state == STREAM_DONE && !is_sending) {
        if (read_reply(link, answer)) {
            if (link->state == LINK_BUSY && answer->kind != REPLY_STEPPED) {
                tally_reply(pool, link, answer->spent);
            }
            return LINK_ANSWERED;
        }
        state = STREAM_CORRUPT;
    }
    if (is_sound(pool, link, state)) {
        /* The rest of a long message is about to follow, so it is worth spinning afresh. */
        spinner_done(&pool->spinner);
        pool->has_streamed = true;
        link_wake_later(pool, link);
    }
    return LINK_MOVED;
}

link_event link_pump(vecenv_pool *pool, worker_link *link)
{
    link_reply answer;
    link_event event = link_exchange(pool, link, &answer);
    return event == LINK_ANSWERED ? take_reply(pool, link, &answer) : event;
}

void link_nudge(vecenv_pool *pool, worker_link *link)
{
    if (link->pid > 0) {
        stream_republish(&link->stream);
        atomic_store(&link->channel->admitted, link->generation + 1);
        eventcount_notify(&pool->header->workers, wake_group(link->index));
    }
}

void link_await_replies(vecenv_pool *pool, uint32_t count)
{
    atomic_store(&pool->header->awaited, (int32_t)count);
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        if (pool->links[i].owes) {
            atomic_store_explicit(&pool->links[i].channel->learner_asleep, 1, memory_order_release);
        }
    }
    eventcount_fence();
}
