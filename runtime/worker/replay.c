/* Brings a replacement to its predecessor's state: restores any checkpoints, repeats the commands
 * since under the guard, and compares what they give with what they gave. */
#include <stdio.h>
#include <stdlib.h>

#include "ipc/clock.h"
#include "runtime/protocol/describe.h"
#include "runtime/worker/worker.h"

/* After a partial restore, an error counts as a crash for one whole episode: from the first reset
 * to the second. */
enum { TRIAL_RESETS = 2 };

typedef struct logged_unit {
    uint64_t start;
    bool starts_at_reset;
    bool is_wanted;
    vecenv_bytes checkpoint;

    bool is_restored;
    bool is_doubtful; /* it was given a checkpoint that is not known to be complete */
    bool lacks_state; /* and something is known to be missing */
    bool is_running;  /* on a standby it runs on even after a difference, to stay current */
    uint64_t next;    /* the first command that it has not repeated */
    replay_verdict verdict;
} logged_unit;

typedef struct logged_env {
    int64_t fresh_seed;
    bool is_lost;
    bool is_distrusted;
    vecenv_bytes sticky_calls; /* those that have yet to be applied */
} logged_env;

typedef struct replay {
    vecenv_worker *worker;
    replay_plan plan;
    struct timespec since;
    logged_unit *units;
    logged_env *envs;
    uint8_t *tasks;
    bool knows_generators;
    bool is_alone; /* it reproduces a crash record */
    /* A replay writes its rows here, since the shared slots hold the last good batch and part of
     * the next. */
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

/* Reads the log's units and envs, and leaves `in` at its commands. False if there is nothing to
 * restore or to repeat. */
static bool read_log(replay *self, vecenv_bytes *in)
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
        int64_t first_seed = take_seed(in);
        if (self->plan.source != SOURCE_STANDBY) {
            worker->pending_seeds[i] = first_seed;
        }
        env->fresh_seed = take_seed(in);
        env->is_lost = take_typed(in, VECENV_BOOLEAN).integer;
        env->is_distrusted = take_typed(in, VECENV_BOOLEAN).integer;
        env->sticky_calls = take_value(in);
        has_history |=
            take_typed(&env->sticky_calls, VECENV_LIST).size > 0 && worker->keeps_journal;
    }
    return take_typed(in, VECENV_LIST).size > 0 || has_history;
}

static void report_verdict(replay *self, uint32_t unit, const char *detail)
{
    vecenv_buffer *out = &self->worker->step_records;
    size_t mark = record_begin(out, unit, RECORD_VERDICT);
    buffer_append(out, &self->units[unit].verdict, sizeof(replay_verdict));
    buffer_append(out, detail, strlen(detail));
    record_end(out, mark);
}

static void fail_unit(replay *self, uint32_t index, loss reason, const char *why)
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
    report_verdict(self, index, detail.data);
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

/* Applies an env's sticky calls from the commands numbered `from` up to, but not including,
 * `end`. */
static void apply_sticky_calls(replay *self, uint32_t env, uint64_t from, uint64_t end)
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

/* Applies a unit's earlier sticky calls and restores its checkpoint. True if the shared generators
 * were restored from that checkpoint too. */
static bool restore_unit(replay *self, uint32_t index)
{
    vecenv_worker *worker = self->worker;
    logged_unit *unit = &self->units[index];
    uint32_t end = unit_end(worker, index);
    bool is_first = !self->knows_generators && unit->is_wanted;
    self->knows_generators |= is_first;
    unit->is_restored = true;
    for (uint32_t env = index; env < end; env++) {
        apply_sticky_calls(self, env, 0, unit->start);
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
        fail_unit(self, index, LOSS_RAISED, "");
    }
    rewind_reply(worker, mark);
    if (is_first) {
        generators_read(&worker->generators, generator_states);
        generators_load_known(&worker->generators);
    }
    return is_first;
}

/* Units that are not replayed are restored first, so that an object which envs share ends up as the
 * replay leaves it. */
static void restore_unreplayed_units(replay *self)
{
    for (uint32_t i = 0; i < self->worker->unit_count; i++) {
        if (!self->units[i].is_wanted && !self->units[i].is_restored) {
            restore_unit(self, i);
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
            restore_unit(self, i);
        }
    }
    for (uint32_t env = 0; env < self->worker->env_count; env++) {
        const logged_unit *unit = &self->units[unit_of(self->worker, env)];
        self->tasks[env] = unit->is_restored && unit->is_running ? entry->tasks.data[env] : TASK_SKIP;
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
        if (restore_unit(self, i)) {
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
            fail_unit(self, i, LOSS_OBSERVATION, "");
        } else if (recorded.outcome != worker->digests[i].outcome && !skips_steps(unit, entry)) {
            fail_unit(self, i, LOSS_OUTCOME, "");
        } else {
            unit->verdict.steps += count_steps(self, i);
        }
    }
}

/* Runs one logged command and compares its digests. Leaves its records in the reply. */
static void repeat(replay *self, journal_entry *entry)
{
    vecenv_worker *worker = self->worker;
    command cmd = worker_read_command(worker, entry);
    join_at_start(self, entry);
    cmd.tasks = self->tasks;
    cmd.out = &self->scratch;
    worker->logged_draws = &entry->draws;
    step_records_begin(worker);
    if (cmd.kind == COMMAND_CALL || cmd.kind == COMMAND_SET_ATTR) {
        worker_call(worker, &cmd);
    } else {
        bool has_resets = worker_step(worker, &cmd);
        if (join_at_reset(self, entry) || has_resets) {
            worker_reset(worker, &cmd);
        }
    }
    generators_repeat_draws(&worker->generators, UINT64_MAX, &entry->draws);
    worker->logged_draws = NULL;
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        logged_unit *unit = &self->units[i];
        unit->next = unit->is_restored && unit->is_running ? entry->number + 1 : unit->next;
    }
    if (entry->digests.size > 0) {
        step_records_digest_records(worker);
        step_records_digest_rows(worker, &cmd);
        compare(self, entry);
    }
}

static void set_replaying(vecenv_worker *worker, bool is_replaying)
{
    worker_enter_phase(worker, VECENV_PHASE_START);
    atomic_store(&worker->port.channel->status.replaying, is_replaying);
    worker->driver->set_replaying(worker->driver->self, is_replaying);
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
            /* The last command, which crashed, was not a replay when it first ran, and an env can
             * tell. */
            join_at_start(self, &entry);
            set_replaying(worker, false);
        }
        worker->follows_draws = envs_share_generators(worker);
        repeat(self, &entry);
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
    slots_free(&self->scratch, 1);
    free(rows);
    vecenv_buffer_free(&operands);
    return last_error;
}

static bool all_matched(const replay *self)
{
    bool all = true;
    for (uint32_t i = 0; i < self->worker->unit_count; i++) {
        all &= self->units[i].is_wanted;
    }
    return all;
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

/* Starts guarding the replay. If that fails, only the units that allow an unguarded replay are
 * run. */
static void enter_guard(replay *self)
{
    vecenv_worker *worker = self->worker;
    guard *own = &worker->guard;
    if (own->page && own->page->mode == GUARD_REPLAYING) {
        return;
    }
    worker_begin_guard(worker);
    if (own->page && guard_enter_replay(own, &worker->inherited, self->since)) {
        bool all_allowed = true;
        for (uint32_t i = 0; i < worker->unit_count; i++) {
            all_allowed &= worker->units[i].is_allowed || !self->units[i].is_wanted;
        }
        own->page->may_talk = all_allowed;
        return;
    }
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        if (self->units[i].is_wanted && !worker->units[i].is_allowed &&
            self->units[i].start < self->plan.end) {
            fail_unit(self, i, LOSS_UNGUARDED, strerror(own->error));
        }
    }
    restore_unreplayed_units(self);
}

/* Flushes buffered output while the guard still discards writes, so that it is not written twice.
 * Buffers are kept only if the replay began with the predecessor's own and matched throughout: then
 * they hold just what the predecessor had not written. */
static void discard_buffers(const replay *self)
{
    const vecenv_worker *worker = self->worker;
    bool knows_buffers = self->plan.source <= SOURCE_REPEAT && all_matched(self);
    if (!knows_buffers && worker->guard.page && worker->guard.page->mode == GUARD_REPLAYING) {
        fflush(NULL);
        if (worker->driver->flush_files) {
            worker->driver->flush_files(worker->driver->self);
        }
    }
}

static void leave_guard(replay *self)
{
    vecenv_worker *worker = self->worker;
    name_list changed = guard_end(&worker->guard);
    step_records_add_names(worker, RECORD_MISSING, &changed);
    name_list kept = worker->port.channel->kept;
    step_records_add_names(worker, RECORD_KEPT, &kept);
    worker->port.channel->kept.size = 0;
    worker->guard.error = 0;
}

static void finish_units(replay *self)
{
    vecenv_worker *worker = self->worker;
    for (uint32_t i = 0; i < worker->unit_count; i++) {
        logged_unit *unit = &self->units[i];
        if (!unit->is_restored) {
            restore_unit(self, i);
        }
        for (uint32_t env = i; !unit->is_running && env < unit_end(worker, i); env++) {
            apply_sticky_calls(self, env, unit->next, UINT64_MAX);
        }
        if (unit->is_wanted) {
            report_verdict(self, i, "");
        }
        /* Put a doubtful unit on trial. If its replay matched and nothing is known to be missing,
         * an error is more likely the caller's, such as a bad action. */
        if (unit->is_doubtful && (unit->lacks_state || !unit->is_wanted)) {
            worker->units[i].resets_on_trial = TRIAL_RESETS;
        }
    }
    if (worker->env_count > 1) {
        generators_load_known(&worker->generators);
    }
}

/* Reseeds the envs that were not restored exactly, so that they do not repeat old episodes. True if
 * there are any. */
static bool reseed_inexact_envs(replay *self)
{
    vecenv_worker *worker = self->worker;
    const vecenv_driver *driver = worker->driver;
    bool any = false;
    for (uint32_t i = 0; i < worker->env_count && !self->failed; i++) {
        const logged_env *env = &self->envs[i];
        uint32_t unit = unit_of(worker, i);
        bool is_lost = env->is_lost || !self->units[unit].is_wanted;
        if (env->fresh_seed != VECENV_NO_SEED && (is_lost || self->plan.source == SOURCE_PARTIAL)) {
            worker->pending_seeds[i] = is_lost ? env->fresh_seed : worker->pending_seeds[i];
            any = worker->units[unit].needs_checkpoint = true;
            if (driver->reseed) {
                driver->reseed(driver->self, i, env->fresh_seed, is_lost);
            }
        }
    }
    return any;
}

/* Takes the plan, and leaves `replay_log` at its units. */
static replay new_replay(vecenv_worker *worker, vecenv_bytes *replay_log)
{
    replay self = {.worker = worker,
                   .units = worker_allocate(worker->unit_count, sizeof(logged_unit)),
                   .envs = worker_allocate(worker->env_count, sizeof(logged_env)),
                   .tasks = worker_allocate(worker->env_count, 1)};
    bool has_plan;
    require(plan_take(replay_log, &self.plan, &has_plan), EXIT_CORRUPT);
    self.plan.end = has_plan || worker->port.spec.restarts == 0 ? self.plan.end : UINT64_MAX;
    self.since = time_of_first_command(worker, &self.plan);
    self.knows_generators = self.plan.source == SOURCE_STANDBY;
    return self;
}

static void free_replay(replay *self)
{
    free(self->units);
    free(self->envs);
    free(self->tasks);
}

static void catch_up(replay *self, vecenv_bytes replay_log)
{
    vecenv_worker *worker = self->worker;
    if (read_log(self, &replay_log)) {
        double began = clock_now();
        set_replaying(worker, true);
        restore_unreplayed_units(self);
        if (replay_log.size > 0) {
            worker->standby.is_catching_up = true;
            enter_guard(self);
            repeat_all(self, replay_log);
            require(!port_is_closing(&worker->port), EXIT_SUCCESS);
        }
        worker->unsaved_work = clock_now() - began;
    }
    if (self->plan.source == SOURCE_STANDBY && !all_matched(self)) {
        standby_check_stale(worker);
        enter_guard(self);
    }
    discard_buffers(self);
    leave_guard(self);
    standby_catch_up(worker, self->plan.end, all_matched(self));
    finish_units(self);
    if (reseed_inexact_envs(self)) {
        standby_drop(worker);
    }
    set_replaying(worker, false);
}

void replay_from_log(vecenv_worker *worker, vecenv_bytes description, vecenv_bytes replay_log)
{
    replay self = new_replay(worker, &replay_log);
    require((self.plan.source == SOURCE_STANDBY) == worker->standby.is_catching_up, EXIT_CORRUPT);
    if (!worker->is_built) {
        worker_begin_guard(worker);
    }
    if (worker->guard.page) {
        worker->guard.page->repeats_all = self.plan.source == SOURCE_REPEAT;
    }
    worker_build(worker, (uint32_t)self.plan.entropy, description);
    if (!worker->has_error) {
        catch_up(&self, replay_log);
    }
    free_replay(&self);
}

bool vecenv_worker_reproduce(vecenv_worker *worker, const vecenv_driver *driver,
                             vecenv_record *saved)
{
    worker_adopt_driver(worker, driver);
    worker->keeps_journal = true;
    vecenv_bytes commands = saved->replay_log;
    replay self = new_replay(worker, &commands);
    self.is_alone = true;
    worker_build(worker, (uint32_t)self.plan.entropy, saved->description);
    text raised = {0};
    if (!worker->has_error) {
        read_log(&self, &commands);
        set_replaying(worker, true);
        restore_unreplayed_units(&self);
        raised = repeat_all(&self, commands);
    }
    text out = {0};
    for (uint32_t i = 0; out.size == 0 && i < worker->unit_count; i++) {
        if (worker_error_of(worker, i).size > 0) {
            say(&out, "The envs could not be rebuilt: ");
            say_error(&out, worker_error_of(worker, i));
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
