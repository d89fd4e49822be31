/* The calls to libm that NumPy makes for scalars. A compiler would merge sin and cos into sincos,
 * and turn pow into a product. Either changes a last bit now and then, which a chaotic task grows
 * into another episode; `volatile` prevents both. */
#ifndef ENVS_EXACT_MATH_H
#define ENVS_EXACT_MATH_H

#include <math.h>

static inline double exact_sine(double angle)
{
    volatile double hidden = angle;
    return sin(hidden);
}

static inline double exact_square(double value)
{
    volatile double two = 2;
    return pow(value, two);
}

static inline float exact_square_float32(float value)
{
    volatile float two = 2;
    return powf(value, two);
}

#endif
