#include "runtime/digest.h"

#include <string.h>

enum { LANES = 64, STRIPE = LANES * sizeof(uint32_t), FEWEST_STRIPES = 2 };

/* Each step of a lane can be undone, so no change to one word goes unseen in it. */
__attribute__((always_inline)) static inline void stir(uint32_t *restrict out, const uint8_t *data,
                                                       size_t stripes)
{
    uint32_t lanes[LANES] = {0};
    for (; stripes > 0; stripes--, data += STRIPE) {
        for (size_t lane = 0; lane < LANES; lane++) {
            uint32_t word;
            memcpy(&word, data + lane * sizeof word, sizeof word);
            word = (lanes[lane] + word) * 0x9e3779b1U;
            lanes[lane] = word ^ word >> 15;
        }
    }
    memcpy(out, lanes, sizeof lanes);
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void stir_wide(uint32_t *out, const uint8_t *data,
                                                      size_t stripes)
{
    stir(out, data, stripes);
}
#endif

static void stir_fastest(uint32_t *out, const uint8_t *data, size_t stripes)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        stir_wide(out, data, stripes);
        return;
    }
#endif
    stir(out, data, stripes);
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

uint32_t digest_bytes(uint32_t digest, const void *data, size_t size)
{
    uint64_t state = mix(digest, size);
    size_t stripes = size / STRIPE >= FEWEST_STRIPES ? size / STRIPE : 0;
    if (stripes > 0) {
        uint32_t lanes[LANES];
        stir_fastest(lanes, data, stripes);
        state = fold_words(state, (const uint8_t *)lanes, sizeof lanes);
    }
    return (uint32_t)fold_words(state, (const uint8_t *)data + stripes * STRIPE,
                                size - stripes * STRIPE);
}
