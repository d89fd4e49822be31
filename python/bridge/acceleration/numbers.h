/* Arithmetic that gives NumPy's bits, and its types. */
#ifndef ACCELERATION_NUMBERS_H
#define ACCELERATION_NUMBERS_H

#include "python/bridge/bridge.h"

/* A Python int or float, or a NumPy scalar. */
typedef enum number_type { PLAIN_INT, PLAIN_FLOAT, INT64, FLOAT32, FLOAT64 } number_type;

typedef struct number {
    double value;
    number_type type;
} number;

static inline number float64(double value)
{
    return (number){value, FLOAT64};
}

static inline number plain_float(double value)
{
    return (number){value, PLAIN_FLOAT};
}

static inline number plain_int(int value)
{
    return (number){value, PLAIN_INT};
}

number add(number a, number b);
number subtract(number a, number b);
number multiply(number a, number b);
number negate(number a);

/* False for NULL, NaN, any other type, and an int that a product of two might not hold. */
bool read_number(PyObject *object, number *out);
PyObject *number_object(number own);

/* Encodes it as `encode` would its object. */
void number_write(vecenv_buffer *out, number own);

/* The elements of a contiguous array of float32 or float64. */
typedef struct reals {
    void *data;
    size_t count;
    bool is_single;
} reals;

static inline double real_at(reals own, size_t index)
{
    return own.is_single ? ((float *)own.data)[index] : ((double *)own.data)[index];
}

/* Rounds as storing it would. Done to a sum, product, quotient or root, that gives the float32
 * result, since a double has over twice the digits. */
static inline double rounded_for(reals own, double value)
{
    return own.is_single ? (float)value : value;
}

static inline void set_real(reals own, size_t index, double value)
{
    if (own.is_single) {
        ((float *)own.data)[index] = (float)value;
    } else {
        ((double *)own.data)[index] = value;
    }
}

/* False for NULL, and for any other object. `form` gets the array's dtype and shape. */
bool read_reals(PyObject *object, reals *out, vecenv_value *form);
bool have_same_form(const vecenv_value *one, const vecenv_value *other);

/* Whether all are finite, and too small for a square to overflow. NumPy would warn of others. */
bool are_moderate(reals own);

/* np.sum and np.sum(np.square()), which add pairwise. */
number sum_of(reals own);
number sum_of_squares(reals own);

/* np.clip, if `low` is below `high`. Which zero it gives at a bound of zero is not defined. */
static inline double clipped(double value, double low, double high)
{
    return value < low ? low : value > high ? high : value;
}

#endif
