/* Seeds and set_attr values, which are given again to each replacement, since a checkpoint may not
 * see what they did. */
#include "runtime/digest.h"
#include "runtime/pool.h"

/* Fresh seeds follow from the caller's, so a seeded run with the same faults repeats itself. */
void orders_note_seed(vecenv_pool *pool, uint32_t env, vecenv_bytes seed)
{
    if (!is_none(seed)) {
        uint64_t basis = 0;
        for (size_t i = 0; i < seed.size; i++) {
            basis = mix(basis, seed.data[i]);
        }
        pool->histories[env].seed_basis = basis;
    }
}

/* Of an attribute's older values, a replay can need only the last before its checkpoint. */
void orders_add(vecenv_pool *pool, uint32_t env, const standing_order *added, uint64_t checkpoint)
{
    vecenv_buffer *orders = &pool->histories[env].orders;
    uint64_t needed = 0;
    standing_order order;
    for (vecenv_bytes in = buffer_bytes(orders); order_take(&in, &order);) {
        if (order.number < checkpoint && strcmp(order.name, added->name) == 0) {
            needed = order.number + 1;
        }
    }
    size_t kept = 0;
    for (vecenv_bytes in = buffer_bytes(orders), from = in; order_take(&in, &order); from = in) {
        if (order.number + 1 == needed || strcmp(order.name, added->name) != 0) {
            memmove(orders->data + kept, from.data, from.size - in.size);
            kept += from.size - in.size;
        }
    }
    orders->size = kept;
    order_write(orders, added);
    if (orders->failed) {
        vecenv_buffer_free(orders);
        pool_out_of_memory(pool);
    }
}

static void write_seed(vecenv_buffer *out, bool is_given, uint64_t seed)
{
    if (is_given) {
        write_integer(out, (int64_t)seed);
    } else {
        write_none(out);
    }
}

void orders_write_env(const vecenv_pool *pool, const worker_link *link, uint32_t env,
                      uint64_t first, vecenv_buffer *out)
{
    const env_history *history = &pool->histories[env];
    write_header(out, VECENV_LIST, ENV_FIELDS);
    write_seed(out, pool->is_native, mix(pool->entropy, env) >> 1);
    /* 31 bits, since many envs hand their seed to a generator that takes no more. */
    write_seed(out, link->generation > 0,
               mix(mix(history->seed_basis, env), link->generation) >> 33);
    write_boolean(out, history->is_lost);
    write_boolean(out, history->trust >= WRAPPERS_ONLY && history->is_lost);
    size_t count = 0;
    standing_order order;
    vecenv_bytes wanted = buffer_bytes(&history->orders);
    for (vecenv_bytes in = wanted; order_take(&in, &order);) {
        count += order.number >= first;
        wanted = order.number >= first ? wanted : in;
    }
    write_header(out, VECENV_LIST, count);
    buffer_append(out, wanted.data, wanted.size);
}
