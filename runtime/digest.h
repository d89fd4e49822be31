/* A fast checksum, for telling whether a replay gave the same bytes. It is written here because
 * libvecenv may need nothing but libc. Crash records store its results, so they must not change. */
#ifndef RUNTIME_DIGEST_H
#define RUNTIME_DIGEST_H

#include <stddef.h>
#include <stdint.h>

/* Folds the bytes into a running digest. */
uint32_t digest_bytes(uint32_t digest, const void *data, size_t size);

static inline uint64_t mix(uint64_t state, uint64_t input)
{
    uint64_t mixed = (state ^ input) * 0x9e3779b97f4a7c15U + 1;
    mixed = (mixed ^ mixed >> 32) * 0xd6e8feb86659fd93U;
    return mixed ^ mixed >> 32;
}

#endif
