/* The operations of lanes_portable.h, on four envs at a time. Its stores blend, since AVX2's masked
 * stores are slow on AMD's processors. */
#ifndef ENVS_LANES_AVX2_H
#define ENVS_LANES_AVX2_H

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define TARGET __attribute__((target("avx2")))
#define INLINE static inline __attribute__((always_inline)) TARGET

enum { LANES = 4 };

typedef __m256d reals;
typedef __m256i integers;
typedef __m256i mask;

INLINE reals spread(double value)
{
    return _mm256_set1_pd(value);
}

INLINE reals load_reals(const double *from)
{
    return _mm256_loadu_pd(from);
}

INLINE integers load_integers(const int64_t *from)
{
    return _mm256_loadu_si256((const void *)from);
}

INLINE mask load_flags(const uint8_t *from)
{
    int32_t flags;
    memcpy(&flags, from, sizeof flags);
    return -_mm256_cvtepu8_epi64(_mm_cvtsi32_si128(flags));
}

INLINE bool any(mask lanes)
{
    return _mm256_movemask_pd((reals)lanes) != 0;
}

INLINE bool any_bit(integers values)
{
    return !_mm256_testz_si256(values, values);
}

INLINE integers as_integers(mask lanes)
{
    return lanes & 1;
}

INLINE mask is_beyond(reals values, double bound)
{
    return (mask)_mm256_cmp_pd((reals)((integers)values & INT64_MAX), spread(bound), _CMP_GT_OQ);
}

INLINE mask is_above(integers values, int64_t bound)
{
    return _mm256_cmpgt_epi64(values, _mm256_set1_epi64x(bound));
}

INLINE mask is_one(integers bits)
{
    return _mm256_cmpgt_epi64(bits, _mm256_setzero_si256());
}

INLINE reals choose(mask lanes, reals selected, reals others)
{
    return (reals)(((mask)selected & lanes) | ((mask)others & ~lanes));
}

INLINE void store_reals(double *to, mask lanes, reals values)
{
    _mm256_storeu_pd(to, choose(lanes, values, load_reals(to)));
}

INLINE void store_integers(int64_t *to, integers values)
{
    _mm256_storeu_si256((void *)to, values);
}

/* The product puts a copy of bit n at the bottom of byte n. */
INLINE uint32_t mask_as_flags(mask lanes)
{
    return (uint32_t)_mm256_movemask_pd((reals)lanes) * 0x00204081U & 0x01010101U;
}

INLINE void store_flags(uint8_t *to, mask lanes, mask values)
{
    uint32_t flags;
    memcpy(&flags, to, sizeof flags);
    flags = (flags & ~(mask_as_flags(lanes) * 0xff)) | mask_as_flags(lanes & values);
    memcpy(to, &flags, sizeof flags);
}

INLINE void store_rows_of_four(float *to, mask lanes, const reals *columns)
{
    __m128 narrow[4];
    for (int i = 0; i < 4; i++) {
        narrow[i] = _mm256_cvtpd_ps(columns[i]);
    }
    __m256 left = _mm256_set_m128(narrow[1], narrow[0]);
    __m256 right = _mm256_set_m128(narrow[3], narrow[2]);
    /* Each then holds a pair of values for lanes 0, 2, 1 and 3, in that order. */
    const __m256i pairs = _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7);
    reals left_pairs = (reals)_mm256_permutevar8x32_ps(left, pairs);
    reals right_pairs = (reals)_mm256_permutevar8x32_ps(right, pairs);
    store_reals((void *)to, _mm256_permute4x64_epi64(lanes, _MM_SHUFFLE(1, 1, 0, 0)),
                _mm256_unpacklo_pd(left_pairs, right_pairs));
    store_reals((void *)(to + 8), _mm256_permute4x64_epi64(lanes, _MM_SHUFFLE(3, 3, 2, 2)),
                _mm256_unpackhi_pd(left_pairs, right_pairs));
}

#endif
