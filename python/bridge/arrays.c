/* NumPy's arrays and scalars. This is the only file that uses NumPy's C API.
 *
 * Built with the headers of NumPy 2, it runs under NumPy 1.21 and later. The buffer protocol would
 * need no headers, but it makes a small native step about a quarter slower. */
#include "bridge.h"

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define NPY_TARGET_VERSION NPY_1_21_API_VERSION
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

package_objects package;

/* Indexed by vecenv_dtype. */
static const int type_numbers[DTYPE_COUNT] = {NPY_BOOL,   NPY_INT8,    NPY_INT16,   NPY_INT32,
                                              NPY_INT64,  NPY_UINT8,   NPY_UINT16,  NPY_UINT32,
                                              NPY_UINT64, NPY_FLOAT16, NPY_FLOAT32, NPY_FLOAT64};

/* Takes pickle.loads, and returns the library's version. */
EXPORT PyObject *bridge_init(PyObject *loads)
{
    if (_import_array() < 0) {
        return NULL;
    }
    package.ndarray = (PyObject *)&PyArray_Type;
    package.has_weak_scalars = PyArray_RUNTIME_VERSION >= NPY_2_0_API_VERSION;
    package.loads = new_reference(loads);
    for (size_t i = 0; i < DTYPE_COUNT; i++) {
        PyArray_Descr *dtype = PyArray_DescrFromType(type_numbers[i]);
        package.dtypes[i] = (PyObject *)dtype;
        package.scalar_types[i] = (PyObject *)dtype->typeobj;
    }
    return PyUnicode_FromString(vecenv_version());
}

static bool read_array(PyArrayObject *array, vecenv_value *value)
{
    int type = PyArray_TYPE(array);
    type = type == NPY_LONGLONG ? NPY_INT64 : type == NPY_ULONGLONG ? NPY_UINT64 : type;
    size_t dtype = 0;
    while (dtype < DTYPE_COUNT && type_numbers[dtype] != type) {
        dtype++;
    }
    *value = (vecenv_value){.type = VECENV_ARRAY,
                            .dtype = (vecenv_dtype)dtype,
                            .data = PyArray_DATA(array),
                            .ndim = (uint32_t)PyArray_NDIM(array)};
    bool fits = dtype < DTYPE_COUNT && value->ndim <= VECENV_MAX_DIMS &&
                PyArray_IS_C_CONTIGUOUS(array) && PyArray_ISNOTSWAPPED(array);
    value->size = (size_t)PyArray_ITEMSIZE(array);
    for (int axis = 0; fits && axis < PyArray_NDIM(array); axis++) {
        value->shape[axis] = (uint32_t)PyArray_DIM(array, axis);
        value->size *= value->shape[axis];
        fits = PyArray_DIM(array, axis) <= UINT32_MAX;
    }
    return fits;
}

bool read_numbers(PyObject *object, vecenv_value *value)
{
    if (PyArray_CheckExact(object)) {
        return read_array((PyArrayObject *)object, value);
    }
    for (size_t dtype = DTYPE_COUNT; dtype-- > 0;) {
        if (package.scalar_types[dtype] == (PyObject *)Py_TYPE(object)) {
            /* The scalars of all these types keep their value at the same offset. */
            *value = (vecenv_value){.type = VECENV_SCALAR,
                                    .dtype = (vecenv_dtype)dtype,
                                    .data = &((PyByteScalarObject *)object)->obval};
            return true;
        }
    }
    return false;
}

PyObject *array_new(Py_ssize_t rows, uint32_t ndim, const uint32_t *shape, vecenv_dtype dtype,
                    void **data)
{
    npy_intp axes[VECENV_MAX_DIMS + 1] = {rows};
    for (uint32_t axis = 0; axis < ndim; axis++) {
        axes[axis + 1] = shape[axis];
    }
    PyObject *array =
        PyArray_SimpleNewFromDescr((int)ndim + (rows >= 0), axes + (rows < 0),
                                   (PyArray_Descr *)new_reference(package.dtypes[dtype]));
    *data = array ? PyArray_DATA((PyArrayObject *)array) : NULL;
    return array;
}

PyObject *object_array_new(Py_ssize_t rows)
{
    return PyArray_EMPTY(1, &rows, NPY_OBJECT, 0);
}

PyObject *scalar_new(vecenv_dtype dtype, const void *value)
{
    return PyArray_Scalar((void *)value, (PyArray_Descr *)package.dtypes[dtype], NULL);
}

double dot_product(const double *one, const double *other, size_t count)
{
    double product;
    PyDataType_GetArrFuncs((PyArray_Descr *)package.dtypes[VECENV_FLOAT64])
        ->dotfunc((void *)one, sizeof *one, (void *)other, sizeof *other, &product, (npy_intp)count,
                  NULL);
    return product;
}
