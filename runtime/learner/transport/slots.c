/* Which slot holds each env's last good row, and which may be written. At least two are always free
 * of loans. */
#include "runtime/learner/pool.h"

static slot_column column_of(const vecenv_pool *pool, uint32_t slot_index, size_t column)
{
    return column_in(&pool->slots[slot_index], &pool->observation, column);
}

static void copy_row(const vecenv_pool *pool, uint32_t env, uint32_t to_slot, size_t columns)
{
    for (size_t column = 0; column < columns; column++) {
        slot_column to = column_of(pool, to_slot, column);
        slots_gather(pool, column, &env, 1, to.base + env * to.row_size);
    }
}

void slots_copy_observation(const vecenv_pool *pool, uint32_t env, uint32_t to_slot)
{
    copy_row(pool, env, to_slot, pool->observation.leaf_count);
}

void slots_gather(const vecenv_pool *pool, size_t column, const uint32_t *envs, size_t count,
                  void *out)
{
    for (size_t row = 0, run; row < count; row += run) {
        uint32_t first = envs[row];
        const uint8_t *homes = pool->good_slots + first;
        for (run = 1;
             row + run < count && envs[row + run] == first + run && homes[run] == *homes;) {
            run++;
        }
        slot_column from = column_of(pool, *homes, column);
        memcpy((uint8_t *)out + row * from.row_size, from.base + first * from.row_size,
               run * from.row_size);
    }
}

/* `selected` is NULL for all of these envs. */
static bool holds_any(const vecenv_pool *pool, uint32_t slot_index, uint32_t first, uint32_t end,
                      const uint8_t *selected)
{
    if (!selected) {
        return memchr(pool->good_slots + first, (int)slot_index, end - first) != NULL;
    }
    uint8_t any = 0;
    for (size_t env = first; env < end; env++) {
        any |= selected[env] & (pool->good_slots[env] == (uint8_t)slot_index);
    }
    return any;
}

/* The lowest that will do, so that the usual loop keeps to two slots, which stay in the cache. */
static uint32_t claim(vecenv_pool *pool, uint32_t first, uint32_t end, const uint8_t *selected)
{
    uint32_t unlent[MAX_SLOTS] = {0};
    size_t count = 0;
    for (uint32_t index = 0; index < pool->slot_count; index++) {
        if (loan_is_out(pool->lender.loans[index])) {
            continue;
        }
        if (!holds_any(pool, index, first, end, selected)) {
            delivery_vacate(pool, index);
            return index;
        }
        unlent[count++] = index;
    }
    delivery_vacate(pool, unlent[0]);
    delivery_vacate(pool, unlent[1]);
    for (uint32_t env = first; env < end; env++) {
        if (pool->good_slots[env] == unlent[0] && (!selected || selected[env])) {
            copy_row(pool, env, unlent[1], pool->observation.leaf_count + OUTCOME_COLUMNS);
            pool->good_slots[env] = (uint8_t)unlent[1];
        }
    }
    return unlent[0];
}

uint32_t slots_claim_for_all(vecenv_pool *pool)
{
    return claim(pool, 0, pool->config.num_envs, NULL);
}

uint32_t slots_claim_for_link(vecenv_pool *pool, const worker_link *link)
{
    return claim(pool, link->first_env, link_end(link), pool->selected);
}
