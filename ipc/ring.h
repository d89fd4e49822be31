/* A lock-free byte ring between one writer and one reader, in different processes.
 *
 * Positions only grow. Each side keeps its own position in private memory and merely publishes a
 * copy, and checks the peer's before use. So whatever the peer does to the shared part, reads and
 * writes stay inside the ring.
 */
#ifndef IPC_RING_H
#define IPC_RING_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

enum { CACHE_LINE = 128, RING_CORRUPT = -1 };

typedef struct ring_shared {
    alignas(CACHE_LINE) _Atomic uint64_t written; /* by the writer alone */
    alignas(CACHE_LINE) _Atomic uint64_t read;    /* by the reader alone */
} ring_shared;

/* One side's private handle. */
typedef struct ring {
    _Atomic uint64_t *mine;
    _Atomic uint64_t *theirs;
    uint8_t *data;
    size_t capacity; /* a power of two */
    uint64_t position;
    uint64_t peer; /* the peer's position when last looked at, to spare its cache line */
} ring;

ring ring_writer(ring_shared *shared, uint8_t *data, size_t capacity);
ring ring_reader(ring_shared *shared, uint8_t *data, size_t capacity);

/* Each moves as many bytes as it can, and returns that count or RING_CORRUPT. */
ssize_t ring_write(ring *writer, const void *bytes, size_t size);
ssize_t ring_read(ring *reader, void *bytes, size_t size);

/* For a writer whose next message is likely to have this size. */
void ring_prepare(const ring *writer, size_t size);

/* Shows the peer what has been written or read. */
static inline void ring_publish(ring *side)
{
    /* Pairs with the peer's acquire in ring.c: our copies are done before it reuses the bytes. */
    atomic_store_explicit(side->mine, side->position, memory_order_release);
}

/* A cheap test for a polling reader. */
static inline int ring_has_news(const ring *reader)
{
    return atomic_load_explicit(reader->theirs, memory_order_relaxed) != reader->position;
}

#endif
