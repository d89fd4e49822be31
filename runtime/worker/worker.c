/* A worker's setup, its reply, and the services that a driver calls. */
#include "runtime/worker/worker.h"

#include <stdio.h>
#include <stdlib.h>

void *worker_allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    require(memory != NULL, EXIT_NO_RESOURCES);
    return memory;
}

/* In a process of its own it is never freed: the heartbeat reads it until the end. */
static vecenv_worker *new_worker(uint32_t env_count)
{
    vecenv_worker *worker = worker_allocate(0, sizeof *worker);
    worker->env_count = env_count;
    worker->open_part = NO_PART;
    worker->active = worker_allocate(round_up(env_count, sizeof(uint64_t)), sizeof *worker->active);
    worker->resets = worker_allocate(env_count, sizeof *worker->resets);
    worker->arguments = worker_allocate(env_count, sizeof *worker->arguments);
    worker->reset_options = worker_allocate(env_count, sizeof *worker->reset_options);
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

vecenv_worker *vecenv_worker_in_learner(const vecenv_worker_spec *spec)
{
    vecenv_worker *worker = new_worker(spec->env_count);
    if (!port_attach_in_learner(&worker->port, spec)) {
        vecenv_worker_free(worker);
        return NULL;
    }
    return worker;
}

void vecenv_worker_free(vecenv_worker *worker)
{
    void *arrays[] = {worker->active,        worker->resets,        worker->arguments,
                      worker->reset_options, worker->pending_seeds, worker->encoded_seeds,
                      worker->actions,       worker->units,         worker->digests,
                      worker->copied_rows};
    for (size_t i = 0; i < sizeof arrays / sizeof arrays[0]; i++) {
        free(arrays[i]);
    }
    vecenv_buffer_free(&worker->reply);
    vecenv_buffer_free(&worker->step_records);
    vecenv_buffer_free(&worker->draws);
    generators_free(&worker->generators);
    slots_free(worker->slots, MAX_SLOTS);
    space_free(&worker->observation);
    port_detach(&worker->port);
    free(worker);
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

uint64_t vecenv_worker_command_number(const vecenv_worker *worker)
{
    return worker->received;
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

void worker_drop_open_part(vecenv_worker *worker)
{
    if (worker->open_part != NO_PART) {
        worker->reply.size = (size_t)worker->open_part;
        worker->reply.failed = false;
        worker->open_part = NO_PART;
    }
}

vecenv_buffer *vecenv_worker_begin(vecenv_worker *worker, uint32_t env, vecenv_part part)
{
    worker_drop_open_part(worker);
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
    worker_drop_open_part(worker);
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

void worker_begin_guard(vecenv_worker *worker, bool is_live)
{
    worker_port *port = &worker->port;
    if (!worker->guard.page && !worker->guard.error && port->header && !port->is_in_learner &&
        (is_live || port->spec.restarts > 0)) {
        port_share_with_forks(port, true);
        guard_begin(&worker->guard, &worker->inherited, port->channel, port->stack_file, is_live);
        port_share_with_forks(port, false);
    }
}

void worker_flush_files(const vecenv_worker *worker)
{
    fflush(NULL);
    if (worker->driver->flush_files) {
        worker->driver->flush_files(worker->driver->self);
    }
}

void worker_run_factories(vecenv_worker *worker, uint32_t entropy)
{
    worker_enter_phase(worker, VECENV_PHASE_START);
    worker_begin_guard(worker, false);
    worker->driver->open(worker->driver->self, entropy);
    worker->is_built = true;
}

void worker_build(vecenv_worker *worker, uint32_t entropy, vecenv_bytes description)
{
    if (!worker->is_built) {
        worker_run_factories(worker, entropy);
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
    worker->undrawn = generators_digest(&worker->generators);
}
