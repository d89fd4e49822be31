#include "runtime/learner/delivery.h"

#include <stdlib.h>

#include "runtime/cuda/buffer_pool.h"

enum { DEFAULT_BUFFERS = 4, MAX_BUFFERS = 1 << 16 };

typedef struct delivery {
    int32_t device;
    vecenv_device_pool *device_pool;
    bool are_slots_pinned;
    void *staging_memory;
    slot staging;
    /* The batch that may still be reading the staging area. If that has been filled again since,
     * its event is a later one on the same stream, which serves as well. */
    const vecenv_batch *staging_reader;
    const void *sources[]; /* one for each leaf */
} delivery;

static vecenv_status report(vecenv_pool *pool, vecenv_status status)
{
    return status == VECENV_OK ? status : fail(&pool->context, status, "%s", vecenv_device_error());
}

static vecenv_status check_open(const vecenv_pool *pool)
{
    if (!is_owner(&pool->context)) {
        return gpu_fail(VECENV_E_CLOSED, "a forked child cannot use the pool");
    }
    if (pool->context.broken) {
        return gpu_fail(pool->context.broken, "%s", pool->context.broken_message);
    }
    return slots_memory(pool->slots).base ? VECENV_OK
                                          : gpu_fail(VECENV_E_INVALID, "the pool is not open");
}

static vecenv_status reserve_staging(const vecenv_pool *pool, delivery *self)
{
    size_t size = slot_size(slots_observation(pool->slots), pool->context.config.num_envs);
    if (pool->context.config.memory_check && size > vecenv_memory_left()) {
        text amount = {0};
        say_bytes(&amount, (double)size);
        return gpu_fail(VECENV_E_MEMORY_BUDGET,
                        "delivery needs %s of pinned memory, which is more than is left. Use fewer "
                        "envs or smaller observations.",
                        amount.data);
    }
    vecenv_status status = vecenv_pinned_new(self->device, size, &self->staging_memory);
    if (status == VECENV_OK &&
        !slots_locate(&self->staging, 1, self->staging_memory, slots_observation(pool->slots),
                      pool->context.config.num_envs, 0)) {
        return gpu_fail(VECENV_E_NO_MEMORY, "the learner ran out of memory");
    }
    return status;
}

/* Some platforms cannot pin memory that CUDA did not allocate. There, every batch is staged. */
static vecenv_status pin_slots(const vecenv_pool *pool, delivery *self)
{
    gpu_scope scope;
    self->are_slots_pinned = gpu_enter(&scope, self->device) &&
                             GPU_TRY(&scope, cudaHostRegister, slots_memory(pool->slots).base,
                                     slots_memory(pool->slots).size, 0);
    return gpu_leave(&scope);
}

static vecenv_status use_device(vecenv_pool *pool, const vecenv_device_config *given)
{
    vecenv_device_config config;
    if (!given || !copy_sized(&config, sizeof config, sizeof config, given)) {
        return gpu_fail(VECENV_E_INVALID, "the device config is not one that libvecenv %s knows",
                        VECENV_VERSION);
    }
    if (config.buffers > MAX_BUFFERS) {
        return gpu_fail(VECENV_E_INVALID, "there can be 65,536 device buffers at most");
    }
    if (pool->delivery) {
        return gpu_fail(VECENV_E_INVALID, "the pool already uses cuda:%d", pool->delivery->device);
    }
    vecenv_status status = vecenv_gpu_start(&config.index, NULL);
    if (status != VECENV_OK) {
        return status;
    }
    const space *observation = slots_observation(pool->slots);
    delivery *self = calloc(1, sizeof *self + observation->leaf_count * sizeof(void *));
    if (!self) {
        return gpu_fail(VECENV_E_NO_MEMORY, "the learner ran out of memory");
    }
    pool->delivery = self;
    self->device = config.index;
    status = vecenv_device_pool_open(
        self->device, observation->leaves, observation->leaf_count, pool->context.config.num_envs,
        config.buffers ? config.buffers : DEFAULT_BUFFERS, &self->device_pool);
    status = status == VECENV_OK ? reserve_staging(pool, self) : status;
    status = status == VECENV_OK ? pin_slots(pool, self) : status;
    if (status != VECENV_OK) {
        delivery_close(pool);
    }
    return status;
}

vecenv_status vecenv_use_device(vecenv_pool *pool, const vecenv_device_config *config)
{
    vecenv_status status = check_open(pool);
    return report(pool, status == VECENV_OK ? use_device(pool, config) : status);
}

void delivery_close(vecenv_pool *pool)
{
    delivery *self = pool->delivery;
    if (!self) {
        return;
    }
    pool->delivery = NULL;
    /* First, because it waits for the copies. */
    vecenv_device_pool_close(self->device_pool);
    gpu_scope scope = {0};
    if (self->are_slots_pinned && cuda_if_ours() && gpu_enter(&scope, self->device)) {
        GPU_TRY(&scope, cudaHostUnregister, slots_memory(pool->slots).base);
    }
    gpu_leave(&scope);
    vecenv_pinned_free(self->device, self->staging_memory);
    slots_free(&self->staging, 1);
    free(self);
}

static vecenv_status await_staging(delivery *self)
{
    vecenv_status status =
        self->staging_reader ? batch_await_copy(self->staging_reader) : VECENV_OK;
    self->staging_reader = status == VECENV_OK ? NULL : self->staging_reader;
    return status;
}

/* A recv's rows are scattered, and a copy for each would cost more than gathering them. A native
 * env's booleans may be any byte, where a tensor's must be 0 or 1. */
static bool is_staged(const vecenv_pool *pool, size_t leaf)
{
    return pool->shown.env_ids || !pool->delivery->are_slots_pinned ||
           slots_observation(pool->slots)->leaves[leaf].dtype == VECENV_BOOL;
}

static const void *stage(const vecenv_pool *pool, size_t leaf)
{
    const vecenv_leaf *own = &slots_observation(pool->slots)->leaves[leaf];
    size_t size = own->row_size * pool->shown.count;
    uint8_t *column = pool->delivery->staging.observations[leaf];
    if (pool->shown.env_ids) {
        vecenv_gather(pool, leaf, column);
    } else {
        memcpy(column, pool->shown.observations[leaf], size);
    }
    for (size_t i = 0; own->dtype == VECENV_BOOL && i < size; i++) {
        column[i] = column[i] != 0;
    }
    return column;
}

static vecenv_status deliver(vecenv_pool *pool, vecenv_batch **batch)
{
    delivery *self = pool->delivery;
    if (!self) {
        return gpu_fail(VECENV_E_INVALID, "the pool has no device; call vecenv_use_device first");
    }
    if (!pool->shown.rewards) {
        return gpu_fail(VECENV_E_NO_REQUEST, "the last result is not of a reset, a step or a recv");
    }
    bool reads_staging = false;
    bool reads_slot = false;
    for (size_t leaf = 0; leaf < slots_observation(pool->slots)->leaf_count; leaf++) {
        bool staged = is_staged(pool, leaf);
        if (staged && await_staging(self) != VECENV_OK) {
            return VECENV_E_DEVICE;
        }
        self->sources[leaf] = staged ? stage(pool, leaf) : pool->shown.observations[leaf];
        reads_staging |= staged;
        reads_slot |= !staged;
    }
    vecenv_status status =
        vecenv_device_pool_send(self->device_pool, self->sources, pool->shown.count, batch);
    if (*batch && reads_staging) {
        self->staging_reader = *batch;
    }
    if (*batch && reads_slot) {
        slots_set_reader(pool->slots, slots_last_good(pool->slots, 0), *batch);
    }
    return status;
}

vecenv_status vecenv_deliver(vecenv_pool *pool, vecenv_batch **batch)
{
    *batch = NULL;
    vecenv_status status = check_open(pool);
    return report(pool, status == VECENV_OK ? deliver(pool, batch) : status);
}

vecenv_device_pool *vecenv_device_pool_of(const vecenv_pool *pool)
{
    return pool->delivery ? pool->delivery->device_pool : NULL;
}
