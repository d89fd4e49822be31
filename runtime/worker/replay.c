#include "runtime/worker/replay.h"

#include <stdlib.h>

#include "ipc/clock.h"
#include "runtime/protocol/describe.h"

static void take_list(vecenv_bytes *in, size_t size)
{
    require(take_typed(in, VECENV_LIST).size == size, EXIT_CORRUPT);
}

bool replay_read_log(replay *self, vecenv_bytes *in)
{
    vecenv_worker *worker = self->worker;
    bool has_history = false;
    take_list(in, worker->unit_count);
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        logged_unit *unit = &self->units[i];
        take_list(in, UNIT_FIELDS);
        unit->next = unit->start = (uint64_t)take_typed(in, VECENV_INTEGER).integer;
        unit->starts_at_reset = take_typed(in, VECENV_BOOLEAN).integer;
        unit->is_running = unit->is_wanted = take_typed(in, VECENV_BOOLEAN).integer;
        unit->checkpoint = take_value(in);
        has_history |= !is_none(unit->checkpoint);
    }
    take_list(in, worker->env_count);
    for (uint32_t i = 0; i < worker->env_count; i++) {
        logged_env *env = &self->envs[i];
        take_list(in, ENV_FIELDS);
        env->first_seed = take_seed(in);
        env->fresh_seed = take_seed(in);
        env->is_lost = take_typed(in, VECENV_BOOLEAN).integer;
        env->is_distrusted = take_typed(in, VECENV_BOOLEAN).integer;
        env->sticky_calls = take_value(in);
        has_history |=
            take_typed(&env->sticky_calls, VECENV_LIST).size > 0 && worker->keeps_journal;
    }
    return take_typed(in, VECENV_LIST).size > 0 || has_history;
}

void replay_give_first_seeds(const replay *self)
{
    for (uint32_t i = 0; self->plan.source != SOURCE_STANDBY && i < self->worker->env_count; i++) {
        self->worker->pending_seeds[i] = self->envs[i].first_seed;
    }
}

void replay_report_verdict(replay *self, uint32_t unit, const char *detail)
{
    vecenv_buffer *out = &self->worker->step_records;
    size_t mark = record_begin(out, unit, RECORD_VERDICT);
    buffer_append(out, &self->units[unit].verdict, sizeof(replay_verdict));
    buffer_append(out, detail, strlen(detail));
    record_end(out, mark);
}

void replay_fail_unit(replay *self, uint32_t index, loss reason, const char *why)
{
    logged_unit *unit = &self->units[index];
    vecenv_bytes error = worker_error_of(self->worker, index);
    text detail = {0};
    say(&detail, "%s", why);
    if (error.size > 0) {
        say_error(&detail, error);
    }
    unit->is_wanted = false;
    unit->verdict.loss = error.size > 0 ? LOSS_RAISED : reason;
    unit->is_running = self->plan.source == SOURCE_STANDBY && unit->verdict.loss < LOSS_RAISED;
    replay_report_verdict(self, index, detail.data);
    if (self->first_loss.size == 0) {
        say_verdict(&self->first_loss, unit->verdict, detail.data);
    }
}

static bool must_stop(const replay *self)
{
    return self->failed || port_is_closing(&self->worker->port);
}

/* A unit may be restored halfway through a command. A mark lets its records be dropped from the
 * reply, and the command's be kept. */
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

void replay_sticky_calls(replay *self, uint32_t env, uint64_t from, uint64_t end)
{
    vecenv_worker *worker = self->worker;
    const vecenv_driver *driver = worker->driver;
    sticky_call call;
    for (vecenv_bytes in = self->envs[env].sticky_calls;
         !must_stop(self) && sticky_call_take(&in, &call) && call.number < end;
         self->envs[env].sticky_calls = in) {
        if (call.number < from) {
            continue;
        }
        bool is_call = call.kind == COMMAND_CALL;
        reply_mark mark = mark_reply(worker);
        port_enter(&worker->port, VECENV_PHASE_CALL, (int32_t)env);
        (is_call ? driver->call : driver->set_attr)(driver->self, env, call.name, call.value);
        self->failed = !is_call && worker->has_error;
        if (!self->failed) {
            rewind_reply(worker, mark);
        }
    }
}

bool replay_restore_unit(replay *self, uint32_t index)
{
    vecenv_worker *worker = self->worker;
    logged_unit *unit = &self->units[index];
    uint32_t end = unit_end(worker, index);
    bool is_first = !self->knows_generators && unit->is_wanted;
    self->knows_generators |= is_first;
    unit->is_restored = true;
    for (uint32_t env = index; env < end; env++) {
        replay_sticky_calls(self, env, 0, unit->start);
    }
    vecenv_bytes in = unit->checkpoint;
    if (must_stop(self) || is_none(in)) {
        return is_first;
    }
    take_list(&in, 1 + 2 * (size_t)(end - index));
    vecenv_bytes generator_states = take_value(&in);
    reply_mark mark = mark_reply(worker);
    for (uint32_t env = index; env < end; env++) {
        worker->pending_seeds[env] = take_seed(&in);
        vecenv_bytes state = take_value(&in);
        port_enter(&worker->port, VECENV_PHASE_CALL, (int32_t)env);
        vecenv_restoring how = unit->is_wanted                 ? VECENV_RESTORE_FOR_REPLAY
                               : self->envs[env].is_distrusted ? VECENV_RESTORE_WRAPPERS
                                                               : VECENV_RESTORE_ALL;
        if (!is_none(state)) {
            size_t records_before = worker->step_records.size;
            worker->driver->restore(worker->driver->self, env, state, how);
            unit->is_doubtful =
                self->plan.source == SOURCE_PARTIAL && how != VECENV_RESTORE_WRAPPERS;
            unit->lacks_state |= worker->step_records.size > records_before;
        }
    }
    if (worker->has_error && unit->is_wanted) {
        replay_fail_unit(self, index, LOSS_RAISED, "");
    }
    rewind_reply(worker, mark);
    if (is_first) {
        generators_read(&worker->generators, generator_states);
        generators_load_known(&worker->generators);
    }
    return is_first;
}

void replay_restore_unwanted(replay *self)
{
    for (uint32_t i = 0; i < self->worker->unit_count; i++) {
        if (!self->units[i].is_wanted && !self->units[i].is_restored) {
            replay_restore_unit(self, i);
        }
    }
}

static bool is_due(const logged_unit *unit, const journal_entry *entry, bool at_reset)
{
    return !unit->is_restored && unit->start <= entry->number && unit->starts_at_reset == at_reset;
}

static bool skips_steps(const logged_unit *unit, const journal_entry *entry)
{
    return unit->starts_at_reset && unit->start == entry->number;
}

/* Restores the units that were saved before the command, and gives the envs their tasks. */
static void join_at_start(replay *self, const journal_entry *entry)
{
    for (uint32_t i = 0; i < self->worker->unit_count; i++) {
        if (is_due(&self->units[i], entry, false)) {
            replay_restore_unit(self, i);
        }
    }
    for (uint32_t env = 0; env < self->worker->env_count; env++) {
        const logged_unit *unit = &self->units[unit_of(self->worker, env)];
        self->tasks[env] =
            unit->is_restored && unit->is_running ? entry->tasks.data[env] : TASK_SKIP;
    }
}

/* Restores the units that were saved between the command's steps and its resets, and marks their
 * envs for a reset. True if there are any. */
static bool join_at_reset(replay *self, journal_entry *entry)
{
    vecenv_worker *worker = self->worker;
    bool any = false;
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        if (!is_due(&self->units[i], entry, true)) {
            continue;
        }
        if (replay_restore_unit(self, i)) {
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
        logged_unit *unit = &self->units[i];
        unit_digest recorded;
        memcpy(&recorded, entry->digests.data + i * sizeof recorded, sizeof recorded);
        if (!unit->is_restored || !unit->is_wanted) {
            continue;
        }
        if (recorded.observation != worker->digests[i].observation) {
            replay_fail_unit(self, i, LOSS_OBSERVATION, "");
        } else if (recorded.outcome != worker->digests[i].outcome && !skips_steps(unit, entry)) {
            replay_fail_unit(self, i, LOSS_OUTCOME, "");
        } else {
            unit->verdict.steps += count_steps(self, i);
        }
    }
}

static void make_scratch(replay *self)
{
    const vecenv_worker *worker = self->worker;
    self->scratch_memory = worker_allocate(slot_size(&worker->observation, worker->env_count), 1);
    require(slots_locate(&self->scratch, 1, self->scratch_memory, &worker->observation,
                         worker->env_count, 0),
            EXIT_NO_RESOURCES);
}

void replay_repeat(replay *self, journal_entry *entry)
{
    vecenv_worker *worker = self->worker;
    if (!self->scratch_memory) {
        make_scratch(self);
    }
    command cmd = worker_read_command(worker, entry);
    join_at_start(self, entry);
    cmd.tasks = self->tasks;
    cmd.out = &self->scratch;
    worker->logged_draws = &entry->draws;
    step_records_begin(worker);
    if (cmd.kind == COMMAND_CALL || cmd.kind == COMMAND_SET_ATTR) {
        worker_call(worker, &cmd);
    } else if (cmd.kind == COMMAND_LOAD) {
        require(self->load != NULL, EXIT_CORRUPT);
        self->load(worker, &cmd);
    } else {
        bool has_resets = worker_step(worker, &cmd);
        if (join_at_reset(self, entry) || has_resets) {
            worker_reset(worker, &cmd);
        }
    }
    generators_repeat_draws(&worker->generators, UINT64_MAX, &entry->draws);
    if (cmd.kind == COMMAND_LOAD) {
        generators_load_known(&worker->generators);
    }
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        logged_unit *unit = &self->units[i];
        unit->next = unit->is_restored && unit->is_running ? entry->number + 1 : unit->next;
    }
    if (entry->digests.size > 0 && cmd.kind != COMMAND_LOAD) {
        step_records_digest_records(worker);
        step_records_digest_rows(worker, &cmd);
    }
    worker->logged_draws = NULL;
    if (entry->digests.size > 0) {
        compare(self, entry);
    }
}

void replay_announce(vecenv_worker *worker, bool is_replaying)
{
    worker_enter_phase(worker, VECENV_PHASE_START);
    atomic_store(&worker->port.channel->status.replaying, is_replaying);
    worker->driver->set_replaying(worker->driver->self, is_replaying);
}

text replay_commands(replay *self, vecenv_bytes commands)
{
    vecenv_worker *worker = self->worker;
    text last_error = {0};
    vecenv_buffer operands = {0};
    for (journal_entry entry; commands.size > 0 && !must_stop(self);) {
        require(entry_take(&commands, &entry, &operands), EXIT_CORRUPT);
        if (self->is_alone && commands.size == 0 && entry.digests.size == 0) {
            /* The last command, which crashed, was not a replay when it first ran, and an env can
             * tell. */
            join_at_start(self, &entry);
            replay_announce(worker, false);
        }
        worker->follows_draws = envs_share_generators(worker);
        replay_repeat(self, &entry);
        worker->follows_draws = false;
        for (uint32_t i = 0; commands.size == 0 && !last_error.size && i < worker->unit_count;
             i++) {
            if (worker_error_of(worker, i).size > 0) {
                say_error(&last_error, worker_error_of(worker, i));
            }
        }
        if (!self->failed) {
            worker_clear_reply(worker);
        }
    }
    vecenv_buffer_free(&operands);
    return last_error;
}

static struct timespec time_of_first_command(const vecenv_worker *worker, const replay_plan *plan)
{
    if (plan->source == SOURCE_STANDBY) {
        return worker->standby.taken_at;
    }
    /* Files are stamped by this clock. It lags, which makes up for the time that the log took to
     * arrive. */
    struct timespec now;
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    return clock_timespec((double)now.tv_sec + 1e-9 * (double)now.tv_nsec -
                          1e-6 * (double)plan->age);
}

static replay allocate(vecenv_worker *worker)
{
    return (replay){.worker = worker,
                    .plan.source = SOURCE_PARTIAL,
                    .units = worker_allocate(worker->unit_count, sizeof(logged_unit)),
                    .envs = worker_allocate(worker->env_count, sizeof(logged_env)),
                    .tasks = worker_allocate(worker->env_count, 1)};
}

replay replay_without_log(vecenv_worker *worker)
{
    replay self = allocate(worker);
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        self.units[i].is_restored = true;
    }
    return self;
}

replay replay_new(vecenv_worker *worker, vecenv_bytes *replay_log, load_function *load)
{
    replay self = allocate(worker);
    self.load = load;
    bool has_plan;
    require(plan_take(replay_log, &self.plan, &has_plan), EXIT_CORRUPT);
    self.plan.end = has_plan || worker->port.spec.restarts == 0 ? self.plan.end : UINT64_MAX;
    self.since = time_of_first_command(worker, &self.plan);
    self.knows_generators = self.plan.source == SOURCE_STANDBY;
    return self;
}

void replay_free(replay *self)
{
    slots_free(&self->scratch, 1);
    free(self->scratch_memory);
    free(self->units);
    free(self->envs);
    free(self->tasks);
}
