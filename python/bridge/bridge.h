/* The C half of the Python package. ctypes.PyDLL loads it, so it is entered with the GIL held.
 * It keeps to the limited API of Python 3.9 and is not linked to libpython, so one build serves
 * every version. */
#ifndef BRIDGE_H
#define BRIDGE_H

#define Py_LIMITED_API 0x03090000
#define PY_SSIZE_T_CLEAN
#include "python/bridge/embed.h"
#include <Python.h>

#define EXPORT __attribute__((visibility("default")))

/* These joined the limited API in 3.10 and 3.11, but Python 3.9 has them too, unchanged. */
int PyBuffer_FillInfo(void *buffer, PyObject *owner, void *data, Py_ssize_t size, int is_readonly,
                      int flags);
const char *PyUnicode_AsUTF8AndSize(PyObject *text, Py_ssize_t *size);

enum { DTYPE_COUNT = VECENV_FLOAT64 + 1, MAX_VALUE_DEPTH = 100 };

/* Set once, as the package is imported. The arrays are indexed by vecenv_dtype. */
typedef struct package_objects {
    PyObject *ndarray;
    PyObject *dtypes[DTYPE_COUNT];
    PyObject *scalar_types[DTYPE_COUNT];
    PyObject *loads;
    bool has_weak_scalars; /* from NumPy 2, a Python number does not widen a float32 scalar */
} package_objects;
extern package_objects package;

/* Not Py_RETURN_NONE: built with 3.12's headers, that loses a reference on older versions. */
static inline PyObject *new_reference(PyObject *object)
{
    Py_IncRef(object);
    return object;
}

static inline void release(PyObject *object)
{
    Py_DecRef(object);
}

/* Fills a new list or tuple, and returns it. It takes over the reference to `item`. If that is
 * NULL, it releases the sequence and returns NULL. */
static inline PyObject *put_item(PyObject *sequence, size_t index, PyObject *item)
{
    if (!item) {
        release(sequence);
        return NULL;
    }
    (PyList_CheckExact(sequence) ? PyList_SetItem : PyTuple_SetItem)(sequence, (Py_ssize_t)index,
                                                                     item);
    return sequence;
}

/* One cache line holds the flags of many workers, and stays shared while none writes to it. */
static inline void write_flag(uint8_t *flag, bool is_set)
{
    if (*flag != is_set) {
        *flag = is_set;
    }
}

/* arrays.c */

/* Describes a C-contiguous array, or a NumPy scalar, that has one of our dtypes. `value` points
 * into the object. False, with no exception, for anything else. */
bool read_numbers(PyObject *object, vecenv_value *value);

/* An array of None. */
PyObject *object_array_new(Py_ssize_t rows);

/* An array whose elements are not set. `rows` is an extra first axis, or negative for none. */
PyObject *array_new(Py_ssize_t rows, uint32_t ndim, const uint32_t *shape, vecenv_dtype dtype,
                    void **data);

PyObject *scalar_new(vecenv_dtype dtype, const void *value);

/* NumPy's own, since its BLAS may fuse or reorder the operations. */
double dot_product(const double *one, const double *other, size_t count);

/* codec.c. Whatever C cannot read is pickled by `dumps`. */

bool encode(PyObject *object, PyObject *dumps, vecenv_buffer *out);

/* Like encode, but a value that must be pickled does not take the rest of the dict with it. */
bool encode_info(PyObject *info, PyObject *dumps, vecenv_buffer *out);
PyObject *decode(vecenv_bytes encoded);
PyObject *decode_array(const vecenv_value *value);

/* Returns a list with None for each env that has no value. */
PyObject *decode_each(const vecenv_bytes *values, size_t count);

/* infos.c */

/* Batches the envs' infos into Gymnasium's dict of columns and masks. */
PyObject *merge_infos(const vecenv_result *result, uint32_t num_envs);

/* worker/driver.c */

/* The driver's functions take the GIL, so the caller must release it before it calls them. */
const vecenv_driver *python_driver_for(vecenv_worker *worker, uint32_t env_count, PyObject *host,
                                       PyObject *dumps);

/* fork.c */

pid_t fork_python(void);

#endif
