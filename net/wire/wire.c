#include "net/wire/wire.h"

#include "runtime/protocol/config.h"

/* These numbers cross as they are. A new part or step record needs a number of its own on the
 * wire. */
_Static_assert(VECENV_PART_ERROR == 5 && RECORD_OUTCOME == 6 && RECORD_RESETS == 13 &&
                   RECORD_STATE == 20,
               "see docs/reference/protocol.md");
_Static_assert(TASK_REOPEN == 3 && LOSS_FOREIGN == 4, "see docs/reference/protocol.md");

bool fields_take(vecenv_bytes *in, fields *self)
{
    vecenv_value token;
    self->count = 0;
    self->bad = NULL;
    if (!read_typed(in, VECENV_MAP, &token) || token.size > MAX_FIELDS) {
        return false;
    }
    for (size_t count = token.size; self->count < count; self->count++) {
        if (!read_typed(in, VECENV_STRING, &token) ||
            !vecenv_take(in, &self->values[self->count])) {
            return false;
        }
        self->keys[self->count] = (vecenv_bytes){token.data, token.size};
    }
    return true;
}

vecenv_bytes field_value(const fields *self, const char *key)
{
    size_t size = strlen(key);
    for (size_t i = 0; i < self->count; i++) {
        if (self->keys[i].size == size && memcmp(self->keys[i].data, key, size) == 0) {
            return is_none(self->values[i]) ? (vecenv_bytes){0} : self->values[i];
        }
    }
    return (vecenv_bytes){0};
}

/* Leaves `rest` after the field's first token. */
static bool find(fields *self, const char *key, vecenv_type type, vecenv_value *value,
                 vecenv_bytes *rest)
{
    *rest = field_value(self, key);
    if (rest->size == 0) {
        return false;
    }
    if (!read_typed(rest, type, value)) {
        self->bad = key;
        return false;
    }
    return true;
}

bool field_is(const fields *self, const char *key, const char *string)
{
    vecenv_bytes in = field_value(self, key);
    vecenv_value value;
    return vecenv_read(&in, &value) && string_equals(&value, string);
}

int64_t field_integer(fields *self, const char *key, int64_t least, int64_t most, int64_t fallback)
{
    vecenv_value value;
    int64_t integer =
        find(self, key, VECENV_INTEGER, &value, &(vecenv_bytes){0}) ? value.integer : fallback;
    if (integer < least || integer > most) {
        self->bad = key;
        return least;
    }
    return integer;
}

bool field_flag(fields *self, const char *key)
{
    vecenv_value value;
    return find(self, key, VECENV_BOOLEAN, &value, &(vecenv_bytes){0}) && value.integer;
}

double field_real(fields *self, const char *key)
{
    vecenv_bytes in = field_value(self, key);
    vecenv_value value;
    if (read_typed(&in, VECENV_INTEGER, &value)) {
        return (double)value.integer;
    }
    if (!find(self, key, VECENV_REAL, &value, &in)) {
        return 0;
    }
    self->bad = value.real == value.real ? self->bad : key;
    return value.real == value.real ? value.real : 0;
}

vecenv_bytes field_span(fields *self, const char *key, vecenv_type type)
{
    vecenv_value value;
    return find(self, key, type, &value, &(vecenv_bytes){0})
               ? (vecenv_bytes){value.data, value.size}
               : (vecenv_bytes){(const uint8_t *)"", 0};
}

size_t field_list(fields *self, const char *key, vecenv_bytes *items)
{
    vecenv_value value;
    return find(self, key, VECENV_LIST, &value, items) ? value.size : 0;
}

size_t field_choice(fields *self, const char *key, const char *const *names, size_t count)
{
    vecenv_value value;
    bool is_string = find(self, key, VECENV_STRING, &value, &(vecenv_bytes){0});
    for (size_t i = 0; is_string && i < count; i++) {
        if (string_equals(&value, names[i])) {
            return i;
        }
    }
    self->bad = key;
    return count;
}

const char *message_read(message *self, const vecenv_bytes *frames, size_t count, uint64_t longest,
                         text *problem)
{
    self->token = (vecenv_bytes){0};
    uint64_t size = 0;
    for (size_t i = 0; i < count && i < MAX_FRAMES; i++) {
        size += frames[i].size;
    }
    if (count > MAX_FRAMES || size > longest) {
        say(problem, "a message may have %d frames and %llu bytes at most", MAX_FRAMES,
            (unsigned long long)longest);
        return "too_large";
    }
    vecenv_bytes in = count > 0 ? frames[0] : (vecenv_bytes){0};
    if (!is_plain_value(in, MAX_PLAIN_DEPTH) || !fields_take(&in, &self->header)) {
        say(problem,
            "a header must be one MessagePack map of at most %d string keys, nested at "
            "most %d deep, with no pickle in it",
            MAX_FIELDS, MAX_PLAIN_DEPTH);
        return "malformed";
    }
    if (field_u32(&self->header, "version", 0) != WIRE_VERSION) {
        say(problem, "vecenv %s speaks version %d of the protocol, and no other", VECENV_VERSION,
            WIRE_VERSION);
        return "version";
    }
    vecenv_bytes token = field_span(&self->header, "pool", VECENV_BINARY);
    if (self->header.bad || (token.size != 0 && token.size != TOKEN_SIZE)) {
        say(problem, "\"pool\" must be a binary of %d bytes", TOKEN_SIZE);
        return "malformed";
    }
    self->token = token;
    self->frames = frames + 1;
    self->frames_left = count - 1;
    return NULL;
}

bool message_take_frame(message *self, vecenv_bytes *frame)
{
    if (self->frames_left == 0) {
        return false;
    }
    self->frames_left--;
    *frame = *self->frames++;
    return true;
}

void map_envelope(container header, const char *type, const uint8_t *token)
{
    map_integer(header, "version", WIRE_VERSION);
    map_string(header, "type", type);
    if (token) {
        map_span(header, "pool", VECENV_BINARY, (vecenv_bytes){token, TOKEN_SIZE});
    }
}

const char *const command_names[] = {"restore",  "reset", "step", "call",
                                     "set_attr", "load",  "save"};

static const char *const cause_names[] = {
    [CAUSE_OWN] = "own",
    [CAUSE_DEADLINE] = "deadline",
    [CAUSE_ABANDONED] = "abandoned",
    [CAUSE_SILENT] = "silent",
    [CAUSE_CORRUPT] = "corrupt",
    [CAUSE_RAISED] = "raised",
    [CAUSE_BAD_START] = "bad_start",
    [CAUSE_NO_FORK] = "no_fork",
    [CAUSE_KERNEL_OOM] = "kernel_oom",
    [CAUSE_MEMORY_LIMIT] = "memory_limit",
    [CAUSE_RECYCLED] = "recycled",
    [CAUSE_SERVER_LOST] = "own", /* only a client can tell */
    [CAUSE_IDLE] = "idle",
    [CAUSE_BAD_RESTORE] = "bad_restore",
    [CAUSE_UNFIT] = "unfit",
    [CAUSE_UNSAFE_REPLAY] = "unsafe_replay",
};
enum { CAUSE_COUNT = sizeof cause_names / sizeof cause_names[0] };

const char *cause_name(uint32_t cause)
{
    return cause_names[cause < CAUSE_COUNT ? cause : CAUSE_OWN];
}

/* A cause from a later release counts as the worker's own. */
death_cause field_cause(fields *self)
{
    const char *bad = self->bad;
    size_t cause = field_choice(self, "cause", cause_names, CAUSE_COUNT);
    self->bad = bad;
    return cause < CAUSE_COUNT ? (death_cause)cause : CAUSE_OWN;
}

void notice_write(container item, const notice *news, vecenv_bytes stack)
{
    map_integer(item, "pid", news->pid);
    map_integer(item, "phase", news->phase);
    map_integer(item, "env", news->env);
    map_real(item, "seconds", news->seconds);
    map_span(item, "stack", VECENV_BINARY, stack);
    if (news->kind == NOTICE_DIED) {
        map_string(item, "cause", cause_name(news->cause));
        map_integer(item, "signal", news->signal);
        map_integer(item, "exit_code", news->exit_code);
        map_integer(item, "rss_bytes", (int64_t)news->rss_bytes);
        map_flag(item, "gave_up", news->gave_up);
    } else {
        map_real(item, "cpu_share", news->cpu_share);
    }
    map_integer(item, "held_bytes", (int64_t)news->memory.held);
    map_real(item, "growth", news->memory.growth);
    map_integer(item, "left_bytes", (int64_t)news->memory.left);
    map_integer(item, "total_bytes", (int64_t)news->memory.total);
    map_flag(item, "container", news->memory.is_container);
}

static int32_t field_i32(fields *self, const char *key, int32_t fallback)
{
    return (int32_t)field_integer(self, key, INT32_MIN, INT32_MAX, fallback);
}

void notice_read(fields *item, notice *news, vecenv_bytes *stack)
{
    news->pid = (int32_t)field_integer(item, "pid", 0, INT32_MAX, 0);
    news->phase = field_u32(item, "phase", VECENV_PHASE_IDLE);
    news->env = field_i32(item, "env", NO_ENV);
    news->seconds = field_real(item, "seconds");
    news->cause = field_cause(item);
    news->signal = field_i32(item, "signal", 0);
    news->exit_code = field_i32(item, "exit_code", -1);
    news->rss_bytes = field_u64(item, "rss_bytes");
    news->gave_up = field_flag(item, "gave_up");
    news->cpu_share = field_real(item, "cpu_share");
    news->memory = (memory_facts){.held = field_u64(item, "held_bytes"),
                                  .growth = field_real(item, "growth"),
                                  .left = field_u64(item, "left_bytes"),
                                  .total = field_u64(item, "total_bytes"),
                                  .is_container = field_flag(item, "container")};
    *stack = field_span(item, "stack", VECENV_BINARY);
    stack->size = stack->size < STACK_KEPT ? stack->size : STACK_KEPT;
}

void settings_write(container header, const vecenv_config *config)
{
    for (const option_spec *option = option_table; option->name; option++) {
        if (option->is_in_hello) {
            option_write(option, config, map_add(header, option->name));
        }
    }
}

void settings_read(fields *header, vecenv_config *config)
{
    *config = (vecenv_config){0};
    for (const option_spec *option = option_table; option->name; option++) {
        if (option->is_in_hello &&
            !option_read(option, config, field_value(header, option->name))) {
            header->bad = option->name;
        }
    }
}
