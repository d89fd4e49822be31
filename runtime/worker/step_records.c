/* The records that a worker adds to each reply for the learner's journal: how long the command
 * took, and digests of its outputs. */
#include "ipc/clock.h"
#include "runtime/protocol/digest.h"
#include "runtime/worker/worker.h"

static const double least_worth_timing = 20e-6;

/* The digest of a unit that raised an error, whose outputs are not compared. */
static const unit_digest raised = {UINT32_MAX, UINT32_MAX};

void vecenv_worker_report_method(vecenv_worker *worker, uint32_t env)
{
    if (worker->keeps_journal && !atomic_load(&worker->port.channel->status.replaying)) {
        record_append(&worker->step_records, env, RECORD_METHOD, (vecenv_bytes){0});
        worker->ran_method = true;
    }
}

static void add_name(vecenv_worker *worker, uint32_t unit, enum step_record_kind kind,
                     const char *name)
{
    record_append(&worker->step_records, unit, kind, string_bytes(name));
}

void vecenv_worker_report_missing(vecenv_worker *worker, uint32_t env, const char *name)
{
    add_name(worker, unit_of(worker, env), RECORD_MISSING, name);
}

void vecenv_worker_report_acceleration(vecenv_worker *worker, const char *lines)
{
    char *out = worker->port.channel->acceleration;
    strncpy(out, lines, sizeof worker->port.channel->acceleration - 1);
}

void step_records_add_names(vecenv_worker *worker, enum step_record_kind kind,
                            const name_list *names)
{
    for (const char *name = NULL; (name = names_next(names, name));) {
        add_name(worker, 0, kind, name);
    }
}

void vecenv_worker_add_generator(vecenv_worker *worker, vecenv_generator generator)
{
    require(generators_add(&worker->generators, generator), EXIT_NO_RESOURCES);
}

void vecenv_worker_copy_row(vecenv_worker *worker, uint32_t env, size_t leaf, void *row,
                            const void *from)
{
    enum { LEAST_WORTH_FUSING = 2048 };
    size_t leaves = worker->observation.leaf_count;
    size_t size = worker->observation.leaves[leaf].row_size;
    if (size < LEAST_WORTH_FUSING || !worker->keeps_journal) {
        memcpy(row, from, size);
        return;
    }
    if (!worker->copied_rows) {
        worker->copied_rows = worker_allocate(worker->env_count * leaves, sizeof(copied_row));
    }
    copied_row *copied = &worker->copied_rows[env * leaves + leaf];
    copied->command = worker->commands;
    digest_copy(row, from, size, &copied->lanes);
}

void step_records_begin(vecenv_worker *worker)
{
    worker->began = clock_now();
    if (makes_digests(worker)) {
        worker->commands++;
        memset(worker->digests, 0, worker->unit_count * sizeof *worker->digests);
    }
}

void step_records_time_resets(vecenv_worker *worker, const command *cmd)
{
    double began = worker->resets_are_quick ? 0 : clock_now();
    size_t count = worker_reset(worker, cmd);
    worker->has_reset = true;
    if (!worker->resets_are_quick) {
        timed_resets spent = {clock_now() - began, count};
        record_append(&worker->step_records, 0, RECORD_RESETS,
                      (vecenv_bytes){(const uint8_t *)&spent, sizeof spent});
    }
}

/* Infos may differ by a clock, so only the reward and the flags in one count. They come first. */
static uint32_t digest_shaped(uint32_t digest, vecenv_bytes info)
{
    vecenv_value token;
    vecenv_bytes shaped;
    bool is_shaped =
        read_typed(&info, VECENV_MAP, &token) && read_typed(&info, VECENV_STRING, &token) &&
        token.size == strlen(VECENV_SHAPED_KEY) &&
        memcmp(token.data, VECENV_SHAPED_KEY, token.size) == 0 && vecenv_take(&info, &shaped);
    return is_shaped ? digest_bytes(digest, shaped.data, shaped.size) : digest;
}

void step_records_digest_records(vecenv_worker *worker)
{
    vecenv_bytes in = buffer_bytes(&worker->reply);
    for (record next; makes_digests(worker) && record_take(&in, &next);) {
        uint32_t unit = unit_of(worker, next.env);
        unit_digest *own = &worker->digests[unit];
        if (next.part == VECENV_PART_OBJECTS) {
            own->observation = digest_bytes(own->observation, next.value.data, next.value.size);
        } else if (next.part == VECENV_PART_FINAL_OBSERVATION) {
            own->outcome = digest_bytes(own->outcome, next.value.data, next.value.size);
        } else if (next.part == VECENV_PART_ERROR) {
            worker->units[unit].has_raised = true;
        } else if (next.part == VECENV_PART_INFO || next.part == VECENV_PART_FINAL_INFO) {
            own->outcome = digest_shaped(own->outcome, next.value);
        }
    }
}

static void digest_observations(vecenv_worker *worker, const slot *out, uint32_t env, size_t rows)
{
    uint32_t *digest = &worker->digests[unit_of(worker, env)].observation;
    size_t leaves = worker->observation.leaf_count;
    for (size_t i = 0; i < leaves; i++) {
        size_t size = worker->observation.leaves[i].row_size;
        const uint8_t *row = (const uint8_t *)out->observations[i] + env * size;
        const copied_row *copied =
            worker->copied_rows ? &worker->copied_rows[env * leaves + i] : NULL;
        *digest = copied && copied->command == worker->commands
                      ? digest_copied(*digest, row, size, &copied->lanes)
                      : digest_bytes(*digest, row, rows * size);
    }
}

static void digest_whole_block(vecenv_worker *worker, const slot *out)
{
    uint32_t *digest = &worker->digests[0].outcome;
    digest_observations(worker, out, 0, worker->env_count);
    *digest = digest_bytes(*digest, out->rewards, worker->env_count * sizeof(double));
    *digest = digest_bytes(*digest, out->terminated, worker->env_count);
    *digest = digest_bytes(*digest, out->truncated, worker->env_count);
}

static void digest_row(vecenv_worker *worker, const command *cmd, uint32_t env)
{
    const slot *out = cmd->out;
    digest_observations(worker, out, env, 1);
    if (cmd->tasks[env] != TASK_REOPEN) {
        uint32_t *digest = &worker->digests[unit_of(worker, env)].outcome;
        uint64_t reward;
        memcpy(&reward, &out->rewards[env], sizeof reward);
        uint64_t flags = (uint64_t)out->terminated[env] << 8 | out->truncated[env];
        *digest = (uint32_t)mix(flags << 32 | *digest, reward);
    }
}

void step_records_digest_rows(vecenv_worker *worker, const command *cmd)
{
    if (worker->driver->is_block && !memchr(cmd->tasks, TASK_SKIP, worker->env_count) &&
        !memchr(cmd->tasks, TASK_REOPEN, worker->env_count)) {
        digest_whole_block(worker, cmd->out);
    } else {
        for (uint32_t env = 0; env < worker->env_count; env++) {
            if (cmd->tasks[env] != TASK_SKIP) {
                digest_row(worker, cmd, env);
            }
        }
    }
    for (uint32_t i = 0; worker->has_error && i < worker->unit_count; i++) {
        worker_unit *unit = &worker->units[i];
        worker->digests[i] = unit->has_raised ? raised : worker->digests[i];
        unit->has_raised = false;
        /* An error cuts a command short, which a replay of only some envs would not repeat. */
        unit->needs_checkpoint = true;
    }
}

/* A known native env steps as quickly as its outputs can be digested, so it is only spot-checked.
 * A difference in its state would show in each later observation. */
static bool is_step_compared(const vecenv_worker *worker)
{
    enum { SPOT_CHECK_PERIOD = 16 };
    return !worker->driver->is_block || !worker->units[0].is_known || worker->has_error ||
           worker->position % SPOT_CHECK_PERIOD == 0;
}

void step_records_end(vecenv_worker *worker, const command *cmd)
{
    bool has_digests =
        worker->keeps_journal && (cmd->kind == COMMAND_RESET || cmd->kind == COMMAND_LOAD ||
                                  (cmd->kind == COMMAND_STEP && is_step_compared(worker)));
    if (has_digests && cmd->kind != COMMAND_LOAD) {
        step_records_digest_records(worker);
        step_records_digest_rows(worker, cmd);
    }
    if (worker->follows_draws) {
        generators_record_draws(&worker->generators, 2 * (uint64_t)worker->env_count,
                                &worker->draws);
    }
    if (worker->draws.size > 0 || worker->draws.failed) {
        require(!worker->draws.failed, EXIT_NO_RESOURCES);
        record_append(&worker->step_records, 0, RECORD_DRAWS, buffer_bytes(&worker->draws));
        buffer_clear(&worker->draws);
    }
    double seconds = clock_now() - worker->began;
    size_t mark = record_begin(&worker->step_records, 0, RECORD_OUTCOME);
    buffer_append(&worker->step_records, &seconds, sizeof seconds);
    buffer_append(&worker->step_records, worker->digests,
                  has_digests ? worker->unit_count * sizeof *worker->digests : 0);
    record_end(&worker->step_records, mark);
    if (worker->has_reset) {
        worker->resets_are_quick = worker->driver->is_block && seconds < least_worth_timing;
        worker->has_reset = false;
    }
    if (worker->keeps_journal) {
        standby_after_command(worker, seconds);
        worker->unsaved_work += seconds;
        checkpoints_after_command(worker, cmd->head.wants_checkpoints);
    }
}
