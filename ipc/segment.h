/* Shared memory with no name: it lives as long as a descriptor or a mapping of it does. */
#ifndef IPC_SEGMENT_H
#define IPC_SEGMENT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The largest page size of any supported machine; every mapped offset is a multiple of it. */
enum { SEGMENT_ALIGNMENT = 1 << 16 };

typedef struct mapping {
    uint8_t *base;
    size_t size;
} mapping;

static inline size_t round_up(size_t size, size_t multiple)
{
    return (size + multiple - 1) / multiple * multiple;
}

/* Returns a descriptor, or -1 with errno set. `label` shows in /proc/PID/fd. */
int segment_create(const char *label);
bool segment_is_memfd(int segment);

/* Backs a range with real pages now, so that touching it cannot be a SIGBUS. Returns an errno. */
int segment_reserve(int segment, size_t offset, size_t size);
void segment_release(int segment, size_t offset, size_t size);

/* Returns an errno. A forked child does not inherit the mapping. */
int segment_map(int segment, size_t offset, size_t size, mapping *map);

/* Likewise, but what the caller writes stays its own. */
int segment_map_privately(int segment, size_t offset, size_t size, mapping *map);
int segment_map_to_read(int segment, size_t size, mapping *map);
void segment_unmap(mapping *map);

/* Moves a descriptor clear of the standard streams and the other low numbers that a new process
 * is given, and marks it close-on-exec. Passes -1 through. */
int descriptor_move_up(int descriptor);
void descriptor_close(int *descriptor);

#endif
