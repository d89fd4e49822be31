/* A cache line takes up to 0.25 µs to come from another core, and a small step moves dozens. */
#ifndef IPC_PREFETCH_H
#define IPC_PREFETCH_H

#include <stdbool.h>
#include <stddef.h>

enum { PREFETCH_LINE = 64 };

/* Starts fetching all of the lines at once. With more than a few, a copy does that itself. */
static inline void prefetch_short(const void *bytes, size_t size, bool is_for_writing)
{
    enum { MOST = 2048 };
    for (size_t at = 0; size <= MOST && at < size; at += PREFETCH_LINE) {
        const char *line = (const char *)bytes + at;
        if (!is_for_writing) {
            __builtin_prefetch(line);
            continue;
        }
#ifdef __x86_64__
        /* Compilers emit it only for a newer target, though every x86-64 accepts it. */
        __asm__("prefetchw %0" : : "m"(*line));
#else
        __builtin_prefetch(line, 1);
#endif
    }
}

#endif
