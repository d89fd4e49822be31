/* Operations on two envs at a time, in the vectors that every x86-64 and arm64 processor has.
 *
 * lanes_avx2.h and lanes_avx512.h give the same operations for wider vectors. A mask selects lanes,
 * and masks combine with & and |. A store that takes a mask changes only those lanes, but may write
 * the others' bytes back. No address has to be aligned beyond its element. */
#ifndef ENVS_LANES_PORTABLE_H
#define ENVS_LANES_PORTABLE_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define TARGET
#define INLINE static inline __attribute__((always_inline))

enum { LANES = 2 };

typedef double reals __attribute__((vector_size(16)));
typedef int64_t integers __attribute__((vector_size(16)));
typedef int32_t mask __attribute__((vector_size(16)));

INLINE reals spread(double value)
{
    return (reals){value, value};
}

INLINE reals load_reals(const double *from)
{
    return (reals){from[0], from[1]};
}

INLINE integers load_integers(const int64_t *from)
{
    return (integers){from[0], from[1]};
}

/* Flags are bytes that hold 0 or 1. */
INLINE mask load_flags(const uint8_t *from)
{
    static const mask masks[] = {{0, 0, 0, 0}, {-1, -1, 0, 0}, {0, 0, -1, -1}, {-1, -1, -1, -1}};
    return masks[from[0] + 2 * from[1]];
}

INLINE bool any(mask lanes)
{
    return (((integers)lanes)[0] | ((integers)lanes)[1]) != 0;
}

INLINE bool any_bit(integers values)
{
    return any((mask)values);
}

/* 1 in the selected lanes, and 0 in the others. */
INLINE integers as_integers(mask lanes)
{
    return (integers)lanes & 1;
}

/* Whether the magnitude exceeds the bound. */
INLINE mask is_beyond(reals values, double bound)
{
    return (mask)((reals)((integers)values & INT64_MAX) > bound);
}

/* Neither argument may be negative. SSE2 cannot compare 64-bit integers, so this spreads a sign. */
INLINE mask is_above(integers values, int64_t bound)
{
    return (mask)((bound - values) >> 63);
}

/* A lane that holds neither 0 nor 1 gets no defined result. */
INLINE mask is_one(integers bits)
{
    return (mask)(-(bits & 1));
}

INLINE reals choose(mask lanes, reals selected, reals others)
{
    return (reals)(((mask)selected & lanes) | ((mask)others & ~lanes));
}

INLINE void store_reals(double *to, mask lanes, reals values)
{
    values = choose(lanes, values, load_reals(to));
    memcpy(to, &values, sizeof values);
}

INLINE void store_integers(int64_t *to, integers values)
{
    memcpy(to, &values, sizeof values);
}

INLINE void store_flags(uint8_t *to, mask lanes, mask values)
{
    uint8_t unused;
    for (int lane = 0; lane < LANES; lane++) {
        *(((integers)lanes)[lane] ? to + lane : &unused) = (uint8_t)(((integers)values)[lane] & 1);
    }
}

/* Writes a row of four float32s for each lane, one from each column. */
INLINE void store_rows_of_four(float *to, mask lanes, const reals *columns)
{
    typedef float row __attribute__((vector_size(16)));
    for (int lane = 0; lane < LANES; lane++) {
        row values = {(float)columns[0][lane], (float)columns[1][lane], (float)columns[2][lane],
                      (float)columns[3][lane]};
        if (((integers)lanes)[lane]) {
            memcpy(to + 4 * lane, &values, sizeof values);
        }
    }
}

#endif
