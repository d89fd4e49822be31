/* The MessagePack codec. It is written here because the core library links only to libc. */
#include "ipc/buffer.h"

enum extension { EXT_TUPLE = 1, EXT_ARRAY = 2, EXT_SCALAR = 3, EXT_OPAQUE = 4 };

enum tag {
    TAG_FIXMAP = 0x80,
    TAG_FIXLIST = 0x90,
    TAG_FIXSTR = 0xa0,
    TAG_NIL = 0xc0,
    TAG_FALSE = 0xc2,
    TAG_TRUE = 0xc3,
    TAG_BIN8 = 0xc4,
    TAG_BIN32 = 0xc6,
    TAG_EXT8 = 0xc7,
    TAG_EXT32 = 0xc9,
    TAG_FLOAT32 = 0xca,
    TAG_FLOAT64 = 0xcb,
    TAG_UINT8 = 0xcc,
    TAG_UINT64 = 0xcf,
    TAG_INT8 = 0xd0,
    TAG_INT64 = 0xd3,
    TAG_FIXEXT1 = 0xd4,
    TAG_FIXEXT16 = 0xd8,
    TAG_STR8 = 0xd9,
    TAG_STR32 = 0xdb,
    TAG_LIST16 = 0xdc,
    TAG_LIST32 = 0xdd,
    TAG_MAP16 = 0xde,
    TAG_MAP32 = 0xdf,
    TAG_NEGATIVE = 0xe0,
};

/* A tuple is a list with this as an extra first item. */
static const uint8_t tuple_marker[] = {TAG_FIXEXT1, EXT_TUPLE, 0};

size_t vecenv_dtype_size(vecenv_dtype dtype)
{
    static const uint8_t sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8};
    return (size_t)dtype < sizeof sizes ? sizes[dtype] : 0;
}

/* The bytes in an array or a scalar; SIZE_MAX if it is malformed or too large. */
static size_t element_bytes(const vecenv_value *value, uint32_t ndim)
{
    size_t size = vecenv_dtype_size(value->dtype);
    if (size == 0 || ndim > VECENV_MAX_DIMS) {
        return SIZE_MAX;
    }
    for (uint32_t axis = 0; axis < ndim; axis++) {
        size *= value->shape[axis];
        if (size > UINT32_MAX) {
            return SIZE_MAX;
        }
    }
    return size;
}

/* Writing */

static inline void put_tagged(vecenv_buffer *out, unsigned tag, uint64_t number, size_t width)
{
    uint8_t *bytes = buffer_extend(out, 1 + width);
    if (bytes) {
        bytes[0] = (uint8_t)tag;
        for (size_t i = 0; i < width; i++) {
            bytes[width - i] = (uint8_t)(number >> (8 * i));
        }
    }
}

static void put_size(vecenv_buffer *out, size_t size, unsigned short_tag, size_t short_limit,
                     unsigned long_tag)
{
    if (size < short_limit) {
        put_tagged(out, short_tag | (unsigned)size, 0, 0);
    } else if (size <= UINT32_MAX) {
        put_tagged(out, long_tag, size, 4);
    } else {
        out->failed = true;
    }
}

/* Writes all but the elements, and returns their size. */
static size_t put_shape(vecenv_buffer *out, const vecenv_value *value)
{
    bool is_array = value->type == VECENV_ARRAY;
    uint32_t ndim = is_array ? value->ndim : 0;
    size_t size = element_bytes(value, ndim);
    if (size == SIZE_MAX) {
        out->failed = true;
        return 0;
    }
    uint8_t head[] = {is_array ? EXT_ARRAY : EXT_SCALAR, (uint8_t)value->dtype, (uint8_t)ndim};
    size_t shape_size = ndim * sizeof value->shape[0];
    put_size(out, 2 + shape_size + size, 0, 0, TAG_EXT32);
    buffer_append(out, head, sizeof head);
    buffer_append(out, value->shape, shape_size);
    return size;
}

uint8_t *write_blank_array(vecenv_buffer *out, const vecenv_value *array)
{
    size_t size = put_shape(out, array);
    uint8_t *elements = buffer_extend(out, size);
    return elements ? memset(elements, 0, size) : NULL;
}

size_t array_row_size(const vecenv_value *array)
{
    size_t size = vecenv_dtype_size(array->dtype);
    for (uint32_t axis = 1; axis < array->ndim; axis++) {
        size *= array->shape[axis];
    }
    return size;
}

void vecenv_write(vecenv_buffer *out, const vecenv_value *value)
{
    uint64_t bits;
    switch (value->type) {
    case VECENV_NONE:
        put_tagged(out, TAG_NIL, 0, 0);
        return;
    case VECENV_BOOLEAN:
        put_tagged(out, value->integer ? TAG_TRUE : TAG_FALSE, 0, 0);
        return;
    case VECENV_INTEGER:
        if (value->integer >= -32 && value->integer < TAG_FIXMAP) {
            put_tagged(out, (uint8_t)value->integer, 0, 0);
        } else {
            put_tagged(out, TAG_INT64, (uint64_t)value->integer, 8);
        }
        return;
    case VECENV_REAL:
        memcpy(&bits, &value->real, sizeof bits);
        put_tagged(out, TAG_FLOAT64, bits, 8);
        return;
    case VECENV_STRING:
        put_size(out, value->size, TAG_FIXSTR, 32, TAG_STR32);
        buffer_append(out, value->data, value->size);
        return;
    case VECENV_BINARY:
        put_size(out, value->size, 0, 0, TAG_BIN32);
        buffer_append(out, value->data, value->size);
        return;
    case VECENV_LIST:
    case VECENV_TUPLE:
    case VECENV_MAP:
        write_header(out, value->type, value->size);
        return;
    case VECENV_ARRAY:
    case VECENV_SCALAR:
        buffer_append(out, value->data, put_shape(out, value));
        return;
    case VECENV_OPAQUE:
        put_size(out, value->size, 0, 0, TAG_EXT32);
        put_tagged(out, EXT_OPAQUE, 0, 0);
        buffer_append(out, value->data, value->size);
        return;
    }
    out->failed = true;
}

/* Reading */

static inline bool get_number(vecenv_bytes *in, size_t width, uint64_t *number)
{
    const uint8_t *bytes = bytes_take(in, width);
    *number = 0;
    for (size_t i = 0; bytes && i < width; i++) {
        *number = *number << 8 | bytes[i];
    }
    return bytes != NULL;
}

static bool get_span(vecenv_bytes *in, vecenv_type type, size_t size, vecenv_value *value)
{
    value->type = type;
    value->size = size;
    value->data = bytes_take(in, size);
    return value->data != NULL;
}

static bool get_container(vecenv_bytes *in, vecenv_type type, size_t size, vecenv_value *value)
{
    value->type = type;
    value->size = size;
    if (type == VECENV_LIST && size > 0 && in->size >= sizeof tuple_marker &&
        memcmp(in->data, tuple_marker, sizeof tuple_marker) == 0) {
        bytes_take(in, sizeof tuple_marker);
        value->type = VECENV_TUPLE;
        value->size--;
    }
    /* Each item takes a byte at least, so a reader may allocate by this count. */
    return value->size <= in->size;
}

static bool get_extension(vecenv_bytes *in, size_t size, vecenv_value *value)
{
    const uint8_t *kind = bytes_take(in, 1);
    if (!kind || !get_span(in, VECENV_OPAQUE, size, value)) {
        return false;
    }
    if (*kind != EXT_ARRAY && *kind != EXT_SCALAR) {
        return *kind == EXT_OPAQUE;
    }
    vecenv_bytes body = {value->data, size};
    const uint8_t *head = bytes_take(&body, 2);
    if (!head || head[1] > (*kind == EXT_ARRAY ? VECENV_MAX_DIMS : 0)) {
        return false;
    }
    value->type = *kind == EXT_ARRAY ? VECENV_ARRAY : VECENV_SCALAR;
    value->dtype = (vecenv_dtype)head[0];
    value->ndim = head[1];
    const uint8_t *shape = bytes_take(&body, value->ndim * sizeof value->shape[0]);
    if (!shape) {
        return false;
    }
    memcpy(value->shape, shape, value->ndim * sizeof value->shape[0]);
    value->data = body.data;
    value->size = body.size;
    return element_bytes(value, value->ndim) == body.size;
}

static bool get_real(vecenv_bytes *in, bool is_double, vecenv_value *value)
{
    uint64_t bits;
    bool whole = get_number(in, is_double ? 8 : 4, &bits);
    uint32_t narrow_bits = (uint32_t)bits;
    float narrow;
    memcpy(&narrow, &narrow_bits, sizeof narrow);
    memcpy(&value->real, &bits, sizeof bits);
    value->type = VECENV_REAL;
    value->real = is_double ? value->real : (double)narrow;
    return whole;
}

static bool get_integer(vecenv_bytes *in, size_t width, bool is_signed, vecenv_value *value)
{
    uint64_t bits;
    bool whole = get_number(in, width, &bits);
    uint64_t sign = is_signed ? 1ULL << ((8 * width - 1) & 63) : 0;
    value->type = VECENV_INTEGER;
    value->integer = (int64_t)((bits ^ sign) - sign);
    return whole && (is_signed || value->integer >= 0);
}

/* Tags from TAG_BIN8 to TAG_MAP32 come in runs, whose width doubles from one tag to the next. */
static bool get_wide(vecenv_bytes *in, unsigned tag, vecenv_value *value)
{
    uint64_t size;
    if (tag <= TAG_BIN32) {
        return get_number(in, 1U << (tag - TAG_BIN8), &size) &&
               get_span(in, VECENV_BINARY, size, value);
    }
    if (tag <= TAG_EXT32) {
        return get_number(in, 1U << (tag - TAG_EXT8), &size) && get_extension(in, size, value);
    }
    if (tag <= TAG_FLOAT64) {
        return get_real(in, tag == TAG_FLOAT64, value);
    }
    if (tag <= TAG_UINT64) {
        return get_integer(in, 1U << (tag - TAG_UINT8), false, value);
    }
    if (tag <= TAG_INT64) {
        return get_integer(in, 1U << (tag - TAG_INT8), true, value);
    }
    if (tag <= TAG_FIXEXT16) {
        return get_extension(in, 1U << (tag - TAG_FIXEXT1), value);
    }
    if (tag <= TAG_STR32) {
        return get_number(in, 1U << (tag - TAG_STR8), &size) &&
               get_span(in, VECENV_STRING, size, value);
    }
    if (tag <= TAG_LIST32) {
        return get_number(in, 2U << (tag - TAG_LIST16), &size) &&
               get_container(in, VECENV_LIST, size, value);
    }
    return get_number(in, 2U << (tag - TAG_MAP16), &size) &&
           get_container(in, VECENV_MAP, size, value);
}

bool vecenv_read(vecenv_bytes *in, vecenv_value *value)
{
    const uint8_t *first = bytes_take(in, 1);
    if (!first) {
        return false;
    }
    unsigned tag = *first;
    if (tag < TAG_FIXMAP || tag >= TAG_NEGATIVE) {
        value->type = VECENV_INTEGER;
        value->integer = tag < TAG_FIXMAP ? (int64_t)tag : (int64_t)tag - 256;
        return true;
    }
    if (tag < TAG_FIXSTR) {
        return get_container(in, tag < TAG_FIXLIST ? VECENV_MAP : VECENV_LIST, tag & 15, value);
    }
    if (tag < TAG_NIL) {
        return get_span(in, VECENV_STRING, tag & 31, value);
    }
    if (tag < TAG_BIN8) {
        value->type = tag == TAG_NIL ? VECENV_NONE : VECENV_BOOLEAN;
        value->integer = tag == TAG_TRUE;
        return tag == TAG_NIL || tag >= TAG_FALSE;
    }
    return get_wide(in, tag, value);
}

bool vecenv_take(vecenv_bytes *in, vecenv_bytes *whole)
{
    vecenv_bytes start = *in;
    vecenv_value value;
    /* A count in place of recursion, so no depth of nesting can overflow the stack. */
    for (size_t missing = 1; missing > 0; missing--) {
        if (!vecenv_read(in, &value)) {
            return false;
        }
        if (value.type == VECENV_LIST || value.type == VECENV_TUPLE) {
            missing += value.size;
        } else if (value.type == VECENV_MAP) {
            missing += 2 * value.size;
        }
    }
    *whole = (vecenv_bytes){start.data, start.size - in->size};
    return true;
}

bool vecenv_find(vecenv_bytes map, const char *key, vecenv_bytes *found)
{
    vecenv_value header;
    if (!read_typed(&map, VECENV_MAP, &header)) {
        return false;
    }
    for (size_t i = 0; i < header.size; i++) {
        vecenv_bytes encoded_key;
        vecenv_bytes item;
        vecenv_value name;
        if (!vecenv_take(&map, &encoded_key) || !vecenv_take(&map, &item)) {
            return false;
        }
        if (vecenv_read(&encoded_key, &name) && string_equals(&name, key)) {
            *found = item;
            return true;
        }
    }
    return false;
}

/* Shorthands */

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
    if (container == VECENV_MAP) {
        put_size(out, size, TAG_FIXMAP, 16, TAG_MAP32);
        return;
    }
    put_size(out, size + (container == VECENV_TUPLE), TAG_FIXLIST, 16, TAG_LIST32);
    if (container == VECENV_TUPLE) {
        buffer_append(out, tuple_marker, sizeof tuple_marker);
    }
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

bool have_same_value(vecenv_bytes map, vecenv_bytes other_map, const char *key)
{
    return vecenv_find(map, key, &map) && vecenv_find(other_map, key, &other_map) &&
           are_same_bytes(map, other_map);
}

bool is_none(vecenv_bytes value)
{
    vecenv_value token;
    return !vecenv_read(&value, &token) || token.type == VECENV_NONE;
}

bool is_plain_value(vecenv_bytes bytes, size_t deepest)
{
    size_t missing[MAX_PLAIN_DEPTH + 1] = {1};
    size_t depth = 0;
    for (vecenv_value value; missing[depth] > 0;) {
        if (!vecenv_read(&bytes, &value) || value.type == VECENV_OPAQUE) {
            return false;
        }
        missing[depth]--;
        if (value.type == VECENV_LIST || value.type == VECENV_TUPLE || value.type == VECENV_MAP) {
            if (depth >= deepest || depth >= MAX_PLAIN_DEPTH) {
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
