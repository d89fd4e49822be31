/* Making, describing and freeing a pool. */
#include "runtime/learner/pool.h"

#include <stdlib.h>
#include <sys/random.h>

#include "envs/min_envs_per_worker.h"
#include "runtime/monitor/stats_reader.h"
#include "runtime/os/address_space.h"
#include "runtime/os/cores.h"
#include "runtime/os/embed.h"
#include "runtime/protocol/config.h"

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

static bool add_recoveries(vecenv_pool *pool)
{
    uint32_t count = pool->context.config.num_workers;
    uint64_t entropy = (uint64_t)(clock_now() * 1e9);
    (void)!getrandom(&entropy, sizeof entropy, GRND_NONBLOCK);
    pool->recoveries = calloc(count, sizeof(recovery *));
    for (uint32_t i = 0; pool->recoveries && i < count; i++) {
        recovery_parts parts = {.context = &pool->context,
                                .slots = pool->slots,
                                .selected = jobs_selected(pool->jobs),
                                .episodes = pool->episodes,
                                .result = pool->result,
                                .faults = pool->faults,
                                .crash_saver = pool->crash_saver,
                                .link = links_at(pool->links, i),
                                .job = jobs_at(pool->jobs, i)};
        pool->recoveries[i] = recovery_new(parts, entropy);
        if (!pool->recoveries[i]) {
            return false;
        }
    }
    return pool->recoveries != NULL;
}

static bool add_saver(vecenv_pool *pool)
{
    pool->state_parts = (state_parts){.context = &pool->context,
                                      .slots = pool->slots,
                                      .links = pool->links,
                                      .jobs = pool->jobs,
                                      .result = pool->result,
                                      .episodes = pool->episodes,
                                      .ready = pool->ready,
                                      .recoveries = pool->recoveries};
    pool->saver = saver_new(&pool->state_parts);
    return pool->saver != NULL;
}

vecenv_status pool_add_workers(vecenv_pool *pool)
{
    pool_context *context = &pool->context;
    vecenv_status status = pool_segment_make_channels(pool->segment, context->config.env);
    if (status != VECENV_OK) {
        return break_pool(context, status);
    }
    pool->crash_saver =
        context->config.crash_dir ? crash_saver_new(context, &context->config) : NULL;
    if (context->broken) {
        return context->broken;
    }
    pool->links = links_new(context, pool->segment, pool->supervisor);
    pool->jobs = pool->links ? jobs_new(context) : NULL;
    pool->result = pool->jobs ? result_new(context, pool->slots, pool->jobs, &pool->shown) : NULL;
    pool->episodes =
        pool->result ? episodes_new(context, pool->slots, pool->jobs, pool->result) : NULL;
    pool->ready =
        pool->episodes ? ready_queue_new(context, pool->jobs, pool->episodes, pool->result) : NULL;
    pool->faults = pool->ready ? faults_new(context, pool->result) : NULL;
    pool->has_workers = pool->faults && add_recoveries(pool) && add_saver(pool);
    return pool->has_workers ? VECENV_OK : break_out_of_memory(context);
}

static vecenv_status adopt_config(pool_context *context, const vecenv_config *given)
{
    vecenv_config *config = &context->config;
    *config = vecenv_default_config();
    if (!given ||
        !copy_sized(config, sizeof *config, offsetof(vecenv_config, idle_timeout), given)) {
        return fail(context, VECENV_E_INVALID,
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
    /* A journal must not take the room that the run needs. Its buffers grow by doubling. */
    uint64_t spare = address_space_left() / 8;
    config->replay_bytes = config->replay_bytes < spare ? config->replay_bytes : spare;
    context->is_native = config->env != NULL;
    context->is_remote = config->servers != NULL;
    text problem = {0};
    return config_check(config, &problem) ? VECENV_OK
                                          : fail(context, VECENV_E_INVALID, "%s", problem.data);
}

static vecenv_status build(vecenv_pool *pool, launch_header header)
{
    pool_context *context = &pool->context;
    pool->segment = pool_segment_new(context);
    pool->supervisor = pool->segment ? supervisor_process_new(context, pool->segment) : NULL;
    if (!pool->supervisor) {
        return context->broken;
    }
    pool->slots = slots_new(context, pool->segment);
    pool->timing = timing_new(context, pool->segment);
    if (!pool->slots || !pool->timing ||
        !config_send(supervisor_mailbox(pool->supervisor), header, &context->config)) {
        return break_out_of_memory(context);
    }
    return context->is_remote ? VECENV_OK : pool_add_workers(pool);
}

vecenv_status pool_create(const vecenv_config *config, uint32_t first_generation, bool may_fork,
                          vecenv_pool **out)
{
    vecenv_pool *pool = calloc(1, sizeof *pool);
    *out = pool;
    if (!pool) {
        return VECENV_E_NO_MEMORY;
    }
    pool->context.owner = own_pid();
    pool->state_parts.context = &pool->context;
    pool->remote_seed = (uint32_t)(uint64_t)(clock_now() * 1e9);
    vecenv_config *own = &pool->context.config;
    vecenv_status status = adopt_config(&pool->context, config);
    if (status == VECENV_OK) {
        status = build(pool, (launch_header){.learner = own_pid(),
                                             .has_standbys = may_fork && own->replay,
                                             .first_generation = first_generation});
    }
    /* The caller may free what these point to. */
    own->env = own->worker_program = own->crash_dir = NULL;
    own->servers = own->key_file = own->server_key_file = NULL;
    own->options = (vecenv_bytes){0};
    return status == VECENV_OK ? status : break_pool(&pool->context, status);
}

vecenv_status vecenv_create(const vecenv_config *config, vecenv_pool **out)
{
    return pool_create(config, 0, true, out);
}

static void free_work(vecenv_pool *pool)
{
    for (uint32_t i = 0; pool->recoveries && i < pool->context.config.num_workers; i++) {
        recovery_free(pool->recoveries[i]);
    }
    free((void *)pool->recoveries);
    loader_free(pool->loader);
    saver_free(pool->saver);
    parts_free(&pool->state_parts);
    ready_queue_free(pool->ready);
    episodes_free(pool->episodes);
    result_free(pool->result);
    jobs_free(pool->jobs);
    links_free(pool->links);
    pool->recoveries = NULL;
    pool->loader = NULL;
    pool->saver = NULL;
    pool->state_parts = (state_parts){.context = &pool->context};
    pool->ready = NULL;
    pool->episodes = NULL;
    pool->result = NULL;
    pool->jobs = NULL;
    pool->links = NULL;
    pool->shown = (vecenv_result){0};
}

void vecenv_release_work(vecenv_pool *pool)
{
    if (pool->context.broken == VECENV_E_CLOSED && !pool->has_workers) {
        free_work(pool);
        vecenv_trim_heap();
    }
}

void pool_free(vecenv_pool *pool)
{
    free_work(pool);
    vecenv_stats_close(pool->stats);
    faults_free(pool->faults);
    crash_saver_free(pool->crash_saver);
    free(pool->timing);
    slots_delete(pool->slots);
    supervisor_process_free(pool->supervisor);
    pool_segment_free(pool->segment);
    free(pool);
}

/* What needs no request */

const char *vecenv_version(void)
{
    return VECENV_VERSION;
}

const char *vecenv_error_message(const vecenv_pool *pool)
{
    return pool ? pool->context.message : "the learner ran out of memory";
}

uint32_t vecenv_num_envs(const vecenv_pool *pool)
{
    return pool->context.config.num_envs;
}

uint32_t vecenv_num_workers(const vecenv_pool *pool)
{
    return pool->context.config.num_workers;
}

static const vecenv_leaf *leaf_of(const space *whole, size_t index)
{
    return index < whole->leaf_count ? &whole->leaves[index] : NULL;
}

const vecenv_leaf *vecenv_observation_leaf(const vecenv_pool *pool, size_t index)
{
    return pool->slots ? leaf_of(slots_observation(pool->slots), index) : NULL;
}

const vecenv_leaf *vecenv_action_leaf(const vecenv_pool *pool, size_t index)
{
    return pool->slots ? leaf_of(slots_action(pool->slots), index) : NULL;
}

vecenv_bytes vecenv_description(const vecenv_pool *pool)
{
    return pool->slots ? slots_description(pool->slots) : (vecenv_bytes){0};
}

vecenv_op vecenv_pending(const vecenv_pool *pool)
{
    return pool->is_put_back ? pool->finished : pool->context.op;
}

const vecenv_result *vecenv_get_result(const vecenv_pool *pool)
{
    return &pool->shown;
}

const vecenv_fault *vecenv_get_fault(const vecenv_pool *pool, uint64_t id)
{
    return pool->faults ? faults_get(pool->faults, id) : NULL;
}

vecenv_stats_reader *vecenv_pool_stats(vecenv_pool *pool)
{
    if (!pool->has_workers || !is_owner(&pool->context)) {
        return NULL;
    }
    if (!pool->stats) {
        pool->stats =
            stats_reader_new(pool_segment_control(pool->segment), supervisor_pid(pool->supervisor),
                             vecenv_num_envs(pool), vecenv_num_workers(pool));
    }
    return pool->stats;
}

void vecenv_set_recipe(vecenv_pool *pool, vecenv_bytes recipe)
{
    if (pool->crash_saver) {
        crash_saver_set_recipe(pool->crash_saver, recipe);
    }
}

vecenv_bytes vecenv_loaded_extra(const vecenv_pool *pool)
{
    return loader_extra(pool->loader);
}

void vecenv_mark_delivered(vecenv_pool *pool)
{
    timing_extend(pool->timing);
}

void vecenv_gather(const vecenv_pool *pool, size_t leaf, void *out)
{
    slots_gather(pool->slots, leaf, pool->shown.env_ids, pool->shown.count, out);
}

void vecenv_want_views(vecenv_pool *pool)
{
    slots_want_views(pool->slots);
}

void vecenv_set_evaluating(vecenv_pool *pool, bool is_evaluating)
{
    pool->context.is_evaluating = is_evaluating;
}

vecenv_view *vecenv_take_view(vecenv_pool *pool)
{
    return pool->shown.observations && !pool->shown.env_ids ? slots_take_view(pool->slots) : NULL;
}

bool vecenv_view_offset(const vecenv_pool *pool, size_t leaf, size_t *offset)
{
    return slots_view_offset(pool->slots, leaf, offset);
}
