#include "ipc/buffer.h"

#include <stdlib.h>

enum { FIRST_CAPACITY = 128, KEPT_CAPACITY = 1 << 20 };

bool buffer_grow(vecenv_buffer *buffer, size_t extra)
{
    uint8_t *data = NULL;
    size_t capacity = buffer->capacity ? 2 * buffer->capacity : FIRST_CAPACITY;
    if (extra < SIZE_MAX / 4 - buffer->size) {
        if (capacity < buffer->size + extra) {
            capacity = buffer->size + extra;
        }
        data = realloc(buffer->data, capacity);
    }
    if (!data) {
        buffer->failed = true;
        return false;
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

void vecenv_buffer_free(vecenv_buffer *buffer)
{
    free(buffer->data);
    *buffer = (vecenv_buffer){0};
}

void buffer_clear(vecenv_buffer *buffer)
{
    if (buffer->capacity > KEPT_CAPACITY && buffer->size > 0 &&
        buffer->size < buffer->capacity / 16) {
        vecenv_buffer_free(buffer);
    }
    buffer->size = 0;
    buffer->failed = false;
}

void buffer_drop_front(vecenv_buffer *buffer, size_t size)
{
    if (size > 0) {
        buffer->size -= size;
        memmove(buffer->data, buffer->data + size, buffer->size);
    }
}

void write_none(vecenv_buffer *out)
{
    vecenv_write(out, &(vecenv_value){.type = VECENV_NONE});
}

void write_integer(vecenv_buffer *out, int64_t integer)
{
    vecenv_write(out, &(vecenv_value){.type = VECENV_INTEGER, .integer = integer});
}

void write_boolean(vecenv_buffer *out, bool truth)
{
    vecenv_write(out, &(vecenv_value){.type = VECENV_BOOLEAN, .integer = truth});
}

void write_binary(vecenv_buffer *out, vecenv_bytes bytes)
{
    vecenv_write(out,
                 &(vecenv_value){.type = VECENV_BINARY, .data = bytes.data, .size = bytes.size});
}

void write_string(vecenv_buffer *out, const char *text)
{
    vecenv_write(out, &(vecenv_value){.type = VECENV_STRING, .data = text, .size = strlen(text)});
}

void write_header(vecenv_buffer *out, vecenv_type container, size_t size)
{
    vecenv_write(out, &(vecenv_value){.type = container, .size = size});
}

void write_encoded(vecenv_buffer *out, vecenv_bytes value)
{
    if (value.size == 0) {
        write_none(out);
    }
    buffer_append(out, value.data, value.size);
}

void write_name(vecenv_buffer *out, const char *name)
{
    write_binary(out, (vecenv_bytes){(const uint8_t *)name, strlen(name) + 1});
}

const char *read_name(vecenv_bytes *in)
{
    vecenv_value name;
    if (!read_typed(in, VECENV_BINARY, &name) || name.size == 0) {
        return NULL;
    }
    const char *text = name.data;
    return text[name.size - 1] == '\0' ? text : NULL;
}

bool read_typed(vecenv_bytes *in, vecenv_type type, vecenv_value *value)
{
    return vecenv_read(in, value) && value->type == type;
}

bool find_typed(vecenv_bytes map, const char *key, vecenv_type type, vecenv_value *value)
{
    vecenv_bytes found;
    return vecenv_find(map, key, &found) && read_typed(&found, type, value);
}

bool string_equals(const vecenv_value *value, const char *text)
{
    return value->type == VECENV_STRING && value->size == strlen(text) &&
           memcmp(value->data, text, value->size) == 0;
}

bool is_one_value(vecenv_bytes bytes)
{
    vecenv_bytes whole;
    return vecenv_take(&bytes, &whole) && bytes.size == 0;
}

bool is_none(vecenv_bytes value)
{
    vecenv_value token;
    return !vecenv_read(&value, &token) || token.type == VECENV_NONE;
}

bool is_plain_value(vecenv_bytes bytes, size_t deepest)
{
    size_t missing[DEEPEST_PLAIN + 1] = {1};
    size_t depth = 0;
    for (vecenv_value value; missing[depth] > 0;) {
        if (!vecenv_read(&bytes, &value) || value.type == VECENV_OPAQUE) {
            return false;
        }
        missing[depth]--;
        if (value.type == VECENV_LIST || value.type == VECENV_TUPLE || value.type == VECENV_MAP) {
            if (depth >= deepest || depth >= DEEPEST_PLAIN) {
                return false;
            }
            missing[++depth] = value.type == VECENV_MAP ? 2 * value.size : value.size;
        }
        while (depth > 0 && missing[depth] == 0) {
            depth--;
        }
    }
    return bytes.size == 0;
}
