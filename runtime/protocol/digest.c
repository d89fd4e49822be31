#include "runtime/protocol/digest.h"

#include <stdbool.h>
#include <string.h>

enum { STRIPE = DIGEST_LANES * sizeof(uint32_t), MIN_STRIPES = 2 };

/* Spelled out, or the compiler splits the copy off into a second pass. */
typedef uint32_t words __attribute__((vector_size(32)));

/* Each step of a lane can be undone, so no change to one word goes unseen in it. It shifts and adds
 * in place of multiplying, since wide multiplications slow the whole core of some processors. */
__attribute__((always_inline)) static inline void
hash_stripes(digest_lanes *out, const uint8_t *data, size_t stripes, uint8_t *copy, bool copies)
{
    words lanes[STRIPE / sizeof(words)] = {0};
    for (size_t at = 0; at < stripes * STRIPE;) {
        for (size_t i = 0; i < STRIPE / sizeof(words); i++, at += sizeof(words)) {
            words next;
            memcpy(&next, data + at, sizeof next);
            if (copies) {
                memcpy(copy + at, &next, sizeof next);
            }
            next += lanes[i];
            next += next << 11;
            lanes[i] = next ^ next >> 15;
        }
    }
    memcpy(out->words, lanes, sizeof lanes);
}

/* Gives the compiler one loop that copies and one that does not. `copy` may be NULL. */
__attribute__((always_inline)) static inline void
hash_portable(digest_lanes *out, const uint8_t *data, size_t stripes, uint8_t *copy)
{
    if (copy) {
        hash_stripes(out, data, stripes, copy, true);
    } else {
        hash_stripes(out, data, stripes, NULL, false);
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void hash_avx2(digest_lanes *out, const uint8_t *data,
                                                      size_t stripes, uint8_t *copy)
{
    hash_portable(out, data, stripes, copy);
}
#endif

static void hash_fastest(digest_lanes *out, const uint8_t *data, size_t stripes, uint8_t *copy)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        hash_avx2(out, data, stripes, copy);
        return;
    }
#endif
    hash_portable(out, data, stripes, copy);
}

static size_t stripes_in(size_t size)
{
    return size / STRIPE >= MIN_STRIPES ? size / STRIPE : 0;
}

static uint64_t fold_words(uint64_t state, const uint8_t *data, size_t size)
{
    uint64_t word;
    for (; size >= sizeof word; size -= sizeof word, data += sizeof word) {
        memcpy(&word, data, sizeof word);
        state = (state ^ word) * 0x9e3779b97f4a7c15U;
        state ^= state >> 29;
    }
    for (word = 0; size > 0; size--) {
        word = word << 8 | data[size - 1];
    }
    return mix(state, word);
}

void digest_copy(void *to, const void *from, size_t size, digest_lanes *lanes)
{
    size_t hashed = stripes_in(size) * STRIPE;
    hash_fastest(lanes, from, stripes_in(size), to);
    memcpy((uint8_t *)to + hashed, (const uint8_t *)from + hashed, size - hashed);
}

uint32_t digest_copied(uint32_t digest, const void *data, size_t size, const digest_lanes *lanes)
{
    uint64_t state = mix(digest, size);
    size_t hashed = stripes_in(size) * STRIPE;
    if (hashed > 0) {
        state = fold_words(state, (const uint8_t *)lanes->words, sizeof lanes->words);
    }
    return (uint32_t)fold_words(state, (const uint8_t *)data + hashed, size - hashed);
}

uint32_t digest_bytes(uint32_t digest, const void *data, size_t size)
{
    digest_lanes lanes;
    if (stripes_in(size) > 0) {
        hash_fastest(&lanes, data, stripes_in(size), NULL);
    }
    return digest_copied(digest, data, size, &lanes);
}
