#include "numbers.h"

#include <math.h>

static number promoted(number a, number b, double value)
{
    number_type low = a.type < b.type ? a.type : b.type;
    number_type type = a.type < b.type ? b.type : a.type;
    bool widens = type == FLOAT32 ? low == INT64 || (low < INT64 && !package.has_weak_scalars)
                                  : type == INT64 && low == PLAIN_FLOAT;
    type = widens ? FLOAT64 : type;
    /* An integer has no negative zero. */
    return (number){type == PLAIN_INT || type == INT64 ? value + 0.0 : value, type};
}

static bool is_single(number a, number b)
{
    return promoted(a, b, 0).type == FLOAT32;
}

number add(number a, number b)
{
    return promoted(a, b, is_single(a, b) ? (float)a.value + (float)b.value : a.value + b.value);
}

number multiply(number a, number b)
{
    return promoted(a, b, is_single(a, b) ? (float)a.value * (float)b.value : a.value * b.value);
}

number subtract(number a, number b)
{
    return promoted(a, b, is_single(a, b) ? (float)a.value - (float)b.value : a.value - b.value);
}

number negate(number a)
{
    return promoted(a, a, -a.value);
}

bool read_number(PyObject *object, number *out)
{
    static const double largest_int = 1 << 26;
    PyObject *type = object ? (PyObject *)Py_TYPE(object) : NULL;
    if (type == (PyObject *)&PyFloat_Type) {
        out->type = PLAIN_FLOAT;
    } else if (type == package.scalar_types[VECENV_FLOAT64]) {
        out->type = FLOAT64;
    } else if (type == package.scalar_types[VECENV_FLOAT32]) {
        out->type = FLOAT32;
    } else if (type == package.scalar_types[VECENV_INT64]) {
        out->type = INT64;
    } else if (type == (PyObject *)&PyLong_Type) {
        out->type = PLAIN_INT;
    } else {
        return false;
    }
    out->value = PyFloat_AsDouble(object);
    if (out->value == -1 && PyErr_Occurred()) {
        PyErr_Clear();
        return false;
    }
    return fabs(out->value) <=
           (out->type == PLAIN_INT || out->type == INT64 ? largest_int : INFINITY);
}

PyObject *number_object(number own)
{
    switch (own.type) {
    case PLAIN_INT:
        return PyLong_FromDouble(own.value);
    case PLAIN_FLOAT:
        return PyFloat_FromDouble(own.value);
    case INT64:
        return scalar_new(VECENV_INT64, &(int64_t){(int64_t)own.value});
    case FLOAT32:
        return scalar_new(VECENV_FLOAT32, &(float){(float)own.value});
    default:
        return scalar_new(VECENV_FLOAT64, &own.value);
    }
}

void number_write(vecenv_buffer *out, number own)
{
    float single = (float)own.value;
    vecenv_value value = {.type = VECENV_SCALAR, .dtype = VECENV_FLOAT64, .data = &own.value};
    if (own.type == PLAIN_FLOAT) {
        value = (vecenv_value){.type = VECENV_REAL, .real = own.value};
    } else if (own.type == FLOAT32) {
        value.dtype = VECENV_FLOAT32;
        value.data = &single;
    } else if (own.type != FLOAT64) {
        value.type = own.type == INT64 ? VECENV_SCALAR : VECENV_INTEGER;
        value.dtype = VECENV_INT64;
        value.integer = (int64_t)own.value;
        value.data = &value.integer;
    }
    vecenv_write(out, &value);
}

bool read_reals(PyObject *object, reals *out, vecenv_value *form)
{
    if (!object || !read_numbers(object, form) || form->type != VECENV_ARRAY ||
        form->dtype < VECENV_FLOAT32) {
        return false;
    }
    size_t width = form->dtype == VECENV_FLOAT32 ? sizeof(float) : sizeof(double);
    *out = (reals){(void *)form->data, form->size / width, width == sizeof(float)};
    return (uintptr_t)form->data % width == 0;
}

bool have_same_form(const vecenv_value *one, const vecenv_value *other)
{
    return one->dtype == other->dtype && one->ndim == other->ndim &&
           memcmp(one->shape, other->shape, one->ndim * sizeof *one->shape) == 0;
}

bool are_moderate(reals own)
{
    static const double largest = 1e12;
    bool all = true;
    for (size_t i = 0; i < own.count; i++) {
        all &= fabs(real_at(own, i)) < largest;
    }
    return all;
}

/* NumPy adds up to 128 terms in eight running sums, and halves a longer array. */
enum { LANES = 8, LONGEST_RUN = 128 };

static inline double term(reals own, size_t index, bool squares)
{
    double value = real_at(own, index);
    return squares ? rounded_for(own, value * value) : value;
}

static double pairwise_sum(reals own, size_t from, size_t count, bool squares)
{
    if (count > LONGEST_RUN) {
        size_t half = count / 2 - count / 2 % LANES;
        return rounded_for(own, pairwise_sum(own, from, half, squares) +
                                    pairwise_sum(own, from + half, count - half, squares));
    }
    double sums[LANES] = {0};
    size_t whole = count - count % LANES;
    for (size_t i = 0; i < whole; i++) {
        sums[i % LANES] = rounded_for(own, sums[i % LANES] + term(own, from + i, squares));
    }
    for (size_t gap = 1; gap < LANES; gap *= 2) {
        for (size_t lane = 0; lane < LANES; lane += 2 * gap) {
            sums[lane] = rounded_for(own, sums[lane] + sums[lane + gap]);
        }
    }
    for (size_t i = whole; i < count; i++) {
        sums[0] = rounded_for(own, sums[0] + term(own, from + i, squares));
    }
    return sums[0];
}

number sum_of(reals own)
{
    return (number){pairwise_sum(own, 0, own.count, false), own.is_single ? FLOAT32 : FLOAT64};
}

number sum_of_squares(reals own)
{
    return (number){pairwise_sum(own, 0, own.count, true), own.is_single ? FLOAT32 : FLOAT64};
}
