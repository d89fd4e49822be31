/* The worker loop: one for Python envs and native envs alike. */
#include "runtime/worker.h"

#include <stdlib.h>
#include <unistd.h>

enum { NO_PART = -1, SEED_SIZE = 9 };

struct vecenv_worker {
    worker_port port;
    const vecenv_driver *driver;
    uint32_t env_count;
    vecenv_phase phase;
    uint64_t steps;

    space observation;
    slot slots[SLOT_COUNT];
    size_t action_capacity;

    /* One of each for every env */
    uint8_t *active;
    vecenv_bytes *arguments;
    /* A replacement seeds an env's first reset, so that it does not repeat its predecessor. */
    struct spare_seed {
        uint8_t bytes[SEED_SIZE];
        uint8_t size;
    } *spare_seeds;

    vecenv_value *actions;
    vecenv_buffer reply;
    ssize_t open_part;
    bool has_error;
};

typedef struct command {
    command_head head;
    const uint8_t *tasks;
    const char *name;
    vecenv_bytes options;
} command;

static void require(bool condition, int exit_code)
{
    if (!condition) {
        _exit(exit_code);
    }
}

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    require(memory != NULL, EXIT_NO_RESOURCES);
    return memory;
}

vecenv_worker *vecenv_worker_attach(const vecenv_seat *seat)
{
    /* Never freed: the heartbeat reads it until the process ends. */
    vecenv_worker *worker = allocate(0, sizeof *worker);
    if (!port_attach(&worker->port, seat)) {
        free(worker);
        return NULL;
    }
    worker->env_count = seat->env_count;
    worker->open_part = NO_PART;
    worker->active = allocate(seat->env_count, sizeof *worker->active);
    worker->arguments = allocate(seat->env_count, sizeof *worker->arguments);
    worker->spare_seeds = allocate(seat->env_count, sizeof *worker->spare_seeds);
    return worker;
}

int vecenv_worker_stack_file(const vecenv_worker *worker)
{
    return worker->port.stack_file;
}

void vecenv_worker_crash(vecenv_worker *worker)
{
    atomic_store(&worker->port.channel->status.raised, 1);
    _exit(EXIT_FAILURE);
}

void vecenv_worker_enter(vecenv_worker *worker, uint32_t env)
{
    port_enter(&worker->port, worker->phase, (int32_t)env);
}

static void enter_phase(vecenv_worker *worker, vecenv_phase phase)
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

static bool reply(vecenv_worker *worker, enum message_kind kind)
{
    drop_open_part(worker);
    /* No deadline applies to a wait for the learner, which may be in no hurry. */
    enter_phase(worker, VECENV_PHASE_IDLE);
    bool sent = port_send(&worker->port, kind, buffer_bytes(&worker->reply));
    buffer_clear(&worker->reply);
    worker->has_error = false;
    return sent;
}

static vecenv_bytes take_value(vecenv_bytes *in)
{
    vecenv_bytes value;
    require(vecenv_take(in, &value), EXIT_CORRUPT);
    return value;
}

static size_t take_count(vecenv_bytes *in)
{
    vecenv_value count;
    require(read_typed(in, VECENV_INTEGER, &count), EXIT_CORRUPT);
    return (size_t)count.integer;
}

static const char *take_name(vecenv_bytes *in)
{
    const char *name = read_name(in);
    require(name != NULL, EXIT_CORRUPT);
    return name;
}

static bool is_none(vecenv_bytes value)
{
    vecenv_value token;
    return !vecenv_read(&value, &token) || token.type == VECENV_NONE;
}

static void map_slots(vecenv_worker *worker, vecenv_bytes description, uint32_t num_envs)
{
    vecenv_seat *seat = &worker->port.seat;
    space action = {0};
    mapping map;
    require(
        space_parse(&worker->observation, description, "observation_space") == VECENV_OK &&
            space_parse(&action, description, "action_space") == VECENV_OK &&
            segment_map(seat->segment, channel_offset(seat->num_workers, seat->num_workers),
                        SLOT_COUNT * slot_size(&worker->observation, num_envs), &map) == 0 &&
            slots_locate(worker->slots, map.base, &worker->observation, num_envs, seat->first_env),
        EXIT_NO_RESOURCES);
    descriptor_close(&seat->segment);
    worker->action_capacity = action.leaf_count;
    worker->actions = allocate(action.leaf_count, sizeof *worker->actions);
    space_free(&action);
}

static void configure(vecenv_worker *worker, vecenv_bytes in)
{
    const vecenv_driver *driver = worker->driver;
    enter_phase(worker, VECENV_PHASE_START);
    vecenv_bytes description = take_value(&in);
    map_slots(worker, description, (uint32_t)take_count(&in));
    driver->configure(driver->self, description, worker->observation.leaves,
                      worker->observation.leaf_count);
    for (uint32_t env = 0; env < worker->env_count && !worker->has_error; env++) {
        vecenv_bytes seed = take_value(&in);
        require(seed.size <= SEED_SIZE, EXIT_CORRUPT);
        memcpy(worker->spare_seeds[env].bytes, seed.data, seed.size);
        worker->spare_seeds[env].size = is_none(seed) ? 0 : (uint8_t)seed.size;
        for (size_t count = take_count(&in); count > 0; count--) {
            const char *name = take_name(&in);
            vecenv_worker_enter(worker, env);
            driver->set_attr(driver->self, env, name, take_value(&in));
        }
    }
}

static command read_command(vecenv_worker *worker, vecenv_bytes in)
{
    command self;
    const uint8_t *head = bytes_take(&in, sizeof self.head);
    self.tasks = bytes_take(&in, worker->env_count);
    require(head && self.tasks && worker->actions, EXIT_CORRUPT);
    memcpy(&self.head, head, sizeof self.head);
    require(self.head.slot < SLOT_COUNT && self.head.action_count <= worker->action_capacity,
            EXIT_CORRUPT);
    self.name = take_name(&in);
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

static bool activate_finished(vecenv_worker *worker, const slot *out)
{
    uint8_t *restrict active = worker->active;
    const uint8_t *terminated = out->terminated;
    const uint8_t *truncated = out->truncated;
    uint8_t any = 0;
    for (size_t env = 0, count = worker->env_count; env < count; env++) {
        active[env] &= (terminated[env] | truncated[env]) != 0;
        any |= active[env];
    }
    return any;
}

static uint32_t next_active(const vecenv_worker *worker, uint32_t from)
{
    const uint8_t *found = memchr(worker->active + from, 1, worker->env_count - from);
    return found ? (uint32_t)(found - worker->active) : worker->env_count;
}

static vecenv_work work_on(const vecenv_worker *worker, const command *order)
{
    const slot *out = &worker->slots[order->head.slot];
    return (vecenv_work){.active = worker->active,
                         .observations = out->observations,
                         .rewards = out->rewards,
                         .terminated = out->terminated,
                         .truncated = out->truncated};
}

/* An autoreset is not `explicit`: the command's arguments are then actions, not seeds. */
static void reset_active(vecenv_worker *worker, const command *order, bool explicit)
{
    vecenv_work work = work_on(worker, order);
    work.arguments = worker->arguments;
    work.options = explicit ? order->options : (vecenv_bytes){0};
    for (uint32_t env = next_active(worker, 0); env < worker->env_count;
         env = next_active(worker, env + 1)) {
        struct spare_seed *spare = &worker->spare_seeds[env];
        if (!explicit || !order->head.has_arguments || is_none(worker->arguments[env])) {
            worker->arguments[env] = (vecenv_bytes){spare->bytes, spare->size};
        }
        spare->size = 0;
        if (order->tasks[env] == TASK_RESET) {
            work.rewards[env] = 0;
            work.terminated[env] = work.truncated[env] = 0;
        }
    }
    enter_phase(worker, VECENV_PHASE_RESET);
    worker->driver->reset(worker->driver->self, &work);
}

static void step_active(vecenv_worker *worker, const command *order)
{
    vecenv_work work = work_on(worker, order);
    work.arguments = order->head.has_arguments ? worker->arguments : NULL;
    work.actions = worker->actions;
    work.action_count = order->head.action_count;
    work.keep_final = order->head.reset_finished;
    enter_phase(worker, VECENV_PHASE_STEP);
    worker->driver->step(worker->driver->self, &work);
    atomic_store_explicit(&worker->port.channel->status.steps, ++worker->steps,
                          memory_order_relaxed);
    if (work.keep_final && !worker->has_error &&
        activate_finished(worker, &worker->slots[order->head.slot]) &&
        reply(worker, REPLY_STEPPED)) {
        reset_active(worker, order, false);
    }
}

static void call_each(vecenv_worker *worker, const command *order, bool is_set)
{
    const vecenv_driver *driver = worker->driver;
    require(order->head.has_arguments, EXIT_CORRUPT);
    worker->phase = VECENV_PHASE_CALL;
    for (uint32_t env = 0; env < worker->env_count; env++) {
        if (order->tasks[env] == TASK_RUN) {
            vecenv_worker_enter(worker, env);
            (is_set ? driver->set_attr : driver->call)(driver->self, env, order->name,
                                                       worker->arguments[env]);
        }
    }
}

static void obey(vecenv_worker *worker, enum message_kind kind, vecenv_bytes body)
{
    if (kind == COMMAND_CONFIGURE) {
        configure(worker, body);
        return;
    }
    command order = read_command(worker, body);
    if (kind == COMMAND_CALL || kind == COMMAND_SET_ATTR) {
        call_each(worker, &order, kind == COMMAND_SET_ATTR);
        return;
    }
    if (activate(worker, order.tasks, TASK_RUN, TASK_RUN)) {
        step_active(worker, &order);
    }
    if (activate(worker, order.tasks, TASK_RESET, TASK_REOPEN)) {
        reset_active(worker, &order, kind == COMMAND_RESET);
    }
}

int vecenv_worker_run(vecenv_worker *worker, const vecenv_driver *driver)
{
    worker->driver = driver;
    enter_phase(worker, VECENV_PHASE_START);
    driver->open(driver->self);
    enter_phase(worker, VECENV_PHASE_IDLE);
    if (port_await_admission(&worker->port)) {
        const stream *in = &worker->port.stream;
        while (reply(worker, REPLY_DONE) && port_receive(&worker->port)) {
            obey(worker, (enum message_kind)in->frame.kind, buffer_bytes(&in->message));
        }
    }
    enter_phase(worker, VECENV_PHASE_CLOSE);
    driver->close(driver->self);
    enter_phase(worker, VECENV_PHASE_IDLE);
    return EXIT_SUCCESS;
}
