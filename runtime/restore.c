/* What a replacement is given: the attributes that were set, and seeds of its own. */
#include "runtime/pool.h"

static uint64_t mix(uint64_t state, uint64_t input)
{
    uint64_t mixed = (state ^ input) * 0x9e3779b97f4a7c15U + 1;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93U;
    return mixed ^ mixed >> 32;
}

/* Spare seeds follow from the caller's, so a seeded run with the same faults repeats itself. */
void restore_note_seeds(vecenv_pool *pool, const vecenv_request *request)
{
    for (uint32_t env = 0; request->argument_count > 0 && env < pool->config.num_envs; env++) {
        vecenv_bytes seed = request->arguments[request->argument_count > 1 ? env : 0];
        vecenv_bytes in = seed;
        vecenv_value token;
        if (pool->selected[env] && vecenv_read(&in, &token) && token.type != VECENV_NONE) {
            uint64_t basis = 0;
            for (size_t i = 0; i < seed.size; i++) {
                basis = mix(basis, seed.data[i]);
            }
            pool->histories[env].seed_basis = basis;
        }
    }
}

static void save_attribute(vecenv_pool *pool, uint32_t env, const char *name, vecenv_bytes value)
{
    vecenv_buffer *saved = &pool->histories[env].attributes;
    for (vecenv_bytes in = buffer_bytes(saved); in.size > 0;) {
        size_t start = saved->size - in.size;
        bool is_older = strcmp(read_name(&in), name) == 0;
        vecenv_bytes older;
        vecenv_take(&in, &older);
        if (is_older) {
            memmove(saved->data + start, in.data, in.size);
            saved->size = start + in.size;
            break;
        }
    }
    write_name(saved, name);
    write_encoded(saved, value);
    if (saved->failed) {
        vecenv_buffer_free(saved);
        pool_out_of_memory(pool);
    }
}

void restore_note_attributes(vecenv_pool *pool, const worker_link *link, vecenv_buffer *command,
                             vecenv_bytes records)
{
    uint8_t *tasks = command->data + sizeof(command_head);
    vecenv_bytes in = records;
    for (record next; record_take(&in, &next);) {
        if (next.part == VECENV_PART_ERROR) {
            tasks[next.env] = TASK_SKIP;
        }
    }
    vecenv_bytes value;
    size_t values_start = sizeof(command_head) + link->env_count;
    in = (vecenv_bytes){command->data + values_start, command->size - values_start};
    const char *name = read_name(&in);
    vecenv_take(&in, &value);
    for (uint32_t i = 0; i < link->env_count && vecenv_take(&in, &value); i++) {
        if (tasks[i] == TASK_RUN) {
            save_attribute(pool, link->first_env + i, name, value);
        }
    }
}

static int64_t count_attributes(vecenv_bytes in)
{
    int64_t values = 0;
    for (vecenv_bytes value; vecenv_take(&in, &value);) {
        values++;
    }
    return values / 2;
}

void restore_write(const vecenv_pool *pool, const worker_link *link, vecenv_buffer *out)
{
    for (uint32_t env = link->first_env; env < link->first_env + link->env_count; env++) {
        const env_history *history = &pool->histories[env];
        if (link->generation == 0) {
            write_none(out);
        } else {
            /* 31 bits, since many envs hand their seed to a generator that takes no more. */
            write_integer(out,
                          (int64_t)(mix(mix(history->seed_basis, env), link->generation) >> 33));
        }
        write_integer(out, count_attributes(buffer_bytes(&history->attributes)));
        buffer_append(out, history->attributes.data, history->attributes.size);
    }
}
