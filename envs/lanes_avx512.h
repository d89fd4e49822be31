/* The operations of lanes_portable.h, on eight envs at a time. */
#ifndef ENVS_LANES_AVX512_H
#define ENVS_LANES_AVX512_H

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>

#define TARGET __attribute__((target("avx512dq,avx512bw,avx512vl")))
#define INLINE static inline __attribute__((always_inline)) TARGET

enum { LANES = 8 };

typedef __m512d reals;
typedef __m512i integers;
typedef __mmask8 mask;

INLINE reals spread(double value)
{
    return _mm512_set1_pd(value);
}

INLINE reals load_reals(const double *from)
{
    return _mm512_loadu_pd(from);
}

INLINE integers load_integers(const int64_t *from)
{
    return _mm512_loadu_si512(from);
}

INLINE mask load_flags(const uint8_t *from)
{
    __m128i flags = _mm_loadl_epi64((const void *)from);
    return (mask)_mm_test_epi8_mask(flags, flags);
}

INLINE bool any(mask lanes)
{
    return lanes != 0;
}

INLINE bool any_bit(integers values)
{
    return _mm512_test_epi64_mask(values, values) != 0;
}

INLINE integers as_integers(mask lanes)
{
    return _mm512_maskz_set1_epi64(lanes, 1);
}

INLINE mask is_beyond(reals values, double bound)
{
    return _mm512_cmp_pd_mask(_mm512_abs_pd(values), spread(bound), _CMP_GT_OQ);
}

INLINE mask is_above(integers values, int64_t bound)
{
    return _mm512_cmpgt_epi64_mask(values, _mm512_set1_epi64(bound));
}

INLINE mask is_one(integers bits)
{
    return _mm512_test_epi64_mask(bits, bits);
}

INLINE reals choose(mask lanes, reals selected, reals others)
{
    return _mm512_mask_blend_pd(lanes, others, selected);
}

INLINE void store_reals(double *to, mask lanes, reals values)
{
    _mm512_mask_storeu_pd(to, lanes, values);
}

INLINE void store_integers(int64_t *to, integers values)
{
    _mm512_storeu_si512(to, values);
}

INLINE void store_flags(uint8_t *to, mask lanes, mask values)
{
    _mm_mask_storeu_epi8(to, lanes, _mm_maskz_mov_epi8(values, _mm_set1_epi8(1)));
}

INLINE __m512 narrow_two(const reals *columns)
{
    return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(columns[0])),
                              _mm512_cvtpd_ps(columns[1]), 1);
}

INLINE void store_rows_of_four(float *to, mask lanes, const reals *columns)
{
    const __m512i first_rows =
        _mm512_setr_epi32(0, 8, 16, 24, 1, 9, 17, 25, 2, 10, 18, 26, 3, 11, 19, 27);
    const __m512i last_rows = _mm512_add_epi32(first_rows, _mm512_set1_epi32(4));
    __m512 left = narrow_two(columns);
    __m512 right = narrow_two(columns + 2);
    /* Four bits for each lane. */
    __mmask32 floats = _mm256_movepi8_mask(_mm256_movm_epi32(lanes));
    _mm512_mask_storeu_ps(to, (__mmask16)floats, _mm512_permutex2var_ps(left, first_rows, right));
    _mm512_mask_storeu_ps(to + 16, (__mmask16)(floats >> 16),
                          _mm512_permutex2var_ps(left, last_rows, right));
}

#endif
