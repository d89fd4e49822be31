/* A fast checksum, for telling whether a replay gave the same bytes. Crash records store its
 * results, so they must not change.
 *
 * It is not xxHash, for two reasons. No PyPI wheel ships xxhash.h, which a build by pip would need.
 * And XXH3 cannot hash as it copies: even with AVX2 it takes 1.7 times as long to copy and hash a
 * 28 KB frame, and 1.6 times as long to hash 100 KB. On rows of up to 300 bytes it would save 2 to
 * 45 ns.
 */
#ifndef RUNTIME_PROTOCOL_DIGEST_H
#define RUNTIME_PROTOCOL_DIGEST_H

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

/* 31 bits, since many envs hand their seed to a generator that takes no more. */
static inline int64_t seed_from(uint64_t mixed)
{
    return (int64_t)(mixed >> 33);
}

enum { DIGEST_LANES = 64 };

typedef struct digest_lanes {
    uint32_t words[DIGEST_LANES];
} digest_lanes;

/* digest_bytes in two halves. digest_copy does nearly all of the work in the same pass as a memcpy,
 * and digest_copied finishes it. */
void digest_copy(void *to, const void *from, size_t size, digest_lanes *lanes);
uint32_t digest_copied(uint32_t digest, const void *data, size_t size, const digest_lanes *lanes);

#endif
