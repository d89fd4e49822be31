/* Options, seeds, infos, attributes and spaces are encoded values.
 *
 * The encoding is MessagePack, with signed 64-bit integers and four extension types:
 *
 * 1. The mark of a tuple, as an extra first item of a list: one zero byte, as a fixext 1.
 * 2. An array: a byte of `vecenv_dtype`, a byte for the number of axes, a `uint32` for each axis,
 *    and the elements in C order, all little-endian.
 * 3. A scalar that keeps its dtype: as an array with no axes.
 * 4. A Python object: a pickle.
 *
 * A value is read and written one token at a time: a list or a map is a header, followed by its
 * items. So for `config.options`, write a `VECENV_MAP` and then each key and its value into a
 * `vecenv_buffer`, and pass its data and size.
 *
 * Callers allocate the three structs below, so their layout will never change.
 */
#ifndef VECENV_VALUE_H
#define VECENV_VALUE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define VECENV_MAX_DIMS 12

typedef enum vecenv_dtype {
    VECENV_BOOL = 0,
    VECENV_INT8 = 1,
    VECENV_INT16 = 2,
    VECENV_INT32 = 3,
    VECENV_INT64 = 4,
    VECENV_UINT8 = 5,
    VECENV_UINT16 = 6,
    VECENV_UINT32 = 7,
    VECENV_UINT64 = 8,
    VECENV_FLOAT16 = 9,
    VECENV_FLOAT32 = 10,
    VECENV_FLOAT64 = 11,
} vecenv_dtype;

/* Each type, and the fields of vecenv_value that it uses. */
typedef enum vecenv_type {
    VECENV_NONE = 0,
    VECENV_BOOLEAN = 1, /* integer */
    VECENV_INTEGER = 2, /* integer */
    VECENV_REAL = 3,    /* real */
    VECENV_STRING = 4,  /* data, size: UTF-8, with no terminator */
    VECENV_BINARY = 5,  /* data, size */
    VECENV_LIST = 6,    /* size items follow */
    VECENV_TUPLE = 7,   /* size items follow */
    VECENV_MAP = 8,     /* size keys follow, each with its value behind it */
    VECENV_ARRAY = 9,   /* dtype, ndim, shape, data: C order, possibly unaligned */
    VECENV_SCALAR = 10, /* dtype, data: one number that keeps its dtype */
    VECENV_OPAQUE = 11, /* data, size: a pickle, which only Python reads */
} vecenv_type;

/* One token. It owns nothing: `data` points into what was read, or at the writer's memory. */
typedef struct vecenv_value {
    vecenv_type type;
    vecenv_dtype dtype;
    int64_t integer;
    double real;
    const void *data;
    size_t size; /* for an array or a scalar: its bytes when read, ignored when written */
    uint32_t ndim;
    uint32_t shape[VECENV_MAX_DIMS];
} vecenv_value;

/* Borrowed encoded bytes. Size 0 stands for "no value". */
typedef struct vecenv_bytes {
    const uint8_t *data;
    size_t size;
} vecenv_bytes;

/* A growing output; start it zeroed. After a failed write, `failed` stays set and later writes do
 * nothing, so one check at the end is enough. */
typedef struct vecenv_buffer {
    uint8_t *data;
    size_t size;
    size_t capacity;
    bool failed;
} vecenv_buffer;

/* Bytes in one element; 0 for an unknown dtype. */
size_t vecenv_dtype_size(vecenv_dtype dtype);

/* Appends a token. Fails without memory, or for a token of 4 GiB or more. */
void vecenv_write(vecenv_buffer *out, const vecenv_value *value);
void vecenv_buffer_free(vecenv_buffer *buffer);

/* Takes the next token off `in`. False if the bytes are cut short or malformed. */
bool vecenv_read(vecenv_bytes *in, vecenv_value *value);

/* Takes the next whole value, with all that it contains, off `in`. */
bool vecenv_take(vecenv_bytes *in, vecenv_bytes *whole);

/* Looks a string key up in an encoded map. */
bool vecenv_find(vecenv_bytes map, const char *key, vecenv_bytes *found);

#ifdef __cplusplus
}
#endif

#endif
