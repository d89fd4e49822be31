/* What outlives an env's checkpoints: its seeds, and the calls and set_attrs that it was given,
 * whose effects a checkpoint may not see. */
#include "runtime/digest.h"
#include "runtime/pool.h"

/* For each env. The last value of an attribute is kept whatever its size. */
enum { MOST_OF_A_NAME = 64, MOST_CALLS = 1024, REPEAT_BYTES = 1 << 20, CALL_BYTES = 16 << 20 };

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

void orders_add(vecenv_pool *pool, uint32_t env, const standing_order *order)
{
    vecenv_buffer *orders = &pool->histories[env].orders;
    order_write(orders, order);
    if (orders->failed) {
        vecenv_buffer_free(orders);
        pool_out_of_memory(pool);
    }
}

typedef struct listed_order {
    standing_order order;
    vecenv_bytes encoded;
} listed_order;

typedef struct name_tally {
    const standing_order *newest;
    uint32_t kept;
    uint32_t calls_after; /* the oldest that was kept */
} name_tally;

/* Goes through an env's orders from the newest to the oldest. */
typedef struct sieve {
    vecenv_buffer names;
    uint32_t calls;
    size_t call_bytes;
    size_t repeat_bytes;
} sieve;

static name_tally *tally_of(sieve *self, const standing_order *order)
{
    name_tally *names = (name_tally *)self->names.data;
    for (size_t i = 0; i < self->names.size / sizeof *names; i++) {
        if (names[i].newest->kind == order->kind &&
            strcmp(names[i].newest->name, order->name) == 0) {
            return &names[i];
        }
    }
    name_tally *added = (name_tally *)buffer_extend(&self->names, sizeof *added);
    if (added) {
        *added = (name_tally){.newest = order};
    }
    return added;
}

static bool passes(sieve *self, const standing_order *order)
{
    bool is_call = order->kind == COMMAND_CALL;
    size_t size = order->value.size;
    if (is_call && (self->calls >= MOST_CALLS || self->call_bytes + size > CALL_BYTES)) {
        return false;
    }
    name_tally *name = tally_of(self, order);
    if (!name) {
        return true;
    }
    if (name->kept > 0) {
        /* An older value matters only to a call that came before the newer one. */
        bool is_superseded = !is_call && name->calls_after == self->calls;
        if (is_superseded || name->kept >= MOST_OF_A_NAME ||
            self->repeat_bytes + size > REPEAT_BYTES) {
            return false;
        }
        self->repeat_bytes += size;
    }
    name->kept++;
    name->calls_after = self->calls;
    self->calls += is_call;
    self->call_bytes += is_call ? size : 0;
    return true;
}

void orders_tidy(vecenv_pool *pool, uint32_t env, bool no_calls)
{
    vecenv_buffer *orders = &pool->histories[env].orders;
    vecenv_buffer list = {0};
    listed_order next;
    for (vecenv_bytes in = buffer_bytes(orders), from = in; order_take(&in, &next.order);
         from = in) {
        next.encoded = (vecenv_bytes){from.data, from.size - in.size};
        buffer_append(&list, &next, sizeof next);
    }
    listed_order *all = (listed_order *)list.data;
    size_t count = list.failed ? 0 : list.size / sizeof *all;
    sieve bounds = {.calls = no_calls ? MOST_CALLS : 0};
    for (size_t i = count; i-- > 0;) {
        all[i].encoded.size = passes(&bounds, &all[i].order) ? all[i].encoded.size : 0;
    }
    vecenv_buffer kept = {.failed = list.failed};
    for (size_t i = 0; i < count; i++) {
        buffer_append(&kept, all[i].encoded.data, all[i].encoded.size);
    }
    vecenv_buffer_free(kept.failed ? &kept : orders);
    *orders = orders->data ? *orders : kept;
    vecenv_buffer_free(&bounds.names);
    vecenv_buffer_free(&list);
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
                      vecenv_buffer *out)
{
    const env_history *history = &pool->histories[env];
    write_header(out, VECENV_LIST, ENV_FIELDS);
    write_seed(out, pool->is_native, mix(pool->entropy, env) >> 1);
    /* 31 bits, since many envs hand their seed to a generator that takes no more. */
    write_seed(out, link->generation > 0,
               mix(mix(history->seed_basis, env), link->generation) >> 33);
    write_boolean(out, history->is_lost);
    write_boolean(out, history->strikes >= STRIKES_TO_DISTRUST);
    size_t count = 0;
    standing_order order;
    for (vecenv_bytes in = buffer_bytes(&history->orders); order_take(&in, &order);) {
        count++;
    }
    write_header(out, VECENV_LIST, count);
    buffer_append(out, history->orders.data, history->orders.size);
}
