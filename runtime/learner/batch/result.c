/* Turns the links' records and the slot into the result that the caller sees. */
#include "runtime/learner/pool.h"

static void clear_parts(vecenv_pool *pool, size_t next_rows)
{
    for (size_t part = 0; part < VECENV_PART_COUNT; part++) {
        if (pool->parts_used & 1U << part) {
            memset(pool->parts[part], 0, pool->part_rows * sizeof(vecenv_bytes));
        }
    }
    pool->parts_used = 0;
    pool->part_rows = next_rows;
}

void result_clear(vecenv_pool *pool)
{
    pool->result = (vecenv_result){.count = pool->config.num_envs};
}

void result_drop_faults(vecenv_pool *pool)
{
    for (uint32_t env = 0; pool->faults_to_tell > 0; env++) {
        pool->faults_to_tell -= pool->histories[env].told_fault != 0;
        pool->histories[env].told_fault = 0;
    }
}

static void place(vecenv_pool *pool, size_t row, const record *part)
{
    vecenv_bytes *cell = &pool->parts[part->part][row];
    *cell = cell->size ? *cell : part->value;
    pool->parts_used |= 1U << part->part;
}

static const vecenv_bytes *part_if_used(const vecenv_pool *pool, vecenv_part part)
{
    return pool->parts_used & 1U << part ? pool->parts[part] : NULL;
}

static void show_parts(vecenv_pool *pool)
{
    vecenv_result *result = &pool->result;
    result->infos = part_if_used(pool, VECENV_PART_INFO);
    result->final_observations = part_if_used(pool, VECENV_PART_FINAL_OBSERVATION);
    result->final_infos = part_if_used(pool, VECENV_PART_FINAL_INFO);
    result->values = part_if_used(pool, VECENV_PART_VALUE);
    result->errors = part_if_used(pool, VECENV_PART_ERROR);
}

vecenv_status result_collect(vecenv_pool *pool)
{
    clear_parts(pool, pool->config.num_envs);
    for (uint32_t i = 0; i < pool->config.num_workers; i++) {
        const worker_link *link = &pool->links[i];
        vecenv_bytes in = buffer_bytes(&link->records);
        for (record next; record_take(&in, &next);) {
            place(pool, link->first_env + next.env, &next);
        }
    }
    show_parts(pool);
    const vecenv_result *result = &pool->result;
    for (uint32_t env = 0; result->errors && env < pool->config.num_envs; env++) {
        if (result->errors[env].size > 0) {
            text summary = {0};
            say_error(&summary, result->errors[env]);
            return pool_fail(pool, VECENV_E_ENV, "env %u raised %s", env, summary.data);
        }
    }
    return VECENV_OK;
}

void result_keep_objects(vecenv_pool *pool, uint32_t env, vecenv_bytes objects)
{
    vecenv_buffer *kept = &pool->histories[env].objects;
    buffer_clear(kept);
    buffer_append(kept, objects.data, objects.size);
    if (kept->failed) {
        pool_out_of_memory(pool);
    }
}

static uint32_t env_of_row(const vecenv_result *result, size_t row)
{
    return result->env_ids ? result->env_ids[row] : (uint32_t)row;
}

/* Envs that reported nothing keep the objects of their last good observation. */
static void show_objects(vecenv_pool *pool)
{
    vecenv_bytes *objects = pool->parts[VECENV_PART_OBJECTS];
    for (size_t row = 0; row < pool->result.count; row++) {
        uint32_t env = env_of_row(&pool->result, row);
        if (objects[row].size > 0) {
            result_keep_objects(pool, env, objects[row]);
        }
        objects[row] = buffer_bytes(&pool->histories[env].objects);
    }
    pool->parts_used |= 1U << VECENV_PART_OBJECTS;
    pool->result.objects = objects;
}

static void show_faults(vecenv_pool *pool)
{
    uint32_t before = pool->faults_to_tell;
    for (size_t row = 0; before > 0 && row < pool->result.count; row++) {
        env_history *history = &pool->histories[env_of_row(&pool->result, row)];
        pool->fault_ids[row] = history->told_fault;
        pool->faults_to_tell -= history->told_fault != 0;
        history->told_fault = 0;
    }
    pool->result.fault_ids = pool->faults_to_tell < before ? pool->fault_ids : NULL;
}

static void show_batch(vecenv_pool *pool, const slot *rows)
{
    pool->result.rewards = rows->rewards;
    pool->result.terminated = rows->terminated;
    pool->result.truncated = rows->truncated;
    show_faults(pool);
    if (pool->observation.object_count > 0) {
        show_objects(pool);
    }
}

void result_commit_batch(vecenv_pool *pool)
{
    uint32_t written = pool->links[0].slot;
    memset(pool->good_slots, (int)written, pool->config.num_envs);
    pool->result.observations = (const void *const *)pool->slots[written].observations;
    show_batch(pool, &pool->slots[written]);
}

void result_of_rows(vecenv_pool *pool, const uint32_t *envs, size_t count)
{
    flow *self = &pool->flow;
    pool->result = (vecenv_result){.env_ids = envs, .count = count};
    clear_parts(pool, count);
    for (size_t row = 0; self->has_records && row < count; row++) {
        vecenv_bytes in = buffer_bytes(&pool->histories[envs[row]].records);
        for (record next; record_take(&in, &next);) {
            place(pool, row, &next);
        }
    }
    show_parts(pool);
    size_t leaves = pool->observation.leaf_count;
    slots_gather(pool, leaves, envs, count, self->rows.rewards);
    slots_gather(pool, leaves + 1, envs, count, self->rows.terminated);
    slots_gather(pool, leaves + 2, envs, count, self->rows.truncated);
    show_batch(pool, &self->rows);
}
