/* The worker's main loop, for Python envs and native envs alike: receive a command, run it, reply.
 */
#include <stdlib.h>

#include "ipc/prefetch.h"
#include "runtime/worker/worker.h"

static bool reply(vecenv_worker *worker, enum message_kind kind)
{
    worker_drop_open_part(worker);
    if (kind != REPLY_STEPPED) {
        buffer_append(&worker->reply, worker->step_records.data, worker->step_records.size);
        require(!worker->reply.failed && !worker->step_records.failed, EXIT_NO_RESOURCES);
        worker->step_records.size = 0;
    }
    if (worker->port.reporter.before_reply) {
        worker->port.reporter.before_reply(worker->port.reporter.self);
    }
    /* No deadline applies to a wait for the learner, which may be in no hurry. */
    worker_enter_phase(worker, VECENV_PHASE_IDLE);
    bool sent = port_send(&worker->port, kind, buffer_bytes(&worker->reply));
    worker_clear_reply(worker);
    return sent;
}

static void map_slots(vecenv_worker *worker, size_t count)
{
    vecenv_worker_spec *spec = &worker->port.spec;
    const space *observation = &worker->observation;
    mapping *map = &worker->port.slots;
    require(segment_map(spec->segment, channel_offset(spec->num_workers, spec->num_workers),
                        count * slot_size(observation, worker->pool_envs), map) == 0 &&
                slots_locate(worker->slots, count, map->base, observation, worker->pool_envs,
                             spec->first_env),
            EXIT_NO_RESOURCES);
    descriptor_close(&spec->segment);
}

static void configure(vecenv_worker *worker, vecenv_bytes in)
{
    worker_enter_phase(worker, VECENV_PHASE_START);
    vecenv_bytes description = take_value(&in);
    worker->pool_envs = (uint32_t)take_typed(&in, VECENV_INTEGER).integer;
    worker->keeps_journal = take_typed(&in, VECENV_BOOLEAN).integer;
    size_t slot_count = (size_t)take_typed(&in, VECENV_INTEGER).integer;
    require(slot_count <= MAX_SLOTS, EXIT_CORRUPT);
    replay_from_log(worker, description, in);
    /* The envs' imports may have overridden the learner's settings, so give those again. */
    worker->port.settings_version = 0;
    if (!worker->has_error && !worker->port.slots.base) {
        map_slots(worker, slot_count);
    }
    if (!worker->has_error && worker->keeps_journal) {
        checkpoints_begin(worker);
    }
}

/* A partial restore can break an env, by bringing back a flag or an id without what it stands for.
 * An error soon after one ends the worker, so that the next can do without that checkpoint. */
static void end_if_broken_by_restore(vecenv_worker *worker)
{
    for (uint32_t unit = 0; worker->has_error && unit < worker->unit_count; unit++) {
        vecenv_value traceback;
        if (worker->units[unit].resets_on_trial &&
            find_typed(worker_error_of(worker, unit), "traceback", VECENV_STRING, &traceback)) {
            (void)!write(worker->port.stack_file, traceback.data, traceback.size);
            port_enter(&worker->port, worker->phase, (int32_t)unit);
            worker_exit(worker, CAUSE_BAD_RESTORE);
        }
    }
}

static enum message_kind step_and_reset(vecenv_worker *worker, const command *cmd)
{
    bool has_resets = worker_step(worker, cmd);
    if (cmd->kind == COMMAND_STEP) {
        atomic_store_explicit(&worker->port.channel->status.steps, ++worker->steps,
                              memory_order_relaxed);
    }
    if (checkpoints_retire(worker, has_resets)) {
        return REPLY_RETIRING;
    }
    if (has_resets && cmd->head.reset_finished && !worker->has_error) {
        step_records_digest_records(worker);
        has_resets = reply(worker, REPLY_STEPPED);
    }
    if (has_resets) {
        checkpoints_before_resets(worker, cmd);
        step_records_time_resets(worker, cmd);
    }
    if (!worker->port.is_in_learner) {
        end_if_broken_by_restore(worker);
    }
    return REPLY_DONE;
}

/* Returns the kind of the reply. */
static enum message_kind execute(vecenv_worker *worker, enum message_kind kind, vecenv_bytes body)
{
    journal_entry entry;
    require(entry_of_command(kind, body, worker->env_count, &entry), EXIT_CORRUPT);
    command cmd = worker_read_command(worker, &entry);
    enum message_kind answer = REPLY_DONE;
    worker->received++;
    reports_take_settings(&worker->port);
    if (kind == COMMAND_SAVE) {
        save_envs(worker, &cmd);
        return answer;
    }
    step_records_begin(worker);
    standby_before_command(worker, &entry);
    if (kind == COMMAND_CALL || kind == COMMAND_SET_ATTR) {
        worker_call(worker, &cmd);
    } else if (kind == COMMAND_LOAD) {
        load_envs(worker, &cmd);
    } else {
        worker->recent_slots[1] = worker->recent_slots[0];
        worker->recent_slots[0] = cmd.out;
        answer = step_and_reset(worker, &cmd);
    }
    step_records_end(worker, &cmd);
    worker->position++;
    standby_record_offsets(worker);
    return answer;
}

static void prepare_greeting(vecenv_worker *worker, enum origin_kind kind)
{
    origin own = {kind, worker->position};
    if (worker->port.spec.has_standbys && worker->port.spec.restarts > 0) {
        record_append(&worker->step_records, 0, RECORD_ORIGIN,
                      (vecenv_bytes){(const uint8_t *)&own, sizeof own});
    }
    worker_enter_phase(worker, VECENV_PHASE_IDLE);
}

/* Steps usually take turns between two slots. */
static void prepare_slot(const vecenv_worker *worker, const slot *rows)
{
    for (size_t i = 0; rows && i < worker->observation.leaf_count + OUTCOME_COLUMNS; i++) {
        slot_column column = column_in(rows, &worker->observation, i);
        size_t size = worker->env_count * column.row_size;
        /* A shorter column shares its line with other workers. */
        prefetch_short(column.base, size < PREFETCH_LINE ? 0 : size, true);
    }
}

/* Answers commands. False once the pool closes; true in a standby that has been woken. */
static bool serve(vecenv_worker *worker)
{
    const stream *in = &worker->port.stream;
    if (!port_await_admission(&worker->port) || !reply(worker, REPLY_DONE) ||
        !port_receive(&worker->port)) {
        return false;
    }
    require(in->frame.kind == COMMAND_CONFIGURE, EXIT_CORRUPT);
    configure(worker, buffer_bytes(&in->message));
    for (enum message_kind answer = REPLY_DONE;;) {
        bool is_fit_to_copy = answer == REPLY_DONE && worker->port.slots.base;
        if (!reply(worker, answer)) {
            return false;
        }
        prepare_slot(worker, worker->recent_slots[1]);
        if (is_fit_to_copy && standby_after_reply(worker)) {
            return true;
        }
        if (!port_receive(&worker->port)) {
            return false;
        }
        enum message_kind kind = (enum message_kind)in->frame.kind;
        vecenv_bytes body = buffer_bytes(&in->message);
        bool is_answered = kind != COMMAND_SAVE && standby_take_reply(worker, body);
        answer = is_answered ? REPLY_DONE : execute(worker, kind, body);
        if (standby_before_reply(worker, body)) {
            return true;
        }
    }
}

void vecenv_worker_serve(vecenv_worker *worker, const vecenv_driver *driver)
{
    const stream *in = &worker->port.stream;
    if (!worker->is_built) {
        worker_adopt_driver(worker, driver);
        worker_run_factories(worker, 0);
        reply(worker, REPLY_DONE);
    } else if (!port_poll(&worker->port)) {
        return;
    } else if (in->frame.kind == COMMAND_CONFIGURE) {
        configure(worker, buffer_bytes(&in->message));
        reply(worker, REPLY_DONE);
    } else {
        reply(worker,
              execute(worker, (enum message_kind)in->frame.kind, buffer_bytes(&in->message)));
    }
}

int vecenv_worker_run(vecenv_worker *worker, const vecenv_driver *driver)
{
    const vecenv_worker_spec *spec = &worker->port.spec;
    worker_adopt_driver(worker, driver);
    if (!spec->builds_late) {
        worker_run_factories(worker, 0);
    }
    for (prepare_greeting(worker, worker->is_built ? ORIGIN_BUILT : ORIGIN_UNBUILT);
         serve(worker);) {
        prepare_greeting(worker, ORIGIN_STANDBY);
    }
    /* A worker that has not finished its replay must not close its envs, which would write out
     * again what the predecessor had written. */
    require(!worker->standby.is_catching_up, EXIT_SUCCESS);
    guard_end(&worker->guard);
    worker_enter_phase(worker, VECENV_PHASE_CLOSE);
    if (worker->is_built) {
        driver->close(driver->self);
    }
    worker_enter_phase(worker, VECENV_PHASE_IDLE);
    return EXIT_SUCCESS;
}
