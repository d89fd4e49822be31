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
    buffer_clear_for(buffer, buffer->size > 0 ? buffer->size : buffer->capacity);
}

void buffer_clear_for(vecenv_buffer *buffer, size_t size)
{
    if (buffer->capacity > KEPT_CAPACITY && size < buffer->capacity / 16) {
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

void buffer_shrink(vecenv_buffer *buffer, size_t capacity)
{
    capacity = capacity > buffer->size ? capacity : buffer->size;
    capacity = capacity > FIRST_CAPACITY ? capacity : FIRST_CAPACITY;
    uint8_t *data = capacity < buffer->capacity ? realloc(buffer->data, capacity) : NULL;
    if (data) {
        buffer->data = data;
        buffer->capacity = capacity;
    }
}
