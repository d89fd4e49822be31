#include "net/server/validation.h"

enum { LONGEST_NAME = 200 };

bool allow_list_has(const allow_list *self, enum message_kind kind, const char *name)
{
    const vecenv_buffer *list = kind == COMMAND_CALL ? &self->calls : &self->sets;
    const char *const *names = (const char *const *)list->data;
    for (size_t i = 0; i < list->size / sizeof *names; i++) {
        if (strcmp(names[i], "*") == 0 ? *name != '_' : strcmp(names[i], name) == 0) {
            return true;
        }
    }
    return false;
}

static validity malformed(text *problem, const char *reason)
{
    say(problem, "%s", reason);
    return INVALID_MALFORMED;
}

static validity check_name(const rules *self, enum message_kind kind, const char *name,
                           text *problem)
{
    if (allow_list_has(self->allow_list, kind, name)) {
        return VALID;
    }
    say(problem, "the server does not allow `%.*s` to be %s; its operator can give --allow-%s",
        LONGEST_NAME, name, kind == COMMAND_CALL ? "called or read" : "set",
        kind == COMMAND_CALL ? "call" : "set");
    return INVALID_FORBIDDEN;
}

static bool take_plain(vecenv_bytes *in, vecenv_bytes *value)
{
    return vecenv_take(in, value) && is_plain_value(*value, MAX_PLAIN_DEPTH);
}

static bool take_columns(const rules *self, vecenv_bytes *in, size_t count)
{
    bool is_good =
        count == 0 || (count == self->action->leaf_count && self->action->object_count == 0);
    for (size_t i = 0; is_good && i < count; i++) {
        const vecenv_leaf *leaf = &self->action->leaves[i];
        vecenv_value column;
        is_good = read_typed(in, VECENV_ARRAY, &column) && column.ndim > 0 &&
                  column.shape[0] == self->env_count &&
                  (!self->is_native ||
                   (column.dtype == leaf->dtype && array_row_size(&column) == leaf->row_size));
    }
    return is_good;
}

static bool has_name(enum message_kind kind)
{
    return kind == COMMAND_CALL || kind == COMMAND_SET_ATTR;
}

static bool are_sound_tasks(const rules *self, const journal_entry *entry)
{
    uint8_t highest = is_step_or_reset(entry->kind) ? TASK_REOPEN
                      : has_name(entry->kind)       ? TASK_RUN
                                                    : TASK_WITHOUT_EPISODE;
    bool is_good = entry->tasks.size == self->env_count;
    for (size_t env = 0; is_good && env < entry->tasks.size; env++) {
        uint8_t task = entry->tasks.data[env];
        is_good = task <= highest && !(task == TASK_RUN && entry->kind == COMMAND_RESET);
    }
    return is_good;
}

/* Checks a command, whether it is new or from a replay log. */
static validity check_entry(const rules *self, const journal_entry *entry, text *problem)
{
    const command_head *head = &entry->head;
    bool is_step = entry->kind == COMMAND_STEP;
    vecenv_bytes in = entry->operands;
    vecenv_bytes value;
    const char *name = read_name(&in);
    if (entry->kind < COMMAND_RESET || entry->kind > COMMAND_SAVE || !name ||
        !take_plain(&in, &value)) {
        return malformed(problem, "a command's kind, name or options are malformed");
    }
    if (!are_sound_tasks(self, entry)) {
        return malformed(problem,
                         "\"tasks\" must have a byte for each env, of those that the op takes");
    }
    bool has_actions = head->action_count > 0 ? !head->has_arguments
                                              : (self->is_native ? self->action->leaf_count == 0
                                                                 : head->has_arguments);
    if (!(is_step ? has_actions : head->action_count == 0 && !head->reset_finished) ||
        !take_columns(self, &in, head->action_count)) {
        return malformed(problem, "a step, and no other op, takes an action column for each leaf, "
                                  "with a row for each env; or for Python envs, \"arguments\"");
    }
    bool is_whole =
        head->has_arguments || is_step_or_reset(entry->kind) || entry->kind == COMMAND_SAVE;
    for (uint32_t env = 0; is_whole && head->has_arguments && env < self->env_count; env++) {
        is_whole = take_plain(&in, &value);
    }
    if (!is_whole || in.size > 0) {
        return malformed(problem, "\"arguments\" must have a plain value for each env");
    }
    return has_name(entry->kind) ? check_name(self, entry->kind, name, problem) : VALID;
}

/* For a load that check_entry has passed: writes its operands with the states unsealed. */
static validity open_states(const rules *self, const journal_entry *entry, vecenv_buffer *out,
                            text *problem)
{
    vecenv_bytes in = entry->operands;
    vecenv_bytes value;
    for (int field = 0; field < 2 && vecenv_take(&in, &value); field++) {
        write_encoded(out, value);
    }
    for (size_t env = 0; env < entry->tasks.size && vecenv_take(&in, &value); env++) {
        vecenv_value sealed;
        if (entry->tasks.data[env] == TASK_SKIP) {
            write_none(out);
        } else if (!read_typed(&value, VECENV_BINARY, &sealed)) {
            return malformed(problem, "a load takes a sealed state for each of its envs");
        } else if (!seal_open(self->seal, SEAL_STATE, (vecenv_bytes){sealed.data, sealed.size},
                              out)) {
            return VALID_BUT_FOREIGN;
        }
    }
    return VALID;
}

/* Likewise for a save and its replay log. A foreign log saves no episode, which is no error. */
static validity open_log(const rules *self, const journal_entry *entry, vecenv_buffer *out,
                         text *problem)
{
    vecenv_bytes in = entry->operands;
    vecenv_value given;
    write_name(out, read_name(&in));
    if (entry->head.has_arguments || !read_typed(&in, VECENV_BINARY, &given)) {
        return malformed(problem, "a save takes a replay log as its options, and no arguments");
    }
    vecenv_buffer log = {0};
    validity verdict =
        validate_replay_log(self, (vecenv_bytes){given.data, given.size}, &log, problem);
    write_binary(out, buffer_bytes(&log));
    vecenv_buffer_free(&log);
    return verdict == VALID_BUT_FOREIGN ? VALID : verdict;
}

/* `entry` points into `command`. */
static validity open_operands(const rules *self, const journal_entry *entry, vecenv_buffer *command,
                              text *problem)
{
    vecenv_buffer opened = {0};
    validity verdict =
        (entry->kind == COMMAND_LOAD ? open_states : open_log)(self, entry, &opened, problem);
    command->size -= entry->operands.size;
    buffer_append(command, opened.data, opened.size);
    if (opened.failed || command->failed) {
        verdict = malformed(problem, "a command does not fit in the server's memory");
    }
    vecenv_buffer_free(&opened);
    return verdict;
}

static bool write_column(vecenv_bytes *forms, message *frames, vecenv_buffer *out)
{
    fields form;
    vecenv_bytes frame;
    vecenv_bytes lengths;
    if (!fields_take(forms, &form) || !message_take_frame(frames, &frame)) {
        return false;
    }
    vecenv_value column = {.type = VECENV_ARRAY, .data = frame.data};
    column.dtype = (vecenv_dtype)field_integer(&form, "dtype", 0, VECENV_FLOAT64, -1);
    size_t ndim = field_list(&form, "shape", &lengths);
    size_t size = vecenv_dtype_size(column.dtype);
    for (vecenv_value length; column.ndim < ndim; column.ndim++) {
        if (ndim > VECENV_MAX_DIMS || !read_typed(&lengths, VECENV_INTEGER, &length) ||
            (uint64_t)length.integer > UINT32_MAX || size * (size_t)length.integer > UINT32_MAX) {
            return false;
        }
        size *= (size_t)length.integer;
        column.shape[column.ndim] = (uint32_t)length.integer;
    }
    if (form.bad || size != frame.size) {
        return false;
    }
    vecenv_write(out, &column);
    return true;
}

/* With its terminator, as write_name does. */
static bool write_given_name(vecenv_bytes name, vecenv_buffer *out)
{
    vecenv_buffer copy = {0};
    buffer_append(&copy, name.data, name.size);
    buffer_append(&copy, "", 1);
    write_binary(out, buffer_bytes(&copy));
    out->failed |= copy.failed;
    vecenv_buffer_free(&copy);
    return !memchr(name.data, '\0', name.size);
}

validity validate_command(const rules *self, enum message_kind kind, fields *item, message *frames,
                          vecenv_buffer *out, text *problem)
{
    vecenv_bytes forms;
    vecenv_bytes arguments;
    size_t columns = field_list(item, "actions", &forms);
    command_head head = {.action_count = (uint32_t)columns,
                         .has_arguments = field_list(item, "arguments", &arguments) > 0,
                         .reset_finished = field_flag(item, "autoreset"),
                         .wants_checkpoints = field_flag(item, "checkpoint"),
                         .wants_standby = field_flag(item, "standby")};
    buffer_append(out, &head, sizeof head);
    vecenv_bytes tasks = field_span(item, "tasks", VECENV_BINARY);
    uint8_t *own_tasks = buffer_extend(out, self->env_count);
    if (own_tasks && tasks.size == self->env_count) {
        memcpy(own_tasks, tasks.data, tasks.size);
    } else if (own_tasks) {
        memset(own_tasks, kind == COMMAND_RESET ? TASK_RESET : TASK_RUN, self->env_count);
        item->bad = tasks.size > 0 ? "tasks" : item->bad;
    }
    if (!write_given_name(field_span(item, "name", VECENV_STRING), out)) {
        item->bad = "name";
    }
    write_encoded(out, field_value(item, "options"));
    for (size_t i = 0; i < columns && !item->bad; i++) {
        item->bad = write_column(&forms, frames, out) ? NULL : "actions";
    }
    buffer_append(out, arguments.data, head.has_arguments ? arguments.size : 0);
    if (item->bad) {
        say(problem, "\"%s\" has the wrong type or size", item->bad);
        return INVALID_MALFORMED;
    }
    journal_entry entry;
    if (out->failed || !entry_of_command(kind, buffer_bytes(out), self->env_count, &entry)) {
        return malformed(problem, "a command does not fit in the server's memory");
    }
    validity verdict = check_entry(self, &entry, problem);
    return verdict == VALID && kind >= COMMAND_LOAD ? open_operands(self, &entry, out, problem)
                                                    : verdict;
}

/* Replay logs */

typedef struct log_copy {
    const rules *rules;
    vecenv_bytes in;
    vecenv_buffer *out;
    text *problem;
    bool drops_replay;
    validity verdict;
    vecenv_buffer opened;
    vecenv_buffer operands;
    vecenv_buffer states;
} log_copy;

static uint32_t unit_count(const rules *self)
{
    return self->is_native ? 1 : self->env_count;
}

/* Copies one token. */
static bool copy_typed(log_copy *self, vecenv_type type, bool may_be_none, vecenv_value *value)
{
    if (!vecenv_read(&self->in, value) ||
        (value->type != type && !(may_be_none && value->type == VECENV_NONE))) {
        return false;
    }
    vecenv_write(self->out, value);
    return true;
}

static bool copy_list(log_copy *self, size_t size)
{
    vecenv_value list;
    return copy_typed(self, VECENV_LIST, false, &list) && list.size == size;
}

static bool unseal(log_copy *self, seal_purpose purpose, vecenv_bytes sealed)
{
    buffer_clear(&self->opened);
    if (!seal_open(self->rules->seal, purpose, sealed, &self->opened)) {
        self->verdict = VALID_BUT_FOREIGN;
    }
    return self->verdict == VALID;
}

static bool copy_unit(log_copy *self)
{
    vecenv_value value;
    vecenv_value checkpoint;
    if (!copy_list(self, UNIT_FIELDS) || !copy_typed(self, VECENV_INTEGER, false, &value) ||
        !copy_typed(self, VECENV_BOOLEAN, false, &value) ||
        !read_typed(&self->in, VECENV_BOOLEAN, &value) || !vecenv_read(&self->in, &checkpoint) ||
        (checkpoint.type != VECENV_NONE && checkpoint.type != VECENV_BINARY)) {
        return false;
    }
    write_boolean(self->out, value.integer && !self->drops_replay);
    if (checkpoint.type == VECENV_NONE || self->drops_replay) {
        write_none(self->out);
        return true;
    }
    if (!unseal(self, SEAL_CHECKPOINT, (vecenv_bytes){checkpoint.data, checkpoint.size})) {
        return false;
    }
    /* An authentic checkpoint may still be of a block of another size. */
    vecenv_bytes opened = buffer_bytes(&self->opened);
    size_t envs = self->rules->env_count / unit_count(self->rules);
    write_encoded(self->out, opened);
    return read_typed(&opened, VECENV_LIST, &value) && value.size == 1 + 2 * envs;
}

static bool copy_env(log_copy *self)
{
    vecenv_value value;
    bool is_good = copy_list(self, ENV_FIELDS);
    for (int seed = 0; seed < 2; seed++) {
        is_good = is_good && copy_typed(self, VECENV_INTEGER, true, &value) &&
                  (value.type == VECENV_NONE || value.integer >= 0);
    }
    is_good = is_good && copy_typed(self, VECENV_BOOLEAN, false, &value) &&
              copy_typed(self, VECENV_BOOLEAN, false, &value) &&
              copy_typed(self, VECENV_LIST, false, &value);
    for (size_t left = is_good ? value.size : 0; is_good && left > 0; left--) {
        sticky_call call;
        is_good =
            sticky_call_take(&self->in, &call) && is_plain_value(call.value, MAX_PLAIN_DEPTH) &&
            has_name(call.kind) &&
            (self->verdict = check_name(self->rules, call.kind, call.name, self->problem)) == VALID;
        if (is_good) {
            sticky_call_write(self->out, &call);
        }
    }
    return is_good;
}

static bool copy_entry(log_copy *self)
{
    journal_entry entry;
    if (!entry_take(&self->in, &entry, &self->operands) || entry.kind == COMMAND_SAVE ||
        (entry.digests.size > 0 &&
         entry.digests.size != unit_count(self->rules) * sizeof(unit_digest))) {
        return false;
    }
    self->verdict = check_entry(self->rules, &entry, self->problem);
    if (self->verdict == VALID && entry.kind == COMMAND_LOAD) {
        buffer_clear(&self->states);
        self->verdict = open_states(self->rules, &entry, &self->states, self->problem);
        self->out->failed |= self->states.failed;
        entry.operands = buffer_bytes(&self->states);
    }
    if (self->verdict != VALID) {
        return false;
    }
    if (entry.draws.size > 0) {
        if (!unseal(self, SEAL_DRAWS, entry.draws)) {
            return false;
        }
        entry.draws = buffer_bytes(&self->opened);
    }
    entry_write(self->out, &entry);
    return true;
}

static bool copy_log(log_copy *self)
{
    replay_plan plan;
    bool has_plan;
    if (!plan_take(&self->in, &plan, &has_plan)) {
        return false;
    }
    write_header(self->out, VECENV_LIST, 3 + has_plan);
    if (has_plan) {
        plan_write(self->out, &plan);
    }
    bool is_good = copy_list(self, unit_count(self->rules));
    for (uint32_t unit = 0; is_good && unit < unit_count(self->rules); unit++) {
        is_good = copy_unit(self);
    }
    is_good = is_good && copy_list(self, self->rules->env_count);
    for (uint32_t env = 0; is_good && env < self->rules->env_count; env++) {
        is_good = copy_env(self);
    }
    vecenv_value entries;
    if (!is_good || !read_typed(&self->in, VECENV_LIST, &entries)) {
        return false;
    }
    write_header(self->out, VECENV_LIST, self->drops_replay ? 0 : entries.size);
    for (size_t i = 0; is_good && !self->drops_replay && i < entries.size; i++) {
        is_good = copy_entry(self);
    }
    return is_good && (self->drops_replay || self->in.size == 0) && !self->out->failed;
}

static validity try_copy(const rules *self, vecenv_bytes replay_log, bool drops_replay,
                         vecenv_buffer *out, text *problem)
{
    log_copy copy = {.rules = self,
                     .in = replay_log,
                     .out = out,
                     .problem = problem,
                     .drops_replay = drops_replay};
    buffer_clear(out);
    bool is_whole = copy_log(&copy);
    vecenv_buffer_free(&copy.opened);
    vecenv_buffer_free(&copy.operands);
    vecenv_buffer_free(&copy.states);
    return is_whole || copy.verdict != VALID ? copy.verdict
                                             : malformed(problem, "a replay log is malformed");
}

validity validate_replay_log(const rules *self, vecenv_bytes replay_log, vecenv_buffer *out,
                             text *problem)
{
    validity verdict = try_copy(self, replay_log, false, out, problem);
    if (verdict != VALID_BUT_FOREIGN) {
        return verdict;
    }
    verdict = try_copy(self, replay_log, true, out, problem);
    return verdict == VALID ? VALID_BUT_FOREIGN : verdict;
}
