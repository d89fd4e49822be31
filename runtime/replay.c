/* Brings a replacement to its predecessor's state: restores each unit's checkpoint, repeats the
 * commands since, and compares what they give with what they gave. */
#include <stdio.h>
#include <stdlib.h>

#include "ipc/clock.h"
#include "runtime/text.h"
#include "runtime/worker.h"

typedef struct past_unit {
    uint64_t start;
    bool starts_at_reset;
    bool is_wanted;
    vecenv_bytes checkpoint;

    bool has_begun;
    uint64_t next; /* the first command that it has not repeated */
    replay_verdict verdict;
} past_unit;

typedef struct past_env {
    int64_t fresh_seed;
    bool is_lost;
    bool is_distrusted;
    vecenv_bytes orders; /* those that it has yet to be given */
} past_env;

typedef struct replay {
    vecenv_worker *worker;
    past_unit *units;
    past_env *envs;
    uint8_t *tasks;
    bool knows_generators;
    bool is_alone; /* it reproduces a crash record */
    /* The shared slots hold the last good batch, and part of the next. */
    slot scratch;
    bool failed; /* a set_attr was refused; its error is in the reply */
    text first_loss;
} replay;

static int64_t take_seed(vecenv_bytes *in)
{
    vecenv_value seed;
    require(vecenv_read(in, &seed), EXIT_CORRUPT);
    return seed.type == VECENV_INTEGER ? seed.integer : VECENV_NO_SEED;
}

static void take_list(vecenv_bytes *in, size_t size)
{
    require(take_typed(in, VECENV_LIST).size == size, EXIT_CORRUPT);
}

/* Leaves `in` at the commands. False if the envs are to stay as they were built. */
static bool read_past(replay *self, vecenv_bytes *in)
{
    vecenv_worker *worker = self->worker;
    bool has_past = false;
    take_list(in, 3);
    take_list(in, worker->unit_count);
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        past_unit *unit = &self->units[i];
        take_list(in, UNIT_FIELDS);
        unit->next = unit->start = (uint64_t)take_typed(in, VECENV_INTEGER).integer;
        unit->starts_at_reset = take_typed(in, VECENV_BOOLEAN).integer;
        unit->is_wanted = take_typed(in, VECENV_BOOLEAN).integer;
        unit->checkpoint = take_value(in);
        has_past |= !is_none(unit->checkpoint);
    }
    take_list(in, worker->env_count);
    for (uint32_t i = 0; i < worker->env_count; i++) {
        past_env *env = &self->envs[i];
        take_list(in, ENV_FIELDS);
        worker->owed_seeds[i] = take_seed(in);
        env->fresh_seed = take_seed(in);
        env->is_lost = take_typed(in, VECENV_BOOLEAN).integer;
        env->is_distrusted = take_typed(in, VECENV_BOOLEAN).integer;
        env->orders = take_value(in);
        has_past |= take_typed(&env->orders, VECENV_LIST).size > 0 && worker->takes_notes;
    }
    return take_typed(in, VECENV_LIST).size > 0 || has_past;
}

static vecenv_bytes error_of(const vecenv_worker *worker, uint32_t unit)
{
    vecenv_bytes in = buffer_bytes(&worker->reply);
    for (record next; worker->has_error && record_take(&in, &next);) {
        if (next.part == VECENV_PART_ERROR && unit_of(worker, next.env) == unit) {
            return next.value;
        }
    }
    return (vecenv_bytes){0};
}

static void note_verdict(replay *self, uint32_t unit, const char *detail)
{
    vecenv_buffer *out = &self->worker->notes;
    size_t mark = record_begin(out, unit, NOTE_VERDICT);
    buffer_append(out, &self->units[unit].verdict, sizeof(replay_verdict));
    buffer_append(out, detail, strlen(detail));
    record_end(out, mark);
}

static void lose(replay *self, uint32_t index, loss reason)
{
    past_unit *unit = &self->units[index];
    vecenv_bytes error = error_of(self->worker, index);
    text detail = {0};
    if (error.size > 0) {
        say_error(&detail, error);
    }
    unit->is_wanted = false;
    unit->verdict.loss = error.size > 0 ? LOSS_RAISED : reason;
    note_verdict(self, index, detail.data);
    if (self->first_loss.size == 0) {
        say_verdict(&self->first_loss, unit->verdict, detail.data);
    }
}

static bool must_stop(const replay *self)
{
    return self->failed || port_is_closing(&self->worker->port);
}

/* A unit may begin halfway through a command, whose records must stay. */
typedef struct reply_mark {
    size_t size;
    bool has_error;
} reply_mark;

static reply_mark mark_reply(vecenv_worker *worker)
{
    reply_mark mark = {worker->reply.size, worker->has_error};
    worker->has_error = false;
    return mark;
}

static void rewind_reply(vecenv_worker *worker, reply_mark mark)
{
    worker->open_part = NO_PART;
    worker->reply.size = mark.size;
    worker->has_error = mark.has_error;
}

/* Gives an env its orders from the commands numbered `from` up to, but not including, `end`. */
static void give_orders(replay *self, uint32_t env, uint64_t from, uint64_t end)
{
    vecenv_worker *worker = self->worker;
    const vecenv_driver *driver = worker->driver;
    standing_order order;
    for (vecenv_bytes in = self->envs[env].orders;
         !must_stop(self) && order_take(&in, &order) && order.number < end;
         self->envs[env].orders = in) {
        if (order.number < from) {
            continue;
        }
        bool is_call = order.kind == COMMAND_CALL;
        reply_mark mark = mark_reply(worker);
        port_enter(&worker->port, VECENV_PHASE_CALL, (int32_t)env);
        (is_call ? driver->call : driver->set_attr)(driver->self, env, order.name, order.value);
        self->failed = !is_call && worker->has_error;
        if (!self->failed) {
            rewind_reply(worker, mark);
        }
    }
}

/* True if this unit's checkpoint is the one that the shared generators start from. */
static bool begin_unit(replay *self, uint32_t index)
{
    vecenv_worker *worker = self->worker;
    past_unit *unit = &self->units[index];
    uint32_t end = unit_end(worker, index);
    bool is_first = !self->knows_generators && unit->is_wanted;
    self->knows_generators |= is_first;
    unit->has_begun = true;
    for (uint32_t env = index; env < end; env++) {
        give_orders(self, env, 0, unit->start);
    }
    vecenv_bytes in = unit->checkpoint;
    if (must_stop(self) || is_none(in)) {
        return is_first;
    }
    take_list(&in, 1 + 2 * (size_t)(end - index));
    vecenv_bytes generator_states = take_value(&in);
    reply_mark mark = mark_reply(worker);
    for (uint32_t env = index; env < end; env++) {
        worker->owed_seeds[env] = take_seed(&in);
        vecenv_bytes state = take_value(&in);
        port_enter(&worker->port, VECENV_PHASE_CALL, (int32_t)env);
        if (!is_none(state)) {
            worker->driver->restore(worker->driver->self, env, state,
                                    self->envs[env].is_distrusted && !unit->is_wanted);
        }
    }
    if (worker->has_error && unit->is_wanted) {
        lose(self, index, LOSS_RAISED);
    }
    rewind_reply(worker, mark);
    if (is_first) {
        generators_read(&worker->generators, generator_states);
        generators_impose(&worker->generators);
    }
    return is_first;
}

/* Those that are not replayed come first, so that an object which envs share ends up as the replay
 * leaves it. */
static void begin_unreplayed_units(replay *self)
{
    for (uint32_t i = 0; i < self->worker->unit_count; i++) {
        if (!self->units[i].is_wanted) {
            begin_unit(self, i);
        }
    }
}

static bool is_due(const past_unit *unit, const journal_entry *entry, bool at_reset)
{
    return !unit->has_begun && unit->start <= entry->number && unit->starts_at_reset == at_reset;
}

static bool skips_steps(const past_unit *unit, const journal_entry *entry)
{
    return unit->starts_at_reset && unit->start == entry->number;
}

/* Begins the units that were saved before the command, and gives the envs their tasks. */
static void join_at_start(replay *self, const journal_entry *entry)
{
    for (uint32_t i = 0; i < self->worker->unit_count; i++) {
        if (is_due(&self->units[i], entry, false)) {
            begin_unit(self, i);
        }
    }
    for (uint32_t env = 0; env < self->worker->env_count; env++) {
        const past_unit *unit = &self->units[unit_of(self->worker, env)];
        self->tasks[env] = unit->has_begun && unit->is_wanted ? entry->tasks.data[env] : TASK_SKIP;
    }
}

/* Begins the units that were saved between the command's halves, and has them reset. */
static bool join_at_reset(replay *self, journal_entry *entry)
{
    vecenv_worker *worker = self->worker;
    bool any = false;
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        if (!is_due(&self->units[i], entry, true)) {
            continue;
        }
        if (begin_unit(self, i)) {
            /* The checkpoint already holds the draws of this command's steps. */
            generators skipped = {0};
            generators_repeat_draws(&skipped, worker->env_count - 1, &entry->draws);
        }
        for (uint32_t env = i; self->units[i].is_wanted && env < unit_end(worker, i); env++) {
            uint8_t task = entry->tasks.data[env];
            self->tasks[env] = task == TASK_RUN ? TASK_REOPEN : task;
            worker->active[env] = any = true;
        }
    }
    return any;
}

static uint64_t count_steps(const replay *self, uint32_t unit)
{
    uint64_t steps = 0;
    for (uint32_t env = unit; env < unit_end(self->worker, unit); env++) {
        steps += self->tasks[env] == TASK_RUN;
    }
    return steps;
}

static void compare(replay *self, const journal_entry *entry)
{
    const vecenv_worker *worker = self->worker;
    require(entry->digests.size == worker->unit_count * sizeof(unit_digest), EXIT_CORRUPT);
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        past_unit *unit = &self->units[i];
        unit_digest recorded;
        memcpy(&recorded, entry->digests.data + i * sizeof recorded, sizeof recorded);
        if (!unit->has_begun || !unit->is_wanted) {
            continue;
        }
        if (recorded.observation != worker->digests[i].observation) {
            lose(self, i, LOSS_OBSERVATION);
        } else if (recorded.outcome != worker->digests[i].outcome && !skips_steps(unit, entry)) {
            lose(self, i, LOSS_OUTCOME);
        } else {
            unit->verdict.steps += count_steps(self, i);
        }
    }
}

/* Leaves the command's records in the reply. */
static void repeat(replay *self, journal_entry *entry)
{
    vecenv_worker *worker = self->worker;
    command order = worker_read_command(worker, entry);
    join_at_start(self, entry);
    order.tasks = self->tasks;
    order.out = &self->scratch;
    worker->past_draws = &entry->draws;
    notes_begin(worker);
    if (order.kind == COMMAND_CALL || order.kind == COMMAND_SET_ATTR) {
        worker_call(worker, &order);
    } else {
        bool has_resets = worker_step(worker, &order);
        if (join_at_reset(self, entry) || has_resets) {
            worker_reset(worker, &order);
        }
    }
    generators_repeat_draws(&worker->generators, UINT64_MAX, &entry->draws);
    worker->past_draws = NULL;
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        past_unit *unit = &self->units[i];
        unit->next = unit->has_begun && unit->is_wanted ? entry->number + 1 : unit->next;
    }
    if (entry->digests.size > 0) {
        notes_digest_records(worker);
        notes_digest_rows(worker, &order);
        compare(self, entry);
    }
}

static void set_replaying(vecenv_worker *worker, bool is_replaying)
{
    worker_enter_phase(worker, VECENV_PHASE_START);
    atomic_store(&worker->port.channel->status.replaying, is_replaying);
    if (worker->driver->set_replaying) {
        worker->driver->set_replaying(worker->driver->self, is_replaying);
    }
}

/* Returns the last command's first error. */
static text repeat_all(replay *self, vecenv_bytes commands)
{
    vecenv_worker *worker = self->worker;
    text last_error = {0};
    vecenv_buffer operands = {0};
    uint8_t *rows = worker_allocate(slot_size(&worker->observation, worker->env_count), 1);
    require(slots_locate(&self->scratch, 1, rows, &worker->observation, worker->env_count, 0),
            EXIT_NO_RESOURCES);
    for (journal_entry entry; commands.size > 0 && !must_stop(self);) {
        require(entry_take(&commands, &entry, &operands), EXIT_CORRUPT);
        if (self->is_alone && commands.size == 0 && entry.digests.size == 0) {
            /* The command that crashed was no replay, and an env may act on the difference. */
            join_at_start(self, &entry);
            set_replaying(worker, false);
        }
        worker->follows_draws = envs_share_generators(worker);
        repeat(self, &entry);
        worker->follows_draws = false;
        for (uint32_t i = 0; commands.size == 0 && !last_error.size && i < worker->unit_count;
             i++) {
            if (error_of(worker, i).size > 0) {
                say_error(&last_error, error_of(worker, i));
            }
        }
        if (!self->failed) {
            worker_clear_reply(worker);
        }
    }
    slots_free(&self->scratch, 1);
    free(rows);
    vecenv_buffer_free(&operands);
    return last_error;
}

static void finish_units(replay *self)
{
    vecenv_worker *worker = self->worker;
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        past_unit *unit = &self->units[i];
        if (!unit->has_begun) {
            begin_unit(self, i);
        }
        for (uint32_t env = i; !unit->is_wanted && env < unit_end(worker, i); env++) {
            give_orders(self, env, unit->next, UINT64_MAX);
        }
        if (unit->is_wanted) {
            note_verdict(self, i, "");
        }
    }
    if (worker->env_count > 1) {
        generators_impose(&worker->generators);
    }
}

static void start_lost_envs_afresh(replay *self)
{
    vecenv_worker *worker = self->worker;
    const vecenv_driver *driver = worker->driver;
    for (uint32_t i = 0; i < worker->env_count && !self->failed; i++) {
        const past_env *env = &self->envs[i];
        uint32_t unit = unit_of(worker, i);
        if (env->fresh_seed != VECENV_NO_SEED && (env->is_lost || !self->units[unit].is_wanted)) {
            worker->owed_seeds[i] = env->fresh_seed;
            worker->units[unit].needs_checkpoint = true;
            if (driver->start_afresh) {
                driver->start_afresh(driver->self, i, env->fresh_seed);
            }
        }
    }
}

static replay new_replay(vecenv_worker *worker)
{
    return (replay){.worker = worker,
                    .units = worker_allocate(worker->unit_count, sizeof(past_unit)),
                    .envs = worker_allocate(worker->env_count, sizeof(past_env)),
                    .tasks = worker_allocate(worker->env_count, 1)};
}

static void free_replay(replay *self)
{
    free(self->units);
    free(self->envs);
    free(self->tasks);
}

void replay_past(vecenv_worker *worker, vecenv_bytes past)
{
    replay self = new_replay(worker);
    if (read_past(&self, &past)) {
        double began = clock_now();
        set_replaying(worker, true);
        begin_unreplayed_units(&self);
        repeat_all(&self, past);
        worker->unsaved_work = clock_now() - began;
    }
    finish_units(&self);
    if (!port_is_closing(&worker->port)) {
        start_lost_envs_afresh(&self);
        set_replaying(worker, false);
    }
    free_replay(&self);
}

bool vecenv_worker_reproduce(vecenv_worker *worker, const vecenv_driver *driver,
                             vecenv_record *saved)
{
    worker_adopt_driver(worker, driver);
    worker->takes_notes = true;
    driver->open(driver->self);
    if (!worker->has_error) {
        worker_describe(worker, saved->description);
    }
    replay self = new_replay(worker);
    self.is_alone = true;
    text raised = {0};
    if (!worker->has_error) {
        vecenv_bytes commands = saved->past;
        worker_clear_reply(worker);
        read_past(&self, &commands);
        set_replaying(worker, true);
        begin_unreplayed_units(&self);
        raised = repeat_all(&self, commands);
    }
    text out = {0};
    for (uint32_t i = 0; out.size == 0 && i < worker->unit_count; i++) {
        if (error_of(worker, i).size > 0) {
            say(&out, "The envs could not be rebuilt: ");
            say_error(&out, error_of(worker, i));
        }
    }
    if (self.first_loss.size > 0) {
        say(&out, "The crash was not reached: an env %s.", self.first_loss.data);
    } else if (raised.size > 0) {
        say(&out, "The last command raised %s", raised.data);
    }
    snprintf(saved->problem, sizeof saved->problem, "%s",
             out.size > 0 ? out.data : "Every output matched, and the crash did not repeat.");
    free_replay(&self);
    return out.size == 0;
}
