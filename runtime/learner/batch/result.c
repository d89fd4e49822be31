#include "runtime/learner/batch/result.h"

#include <stdlib.h>

#include "runtime/protocol/describe.h"

/* What an env's row needs besides its columns in a slot. */
typedef struct env_extras {
    uint64_t fault_id;
    bool is_cut;
    vecenv_buffer objects;
    vecenv_buffer records; /* that came with its latest row, unless `are_latest_in_jobs` */
} env_extras;

struct result_builder {
    pool_context *context;
    slot_set *slots;
    job_set *jobs;
    vecenv_result *shown;

    /* Each has a cell for every env. */
    env_extras *extras;
    uint64_t *fault_ids;
    uint8_t *cuts;
    vecenv_bytes *parts[VECENV_PART_COUNT];

    uint32_t parts_used; /* a bit for each */
    size_t part_rows;
    uint32_t faults_waiting; /* envs with a fault_id */
    uint32_t cuts_waiting;
    bool has_kept_records;
    bool are_latest_in_jobs;

    slot rows; /* for recv; its memory is touched only as far as it is used */
    void *row_memory;
};

result_builder *result_new(pool_context *context, slot_set *slots, job_set *jobs,
                           vecenv_result *shown)
{
    result_builder *self = calloc(1, sizeof *self);
    if (!self) {
        return NULL;
    }
    uint32_t count = context->config.num_envs;
    *self = (result_builder){.context = context,
                             .slots = slots,
                             .jobs = jobs,
                             .shown = shown,
                             .extras = calloc(count, sizeof *self->extras),
                             .fault_ids = calloc(count, sizeof *self->fault_ids),
                             .cuts = calloc(count, sizeof *self->cuts)};
    bool is_whole = self->extras && self->fault_ids && self->cuts;
    for (size_t part = 0; part < VECENV_PART_COUNT; part++) {
        self->parts[part] = calloc(count, sizeof(vecenv_bytes));
        is_whole &= self->parts[part] != NULL;
    }
    if (!is_whole) {
        result_free(self);
        return NULL;
    }
    return self;
}

void result_free(result_builder *self)
{
    if (!self) {
        return;
    }
    for (uint32_t env = 0; self->extras && env < self->context->config.num_envs; env++) {
        vecenv_buffer_free(&self->extras[env].objects);
        vecenv_buffer_free(&self->extras[env].records);
    }
    for (size_t part = 0; part < VECENV_PART_COUNT; part++) {
        free(self->parts[part]);
    }
    slots_free(&self->rows, 1);
    free(self->row_memory);
    free(self->extras);
    free(self->fault_ids);
    free(self->cuts);
    free(self);
}

void result_clear(result_builder *self)
{
    *self->shown = (vecenv_result){.count = self->context->config.num_envs};
    self->are_latest_in_jobs = false;
}

static uint32_t env_of_row(const vecenv_result *result, size_t row)
{
    return result->env_ids ? result->env_ids[row] : (uint32_t)row;
}

/* Faults */

void result_add_fault(result_builder *self, uint32_t env, uint64_t fault_id)
{
    if (fault_id) {
        self->faults_waiting += self->extras[env].fault_id == 0;
        self->extras[env].fault_id = fault_id;
    }
}

static uint64_t take_fault(result_builder *self, uint32_t env)
{
    uint64_t id = self->extras[env].fault_id;
    self->faults_waiting -= id != 0;
    self->extras[env].fault_id = 0;
    return id;
}

void result_drop_faults(result_builder *self)
{
    for (uint32_t env = 0; self->faults_waiting > 0; env++) {
        take_fault(self, env);
    }
}

static void show_faults(result_builder *self)
{
    uint32_t before = self->faults_waiting;
    for (size_t row = 0; before > 0 && row < self->shown->count; row++) {
        self->fault_ids[row] = take_fault(self, env_of_row(self->shown, row));
    }
    self->shown->fault_ids = self->faults_waiting < before ? self->fault_ids : NULL;
}

void result_add_cut(result_builder *self, uint32_t env)
{
    self->cuts_waiting += !self->extras[env].is_cut;
    self->extras[env].is_cut = true;
}

static void show_cuts(result_builder *self)
{
    vecenv_result *result = self->shown;
    for (size_t row = 0, count = self->cuts_waiting ? result->count : 0; row < count; row++) {
        env_extras *own = &self->extras[env_of_row(result, row)];
        /* If the cut's row was discarded, this one is a reset's. */
        self->cuts[row] = own->is_cut && result->truncated[row];
        result->fault_truncated = self->cuts[row] ? self->cuts : result->fault_truncated;
        self->cuts_waiting -= own->is_cut;
        own->is_cut = false;
    }
}

void result_set_failed_by(result_builder *self, uint64_t fault_id)
{
    self->shown->failed_by = fault_id;
}

/* Records */

static void clear_parts(result_builder *self, size_t next_rows)
{
    for (size_t part = 0; part < VECENV_PART_COUNT; part++) {
        if (self->parts_used & 1U << part) {
            memset(self->parts[part], 0, self->part_rows * sizeof(vecenv_bytes));
        }
    }
    self->parts_used = 0;
    self->part_rows = next_rows;
}

static void place(result_builder *self, size_t row, const record *part)
{
    vecenv_bytes *cell = &self->parts[part->part][row];
    *cell = cell->size ? *cell : part->value;
    self->parts_used |= 1U << part->part;
}

static const vecenv_bytes *part_if_used(const result_builder *self, vecenv_part part)
{
    return self->parts_used & 1U << part ? self->parts[part] : NULL;
}

static void show_parts(result_builder *self)
{
    vecenv_result *result = self->shown;
    result->infos = part_if_used(self, VECENV_PART_INFO);
    result->final_observations = part_if_used(self, VECENV_PART_FINAL_OBSERVATION);
    result->final_infos = part_if_used(self, VECENV_PART_FINAL_INFO);
    result->values = part_if_used(self, VECENV_PART_VALUE);
    result->errors = part_if_used(self, VECENV_PART_ERROR);
}

static void keep_objects(result_builder *self, uint32_t env, vecenv_bytes objects)
{
    vecenv_buffer *kept = &self->extras[env].objects;
    buffer_clear(kept);
    buffer_append(kept, objects.data, objects.size);
    if (kept->failed) {
        break_out_of_memory(self->context);
    }
}

vecenv_bytes result_last_objects(const result_builder *self, uint32_t env)
{
    return buffer_bytes(&self->extras[env].objects);
}

/* Envs that reported nothing keep the objects of their last good observation. */
static void show_objects(result_builder *self)
{
    vecenv_bytes *objects = self->parts[VECENV_PART_OBJECTS];
    for (size_t row = 0; row < self->shown->count; row++) {
        uint32_t env = env_of_row(self->shown, row);
        if (objects[row].size > 0) {
            keep_objects(self, env, objects[row]);
        }
        objects[row] = result_last_objects(self, env);
    }
    self->parts_used |= 1U << VECENV_PART_OBJECTS;
    self->shown->objects = objects;
}

static void show_rows(result_builder *self, const slot *rows)
{
    self->shown->rewards = rows->rewards;
    self->shown->terminated = rows->terminated;
    self->shown->truncated = rows->truncated;
    show_faults(self);
    show_cuts(self);
    if (slots_observation(self->slots)->object_count > 0) {
        show_objects(self);
    }
}

/* Lock-step */

vecenv_status result_collect(result_builder *self)
{
    const vecenv_config *config = &self->context->config;
    clear_parts(self, config->num_envs);
    for (uint32_t i = 0; i < config->num_workers; i++) {
        job *own = jobs_at(self->jobs, i);
        uint32_t first_env = job_span(own).first_env;
        vecenv_bytes in = buffer_bytes(job_records(own));
        for (record next; record_take(&in, &next);) {
            place(self, first_env + next.env, &next);
        }
    }
    show_parts(self);
    const vecenv_bytes *errors = self->shown->errors;
    for (uint32_t env = 0; errors && env < config->num_envs; env++) {
        if (errors[env].size > 0) {
            text summary = {0};
            say_error(&summary, errors[env]);
            return fail(self->context, VECENV_E_ENV, "env %u raised %s", env, summary.data);
        }
    }
    return VECENV_OK;
}

void result_commit_batch(result_builder *self)
{
    uint32_t written = job_slot(jobs_at(self->jobs, 0));
    const slot *rows = slots_at(self->slots, written);
    slots_commit(self->slots, written, 0, self->context->config.num_envs);
    self->shown->observations = (const void *const *)rows->observations;
    self->are_latest_in_jobs = true;
    show_rows(self, rows);
}

/* First-ready */

bool result_reserve_rows(result_builder *self)
{
    const space *observation = slots_observation(self->slots);
    uint32_t count = self->context->config.num_envs;
    if (!self->row_memory) {
        self->row_memory = malloc(slot_size(observation, count));
    }
    return self->row_memory &&
           (self->rows.observations ||
            slots_locate(&self->rows, 1, self->row_memory, observation, count, 0));
}

static void keep_record(result_builder *self, uint32_t env, const record *part)
{
    if (part->part == VECENV_PART_OBJECTS) {
        keep_objects(self, env, part->value);
        return;
    }
    vecenv_buffer *kept = &self->extras[env].records;
    self->has_kept_records = true;
    record_append(kept, 0, part->part, part->value);
    if (kept->failed) {
        break_out_of_memory(self->context);
    }
}

static void keep_records(result_builder *self, job *finished, vecenv_part first_part)
{
    uint32_t first_env = job_span(finished).first_env;
    vecenv_bytes in = buffer_bytes(job_records(finished));
    for (record next; record_take(&in, &next);) {
        if (jobs_selected(self->jobs)[first_env + next.env] && next.part >= first_part) {
            keep_record(self, first_env + next.env, &next);
        }
    }
}

void result_keep_job(result_builder *self, job *finished)
{
    worker_span span = job_span(finished);
    const uint8_t *selected = jobs_selected(self->jobs);
    keep_records(self, finished, VECENV_PART_OBJECTS);
    for (uint32_t first = span.first_env, end; first < span.end_env; first = end + 1) {
        for (end = first; end < span.end_env && selected[end];) {
            end++;
        }
        if (end > first) {
            slots_commit(self->slots, job_slot(finished), first, end - first);
        }
    }
}

void result_forget_env(result_builder *self, uint32_t env)
{
    if (self->has_kept_records) {
        buffer_clear(&self->extras[env].records);
    }
}

void result_show_envs(result_builder *self, const uint32_t *envs, size_t count)
{
    *self->shown = (vecenv_result){.env_ids = envs, .count = count};
    clear_parts(self, count);
    for (size_t row = 0; self->has_kept_records && row < count; row++) {
        vecenv_bytes in = buffer_bytes(&self->extras[envs[row]].records);
        for (record next; record_take(&in, &next);) {
            place(self, row, &next);
        }
    }
    show_parts(self);
    size_t leaves = slots_observation(self->slots)->leaf_count;
    slots_gather(self->slots, leaves, envs, count, self->rows.rewards);
    slots_gather(self->slots, leaves + 1, envs, count, self->rows.terminated);
    slots_gather(self->slots, leaves + 2, envs, count, self->rows.truncated);
    show_rows(self, &self->rows);
}

void result_show_observations(result_builder *self)
{
    vecenv_result *result = self->shown;
    for (size_t leaf = 0; leaf < slots_observation(self->slots)->leaf_count; leaf++) {
        slots_gather(self->slots, leaf, result->env_ids, result->count,
                     self->rows.observations[leaf]);
        result->observations = (const void *const *)self->rows.observations;
    }
}

void result_take_back(result_builder *self)
{
    const vecenv_result *result = self->shown;
    for (size_t row = 0; result->fault_ids && row < result->count; row++) {
        result_add_fault(self, result->env_ids[row], result->fault_ids[row]);
    }
    for (size_t row = 0; result->fault_truncated && row < result->count; row++) {
        if (result->fault_truncated[row]) {
            result_add_cut(self, result->env_ids[row]);
        }
    }
    result_clear(self);
}

/* Saving and loading */

void result_keep_latest(result_builder *self)
{
    const vecenv_config *config = &self->context->config;
    if (!self->are_latest_in_jobs) {
        return;
    }
    self->are_latest_in_jobs = false;
    for (uint32_t env = 0; self->has_kept_records && env < config->num_envs; env++) {
        if (jobs_selected(self->jobs)[env]) {
            result_forget_env(self, env);
        }
    }
    /* The objects were kept as they were shown. */
    for (uint32_t i = 0; i < config->num_workers; i++) {
        keep_records(self, jobs_at(self->jobs, i), VECENV_PART_INFO);
    }
}

void result_latest_parts(const result_builder *self, uint32_t env, vecenv_bytes parts[ROW_PARTS])
{
    memset(parts, 0, ROW_PARTS * sizeof *parts);
    parts[VECENV_PART_OBJECTS] = result_last_objects(self, env);
    vecenv_bytes in = buffer_bytes(&self->extras[env].records);
    for (record next; record_take(&in, &next);) {
        if (next.part < ROW_PARTS && parts[next.part].size == 0) {
            parts[next.part] = next.value;
        }
    }
}

void result_set_latest_parts(result_builder *self, uint32_t env,
                             const vecenv_bytes parts[ROW_PARTS])
{
    result_forget_env(self, env);
    for (uint32_t part = 0; part < ROW_PARTS; part++) {
        if (parts[part].size > 0 || part == VECENV_PART_OBJECTS) {
            keep_record(self, env, &(record){.part = part, .value = parts[part]});
        }
    }
}

void result_commit_load(result_builder *self, const uint8_t *exact)
{
    clear_parts(self, self->context->config.num_envs);
    for (uint32_t env = 0; self->has_kept_records && env < self->context->config.num_envs; env++) {
        vecenv_bytes parts[ROW_PARTS];
        result_latest_parts(self, env, parts);
        if (parts[VECENV_PART_INFO].size > 0) {
            place(self, env, &(record){.part = VECENV_PART_INFO, .value = parts[VECENV_PART_INFO]});
        }
    }
    show_parts(self);
    result_commit_batch(self);
    self->are_latest_in_jobs = false;
    self->shown->exact = exact;
}
