#include "ipc/container.h"

#include <endian.h>

enum { TAG_LIST32 = 0xdd, TAG_MAP32 = 0xdf };

static container begin(vecenv_buffer *out, uint8_t tag)
{
    const uint8_t empty[] = {tag, 0, 0, 0, 0};
    container self = {out, out->size};
    buffer_append(out, empty, sizeof empty);
    return self;
}

container map_begin(vecenv_buffer *out)
{
    return begin(out, TAG_MAP32);
}

container list_begin(vecenv_buffer *out)
{
    return begin(out, TAG_LIST32);
}

vecenv_buffer *list_add(container list)
{
    if (!list.out->failed) {
        uint32_t count;
        memcpy(&count, list.out->data + list.mark + 1, sizeof count);
        count = htobe32(be32toh(count) + 1);
        memcpy(list.out->data + list.mark + 1, &count, sizeof count);
    }
    return list.out;
}

vecenv_buffer *map_add(container map, const char *key)
{
    write_string(list_add(map), key);
    return map.out;
}

void map_integer(container map, const char *key, int64_t integer)
{
    write_integer(map_add(map, key), integer);
}

void map_flag(container map, const char *key, bool truth)
{
    write_boolean(map_add(map, key), truth);
}

void map_real(container map, const char *key, double real)
{
    vecenv_write(map_add(map, key), &(vecenv_value){.type = VECENV_REAL, .real = real});
}

void map_string(container map, const char *key, const char *string)
{
    write_string(map_add(map, key), string);
}

void map_span(container map, const char *key, vecenv_type type, vecenv_bytes bytes)
{
    vecenv_write(map_add(map, key),
                 &(vecenv_value){.type = type, .data = bytes.data, .size = bytes.size});
}
