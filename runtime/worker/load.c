/* Gives saved states to a worker's envs, whatever they were doing, and leaves their siblings alone.
 * Commands that come with a state are replayed under the guard, and compared as in a recovery. */
#include <stdlib.h>

#include "ipc/container.h"
#include "runtime/protocol/describe.h"
#include "runtime/worker/env_state.h"
#include "runtime/worker/replay.h"

typedef struct loaded_env {
    uint8_t task;
    vecenv_bytes encoded;
    env_state state;
    size_t command_count;
    size_t sticky_count;
    bool is_guarded;

    bool is_exact;
    bool has_other_draws;
    vecenv_buffer loss; /* why its episode is lost, with a terminator; empty if it is not */
    /* Its part of the step records, which name what is missing */
    size_t records_from;
    size_t records_end;
} loaded_env;

typedef struct loader {
    vecenv_worker *worker;
    replay replay;
    loaded_env *envs;
    name_list changed_files;
    uint8_t *tasks;
    vecenv_buffer operands;
    vecenv_buffer draws;
} loader;

static bool may_replay(const loader *self, uint32_t env)
{
    const loaded_env *own = &self->envs[env];
    return own->task == TASK_RUN && own->state.kind != STATE_LOST &&
           !self->worker->units[unit_of(self->worker, env)].is_forbidden;
}

static void read_states(loader *self, const command *cmd)
{
    const vecenv_worker *worker = self->worker;
    require(cmd->head.has_arguments, EXIT_CORRUPT);
    for (uint32_t env = 0; env < worker->env_count; env++) {
        loaded_env *own = &self->envs[env];
        own->task = cmd->tasks[env];
        if (own->task == TASK_SKIP) {
            continue;
        }
        own->encoded = worker->arguments[env];
        own->state = env_state_read(own->encoded);
        items_of(own->state.commands, &own->command_count);
        self->replay.envs[env].sticky_calls = items_of(own->state.sticky_calls, &own->sticky_count);
        /* A restore may step the env to build its simulator, and a set_attr may run a setter. */
        bool runs_own_code =
            own->state.kind == STATE_REPLAYED ||
            (own->sticky_count > 0 && !worker->units[unit_of(worker, env)].is_builtin);
        own->is_guarded = runs_own_code && may_replay(self, env);
    }
}

/* One env */

static const char in_learner[] =
    "none with num_workers=0; to allow them, set `vecenv_replay = True`";

static void forget_errors(loader *self)
{
    self->replay.failed = false;
    worker_clear_reply(self->worker);
}

/* True if the env got all of the state that the checkpoint was taken from. */
static bool restore(loader *self, uint32_t env, vecenv_restoring how)
{
    vecenv_worker *worker = self->worker;
    replay_sticky_calls(&self->replay, env, 0, FIRST_COMMAND);
    size_t count;
    vecenv_bytes in = items_of(self->envs[env].state.checkpoint, &count);
    require(count == 3, EXIT_CORRUPT);
    vecenv_bytes generator_states = take_value(&in);
    worker->pending_seeds[env] = take_seed(&in);
    port_enter(&worker->port, VECENV_PHASE_CALL, (int32_t)env);
    bool is_whole = worker->driver->restore(worker->driver->self, env, in, how);
    if (worker->has_error) {
        replay_fail_unit(&self->replay, unit_of(worker, env), LOSS_RAISED, "");
    }
    forget_errors(self);
    if (self->envs[env].command_count > 0) {
        generators_read(&worker->generators, generator_states);
        generators_load_known(&worker->generators);
    }
    return is_whole;
}

/* Moves draws from the turns of a worker with one env to those of this env. */
static void move_draws(loader *self, uint32_t env, vecenv_bytes draws)
{
    buffer_clear(&self->draws);
    for (vecenv_value turn; read_typed(&draws, VECENV_INTEGER, &turn);) {
        write_integer(&self->draws, turn.integer * self->worker->env_count + env);
        for (int field = 0; field < 3; field++) {
            write_encoded(&self->draws, take_value(&draws));
        }
    }
    require(!self->draws.failed, EXIT_NO_RESOURCES);
}

static void repeat_commands(loader *self, uint32_t env)
{
    vecenv_worker *worker = self->worker;
    require(!worker->driver->is_block, EXIT_CORRUPT);
    unit_digest *digests = worker_allocate(worker->unit_count, sizeof *digests);
    vecenv_buffer room = {0};
    vecenv_bytes in = items_of(self->envs[env].state.commands, &(size_t){0});
    for (journal_entry entry;
         in.size > 0 && self->replay.units[env].is_wanted && !port_is_closing(&worker->port);) {
        require(entry_take(&in, &entry, &room) && entry.tasks.size == 1, EXIT_CORRUPT);
        if (entry.digests.size > 0) {
            require(entry.digests.size == sizeof *digests, EXIT_CORRUPT);
            memcpy(&digests[env], entry.digests.data, sizeof *digests);
            entry.digests =
                (vecenv_bytes){(const uint8_t *)digests, worker->unit_count * sizeof *digests};
        }
        self->tasks[env] = entry.tasks.data[0];
        entry.tasks = (vecenv_bytes){self->tasks, worker->env_count};
        operands_move(&entry, 0, env, worker->env_count, &self->operands);
        entry.operands = buffer_bytes(&self->operands);
        worker->follows_draws = entry.draws.size > 0;
        move_draws(self, env, entry.draws);
        entry.draws = buffer_bytes(&self->draws);
        replay_repeat(&self->replay, &entry);
        if (worker->follows_draws) {
            generators_load_known(&worker->generators);
        }
        worker_clear_reply(worker);
    }
    worker->follows_draws = false;
    self->tasks[env] = TASK_SKIP;
    vecenv_buffer_free(&room);
    free(digests);
}

/* For an env that may have generators that were not restored, and that no replay has vouched for.
 * It must not repeat the episodes that it began its run with. */
static void reseed(const loader *self, uint32_t env, bool is_lost)
{
    vecenv_worker *worker = self->worker;
    vecenv_bytes state = self->envs[env].encoded;
    int64_t seed = seed_from(
        mix(digest_bytes(0, state.data, state.size), worker->port.spec.first_env + (uint64_t)env));
    worker->pending_seeds[env] = is_lost ? seed : worker->pending_seeds[env];
    worker->units[unit_of(worker, env)].needs_checkpoint = true;
    if (worker->driver->reseed) {
        worker->driver->reseed(worker->driver->self, env, seed, is_lost);
    }
}

static void load_env(loader *self, uint32_t env, bool may_run)
{
    vecenv_worker *worker = self->worker;
    loaded_env *own = &self->envs[env];
    uint32_t index = unit_of(worker, env);
    logged_unit *unit = &self->replay.units[index];
    text *why = &self->replay.first_loss;
    *unit = (logged_unit){.is_wanted = true, .is_restored = true, .is_running = true};
    why->size = 0;
    own->records_from = worker->step_records.size;
    bool is_whole = restore(self, env, may_run ? VECENV_RESTORE_FOR_REPLAY : VECENV_RESTORE_ALL);
    own->records_end = worker->step_records.size;
    if (own->state.kind == STATE_LOST) {
        say(why, "could not be saved in mid-episode");
    } else if (own->command_count > 0 && may_run) {
        repeat_commands(self, env);
    } else if (own->command_count > 0 && own->is_guarded) {
        replay_fail_unit(&self->replay, index, LOSS_UNGUARDED,
                         worker->port.is_in_learner ? in_learner : strerror(worker->guard.error));
    } else if (own->command_count > 0) {
        say(why, "may not be replayed");
    }
    bool is_lost = why->size > 0;
    if (is_lost) {
        buffer_append(&own->loss, why->data, why->size + 1);
        replay_sticky_calls(&self->replay, env, 0, UINT64_MAX);
        forget_errors(self);
    }
    *unit = (logged_unit){.is_restored = true};
    bool lacks_state = own->records_end > own->records_from;
    bool is_doubtful = is_lost || (lacks_state && own->command_count == 0);
    own->is_exact = is_whole && !is_lost && !lacks_state;
    worker->units[index].resets_on_trial =
        is_doubtful && !is_whole && worker->keeps_journal ? TRIAL_RESETS : 0;
    if (is_doubtful) {
        reseed(self, env, is_lost);
    }
}

/* All of them */

static void load_guarded(loader *self, bool is_nested)
{
    vecenv_worker *worker = self->worker;
    bool any = false;
    bool all_allowed = true;
    for (uint32_t env = 0; env < worker->env_count; env++) {
        any |= self->envs[env].is_guarded;
        all_allowed &=
            !self->envs[env].is_guarded || worker->units[unit_of(worker, env)].is_allowed;
    }
    guard *own = &worker->guard;
    bool has_guard = false;
    if (any && !is_nested) {
        worker_flush_files(worker);
        worker_begin_guard(worker, true);
        /* Nothing is known of when the commands first ran, so no file counts as made by them. */
        struct timespec never = {.tv_sec = INT64_MAX};
        has_guard = own->page && guard_enter_replay(own, &worker->inherited, never);
    }
    if (has_guard) {
        own->page->may_talk = all_allowed;
    }
    for (uint32_t env = 0; env < worker->env_count; env++) {
        if (self->envs[env].is_guarded) {
            load_env(self, env,
                     has_guard || is_nested || worker->units[unit_of(worker, env)].is_allowed);
        }
    }
    if (has_guard) {
        /* While the guard still discards what the replay has buffered. */
        worker_flush_files(worker);
    }
    if (!is_nested) {
        self->changed_files = guard_end(own);
        own->error = 0;
    }
}

/* The saved generators, if the envs that shared them are all here again, in their places. */
static const env_state *find_own_generators(const loader *self)
{
    const env_state *found = NULL;
    for (uint32_t env = 0; env < self->worker->env_count; env++) {
        const env_state *own = &self->envs[env].state;
        if (self->envs[env].task == TASK_SKIP || self->envs[env].loss.size > 0) {
            return NULL;
        }
        if (is_none(own->generators)) {
            continue;
        }
        found = found ? found : own;
        if (own->place != env || own->env_count != self->worker->env_count ||
            !are_same_bytes(own->generators, found->generators)) {
            return NULL;
        }
    }
    return found;
}

/* `before` has the shared generators as the load found them. */
static void settle_generators(const loader *self, vecenv_bytes before)
{
    vecenv_worker *worker = self->worker;
    const env_state *saved = find_own_generators(self);
    generators_read(&worker->generators, saved ? saved->generators : before);
    generators_load_known(&worker->generators);
    if (saved) {
        /* Any other number will do if they were drawn from. */
        worker->undrawn = generators_digest(&worker->generators) ^ saved->were_drawn;
        return;
    }
    bool has_bystander = false;
    uint32_t number = 0;
    for (loaded_env *own = self->envs; own < self->envs + worker->env_count; own++) {
        has_bystander |= own->task == TASK_SKIP;
        if (own->task != TASK_SKIP && !is_none(own->state.generators) && own->state.were_drawn) {
            own->is_exact = false;
            own->has_other_draws = true;
            number = digest_bytes(number, own->encoded.data, own->encoded.size) | 1;
        }
    }
    if (number && !has_bystander && worker->driver->reseed_shared) {
        worker->driver->reseed_shared(worker->driver->self, number);
    }
}

/* A replay can make the first draw from a generator that no state holds. */
static void doubt_unrecorded_draws(const loader *self)
{
    const vecenv_worker *worker = self->worker;
    const vecenv_driver *driver = worker->driver;
    for (loaded_env *own = self->envs; own < self->envs + worker->env_count; own++) {
        if (own->is_exact && own->command_count > 0 &&
            (worker->env_count > 1 || own->state.env_count > 1) && driver->has_unrecorded_draws &&
            driver->has_unrecorded_draws(driver->self)) {
            own->is_exact = false;
            own->has_other_draws = true;
        }
    }
}

static void add_verdict(const loader *self, uint32_t env)
{
    vecenv_worker *worker = self->worker;
    loaded_env *own = &self->envs[env];
    container verdict = map_begin(vecenv_worker_begin(worker, env, VECENV_PART_VALUE));
    container missing = list_begin(map_add(verdict, "missing"));
    vecenv_bytes in = buffer_bytes(&worker->step_records);
    bytes_take(&in, own->records_from);
    in.size = own->records_end - own->records_from;
    for (record next; record_take(&in, &next);) {
        if (next.part == RECORD_MISSING) {
            write_binary(list_add(missing), next.value);
        }
    }
    for (const char *name = NULL;
         own->is_guarded && (name = names_next(&self->changed_files, name));) {
        write_binary(list_add(missing), string_bytes(name));
        own->is_exact = false;
    }
    map_flag(verdict, "exact", own->is_exact);
    map_flag(verdict, "other_draws", own->has_other_draws);
    if (own->loss.size > 0) {
        write_binary(map_add(verdict, "lost"), buffer_bytes(&own->loss));
    }
    if (own->sticky_count > 0) {
        map_span(verdict, "sticky", VECENV_BINARY, own->state.sticky_calls);
    }
    vecenv_worker_end(worker);
}

/* For the journal, each env's history begins again with the checkpoint that it was given. */
static void add_step_records(const loader *self)
{
    vecenv_worker *worker = self->worker;
    for (uint32_t env = 0; env < worker->env_count && !worker->driver->is_block; env++) {
        const loaded_env *own = &self->envs[env];
        if (own->task != TASK_SKIP) {
            record_append(&worker->step_records, env, RECORD_SAVED_AT_RESET, own->state.checkpoint);
        }
        if (own->is_exact) {
            record_append(&worker->step_records, env, RECORD_COMPLETE, (vecenv_bytes){0});
        }
    }
    generators_forget(&worker->generators);
    generators_record_draws(&worker->generators, 2 * (uint64_t)worker->env_count, &worker->draws);
}

static void conclude(const loader *self, size_t step_records_size)
{
    vecenv_worker *worker = self->worker;
    memset(worker->digests, 0, worker->unit_count * sizeof *worker->digests);
    for (uint32_t env = 0; env < worker->env_count; env++) {
        loaded_env *own = &self->envs[env];
        if (own->task != TASK_SKIP) {
            add_verdict(self, env);
            worker->units[unit_of(worker, env)].is_known &= own->is_exact;
            /* So that a replay of this load is seen to differ if it loses another episode. */
            worker->digests[unit_of(worker, env)].outcome += own->loss.size > 0;
        }
        vecenv_buffer_free(&own->loss);
    }
    worker->step_records.size = step_records_size;
}

static void load(vecenv_worker *worker, const command *cmd, bool is_nested)
{
    loader self = {.worker = worker,
                   .replay = replay_without_log(worker),
                   .envs = worker_allocate(worker->env_count, sizeof(loaded_env)),
                   .tasks = worker_allocate(worker->env_count, 1)};
    size_t step_records_size = worker->step_records.size;
    vecenv_buffer generators_before = {0};
    generators_write(&worker->generators, &generators_before);
    require(!generators_before.failed, EXIT_NO_RESOURCES);
    read_states(&self, cmd);
    for (uint32_t env = 0; env < worker->env_count; env++) {
        if (self.envs[env].task != TASK_SKIP && !self.envs[env].is_guarded) {
            load_env(&self, env, false);
        }
    }
    load_guarded(&self, is_nested);
    settle_generators(&self, buffer_bytes(&generators_before));
    doubt_unrecorded_draws(&self);
    conclude(&self, step_records_size);
    if (!is_nested && worker->keeps_journal) {
        add_step_records(&self);
    }
    vecenv_buffer_free(&generators_before);
    vecenv_buffer_free(&self.operands);
    vecenv_buffer_free(&self.draws);
    replay_free(&self.replay);
    free(self.envs);
    free(self.tasks);
}

void load_envs(vecenv_worker *worker, const command *cmd)
{
    double began = worker->began;
    bool follows_draws = worker->follows_draws;
    worker->follows_draws = false;
    replay_announce(worker, true);
    load(worker, cmd, false);
    replay_announce(worker, false);
    worker->follows_draws = follows_draws;
    worker->began = began;
}

void load_envs_again(vecenv_worker *worker, const command *cmd)
{
    worker->follows_draws = false;
    load(worker, cmd, true);
}
