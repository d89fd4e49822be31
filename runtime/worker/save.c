/* Saves envs for the user, without changing them. An env whose checkpoint is not enough to go on
 * from in mid-episode is saved as its last checkpoint and its own part of the commands since. */
#include "ipc/container.h"
#include "runtime/worker/env_state.h"
#include "runtime/worker/replay.h"

typedef struct saver {
    vecenv_worker *worker;
    replay log;
    vecenv_bytes logged_commands;
    vecenv_buffer generators;

    /* The env in hand, and its state so far */
    uint32_t env;
    vecenv_buffer checkpoint;
    vecenv_buffer sticky_calls;
    vecenv_buffer commands;
    container sticky_list;
    container command_list;

    /* The shared generators at that point of the log, and as the env's own draws have them */
    generators logged;
    generators given;
    vecenv_buffer operands;
    vecenv_buffer draws;
} saver;

static void start_over(saver *self)
{
    buffer_clear(&self->checkpoint);
    buffer_clear(&self->sticky_calls);
    buffer_clear(&self->commands);
    self->sticky_list = list_begin(&self->sticky_calls);
    self->command_list = list_begin(&self->commands);
}

/* Those from the commands numbered `from` on. The checkpoint is from before command `start`. */
static void add_sticky_calls(saver *self, uint64_t from, uint64_t start)
{
    sticky_call call;
    for (vecenv_bytes in = self->log.envs[self->env].sticky_calls; sticky_call_take(&in, &call);) {
        if (call.number >= from) {
            call.number = call.number < start ? 0 : FIRST_COMMAND;
            sticky_call_write(list_add(self->sticky_list), &call);
        }
    }
}

/* A checkpoint of the env as it is now */

static void begin_checkpoint(saver *self)
{
    start_over(self);
    write_header(&self->checkpoint, VECENV_LIST, 3);
    write_header(&self->checkpoint, VECENV_LIST, 0);
}

static vecenv_saved take_checkpoint(saver *self, vecenv_saving when)
{
    begin_checkpoint(self);
    vecenv_saved saved = checkpoints_write_env(self->worker, self->env, when, &self->checkpoint);
    if (saved == VECENV_SAVED_NOTHING) {
        write_none(&self->checkpoint);
    }
    add_sticky_calls(self, 0, UINT64_MAX);
    return saved;
}

/* An earlier checkpoint, and the commands since */

static void add_items(container list, vecenv_bytes given)
{
    size_t count;
    for (vecenv_bytes in = items_of(given, &count); count > 0; count--) {
        write_encoded(list_add(list), take_value(&in));
    }
}

static void add_entry(saver *self, journal_entry entry)
{
    entry.number = FIRST_COMMAND;
    entry.draws = buffer_bytes(&self->draws);
    entry_write(list_add(self->command_list), &entry);
    require(!self->draws.failed, EXIT_NO_RESOURCES);
    buffer_clear(&self->draws);
}

/* An earlier load is replaced by the state that it loaded, so that states never nest. If that load
 * may have left other generators than the state's commands do, a command that does nothing follows,
 * whose draws are those generators. */
static void add_load(saver *self, journal_entry entry)
{
    static const uint8_t skip = TASK_SKIP;
    operands_move(&entry, self->env, 0, 1, &self->operands);
    vecenv_bytes in = buffer_bytes(&self->operands);
    take_value(&in);
    take_value(&in);
    env_state loaded = env_state_read(in);
    vecenv_bytes first = items_of(loaded.checkpoint, &(size_t){0});
    start_over(self);
    write_encoded(&self->checkpoint, loaded.checkpoint);
    add_items(self->sticky_list, loaded.sticky_calls);
    add_items(self->command_list, loaded.commands);
    add_sticky_calls(self, entry.number + 1, 0);

    generators_repeat_draws(&self->logged, UINT64_MAX, &entry.draws);
    generators_forget(&self->given);
    bool has_generators = take_typed(&first, VECENV_LIST).size > 0;
    if (has_generators && !loaded.were_drawn) {
        generators_read(&self->given, loaded.generators);
    }
    generators_record_draws(&self->given, 0, &self->draws);
    if (self->draws.size == 0) {
        return;
    }
    self->operands.size -= in.size;
    write_none(&self->operands);
    add_entry(self, (journal_entry){.kind = COMMAND_CALL,
                                    .head.has_arguments = true,
                                    .tasks = {&skip, 1},
                                    .operands = buffer_bytes(&self->operands)});
}

/* `is_at_reset`: the checkpoint was taken within this command, after its steps. */
static void add_command(saver *self, journal_entry entry, bool is_at_reset)
{
    uint32_t env_count = self->worker->env_count;
    uint8_t task = entry.tasks.data[self->env];
    unit_digest digest = {0};
    if (entry.digests.size > 0) {
        memcpy(&digest, entry.digests.data + self->env * sizeof digest, sizeof digest);
        entry.digests = (vecenv_bytes){(const uint8_t *)&digest, sizeof digest};
    }
    if (is_at_reset) {
        generators_repeat_draws(&(generators){0}, env_count - 1, &entry.draws);
    }
    if (is_at_reset && task == TASK_RUN) {
        task = TASK_REOPEN;
        digest.outcome = 0;
    }
    if (envs_share_generators(self->worker)) {
        for (uint64_t turn = 0; turn < 2; turn++) {
            generators_repeat_draws(&self->logged, turn * env_count + self->env, &entry.draws);
            generators_record_draws(&self->given, turn, &self->draws);
        }
        write_none(&self->draws);
    }
    generators_repeat_draws(&self->logged, UINT64_MAX, &entry.draws);
    operands_move(&entry, self->env, 0, 1, &self->operands);
    entry.tasks = (vecenv_bytes){&task, 1};
    entry.operands = buffer_bytes(&self->operands);
    add_entry(self, entry);
}

static void take_history(saver *self, const logged_unit *unit)
{
    require(generators_watch(&self->logged, &self->worker->generators), EXIT_NO_RESOURCES);
    if (is_none(unit->checkpoint)) {
        begin_checkpoint(self);
        write_none(&self->checkpoint);
        write_none(&self->checkpoint);
    } else {
        start_over(self);
        write_encoded(&self->checkpoint, unit->checkpoint);
        generators_read(&self->logged, items_of(unit->checkpoint, &(size_t){0}));
    }
    add_sticky_calls(self, 0, unit->start);
    require(generators_watch(&self->given, &self->logged), EXIT_NO_RESOURCES);
    vecenv_buffer room = {0};
    journal_entry entry;
    for (vecenv_bytes in = self->logged_commands; in.size > 0;) {
        require(entry_take(&in, &entry, &room) && entry.tasks.size == self->worker->env_count,
                EXIT_CORRUPT);
        if (entry.number < unit->start) {
            continue;
        }
        if (entry.tasks.data[self->env] == TASK_SKIP) {
            generators_repeat_draws(&self->logged, UINT64_MAX, &entry.draws);
        } else if (entry.kind == COMMAND_LOAD) {
            add_load(self, entry);
        } else {
            add_command(self, entry, unit->starts_at_reset && entry.number == unit->start);
        }
    }
    vecenv_buffer_free(&room);
    generators_free(&self->given);
    generators_free(&self->logged);
}

/* Choosing between the two */

static bool has_history(const saver *self)
{
    return !self->worker->driver->is_block && self->log.units[self->env].is_wanted &&
           !self->worker->units[self->env].is_forbidden;
}

static state_kind take_state(saver *self, bool needs_episode, bool *is_whole)
{
    vecenv_saved saved = take_checkpoint(self, VECENV_SAVE_IF_ENOUGH);
    *is_whole = saved == VECENV_SAVED_ALL;
    if (saved != VECENV_SAVED_NOTHING) {
        return STATE_DIRECT;
    }
    if (needs_episode && has_history(self)) {
        take_history(self, &self->log.units[self->env]);
        return STATE_REPLAYED;
    }
    saved = take_checkpoint(self, needs_episode ? VECENV_SAVE_ANYHOW : VECENV_SAVE_BEFORE_RESET);
    return needs_episode || saved == VECENV_SAVED_NOTHING ? STATE_LOST : STATE_REPLAYED;
}

static void save_env(saver *self, bool needs_episode, bool were_drawn)
{
    vecenv_worker *worker = self->worker;
    bool is_whole;
    port_enter(&worker->port, VECENV_PHASE_CALL, (int32_t)self->env);
    state_kind kind = take_state(self, needs_episode, &is_whole);
    bool may_draw = worker->generators.count > 0 &&
                    !(is_whole && worker->units[unit_of(worker, self->env)].is_builtin);
    require(!self->checkpoint.failed && !self->sticky_calls.failed && !self->commands.failed &&
                !self->generators.failed,
            EXIT_NO_RESOURCES);
    size_t mark = record_begin(&worker->step_records, self->env, RECORD_STATE);
    env_state_write(
        &worker->step_records,
        &(env_state){.checkpoint = buffer_bytes(&self->checkpoint),
                     .sticky_calls = buffer_bytes(&self->sticky_calls),
                     .commands = buffer_bytes(&self->commands),
                     .kind = kind,
                     .generators = may_draw ? buffer_bytes(&self->generators) : (vecenv_bytes){0},
                     .were_drawn = were_drawn,
                     .place = self->env,
                     .env_count = worker->env_count});
    record_end(&worker->step_records, mark);
    write_boolean(vecenv_worker_begin(worker, self->env, VECENV_PART_VALUE), kind != STATE_LOST);
    vecenv_worker_end(worker);
}

void save_envs(vecenv_worker *worker, const command *cmd)
{
    vecenv_value options =
        take_typed(&(vecenv_bytes){cmd->options.data, cmd->options.size}, VECENV_BINARY);
    saver self = {.worker = worker, .logged_commands = {options.data, options.size}};
    self.log = replay_new(worker, &self.logged_commands, NULL);
    replay_read_log(&self.log, &self.logged_commands);
    generators_write(&worker->generators, &self.generators);
    bool were_drawn = generators_digest(&worker->generators) != worker->undrawn;
    for (self.env = 0; self.env < worker->env_count; self.env++) {
        if (cmd->tasks[self.env] != TASK_SKIP) {
            save_env(&self, cmd->tasks[self.env] == TASK_RUN, were_drawn);
        }
    }
    replay_free(&self.log);
    vecenv_buffer *buffers[] = {&self.generators, &self.checkpoint, &self.sticky_calls,
                                &self.commands,   &self.operands,   &self.draws};
    for (size_t i = 0; i < sizeof buffers / sizeof buffers[0]; i++) {
        vecenv_buffer_free(buffers[i]);
    }
}
