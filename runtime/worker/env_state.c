#include "runtime/worker/env_state.h"

enum { STATE_FIELDS = 8 };

void env_state_write(vecenv_buffer *out, const env_state *state)
{
    write_header(out, VECENV_LIST, STATE_FIELDS);
    write_encoded(out, state->checkpoint);
    write_encoded(out, state->sticky_calls);
    write_encoded(out, state->commands);
    write_integer(out, state->kind);
    write_encoded(out, state->generators);
    write_boolean(out, state->were_drawn);
    write_integer(out, state->place);
    write_integer(out, state->env_count);
}

env_state env_state_read(vecenv_bytes in)
{
    env_state state;
    require(take_typed(&in, VECENV_LIST).size == STATE_FIELDS, EXIT_CORRUPT);
    state.checkpoint = take_value(&in);
    state.sticky_calls = take_value(&in);
    state.commands = take_value(&in);
    state.kind = (state_kind)take_typed(&in, VECENV_INTEGER).integer;
    state.generators = take_value(&in);
    state.were_drawn = take_typed(&in, VECENV_BOOLEAN).integer;
    state.place = (uint32_t)take_typed(&in, VECENV_INTEGER).integer;
    state.env_count = (uint32_t)take_typed(&in, VECENV_INTEGER).integer;
    return state;
}

vecenv_bytes items_of(vecenv_bytes list, size_t *count)
{
    *count = take_typed(&list, VECENV_LIST).size;
    return list;
}

void operands_move(const journal_entry *entry, uint32_t from, uint32_t to, uint32_t count,
                   vecenv_buffer *out)
{
    vecenv_bytes in = entry->operands;
    buffer_clear(out);
    write_encoded(out, take_value(&in));
    write_encoded(out, take_value(&in));
    for (uint32_t i = 0; i < entry->head.action_count; i++) {
        vecenv_value column = take_typed(&in, VECENV_ARRAY);
        require(column.ndim > 0 && column.shape[0] > from, EXIT_CORRUPT);
        size_t size = array_row_size(&column);
        column.shape[0] = count;
        uint8_t *rows = write_blank_array(out, &column);
        if (rows) {
            memcpy(rows + to * size, (const uint8_t *)column.data + from * size, size);
        }
    }
    vecenv_bytes argument = {0};
    for (uint32_t env = 0; entry->head.has_arguments && env <= from; env++) {
        argument = take_value(&in);
    }
    for (uint32_t env = 0; entry->head.has_arguments && env < count; env++) {
        write_encoded(out, env == to ? argument : (vecenv_bytes){0});
    }
    require(!out->failed, EXIT_NO_RESOURCES);
}
