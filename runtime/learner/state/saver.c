#include "runtime/learner/state/saver.h"

#include <stdlib.h>

#include "runtime/learner/recovery/events.h"
#include "runtime/learner/recovery/sources.h"
#include "runtime/learner/state/format.h"
#include "runtime/protocol/describe.h"

enum { MAX_DEATHS = 2 };

typedef enum save_state { SAVE_NONE, SAVE_WANTED, SAVE_SENT, SAVE_DONE } save_state;

typedef struct worker_save {
    save_state state;
    /* Most envs need no history, so it is sent only to a worker that could not do without. */
    bool needs_history;
    uint32_t deaths;
    uint64_t last_fault;
    vecenv_buffer reply;
} worker_save;

typedef struct env_save {
    bool is_wanted;
    bool is_lost;
    bool lacks_call;
    int64_t rank;
    vecenv_bytes state; /* in its worker's reply */
} env_save;

struct saver {
    const state_parts *parts;
    env_save *envs;
    bool is_active;
    bool has_warned;
    uint32_t pending;
    uint64_t failure;
    worker_save workers[];
};

saver *saver_new(const state_parts *parts)
{
    const vecenv_config *config = &parts->context->config;
    saver *self = calloc(1, sizeof *self + config->num_workers * sizeof(worker_save));
    env_save *envs = self ? calloc(config->num_envs, sizeof *envs) : NULL;
    if (!envs) {
        free(self);
        return NULL;
    }
    *self = (saver){.parts = parts, .envs = envs};
    return self;
}

void saver_free(saver *self)
{
    if (self) {
        saver_end(self);
        free(self->envs);
    }
    free(self);
}

static void set_state(saver *self, worker_save *own, save_state state)
{
    self->pending -= own->state == SAVE_WANTED || own->state == SAVE_SENT;
    self->pending += state == SAVE_WANTED || state == SAVE_SENT;
    own->state = state;
}

void saver_end(saver *self)
{
    if (!self->is_active) {
        return;
    }
    const vecenv_config *config = &self->parts->context->config;
    for (worker_save *own = self->workers; own < self->workers + config->num_workers; own++) {
        vecenv_buffer_free(&own->reply);
        *own = (worker_save){.needs_history = own->needs_history};
    }
    memset(self->envs, 0, config->num_envs * sizeof *self->envs);
    self->is_active = false;
    self->pending = 0;
    self->failure = 0;
}

void saver_begin(saver *self, const uint32_t *env_ids, size_t count)
{
    const vecenv_config *config = &self->parts->context->config;
    self->is_active = true;
    for (size_t i = 0; i < count; i++) {
        uint32_t env = env_ids ? env_ids[i] : (uint32_t)i;
        if (!self->envs[env].is_wanted) {
            self->envs[env].is_wanted = true;
            set_state(self, &self->workers[worker_of(env, config->num_workers, config->num_envs)],
                      SAVE_WANTED);
        }
    }
}

uint32_t saver_pending(const saver *self)
{
    return self->pending;
}

uint64_t saver_failure(const saver *self)
{
    return self->failure;
}

/* With the workers */

static vecenv_buffer replay_log_for(const saver *self, uint32_t worker)
{
    enum { ROOM_FOR_THE_REST = 4096 };
    const pool_context *context = self->parts->context;
    const journal *log = recovery_journal(self->parts->recoveries[worker]);
    vecenv_buffer out = {0};
    sources_write_for_save(log, self->workers[worker].needs_history, &out);
    if (context->is_remote && out.size + span_of(context, worker).env_count + ROOM_FOR_THE_REST >
                                  context->longest_message) {
        buffer_clear(&out);
        sources_write_for_save(log, false, &out);
    }
    return out;
}

static void send_save(const saver *self, uint32_t worker)
{
    worker_span span = span_of(self->parts->context, worker);
    vecenv_buffer log = replay_log_for(self, worker);
    vecenv_buffer command = {.failed = log.failed};
    buffer_append(&command, &(command_head){0}, sizeof(command_head));
    for (uint32_t env = span.first_env; env < span.end_env; env++) {
        uint8_t task = !self->envs[env].is_wanted ? TASK_SKIP
                       : episodes_state(self->parts->episodes, env) == ENV_RUNNING
                           ? TASK_RUN
                           : TASK_WITHOUT_EPISODE;
        buffer_append(&command, &task, 1);
    }
    write_name(&command, "");
    write_binary(&command, buffer_bytes(&log));
    if (command.failed) {
        break_out_of_memory(self->parts->context);
    } else {
        link_send(links_at(self->parts->links, worker), COMMAND_SAVE, &command);
    }
    vecenv_buffer_free(&command);
    vecenv_buffer_free(&log);
}

bool saver_serve(saver *self)
{
    bool moved = false;
    for (uint32_t i = 0; self->pending > 0 && i < self->parts->context->config.num_workers; i++) {
        worker_save *own = &self->workers[i];
        if (own->state != SAVE_WANTED || recovery_is_awaited(self->parts->recoveries[i]) ||
            link_state_of(links_at(self->parts->links, i)) != LINK_IDLE) {
            continue;
        }
        moved = true;
        if (own->deaths < MAX_DEATHS) {
            set_state(self, own, SAVE_SENT);
            send_save(self, i);
        } else {
            set_state(self, own, SAVE_DONE);
            self->failure = own->last_fault;
        }
    }
    return moved;
}

/* True if the worker's history might save an episode that is lost without it. */
static bool take_verdicts(saver *self, uint32_t worker, vecenv_bytes records)
{
    const state_parts *parts = self->parts;
    name_list calls = {0};
    bool any_lost = false;
    if (self->workers[worker].needs_history) {
        sources_name_missing_calls(recovery_journal(parts->recoveries[worker]),
                                   (replay_choice){.source = SOURCE_COMPLETE}, &calls);
    }
    for (record next; record_take(&records, &next);) {
        env_save *own = &self->envs[span_of(parts->context, worker).first_env + next.env];
        vecenv_value is_enough;
        if (next.part == VECENV_PART_VALUE && read_typed(&next.value, VECENV_BOOLEAN, &is_enough)) {
            any_lost |= own->is_lost = !is_enough.integer;
            own->lacks_call = calls.size > 0;
        }
    }
    return any_lost && parts->context->config.replay && !parts->context->is_native;
}

void saver_take_reply(saver *self, uint32_t worker, const worker_reply *reply)
{
    worker_save *own = &self->workers[worker];
    journal_add_step_records(recovery_journal(self->parts->recoveries[worker]),
                             reply->step_records);
    if (own->state != SAVE_SENT) {
        return;
    }
    if (take_verdicts(self, worker, reply->records) && !own->needs_history) {
        own->needs_history = true;
        set_state(self, own, SAVE_WANTED);
        return;
    }
    set_state(self, own, SAVE_DONE);
    buffer_clear(&own->reply);
    buffer_append(&own->reply, reply->step_records.data, reply->step_records.size);
    if (own->reply.failed) {
        break_out_of_memory(self->parts->context);
    }
    worker_span span = span_of(self->parts->context, worker);
    for (uint32_t env = span.first_env; env < span.end_env; env++) {
        self->envs[env].state = (vecenv_bytes){0};
    }
    vecenv_bytes in = buffer_bytes(&own->reply);
    for (record next; record_take(&in, &next);) {
        if (next.part == RECORD_STATE) {
            self->envs[span.first_env + next.env].state = next.value;
        }
    }
}

void saver_note_death(saver *self, const notice *death, uint64_t fault_id)
{
    worker_save *own = &self->workers[death->worker % self->parts->context->config.num_workers];
    if (own->state == SAVE_SENT && !is_death_from_outside(death)) {
        own->deaths++;
        own->last_fault = fault_id;
    }
    if (own->state != SAVE_NONE) {
        set_state(self, own, SAVE_WANTED);
    }
}

/* Writing */

static void warn_of_loss(saver *self, uint32_t env)
{
    const pool_context *context = self->parts->context;
    text out = {0};
    say(&out, "env %u's episode could not be saved, so this state loads only with strict=False, ",
        env);
    say(&out, context->is_native
                  ? "which starts it afresh. Give the plug-in save and restore."
                  : "which truncates it. If its attributes hold the whole episode, set "
                    "`vecenv_mid_episode = True` on its class. Otherwise it must be replayed, "
                    "which needs replay=True, an env that allows that, and an episode within "
                    "replay_seconds and replay_bytes.");
    if (!self->has_warned) {
        event_emit(context, VECENV_EVENT_STATE_INCOMPLETE, &out);
    }
    self->has_warned = true;
}

static void write_env(saver *self, uint32_t env, vecenv_buffer *row, vecenv_buffer *out)
{
    const state_parts *parts = self->parts;
    const env_save *own = &self->envs[env];
    buffer_clear(row);
    slots_read_row(parts->slots, env, row);
    saved_env saved = {.name = parts_name(parts, env),
                       .episode = episodes_state(parts->episodes, env),
                       .lacks_call = own->lacks_call,
                       .is_lost = own->is_lost,
                       .rank = own->rank,
                       .row = buffer_bytes(row),
                       .state = own->state};
    result_latest_parts(parts->result, env, saved.parts);
    format_add_env(out, &saved);
    out->failed |= row->failed;
    if (own->is_lost) {
        warn_of_loss(self, env);
    }
}

vecenv_status saver_write(saver *self, const uint32_t *env_ids, size_t count, vecenv_bytes extra,
                          vecenv_buffer *out)
{
    const state_parts *parts = self->parts;
    for (uint32_t env = 0; env < parts->context->config.num_envs; env++) {
        self->envs[env].rank = NOT_OUT;
        if (self->envs[env].is_wanted && self->envs[env].state.size == 0) {
            return fail(parts->context, VECENV_E_SYSTEM, "env %u's worker sent no state", env);
        }
    }
    for (uint32_t rank = 0; rank < ready_queue_ready(parts->ready); rank++) {
        self->envs[ready_queue_at(parts->ready, rank)].rank = rank;
    }
    result_keep_latest(parts->result);
    size_t mark = format_begin(out, &(saved_pool){.description = slots_description(parts->slots),
                                                  .autoreset = parts->context->config.autoreset,
                                                  .options = parts->options,
                                                  .extra = extra,
                                                  .env_count = count});
    vecenv_buffer row = {0};
    for (size_t i = 0; i < count; i++) {
        write_env(self, env_ids ? env_ids[i] : (uint32_t)i, &row, out);
    }
    vecenv_buffer_free(&row);
    format_end(out, mark);
    return out->failed ? fail(parts->context, VECENV_E_NO_MEMORY,
                              "the state does not fit in memory, or has a part of 4 GiB or more")
                       : VECENV_OK;
}
