#include "runtime/learner/batch/episodes.h"

#include <stdlib.h>

struct episode_table {
    pool_context *context;
    const slot_set *slots;
    result_builder *result;
    const uint8_t *selected;
    /* For each worker: whether an env of its may be cut, ended or stepped. Steps without any have
     * loops of their own, which the compiler turns into vector code. */
    bool *is_irregular;
    uint8_t states[]; /* an episode_state for each env */
};

episode_table *episodes_new(pool_context *context, const slot_set *slots, const job_set *jobs,
                            result_builder *result)
{
    episode_table *self = calloc(1, sizeof *self + context->config.num_envs);
    bool *is_irregular = self ? calloc(context->config.num_workers, sizeof(bool)) : NULL;
    if (!is_irregular) {
        free(self);
        return NULL;
    }
    *self = (episode_table){context, slots, result, jobs_selected(jobs), is_irregular};
    return self;
}

void episodes_free(episode_table *self)
{
    if (self) {
        free(self->is_irregular);
    }
    free(self);
}

static bool resets_next_step(const episode_table *self)
{
    return self->context->config.autoreset == VECENV_AUTORESET_NEXT_STEP;
}

static bool resets_same_step(const episode_table *self)
{
    return resets_in_same_step(self->context);
}

static bool is_plain_step(const episode_table *self, const job *work)
{
    return job_op(work) == VECENV_OP_STEP && !self->is_irregular[job_span(work).worker];
}

episode_state episodes_state(const episode_table *self, uint32_t env)
{
    return (episode_state)self->states[env];
}

void episodes_set_state(episode_table *self, uint32_t env, episode_state state)
{
    self->states[env] = (uint8_t)state;
}

bool episodes_is_cut(const episode_table *self, uint32_t env)
{
    return self->states[env] == ENV_CUT;
}

bool episodes_has_stepped(const episode_table *self, uint32_t env)
{
    return self->states[env] == ENV_ENDED || self->states[env] == ENV_STEPPED;
}

bool episodes_has_finished(const episode_table *self, const job *work, uint32_t env)
{
    const slot *out = slots_at(self->slots, job_slot(work));
    return out->terminated[env] || out->truncated[env];
}

/* Before a command */

static enum env_task task_of(const episode_table *self, vecenv_op op, uint32_t env)
{
    if (!self->selected[env]) {
        return TASK_SKIP;
    }
    if (op != VECENV_OP_STEP) {
        return op == VECENV_OP_RESET ? TASK_RESET : TASK_RUN;
    }
    switch (self->states[env]) {
    case ENV_DONE:
        return TASK_RESET;
    case ENV_STEPPED:
        return TASK_SKIP;
    case ENV_CUT:
    case ENV_ENDED:
        return resets_same_step(self) ? TASK_REOPEN : TASK_SKIP;
    default:
        return TASK_RUN;
    }
}

bool episodes_plan(const episode_table *self, const job *work)
{
    worker_span span = job_span(work);
    uint8_t *restrict tasks = job_tasks(work);
    if (is_plain_step(self, work)) {
        const uint8_t *states = self->states + span.first_env;
        const uint8_t *selected = self->selected + span.first_env;
        for (size_t i = 0; i < span.env_count; i++) {
            uint8_t task = states[i] == ENV_DONE ? TASK_RESET : TASK_RUN;
            tasks[i] = selected[i] ? task : TASK_SKIP;
        }
        return true;
    }
    bool any = false;
    for (uint32_t i = 0; i < span.env_count; i++) {
        tasks[i] = (uint8_t)task_of(self, job_op(work), span.first_env + i);
        any |= tasks[i] != TASK_SKIP;
    }
    return any;
}

/* After it */

/* Finishes a row that its worker did not step, from the last good slot. */
static void carry_over(const episode_table *self, const job *work, uint32_t env,
                       bool with_observation, bool truncated)
{
    const slot *out = slots_at(self->slots, job_slot(work));
    if (with_observation) {
        slots_copy_observation(self->slots, env, job_slot(work));
    }
    out->rewards[env] = 0;
    out->terminated[env] = 0;
    out->truncated[env] = truncated;
}

static void add_final_records(const episode_table *self, job *work, uint32_t env)
{
    vecenv_buffer *out = job_records(work);
    uint32_t own_index = env - job_span(work).first_env;
    const slot *last = slots_at(self->slots, slots_last_good(self->slots, env));
    size_t mark = record_begin(out, own_index, VECENV_PART_FINAL_OBSERVATION);
    space_write_row(slots_observation(self->slots), last->observations, env,
                    result_last_objects(self->result, env), out);
    record_end(out, mark);
    mark = record_begin(out, own_index, VECENV_PART_FINAL_INFO);
    write_header(out, VECENV_MAP, 0);
    record_end(out, mark);
    if (out->failed) {
        break_out_of_memory(self->context);
    }
}

static episode_state report_cut(const episode_table *self, job *work, uint32_t env)
{
    carry_over(self, work, env, !resets_same_step(self), true);
    result_add_cut(self->result, env);
    if (resets_same_step(self)) {
        add_final_records(self, work, env);
        return ENV_RUNNING;
    }
    /* With no autoreset, it goes on reporting the truncation until the caller resets it. */
    return resets_next_step(self) ? ENV_DONE : ENV_CUT;
}

static void advance_env(episode_table *self, job *work, uint32_t env)
{
    if (!self->selected[env]) {
        /* A lock-step result has a row for every env. */
        if (self->context->op != VECENV_OP_SEND) {
            carry_over(self, work, env, true, false);
        }
    } else if (job_op(work) == VECENV_OP_STEP && self->states[env] == ENV_CUT) {
        self->states[env] = (uint8_t)report_cut(self, work, env);
    } else if (job_op(work) != VECENV_OP_LOAD) {
        bool is_done = resets_next_step(self) && episodes_has_finished(self, work, env);
        self->states[env] = is_done ? ENV_DONE : ENV_RUNNING;
    }
}

static void advance_plain_step(episode_table *self, const job *work)
{
    worker_span span = job_span(work);
    const slot *out = slots_at(self->slots, job_slot(work));
    const uint8_t *terminated = out->terminated + span.first_env;
    const uint8_t *truncated = out->truncated + span.first_env;
    uint8_t *restrict states = self->states + span.first_env;
    const uint8_t *selected = self->selected + span.first_env;
    uint8_t after_finish = resets_next_step(self) ? ENV_DONE : ENV_RUNNING;
    for (size_t i = 0; i < span.env_count; i++) {
        uint8_t before = states[i];
        uint8_t after = (terminated[i] | truncated[i]) ? after_finish : ENV_RUNNING;
        states[i] = selected[i] ? after : before;
    }
}

void episodes_advance(episode_table *self, job *work)
{
    if (is_plain_step(self, work)) {
        advance_plain_step(self, work);
        return;
    }
    worker_span span = job_span(work);
    bool any_cut = false;
    for (uint32_t env = span.first_env; env < span.end_env; env++) {
        advance_env(self, work, env);
        any_cut |= self->states[env] == ENV_CUT;
    }
    self->is_irregular[span.worker] = any_cut;
}

/* When a process ends */

void episodes_pause(episode_table *self, job *work)
{
    worker_span span = job_span(work);
    for (uint32_t env = span.first_env; env < span.end_env; env++) {
        if (job_tasks(work)[env - span.first_env] == TASK_RUN) {
            bool has_ended = resets_same_step(self) && episodes_has_finished(self, work, env);
            self->states[env] = has_ended ? ENV_ENDED : ENV_STEPPED;
        }
    }
    self->is_irregular[span.worker] = true;
    job_set_state(work, JOB_UNPLANNED);
}

static episode_state state_after_loss(const episode_table *self, const job *work, uint32_t env)
{
    episode_state state = (episode_state)self->states[env];
    bool was_stepping = job_op(work) == VECENV_OP_STEP && job_state_of(work) >= JOB_PLANNED &&
                        job_tasks(work)[env - job_span(work).first_env] == TASK_RUN;
    if (state == ENV_FRESH && !was_stepping) {
        return state;
    }
    if (self->context->config.on_fault != VECENV_FAULT_RESTART) {
        return ENV_UNSEEN;
    }
    if (was_stepping && job_state_of(work) == JOB_STEPPED &&
        episodes_has_finished(self, work, env)) {
        return ENV_ENDED;
    }
    bool was_mid_episode = state == ENV_FRESH || state == ENV_RUNNING ||
                           (state == ENV_STEPPED &&
                            !(resets_next_step(self) && episodes_has_finished(self, work, env)));
    return was_mid_episode ? ENV_CUT : state;
}

void episodes_lose(episode_table *self, const job *work, uint32_t env)
{
    self->states[env] = (uint8_t)state_after_loss(self, work, env);
    self->is_irregular[job_span(work).worker] = true;
}

void episodes_resume(episode_table *self, job *work)
{
    if (job_state_of(work) == JOB_NONE) {
        return;
    }
    job_set_state(work, JOB_UNPLANNED);
    /* Of a half-answered step, only the records of envs that will not step again still hold. */
    vecenv_buffer *records = job_records(work);
    vecenv_bytes in = buffer_bytes(records);
    records->size = 0;
    for (record next; record_take(&in, &next);) {
        if (episodes_has_stepped(self, job_span(work).first_env + next.env)) {
            size_t size = sizeof(record_head) + next.value.size;
            memmove(records->data + records->size, in.data - size, size);
            records->size += size;
        }
    }
}

/* When results are not delivered */

void episodes_forfeit_env(episode_table *self, uint32_t env)
{
    self->states[env] = ENV_UNSEEN;
}

void episodes_forfeit_selected(episode_table *self)
{
    for (uint32_t env = 0; env < self->context->config.num_envs; env++) {
        self->states[env] = self->selected[env] ? ENV_UNSEEN : self->states[env];
    }
}

vecenv_status episodes_check_steppable(const episode_table *self, uint32_t first_env,
                                       uint32_t count)
{
    const uint8_t *unseen = memchr(self->states + first_env, ENV_UNSEEN, count);
    return !unseen ? VECENV_OK
                   : fail(self->context, VECENV_E_RESET_NEEDED,
                          "env %u needs a reset before it steps again: a request failed or was "
                          "discarded, and its results were never delivered",
                          (uint32_t)(unseen - self->states));
}
