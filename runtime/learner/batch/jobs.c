#include "runtime/learner/batch/jobs.h"

#include <stdlib.h>

#include "runtime/protocol/replay_log.h"

struct job {
    job_set *set;
    worker_span span;
    job_state state;
    vecenv_op op;
    uint32_t slot;
    uint64_t steps;
    vecenv_buffer command;
    vecenv_buffer records;
    vecenv_buffer set_aside;
    /* Records whose part is the op. A queued command's tasks are 1 for the envs that it is for. */
    vecenv_buffer queue;
};

struct job_set {
    pool_context *context;
    uint8_t *selected;
    uint32_t pending;
    uint32_t size;
    job jobs[];
};

job_set *jobs_new(pool_context *context)
{
    uint32_t size = context->config.num_workers;
    job_set *self = calloc(1, sizeof *self + size * sizeof(job));
    uint8_t *selected = self ? calloc(context->config.num_envs, 1) : NULL;
    if (!selected) {
        free(self);
        return NULL;
    }
    *self = (job_set){.context = context, .selected = selected, .size = size};
    for (uint32_t i = 0; i < size; i++) {
        self->jobs[i] = (job){.set = self, .span = span_of(context, i)};
    }
    return self;
}

void jobs_free(job_set *self)
{
    if (!self) {
        return;
    }
    for (job *own = self->jobs; own < self->jobs + self->size; own++) {
        vecenv_buffer_free(&own->command);
        vecenv_buffer_free(&own->records);
        vecenv_buffer_free(&own->set_aside);
        vecenv_buffer_free(&own->queue);
    }
    free(self->selected);
    free(self);
}

job *jobs_at(job_set *self, uint32_t worker)
{
    return &self->jobs[worker];
}

uint32_t jobs_pending(const job_set *self)
{
    return self->pending;
}

const uint8_t *jobs_selected(const job_set *self)
{
    return self->selected;
}

void jobs_leave_out(job_set *self, uint32_t env)
{
    self->selected[env] = 0;
}

bool jobs_have_error(const job_set *self)
{
    bool any = false;
    for (uint32_t i = 0; i < self->size; i++) {
        any |= job_has_error(&self->jobs[i]);
    }
    return any;
}

/* One job */

worker_span job_span(const job *self)
{
    return self->span;
}

job_state job_state_of(const job *self)
{
    return self->state;
}

void job_set_state(job *self, job_state state)
{
    self->set->pending += (uint32_t)(state != JOB_NONE) - (uint32_t)(self->state != JOB_NONE);
    self->state = state;
}

void job_start(job *self, vecenv_op op, uint32_t slot_index)
{
    job_set_state(self, JOB_UNPLANNED);
    self->op = op;
    self->slot = slot_index;
    self->steps += op == VECENV_OP_STEP;
}

void job_set_slot(job *self, uint32_t slot_index)
{
    self->slot = slot_index;
}

vecenv_op job_op(const job *self)
{
    return self->op;
}

uint32_t job_slot(const job *self)
{
    return self->slot;
}

uint64_t job_steps(const job *self)
{
    return self->steps;
}

vecenv_buffer *job_command(job *self)
{
    return &self->command;
}

uint8_t *job_tasks(const job *self)
{
    return self->command.data + sizeof(command_head);
}

enum message_kind job_command_kind(const job *self)
{
    static const enum message_kind kinds[] = {[VECENV_OP_RESET] = COMMAND_RESET,
                                              [VECENV_OP_STEP] = COMMAND_STEP,
                                              [VECENV_OP_CALL] = COMMAND_CALL,
                                              [VECENV_OP_SET_ATTR] = COMMAND_SET_ATTR,
                                              [VECENV_OP_LOAD] = COMMAND_LOAD};
    return kinds[self->op];
}

vecenv_buffer *job_records(job *self)
{
    return &self->records;
}

bool job_has_error(const job *self)
{
    bool any = false;
    vecenv_bytes in = buffer_bytes(&self->records);
    for (record next; record_take(&in, &next);) {
        any |= next.part == VECENV_PART_ERROR;
    }
    return any;
}

void job_set_aside(job *self)
{
    vecenv_buffer spare = self->set_aside;
    self->set_aside = self->command;
    self->command = spare;
}

vecenv_bytes job_command_set_aside(const job *self)
{
    return buffer_bytes(&self->set_aside);
}

/* Encoding */

static bool is_step(vecenv_op op)
{
    return op == VECENV_OP_STEP || op == VECENV_OP_SEND;
}

static void write_column(worker_span span, vecenv_value column, const uint32_t *rows,
                         vecenv_buffer *out)
{
    size_t row_size = array_row_size(&column);
    const uint8_t *given = column.data;
    column.shape[0] = span.env_count;
    if (!rows) {
        column.data = given + span.first_env * row_size;
        vecenv_write(out, &column);
        return;
    }
    uint8_t *own = write_blank_array(out, &column);
    rows += span.first_env;
    for (uint32_t env = 0, run; own && env < span.env_count; env += run) {
        for (run = 1; rows[env] != NO_ROW && env + run < span.env_count &&
                      rows[env + run] == rows[env] + run;) {
            run++;
        }
        if (rows[env] != NO_ROW) {
            memcpy(own + env * row_size, given + rows[env] * row_size, run * row_size);
        }
    }
}

/* `rows` is NULL for all envs, in order. */
static void encode(const job *self, const vecenv_request *request, const uint32_t *rows,
                   vecenv_buffer *out)
{
    worker_span span = self->span;
    command_head head = {
        .action_count = (uint32_t)request->action_count,
        .has_arguments = request->argument_count > 0 || request->op == VECENV_OP_CALL ||
                         request->op == VECENV_OP_SET_ATTR,
        .reset_finished = is_step(request->op) && resets_in_same_step(self->set->context),
    };
    buffer_append(out, &head, sizeof head);
    uint8_t *tasks = buffer_extend(out, span.env_count);
    for (size_t i = 0, count = rows && tasks ? span.env_count : 0; i < count; i++) {
        tasks[i] = rows[span.first_env + i] != NO_ROW;
    }
    write_name(out, request->name ? request->name : "");
    write_encoded(out, request->options);
    for (size_t i = 0; i < request->action_count; i++) {
        write_column(span, request->actions[i], rows, out);
    }
    for (uint32_t env = span.first_env; head.has_arguments && env < span.end_env; env++) {
        uint32_t row = rows ? rows[env] : env;
        if (request->argument_count > 0 && row != NO_ROW &&
            (!request->mask || request->mask[env])) {
            write_encoded(out, request->arguments[request->argument_count > 1 ? row : 0]);
        } else {
            write_none(out);
        }
    }
}

vecenv_status fail_too_large(pool_context *context)
{
    return fail(context, VECENV_E_NO_MEMORY,
                "the request was not sent: it does not fit in memory, or holds an array of "
                "4 GiB or more");
}

vecenv_status jobs_encode(job_set *self, const vecenv_request *request)
{
    for (job *own = self->jobs; own < self->jobs + self->size; own++) {
        buffer_clear(&own->command);
        encode(own, request, NULL, &own->command);
        if (own->command.failed) {
            return fail_too_large(self->context);
        }
    }
    uint32_t num_envs = self->context->config.num_envs;
    memset(self->selected, 1, num_envs);
    for (uint32_t env = 0; request->mask && env < num_envs; env++) {
        self->selected[env] = request->mask[env] != 0;
    }
    return VECENV_OK;
}

/* The queue */

bool job_enqueue(job *self, const vecenv_request *request, const uint32_t *rows)
{
    vecenv_buffer *queue = &self->queue;
    size_t mark = record_begin(queue, 0, is_step(request->op) ? VECENV_OP_STEP : VECENV_OP_RESET);
    encode(self, request, rows, queue);
    record_end(queue, mark);
    bool is_queued = !queue->failed;
    if (!is_queued) {
        queue->size = mark;
        queue->failed = false;
    }
    return is_queued;
}

/* `before` is left alone if there is only one. */
static record find_newest(const job *self, record *before)
{
    record newest = *before;
    vecenv_bytes in = buffer_bytes(&self->queue);
    for (record next; record_take(&in, &next); newest = next) {
        *before = newest;
    }
    return newest;
}

static void drop_newest(job *self, const record *newest)
{
    self->queue.size -= sizeof(record_head) + newest->value.size;
}

void job_take_back_queued(job *self)
{
    record newest = find_newest(self, &(record){0});
    drop_newest(self, &newest);
}

/* Leaves the operands at the action columns. False if the actions are not columns. */
static bool open_step(const job *self, const record *queued, journal_entry *entry)
{
    vecenv_bytes options;
    return queued->part == VECENV_OP_STEP &&
           entry_of_command(COMMAND_STEP, queued->value, self->span.env_count, entry) &&
           !entry->head.has_arguments && read_name(&entry->operands) &&
           vecenv_take(&entry->operands, &options);
}

static bool are_alike(vecenv_bytes first, vecenv_bytes second)
{
    vecenv_value a;
    vecenv_value b;
    bool same = first.size == second.size;
    while (same && vecenv_read(&first, &a) && vecenv_read(&second, &b)) {
        same = a.dtype == b.dtype && a.ndim == b.ndim &&
               memcmp(a.shape, b.shape, a.ndim * sizeof *a.shape) == 0;
    }
    return same;
}

/* Steps that wait for one worker become one, or small batches would split its work ever finer. */
void job_confirm_queued(job *self)
{
    record before = {0};
    record newest = find_newest(self, &before);
    journal_entry into;
    journal_entry from;
    if (!open_step(self, &before, &into) || !open_step(self, &newest, &from) ||
        !are_alike(into.operands, from.operands)) {
        return;
    }
    /* The rows of envs that a command leaves out are zeros. */
    uint8_t *restrict tasks = (uint8_t *)into.tasks.data;
    uint8_t *restrict columns = (uint8_t *)into.operands.data;
    for (size_t i = 0; i < from.tasks.size; i++) {
        tasks[i] |= from.tasks.data[i];
    }
    for (size_t i = 0; i < from.operands.size; i++) {
        columns[i] |= from.operands.data[i];
    }
    drop_newest(self, &newest);
}

void job_start_queued(job *self)
{
    vecenv_bytes rest = buffer_bytes(&self->queue);
    record oldest;
    if (self->state != JOB_NONE || !record_take(&rest, &oldest)) {
        return;
    }
    buffer_clear(&self->command);
    buffer_append(&self->command, oldest.value.data, oldest.value.size);
    if (self->command.failed) {
        break_out_of_memory(self->set->context);
        return;
    }
    memcpy(self->set->selected + self->span.first_env, job_tasks(self), self->span.env_count);
    buffer_drop_front(&self->queue, self->queue.size - rest.size);
    buffer_clear(&self->records);
    job_start(self, (vecenv_op)oldest.part, NO_SLOT);
}

bool job_has_queued(const job *self)
{
    return self->queue.size > 0;
}

void job_drop_queued(job *self)
{
    buffer_clear(&self->queue);
}
