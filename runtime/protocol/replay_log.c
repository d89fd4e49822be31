#include "runtime/protocol/replay_log.h"

static bool take_integers(vecenv_bytes *in, size_t fields, uint64_t *integers, size_t count)
{
    vecenv_value value;
    bool is_whole = read_typed(in, VECENV_LIST, &value) && value.size == fields;
    for (size_t i = 0; is_whole && i < count; i++) {
        is_whole = read_typed(in, VECENV_INTEGER, &value);
        integers[i] = (uint64_t)value.integer;
    }
    return is_whole;
}

static bool take_binary(vecenv_bytes *in, vecenv_bytes *bytes)
{
    vecenv_value value;
    if (!read_typed(in, VECENV_BINARY, &value)) {
        return false;
    }
    *bytes = (vecenv_bytes){value.data, value.size};
    return true;
}

/* A step's operands usually end in a column of small int64 actions. If each fits in a byte, that is
 * how they are stored. */
static void write_operands(vecenv_buffer *out, vecenv_bytes operands, size_t count)
{
    enum { MIN_WORDS = 16 };
    size_t mark = out->size;
    if (count >= MIN_WORDS && operands.size >= count * sizeof(uint64_t)) {
        size_t head = operands.size - count * sizeof(uint64_t);
        const uint8_t *words = operands.data + head;
        write_binary(out, (vecenv_bytes){operands.data, head});
        write_binary(out, (vecenv_bytes){words, count});
        if (out->failed) {
            return;
        }
        uint8_t *restrict bytes = out->data + out->size - count;
        uint64_t all = 0;
        for (size_t i = 0; i < count; i++) {
            uint64_t word;
            memcpy(&word, words + i * sizeof word, sizeof word);
            all |= word;
            bytes[i] = (uint8_t)word;
        }
        if (all <= UINT8_MAX) {
            return;
        }
    }
    out->size = mark;
    write_binary(out, operands);
    write_binary(out, (vecenv_bytes){0});
}

static bool take_operands(vecenv_bytes *in, size_t env_count, vecenv_bytes *operands,
                          vecenv_buffer *room)
{
    vecenv_bytes small;
    if (!take_binary(in, operands) || !take_binary(in, &small)) {
        return false;
    }
    if (small.size > env_count) {
        return false;
    }
    if (small.size > 0) {
        room->size = 0;
        buffer_append(room, operands->data, operands->size);
        for (size_t i = 0; i < small.size; i++) {
            buffer_append(room, &(uint64_t){small.data[i]}, sizeof(uint64_t));
        }
        *operands = buffer_bytes(room);
    }
    return !room->failed;
}

void entry_write(vecenv_buffer *out, const journal_entry *entry)
{
    write_header(out, VECENV_LIST, ENTRY_FIELDS);
    write_integer(out, (int64_t)entry->number);
    write_integer(out, entry->kind);
    write_integer(out, entry->head.action_count);
    write_integer(out, entry->head.has_arguments);
    write_integer(out, entry->head.reset_finished);
    write_binary(out, entry->tasks);
    write_operands(out, entry->operands, entry->head.action_count ? entry->tasks.size : 0);
    write_binary(out, entry->digests);
    write_binary(out, entry->draws);
}

bool entry_take(vecenv_bytes *in, journal_entry *entry, vecenv_buffer *room)
{
    uint64_t fields[5];
    if (!take_integers(in, ENTRY_FIELDS, fields, 5)) {
        return false;
    }
    *entry = (journal_entry){.number = fields[0],
                             .kind = (enum message_kind)fields[1],
                             .head = {.action_count = (uint32_t)fields[2],
                                      .has_arguments = fields[3] != 0,
                                      .reset_finished = fields[4] != 0}};
    return take_binary(in, &entry->tasks) &&
           take_operands(in, entry->tasks.size, &entry->operands, room) &&
           take_binary(in, &entry->digests) && take_binary(in, &entry->draws);
}

bool entry_of_command(enum message_kind kind, vecenv_bytes command, uint32_t env_count,
                      journal_entry *entry)
{
    const uint8_t *head = bytes_take(&command, sizeof entry->head);
    const uint8_t *tasks = bytes_take(&command, env_count);
    *entry = (journal_entry){.kind = kind, .tasks = {tasks, env_count}, .operands = command};
    if (head) {
        memcpy(&entry->head, head, sizeof entry->head);
    }
    return head && tasks;
}

void plan_write(vecenv_buffer *out, const replay_plan *plan)
{
    const uint64_t fields[PLAN_FIELDS] = {plan->source, plan->end, plan->entropy, plan->age};
    write_header(out, VECENV_LIST, PLAN_FIELDS);
    for (size_t i = 0; i < PLAN_FIELDS; i++) {
        write_integer(out, (int64_t)fields[i]);
    }
}

bool plan_take(vecenv_bytes *in, replay_plan *plan, bool *has_plan)
{
    vecenv_value head;
    uint64_t fields[PLAN_FIELDS] = {SOURCE_COMPLETE};
    if (!read_typed(in, VECENV_LIST, &head) || (head.size != 3 && head.size != 4)) {
        return false;
    }
    *has_plan = head.size == 4;
    bool is_whole = !*has_plan || take_integers(in, PLAN_FIELDS, fields, PLAN_FIELDS);
    *plan = (replay_plan){fields[0], fields[1], fields[2], fields[3]};
    return is_whole && plan->source <= SOURCE_PARTIAL;
}

vecenv_bytes split_reset_argument(vecenv_bytes argument, vecenv_bytes *options)
{
    vecenv_bytes seed;
    vecenv_bytes own;
    if (!vecenv_find(argument, "seed", &seed) || !vecenv_find(argument, "options", &own)) {
        return argument;
    }
    *options = own;
    return seed;
}

void write_seed(vecenv_buffer *out, int64_t seed)
{
    if (seed == VECENV_NO_SEED) {
        write_none(out);
    } else {
        write_integer(out, seed);
    }
}

void sticky_call_write(vecenv_buffer *out, const sticky_call *call)
{
    write_header(out, VECENV_LIST, STICKY_CALL_FIELDS);
    write_integer(out, (int64_t)call->number);
    write_integer(out, call->kind);
    write_name(out, call->name);
    write_encoded(out, call->value);
}

bool sticky_call_take(vecenv_bytes *in, sticky_call *call)
{
    uint64_t fields[2];
    if (!take_integers(in, STICKY_CALL_FIELDS, fields, 2)) {
        return false;
    }
    *call = (sticky_call){fields[0], (enum message_kind)fields[1], read_name(in), {0}};
    return call->name && vecenv_take(in, &call->value);
}
