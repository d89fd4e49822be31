/* Growing byte buffers, and shorthands from value.c for the commonest MessagePack tokens. */
#ifndef IPC_BUFFER_H
#define IPC_BUFFER_H

#include <string.h>
#include <vecenv/value.h>

bool buffer_grow(vecenv_buffer *buffer, size_t extra);

/* Makes the buffer `size` bytes longer and returns the new bytes, or NULL. */
static inline uint8_t *buffer_extend(vecenv_buffer *buffer, size_t size)
{
    bool fits = buffer->data && size <= buffer->capacity - buffer->size;
    if (buffer->failed || (!fits && !buffer_grow(buffer, size))) {
        return NULL;
    }
    buffer->size += size;
    return buffer->data + buffer->size - size;
}

static inline void buffer_append(vecenv_buffer *buffer, const void *data, size_t size)
{
    uint8_t *end = size ? buffer_extend(buffer, size) : NULL;
    if (end) {
        memcpy(end, data, size);
    }
}

static inline vecenv_bytes buffer_bytes(const vecenv_buffer *buffer)
{
    return (vecenv_bytes){buffer->data, buffer->size};
}

static inline vecenv_bytes string_bytes(const char *string)
{
    return (vecenv_bytes){(const uint8_t *)string, strlen(string)};
}

static inline bool are_same_bytes(vecenv_bytes one, vecenv_bytes other)
{
    return one.size == other.size && (one.size == 0 || memcmp(one.data, other.data, one.size) == 0);
}

/* Takes `size` raw bytes off `in`. NULL if there are fewer. */
static inline const uint8_t *bytes_take(vecenv_bytes *in, size_t size)
{
    if (size > in->size || !in->data) {
        return NULL;
    }
    in->data += size;
    in->size -= size;
    return in->data - size;
}

/* Empties the buffer, and gives back the memory that one outsized message left behind. */
void buffer_clear(vecenv_buffer *buffer);

/* The same, where the size of the next message is known. */
void buffer_clear_for(vecenv_buffer *buffer, size_t size);
void buffer_drop_front(vecenv_buffer *buffer, size_t size);

/* Gives back the memory beyond `capacity` bytes, or beyond its size if that is more. */
void buffer_shrink(vecenv_buffer *buffer, size_t capacity);

void write_none(vecenv_buffer *out);
void write_integer(vecenv_buffer *out, int64_t integer);
void write_boolean(vecenv_buffer *out, bool truth);
void write_binary(vecenv_buffer *out, vecenv_bytes bytes);
void write_string(vecenv_buffer *out, const char *text);
void write_header(vecenv_buffer *out, vecenv_type container, size_t size);

/* Writes an array of this dtype and shape, and returns its elements, all zeros; or NULL. */
uint8_t *write_blank_array(vecenv_buffer *out, const vecenv_value *array);

/* The bytes for one index of the first axis. */
size_t array_row_size(const vecenv_value *array);

/* Appends a value that is encoded already; "no value" becomes none. */
void write_encoded(vecenv_buffer *out, vecenv_bytes value);

/* Names travel with their terminator, so that the reader can use them in place. */
void write_name(vecenv_buffer *out, const char *name);
const char *read_name(vecenv_bytes *in);

bool read_typed(vecenv_bytes *in, vecenv_type type, vecenv_value *value);
bool find_typed(vecenv_bytes map, const char *key, vecenv_type type, vecenv_value *value);
bool have_same_value(vecenv_bytes map, vecenv_bytes other_map, const char *key);
bool string_equals(const vecenv_value *value, const char *text);
bool is_one_value(vecenv_bytes bytes);

/* One value, with no pickle in it, whose containers are nested at most `deepest` deep. */
enum { MAX_PLAIN_DEPTH = 64 };
bool is_plain_value(vecenv_bytes bytes, size_t deepest);
bool is_none(vecenv_bytes value);

#endif
