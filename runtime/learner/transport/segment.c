#include "runtime/learner/transport/segment.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

#include "runtime/os/address_space.h"
#include "runtime/os/cores.h"

struct pool_segment {
    pool_context *context;
    int descriptor;
    mapping control;
};

pool_segment *pool_segment_new(pool_context *context)
{
    pool_segment *self = calloc(1, sizeof *self);
    if (!self) {
        break_out_of_memory(context);
        return NULL;
    }
    *self = (pool_segment){.context = context, .descriptor = segment_create(SEGMENT_LABEL)};
    if (self->descriptor < 0) {
        break_pool(context, fail(context, VECENV_E_SYSTEM,
                                 "could not create the pool's descriptors: %s", strerror(errno)));
        free(self);
        return NULL;
    }
    return self;
}

void pool_segment_release(pool_segment *self)
{
    /* A forked child never had the mapping, and may have its own at that address by now. */
    if (is_owner(self->context)) {
        segment_unmap(&self->control);
    }
    self->control = (mapping){0};
    descriptor_close(&self->descriptor);
}

void pool_segment_free(pool_segment *self)
{
    if (self) {
        pool_segment_release(self);
    }
    free(self);
}

bool has_room_for(size_t size)
{
    enum { SURE_TO_FIT = 8 << 20 };
    if (size < SURE_TO_FIT) {
        return true;
    }
    memory_scope scope;
    memory_scope_find(&scope, "");
    memory_facts room = memory_headroom(&scope);
    return room.total == 0 || size <= room.left;
}

static vecenv_status reserve(pool_segment *self, size_t offset, size_t size, mapping *map)
{
    pool_context *context = self->context;
    bool fits = !context->config.memory_check || has_room_for(size);
    int error = fits ? segment_reserve(self->descriptor, offset, size) : ENOMEM;
    error = error ? error : segment_map(self->descriptor, offset, size, map);
    if (!error) {
        return VECENV_OK;
    }
    segment_release(self->descriptor, offset, size);
    if (error != ENOMEM && error != ENOSPC && error != EFBIG) {
        return fail(context, VECENV_E_SYSTEM, "could not map shared memory: %s", strerror(error));
    }
    text cap = {0};
    if (size > address_space_left()) {
        say_address_space_cap(&cap);
    }
    return fail(context, VECENV_E_MEMORY_BUDGET,
                "%u envs need %.1f MiB of shared memory, which could not be reserved: %s. "
                "Use fewer envs or smaller observations.%s",
                context->config.num_envs, (double)(offset + size) / (1 << 20), strerror(error),
                cap.data);
}

vecenv_status pool_segment_make_channels(pool_segment *self, const char *env_name)
{
    const pool_context *context = self->context;
    const vecenv_config *config = &context->config;
    vecenv_status status =
        reserve(self, 0, channel_offset(config->num_workers, config->num_workers), &self->control);
    if (status != VECENV_OK) {
        return status;
    }
    /* The learner, the gateway and a server's workers. */
    enum { BUSY_REMOTE_PROCESSES = 3 };
    segment_header *header = pool_segment_header(self);
    cores available = cores_find("");
    snprintf(header->release, sizeof header->release, VECENV_VERSION);
    snprintf(header->env, sizeof header->env, "%s", env_name ? env_name : "");
    header->role = context->is_remote ? ROLE_CLIENT : ROLE_LOCAL;
    header->cores = cores_usable(available);
    header->batch_size = config->batch_size ? config->batch_size : config->num_envs;
    header->num_envs = config->num_envs;
    header->num_workers = config->num_workers;
    header->learner = context->owner;
    header->spin = cores_spin_style(available, context->is_remote ? BUSY_REMOTE_PROCESSES
                                                                  : config->num_workers + 1);
    return VECENV_OK;
}

vecenv_status pool_segment_make_slots(pool_segment *self, size_t size, mapping *map)
{
    return reserve(self, self->control.size, size, map);
}

segment_header *pool_segment_header(const pool_segment *self)
{
    return (segment_header *)self->control.base;
}

mapping pool_segment_control(const pool_segment *self)
{
    return self->control;
}

shared_channel *pool_segment_channel(const pool_segment *self, uint32_t worker)
{
    return channel_at(self->control, worker, self->context->config.num_workers);
}

int pool_segment_descriptor(const pool_segment *self)
{
    return self->descriptor;
}

int pool_segment_take_descriptor(pool_segment *self)
{
    int descriptor = self->descriptor;
    self->descriptor = -1;
    return descriptor;
}
