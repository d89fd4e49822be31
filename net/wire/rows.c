#include "net/wire/rows.h"

/* Returns the length of the run of envs that have the same task as `env`. */
static size_t run_from(vecenv_bytes tasks, size_t env)
{
    size_t end = env + 1;
    while (end < tasks.size && tasks.data[end] == tasks.data[env]) {
        end++;
    }
    return end - env;
}

static size_t count_rows(vecenv_bytes tasks)
{
    size_t count = 0;
    for (size_t env = 0; env < tasks.size; env++) {
        count += tasks.data[env] != TASK_SKIP;
    }
    return count;
}

void rows_pack(const rows *self, loan *slots, outgoing *out)
{
    size_t count = count_rows(self->tasks);
    for (size_t index = 0; index < rows_frame_count(self->observation); index++) {
        slot_column column = column_in(self->slot, self->observation, index);
        const uint8_t *own = column.base + self->first_env * column.row_size;
        if (count == self->tasks.size &&
            outgoing_lend_frame(out, slots, (vecenv_bytes){own, count * column.row_size})) {
            continue;
        }
        uint8_t *frame = outgoing_add_frame(out, count * column.row_size);
        for (size_t env = 0, run; frame && env < self->tasks.size; env += run) {
            run = count == self->tasks.size ? count : run_from(self->tasks, env);
            if (self->tasks.data[env] != TASK_SKIP) {
                frame = mempcpy(frame, own + env * column.row_size, run * column.row_size);
            }
        }
    }
}

bool rows_unpack(const rows *self, message *in)
{
    size_t count = count_rows(self->tasks);
    bool is_plain = count == self->tasks.size && !memchr(self->tasks.data, TASK_REOPEN, count);
    for (size_t index = 0; index < rows_frame_count(self->observation); index++) {
        slot_column column = column_in(self->slot, self->observation, index);
        uint8_t *own = column.base + self->first_env * column.row_size;
        vecenv_bytes frame;
        if (!message_take_frame(in, &frame) || frame.size != count * column.row_size) {
            return false;
        }
        for (size_t env = 0, run; frame.size > 0; env += run) {
            run = is_plain ? count : run_from(self->tasks, env);
            uint8_t task = self->tasks.data[env];
            const uint8_t *given =
                task == TASK_SKIP ? NULL : bytes_take(&frame, run * column.row_size);
            /* After TASK_REOPEN, the reward and the flags in the learner's slot must stay. */
            if (given && (task != TASK_REOPEN || index < self->observation->leaf_count)) {
                memcpy(own + env * column.row_size, given, run * column.row_size);
            }
        }
    }
    return true;
}
