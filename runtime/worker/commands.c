/* Gives a command to the driver: a step, a reset, a call or a set_attr. A replay does so too. */
#include <endian.h>
#include <limits.h>

#include "runtime/worker/worker.h"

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
    for (uint32_t env = 0; self.kind == COMMAND_RESET && env < worker->env_count; env++) {
        worker->reset_options[env] = self.options;
        if (self.head.has_arguments) {
            worker->arguments[env] =
                split_reset_argument(worker->arguments[env], &worker->reset_options[env]);
        }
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
    work.options = is_explicit ? worker->reset_options : NULL;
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
    worker_drop_open_part(worker);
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
        worker_drop_open_part(worker);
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
    worker_drop_open_part(worker);
}
