/* A worker's setup, its reply, and the services that a driver calls. */
#include "runtime/worker/worker.h"

#include <endian.h>
#include <limits.h>
#include <stdlib.h>

void *worker_allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    require(memory != NULL, EXIT_NO_RESOURCES);
    return memory;
}

/* Never freed: the heartbeat reads it until the process ends. */
static vecenv_worker *new_worker(uint32_t env_count)
{
    vecenv_worker *worker = worker_allocate(0, sizeof *worker);
    worker->env_count = env_count;
    worker->open_part = NO_PART;
    worker->active = worker_allocate(round_up(env_count, sizeof(uint64_t)), sizeof *worker->active);
    worker->resets = worker_allocate(env_count, sizeof *worker->resets);
    worker->arguments = worker_allocate(env_count, sizeof *worker->arguments);
    worker->pending_seeds = worker_allocate(env_count, sizeof *worker->pending_seeds);
    worker->encoded_seeds = worker_allocate(env_count, sizeof *worker->encoded_seeds);
    return worker;
}

vecenv_worker *vecenv_worker_attach(const vecenv_worker_spec *spec)
{
    static vecenv_worker *worker;
    worker = new_worker(spec->env_count);
    /* The order matters: the segment must not count as an inherited mapping, and the stack file
     * must count as an inherited descriptor. */
    bool is_attached = list_shared_ranges(&worker->inherited.ranges) &&
                       port_attach(&worker->port, spec) &&
                       list_descriptors(getpid(), &worker->inherited.descriptors);
    return is_attached ? worker : NULL;
}

vecenv_worker *vecenv_worker_alone(const vecenv_worker_spec *spec)
{
    static shared_channel unread;
    vecenv_worker *worker = new_worker(spec->env_count);
    worker->port = (worker_port){.spec = *spec, .channel = &unread, .stack_file = STDERR_FILENO};
    return worker;
}

void worker_adopt_driver(vecenv_worker *worker, const vecenv_driver *driver)
{
    worker->driver = driver;
    worker->unit_count = driver->is_block ? 1 : worker->env_count;
    worker->units = worker_allocate(worker->unit_count, sizeof *worker->units);
    worker->digests = worker_allocate(worker->unit_count, sizeof *worker->digests);
}

int vecenv_worker_stack_file(const vecenv_worker *worker)
{
    return worker->port.stack_file;
}

void worker_exit(vecenv_worker *worker, death_cause cause)
{
    atomic_store(&worker->port.channel->status.exit_cause, cause);
    _exit(EXIT_FAILURE);
}

void vecenv_worker_crash(vecenv_worker *worker)
{
    worker_exit(worker, CAUSE_RAISED);
}

void vecenv_worker_enter(vecenv_worker *worker, uint32_t env)
{
    port_enter(&worker->port, worker->phase, (int32_t)env);
    if (!worker->follows_draws) {
        return;
    }
    uint64_t turn = env + (worker->phase == VECENV_PHASE_RESET ? worker->env_count : 0);
    if (worker->logged_draws) {
        generators_repeat_draws(&worker->generators, turn, worker->logged_draws);
        generators_load_known(&worker->generators);
    } else {
        generators_record_draws(&worker->generators, turn, &worker->draws);
    }
}

void worker_enter_phase(vecenv_worker *worker, vecenv_phase phase)
{
    worker->phase = phase;
    port_enter(&worker->port, phase, NO_ENV);
}

static void drop_open_part(vecenv_worker *worker)
{
    if (worker->open_part != NO_PART) {
        worker->reply.size = (size_t)worker->open_part;
        worker->reply.failed = false;
        worker->open_part = NO_PART;
    }
}

vecenv_buffer *vecenv_worker_begin(vecenv_worker *worker, uint32_t env, vecenv_part part)
{
    drop_open_part(worker);
    worker->open_part = (ssize_t)record_begin(&worker->reply, env, part);
    worker->has_error |= part == VECENV_PART_ERROR;
    return &worker->reply;
}

void vecenv_worker_end(vecenv_worker *worker)
{
    require(!worker->reply.failed, EXIT_NO_RESOURCES);
    record_end(&worker->reply, (size_t)worker->open_part);
    worker->open_part = NO_PART;
}

void worker_clear_reply(vecenv_worker *worker)
{
    drop_open_part(worker);
    buffer_clear(&worker->reply);
    worker->has_error = false;
}

vecenv_bytes worker_error_of(const vecenv_worker *worker, uint32_t unit)
{
    vecenv_bytes in = buffer_bytes(&worker->reply);
    for (record next; worker->has_error && record_take(&in, &next);) {
        if (next.part == VECENV_PART_ERROR && unit_of(worker, next.env) == unit) {
            return next.value;
        }
    }
    return (vecenv_bytes){0};
}

static bool reply(vecenv_worker *worker, enum message_kind kind)
{
    drop_open_part(worker);
    if (kind != REPLY_STEPPED) {
        buffer_append(&worker->reply, worker->step_records.data, worker->step_records.size);
        require(!worker->reply.failed && !worker->step_records.failed, EXIT_NO_RESOURCES);
        worker->step_records.size = 0;
    }
    /* No deadline applies to a wait for the learner, which may be in no hurry. */
    worker_enter_phase(worker, VECENV_PHASE_IDLE);
    bool sent = port_send(&worker->port, kind, buffer_bytes(&worker->reply));
    worker_clear_reply(worker);
    return sent;
}

void worker_begin_guard(vecenv_worker *worker)
{
    worker_port *port = &worker->port;
    if (!worker->guard.page && !worker->guard.error && port->header && port->spec.restarts > 0) {
        port_share_with_forks(port, true);
        guard_begin(&worker->guard, &worker->inherited, port->channel, port->stack_file);
        port_share_with_forks(port, false);
    }
}

static void run_factories(vecenv_worker *worker, uint32_t entropy)
{
    worker_enter_phase(worker, VECENV_PHASE_START);
    worker_begin_guard(worker);
    worker->driver->open(worker->driver->self, entropy);
    worker->is_built = true;
}

void worker_build(vecenv_worker *worker, uint32_t entropy, vecenv_bytes description)
{
    if (!worker->is_built) {
        run_factories(worker, entropy);
        if (worker->has_error) {
            return;
        }
        worker_clear_reply(worker);
    }
    if (worker->actions) {
        return;
    }
    space action = {0};
    require(space_parse(&worker->observation, description, "observation_space") == VECENV_OK &&
                space_parse(&action, description, "action_space") == VECENV_OK,
            EXIT_NO_RESOURCES);
    worker->action_capacity = action.leaf_count;
    worker->actions = worker_allocate(action.leaf_count, sizeof *worker->actions);
    space_free(&action);
    worker->driver->configure(worker->driver->self, description, worker->observation.leaves,
                              worker->observation.leaf_count);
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
    if (!worker->has_error && !worker->port.slots.base) {
        map_slots(worker, slot_count);
    }
    if (!worker->has_error && worker->keeps_journal) {
        checkpoints_begin(worker);
    }
}

command worker_read_command(vecenv_worker *worker, const journal_entry *entry)
{
    vecenv_bytes in = entry->operands;
    command self = {.kind = entry->kind,
                    .head = entry->head,
                    .tasks = entry->tasks.data,
                    .name = read_name(&in)};
    require(self.name && worker->actions && entry->tasks.size == worker->env_count &&
                self.head.slot < MAX_SLOTS && self.head.action_count <= worker->action_capacity,
            EXIT_CORRUPT);
    self.out = &worker->slots[self.head.slot];
    self.options = take_value(&in);
    for (size_t i = 0; i < self.head.action_count; i++) {
        vecenv_value *column = &worker->actions[i];
        require(read_typed(&in, VECENV_ARRAY, column) && column->ndim > 0 &&
                    column->shape[0] == worker->env_count,
                EXIT_CORRUPT);
    }
    for (uint32_t env = 0; self.head.has_arguments && env < worker->env_count; env++) {
        worker->arguments[env] = take_value(&in);
    }
    return self;
}

/* Activates the envs whose task is from `first` to `last`, and tells whether there is one. */
static bool activate(vecenv_worker *worker, const uint8_t *tasks, uint8_t first, uint8_t last)
{
    uint8_t *restrict active = worker->active;
    uint8_t any = 0;
    for (size_t env = 0, count = worker->env_count; env < count; env++) {
        active[env] = (tasks[env] >= first) & (tasks[env] <= last);
        any |= active[env];
    }
    return any;
}

/* After the steps: adds the envs that they finished to those whose task is a reset. */
static bool activate_finished(vecenv_worker *worker, const command *cmd)
{
    uint8_t *restrict active = worker->active;
    const uint8_t *terminated = cmd->out->terminated;
    const uint8_t *truncated = cmd->out->truncated;
    const uint8_t *tasks = cmd->tasks;
    uint8_t any = 0;
    for (size_t env = 0, count = worker->env_count; env < count; env++) {
        active[env] &= (terminated[env] | truncated[env]) != 0;
        active[env] |= tasks[env] >= TASK_RESET;
        any |= active[env];
    }
    return any;
}

/* Few are active, so it looks at eight at a time. */
static size_t list_resets(vecenv_worker *worker)
{
    size_t count = 0;
    for (uint32_t first = 0; first < worker->env_count; first += sizeof(uint64_t)) {
        uint64_t eight;
        memcpy(&eight, worker->active + first, sizeof eight);
        for (eight = le64toh(eight); eight; eight &= eight - 1) {
            worker->resets[count++] = first + (uint32_t)__builtin_ctzll(eight) / CHAR_BIT;
        }
    }
    return count;
}

static vecenv_work work_on(const vecenv_worker *worker, const command *cmd)
{
    const slot *out = cmd->out;
    return (vecenv_work){.active = worker->active,
                         .observations = out->observations,
                         .rewards = out->rewards,
                         .terminated = out->terminated,
                         .truncated = out->truncated};
}

static vecenv_bytes pending_seed(vecenv_worker *worker, uint32_t env)
{
    if (worker->pending_seeds[env] == VECENV_NO_SEED) {
        return (vecenv_bytes){0};
    }
    vecenv_buffer encoded = {.data = worker->encoded_seeds[env], .capacity = SEED_SIZE};
    write_integer(&encoded, worker->pending_seeds[env]);
    return buffer_bytes(&encoded);
}

size_t worker_reset(vecenv_worker *worker, const command *cmd)
{
    /* In an autoreset, the command's arguments are actions, not seeds. */
    bool is_explicit = cmd->kind == COMMAND_RESET;
    vecenv_work work = work_on(worker, cmd);
    work.arguments = worker->arguments;
    work.options = is_explicit ? cmd->options : (vecenv_bytes){0};
    work.resets = worker->resets;
    work.reset_count = list_resets(worker);
    for (size_t i = 0; i < work.reset_count; i++) {
        uint32_t env = work.resets[i];
        if (!is_explicit || !cmd->head.has_arguments || is_none(worker->arguments[env])) {
            worker->arguments[env] = pending_seed(worker, env);
        }
        if (cmd->tasks[env] == TASK_RESET) {
            work.rewards[env] = 0;
            work.terminated[env] = work.truncated[env] = 0;
        }
    }
    worker_enter_phase(worker, VECENV_PHASE_RESET);
    worker->driver->reset(worker->driver->self, &work);
    drop_open_part(worker);
    for (size_t i = 0; i < work.reset_count && !worker->has_error; i++) {
        worker_unit *unit = &worker->units[unit_of(worker, work.resets[i])];
        unit->resets_on_trial = unit->resets_on_trial > 1 ? unit->resets_on_trial - 1 : 0;
        worker->pending_seeds[work.resets[i]] = VECENV_NO_SEED;
    }
    return work.reset_count;
}

bool worker_step(vecenv_worker *worker, const command *cmd)
{
    if (activate(worker, cmd->tasks, TASK_RUN, TASK_RUN)) {
        vecenv_work work = work_on(worker, cmd);
        work.arguments = cmd->head.has_arguments ? worker->arguments : NULL;
        work.actions = worker->actions;
        work.action_count = cmd->head.action_count;
        work.keep_final = cmd->head.reset_finished;
        worker_enter_phase(worker, VECENV_PHASE_STEP);
        worker->driver->step(worker->driver->self, &work);
        drop_open_part(worker);
        /* In a replay, one env's error must not keep its siblings from being reset. */
        if (work.keep_final && (!worker->has_error || worker->logged_draws)) {
            return activate_finished(worker, cmd);
        }
    }
    return activate(worker, cmd->tasks, TASK_RESET, TASK_REOPEN);
}

void worker_call(vecenv_worker *worker, const command *cmd)
{
    const vecenv_driver *driver = worker->driver;
    require(cmd->head.has_arguments, EXIT_CORRUPT);
    worker->phase = VECENV_PHASE_CALL;
    for (uint32_t env = 0; env < worker->env_count; env++) {
        if (cmd->tasks[env] == TASK_RUN) {
            vecenv_worker_enter(worker, env);
            (cmd->kind == COMMAND_CALL ? driver->call : driver->set_attr)(
                driver->self, env, cmd->name, worker->arguments[env]);
        }
    }
    drop_open_part(worker);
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
    end_if_broken_by_restore(worker);
    return REPLY_DONE;
}

/* Returns the kind of the reply. */
static enum message_kind execute(vecenv_worker *worker, enum message_kind kind, vecenv_bytes body)
{
    journal_entry entry;
    require(entry_of_command(kind, body, worker->env_count, &entry), EXIT_CORRUPT);
    command cmd = worker_read_command(worker, &entry);
    enum message_kind answer = REPLY_DONE;
    step_records_begin(worker);
    standby_before_command(worker, &entry);
    if (kind == COMMAND_CALL || kind == COMMAND_SET_ATTR) {
        worker_call(worker, &cmd);
    } else {
        answer = step_and_reset(worker, &cmd);
    }
    step_records_end(worker, &cmd);
    worker->position++;
    standby_record_offsets(worker);
    return answer;
}

static void greet(vecenv_worker *worker, enum origin_kind kind)
{
    origin own = {kind, worker->position};
    if (worker->port.spec.has_standbys && worker->port.spec.restarts > 0) {
        record_append(&worker->step_records, 0, RECORD_ORIGIN,
                      (vecenv_bytes){(const uint8_t *)&own, sizeof own});
    }
    worker_enter_phase(worker, VECENV_PHASE_IDLE);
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
        if (is_fit_to_copy && standby_after_reply(worker)) {
            return true;
        }
        if (!port_receive(&worker->port)) {
            return false;
        }
        enum message_kind kind = (enum message_kind)in->frame.kind;
        vecenv_bytes body = buffer_bytes(&in->message);
        answer = standby_take_reply(worker, body) ? REPLY_DONE : execute(worker, kind, body);
        if (standby_before_reply(worker, body)) {
            return true;
        }
    }
}

int vecenv_worker_run(vecenv_worker *worker, const vecenv_driver *driver)
{
    const vecenv_worker_spec *spec = &worker->port.spec;
    worker_adopt_driver(worker, driver);
    if (!spec->builds_late) {
        run_factories(worker, 0);
    }
    for (greet(worker, worker->is_built ? ORIGIN_BUILT : ORIGIN_UNBUILT); serve(worker);) {
        greet(worker, ORIGIN_STANDBY);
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
