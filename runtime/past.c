#include "runtime/past.h"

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

void entry_write(vecenv_buffer *out, const journal_entry *entry)
{
    write_header(out, VECENV_LIST, ENTRY_FIELDS);
    write_integer(out, (int64_t)entry->number);
    write_integer(out, entry->kind);
    write_integer(out, entry->head.action_count);
    write_integer(out, entry->head.has_arguments);
    write_integer(out, entry->head.reset_finished);
    write_binary(out, entry->tasks);
    write_binary(out, entry->operands);
    write_binary(out, entry->digests);
    write_binary(out, entry->draws);
}

bool entry_take(vecenv_bytes *in, journal_entry *entry)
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
    return take_binary(in, &entry->tasks) && take_binary(in, &entry->operands) &&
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

void order_write(vecenv_buffer *out, const standing_order *order)
{
    write_header(out, VECENV_LIST, ORDER_FIELDS);
    write_integer(out, (int64_t)order->number);
    write_integer(out, order->kind);
    write_name(out, order->name);
    write_encoded(out, order->value);
}

bool order_take(vecenv_bytes *in, standing_order *order)
{
    uint64_t fields[2];
    if (!take_integers(in, ORDER_FIELDS, fields, 2)) {
        return false;
    }
    *order = (standing_order){fields[0], (enum message_kind)fields[1], read_name(in), {0}};
    return order->name && vecenv_take(in, &order->value);
}
