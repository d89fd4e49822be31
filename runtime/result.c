/* Turns the links' records and the slot into the result that the caller sees. */
#include "runtime/pool.h"

static void clear_parts(vecenv_pool *pool)
{
    for (size_t part = 0; part < VECENV_PART_COUNT; part++) {
        if (pool->parts_used & 1U << part) {
            memset(pool->parts[part], 0, pool->config.num_envs * sizeof(vecenv_bytes));
        }
    }
    pool->parts_used = 0;
}

void result_clear(vecenv_pool *pool)
{
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        buffer_clear(&pool->links[i].records);
    }
    if (pool->has_fault_ids) {
        memset(pool->fault_ids, 0, pool->config.num_envs * sizeof *pool->fault_ids);
        pool->has_fault_ids = false;
    }
    pool->result = (vecenv_result){0};
}

static const vecenv_bytes *part_if_used(const vecenv_pool *pool, vecenv_part part)
{
    return pool->parts_used & 1U << part ? pool->parts[part] : NULL;
}

vecenv_status result_collect(vecenv_pool *pool)
{
    clear_parts(pool);
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        const worker_link *link = &pool->links[i];
        vecenv_bytes in = buffer_bytes(&link->records);
        for (record next; record_take(&in, &next);) {
            vecenv_bytes *place = &pool->parts[next.part][link->first_env + next.env];
            *place = place->size ? *place : next.value;
            pool->parts_used |= 1U << next.part;
        }
    }
    vecenv_result *result = &pool->result;
    result->infos = part_if_used(pool, VECENV_PART_INFO);
    result->final_observations = part_if_used(pool, VECENV_PART_FINAL_OBSERVATION);
    result->final_infos = part_if_used(pool, VECENV_PART_FINAL_INFO);
    result->values = part_if_used(pool, VECENV_PART_VALUE);
    result->errors = part_if_used(pool, VECENV_PART_ERROR);
    for (uint32_t env = 0; result->errors && env < pool->config.num_envs; env++) {
        if (result->errors[env].size > 0) {
            text summary = {0};
            say_error(&summary, result->errors[env]);
            return pool_fail(pool, VECENV_E_ENV, "env %u raised %s", env, summary.data);
        }
    }
    return VECENV_OK;
}

/* Envs that reported nothing keep the objects of their last good observation. */
static void commit_objects(vecenv_pool *pool)
{
    vecenv_bytes *objects = pool->parts[VECENV_PART_OBJECTS];
    for (uint32_t env = 0; env < pool->config.num_envs; env++) {
        vecenv_buffer *kept = &pool->histories[env].objects;
        if (objects[env].size > 0) {
            buffer_clear(kept);
            buffer_append(kept, objects[env].data, objects[env].size);
        }
        if (kept->failed) {
            pool_out_of_memory(pool);
        }
        objects[env] = buffer_bytes(kept);
    }
    pool->parts_used |= 1U << VECENV_PART_OBJECTS;
    pool->result.objects = objects;
}

void result_commit_batch(vecenv_pool *pool)
{
    pool->good_slot = target_slot(pool);
    const slot *good = &pool->slots[pool->good_slot];
    vecenv_result *result = &pool->result;
    result->observations = (const void *const *)good->observations;
    result->rewards = good->rewards;
    result->terminated = good->terminated;
    result->truncated = good->truncated;
    result->fault_ids = pool->has_fault_ids ? pool->fault_ids : NULL;
    if (pool->observation.object_count > 0) {
        commit_objects(pool);
    }
}
