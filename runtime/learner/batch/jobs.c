/* Encodes each worker's share of a request, and queues those that it is too busy to take. */
#include "runtime/learner/pool.h"

/* A link's queue is a run of records, whose part is the op. A queued command's tasks are 1 for
 * the envs that it is for. */

static bool is_step(vecenv_op op)
{
    return op == VECENV_OP_STEP || op == VECENV_OP_SEND;
}

static void write_column(const worker_link *link, vecenv_value column, const uint32_t *rows,
                         vecenv_buffer *out)
{
    size_t row_size = array_row_size(&column);
    const uint8_t *given = column.data;
    column.shape[0] = link->env_count;
    if (!rows) {
        column.data = given + link->first_env * row_size;
        vecenv_write(out, &column);
        return;
    }
    uint8_t *own = write_blank_array(out, &column);
    rows += link->first_env;
    for (uint32_t env = 0, run; own && env < link->env_count; env += run) {
        for (run = 1; rows[env] != NO_ROW && env + run < link->env_count &&
                      rows[env + run] == rows[env] + run;) {
            run++;
        }
        if (rows[env] != NO_ROW) {
            memcpy(own + env * row_size, given + rows[env] * row_size, run * row_size);
        }
    }
}

void command_encode(const vecenv_pool *pool, const worker_link *link, const vecenv_request *request,
                    const uint32_t *rows, vecenv_buffer *out)
{
    command_head head = {
        .action_count = (uint32_t)request->action_count,
        .has_arguments = request->argument_count > 0 || request->op == VECENV_OP_CALL ||
                         request->op == VECENV_OP_SET_ATTR,
        .reset_finished =
            is_step(request->op) && pool->config.autoreset == VECENV_AUTORESET_SAME_STEP,
    };
    journal_ask(pool, &link->journal, &head);
    buffer_append(out, &head, sizeof head);
    uint8_t *tasks = buffer_extend(out, link->env_count);
    for (size_t i = 0, count = rows && tasks ? link->env_count : 0; i < count; i++) {
        tasks[i] = rows[link->first_env + i] != NO_ROW;
    }
    write_name(out, request->name ? request->name : "");
    write_encoded(out, request->options);
    for (size_t i = 0; i < request->action_count; i++) {
        write_column(link, request->actions[i], rows, out);
    }
    for (uint32_t env = link->first_env; head.has_arguments && env < link_end(link); env++) {
        uint32_t row = rows ? rows[env] : env;
        if (request->argument_count > 0 && row != NO_ROW &&
            (!request->mask || request->mask[env])) {
            write_encoded(out, request->arguments[request->argument_count > 1 ? row : 0]);
        } else {
            write_none(out);
        }
    }
}

vecenv_status command_too_large(vecenv_pool *pool)
{
    return pool_fail(pool, VECENV_E_NO_MEMORY,
                     "the request was not sent: it does not fit in memory, or holds an array of "
                     "4 GiB or more");
}

bool command_queue(const vecenv_pool *pool, worker_link *link, const vecenv_request *request,
                   const uint32_t *rows)
{
    vecenv_buffer *queue = &link->queue;
    size_t mark = record_begin(queue, 0, is_step(request->op) ? VECENV_OP_STEP : VECENV_OP_RESET);
    command_encode(pool, link, request, rows, queue);
    record_end(queue, mark);
    bool is_queued = !queue->failed;
    if (!is_queued) {
        queue->size = mark;
        queue->failed = false;
    }
    return is_queued;
}

/* `before` is left alone if there is only one. */
static record find_newest(const worker_link *link, record *before)
{
    record newest = *before;
    vecenv_bytes in = buffer_bytes(&link->queue);
    for (record next; record_take(&in, &next); newest = next) {
        *before = newest;
    }
    return newest;
}

static void drop_newest(worker_link *link, const record *newest)
{
    link->queue.size -= sizeof(record_head) + newest->value.size;
}

void command_take_back(worker_link *link)
{
    record newest = find_newest(link, &(record){0});
    drop_newest(link, &newest);
}

/* Leaves the operands at the action columns. False if the actions are not columns. */
static bool open_step(const worker_link *link, const record *queued, journal_entry *entry)
{
    vecenv_bytes options;
    return queued->part == VECENV_OP_STEP &&
           entry_of_command(COMMAND_STEP, queued->value, link->env_count, entry) &&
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
void command_merge_queued(worker_link *link)
{
    record before = {0};
    record newest = find_newest(link, &before);
    journal_entry into;
    journal_entry from;
    if (!open_step(link, &before, &into) || !open_step(link, &newest, &from) ||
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
    drop_newest(link, &newest);
}

vecenv_op command_dequeue(vecenv_pool *pool, worker_link *link)
{
    vecenv_bytes rest = buffer_bytes(&link->queue);
    record oldest;
    if (!record_take(&rest, &oldest)) {
        return VECENV_OP_NONE;
    }
    buffer_clear(&link->command);
    buffer_append(&link->command, oldest.value.data, oldest.value.size);
    if (link->command.failed) {
        pool_out_of_memory(pool);
        return VECENV_OP_NONE;
    }
    memcpy(pool->selected + link->first_env, link_tasks(link), link->env_count);
    buffer_drop_front(&link->queue, link->queue.size - rest.size);
    return (vecenv_op)oldest.part;
}
