#include "ipc/ring.h"

#include <string.h>

#include "ipc/prefetch.h"

ring ring_writer(ring_shared *shared, uint8_t *data, size_t capacity)
{
    return (ring){&shared->written, &shared->read, data, capacity, 0, 0};
}

ring ring_reader(ring_shared *shared, uint8_t *data, size_t capacity)
{
    return (ring){&shared->read, &shared->written, data, capacity, 0, 0};
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

/* How far this side may move. A writer may run a whole ring ahead of the reader: its `lead`. */
static ssize_t movable(ring *side, size_t lead, size_t wanted)
{
    if (side->peer + lead - side->position < wanted) {
        /* Pairs with ring_publish. */
        uint64_t peer = atomic_load_explicit(side->theirs, memory_order_acquire);
        if (peer - side->peer > side->capacity || peer + lead - side->position > side->capacity) {
            return RING_CORRUPT;
        }
        side->peer = peer;
    }
    return (ssize_t)smaller(side->peer + lead - side->position, wanted);
}

ssize_t ring_write(ring *writer, const void *bytes, size_t size)
{
    ssize_t count = movable(writer, writer->capacity, size);
    if (count > 0) {
        size_t offset = writer->position & (writer->capacity - 1);
        size_t first = smaller((size_t)count, writer->capacity - offset);
        memcpy(writer->data + offset, bytes, first);
        memcpy(writer->data, (const uint8_t *)bytes + first, (size_t)count - first);
        writer->position += (size_t)count;
    }
    return count;
}

ssize_t ring_read(ring *reader, void *bytes, size_t size)
{
    ssize_t count = movable(reader, 0, size);
    if (count > 0) {
        size_t offset = reader->position & (reader->capacity - 1);
        size_t first = smaller((size_t)count, reader->capacity - offset);
        memcpy(bytes, reader->data + offset, first);
        memcpy((uint8_t *)bytes + first, reader->data, (size_t)count - first);
        reader->position += (size_t)count;
    }
    return count;
}

void ring_prepare(const ring *writer, size_t size)
{
    /* Past the line that the reader is about to fetch. */
    size_t offset = ((writer->position | (PREFETCH_LINE - 1)) + 1) & (writer->capacity - 1);
    prefetch_short(writer->data + offset, smaller(size, writer->capacity - offset), true);
}
