/* PCG64, seeded as NumPy's SeedSequence seeds it, so that a seed starts the same episode here as
 * in Gymnasium. */
#ifndef ENVS_GENERATOR_H
#define ENVS_GENERATOR_H

#include <stdint.h>

__extension__ typedef unsigned __int128 uint128;

typedef struct generator {
    uint128 state;
    uint128 increment;
} generator;

static inline uint64_t generator_next(generator *self)
{
    const uint128 multiplier = (uint128)0x2360ed051fc65da4U << 64 | 0x4385df649fccf645U;
    self->state = self->state * multiplier + self->increment;
    uint64_t folded = (uint64_t)(self->state >> 64) ^ (uint64_t)self->state;
    unsigned rotation = (unsigned)(self->state >> 122);
    return folded >> rotation | folded << (-rotation & 63);
}

static inline double generator_uniform(generator *self, double low, double high)
{
    return low + (high - low) * ((double)(generator_next(self) >> 11) * 0x1p-53);
}

static inline uint32_t generator_hash(uint32_t word, uint32_t *key, uint32_t multiplier)
{
    word ^= *key;
    *key *= multiplier;
    word *= *key;
    return word ^ word >> 16;
}

static inline generator generator_seeded(uint64_t seed)
{
    uint32_t pool[4] = {(uint32_t)seed, (uint32_t)(seed >> 32), 0, 0};
    uint32_t key = 0x43b0d7e5U;
    for (int i = 0; i < 4; i++) {
        pool[i] = generator_hash(pool[i], &key, 0x931e8875U);
    }
    for (int from = 0; from < 4; from++) {
        for (int to = 0; to < 4; to++) {
            if (from != to) {
                uint32_t hashed = generator_hash(pool[from], &key, 0x931e8875U);
                uint32_t mixed = 0xca01f9ddU * pool[to] - 0x4973f715U * hashed;
                pool[to] = mixed ^ mixed >> 16;
            }
        }
    }
    uint64_t words[4] = {0};
    key = 0x8b51f9ddU;
    for (int i = 0; i < 8; i++) {
        words[i / 2] |= (uint64_t)generator_hash(pool[i % 4], &key, 0x58f38dedU) << (i % 2 * 32);
    }
    generator self = {.increment = ((uint128)words[2] << 64 | words[3]) << 1 | 1};
    generator_next(&self);
    self.state += (uint128)words[0] << 64 | words[1];
    generator_next(&self);
    return self;
}

#endif
