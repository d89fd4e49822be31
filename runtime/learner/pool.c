/* Making, describing and freeing a pool. */
#include "runtime/learner/pool.h"

#include <errno.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "envs/min_envs_per_worker.h"
#include "ipc/clock.h"
#include "runtime/monitor/stats_reader.h"
#include "runtime/os/cores.h"
#include "runtime/os/memory.h"
#include "runtime/os/text.h"
#include "runtime/protocol/config.h"

vecenv_status pool_fail(vecenv_pool *pool, vecenv_status status, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(pool->message, sizeof pool->message, format, arguments);
    va_end(arguments);
    return status;
}

vecenv_status pool_break(vecenv_pool *pool, vecenv_status status)
{
    if (pool->broken == VECENV_OK || status == VECENV_E_CLOSED) {
        faults_give_up(pool, status);
        pool->broken = status;
        memcpy(pool->broken_message, pool->message, sizeof pool->message);
    }
    return status;
}

vecenv_status pool_out_of_memory(vecenv_pool *pool)
{
    return pool_break(pool, pool_fail(pool, VECENV_E_NO_MEMORY, "the learner ran out of memory"));
}

vecenv_status pool_needs_reset(vecenv_pool *pool, uint32_t env)
{
    return pool_fail(pool, VECENV_E_RESET_NEEDED,
                     "env %u needs a reset before it steps again: a request failed or was "
                     "discarded, and its results were never delivered",
                     env);
}

vecenv_status pool_check_usable(vecenv_pool *pool)
{
    if (!pool_is_ours(pool)) {
        return pool_fail(pool, VECENV_E_CLOSED,
                         "the pool belongs to process %d; a forked child cannot use it",
                         (int)pool->owner);
    }
    dispatch_notices(pool, false);
    return pool->broken ? pool_fail(pool, pool->broken, "%s", pool->broken_message) : VECENV_OK;
}

bool copy_sized(void *known, size_t known_size, size_t first_size, const void *given)
{
    size_t size;
    memcpy(&size, given, sizeof size);
    if (size < first_size || (size < known_size && size % sizeof size != 0)) {
        return false;
    }
    for (size_t i = known_size; i < size; i++) {
        if (((const uint8_t *)given)[i] != 0) {
            return false;
        }
    }
    memcpy(known, given, size < known_size ? size : known_size);
    return true;
}

static bool allocate_tables(vecenv_pool *pool)
{
    const vecenv_config *config = &pool->config;
    bool whole = true;
    for (size_t part = 0; part < VECENV_PART_COUNT; part++) {
        pool->parts[part] = calloc(config->num_envs, sizeof(vecenv_bytes));
        whole &= pool->parts[part] != NULL;
    }
    pool->fault_capacity = 64 + 8 * (size_t)config->num_workers;
    pool->faults = calloc(pool->fault_capacity, sizeof *pool->faults);
    pool->links = calloc(config->num_workers, sizeof *pool->links);
    pool->states = calloc(config->num_envs, 1);
    pool->good_slots = calloc(config->num_envs, 1);
    pool->selected = calloc(config->num_envs, 1);
    pool->histories = calloc(config->num_envs, sizeof *pool->histories);
    pool->fault_ids = calloc(config->num_envs, sizeof *pool->fault_ids);
    return whole && pool->faults && pool->links && pool->states && pool->selected &&
           pool->good_slots && pool->histories && pool->fault_ids;
}

/* A container does not refuse memory that it lacks; it kills whoever asks. */
static bool has_room_for(size_t size)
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

static vecenv_status share(vecenv_pool *pool, size_t offset, size_t size, mapping *map)
{
    bool fits = !pool->config.memory_check || has_room_for(size);
    int error = fits ? segment_reserve(pool->segment, offset, size) : ENOMEM;
    error = error ? error : segment_map(pool->segment, offset, size, map);
    if (error == ENOMEM || error == ENOSPC || error == EFBIG) {
        return pool_fail(pool, VECENV_E_MEMORY_BUDGET,
                         "%u envs need %.1f MiB of shared memory, which could not be reserved: %s. "
                         "Use fewer envs or smaller observations.",
                         pool->config.num_envs, (double)(offset + size) / (1 << 20),
                         strerror(error));
    }
    return error ? pool_fail(pool, VECENV_E_SYSTEM, "could not map shared memory: %s",
                             strerror(error))
                 : VECENV_OK;
}

static bool fill_tables(vecenv_pool *pool)
{
    uint32_t workers = pool->config.num_workers;
    uint32_t envs = pool->config.num_envs;
    pool->header = (segment_header *)pool->control.base;
    cores available = cores_find("");
    snprintf(pool->header->release, sizeof pool->header->release, VECENV_VERSION);
    snprintf(pool->header->env, sizeof pool->header->env, "%s",
             pool->config.env ? pool->config.env : "");
    pool->header->role = pool->is_remote ? ROLE_CLIENT : ROLE_LOCAL;
    pool->header->cores = cores_usable(available);
    pool->header->batch_size = pool->config.batch_size ? pool->config.batch_size : envs;
    pool->header->num_envs = envs;
    pool->header->num_workers = workers;
    pool->header->learner = pool->owner;
    pool->header->spin = cores_spin_style(available, pool->is_remote ? 3 : workers + 1);
    pool->spinner = spinner_for(pool->header->spin);
    for (uint32_t i = 0; i < workers; i++) {
        uint32_t first_env = first_env_of(i, workers, envs);
        pool->links[i] = (worker_link){.index = i,
                                       .first_env = first_env,
                                       .env_count = first_env_of(i + 1, workers, envs) - first_env,
                                       .channel = channel_at(pool->control, i, workers)};
        if (!journal_open(pool, &pool->links[i])) {
            return false;
        }
    }
    pool->entropy = (uint64_t)(clock_now() * 1e9);
    (void)!getrandom(&pool->entropy, sizeof pool->entropy, GRND_NONBLOCK);
    for (uint32_t env = 0; env < envs; env++) {
        pool->histories[env].seed_basis = pool->entropy;
    }
    return true;
}

vecenv_status pool_make_links(vecenv_pool *pool)
{
    uint32_t workers = pool->config.num_workers;
    if (!allocate_tables(pool)) {
        return pool_out_of_memory(pool);
    }
    vecenv_status status = share(pool, 0, channel_offset(workers, workers), &pool->control);
    return status != VECENV_OK || fill_tables(pool) ? status : pool_out_of_memory(pool);
}

/* If this fails, so does making the folder itself. */
static void make_parents(const char *folder)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s", folder);
    for (char *slash = path; *path && (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0777);
    }
}

/* Both paths are made absolute, since the caller may change its folder. */
static vecenv_status prepare_crash_dir(vecenv_pool *pool)
{
    const vecenv_config *config = &pool->config;
    char path[PATH_MAX];
    make_parents(config->crash_dir);
    if ((mkdir(config->crash_dir, 0777) != 0 && errno != EEXIST) ||
        snprintf(path, sizeof path, "%s/.", config->crash_dir) < 0 || access(path, W_OK) != 0 ||
        !realpath(config->crash_dir, path)) {
        return pool_fail(pool, VECENV_E_SYSTEM, "cannot write to crash_dir %s: %s",
                         config->crash_dir, strerror(errno));
    }
    pool->crash_dir = strdup(path);
    const char *env = config->env ? config->env : "";
    pool->env_name = strdup(realpath(env, path) ? path : env);
    vecenv_set_recipe(pool, config->env ? config->options : (vecenv_bytes){0});
    return pool->crash_dir && pool->env_name && !pool->recipe.failed ? VECENV_OK
                                                                     : pool_out_of_memory(pool);
}

void vecenv_set_recipe(vecenv_pool *pool, vecenv_bytes recipe)
{
    buffer_clear(&pool->recipe);
    buffer_append(&pool->recipe, recipe.data, recipe.size);
}

static vecenv_status post_settings(vecenv_pool *pool)
{
    launch_header header = {.learner = pool->owner,
                            .has_standbys = pool->has_standbys && pool->config.replay,
                            .first_generation = pool->first_generation};
    return config_send(&pool->mailbox, header, &pool->config) ? VECENV_OK
                                                              : pool_out_of_memory(pool);
}

uint32_t vecenv_auto_workers(const char *env, uint32_t num_envs)
{
    uint32_t worthwhile = num_envs;
    for (size_t i = 0; env && i < sizeof min_envs_per_worker / sizeof min_envs_per_worker[0]; i++) {
        if (strcmp(env, min_envs_per_worker[i].name) == 0) {
            worthwhile =
                num_envs > min_envs_per_worker[i].envs ? num_envs / min_envs_per_worker[i].envs : 1;
        }
    }
    uint32_t usable = cores_usable(cores_find(""));
    return usable < worthwhile ? usable : worthwhile;
}

static vecenv_status build(vecenv_pool *pool, const vecenv_config *given)
{
    vecenv_config *config = &pool->config;
    *config = vecenv_default_config();
    if (!given ||
        !copy_sized(config, sizeof *config, offsetof(vecenv_config, idle_timeout), given)) {
        return pool_fail(pool, VECENV_E_INVALID,
                         "the config is not one that libvecenv %s knows; start from "
                         "vecenv_default_config()",
                         VECENV_VERSION);
    }
    if (config->num_workers == 0 && !config->servers) {
        config->num_workers = vecenv_auto_workers(config->env, config->num_envs);
    }
    if (config->num_workers > config->num_envs) {
        config->num_workers = config->num_envs;
    }
    text problem = {0};
    if (!config_check(config, &problem)) {
        return pool_fail(pool, VECENV_E_INVALID, "%s", problem.data);
    }
    pool->is_native = config->env != NULL;
    pool->is_remote = config->servers != NULL;
    pool->segment = segment_create(SEGMENT_LABEL);
    int error =
        pool->segment < 0 ? errno : mailbox_pair(&pool->mailbox.socket, &pool->supervisor_socket);
    if (error) {
        return pool_fail(pool, VECENV_E_SYSTEM, "could not create the pool's descriptors: %s",
                         strerror(error));
    }
    vecenv_status status = pool->is_remote ? VECENV_OK : pool_make_links(pool);
    if (status == VECENV_OK && config->crash_dir) {
        status = prepare_crash_dir(pool);
    }
    return status == VECENV_OK ? post_settings(pool) : status;
}

vecenv_status vecenv_create(const vecenv_config *config, vecenv_pool **out)
{
    return pool_create(config, 0, true, out);
}

vecenv_status pool_create(const vecenv_config *config, uint32_t first_generation, bool may_fork,
                          vecenv_pool **out)
{
    vecenv_pool *pool = calloc(1, sizeof *pool);
    *out = pool;
    if (!pool) {
        return VECENV_E_NO_MEMORY;
    }
    pool->owner = own_pid();
    pool->first_generation = first_generation;
    pool->has_standbys = may_fork;
    pool->remote_seed = (uint32_t)(uint64_t)(clock_now() * 1e9);
    pool->lender.pagemap = pool->segment = pool->supervisor_socket = pool->mailbox.socket = -1;
    vecenv_status status = build(pool, config);
    pool->config.env = pool->config.worker_program = pool->config.crash_dir = NULL;
    pool->config.servers = pool->config.key_file = pool->config.server_key_file = NULL;
    pool->config.options = (vecenv_bytes){0};
    return status == VECENV_OK ? status : pool_break(pool, status);
}

/* Spare slots are a luxury, so they may take only a small share of the memory that is left. */
static vecenv_status share_slots(vecenv_pool *pool, size_t size)
{
    enum { AMPLE = 4 };
    size_t offset = pool->control.size;
    pool->slot_count = MAX_SLOTS;
    if (size < SIZE_MAX / AMPLE / MAX_SLOTS && loans_are_worthwhile(pool) &&
        has_room_for(AMPLE * (MAX_SLOTS * size))) {
        if (share(pool, offset, MAX_SLOTS * size, &pool->data) == VECENV_OK) {
            loans_open(pool);
            return VECENV_OK;
        }
        segment_release(pool->segment, offset, MAX_SLOTS * size);
    }
    pool->slot_count = MIN_SLOTS;
    return share(pool, offset, MIN_SLOTS * size, &pool->data);
}

vecenv_status pool_lay_out(vecenv_pool *pool, vecenv_bytes description)
{
    buffer_append(&pool->description, description.data, description.size);
    vecenv_status status = space_parse(&pool->observation, description, "observation_space");
    if (status == VECENV_OK) {
        status = space_parse(&pool->action, description, "action_space");
    }
    if (status == VECENV_E_NO_MEMORY || pool->description.failed) {
        return pool_out_of_memory(pool);
    }
    if (status != VECENV_OK) {
        return pool_fail(pool, status,
                         "env 0's spaces are malformed, nested more than %d deep, or have more "
                         "than %d axes",
                         SPACE_MAX_DEPTH, VECENV_MAX_DIMS - 1);
    }
    size_t size = slot_size(&pool->observation, pool->config.num_envs);
    status = share_slots(pool, size == SIZE_MAX ? SIZE_MAX / 2 / MIN_SLOTS : size);
    /* The supervisor has the descriptor. Kept here, it would leak into the learner's children. */
    descriptor_close(&pool->segment);
    if (status == VECENV_OK && !slots_locate(pool->slots, pool->slot_count, pool->data.base,
                                             &pool->observation, pool->config.num_envs, 0)) {
        return pool_out_of_memory(pool);
    }
    return status;
}

void pool_release_shared(vecenv_pool *pool)
{
    delivery_close(pool);
    loans_close(pool);
    /* A forked child never had the mappings, and may have its own at those addresses by now. */
    if (pool_is_ours(pool)) {
        segment_unmap(&pool->control);
        segment_unmap(&pool->data);
    }
    pool->header = NULL;
    descriptor_close(&pool->segment);
    descriptor_close(&pool->supervisor_socket);
    mailbox_close(&pool->mailbox);
}

static void free_tables(vecenv_pool *pool)
{
    for (uint32_t i = 0; pool->links && i < pool->config.num_workers; i++) {
        worker_link *link = &pool->links[i];
        stream_free(&link->stream);
        vecenv_buffer_free(&link->queue);
        vecenv_buffer_free(&link->command);
        vecenv_buffer_free(&link->records);
        vecenv_buffer_free(&link->start_error);
        vecenv_buffer_free(&link->server);
        vecenv_buffer_free(&link->stale_command);
        vecenv_buffer_free(&link->recovery.verdict.truncated);
        journal_free(&link->journal);
    }
    for (uint32_t env = 0; pool->histories && env < pool->config.num_envs; env++) {
        vecenv_buffer_free(&pool->histories[env].sticky_calls);
        vecenv_buffer_free(&pool->histories[env].objects);
        vecenv_buffer_free(&pool->histories[env].records);
    }
    for (size_t part = 0; part < VECENV_PART_COUNT; part++) {
        free(pool->parts[part]);
    }
    faults_free(pool);
    vecenv_stats_close(pool->stats_reader);
    free(pool->links);
    free(pool->states);
    free(pool->selected);
    free(pool->good_slots);
    flow_free(&pool->flow);
    free(pool->histories);
    free(pool->fault_ids);
}

void vecenv_close(vecenv_pool *pool)
{
    if (!pool) {
        return;
    }
    if (pool_is_ours(pool)) {
        if (pool->op != VECENV_OP_SHUTDOWN) {
            shutdown_begin(pool, 0);
        }
        shutdown_wait(pool, VECENV_FOREVER);
    }
    pool_release_shared(pool);
    free_tables(pool);
    slots_free(pool->slots, MAX_SLOTS);
    space_free(&pool->observation);
    space_free(&pool->action);
    vecenv_buffer_free(&pool->description);
    vecenv_buffer_free(&pool->recipe);
    free(pool->crash_dir);
    free(pool->env_name);
    free(pool);
}

const char *vecenv_version(void)
{
    return VECENV_VERSION;
}

const char *vecenv_error_message(const vecenv_pool *pool)
{
    return pool ? pool->message : "the learner ran out of memory";
}

uint32_t vecenv_num_envs(const vecenv_pool *pool)
{
    return pool->config.num_envs;
}

uint32_t vecenv_num_workers(const vecenv_pool *pool)
{
    return pool->config.num_workers;
}

const vecenv_leaf *vecenv_observation_leaf(const vecenv_pool *pool, size_t index)
{
    return index < pool->observation.leaf_count ? &pool->observation.leaves[index] : NULL;
}

const vecenv_leaf *vecenv_action_leaf(const vecenv_pool *pool, size_t index)
{
    return index < pool->action.leaf_count ? &pool->action.leaves[index] : NULL;
}

vecenv_bytes vecenv_description(const vecenv_pool *pool)
{
    return buffer_bytes(&pool->description);
}

vecenv_op vecenv_pending(const vecenv_pool *pool)
{
    return pool->is_put_back ? pool->finished : pool->op;
}

const vecenv_result *vecenv_get_result(const vecenv_pool *pool)
{
    return &pool->result;
}

vecenv_stats_reader *vecenv_pool_stats(vecenv_pool *pool)
{
    if (!pool->header || !pool_is_ours(pool)) {
        return NULL;
    }
    if (!pool->stats_reader) {
        pool->stats_reader = stats_reader_new(pool->control, pool->supervisor,
                                              pool->config.num_envs, pool->config.num_workers);
    }
    return pool->stats_reader;
}
