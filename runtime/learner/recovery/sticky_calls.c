/* Seeds and set_attr values, which are given again to each replacement, since a checkpoint may not
 * see what they did. */
#include "runtime/learner/pool.h"
#include "runtime/protocol/digest.h"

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
void orders_add(vecenv_pool *pool, uint32_t env, const sticky_call *added, uint64_t checkpoint)
{
    vecenv_buffer *sticky_calls = &pool->histories[env].sticky_calls;
    uint64_t needed = 0;
    sticky_call order;
    for (vecenv_bytes in = buffer_bytes(sticky_calls); sticky_call_take(&in, &order);) {
        if (order.number < checkpoint && strcmp(order.name, added->name) == 0) {
            needed = order.number + 1;
        }
    }
    size_t kept = 0;
    for (vecenv_bytes in = buffer_bytes(sticky_calls), from = in; sticky_call_take(&in, &order);
         from = in) {
        if (order.number + 1 == needed || strcmp(order.name, added->name) != 0) {
            memmove(sticky_calls->data + kept, from.data, from.size - in.size);
            kept += from.size - in.size;
        }
    }
    sticky_calls->size = kept;
    sticky_call_write(sticky_calls, added);
    if (sticky_calls->failed) {
        vecenv_buffer_free(sticky_calls);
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
    sticky_call order;
    vecenv_bytes wanted = buffer_bytes(&history->sticky_calls);
    for (vecenv_bytes in = wanted; sticky_call_take(&in, &order);) {
        count += order.number >= first;
        wanted = order.number >= first ? wanted : in;
    }
    write_header(out, VECENV_LIST, count);
    buffer_append(out, wanted.data, wanted.size);
}
